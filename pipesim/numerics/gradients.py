"""Arithmetic on gradients that leaves row-sparse ones sparse."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

import numpy as np

from pipesim.ops.tensors import Array, Gradient, RowSparse, dense, map_values, stored_values

_CHUNK = 2**15


def added(a: Gradient, b: Gradient) -> Gradient:
    """A new tensor."""
    if isinstance(a, RowSparse):
        if not isinstance(b, RowSparse):
            return added(b, a)
        total = on_rows(a, rows_of_either(a, b))
        add_to_rows(total.values, np.searchsorted(total.rows, b.rows), b.values)
        return total
    return add_into(a.copy(), b) if isinstance(b, RowSparse) else a + b


def rows_of_either(a: RowSparse, b: RowSparse) -> Array:
    """Sorted. np.union1d is many times slower."""
    is_stored = np.zeros(a.shape[0], bool)
    is_stored[a.rows] = is_stored[b.rows] = True
    return np.flatnonzero(is_stored)


def on_rows(tensor: RowSparse, rows: Array) -> RowSparse:
    """A copy that stores these rows, which include its own."""
    values = np.zeros((len(rows), *tensor.shape[1:]), tensor.values.dtype)
    values[np.searchsorted(rows, tensor.rows)] = tensor.values
    return RowSparse(rows, values, tensor.shape)


def row_blocks(values: Array) -> Iterator[slice]:
    """A few rows at a time, since indexing by rows makes a copy of them."""
    step = max(1, _CHUNK // max(1, math.prod(values.shape[1:])))
    return (slice(first, first + step) for first in range(0, len(values), step))


def add_to_rows(table: Array, rows: Array, values: Array, factor: float = 1.0) -> None:
    for block in row_blocks(values):
        table[rows[block]] += values[block] * factor


def add_into(total: Gradient, part: Gradient) -> Gradient:
    """Writes to the total, if that is dense."""
    if isinstance(total, RowSparse):
        return added(total, part)
    if isinstance(part, RowSparse):
        add_to_rows(total, part.rows, part.values)
    else:
        total += part
    return total


def summed(parts: Iterable[Gradient]) -> Gradient:
    return reduce(added, parts)


def scaled(gradient: Gradient, factor: float) -> Gradient:
    result: Gradient = gradient if factor == 1 else map_values(gradient, lambda x: x * factor)
    return result


def chunks(values: Array, at_least: type[np.floating] = np.float32) -> Iterator[Array]:
    """A few values at a time, so that temporaries stay in cache and long sums stay accurate."""
    flat = np.ravel(values)
    precision = np.float64 if flat.itemsize == 8 else at_least
    for start in range(0, len(flat), _CHUNK):
        yield flat[start : start + _CHUNK].astype(precision, copy=False)


def norm(tensor: Gradient) -> float:
    return math.sqrt(sum(float(chunk @ chunk) for chunk in chunks(stored_values(tensor))))


def rows_of(gradient: RowSparse, rows: slice) -> RowSparse:
    inside = slice(*np.searchsorted(gradient.rows, [rows.start, rows.stop]))
    shape = (rows.stop - rows.start, *gradient.shape[1:])
    return RowSparse(gradient.rows[inside] - rows.start, gradient.values[inside], shape)


def joined(shards: Sequence[Gradient], dim: int = 0) -> Gradient:
    """The whole, from consecutive runs of one dimension: of the rows, if it is row-sparse."""
    sparse = [shard for shard in shards if isinstance(shard, RowSparse)]
    if len(sparse) < len(shards):
        return np.concatenate([dense(shard) for shard in shards], dim)
    starts = np.cumsum([0, *(shard.shape[0] for shard in sparse)])
    rows = np.concatenate([shard.rows + at for shard, at in zip(sparse, starts, strict=False)])
    values = np.concatenate([shard.values for shard in sparse])
    return RowSparse(rows, values, (int(starts[-1]), *sparse[0].shape[1:]))


class Accumulator:
    """Sums by name. It writes in place only to arrays that it has made itself."""

    def __init__(self) -> None:
        self.totals: dict[str, Gradient] = {}
        self._made: dict[str, Gradient] = {}

    def add(self, name: str, part: Gradient) -> None:
        total = self.totals.get(name)
        if total is None:
            self.totals[name] = part
        elif isinstance(total, np.ndarray) and self._made.get(name) is total:
            add_into(total, part)
        else:
            self.totals[name] = self._made[name] = added(total, part)

    def replace(self, name: str, total: Gradient) -> None:
        self._made.pop(name, None)
        self.totals[name] = total
