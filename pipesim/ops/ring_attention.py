"""Attention on a sequence that the context-parallel ranks share (Liu et al., 2023).

The sequence is cut into twice as many runs as there are ranks, and each rank has an early run and
a late one. Under a causal mask, all then compute as many scores:

    runs    0 1 2 3 4 5
    rank    0 1 2 2 1 0

Keys and values go around the ring, and their gradients go around it again to their owners.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from pipesim.ops.attention import Attention
from pipesim.ops.base import Context, Crop, Gradients, Kernel, Op, Saved, Wanted
from pipesim.ops.collectives import SEQUENCE_DIM, GroupOp
from pipesim.ops.tensors import Array, Spec

_QUERIES_DIM, _KEYS_DIM = 2, 3
"""Of the probabilities, which dropout masks."""


def balanced_runs(length: int, ranks: int, rank: int) -> list[slice]:
    """The two runs of a sequence that a rank has."""
    run = length // (2 * ranks)
    return [slice(index * run, (index + 1) * run) for index in (rank, 2 * ranks - 1 - rank)]


def own_tokens(length: int, ranks: int, rank: int) -> Crop:
    return Crop(SEQUENCE_DIM, length, np.r_[tuple(balanced_runs(length, ranks, rank))])


class _Attended(NamedTuple):
    """What one run of queries leaves for the backward pass."""

    keys: int
    """How many of the sequence's first keys it read."""
    saved: Any


@dataclass(frozen=True)
class RingAttention(GroupOp):
    """Has the operands of `core`, each rank with its own tokens of them.

    A rank attends once all keys have passed by. Real kernels merge partial softmaxes as the keys
    come, which gives the same values, and is what is timed.
    """

    core: Attention

    @property
    def kind(self) -> type[Op]:
        return Attention

    @property
    def is_random(self) -> bool:
        return self.core.is_random

    def output(self, *operands: Spec) -> Spec:
        return self.core.output(*operands)

    def forward_group(self, *operands: Sequence[Any]) -> Sequence[tuple[Any, Any]]:
        return self.forward_in([Context()] * self.ranks, *operands)

    def forward_in(
        self, contexts: Sequence[Context], *operands: Sequence[Any]
    ) -> Sequence[tuple[Any, Any]]:
        by_rank = list(zip(*operands, strict=True))
        queries, keys, values = zip(*map(self.core.unpacked, by_rank), strict=True)
        passed = zip(self._passed_around(keys), self._passed_around(values), strict=True)
        return [
            self._attend(contexts[rank], rank, queries[rank], *whole, *by_rank[rank][3:])
            for rank, whole in enumerate(passed)
        ]

    def backward_group(
        self, gradients: Sequence[Array], saved: Sequence[Any], wanted: Wanted
    ) -> Sequence[Gradients]:
        parts = map(self._gradients, gradients, saved, [max(3, len(wanted))] * self.ranks)
        of_q, of_k, of_v, *of_weights = zip(*parts, strict=True)
        returned = self._summed_around(of_k), self._summed_around(of_v)
        by_rank = zip(of_q, *returned, *of_weights, strict=True)
        if len(wanted) == 1:
            return [[np.concatenate(own, axis=-1)] for own in by_rank]
        return [
            [part if is_wanted else None for part, is_wanted in zip(own, wanted, strict=True)]
            for own in by_rank
        ]

    def _attend(
        self, context: Context, rank: int, q: Array, k: Array, v: Array, *weights: Array
    ) -> tuple[Array, list[_Attended]]:
        """A run of queries meets the keys before it as it would those of a KV cache."""
        length, results, saved = k.shape[SEQUENCE_DIM], [], []
        runs = balanced_runs(length, self.ranks, rank)
        for run, queries in zip(runs, np.split(q, 2, SEQUENCE_DIM), strict=True):
            end = run.stop if self.core.causal else length
            crops = Crop(_QUERIES_DIM, length, np.r_[run]), Crop(_KEYS_DIM, length, np.arange(end))
            result, own = replace(self.core, cache_position=run.start).forward(
                context._replace(crops=crops), queries, k[:, :end], v[:, :end], *weights
            )
            results.append(result)
            saved.append(_Attended(end, own))
        return np.concatenate(results, SEQUENCE_DIM), saved

    def _gradients(self, gradient: Array, saved: list[_Attended], operands: int) -> list[Array]:
        """Of a rank's own queries, of all keys and values, and of any weights."""
        length, by_run = self.ranks * gradient.shape[SEQUENCE_DIM], []
        for half, (keys, own) in zip(np.split(gradient, 2, SEQUENCE_DIM), saved, strict=True):
            parts: list[Any] = list(self.core.backward(half, own, [True] * operands))
            parts[1:3] = (np.pad(each, ((0, 0), (0, length - keys), (0, 0))) for each in parts[1:3])
            by_run.append(parts)
        of_q, *of_others = zip(*by_run, strict=True)
        return [np.concatenate(of_q, SEQUENCE_DIM), *(early + late for early, late in of_others)]

    def _passed_around(self, blocks: Sequence[Array]) -> list[Array]:
        """What each rank has seen after a whole turn, in the order of the sequence."""
        batch, own, width = blocks[0].shape
        seen = [np.empty((batch, self.ranks * own, width), blocks[0].dtype) for _ in blocks]
        for hop in range(self.ranks):
            for rank, block in enumerate(blocks):
                seen[rank][:, self._tokens(own, rank - hop)] = block
            blocks = _to_next_rank(blocks)
        return seen

    def _summed_around(self, gradients: Sequence[Array]) -> Sequence[Array]:
        """Each block's gradient follows its path, and each rank adds to it what it has."""
        own = gradients[0].shape[SEQUENCE_DIM] // self.ranks
        sums: Sequence[Array] = [np.zeros_like(each[:, :own]) for each in gradients]
        for hop in range(self.ranks):
            parts = (each[:, self._tokens(own, rank - hop)] for rank, each in enumerate(gradients))
            sums = _to_next_rank([*map(np.add, sums, parts)])
        return sums

    def _tokens(self, own: int, owner: int) -> Array:
        return own_tokens(self.ranks * own, self.ranks, owner % self.ranks).indices

    def whole(self, spec: Spec) -> Spec:
        """An operand or the result, with the tokens of all ranks. Weights have none."""
        if len(spec.shape) != 3:
            return spec
        batch, own, width = spec.shape
        return spec.reshaped(batch, self.ranks * own, width)

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return self._share(self.core.kernels([*map(self.whole, operands)], self.whole(output)))

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        whole = [*map(self.whole, operands)]
        return self._share(self.core.gradient_kernels(whole, self.whole(output), wanted))

    def saved_for_backward(self, operands: Sequence[Spec], output: Spec) -> Saved:
        return self.core.saved_for_backward(operands, output)

    def _share(self, kernels: Sequence[Kernel]) -> list[Kernel]:
        """One rank's part of what attention on the whole sequence would launch."""
        shared = []
        for kernel in kernels:
            shape = kernel.shape
            if len(shape) == 4:  # its queries are a part of each head's
                shape = (*shape[:2], -(-shape[2] // self.ranks), shape[3])
            flops, moved_bytes = kernel.flops / self.ranks, kernel.moved_bytes / self.ranks
            shared.append(kernel._replace(flops=flops, moved_bytes=moved_bytes, shape=shape))
        return shared


def _to_next_rank(blocks: Sequence[Array]) -> list[Array]:
    return [blocks[-1], *blocks[:-1]]
