"""How far one tensor is from another, and in what way."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pipesim.numerics.gradients import chunks, norm, on_rows, rows_of_either
from pipesim.ops.tensors import Array, Gradient, RowSparse, dense, stored_values

_NOISE_SHARE = 0.1
_MOST_ROWS, _MOST_SPAN_VALUES = 4096, 2**18
_LEAST_ROW_VALUES, _SHORT_ROW = 4, 16
"""Any row is close to a multiple of another if they have few values, as a sampled row may."""
_SMALL_ROW_SHARE = 0.1
_RIGHT_ANGLE_SLACK = 1.5


def aligned(a: Gradient, b: Gradient) -> tuple[Array, Array]:
    """Arrays of one shape. Two row-sparse tensors give only the rows that either has."""
    if not (isinstance(a, RowSparse) and isinstance(b, RowSparse)):
        return dense(a), dense(b)
    if np.array_equal(a.rows, b.rows):
        return a.values, b.values
    rows = rows_of_either(a, b)
    return on_rows(a, rows).values, on_rows(b, rows).values


def distance(a: Gradient, b: Gradient) -> float:
    if a is b:
        return 0.0
    gaps = (x - y for x, y in zip(*map(chunks, aligned(a, b)), strict=True))
    return math.sqrt(sum(float(gap @ gap) for gap in gaps))


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.inf if part else 0.0


def relative_error(found: Gradient, wanted: Gradient, floor: float = 0.0) -> float:
    gap = distance(found, wanted)
    return gap and ratio(gap, norm(wanted) + floor)


def stored_error(found: Gradient, wanted: Gradient, floor: float = 0.0) -> float:
    """The relative error of the stored values, which may differ even in their number."""
    a, b = stored_values(found), stored_values(wanted)
    return relative_error(a, b, floor) if a.shape == b.shape else math.inf


def noise_level(sizes: Iterable[tuple[float, int]]) -> float:
    """From each gradient's norm and count of values, the size of a value too small to judge alone.

    Some gradients, such as a key bias's, are zero but for rounding, so two right runs share no
    digit of them. Each error is therefore taken relative to the tensor plus this much per value.
    """
    typical = [size / math.sqrt(count) for size, count in sizes if size]
    return _NOISE_SHARE * statistics.median(typical or [0.0])


def floor_of(gradient: Gradient, level: float) -> float:
    return level * math.sqrt(stored_values(gradient).size)


class Fit(NamedTuple):
    """A tensor as `scale` times the reference's, plus a remainder whose norm is `residual`."""

    scale: float
    residual: float
    size: float
    """The norm of the reference's tensor."""
    floor: float
    """The noise floor: see `noise_level`."""

    def error(self, factor: float = 1.0, relative_to: float | None = None) -> float:
        """From `factor` times the reference's tensor, and relative to that or another multiple."""
        gap = math.hypot(self.residual, (self.scale - factor) * self.size)
        return ratio(gap, abs(relative_to or factor) * (self.size + self.floor))

    @property
    def plain_error(self) -> float:
        """The error that is shown. With the noise floor, a missing gradient would be 0.9 off."""
        return self._replace(floor=0.0).error() if self.is_above_noise else self.error()

    def divided(self, factor: float) -> "Fit":
        return self._replace(
            scale=ratio(self.scale, factor), residual=ratio(self.residual, abs(factor))
        )

    @property
    def relative_residual(self) -> float:
        """Relative to the fitted multiple, so that a wrong scale does not change it."""
        return ratio(self.residual, abs(self.scale) * self.size)

    @property
    def found_size(self) -> float:
        return math.hypot(self.residual, self.scale * self.size)

    @property
    def lacks_a_part(self) -> bool:
        """Whether the gradient of one of the weight's uses seems to be missing.

        The uses give gradients that are near right angles to each other, so a missing one takes
        its whole square off the scale. Noise would take nothing off.
        """
        missing = self.residual**2 + ((1 - self.scale) * self.size) ** 2
        share = ratio((1 - self.scale) * self.size**2, missing)
        return self.residual > 0 and 1 / _RIGHT_ANGLE_SLACK < share < _RIGHT_ANGLE_SLACK

    @property
    def is_above_noise(self) -> bool:
        """Whether the tensor is large enough for its scale to mean something."""
        return self.size > self.floor


def fit(found: Gradient, wanted: Gradient, floor: float) -> Fit:
    arrays = aligned(found, wanted)

    def pairs() -> Iterable[tuple[Array, Array]]:
        return zip(*(chunks(each, np.float64) for each in arrays), strict=True)

    product, square = sum((np.array([x @ y, y @ y]) for x, y in pairs()), np.zeros(2)).tolist()
    scale = product / square if square else 1.0
    residuals = (x - scale * y for x, y in pairs())
    return Fit(scale, math.sqrt(sum(each @ each for each in residuals)), math.sqrt(square), floor)


def span_error(parts: Sequence[Gradient], wanted: Gradient) -> float:
    """The relative error of the weighted sum of `parts` that comes closest to `wanted`."""
    target, *columns = (dense(each).ravel() for each in (wanted, *parts))
    step = 1 + len(target) // _MOST_SPAN_VALUES
    basis = np.stack([column[::step] for column in columns], axis=1).astype(np.float64)
    if not np.isfinite(basis).all():
        return math.inf
    return relative_error(basis @ np.linalg.lstsq(basis, target[::step])[0], target[::step])


class Rows(NamedTuple):
    """Each row of a matrix as a multiple of the reference's row, plus a residual.

    A row of an embedding or a head belongs to one token, so it shows what became of few samples.
    """

    factors: Array
    residuals: Array
    """Relative to the reference's row."""
    are_large: Array
    extra: int
    """How many rows are zero in the reference only."""

    def multiples(self, tolerance: float) -> Array:
        """The factors of the rows that have no residual to speak of."""
        exact: Array = self.factors[self.residuals <= tolerance * abs(self.factors)]
        return exact

    def divided(self, factor: float) -> "Rows":
        return self._replace(factors=self.factors / factor, residuals=self.residuals / abs(factor))


NO_ROWS = Rows(np.empty(0), np.empty(0), np.empty(0, bool), 0)


def fit_rows(found: Gradient, wanted: Gradient) -> Rows:
    x, y = aligned(found, wanted)
    if y.ndim != 2 or y.shape[1] < _LEAST_ROW_VALUES:
        return NO_ROWS
    filled = np.count_nonzero(y, axis=1)
    used = np.flatnonzero(filled >= max(_LEAST_ROW_VALUES, min(_SHORT_ROW, filled.max(initial=0))))
    if not len(used):
        return NO_ROWS
    extra = int(np.count_nonzero(x.any(axis=1) & (filled == 0)))
    x, y = (each[used[:: 1 + len(used) // _MOST_ROWS]].astype(np.float64) for each in (x, y))
    squares = np.vecdot(y, y)
    factors = np.vecdot(x, y) / squares
    residuals = np.linalg.norm(x - factors[:, None] * y, axis=1) / np.sqrt(squares)
    return Rows(factors, residuals, squares > _SMALL_ROW_SHARE * squares.mean(), extra)
