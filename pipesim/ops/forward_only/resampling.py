"""Forward-only resizing of images and other grids."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipesim.ops.base import Context, Op
from pipesim.ops.tensors import Array, Spec

ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
"""The ways to choose the nearest value, under ONNX's names."""


class SampleGrid(NamedTuple):
    """Along `axis`, value i of the result is taken at place (i + shift) / scale - back."""

    axis: int
    size: int
    scale: float
    shift: float = 0.0
    back: float = 0.0


@dataclass(frozen=True)
class Resize(Op):
    grids: tuple[SampleGrid, ...]
    method: str
    """`linear`, `cubic` or one of the ROUNDINGS."""
    cubic_slope: float = -0.75

    def output(self, *operands: Spec) -> Spec:
        (x,) = operands
        sizes = {grid.axis: grid.size for grid in self.grids}
        return x.reshaped(*(sizes.get(axis, size) for axis, size in enumerate(x.shape)))

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        (x,) = operands
        for axis, size, scale, shift, back in self.grids:
            places = (np.arange(size) + shift) / scale - back
            neighbours, shares = self._neighbours(places[:, None])
            near = np.take(np.moveaxis(x, axis, -1), neighbours.astype(int), -1, mode="clip")
            x = np.moveaxis((near * shares.astype(x.dtype)).sum(-1, x.dtype), -1, axis)
        return x, None

    def _neighbours(self, places: Array) -> tuple[Array, Array]:
        if self.method in ROUNDINGS:
            return ROUNDINGS[self.method](places), np.ones_like(places)
        neighbours = np.floor(places) + ([0, 1] if self.method == "linear" else [-1, 0, 1, 2])
        gap = np.abs(neighbours - places)
        if self.method == "linear":
            return neighbours, 1 - gap
        a = self.cubic_slope  # Keys' kernel
        inner, outer = np.polyval([a + 2, -a - 3, 0, 1], gap), a * np.polyval([1, -5, 8, -4], gap)
        return neighbours, np.where(gap <= 1, inner, outer)
