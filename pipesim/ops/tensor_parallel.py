"""Operators whose work depends on which tensor-parallel rank runs them.

Each costs what the plain operator costs on the rank's shard.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from pipesim.ops.base import Context, Gradients, Op, Wanted
from pipesim.ops.collectives import GroupOp, all_reduce
from pipesim.ops.embeddings import Embedding, Positions
from pipesim.ops.losses import IGNORED_TARGET, CrossEntropy
from pipesim.ops.matmul import Linear, as_matrix
from pipesim.ops.tensors import Array, RowSparse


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
