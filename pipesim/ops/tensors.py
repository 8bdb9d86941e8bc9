"""Tensors as the simulator sees them: described without values, or with them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pipesim.formats import FLOAT_FORMATS, ITEM_BYTES

Array = NDArray[Any]
Csr = Any
"""A `scipy.sparse.csr_array`. A row may hold a column twice, as a bag of lookups does."""


@dataclass(frozen=True)
class Spec:
    """A tensor without its values. Activations have one micro-batch on axis 0."""

    shape: tuple[int, ...]
    dtype: str
    nonzeros: int | None = None
    """Stored values of a sparse tensor; None for a dense one."""
    whole_rows: bool = False
    """A sparse tensor is CSR, unless it stores whole rows."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        if self.nonzeros is None:
            return self.elements * ITEM_BYTES[self.dtype]
        if self.whole_rows:
            indices = self.nonzeros * self.shape[0] // self.elements
        else:
            indices = self.nonzeros + self.shape[0] + 1
        return self.nonzeros * ITEM_BYTES[self.dtype] + indices * ITEM_BYTES["int32"]

    @property
    def is_csr(self) -> bool:
        return self.nonzeros is not None and not self.whole_rows

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOAT_FORMATS

    @property
    def rows(self) -> int:
        """How many vectors lie along the last axis."""
        return math.prod(self.shape[:-1])

    def reshaped(self, *shape: int) -> Self:
        return replace(self, shape=shape, nonzeros=None, whole_rows=False)

    def __str__(self) -> str:
        storage = "row-sparse " if self.whole_rows else "CSR " * self.is_csr
        return f"{storage}{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class RowSparse:
    """Some rows of a tensor, such as those that a batch touches. `rows` is sorted and unique."""

    rows: Array
    values: Array
    shape: tuple[int, ...]

    @classmethod
    def summing(cls, rows: Array, values: Array, shape: tuple[int, ...]) -> Self:
        """From rows that may repeat."""
        order = np.argsort(rows, kind="stable")
        unique, starts = np.unique(rows[order], return_index=True)
        return cls(unique, np.add.reduceat(values[order], starts), shape)

    def to_dense(self) -> Array:
        table = np.zeros(self.shape, self.values.dtype)
        table[self.rows] = self.values
        return table

    def transposed(self) -> Array:
        """Dense, and laid out by its own rows, so that flattening it copies nothing."""
        matrix = np.zeros(self.shape[::-1], self.values.dtype)
        matrix[:, self.rows] = self.values.T
        return matrix


Gradient = Array | RowSparse


def dense(tensor: Any) -> Array:
    if isinstance(tensor, RowSparse):
        return tensor.to_dense()
    array: Array = tensor.toarray() if is_csr(tensor) else tensor
    return array


def csr(values: Array, columns: Array, row_starts: Array, width: int) -> Csr:
    """Shares its arrays, and checks no index."""
    from scipy.sparse import csr_array

    return csr_array((values, columns, row_starts), shape=(len(row_starts) - 1, width))


def is_csr(tensor: object) -> bool:
    """Tells without importing SciPy."""
    return hasattr(tensor, "indptr")


def stored_values(tensor: Any) -> Array:
    if isinstance(tensor, RowSparse):
        return tensor.values
    values: Array = np.asarray(tensor.data) if is_csr(tensor) else tensor
    return values


def map_values(tensor: Any, function: Callable[[Array], Array]) -> Any:
    """The tensor with other stored values, in the same places."""
    if isinstance(tensor, RowSparse):
        return replace(tensor, values=function(tensor.values))
    if is_csr(tensor):
        return csr(function(tensor.data), tensor.indices, tensor.indptr, tensor.shape[1])
    return function(tensor)
