"""Operators at which the ranks along one axis of the mesh meet.

The four around a tensor-parallel region are Megatron-LM's `copy_to_`, `reduce_from_`,
`gather_from_` and `reduce_scatter_to_..._region` (Korthikanti et al., 2022, figure 5). Each names
its collectives once, so the one that is timed is the one that moves the values.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, ClassVar

import numpy as np

from pipesim.ops.base import Context, Gradients, Kernel, Op, Wanted, streaming
from pipesim.ops.tensors import Array, Spec

SEQUENCE_DIM = 1


def all_reduce(parts: Sequence[Array]) -> list[Array]:
    return [reduce(np.add, parts)] * len(parts)


def all_gather(parts: Sequence[Array]) -> list[Array]:
    return [np.concatenate(parts, SEQUENCE_DIM)] * len(parts)


def reduce_scatter(parts: Sequence[Array]) -> list[Array]:
    total = reduce(np.add, parts)
    length = total.shape[SEQUENCE_DIM] // len(parts)
    return [total[:, rank * length : (rank + 1) * length] for rank in range(len(parts))]


def split(parts: Sequence[Array]) -> list[Array]:
    """Each rank keeps its run of its own copy, so nothing is sent."""
    return [np.array_split(own, len(parts), SEQUENCE_DIM)[rank] for rank, own in enumerate(parts)]


COLLECTIVES: dict[str, Callable[[Sequence[Array]], list[Array]]] = {
    each.__name__: each for each in (all_reduce, all_gather, reduce_scatter, split)
}
"""Each takes a tensor from every rank of a group, and gives one to every rank."""


@dataclass(frozen=True)
class GroupOp(Op):
    """An operator that a group of ranks runs together. Its shapes and kernels are one rank's."""

    axis: str
    ranks: int

    def forward(self, context: Context, *operands: Any) -> tuple[Any, Any]:
        raise TypeError(f"{self.name} needs every rank of its group")

    @abstractmethod
    def forward_group(self, *operands: Sequence[Any]) -> Sequence[tuple[Any, Any]]:
        """As `forward`, where each operand and the result have an entry for every rank."""

    def forward_in(
        self, contexts: Sequence[Context], *operands: Sequence[Any]
    ) -> Sequence[tuple[Any, Any]]:
        """`forward_group` with each rank's context, which only a random operator needs."""
        return self.forward_group(*operands)

    def backward_group(
        self, gradients: Sequence[Array], saved: Sequence[Any], wanted: Wanted
    ) -> Sequence[Gradients]:
        """By default the backward pass needs no peer."""
        return [self.backward(*own, wanted) for own in zip(gradients, saved, strict=True)]

    @property
    def differentiable(self) -> bool:
        return True


class RegionBoundary(GroupOp):
    in_forward: ClassVar[str | None] = None
    in_backward: ClassVar[str | None] = None
    """Names in `COLLECTIVES`. None passes each rank's tensor through."""

    def output(self, *operands: Spec) -> Spec:
        return operands[0]

    def forward_group(self, *operands: Sequence[Any]) -> Sequence[tuple[Any, Any]]:
        return [(each, None) for each in _exchanged(self.in_forward, operands[0])]

    def backward_group(
        self, gradients: Sequence[Array], saved: Sequence[Any], wanted: Wanted
    ) -> Sequence[Gradients]:
        return [[each] for each in _exchanged(self.in_backward, gradients)]

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return self._kernels(self.in_forward, operands[0], output)

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        return self._kernels(self.in_backward, operands[0], output)

    def _kernels(self, collective: str | None, *sides: Spec) -> list[Kernel]:
        if collective is None or collective == "split":
            return []
        whole = max(sides, key=lambda side: side.elements)
        return [streaming(collective, 0, whole)._replace(axis=self.axis)]


def _exchanged(collective: str | None, parts: Sequence[Array]) -> Sequence[Array]:
    return COLLECTIVES[collective](parts) if collective else parts


class RegionInput(RegionBoundary):
    """Before a column-parallel matmul, each rank needs the whole input."""

    @property
    def kind(self) -> type[Op]:
        return RegionInput


class RegionOutput(RegionBoundary):
    """After a row-parallel matmul, the ranks' partial results are summed."""

    @property
    def kind(self) -> type[Op]:
        return RegionOutput


class CopyToRegion(RegionInput):
    in_backward = "all_reduce"


class GatherFromSequenceRegion(RegionInput):
    in_forward, in_backward = "all_gather", "reduce_scatter"

    def output(self, *operands: Spec) -> Spec:
        batch, seq, width = operands[0].shape
        return operands[0].reshaped(batch, seq * self.ranks, width)


class ReduceFromRegion(RegionOutput):
    in_forward = "all_reduce"


class ScatterToSequenceRegion(RegionBoundary):
    """Each rank goes on with its run of the tokens. The runs need not be equal."""

    in_forward, in_backward = "split", "all_gather"

    def output(self, *operands: Spec) -> Spec:
        batch, seq, width = operands[0].shape
        return operands[0].reshaped(batch, -(-seq // self.ranks), width)


@dataclass(frozen=True)
class GatherToReplicatedRegion(RegionBoundary):
    """Gives every rank all tokens again. Each then has the same gradient, so nothing is summed."""

    seq: int
    in_forward, in_backward = "all_gather", "split"

    def output(self, *operands: Spec) -> Spec:
        batch, _, width = operands[0].shape
        return operands[0].reshaped(batch, self.seq, width)


class ReduceScatterToSequenceRegion(RegionOutput):
    in_forward, in_backward = "reduce_scatter", "all_gather"

    def output(self, *operands: Spec) -> Spec:
        batch, seq, width = operands[0].shape
        return operands[0].reshaped(batch, seq // self.ranks, width)
