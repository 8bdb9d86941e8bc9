"""What any run of layers costs under one config, looked up for many splits at once."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from math import inf
from typing import NamedTuple

import numpy as np

from pipesim.cost import optimizer_step
from pipesim.cost.layers import LayerCost, LayerCosts
from pipesim.cost.memory import held_state
from pipesim.cost.state import ModelState, ParameterState
from pipesim.cost.timing import Passes
from pipesim.cost.totals import StageTotal, stage_total
from pipesim.cost.transfers import transfer
from pipesim.job import Job
from pipesim.model.graph import Layer
from pipesim.ops.tensors import Array
from pipesim.partition.split import balanced_counts
from pipesim.program.costs import Route
from pipesim.schedule.actions import Kind
from pipesim.schedule.catalogue import SCHEDULES, Entry
from pipesim.search.plan.outline import Outline

# The columns of what adds up over layers. The times are in the order of `Kind`.
TIMES, ACTIVATIONS = slice(0, 4), 4
_MOST_CHEAP_UNITS = 2
"""This many units, such as a frozen one, may cost less without lowering the bound on the rest."""


class StageFigures(NamedTuple):
    """Each is [split, slot], for one micro-batch."""

    times_s: Array
    """With a last axis in the order of `Kind`."""
    activation_bytes: Array
    backward_rise_bytes: Array
    compute_s: Array
    """Of all passes, without the experts' traffic."""


class RankFigures(NamedTuple):
    """Each is [split, rank]."""

    lasting_bytes: Array
    gradient_bytes: Array
    update_rise_bytes: Array
    update_s: Array
    tie_s: Array
    traffic_s: Array
    """With a last axis for the gradient reduction and the gathering of weights."""
    unhidden_s: Array
    """What is left of that beside any amount of compute."""


class LinearCost(NamedTuple):
    """Any n units cost at least `n * unit - discount`. Lead and tail precede and follow them."""

    lead: Array
    unit: Array
    tail: Array
    discount: Array

    @classmethod
    def of(cls, lead: Array, units: Array, tail: Array) -> "LinearCost":
        """`units` has the units on its first axis."""
        unit = np.sort(units, axis=0)[min(_MOST_CHEAP_UNITS, len(units) // 4)]
        return cls(lead, unit, tail, (unit - units).clip(min=0).sum(axis=0))


class RoundTrip(NamedTuple):
    """The least that one micro-batch takes of the whole pipeline."""

    work_s: float
    latency_s: float
    activation_bytes: float
    byte_seconds: float
    """Each layer keeps its bytes until the micro-batch has been to the end and come back."""


class CostTable:
    """Every figure is at most what the cost model would give, and most are exactly that."""

    def __init__(self, costs: LayerCosts, outline: Outline, may_pair: bool = True):
        """`may_pair`: whether it is to hold for schedules that pair their passes unasked."""
        self.costs, self.outline = costs, outline
        self._hides_dispatch = costs.job.hides_dispatch or (may_pair and _may_pair(costs.job))
        self.rank_class = np.array([costs.ranks.index(rank) for rank in costs.ranks])
        """For each rank, the first on which everything costs the same."""
        slow = costs.job.variation.slow_devices
        self.slowdown = np.array([slow.get(rank, 1.0) for rank in range(len(costs.ranks))])
        self.capacity_bytes = np.array([each.capacity_bytes for each in costs.cluster.devices])
        self._rank_tags = self.rank_class.astype(np.uint64) * outline.rank_tag
        self._variants = costs.by_micro_batch or [costs]
        self._stages: dict[int, Sequence[float]] = {}
        self._ranks: dict[int, Sequence[float]] = {}
        self._delays: dict[tuple[int, int], Sequence[float]] = {}
        self._balanced: dict[tuple[int, ...], list[int]] = {}

    def for_schedule(self, entry: Entry) -> "CostTable":
        """A schedule that does not hide the experts' traffic has tighter bounds."""
        job = self.costs.job
        is_tight = self._hides_dispatch == job.hides_dispatch or job.framework.pairs_passes(entry)
        return self if is_tight else self._unpaired

    @cached_property
    def _unpaired(self) -> "CostTable":
        return CostTable(self.costs, self.outline, may_pair=False)

    @cached_property
    def round_trip(self) -> RoundTrip:
        """With each layer on the rank where it costs least."""
        layers = np.diff(self._prefix_sums[np.unique(self.rank_class)], axis=1).min(axis=0)
        work_s = layers[:, Kind.F].sum() + layers[:, Kind.B].sum()
        if not self.outline.is_chain:
            return RoundTrip(work_s, 0.0, 0.0, 0.0)
        and_back_s = np.cumsum((layers[:, Kind.F] + layers[:, Kind.I])[::-1])[::-1]
        saved_bytes = layers[:, ACTIVATIONS]
        return RoundTrip(work_s, and_back_s[0], saved_bytes.sum(), saved_bytes @ and_back_s)

    @cached_property
    def passes(self) -> LinearCost:
        """[rank, column]: times and activations."""
        sums, starts = self._prefix_sums.swapaxes(0, 1).copy(), self.outline.starts
        sums[:, :, TIMES] *= self.slowdown[:, None]
        units = np.diff(sums[starts], axis=0)
        return LinearCost.of(sums[starts[0]], units, sums[-1] - sums[starts[-1]])

    @cached_property
    def state(self) -> LinearCost:
        """The lasting bytes and the gradients. A shared weight may be on the rank already, so a
        unit is charged only for those that are its own."""
        outline, graph, state = self.outline, self.costs.graph, self.costs.state

        def bytes_of(start: int, end: int, only_own: bool = False) -> Array:
            names = weights_of(graph.layers[start:end])
            own = tuple(name for name in names if not only_own or len(graph.users[name]) == 1)
            held = held_state(state, state.of(own))
            return np.array([held.lasting_bytes, held.gradients])

        starts = outline.starts
        kinds = [bytes_of(starts[i], starts[i + 1], only_own=True) for i in outline.distinct_units]
        ends = bytes_of(0, starts[0]), bytes_of(starts[-1], outline.layers)
        return LinearCost.of(ends[0], np.array(kinds)[outline.unit_kind], ends[1])

    @cached_property
    def unevenness(self) -> float:
        """How far the units' times are from `passes.unit`, in all, as a multiple of that."""
        sums = self._prefix_sums[0, self.outline.starts]
        units_s, usual_s = np.diff(sums[:, Kind.F] + sums[:, Kind.B]), self.passes.unit[0, :2].sum()
        return float(np.abs(units_s * self.slowdown[0] - usual_s).sum() / (usual_s or 1e-30))

    def balanced(self, ranks: Array) -> list[int]:
        """The split whose slowest stage is fastest, for stages on these ranks."""
        if (classes := tuple(self.rank_class[ranks].tolist())) not in self._balanced:
            totals_s = {rank: self.costs.total_s(rank) for rank in set(classes)}
            counts = balanced_counts(self.costs.graph, [totals_s[rank] for rank in classes])
            self._balanced[classes] = counts
        return self._balanced[classes]

    def stages(self, cuts: Array, stage: Array, rank: Array) -> StageFigures:
        """Slot i is `stage[i]` on `rank[i]`."""
        keys = self.outline.run_hashes(cuts)[:, stage] + self._rank_tags[rank]

        def work_out(row: int, slot: int) -> Sequence[float]:
            return self._stage(cuts[row, stage[slot]], cuts[row, stage[slot] + 1], rank[slot])

        table = _looked_up(keys, self._stages, work_out)
        return StageFigures(table[..., :4], table[..., 4], table[..., 5], table[..., 6])

    def ranks(self, cuts: Array, holds: Array) -> RankFigures:
        """`holds[stage, rank]` says who has which stage."""
        keys = self.outline.set_hashes(cuts) @ holds.astype(np.uint64) + self._rank_tags

        def work_out(row: int, rank: int) -> Sequence[float]:
            runs = (cuts[row, stage : stage + 2] for stage in np.flatnonzero(holds[:, rank]))
            kinds = self.outline.kinds
            return self._rank(
                Counter(each for start, end in runs for each in kinds[start:end]), rank
            )

        table = _looked_up(keys, self._ranks, work_out)
        lasting, gradients, rise, step_s, tie_s = (table[..., column] for column in range(5))
        return RankFigures(lasting, gradients, rise, step_s, tie_s, table[..., 5:7], table[..., 7:])

    def delays_s(self, source: int, target: int) -> Sequence[float]:
        """How long a tensor takes between two ranks, and how long it stalls the sender."""
        if source == target or (tensor := self.outline.crossing) is None:
            return 0.0, 0.0
        if (source, target) not in self._delays:
            sent = transfer(self.costs, Route(0, 1, source, target, (tensor,), is_gradient=False))
            delays_s = (sent.wire_s + sent.latency_s, sent.sender_stall_s)
            self._delays[source, target] = [*map(float, delays_s)]
        return self._delays[source, target]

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
        times_s = (optimizer_step.update_s(costs, rank, held), self._tie_s(shared, rank))
        return *sizes, *times_s, *traffic_s, *unhidden_s

    @cached_property
    def _own_state(self) -> dict[int, Array]:
        """For each kind of layer, the `ParameterState` of the weights that it does not share."""
        layers, shared = self.costs.graph.layers, self.outline.shared
        own = {i: set(layers[i].weights).difference(shared[i]) for i in set(self.outline.kinds)}
        return {i: np.array(self.costs.state.of(tuple(sorted(own[i])))) for i in own}

    def _tie_s(self, uses: Counter[str], rank: int) -> float:
        """At least what summing the gradients of shared blocks takes: that with the nearest rank.

        Other ties are the same in every split, and `Bounds.learn` finds what they cost.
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
        forward_s, input_s, weight_s = map(min, zip(*map(self._least_times_s, totals), strict=True))
        saved_bytes = max(total.saved_bytes for total in totals)
        rise_bytes = max(total.backward_rise_bytes for total in totals)
        compute_s = min(sum(total[:3]) for total in totals)
        return forward_s, input_s + weight_s, input_s, weight_s, saved_bytes, rise_bytes, compute_s

    @cached_property
    def _prefix_sums(self) -> Array:
        """[rank, i, column]: the times and activations of the first i layers, added up."""
        by_class = {rank: self._prefix_sums_on(rank) for rank in set(self.rank_class.tolist())}
        return np.array([by_class[rank] for rank in self.rank_class])

    def _prefix_sums_on(self, rank: int) -> Array:
        graph, cost_class = self.costs.graph, self.outline.cost_class
        table = np.zeros((len(graph.layers), ACTIVATIONS + 1))
        for index in set(cost_class.tolist()):
            for layer in self._with_losses(graph.layers[index : index + 1]):
                table[index] += np.min(
                    [self._columns(v.of(layer, rank)) for v in self._variants], 0
                )
        return np.vstack([np.zeros(ACTIVATIONS + 1), np.cumsum(table[cost_class], axis=0)])

    def _columns(self, cost: LayerCost) -> Sequence[float]:
        forward_s, input_s, weight_s = self._least_times_s(cost)
        return forward_s, input_s + weight_s, input_s, weight_s, cost.saved_bytes

    def _least_times_s(self, cost: LayerCost | StageTotal) -> Passes:
        """Traffic that is hidden still takes a share of its time from compute."""
        share = self.costs.profile.overheads.data_overlap_cost if self._hides_dispatch else 1.0
        forward_s, input_s, weight_s = cost[:3]
        outward_s, back_s, _ = cost.dispatch_s
        return forward_s + share * outward_s, input_s + share * back_s, weight_s


def weights_of(layers: Sequence[Layer]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([name for each in layers for name in each.weights]))


def parameter_state(state: ModelState, layers: Sequence[Layer]) -> ParameterState:
    return state.of(weights_of(layers))


def _may_pair(job: Job) -> bool:
    """Whether some schedule that may be tried hides the experts' traffic by itself."""
    is_open = not (job.pipeline.states("schedule") or job.stated.runtime.states("overlap"))
    return (
        job.spreads_experts and is_open and any(map(job.framework.pairs_passes, SCHEDULES.values()))
    )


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
