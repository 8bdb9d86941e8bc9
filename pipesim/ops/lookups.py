"""The operators of recommendation models: pooled lookups and their pairwise interaction.

A batch of bags is a CSR matrix with a row for each sample and a column for each row of the table,
so pooling is one sparse product.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipesim.ops import sparse_algebra as algebra
from pipesim.ops.base import Context, Gradients, Kernel, Op, Saved, Wanted, require, streaming
from pipesim.ops.matmul import matmul_kernel
from pipesim.ops.quantized import FusedRows
from pipesim.ops.sparse import sparse_matmul_kernel, those_wanted
from pipesim.ops.tensors import Array, Csr, Spec, csr, map_values


class EmbeddingBag(Op):
    """The weighted sum of each bag's rows. Operands: the bags and the table.

    With a vector as third operand, the bags hold for each lookup the place of its weight in that.
    """

    def output(self, *operands: Spec) -> Spec:
        bags, table = operands[:2]
        require(bags.is_csr, f"it needs a sparse input, but has {bags}. Give the input `lookups`")
        require(
            bags.shape[1] == table.shape[0],
            f"its input {bags} does not suit a table of {table.shape[0]} rows",
        )
        return Spec((bags.shape[0], table.shape[1]), table.dtype)

    def forward(self, context: Context, *operands: Any) -> tuple[Array, Any]:
        weighted = _weighted(operands)
        return algebra.csr_dot_dense(weighted, operands[1]), (weighted, *operands)

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        weighted, bags, table, *lookup_weights = saved
        parts = [
            gradient @ table.T if wanted[0] else None,
            algebra.csr_transpose_dot_dense(weighted, gradient) if wanted[1] else None,
            *(None for _ in lookup_weights),
        ]
        if any(wanted[2:]):
            parts[2] = of_weights = np.zeros_like(lookup_weights[0])
            np.add.at(of_weights, bags.data, algebra.sampled_dot(gradient, table, bags))
        return parts

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        pooling = sparse_matmul_kernel("embedding_bag", operands[0], operands[1], output.dtype)
        gathered = output.reshaped(operands[0].nonzeros or 0)
        return [*(streaming("gather", 0, gathered, gathered) for _ in operands[2:]), pooling]

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        kinds = ("embedding_bag", "csr_transpose_dot", "embedding_bag")
        kernels = [
            sparse_matmul_kernel(kind, operands[0], operands[1], output.dtype) for kind in kinds
        ]
        return those_wanted(kernels, wanted)

    def saved_for_backward(self, operands: Sequence[Spec], output: Spec) -> Saved:
        return Saved(operands=(0,))

    def sparse_gradient_rows(self, operands: Sequence[Spec]) -> int | None:
        return operands[0].nonzeros


@dataclass(frozen=True)
class QuantizedEmbeddingBag(Op):
    """An embedding bag over a table of fused 8-bit rows. Only the rows looked up are unpacked."""

    rows: FusedRows

    def output(self, *operands: Spec) -> Spec:
        bags, table, *lookup_weights = operands
        dtype = (lookup_weights[0] if lookup_weights else bags).dtype
        return EmbeddingBag().output(bags, Spec((table.shape[0], self.rows.width(table)), dtype))

    def forward(self, context: Context, *operands: Any) -> tuple[Array, Any]:
        bags, table = _weighted(operands), operands[1]
        if bags.nnz < len(table):
            table = table[bags.indices]
            bags = csr(bags.data, np.arange(bags.nnz), bags.indptr, bags.nnz)
        return algebra.csr_dot_dense(bags, self.rows.unpack(table, bags.dtype)), None

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return EmbeddingBag().kernels(operands, output)


def _weighted(operands: Sequence[Any]) -> Csr:
    bags, _, *lookup_weights = operands
    return map_values(bags, lookup_weights[0].take) if lookup_weights else bags


class DotInteraction(Op):
    """The first operand, then the dot products of all pairs of operands."""

    def output(self, *operands: Spec) -> Spec:
        first = operands[0]
        alike = all(each.shape == first.shape and each.is_float for each in operands)
        require(alike and len(first.shape) == 2, "it needs vectors of values, all of one width")
        return first.reshaped(first.shape[0], first.shape[1] + len(operands) ** 2)

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        vectors = np.stack(operands, axis=1)
        products = (vectors @ vectors.mT).reshape(len(vectors), -1)
        return np.hstack([operands[0], products]), vectors

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        samples, count, width = saved.shape
        of_products = gradient[:, width:].reshape(samples, count, count)
        of_vectors = (of_products + of_products.mT) @ saved
        of_vectors[:, 0] += gradient[:, :width]
        return [of_vectors[:, index] if each else None for index, each in enumerate(wanted)]

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        (samples, width), count = operands[0].shape, len(operands)
        return [
            streaming("elementwise", 0, *operands, *operands),
            matmul_kernel(samples, count, count, width, output.dtype),
            streaming("elementwise", 0, output, output),
        ]

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        (samples, width), count = operands[0].shape, len(operands)
        return 2 * [matmul_kernel(samples, count, width, count, output.dtype)]

    def saved_for_backward(self, operands: Sequence[Spec], output: Spec) -> Saved:
        return Saved(operands=tuple(range(len(operands))))
