"""Tells what each of a job's files is, by its content."""

import json
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from pipesim import limits
from pipesim.errors import ScenarioError
from pipesim.importing.logs import LoggedRun, read_runs
from pipesim.importing.text import as_typed, opened
from pipesim.scenario.document import Document

_TOML_TABLE = re.compile(r"^[ \t]*\[(job|model|training|parallelism)\]", re.MULTILINE)
_DEEPSPEED_KEY = re.compile(r"train_(micro_)?batch_size|zero_optimization|\"(bf|fp)16\"\s*:")
_PRINTED_CONFIG = re.compile(r'^\{\s*"__class__"', re.MULTILINE)
_NO_SCRIPT = {
    "is not text": re.compile(r"(?:[^\x01-\x06]{0,200}[\x01-\x06]){4}"),
    "is a web page, as a failed download leaves": re.compile(r"(?i)\s*<(!doctype html|html)"),
    "is only Git LFS's pointer to the file": re.compile(r"version https://git-lfs"),
}
_DEEP_TOML_KEY = re.compile(rf"^(?:[^.=,#\n]*+\.){{{limits.NESTING_DEPTH}}}", re.MULTILINE)
_SCRIPT_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch")
_CONFIG_SUFFIXES = (".json", ".toml")


@dataclass
class Sources:
    scenarios: list[Path] = field(default_factory=list)
    scripts: dict[Path, str] = field(default_factory=dict)
    runs: list[LoggedRun] = field(default_factory=list)
    torchtitan: dict[Path, str] = field(default_factory=dict)
    deepspeed: dict[Path, str] = field(default_factory=dict)

    @property
    def configs(self) -> dict[Path, str]:
        return self.torchtitan | self.deepspeed

    def find_config(self, named: str) -> str | None:
        """The config that a script names: a given file, or else one in the script's folder."""
        name = PurePosixPath(named).name
        for path, text in self.configs.items():
            if path.name == name:
                return text
        beside = (each for script in self.scripts for each in script.parent.iterdir())
        found = [each for each in beside if each.name == name and each.suffix in _CONFIG_SUFFIXES]
        return as_typed(_text(found[0])) if found and found[0].is_file() else None


def sort_files(paths: Iterable[Path]) -> Sources:
    sources = Sources()
    for path in paths:
        text, suffix = _text(path), path.suffix.lower()
        is_script = suffix in _SCRIPT_SUFFIXES or text.startswith("#!")
        runs = [] if suffix in _SCRIPT_SUFFIXES else read_runs(path)
        # A log may start with its script, and a script may quote a log's steps.
        if any(run.settings or not is_script for run in runs):
            sources.runs += runs
            continue
        text = as_typed(text)
        if printed := _PRINTED_CONFIG.search(text):
            sources.torchtitan[path] = text[printed.start() :]
        elif not is_script and text.lstrip().startswith("{") and suffix not in (".yaml", ".yml"):
            _sort_json(sources, path, text)
        elif suffix in (".yaml", ".yml"):
            _check_scenario(path)
            sources.scenarios.append(path)
        elif suffix == ".toml" or (not is_script and _TOML_TABLE.search(text)):
            sources.torchtitan[path] = text
        elif suffix == ".py":
            raise ScenarioError(
                f"{path} is Python, and only running it could tell its sizes. Give the job's log, "
                "or what torchtitan prints with --print-config."
            )
        elif what := next((what for what, start in _NO_SCRIPT.items() if start.match(text)), ""):
            raise ScenarioError(f"{path} {what}. Give a launch script, a log, a config or traces.")
        elif len(text) > limits.FILE_BYTES:
            message = f"{path} has none of a log's settings or steps, and is too large for a script"
            raise ScenarioError(f"{message}: the limit is {limits.FILE_BYTES:,} bytes.")
        else:
            sources.scripts[path] = text
    # Beside other files an empty one does no harm, as Slurm's .err beside its .out.
    is_all_scripts = sources == Sources(scripts=sources.scripts)
    if sources.scripts and is_all_scripts and not "".join(sources.scripts.values()).strip():
        raise ScenarioError(f"{next(iter(sources.scripts))} is empty. Was it copied whole?")
    return sources


def _text(path: Path) -> str:
    with opened(path) as text:
        return text.read(limits.CONFIG_BYTES + 1)


def _sort_json(sources: Sources, path: Path, text: str) -> None:
    if re.search(r'"(parallelism[".]|model\.|model_spec)', text):
        sources.torchtitan[path] = text
    elif _DEEPSPEED_KEY.search(text):
        sources.deepspeed[path] = text
    else:
        _check_scenario(path)
        sources.scenarios.append(path)


def _check_scenario(path: Path) -> None:
    if re.search(r"pipe[-_]parallel[-_]size", _text(path)):
        message = "this is a config of GPT-NeoX, but only Megatron's and torchtitan's jobs import."
        raise ScenarioError(
            f"{message} `pipesim init` writes a scenario to fill in.", file=str(path)
        )
    content = Document.read(path).parse()
    if not (isinstance(content, dict) and "model" in content):
        raise ScenarioError(
            f"{path} is neither a torch.profiler trace nor a scenario, nor a config of DeepSpeed "
            "or torchtitan. `pipesim init` writes a scenario to start from."
        )


def _check_size(text: str, most: int, file: str) -> None:
    if len(text) > most:
        raise ScenarioError(f"this is larger than the limit of {most:,} bytes.", file=file)


def torchtitan_config(text: str, file: str) -> dict[str, Any]:
    is_json = text.lstrip().startswith("{")
    _check_size(text, limits.CONFIG_BYTES if is_json else limits.FILE_BYTES, file)
    if not is_json and _DEEP_TOML_KEY.search(text):  # parsing takes the square of a key's depth
        message = f"a key nests deeper than the limit of {limits.NESTING_DEPTH} levels."
        raise ScenarioError(message, file=file)
    try:
        config: dict[str, Any] = (
            json.JSONDecoder().raw_decode(text.lstrip())[0] if is_json else tomllib.loads(text)
        )
    except (ValueError, RecursionError) as error:
        message = f"not valid {'JSON' if is_json else 'TOML'}: {str(error)[:300]}."
        raise ScenarioError(message, file=file) from None
    return config


def deepspeed_config(text: str, file: str) -> dict[str, Any]:
    """DeepSpeed forgives comments, bare words and a last comma, and so does YAML."""
    _check_size(text, limits.FILE_BYTES, file)
    content = re.sub(r"(?m)(^|\s)//.*", "", text).expandtabs().encode()
    config = Document(file, content).parse()
    if not isinstance(config, dict):
        raise ScenarioError("DeepSpeed's config is a JSON object, but this is none.", file=file)
    return config
