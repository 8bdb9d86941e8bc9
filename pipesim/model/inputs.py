"""What the host feeds to a model. Each kind of input draws its own data and checks the user's."""

from __future__ import annotations  # or naming np.random here would import it

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipesim.ops.losses import IGNORED_TARGET
from pipesim.ops.tensors import Array, Spec


@dataclass(frozen=True)
class Input(ABC):
    spec: Spec
    """For one micro-batch."""
    given: Any = field(default=None, kw_only=True, compare=False, repr=False)
    """Checked rows that stand in for drawn ones, where the model's source has read them."""

    @abstractmethod
    def draw(self, generator: np.random.Generator, samples: int) -> Any:
        """Random data that can be sliced by sample."""

    def check(self, rows: Array) -> Any:
        """The user's data, ready to feed. Raises ValueError with what is wrong."""
        if rows.ndim == 0 or rows.shape[1:] != self.spec.shape[1:]:
            wanted = ["rows", *self.spec.shape[1:]]
            raise ValueError(f"has shape {list(rows.shape)}, but the model takes {wanted}")
        return rows


class Values(Input):
    def draw(self, generator: np.random.Generator, samples: int) -> Array:
        return generator.standard_normal((samples, *self.spec.shape[1:]), np.float32)

    def check(self, rows: Array) -> Array:
        if rows.dtype.kind not in "fiub":
            raise ValueError(f"holds {rows.dtype}, but the model takes numbers")
        values: Array = super().check(rows)
        return values if values.dtype.kind == "f" else values.astype(np.float64)


@dataclass(frozen=True)
class Indices(Input):
    high: int
    is_target: bool = False
    """Targets may be masked out."""
    lookahead: int = 0
    """For a multi-token head's input: it is the first input's text, this many tokens on."""

    def draw(self, generator: np.random.Generator, samples: int) -> Array:
        return generator.integers(self.high, size=(samples, *self.spec.shape[1:]))

    def check(self, rows: Array) -> Array:
        if rows.dtype.kind not in "iu":
            raise ValueError(f"holds {rows.dtype}, but the model takes integers")
        indices: Array = super().check(rows).astype(np.int64)
        counted = indices[indices != IGNORED_TARGET] if self.is_target else indices
        if len(outside := counted[(counted < 0) | (counted >= self.high)]):
            raise ValueError(f"holds the index {outside[0]}, outside 0 to {self.high - 1}")
        return indices


class Booleans(Indices):
    """A mask of a module, fed as 0 and 1."""

    def check(self, rows: Array) -> Array:
        return super().check(rows.astype(np.int64) if rows.dtype == np.bool_ else rows)
