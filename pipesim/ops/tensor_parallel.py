"""Operators whose work depends on which tensor-parallel rank runs them.

Each costs what the plain operator costs on the rank's shard.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from pipesim.ops.base import Context, Gradients, Kernel, Op, Saved, Wanted, streaming
from pipesim.ops.collectives import GroupOp, all_reduce
from pipesim.ops.embeddings import Embedding, Positions
from pipesim.ops.losses import IGNORED_TARGET, CrossEntropy
from pipesim.ops.matmul import Linear, as_matrix
from pipesim.ops.norms import RmsNorm, row_mean_of_product
from pipesim.ops.tensors import Array, RowSparse, Spec


@dataclass(frozen=True)
class RowParallelLinear(Linear):
    """The ranks' results will be summed, so only the first adds the bias."""

    axis: str

    @property
    def kind(self) -> type[Op]:
        return Linear

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        return super().forward(
            context, *(operands[:2] if context.coordinate[self.axis] else operands)
        )


@dataclass(frozen=True, kw_only=True)
class PartialPositions(Positions):
    """On lookups that are still to be summed, so only the first rank adds the positions."""

    axis: str

    @property
    def kind(self) -> type[Op]:
        return Positions

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        result, saved = super().forward(context, *operands)
        return operands[0] if context.coordinate[self.axis] else result, saved


@dataclass(frozen=True, kw_only=True)
class VocabParallelEmbedding(Embedding):
    """A rank holds a run of the table's rows, and gives zeros for the other ranks' tokens."""

    axis: str

    @property
    def kind(self) -> type[Op]:
        return Embedding

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        tokens, table = operands
        rows = tokens - context.coordinate[self.axis] * len(table)
        is_own = (rows >= 0) & (rows < len(table))
        result = np.zeros((*tokens.shape, table.shape[1]), table.dtype)
        result[is_own] = table[rows[is_own]]
        trains = is_own & (tokens != self.padding_index)
        return result, (trains, rows[trains], table.shape)

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        trains, rows, shape = saved
        return [None, RowSparse.summing(rows, gradient[trains], shape)]


@dataclass(frozen=True)
class VocabParallelCrossEntropy(GroupOp, CrossEntropy):
    """The logits are never gathered: the ranks exchange three numbers for each token.

    Those are the largest logit, the sum of exponentials and the target's logit.
    """

    vocab: int
    """The logits past it are padding, and count for nothing."""

    @property
    def kind(self) -> type[Op]:
        return CrossEntropy

    def forward_group(self, *operands: Sequence[Any]) -> Sequence[tuple[Any, Any]]:
        shape, width = operands[0][0].shape, operands[0][0].shape[-1]
        starts = range(0, self.ranks * width, width)
        logits = [as_matrix(each).copy() for each in operands[0]]
        for own, start in zip(logits, starts, strict=True):
            own[:, max(0, self.vocab - start) :] = -np.inf
        largest = reduce(np.maximum, [own.max(axis=1, keepdims=True) for own in logits])

        counted, hits, chosen = [], [], []
        for own, start, target in zip(logits, starts, map(np.ravel, operands[1]), strict=True):
            own -= largest
            rows = np.flatnonzero((target >= start) & (target < start + width))
            counted.append(np.flatnonzero(target != IGNORED_TARGET))
            hits.append((rows, target[rows] - start))
            chosen.append(np.zeros(len(own), own.dtype))
            chosen[-1][rows] = own[hits[-1]]
            np.exp(own, out=own)
        sums = all_reduce([exps.sum(axis=1) for exps in logits])
        by_rank = zip(logits, sums, all_reduce(chosen), counted, hits, strict=True)
        return [
            (np.sum(np.log(totals[rows]) - picked[rows]), (exps, totals, rows, own_hits, shape))
            for exps, totals, picked, rows, own_hits in by_rank
        ]


@dataclass(frozen=True)
class ShardedRmsNorm(GroupOp):
    """A norm over features that the ranks share out. Each pass sums one number for each token."""

    norm: RmsNorm

    def output(self, *operands: Spec) -> Spec:
        return self.norm.output(*operands)

    def forward_group(self, *operands: Sequence[Any]) -> Sequence[tuple[Any, Any]]:
        variance = self._mean([row_mean_of_product(x, x) for x in operands[0]])
        return [self.norm.normalised(x, variance, own) for x, *own in zip(*operands, strict=True)]

    def backward_group(
        self, gradients: Sequence[Array], saved: Sequence[Any], wanted: Wanted
    ) -> Sequence[Gradients]:
        by_rank = list(zip(gradients, saved, strict=True))
        along = self._mean([row_mean_of_product(x * own[2], own[0]) for x, own in by_rank])
        return [
            [
                (gradient * scale - unit * along) * inverse_deviation if wanted[0] else None,
                as_matrix(gradient * unit).sum(axis=0) if wanted[1] else None,
            ]
            for gradient, (unit, inverse_deviation, scale) in by_rank
        ]

    def _mean(self, parts: Sequence[Array]) -> Array:
        return all_reduce(parts)[0] / self.ranks

    def _exchange(self, output: Spec) -> Kernel:
        return streaming("all_reduce", 0, Spec((output.rows, 1), "fp32"))._replace(axis=self.axis)

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return [*self.norm.kernels(operands, output), self._exchange(output)]

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        own = self.norm.gradient_kernels(operands, output, wanted)
        return own + [self._exchange(output)] * wanted[0]

    def saved_for_backward(self, operands: Sequence[Spec], output: Spec) -> Saved:
        return self.norm.saved_for_backward(operands, output)
