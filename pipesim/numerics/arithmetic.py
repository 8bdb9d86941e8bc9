"""Emulated arithmetic. 16-bit formats are computed in fp32 and then rounded, as accelerators do."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pipesim.formats import FORMATS
from pipesim.ops.tensors import Array, map_values


@dataclass(frozen=True)
class Rounding:
    """Rounds a tensor to a 16-bit format, and gives it back in its own."""

    format: str

    def __call__(self, tensor: Any) -> Any:
        return map_values(tensor, self._rounded)

    def _rounded(self, values: Array) -> Array:
        if values.dtype.kind != "f":
            return values
        return values.astype(self._numpy_type).astype(values.dtype)

    @cached_property
    def _numpy_type(self) -> Any:
        name = FORMATS[self.format].numpy_name
        if hasattr(np, name):
            return np.dtype(getattr(np, name))
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))


class Arithmetic(NamedTuple):
    precision: np.dtype[Any]
    """What is computed in."""
    rounding: Rounding | None = None
    """Applied to weights and to the result of every operator."""

    def stored(self, tensor: Any) -> Any:
        return self.rounding(tensor) if self.rounding else tensor
