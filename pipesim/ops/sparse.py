"""Operators on sparse tensors: the casts, and the products with a weight."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.formats import ITEM_BYTES
from pipesim.ops import sparse_algebra as algebra
from pipesim.ops.base import (
    Context,
    Gradients,
    Kernel,
    Op,
    Saved,
    Wanted,
    require,
    require_floats,
    streaming,
)
from pipesim.ops.matmul import as_matrix
from pipesim.ops.tensors import Array, Csr, RowSparse, Spec, csr, dense


def sparse_matmul_kernel(kind: str, sparse: Spec, table: Spec, dtype: str) -> Kernel:
    """Each non-zero meets one row of a dense table. The shape is rows, non-zeros, table bytes."""
    rows, nonzeros, width = sparse.shape[0], sparse.nonzeros or 0, table.shape[1]
    vectors_bytes = (nonzeros * ITEM_BYTES[table.dtype] + rows * ITEM_BYTES[dtype]) * width
    shape = (rows, nonzeros, table.size_bytes)
    return Kernel(kind, 2.0 * nonzeros * width, sparse.size_bytes + vectors_bytes, dtype, shape)


def cast_kernel(source: Spec, sparse: Spec) -> Kernel:
    shape = (source.shape[0], sparse.nonzeros or 0, 0)
    return Kernel("dense_to_csr", 0, source.size_bytes, source.dtype, shape)


def those_wanted(kernels: Sequence[Kernel], wanted: Wanted) -> list[Kernel]:
    return [kernel for kernel, is_wanted in zip(kernels, wanted, strict=False) if is_wanted]


class StorageCast(Op):
    """Changes how a tensor is stored, and none of its values."""

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        return [gradient]


class ToDense(StorageCast):
    def output(self, *operands: Spec) -> Spec:
        (x,) = operands
        require(x.nonzeros is not None, f"its input {x} is dense already")
        return x.reshaped(*x.shape)

    def forward(self, context: Context, *operands: Any) -> tuple[Array, Any]:
        return dense(operands[0]), None


@dataclass(frozen=True)
class ToCsr(StorageCast):
    """An input that is CSR already passes through, which lets one stage hand it to another."""

    density: float = 1.0
    """What the costs assume. An estimate has no values to count."""

    def output(self, *operands: Spec) -> Spec:
        (x,) = operands
        require(x.is_float and len(x.shape) == 2, f"it needs a vector for each sample, not {x}")
        require(not x.is_csr or self.density == 1, f"{x} has its own density. Remove `density`")
        return x if x.is_csr else replace(x, nonzeros=round(self.density * x.elements))

    def forward(self, context: Context, *operands: Any) -> tuple[Csr, Any]:
        return algebra.to_csr(operands[0]), None

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return [] if operands[0].is_csr else [cast_kernel(operands[0], output)]


@dataclass(frozen=True)
class ToRowSparse(StorageCast):
    """Leaves out the samples that are all zero."""

    density: float = 1.0
    """The share of samples that the costs assume to be stored."""

    def output(self, *operands: Spec) -> Spec:
        (x,) = operands
        require_floats(x)
        stored_rows = math.ceil(self.density * x.shape[0])
        return replace(x, nonzeros=stored_rows * math.prod(x.shape[1:]), whole_rows=True)

    def forward(self, context: Context, *operands: Array) -> tuple[RowSparse, Any]:
        return algebra.to_row_sparse(operands[0]), None


@dataclass(frozen=True)
class CsrTimesDense(Op):
    """x @ weight + an optional bias. The weight's gradient, x.T @ gradient, is row-sparse."""

    transpose: bool = False
    """The weight is stored [out, in]. Its gradient then has every row."""

    def output(self, *operands: Spec) -> Spec:
        x, table = operands[0], self._table(operands[1])
        require(x.is_csr, f"it needs a sparse input, but has {x}. Give the input a `density`")
        require(x.shape[1] == table.shape[0], f"{x} does not suit a weight for {table.shape[0]}")
        return Spec((x.shape[0], table.shape[1]), table.dtype)

    def forward(self, context: Context, *operands: Any) -> tuple[Array, Any]:
        x, weight, *bias = operands
        table = weight.T if self.transpose else weight
        result = algebra.csr_dot_dense(x, table)
        if bias:
            result += bias[0]
        return result, (x, table)

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        x, table = saved
        of_table = algebra.csr_transpose_dot_dense(x, gradient) if wanted[1] else None
        return [
            gradient @ table.T if wanted[0] else None,
            of_table.transposed() if of_table and self.transpose else of_table,
            *(gradient.sum(axis=0) if bias_wanted else None for bias_wanted in wanted[2:]),
        ]

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return [
            sparse_matmul_kernel("csr_dot", operands[0], self._table(operands[1]), output.dtype)
        ]

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        x, table = operands[0], self._table(operands[1])
        kernels = [
            sparse_matmul_kernel(k, x, table, output.dtype)
            for k in ("csr_dot", "csr_transpose_dot")
        ]
        return those_wanted([*kernels, streaming("reduction", output.elements, output)], wanted)

    def saved_for_backward(self, operands: Sequence[Spec], output: Spec) -> Saved:
        return Saved(operands=(0,))

    def _table(self, weight: Spec) -> Spec:
        return weight.reshaped(*weight.shape[::-1]) if self.transpose else weight

    def sparse_gradient_rows(self, operands: Sequence[Spec]) -> int | None:
        return None if self.transpose else operands[0].nonzeros


class CsrTimesRowSparse(CsrTimesDense):
    """Operands: a CSR input, the rows that the weight stores, and the sorted numbers of those."""

    def output(self, *operands: Spec) -> Spec:
        x, values, _ = operands
        return super().output(x, values.reshaped(x.shape[-1], values.shape[1]))

    def forward(self, context: Context, *operands: Any) -> tuple[Array, Any]:
        x, values, rows = operands
        _require_indices_below(rows, x.shape[1])
        weight = RowSparse(rows, values, (x.shape[1], values.shape[1]))
        return algebra.csr_dot_row_sparse(x, weight), (x, weight)

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        x, weight = saved
        of_x = None
        if wanted[0]:
            of_x = np.zeros(x.shape, gradient.dtype)
            of_x[:, weight.rows] = gradient @ weight.values.T
        return [of_x, x[:, weight.rows].T @ gradient if wanted[1] else None, None]

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return super().kernels(self._matched(operands), output)

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        return super().gradient_kernels(self._matched(operands), output, wanted[:2])

    def _matched(self, operands: Sequence[Spec]) -> list[Spec]:
        """Only the non-zeros that meet a stored row do work."""
        x, values, _ = operands
        return [replace(x, nonzeros=(x.nonzeros or 0) * values.shape[0] // x.shape[1]), values]

    def sparse_gradient_rows(self, operands: Sequence[Spec]) -> int | None:
        return None  # the gradient has each row that the weight stores


@dataclass(frozen=True)
class DenseTimesCsr(Op):
    """x @ weight. Operands: the input, then the weight's values, columns and row starts."""

    width: int

    def output(self, *operands: Spec) -> Spec:
        x, rows = operands[0], operands[3].elements - 1
        require(
            x.is_float and x.nonzeros is None and x.shape[-1] == rows,
            f"it needs dense values of width {rows}, but its input is {x}",
        )
        return x.reshaped(*x.shape[:-1], self.width)

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        x, values, columns, row_starts = operands
        _require_indices_below(columns, self.width)
        _require_indices_below(np.diff(row_starts, prepend=0, append=len(values)), len(values) + 1)
        weight = csr(values, columns, row_starts, self.width)
        result = algebra.dense_dot_csr(as_matrix(x), weight)
        return result.reshape(*x.shape[:-1], -1), (x, weight)

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        x, weight = saved
        rows = as_matrix(gradient)
        return [
            (rows @ weight.T).reshape(x.shape) if wanted[0] else None,
            algebra.sampled_dot(as_matrix(x).T, rows.T, weight) if wanted[1] else None,
            None,
            None,
        ]

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        """A library keeps such a weight transposed, which makes this a CSR product."""
        x, values = operands[:2]
        weight = Spec((self.width, x.shape[-1]), values.dtype, values.elements)
        return [sparse_matmul_kernel("csr_dot", weight, x.reshaped(x.shape[-1], x.rows), x.dtype)]

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        return those_wanted(2 * self.kernels(operands, output), wanted)

    def saved_for_backward(self, operands: Sequence[Spec], output: Spec) -> Saved:
        return Saved(operands=(0,))


def _require_indices_below(indices: Array, high: int) -> None:
    """A weight's structure may come from a file, and SciPy would read wherever it points."""
    if indices.dtype.kind not in "iu" or indices.min() < 0 or indices.max() >= high:
        message = "a sparse weight has indices that are out of range or out of order."
        raise ScenarioError(f"{message} Is the file this model's?", "model.weights")
