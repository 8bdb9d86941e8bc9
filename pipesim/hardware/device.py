"""A device: its file format, the presets, and the scenario's ways of naming one."""

from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from pipesim.errors import ScenarioError, suggest
from pipesim.formats import FORMATS, QUANTIZED_BYTES, SCALED_FP8, FloatName, QuantizedName
from pipesim.hardware.stored_attention import StoredAttention
from pipesim.hardware.tuning import Amount, Tuning, fitted
from pipesim.scenario.document import Document
from pipesim.scenario.fields import (
    Bandwidth,
    Bytes,
    Choice,
    ComputeRate,
    Count,
    Section,
    Share,
    Watts,
    Whole,
)
from pipesim.scenario.hardware import DeviceChoice, Link
from pipesim.scenario.validation import validate

PRESETS = {path.stem: path for path in sorted(Path(__file__).with_name("devices").glob("*.yaml"))}

MMA_FLOPS = 3.75e12
"""The most that a multiprocessor gets from Ampere's matrix instructions, which older attention
kernels use on later chips too: an A100's 1,024 multiply-adds a cycle, at an H100's clock."""
AMPERE, HOPPER, BLACKWELL, DESKTOP_BLACKWELL = 8, 9, 10, 12
"""Their compute capabilities."""
_LINKS = ("link", "network")
_SETS_SPEED = {"flops", "memory_bandwidth", "multiprocessors", "cache", "power", "tuning"}
"""A device that changes one of these is no longer the one that its preset was checked on."""


class Checked(Section):
    """How a device's predictions compared with measurements."""

    against: str = Field(description="What was measured, such as `27 training steps`.")
    time_error: Amount = Field(le=100, description="Mean absolute relative error.")
    memory_error: Amount | None = Field(None, description="The same for peak memory.")
    sources: list[str] = Field([], description="Of a preset: the bundled measurements on it.")
    steps: Whole = Field(0, description="Of a calibrated device: the measured steps in its fit.")
    features: list[str] = Field([], description="What those runs had, such as a pipeline.")


class Device(Section):
    """One accelerator, and the node that it usually comes in."""

    name: str = Field("custom", description="Shown in results.")
    source: str | None = Field(None, description="Where the figures come from.")
    kind: Choice[Literal["gpu", "cpu", "tpu", "ipu"]] = Field(
        "gpu", description="Decides what software runs on it. TPUs and IPUs run compiled graphs."
    )
    memory: Bytes = Field(description="Capacity.")
    reserved: Share = Field(0.03, description="What the runtime and fragmentation take of it.")
    memory_bandwidth: Bandwidth = Field(description="Peak.")
    cache: Bytes = Field(0, description="The last cache before memory.")
    flops: dict[Choice[Literal[FloatName, QuantizedName]], ComputeRate] = Field(
        min_length=1, description="Dense peak, by format."
    )
    power: Watts | None = Field(None, description="The limit that it runs under.")
    rated_power: Watts | None = Field(
        None, description="The limit that `tuning` holds for. Default: the preset's `power`."
    )
    multiprocessors: Count | None = Field(None, description="Of a GPU, which works in waves.")
    compute_capability: Amount = Field(0, description="Of an NVIDIA GPU, such as 9.0.")
    workspace: Bytes = Field(0, description="What PyTorch sets aside for cuBLAS, for each thread.")
    transformer_engine: bool = Field(
        False, description="Whether Megatron runs Transformer Engine's kernels on it."
    )
    devices_per_node: Count = Field(8, description="In the usual node.")
    link: Link = Field(description="Between two devices of a node.")
    fabric: Bandwidth | None = Field(
        None, description="All of a device's links together, where each peer has its own."
    )
    network: Link = Field(description="From one whole node to the others.")
    host_link: Link | None = Field(
        None, description="Where a device stands still while inputs and outputs stream over it."
    )
    tuning: Tuning = Field(description="Fitted constants. Default: those of a typical GPU.")
    checked: Checked | None = Field(None, description="Absent if it rests on a datasheet alone.")

    @property
    def capacity_bytes(self) -> int:
        """What tensors may take."""
        return int(self.memory * (1 - self.reserved))

    @property
    def power_share(self) -> float:
        """Below 1 where a site has lowered the limit."""
        return self.power / self.rated_power if self.power and self.rated_power else 1.0

    @property
    def ignores_power(self) -> bool:
        """Whether it states a limit that cannot change its clock."""
        return bool(self.power) and not (self.rated_power and self.kind in ("gpu", "cpu"))

    @property
    def best_attention(self) -> str:
        """The best kernels need a data-centre chip from Hopper on, and FlashAttention 2 Ampere."""
        major = int(self.compute_capability)
        if 0 < major < AMPERE:
            return "flash-1"
        return "flash-2" if major in (AMPERE, DESKTOP_BLACKWELL) else "flash"

    @property
    def softmax_units(self) -> float:
        """Its multiprocessors or, if it has none, as many as an H100 has for such a peak."""
        return self.multiprocessors or self.peak_flops("bf16") / MMA_FLOPS / 2

    @property
    def fp8_recipes(self) -> tuple[str, ...]:
        """Scales for blocks came with Hopper. Tensor cores that apply them also have fp4."""
        if "fp8" not in self.flops:
            return ()
        blockwise = () if 0 < self.compute_capability < HOPPER else ("blockwise",)
        return ("tensorwise", "rowwise", *blockwise, *["mxfp8"] * ("fp4" in self.flops))

    def peak_flops(self, dtype: str) -> float:
        """A format that is not listed runs as its stand-in, else as fp32, else at the lowest."""
        rates: dict[Any, float] = self.flops
        dtype = "fp8" if dtype == SCALED_FP8 else dtype
        stand_in = "bf16" if dtype in QUANTIZED_BYTES else FORMATS[dtype].runs_as
        return rates.get(dtype) or rates.get(stand_in) or rates.get("fp32") or min(rates.values())

    def tuned(self, constants: dict[str, float]) -> "Device":
        return self.model_copy(update={"tuning": self.tuning.model_copy(update=constants)})


def find_device(choice: DeviceChoice, key: str) -> Device:
    if isinstance(choice, str):
        if (name := choice.strip().lower()) in PRESETS:
            return _preset(name)
        if not Path(choice).is_absolute():
            raise ScenarioError(f"unknown device {choice!r}. {_nearest(name)}", key)
        return _from_file(Path(choice), key)
    return _from_mapping(choice, key)


def stated_keys(choice: DeviceChoice) -> dict[str, Any]:
    """What a choice states, with the keys of each file in place of its path."""
    if isinstance(choice, str):
        if (name := choice.strip().lower()) in PRESETS:
            return {"preset": name}
        return stated_keys(Document.read(Path(choice)).parse())
    base = stated_keys(choice["preset"]) if "preset" in choice else {}
    return _overlaid(base, {name: value for name, value in choice.items() if name != "preset"})


def _overlaid(base: dict[str, Any], stated: dict[str, Any]) -> dict[str, Any]:
    """A mapping such as `tuning` keeps the keys that are not stated."""
    merged = dict(base)
    for name, value in stated.items():
        below = base.get(name)
        if isinstance(below, dict) and name in _LINKS and isinstance(value, str | int | float):
            value = {"bandwidth": value}
        merges = isinstance(value, dict) and isinstance(below, dict)
        merged[name] = below | value if merges else value
    return merged


def _nearest(name: str) -> str:
    if related := [each for each in PRESETS if name and (name in each or each in name)]:
        return f"Did you mean {' or '.join(map(repr, related))}?"
    return suggest(name, PRESETS)


@cache
def _preset(name: str) -> Device:
    """`same_chip` names the preset whose fitted constants apply."""
    data = Document.read(PRESETS[name]).parse()
    constants = fitted()["constants"].get(data.pop("same_chip", name), {})
    tuning = constants | data.get("tuning", {})
    data |= {"name": name, "rated_power": data.get("power"), "tuning": tuning}
    return _from_mapping(data | {"checked": fitted()["errors"].get(name)}, "")


def _from_file(path: Path, key: str) -> Device:
    document = Document.read(path, key)
    data = document.parse()
    try:
        return _from_mapping({"name": path.stem} | data if isinstance(data, dict) else data, "")
    except ScenarioError as error:
        raise document.locate(error) from None


def _from_mapping(data: Any, key: str) -> Device:
    if not isinstance(data, dict):
        return validate(Device, data, Path(), key)
    base: dict[str, Any] = {"tuning": fitted()["constants"]["device"]}
    stated = {name: value for name, value in data.items() if name != "preset"}
    if "preset" in data:
        preset = find_device(str(data["preset"]), f"{key}.preset".lstrip("."))
        stale = set() if _SETS_SPEED.isdisjoint(stated) else {"checked"}
        base = preset.model_dump(exclude_none=True, exclude=stale)
        base["rated_power"] = preset.rated_power or preset.power
    return _validated(_overlaid(base, stated), stated, key)


def _validated(data: dict[str, Any], stated: dict[str, Any], key: str) -> Device:
    """A file may state attention's constants in their stored form. Stated current ones win."""
    tuning = data["tuning"]
    if not isinstance(tuning, dict) or tuning.keys().isdisjoint(StoredAttention.model_fields):
        return validate(Device, data, Path(), key)
    earlier = {name: tuning.pop(name) for name in StoredAttention.model_fields if name in tuning}
    device = validate(Device, data, Path(), key)
    stored = validate(StoredAttention, earlier, Path(), f"{key}.tuning".lstrip("."))
    constants = stored.constants(device).items()
    return device.tuned({name: each for name, each in constants if name not in stated["tuning"]})
