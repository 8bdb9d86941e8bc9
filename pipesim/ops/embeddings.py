"""Token and position embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipesim.ops.base import Context, Gradients, Kernel, Op, Saved, Wanted, require, streaming
from pipesim.ops.matmul import as_matrix
from pipesim.ops.tensors import Array, RowSparse, Spec


@dataclass(frozen=True)
class Embedding(Op):
    """Rows of a [vocab, width] table. Operands: the indices and the table."""

    sparse_gradient: bool = False
    """Whether the framework stores only the rows that were read. It changes costs, not values."""
    padding_index: int | None = None
    """As PyTorch's `padding_idx`: lookups of this row give it no gradient."""

    def output(self, *operands: Spec) -> Spec:
        indices, table = operands
        require(not indices.is_float, f"it needs indices (dtype int), but its input is {indices}")
        return table.reshaped(*indices.shape, table.shape[1])

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        indices, table = operands
        return table[indices], (indices, table.shape)

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        indices, shape = saved
        if self.padding_index is not None:
            gradient = np.where((indices == self.padding_index)[..., None], 0, gradient)
        return [None, RowSparse.summing(indices.ravel(), as_matrix(gradient), shape)]

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return [streaming("gather", 0, output, output, operands[0])]

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        return [streaming("scatter", output.elements, output, output, operands[0])]

    def saved_for_backward(self, operands: Sequence[Spec], output: Spec) -> Saved:
        return Saved(operands=(0,))

    def sparse_gradient_rows(self, operands: Sequence[Spec]) -> int | None:
        return operands[0].elements if self.sparse_gradient else None


@dataclass(frozen=True)
class Positions(Op):
    """Adds a learned vector to each position. Operands: the input and the table.

    The input may be longer than the table, as a serving batch of several requests is.
    """

    cache_position: int = 0
    """Of the first token in its sequence."""

    def output(self, *operands: Spec) -> Spec:
        x, table = operands
        require(
            x.is_float and len(x.shape) == 3 and x.shape[2] == table.shape[1],
            f"it needs [seq, {table.shape[1]}] values for each sample, but its input is {x}",
        )
        return x

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        x, table = operands
        rows = self.cache_position + context.positions(x.shape[1])
        return x + table[rows], (rows, table.shape)

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        rows, shape = saved
        return [
            gradient if wanted[0] else None,
            RowSparse(rows, gradient.sum(axis=0), shape) if wanted[1] else None,
        ]

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        used = output.reshaped(*output.shape[1:])
        return [streaming("elementwise", output.elements, output, output, used)]

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        return [streaming("reduction", output.elements, output, operands[1])] * wanted[1]


class TokenType(Op):
    """BERT's: adds the first segment's vector to every token. Operands: the input and the table."""

    def output(self, *operands: Spec) -> Spec:
        return operands[0]

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        x, table = operands
        return x + table[0], table.shape

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        of_table = None
        if wanted[1]:
            of_table = RowSparse(np.arange(1), as_matrix(gradient).sum(0, keepdims=True), saved)
        return [gradient if wanted[0] else None, of_table]
