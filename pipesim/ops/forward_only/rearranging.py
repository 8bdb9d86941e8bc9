"""Forward-only operators that move values without changing them. Axes are never negative."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.ops.base import Context, Kernel, Op, require, streaming
from pipesim.ops.combining import broadcast_shape
from pipesim.ops.tensors import Array, Spec


class Copy(Op):
    """Reads no more of its first operand than it writes."""

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        read = min(operands[0], output, key=lambda each: each.size_bytes)
        return [streaming("elementwise", 0, output, read)]


@dataclass(frozen=True)
class Transpose(Copy):
    order: tuple[int, ...]

    def output(self, *operands: Spec) -> Spec:
        (x,) = operands
        is_order = sorted(self.order) == list(range(len(x.shape)))
        require(is_order, f"{list(self.order)} is no order of the axes of {x}")
        return x.reshaped(*(x.shape[axis] for axis in self.order))

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        return operands[0].transpose(self.order), None


@dataclass(frozen=True)
class Slice(Copy):
    cuts: tuple[tuple[int, int, int, int], ...]
    """An axis, and a start, a stop and a step as Python reads them."""

    def _index(self, rank: int) -> tuple[slice, ...]:
        cut = {axis: slice(*bounds) for axis, *bounds in self.cuts}
        return tuple(cut.get(axis, slice(None)) for axis in range(rank))

    def output(self, *operands: Spec) -> Spec:
        (x,) = operands
        pairs = zip(x.shape, self._index(len(x.shape)), strict=True)
        return x.reshaped(*(len(range(size)[cut]) for size, cut in pairs))

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        return operands[0][self._index(operands[0].ndim)], None


@dataclass(frozen=True)
class Expand(Copy):
    shape: tuple[int, ...]

    def output(self, *operands: Spec) -> Spec:
        (x,) = operands
        return x.reshaped(*broadcast_shape([x, x.reshaped(*self.shape)]))

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        (x,) = operands
        return np.broadcast_to(x, np.broadcast_shapes(x.shape, self.shape)), None


@dataclass(frozen=True)
class Tile(Copy):
    repeats: tuple[int, ...]

    def output(self, *operands: Spec) -> Spec:
        (x,) = operands
        require(len(self.repeats) == len(x.shape), f"it needs a count for each axis of {x}")
        return x.reshaped(*(a * b for a, b in zip(x.shape, self.repeats, strict=True)))

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        return np.tile(operands[0], self.repeats), None


@dataclass(frozen=True)
class Pad(Copy):
    widths: tuple[tuple[int, int], ...]
    """Before and after each axis. A negative width crops."""
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant"
    fill: float = 0

    def output(self, *operands: Spec) -> Spec:
        (x,) = operands
        pairs = zip(x.shape, self.widths, strict=True)
        return x.reshaped(*(size + sum(widths) for size, widths in pairs))

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        (x,), added = operands, np.maximum(self.widths, 0)
        crop = tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in self.widths)
        if self.mode == "constant":
            return np.pad(x, added, constant_values=self.fill)[crop], None
        return np.pad(x[crop], added, self.mode), None


@dataclass(frozen=True)
class Triangle(Copy):
    """Zeroes what lies on one side of a diagonal of the last two axes."""

    upper: bool
    diagonal: int

    def output(self, *operands: Spec) -> Spec:
        require(len(operands[0].shape) > 1, f"it needs matrices, but has {operands[0]}")
        return operands[0]

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        return (np.triu if self.upper else np.tril)(operands[0], self.diagonal), None


@dataclass(frozen=True)
class Lookup(Op):
    """Operands: the data and the indices. A negative index counts from the end."""

    axis: int

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return [streaming("gather", 0, output, output, operands[1])]

    def output(self, *operands: Spec) -> Spec:
        data, indices = operands
        require(indices.dtype in ("int32", "int64"), f"it needs indices, but has {indices}")
        return data.reshaped(*self.shape(data.shape, indices.shape))

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        try:
            return np.asarray(self.pick(*operands)), None
        except IndexError as error:
            message = f"a lookup in {context.site or 'the model'} is out of range: {error}."
            raise ScenarioError(f"{message} Check `batch.seq` and `batch.data`.", "batch") from None

    def shape(self, data: tuple[int, ...], indices: tuple[int, ...]) -> tuple[int, ...]:
        return (*data[: self.axis], *indices, *data[self.axis + 1 :])

    def pick(self, data: Array, indices: Array) -> Any:
        return np.take(data, indices, self.axis)


class ElementLookup(Lookup):
    """An index for each element of the result."""

    def shape(self, data: tuple[int, ...], indices: tuple[int, ...]) -> tuple[int, ...]:
        require(len(data) == len(indices), "the data and the indices differ in rank")
        return indices

    def pick(self, data: Array, indices: Array) -> Any:
        index: list[Array] = list(np.indices(indices.shape, sparse=True))
        index[self.axis] = indices
        return data[tuple(index)]


class CoordinateLookup(Lookup):
    """The indices' last axis holds coordinates from `axis` on. Earlier axes are shared."""

    def shape(self, data: tuple[int, ...], indices: tuple[int, ...]) -> tuple[int, ...]:
        require(self.axis + indices[-1] <= len(data), "it has more coordinates than axes")
        return (*indices[:-1], *data[self.axis + indices[-1] :])

    def pick(self, data: Array, indices: Array) -> Any:
        shared = np.indices(indices.shape[:-1], sparse=True)[: self.axis]
        return data[(*shared, *np.moveaxis(indices, -1, 0))]


class Overwrite(CoordinateLookup):
    """A copy of the data, with a third operand in place of what the lookup would pick."""

    def output(self, *operands: Spec) -> Spec:
        data, indices, updates = operands
        picked = super().output(data, indices)
        require(picked == updates, f"it would replace {picked} by {updates}")
        return data

    def pick(self, data: Array, indices: Array, *updates: Array) -> Any:
        result = data.copy()
        result[tuple(np.moveaxis(indices, -1, 0))] = updates[0]
        return result
