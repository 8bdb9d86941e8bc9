"""Files of tensors from a real run. Only a summary of each tensor is kept in memory."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.formats import NARROW_FORMATS
from pipesim.numerics.gradients import norm
from pipesim.ops.tensor_files import TensorFile
from pipesim.ops.tensors import Array

Kind = Literal["weight", "grad"]

_FORMATS = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_DIGITS = {"bf16": 8, "fp16": 11}
_SAMPLE = 2048
_ENOUGH_VALUES = 100


@dataclass(frozen=True)
class Summary:
    key: str
    shape: tuple[int, ...]
    format: str | None
    """None for integers."""
    norm: float
    sample: Array
    """Evenly spaced values."""
    is_constant: bool

    @property
    def fingerprint(self) -> tuple[tuple[int, ...], float, bytes]:
        return self.shape, self.norm, self.sample.tobytes()


class Dump:
    def __init__(self, path: Path, device: int | None = None):
        self.path, self.device = path, device
        self._file = TensorFile(path)
        self.tensors: dict[Kind, dict[str, Summary]] = {"weight": {}, "grad": {}}
        for key in self._file.names:
            kind: Kind = "grad" if key.startswith("grad/") else "weight"
            name = key.removeprefix(f"{kind}/")
            if name in self.tensors[kind]:
                raise ScenarioError(f"{path} has both {name} and weight/{name}. Keep one.")
            self.tensors[kind][name] = self._summary(key)
        self.names = list(self.tensors["weight"] | self.tensors["grad"])
        if not any(self.names):
            raise ScenarioError(
                f"{path} has no named tensors. Save safetensors or an .npz, with the keys "
                "weight/<name> and grad/<name>."
            )

    def read(self, kind: Kind, name: str) -> Array:
        return self._read(self.tensors[kind][name].key)[0]

    def _read(self, key: str) -> tuple[Array, str | None]:
        value = self._file.read(key)
        format_name = _FORMATS.get(value.dtype.name)
        if format_name is None and value.dtype.kind not in "iub":
            message = f"{key} in {self.path} holds {value.dtype}. Save it as float32."
            raise ScenarioError(message)
        return value.astype(np.float32) if format_name in NARROW_FORMATS else value, format_name

    def _summary(self, key: str) -> Summary:
        value, format_name = self._read(key)
        sample = value.ravel()[:: (value.size // _SAMPLE) | 1].astype(np.float64)
        is_constant = not value.size or bool(value.min() == value.max())
        return Summary(key, value.shape, format_name, norm(value), sample, is_constant)

    @property
    def formats(self) -> set[str]:
        """Those that it was computed in. Autocast, and an .npz for bf16, give wider files."""
        stored = {each.format for kind in self.tensors.values() for each in kind.values()}
        wide = (each for each in self.tensors["grad"].values() if each.format not in NARROW_FORMATS)
        samples = [each.sample for each in wide]
        hidden = map(_narrow_format, [*samples, np.concatenate([[], *samples])])
        return {name for name in (*stored, *hidden) if name}


def _narrow_format(sample: Array) -> str | None:
    """The 16-bit format whose digits hold all of these values, if that cannot be chance."""
    values = np.unique(sample[np.isfinite(sample)])
    digits = np.frexp(values)[0]
    holding = (name for name, bits in _DIGITS.items() if not (np.ldexp(digits, bits) % 1).any())
    return next(holding, None) if len(values) > _ENOUGH_VALUES else None


class Holding(NamedTuple):
    """One name in one file."""

    dump: Dump
    name: str

    def summary(self, kind: Kind) -> Summary | None:
        return self.dump.tensors[kind].get(self.name)

    def read(self, kind: Kind) -> Array:
        return self.dump.read(kind, self.name)

    @property
    def device(self) -> int:
        return self.dump.device or 0

    def __str__(self) -> str:
        return f"{self.name} in {self.dump.path}"


def rank_numbers(paths: Sequence[Path]) -> list[int]:
    """Those in the paths, such as 10 for rank10.safetensors; failing that, their positions."""
    found = [re.findall(r"rank[_-]?(\d{1,9})", str(path), re.IGNORECASE) for path in paths]
    numbers = [int(each[-1]) for each in found if each]
    return numbers if len(set(numbers)) == len(paths) else list(range(len(paths)))
