"""Writes docs/scenario.md from the pydantic models. A test fails when the page is out of date."""

import json
from pathlib import Path

import pipesim
from pipesim import limits
from pipesim.scenario.units import format_bytes

PAGE = Path(__file__).with_name("scenario.md")

INTRODUCTION = """\
# Scenario reference

<!-- Written by write_reference.py from the models in pipesim/scenario. -->

Every key of a scenario file is here. For a first file, see [Sizing a job](sizing.md).

A scenario is YAML 1.2 or JSON, in UTF-8 or, with a byte order mark, UTF-16. `pipesim schema` prints
this reference as a JSON Schema for editors.

- A **stage** is a run of layers, and a **device** is a pipeline rank, which may hold several
  stages. A **step** sends `batches_per_step` micro-batches through each replica and, in training,
  ends in one update. A **tie** is a weight that several layers use.
- Quantities take units: `18.5 ms`, `80 GiB`, `400 Gb/s`, `900 GB/s`, `989 TFLOP/s`, `5%`. A bare
  number is in seconds, bytes or per second. Case matters in units, and not in names such as `1F1B`.
- Paths start from the scenario's folder, also in `--set`.
- Unknown keys are errors. `--set key.path=value` replaces one node with a YAML value, and creates
  its parents. In Python that is `pipesim.load(source, {"key.path": value})`.
- The exit status is 0 if every expectation that the command can judge holds, 1 if one does not or
  the schedule deadlocks, and 2 for bad input. Input has [limits](#limits).
"""

LIMITS = f"""\
## Limits

Input past a limit is refused, and the message names it. A scenario can run no code: YAML tags,
pickles and a hub model's own code are all refused.

| What | Limit |
|---|---|
| A scenario, device file, script, TOML or DeepSpeed config | {format_bytes(limits.FILE_BYTES)} |
| A schedule file | {format_bytes(limits.SCHEDULE_FILE_BYTES)} |
| A Hugging Face config, or torchtitan's printed one | {format_bytes(limits.CONFIG_BYTES)} |
| A log, unpacked | {format_bytes(limits.LOG_BYTES)} |
| What a gzipped file unpacks to | {limits.GZIP_EXPANSION} times its size |
| Steps in following a launch script, loops included | {limits.SCRIPT_STEPS:,} |
| Trace files | {limits.TRACE_FILES:,} |
| Events in a trace | {limits.TRACE_EVENTS:,}, each of {format_bytes(limits.TRACE_EVENT_BYTES)} |
| Distinct names in a trace | {limits.TRACE_NAMES:,} |
| Requests, or rows of prompts | {limits.REQUESTS:,} |
| Batches that prefill those prompts | {limits.PROMPT_BATCHES:,} |
| Training steps | {limits.TRAINING_STEPS:,} |
| Nesting | {limits.NESTING_DEPTH} levels |
| Values, with aliases expanded | {limits.EXPANDED_NODES:,} |
| Layers or blocks | {limits.LAYERS:,} |
| Stages | {limits.STAGES:,} |
| Pipeline ranks | {limits.PIPELINE_RANKS:,} |
| Devices | {limits.DEVICES:,} |
| Actions in a step, at three for each stage and micro-batch | {limits.ACTIONS:,} |
| Actions on one device | {limits.DEVICE_ACTIONS:,} |
| For `schedule: auto`, actions times stages on a device | {limits.AUTO_CHOICES:,} |
| Any one size | {limits.DIMENSION:,} |

Blocking sends double the count of actions, and `lockstep` adds its copies and barriers to it.
"""


def branches(field):
    """The field, and each alternative or item type inside it, with the suffix that leads there."""
    yield "", field
    for option in field.get("anyOf", ()):
        yield from branches(option)
    for keyword, suffix in (("items", "[]"), ("additionalProperties", ".NAME")):
        if isinstance(field.get(keyword), dict):
            yield from ((suffix + rest, inner) for rest, inner in branches(field[keyword]))


def sections(definitions, model, path, seen):
    rows, children = ["| Key | Default | Meaning |", "|---|---|---|"], []
    for key, field in model["properties"].items():
        meaning = field.get("description", "")
        choices = [choice for _, each in branches(field) for choice in each.get("enum", ())]
        if any(f"`{choice}`" not in meaning for choice in choices):
            meaning += " One of " + ", ".join(f"`{choice}`" for choice in choices) + "."
        for suffix, each in branches(field):
            if name := each.get("$ref", "").rpartition("/")[2]:
                meaning = meaning or definitions[name]["description"]
                if name in seen:
                    meaning += f" As `{seen[name]}`."
                else:
                    seen[name] = f"{path}.{key}{suffix}".lstrip(".")
                    children.append(name)
        default = "required" if key in model.get("required", ()) else ""
        if field.get("default") not in (None, {}, []):
            default = f"`{json.dumps(field['default'])}`".replace('"', "")
        rows.append(f"| `{key}` | {default} | {meaning} |")
    heading = f"{'###' if '.' in path else '##'} `{path}`" if path else "## Top level"
    yield "\n".join([heading, "", " ".join(model.get("description", "").split()), "", *rows])
    for name in children:
        yield from sections(definitions, definitions[name], seen[name], seen)


def page():
    schema = pipesim.schema()
    keys = "\n\n".join(sections(schema["$defs"], schema, "", {}))
    return f"{INTRODUCTION}\n{keys}\n\n{LIMITS}"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
