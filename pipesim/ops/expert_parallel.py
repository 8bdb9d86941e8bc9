"""Rows travel to the ranks that hold their experts, and come back: an all-to-all each way.

A group is numbered with its expert-tensor ranks innermost. All of those hold a part of the same
experts, so each gets the same rows, and their results are summed on the way back.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pipesim.ops.base import Gradients, Kernel, Wanted, streaming
from pipesim.ops.collectives import GroupOp, RegionBoundary
from pipesim.ops.tensors import Array, Spec

EXPERT_AXIS, TENSOR_AXIS, GROUP_AXIS = "ep", "etp", "etp_ep"
EXPERT_AXES = (EXPERT_AXIS, TENSOR_AXIS, GROUP_AXIS)


@dataclass(frozen=True)
class ExpertExchange(GroupOp):
    tensor_ranks: int

    @property
    def expert_ranks(self) -> int:
        return self.ranks // self.tensor_ranks


class ExchangeCounts(ExpertExchange):
    """From each rank's tokens per expert, how many rows each of a rank's own experts will get."""

    def output(self, *operands: Spec) -> Spec:
        return operands[0].reshaped(operands[0].elements // self.expert_ranks)

    def forward_group(self, *operands: Sequence[Any]) -> Sequence[tuple[Any, Any]]:
        totals = np.sum(operands[0], axis=0).reshape(self.expert_ranks, -1)
        return [(own, None) for own in totals.repeat(self.tensor_ranks, 0)]

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        whole = operands[0].reshaped(self.ranks, operands[0].elements)
        return [streaming("all_gather", 0, whole)._replace(axis=self.axis)]

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        return []


class _Routes(NamedTuple):
    """About the rows of all senders, laid end to end."""

    order: Array
    """In which they arrive: sorted by expert."""
    sender_ends: Array
    receiver_ends: Array
    """Where to split them by sender, and, once they are sorted, by expert rank."""


@dataclass(frozen=True)
class RowExchange(ExpertExchange):
    """Operands: the rows, and the tokens per expert of the rank that they set out from."""

    def _routes(self, counts: Sequence[Array]) -> _Routes:
        table = np.array(counts)
        experts = np.tile(np.arange(table.shape[1]), len(table)).repeat(table.ravel())
        arriving = table.sum(axis=0).reshape(self.expert_ranks, -1).sum(axis=1)
        order = np.argsort(experts, kind="stable")
        return _Routes(order, table.sum(axis=1).cumsum()[:-1], arriving.cumsum()[:-1])

    def _to_experts(self, parts: Sequence[Array], routes: _Routes) -> list[Array]:
        arrived = np.split(np.concatenate(parts)[routes.order], routes.receiver_ends)
        return [own for own in arrived for _ in range(self.tensor_ranks)]

    def _to_tokens(self, parts: Sequence[Array], routes: _Routes) -> list[Array]:
        step = self.tensor_ranks
        sums = [np.sum(parts[first : first + step], axis=0) for first in range(0, self.ranks, step)]
        rows = np.concatenate(sums)
        returned = np.empty_like(rows)
        returned[routes.order] = rows
        return np.split(returned, routes.sender_ends)

    def _traffic(self, at_experts: Spec, among_tensor_ranks: str) -> list[Kernel]:
        exchanged = at_experts.reshaped(at_experts.rows // self.tensor_ranks, at_experts.shape[-1])
        kernels = [
            (self.expert_ranks, streaming("all_to_all", 0, exchanged)._replace(axis=EXPERT_AXIS)),
            (
                self.tensor_ranks,
                streaming(among_tensor_ranks, 0, at_experts)._replace(axis=TENSOR_AXIS),
            ),
        ]
        return [kernel for ranks, kernel in kernels if ranks > 1]


class Dispatch(RowExchange):
    """Sends each row to its expert's rank. Shapes and costs assume an even load."""

    def output(self, *operands: Spec) -> Spec:
        rows, width = operands[0].shape
        return operands[0].reshaped(rows * self.tensor_ranks, width)

    def forward_group(self, *operands: Sequence[Any]) -> Sequence[tuple[Any, Any]]:
        routes = self._routes(operands[1])
        return [(rows, routes) for rows in self._to_experts(operands[0], routes)]

    def backward_group(
        self, gradients: Sequence[Array], saved: Sequence[Any], wanted: Wanted
    ) -> Sequence[Gradients]:
        return [[rows, None] for rows in self._to_tokens(gradients, saved[0])]

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return self._traffic(output, "all_gather")

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        return self._traffic(output, "reduce_scatter")


class Combine(RowExchange):
    """Returns the experts' results to the ranks that the rows came from."""

    def output(self, *operands: Spec) -> Spec:
        rows, width = operands[0].shape
        return operands[0].reshaped(rows // self.tensor_ranks, width)

    def forward_group(self, *operands: Sequence[Any]) -> Sequence[tuple[Any, Any]]:
        routes = self._routes(operands[1])
        return [(rows, routes) for rows in self._to_tokens(operands[0], routes)]

    def backward_group(
        self, gradients: Sequence[Array], saved: Sequence[Any], wanted: Wanted
    ) -> Sequence[Gradients]:
        return [[rows, None] for rows in self._to_experts(gradients, saved[0])]

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return self._traffic(operands[0], "reduce_scatter")

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        return self._traffic(operands[0], "all_gather")


class GatherFeatures(RegionBoundary):
    """Each of an expert's tensor ranks has some of the rows' features, and needs them all."""

    in_forward, in_backward = "all_gather", "reduce_scatter"

    def output(self, *operands: Spec) -> Spec:
        rows, width = operands[0].shape
        return operands[0].reshaped(rows, width * self.ranks)


class ReduceScatterFeatures(RegionBoundary):
    """Each has a partial sum of the rows, and goes on with some features of the total."""

    in_forward, in_backward = "reduce_scatter", "all_gather"

    def output(self, *operands: Spec) -> Spec:
        rows, width = operands[0].shape
        return operands[0].reshaped(rows, width // self.ranks)
