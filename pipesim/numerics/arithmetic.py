"""Emulated arithmetic. 16-bit formats are computed in fp32 and then rounded, as accelerators do."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipesim.formats import FORMATS
from pipesim.ops.tensors import Array, map_values


def as_bf16(values: Array) -> Array:
    """In fp32, with the lower 16 bits rounded to even. ml_dtypes takes 0.4 s to import."""
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    rounded: Array = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded &= 0xFFFF0000
    return rounded.view(np.float32)


@dataclass(frozen=True)
class Rounding:
    """Rounds a tensor to a 16-bit format, and gives it back in its own."""

    format: str

    def __call__(self, tensor: Any) -> Any:
        return map_values(tensor, self._rounded)

    def _rounded(self, values: Array) -> Array:
        if values.dtype.kind != "f":
            return values
        if self.format == "bf16":
            return as_bf16(values).astype(values.dtype, copy=False)
        return values.astype(FORMATS[self.format].numpy_name).astype(values.dtype)


class Arithmetic(NamedTuple):
    precision: np.dtype[Any]
    """What is computed in."""
    rounding: Rounding | None = None
    """Applied to weights and to the result of every operator."""

    def stored(self, tensor: Any) -> Any:
        return self.rounding(tensor) if self.rounding else tensor
