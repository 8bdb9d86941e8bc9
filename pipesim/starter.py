"""A first scenario to edit: for a Hugging Face model, or from a bundled example."""

import json
import os
import re
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import groupby, product
from math import gcd
from pathlib import Path
from typing import Any, NamedTuple

from pipesim import api
from pipesim.arguments import type_checked
from pipesim.errors import ScenarioError
from pipesim.frameworks.generic import usual_framework
from pipesim.hardware.device import PRESETS, Device, find_device
from pipesim.model.importers import huggingface
from pipesim.results import Result
from pipesim.scenario import Scenario
from pipesim.scenario.document import Document
from pipesim.scenario.fields import FloatFormat
from pipesim.scenario.loading import bundled_scenarios
from pipesim.scenario.transformer import Transformer
from pipesim.search.prepare import prepare
from pipesim.search.remedies import fit

_DEFAULT_DEVICE = "h100-sxm"
_FORMATS: tuple[FloatFormat, ...] = ("fp32", "bf16", "fp16")
"""The fastest is chosen, and of equals the first."""
_LONGEST_SEQ = 2048
_COMMENT_COLUMN = 27

_PREFACE = """\
# A pipesim scenario. `pipesim run` on this file says whether the pipeline computes what one
# device would, how long a step takes, and whether it fits. Add `--report report.html` for
# pictures, or `--set key.path=value` to try a change. `pipesim schema` describes every key.
"""
_TRANSFORMER = """\
model:
  huggingface: {source}  # only config.json is read
  weights: random  # `pretrained` checks parity on the real weights, at full size
  dtype: {dtype}

batch:
  micro_batch_size: 1
  batches_per_step: {micro_batches}  # micro-batches in a step; more of them shrink the bubble
  seq: {seq}  # tokens in a sample

hardware:
  device: {device}  # `pipesim list devices` shows the presets

parallel:  # {devices} devices in all
  pipeline: {pipeline}
  tensor: {tensor}
  data: {data}
  expert: {expert}  # how many of a pipeline rank's devices share out each layer's experts
  sequence: {sequence}  # sequence parallelism, over the tensor group
  zero: {zero}  # ZeRO stage, over the data-parallel replicas

pipeline:
  schedule: 1f1b  # `pipesim list schedules` shows the others
  split: even  # or `balanced`, or a list of blocks for each stage

training:  # leave this section out for inference
  optimizer: adamw
  clip_grad_norm: 1.0
  recompute: {recompute}  # none, selective or full: memory for time

runtime:
  framework: {framework}  # name yours: it sets the kernels, memory, limits and faults

expect:  # the exit status is 1 unless all of these hold
  parity: pass
  fits: true
  # step_time_s: "< 2 s"
"""


@dataclass(kw_only=True)
class Starter(Result):
    path: Path
    scenario: Scenario = field(repr=False)

    def __fspath__(self) -> str:
        """So that `pipesim.run(pipesim.init(...))` works."""
        return str(self.path)


class _Degrees(NamedTuple):
    pipeline: int
    tensor: int
    data: int
    recompute: str
    expert: int

    @property
    def devices(self) -> int:
        return self.pipeline * self.tensor * self.data

    @property
    def micro_batches(self) -> int:
        return 4 * self.pipeline

    @property
    def rung(self) -> tuple[int, bool]:
        return self.devices, self.recompute != "none"


@type_checked
def init(
    model: str | os.PathLike[str], path: str | Path | None = None, *, device: str | None = None
) -> Starter:
    """Write a commented scenario for a hub id, a model's folder or a bundled scenario's name.

    The default path is the model's name with `.yaml`. A file that exists is never replaced.
    """
    model = os.fspath(model)
    target = Path(path or _default_name(model))
    if os.path.lexists(target):
        raise _exists(target)
    if example := bundled_scenarios().get(model):
        if device:
            raise ScenarioError(f"{model} names its own hardware. Edit the copy.", "--device")
        text = _annotated(example.read_text(encoding="utf-8"))
    else:
        text = _for_transformer(model, target.parent, device or _DEFAULT_DEVICE)
    try:
        with target.open("x", encoding="utf-8") as file:
            file.write(f"{_PREFACE}\n{text}")
    except FileExistsError:
        raise _exists(target) from None
    except OSError as error:
        raise ScenarioError(f"cannot write {target}: {error.strerror}.") from None
    return Starter(path=target, scenario=api.load(target.absolute()))


def _exists(path: Path) -> ScenarioError:
    return ScenarioError(f"{path} exists and stays as it is. Name another file with --output.")


def _default_name(model: str) -> str:
    path = Path(model).resolve()
    name = path.parent.name if path.name == "config.json" else path.name.removesuffix(".json")
    safe = re.sub(r"[^\w.-]+", "_", name).lstrip(".-")
    return f"{safe or 'scenario'}.yaml"


def _annotated(text: str) -> str:
    """With each section's description above it."""

    def described(match: re.Match[str]) -> str:
        key = Scenario.model_fields.get(match[1])
        is_section = key and match[1] not in ("name", "description")
        return f"\n# {key.description}\n{match[0]}" if key and is_section else match[0]

    return re.sub(r"^(\w+):", described, text, flags=re.MULTILINE).lstrip("\n")


def _for_transformer(model: str, folder: Path, device_name: str) -> str:
    """With the fewest devices on which it fits, from a pipeline of four up."""
    source = _from_here(model)
    device_name = _from_here(device_name) if device_name not in PRESETS else device_name
    device = find_device(device_name, "--device")
    sizes = _sizes(source)
    fixed = {
        "seq": min(sizes.positions or _LONGEST_SEQ, _LONGEST_SEQ),
        "dtype": max(_FORMATS, key=lambda each: device.flops.get(each, 0)),
        "framework": usual_framework(device, is_transformer=True).name,
    }
    here = {"source": _quoted(source), "device": _quoted(device_name)}
    there = {"source": _quoted(source, folder), "device": _quoted(device_name, folder)}
    for _, equals in groupby(_ladder(sizes, device), key=lambda each: each.rung):
        rates = ((_samples_per_s(_filled(each, fixed | here), each), each) for each in equals)
        fitting = (each for each in rates if each[0])
        # How experts are spread can change the speed severalfold, so those layouts are compared.
        if best := max(fitting, default=None) if sizes.experts else next(fitting, None):
            return _filled(best[1], fixed | there)
    message = f"found no layout of {model} that fits on {device.name}."
    raise ScenarioError(f"{message} Choose a device with more memory.", "--device")


def _from_here(name: str) -> str:
    """A path becomes absolute, and any other name stays."""
    is_path = os.path.exists(name) or name.endswith(".json") or name.startswith(".")  # noqa: PTH110
    return str(Path(name).resolve()) if is_path else name


def _sizes(source: str) -> Transformer:
    try:
        return huggingface.read(source)[0]
    except ScenarioError as error:
        near = get_close_matches(source, bundled_scenarios(), n=1, cutoff=0.8)
        hint = f" Or did you mean the bundled scenario {near[0]!r}?" if near else ""
        raise ScenarioError(error.message + hint) from None


def _ladder(sizes: Transformer, device: Device) -> list[_Degrees]:
    """Replicas, which shard the optimizer's state, come only after the widest tensor group.

    Experts are spread over replicas instead, which needs neither that nor a deep pipeline.
    """
    depths = (4, 8, 16) if sizes.experts else (4, 8, 16, 32, 64, 128)
    pipelines = sorted({min(depth, sizes.layers) for depth in depths})
    heads = sizes.kv_heads or sizes.heads
    tensors = [
        each for each in (1, 2, 4, 8) if each <= device.devices_per_node and not heads % each
    ]
    groups = [(each, 1) for each in tensors] + [(tensors[-1], 4**power) for power in range(1, 5)]
    if sizes.experts:
        groups += [(1, 2**power) for power in range(1, 9) if (1, 2**power) not in groups]
    options = product(pipelines, groups, ("none", "full"))
    ladder = (
        _Degrees(depth, tensor, data, mode, gcd(sizes.experts or 1, tensor * data))
        for depth, (tensor, data), mode in options
    )
    return sorted(ladder, key=lambda each: each.rung)


def _samples_per_s(text: str, degrees: _Degrees) -> float:
    """0 if it does not fit. A model may refuse a tensor degree; other refusals are the user's."""
    try:
        figures = fit(prepare(api.load(Document("starter", text.encode()).parse())))
    except ScenarioError:
        if degrees.tensor == 1:
            raise
        return 0
    return degrees.data * degrees.micro_batches / figures[1] if figures else 0


def _filled(degrees: _Degrees, values: dict[str, Any]) -> str:
    derived = {
        "devices": degrees.devices,
        "micro_batches": degrees.micro_batches,
        "sequence": str(degrees.tensor > 1).lower(),
        "zero": int(degrees.data > 1),
    }
    lines = []
    for line in _TRANSFORMER.splitlines():
        if "{expert}" in line and degrees.expert == 1:
            continue
        setting, mark, comment = (
            part.format(**degrees._asdict(), **derived, **values) for part in line.partition("  # ")
        )
        lines.append(setting.ljust(_COMMENT_COLUMN if setting and mark else 0) + mark + comment)
    return "\n".join(lines) + "\n"


def _quoted(name: str, folder: Path | None = None) -> str:
    """As a YAML string. A path is made relative to the scenario's folder, if that is given."""
    if folder and Path(name).is_absolute():
        name = os.path.relpath(name, folder.resolve())
        name = name if name.startswith(".") else f"./{name}"
    is_plain = re.fullmatch(r"[\w.]+[/-][\w./-]*[a-zA-Z][\w./-]*", name, re.ASCII)
    return name if is_plain else json.dumps(name, ensure_ascii=False)
