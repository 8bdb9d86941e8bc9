"""One file of tensors from a real run. Only a summary of each tensor is kept in memory."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from pipesim.errors import ScenarioError
from pipesim.formats import FLOATS_BY_NUMPY_NAME, NARROW_FORMATS, FloatName
from pipesim.numerics.gradients import norm
from pipesim.ops.tensor_files import TensorFile
from pipesim.ops.tensors import Array
from pipesim.recording.hooks.protocol import METADATA_KEY

_FORMATS = cast("dict[str, FloatName]", FLOATS_BY_NUMPY_NAME)
_SAMPLE = 2048


class WeightFacts(BaseModel):
    """What `record` notes of one weight in one step."""

    shape: tuple[NonNegativeInt, ...]
    format: FloatName
    aliases: list[str] = []
    use: int | None = None
    """Where its module comes in the order of calls. None if that was never called."""
    roots: list[int] = []
    is_frozen: bool = False
    is_optimized: bool = True
    """Whether an optimizer of this rank that ran in the step holds any of it."""
    span: tuple[int, int] | None = None
    """The flat positions that this rank's optimizer has."""
    norm: float | None = None
    checksum: float | None = None
    """The gradient's dot product with the weight. Both are of the whole span, not of a sample."""
    gradient_format: FloatName | None = None
    update_format: FloatName | None = None
    optimizer: str | None = None
    settings: dict[str, Any] = {}
    step_count: float | None = None


class Facts(BaseModel):
    """What a file says beside its tensors. One from elsewhere says nothing."""

    world_size: PositiveInt = 1
    framework: Literal["pytorch", "deepspeed", "megatron"] | None = None
    formats: list[str] = []
    skipped_steps: int = 0
    overflowed: bool = False
    clip_factors: list[PositiveFloat] = []
    """Of each call in the step by which a framework's clipping shrank the gradients."""
    recomputes_statistics: bool = False
    """Whether a recomputed pass updates a norm's running statistics again."""
    output_size: float = 0.0
    """The median magnitude of what the last layer with weights gives."""
    batch_norm_samples: int | None = None
    weights: dict[str, WeightFacts] | None = None
    root: int | None = None
    """In a file of outputs: the module that gave them."""
    widths: dict[str, PositiveInt] = {}
    is_cut_short: bool = False


@dataclass(frozen=True)
class Summary:
    key: str
    shape: tuple[int, ...]
    format: FloatName | None
    """None for integers."""
    norm: float
    sample: Array
    """Evenly spaced values."""
    is_constant: bool

    @property
    def fingerprint(self) -> tuple[tuple[int, ...], float, bytes]:
        return self.shape, self.norm, self.sample.tobytes()


class Dump:
    """Its keys are `<kind>/<name>`. Outside a recording, any other key is a weight's name."""

    def __init__(self, path: Path):
        self.path, self._file = path, TensorFile(path)
        try:
            self.facts = Facts(**json.loads(self._file.metadata.get(METADATA_KEY, "{}")))
        except (ValidationError, ValueError, TypeError):
            raise ScenarioError(f"{path} has damaged metadata. Record it again.") from None
        self.is_recording = self.facts.weights is not None or self.facts.root is not None
        self.keys: dict[str, dict[str, str]] = {"weight": {}, "grad": {}}
        for key in self._file.names:
            kind, _, name = key.partition("/")
            if not (self.is_recording or (kind in self.keys and name)):
                kind, name = "weight", key
            if name in self.keys.setdefault(kind, {}):
                raise ScenarioError(f"{path} has both {name} and weight/{name}. Keep one.")
            self.keys[kind][name] = key
        self._summaries: dict[str, Summary] = {}
        if not (any(self.names) or self.is_recording):
            raise ScenarioError(
                f"{path} has no named tensors. Save safetensors or an .npz, with the keys "
                "weight/<name> and grad/<name>."
            )

    @cached_property
    def names(self) -> list[str]:
        return list(self.facts.weights or self.keys["weight"] | self.keys["grad"])

    def has(self, kind: str, name: str) -> bool:
        return name in self.keys.get(kind, ())

    def shape(self, kind: str, name: str = "") -> tuple[int, ...]:
        return self._file.shape(self.keys[kind][name])

    def read(self, kind: str, name: str = "") -> Array:
        return self._read(self.keys[kind][name])[0]

    def _read(self, key: str) -> tuple[Array, FloatName | None]:
        value = self._file.read(key)
        format_name = _FORMATS.get(value.dtype.name)
        if format_name is None and value.dtype.kind not in "iub":
            message = f"{key} in {self.path} holds {value.dtype}. Save it as float32."
            raise ScenarioError(message)
        return value.astype(np.float32) if format_name in NARROW_FORMATS else value, format_name

    def summary(self, kind: str, name: str) -> Summary | None:
        if (key := self.keys[kind].get(name)) is None:
            return None
        if key not in self._summaries:
            value, format_name = self._read(key)
            sample = value.ravel()[:: (value.size // _SAMPLE) | 1].astype(np.float64)
            is_constant = not value.size or bool(value.min() == value.max())
            summary = Summary(key, value.shape, format_name, norm(value), sample, is_constant)
            self._summaries[key] = summary
        return self._summaries[key]
