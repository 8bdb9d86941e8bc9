"""What any run of layers costs under one config, looked up for many splits at once."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from math import inf

import numpy as np

from pipesim.cost import optimizer_step
from pipesim.cost.layers import LayerCosts
from pipesim.cost.memory import held_state
from pipesim.cost.state import ParameterState
from pipesim.cost.totals import stage_total
from pipesim.model.graph import Layer
from pipesim.ops.tensors import Array
from pipesim.schedule.actions import Kind
from pipesim.search.plan.bounds import pairing
from pipesim.search.plan.bounds.buffers import Buffers
from pipesim.search.plan.bounds.links import Links
from pipesim.search.plan.bounds.outline import Outline
from pipesim.search.plan.bounds.paths import Slots
from pipesim.search.plan.bounds.tables import Figures

_HUGE_BYTES = 1e18
"""So many that latency does not count."""


class CostTable:
    """Every figure is at most what the cost model would give, and most are exactly that."""

    def __init__(self, costs: LayerCosts, outline: Outline):
        self.costs, self.outline = costs, outline
        self.keeps_gradients = not costs.profile.frees_gradients
        self.buffers, self.links = Buffers.of(costs, outline), Links(costs, outline)
        self.hides_dispatch = costs.job.hides_dispatch
        self.mirror_s_per_byte = _mirror_s_per_byte(costs)
        first_alike = np.array([costs.ranks.index(rank) for rank in costs.ranks], np.uint64)
        self._rank_tags = first_alike * outline.rank_tag
        self._variants = costs.by_micro_batch or [costs]
        self._stages: dict[int, Sequence[float]] = {}
        self._ranks: dict[int, Sequence[float]] = {}

    def figures(self, cuts: Array, slots: Slots) -> Figures:
        stages, ranks = self._of_stages(cuts, slots), self._of_ranks(cuts, slots)
        forward_s, input_s, weight_s, out_s, back_s, saved, rise = stages.transpose(2, 0, 1)
        # Traffic that is hidden still takes a share of its time from compute.
        share = self.costs.profile.overheads.data_overlap_cost if self.hides_dispatch else 1.0
        whole = partial(np.sum, axis=1, keepdims=True)
        roles_s = pairing.unhidden_s((forward_s, input_s + weight_s), (out_s, back_s), share, whole)
        compute_s = forward_s + input_s + weight_s
        forward_s, input_s = forward_s + share * out_s, input_s + share * back_s
        times_s = np.stack([forward_s, input_s + weight_s, input_s, weight_s], axis=2)

        lasting, gradients, update_rise, summed, update_s, tie_s = ranks.transpose(2, 0, 1)[:6]
        traffic_s, unhidden_s = ranks[..., 6:8], ranks[..., 8:]
        if slots.copies > 1:
            tie_s = np.maximum(tie_s, summed * self.mirror_s_per_byte)
        job = self.costs.job
        if job.runtime.overlaps("data"):
            # It can hide behind no more than one round of micro-batches.
            rounds = 1 if slots.count == slots.devices else min(slots.devices, job.micro_batches)
            beside_s = np.stack([times_s[..., k] @ slots.on_device for k in (Kind.B, Kind.F)], 2)
            traffic_s = np.maximum(traffic_s - rounds * beside_s, unhidden_s)
        phases_s = np.concatenate([traffic_s, update_s[..., None]], axis=2)
        phases_s[:, :, 0] += compute_s @ slots.on_device * self._straggle + tie_s
        held = (saved, rise, lasting, gradients, update_rise)
        return Figures(times_s, np.stack(roles_s, axis=2), *held, phases_s)

    @cached_property
    def _straggle(self) -> list[float]:
        """For each rank, its wait for other replicas as a share of one micro-batch's compute."""
        costs, job = self.costs, self.costs.job
        batches = job.step_micro_batches * (job.weight_replicas > 1)
        return [optimizer_step.straggling_s(costs, r, batches) for r in range(len(costs.ranks))]

    def _of_stages(self, cuts: Array, slots: Slots) -> Array:
        """[split, slot, figure], as `_stage` gives them."""
        stage, rank = slots.stage, slots.rank
        keys = self.outline.run_hashes(cuts)[:, stage] + self._rank_tags[rank]

        def work_out(row: int, slot: int) -> Sequence[float]:
            return self._stage(cuts[row, stage[slot]], cuts[row, stage[slot] + 1], rank[slot])

        return _looked_up(keys, self._stages, work_out)

    def _of_ranks(self, cuts: Array, slots: Slots) -> Array:
        """[split, rank, figure], as `_rank` gives them."""
        holds, kinds = slots.holds, self.outline.kinds
        keys = self.outline.set_hashes(cuts) @ holds.astype(np.uint64) + self._rank_tags

        def work_out(row: int, rank: int) -> Sequence[float]:
            runs = (cuts[row, stage : stage + 2] for stage in np.flatnonzero(holds[:, rank]))
            return self._rank(Counter(k for start, end in runs for k in kinds[start:end]), rank)

        return _looked_up(keys, self._ranks, work_out)

    def _rank(self, kinds: Counter[int], rank: int) -> Sequence[float]:
        """`kinds` counts its layers, each under the first that is like it."""
        costs, layers = self.costs, self.costs.graph.layers
        shared = Counter(name for index in kinds.elements() for name in self.outline.shared[index])
        own = [count * self._own_state[index] for index, count in kinds.items()]
        held = ParameterState(*sum(own, np.array(costs.state.of(tuple(shared)))).tolist())
        placeholders = {spec for i in kinds for spec in costs.of(layers[i], rank).placeholders}
        memory = held_state(costs.state, held, placeholders)
        traffic_s = [
            optimizer_step.reduction_s(costs, rank, held),
            optimizer_step.gathering_s(costs, rank, held),
        ]
        unhidden_s = [costs.ranks[rank].exposed_s(each_s, inf) for each_s in traffic_s]
        sizes = (memory.lasting_bytes, memory.gradients, memory.update_rise)
        summed_bytes = costs.state.static(held).gradients
        times_s = (optimizer_step.update_s(costs, rank, held), self._tie_s(shared, rank))
        return *sizes, summed_bytes, *times_s, *traffic_s, *unhidden_s

    @cached_property
    def _own_state(self) -> dict[int, Array]:
        """For each kind of layer, the `ParameterState` of the weights that it does not share."""
        layers, shared = self.costs.graph.layers, self.outline.shared
        own = {i: set(layers[i].weights).difference(shared[i]) for i in set(self.outline.kinds)}
        return {i: np.array(self.costs.state.of(tuple(sorted(own[i])))) for i in own}

    def _tie_s(self, uses: Counter[str], rank: int) -> float:
        """At least what summing the gradients of shared blocks takes: that with the nearest rank.

        Other ties are the same in every split, and `SplitBounds.learn` finds what they cost.
        """
        costs, runtime = self.costs, self.costs.job.runtime
        is_skipped = runtime.tie_group == "ends" or runtime.given().get("tie_gradient") == "none"
        if is_skipped or not self.outline.units_share_weights:
            return 0.0
        copied = tuple(name for name in uses if uses[name] < len(costs.graph.users[name]))
        size_bytes = costs.state.static(costs.state.of(copied)).gradients
        others = (other for other in range(len(costs.ranks)) if other != rank)
        rings = (costs.cluster.pipeline_ring((rank, other)) for other in others)
        return min((ring.time_s("all_reduce", size_bytes) for ring in rings), default=0.0)

    def _with_losses(self, layers: Sequence[Layer]) -> list[Layer]:
        return [*layers, *self.costs.graph.losses_on(*layers)]

    def _stage(self, start: int, end: int, rank: int) -> Sequence[float]:
        layers = self.costs.graph.layers[start:end]
        sent = {layers[-1].name} if self.outline.is_chain and end < self.outline.layers else set()
        whole = self._with_losses(layers)
        totals = [stage_total(each, whole, sent, rank) for each in self._variants]
        rows_s = ((*total[:3], *total.dispatch_s[:2]) for total in totals)
        saved_bytes = max(total.saved_bytes for total in totals)
        rise_bytes = max(total.backward_rise_bytes for total in totals)
        return *map(min, zip(*rows_s, strict=True)), saved_bytes, rise_bytes


def _mirror_s_per_byte(costs: LayerCosts) -> float:
    runtime, ranks = costs.job.runtime, len(costs.ranks)
    if ranks % 2 or (runtime.tie_gradient, runtime.tie_group) != ("sum", "all"):
        return 0.0
    rings = (costs.cluster.pipeline_ring((rank, ranks - 1 - rank)) for rank in range(ranks // 2))
    return min(ring.time_s("all_reduce", _HUGE_BYTES) for ring in rings) / _HUGE_BYTES


def _looked_up(
    keys: Array, known: dict[int, Sequence[float]], work_out: Callable[[int, int], Sequence[float]]
) -> Array:
    """The figures for each key. `work_out` gets the row and column of one that is new."""
    distinct, firsts, inverse = np.unique(keys.ravel(), return_index=True, return_inverse=True)
    for key, first in zip(distinct.tolist(), firsts.tolist(), strict=True):
        if key not in known:
            known[key] = work_out(*divmod(first, keys.shape[1]))
    figures: Array = np.array([known[key] for key in distinct.tolist()], float)[inverse]
    return figures.reshape(*keys.shape, -1)
