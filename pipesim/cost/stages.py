"""What each stage, transfer and phase of a partitioned model costs."""

from collections.abc import Sequence
from functools import cached_property
from typing import assert_never

import numpy as np

from pipesim.cost import optimizer_step, transfers
from pipesim.cost.layers import LayerCosts
from pipesim.cost.timing import Passes
from pipesim.cost.totals import StageTotal, stage_total
from pipesim.ops.tensors import Array
from pipesim.partition.arena import ArenaPlan, plan_arena
from pipesim.partition.stages import Partition
from pipesim.program.costs import Phase, Route, StageTimes, Transfer
from pipesim.program.messages import find_routes
from pipesim.schedule.catalogue import entry_for

_FORWARD, _BACKWARD = (0,), (1, 2)
"""Indices into `Passes`."""


class StageCosts:
    def __init__(self, layers: LayerCosts, partition: Partition):
        self.layers, self.partition = layers, partition
        self.job, self.graph, self.cluster = layers.job, layers.graph, layers.cluster
        self._totals: dict[tuple[int, int], list[StageTotal]] = {}

    def totals(self, stage: int, device: int) -> list[StageTotal]:
        """One for each micro-batch where they differ, and otherwise one for all."""
        if (totals := self._totals.get((stage, device))) is None:
            layers, sent = self.partition.stages[stage].all_layers, self._sent[stage]
            variants = self.layers.by_micro_batch or [self.layers]
            distinct = {each: stage_total(each, layers, sent, device) for each in set(variants)}
            totals = self._totals[stage, device] = [distinct[each] for each in variants]
        return totals

    def total(self, stage: int, device: int) -> StageTotal:
        """Where micro-batches differ, each figure is the largest among them."""
        first, *others = self.totals(stage, device)
        return StageTotal(*map(max, first, *others)) if others else first

    def stage_times(self, stage: int, device: int) -> StageTimes:
        times_s = [each.times_s for each in self.totals(stage, device)]
        forward_s, input_s, weight_s = _by_pass(times_s)
        update_s = 0.0
        if not entry_for(self.job.pipeline.schedule).flushes:
            held = self.layers.state.of(self.partition.weights_of[stage])
            update_s = optimizer_step.update_s(self.layers, device, held)
            update_s += optimizer_step.reduction_s(self.layers, device, held)
            update_s += optimizer_step.gathering_s(self.layers, device, held)
        return StageTimes(forward_s, input_s + weight_s, input_s, weight_s, update_s)

    def hideable_times(self, stage: int, device: int) -> StageTimes:
        """The experts' all-to-alls, which a schedule may run beside another micro-batch's pass."""
        forward_s, input_s, _ = _by_pass([each.dispatch_s for each in self.totals(stage, device)])
        return StageTimes(forward_s, input_s, input_s, 0.0)

    @property
    def overlap_cost(self) -> float:
        return self.layers.profile.overheads.data_overlap_cost

    def transfer(self, route: Route) -> Transfer:
        return transfers.transfer(self.layers, route)

    def phase_s(self, phase: Phase) -> float:
        layers, state, device = self.layers, self.layers.state, phase.devices[0]
        held = state.of(phase.weights or self.partition.weights_on[device])
        match phase.kind:
            case "load":
                return self.job.variation.stall
            case "update":
                return optimizer_step.update_s(layers, device, held)
            case "gather_weights":
                gathering_s = optimizer_step.gathering_s(layers, device, held)
                return self._reductions * self._exposed_s(gathering_s, device, _FORWARD)
            case "reduce_data":
                busy_s = self.job.step_micro_batches * sum(
                    self._passes_s(device, _FORWARD + _BACKWARD)
                )
                reduction_s = optimizer_step.reduction_s(layers, device, held)
                exposed_s = self._reductions * self._exposed_s(reduction_s, device, _BACKWARD)
                return exposed_s + optimizer_step.straggling_s(layers, device, busy_s)
            case "broadcast":
                ring = self.cluster.pipeline_ring(phase.devices)
                return ring.time_s("broadcast", state.static(held).weights)
            case "reduce_tie":
                ring = self.cluster.pipeline_ring(phase.devices)
                return ring.time_s("all_reduce", state.static(held).gradients)
            case "norm":  # it is one number
                return self.cluster.pipeline_ring(phase.devices).latency_s
        assert_never(phase.kind)

    def size_bytes(self, weights: tuple[str, ...]) -> int:
        """What these weights take on one device, after sharding."""
        return self.layers.state.static(self.layers.state.of(weights)).weights

    @cached_property
    def arenas(self) -> list[ArenaPlan]:
        """For each stage, where its activations live in inference."""
        graph = self.layers.shard
        return [
            plan_arena(graph, self.layers.on_rank(stage.layers), sent.union(graph.outputs))
            for stage, sent in zip(self.partition.stages, self._sent, strict=True)
        ]

    @cached_property
    def buffers_bytes(self) -> list[int]:
        return transfers.buffers_bytes(self.layers, find_routes(self.partition))

    @cached_property
    def preallocated_bytes(self) -> list[tuple[int, int]]:
        return transfers.preallocated_bytes(self.layers, self.partition)

    @cached_property
    def _sent(self) -> list[set[str]]:
        sent: list[set[str]] = [set() for _ in self.partition.stages]
        for edge in self.partition.edges:
            sent[edge.source].update(edge.tensors)
        return sent

    @property
    def _reductions(self) -> int:
        """How often a step reduces gradients. FSDP under a pipeline does so in each round."""
        return self.job.batch.rounds if self.job.keeps_weights_gathered else 1

    def _passes_s(self, device: int, passes: Sequence[int]) -> list[float]:
        totals = (self.total(stage, device) for stage in self.partition.stages_on[device])
        return [sum(total[:3][each] for each in passes) for total in totals]

    def _exposed_s(self, traffic_s: float, device: int, beside: Sequence[int]) -> float:
        """What is left of data-parallel traffic beside the first forward or the last backward."""
        if not (traffic_s and self.job.runtime.overlaps("data")):
            return traffic_s
        # A later chunk is a whole round of micro-batches away from the chunk in front of it.
        first_s, *later_s = self._passes_s(device, beside)
        window_s = first_s + min(self.partition.devices, self.job.micro_batches) * sum(later_s)
        # Nothing can run beside the first layer's share.
        first = self.partition.stages[self.partition.stages_on[device][0]].layers[0]
        own, whole = map(self.layers.state.of, (first.weights, self.partition.weights_on[device]))
        alone_s = traffic_s * own.parameters / whole.parameters
        return alone_s + self.layers.ranks[device].exposed_s(traffic_s - alone_s, window_s)


def _by_pass(times_s: Sequence[Passes]) -> Passes | Array:
    """A row for each pass where the micro-batches differ, and otherwise one number."""
    return np.array(times_s).T if len(times_s) > 1 else times_s[0]
