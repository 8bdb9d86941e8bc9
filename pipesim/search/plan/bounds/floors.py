"""What each kind of layer costs at least, asked of the cost model once for many configs.

A layer's passes depend on its sharding, the micro-batch size and what is recomputed. Its state
depends on the degrees and on ZeRO. The two are costed apart, and `prices` puts them together.
"""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from math import inf, lcm
from typing import NamedTuple

import numpy as np

from pipesim.cost import optimizer_step
from pipesim.cost.layers import LayerCosts
from pipesim.cost.memory import held_state
from pipesim.cost.state import ParameterState
from pipesim.errors import ScenarioError
from pipesim.job import Job
from pipesim.model.graph import Graph
from pipesim.ops.tensors import Array
from pipesim.search.plan.bounds import pairing
from pipesim.search.plan.bounds.buffers import Buffers
from pipesim.search.plan.bounds.digest import Digest
from pipesim.search.plan.bounds.links import Links
from pipesim.search.plan.candidates import (
    Degrees,
    LayerSharding,
    ParallelConfig,
    RecomputeChoice,
    Zero,
)
from pipesim.search.plan.space import Space
from pipesim.simulation.layout import cost_layers

FORWARD, INPUT, WEIGHT, DISPATCH, COMBINE, SAVED, RISE, HOST = range(8)
"""The rows of a layer's passes: device seconds, the experts' traffic in each direction, bytes,
and the host's seconds for all passes."""

_INSTANT_S = 1e-30
_MANY = 1024
"""The step's end is timed for this many layers at once, since all share one latency."""


class StateFloors(NamedTuple):
    """What layers cost for holding their weights. Arrays end in [rank, kind] or in [part]."""

    sizes_bytes: Array
    """Three rows: what lasts through the step, the gradients, and the update's temporaries."""
    end_s: Array
    """Reduction, update and gathering, after all that overlap could hide."""
    hidden_s: Array
    """What overlap could hide of those."""
    traffic_s: Array
    unhidden_s: Array
    """Two rows, forward and backward: ZeRO's traffic beside no compute, and beside any amount."""
    straggle: float
    """The wait for the slowest replica, as a share of a rank's compute."""
    overlap_cost: float
    """The share of the experts' hidden traffic that compute still loses."""
    keeps_gradients: bool

    @classmethod
    def of(cls, rows: Array, straggle: float, overlap_cost: float, keeps: bool) -> "StateFloors":
        """From the rows of `_layer_state`."""
        return cls(rows[:3], rows[3], rows[4], rows[5:7], rows[7:], straggle, overlap_cost, keeps)

    @classmethod
    def least(cls, options: Sequence["StateFloors"]) -> "StateFloors":
        """Floors that hold for each of the options."""
        return cls(*(reduce(np.minimum, each) for each in zip(*options, strict=True)))

    def in_parts(self, digest: Digest) -> "StateFloors":
        rows = np.vstack([self[0], self[1:3], *self[3:5]])
        return StateFloors.of(digest.parts(rows.min(axis=1)), *self[5:])


class Prices(NamedTuple):
    """For one micro-batch, but `end_s`. The first four are in the order of `Kind`."""

    forward_s: Array
    backward_s: Array
    input_s: Array
    weight_s: Array
    saved_bytes: Array
    lasting_bytes: Array
    gradient_bytes: Array
    update_rise_bytes: Array
    end_s: Array
    lone_forward_s: Array
    lone_backward_s: Array
    paired_forward_s: Array
    paired_backward_s: Array
    """What `pairing` adds for each role."""


def prices(
    passes: Array,
    state: StateFloors,
    batches: Array | int,
    hides_dispatch: Array | bool,
    whole: Callable[[Array], Array],
) -> Prices:
    """Element by element, so it serves kinds and parts alike: `whole` sums either over the model.
    `batches` are those of a step."""
    forward_s, input_s, weight_s, dispatch_s, combine_s, saved_bytes = passes[:RISE]
    share = np.where(hides_dispatch & (batches > 1), state.overlap_cost, 1.0)
    end_s = state.end_s + state.straggle * batches * (forward_s + input_s + weight_s)
    # Compute hides no more of ZeRO's traffic than it lasts.
    (gather_s, scatter_s), unhidden_s = state.traffic_s, state.unhidden_s
    gather_s = np.maximum(unhidden_s[0], gather_s - forward_s - dispatch_s)
    scatter_s = np.maximum(unhidden_s[1], scatter_s - input_s - weight_s - combine_s)
    compute_s = (forward_s + gather_s, input_s + weight_s + scatter_s)
    roles_s = pairing.unhidden_s(compute_s, (dispatch_s, combine_s), share, whole)
    forward_s, input_s = forward_s + share * dispatch_s + gather_s, input_s + share * combine_s
    times_s = (forward_s, input_s + weight_s + scatter_s, input_s, weight_s)
    lasting_bytes, gradient_bytes, rise_bytes = state.sizes_bytes
    return Prices(*times_s, saved_bytes, lasting_bytes, gradient_bytes, rise_bytes, end_s, *roles_s)


class Floors:
    """Arrays have one rank, the best placed, unless the scenario lists a device for each."""

    def __init__(self, space: Space, digest: Digest, graph_for: Callable[[int, int], Graph]):
        """`graph_for` takes a micro-batch size and count."""
        assert space.graph
        self._jobs, self._digest, self._graph = space.jobs, digest, digest.shortened(space.graph)
        self._short = cache(lambda *batch: digest.shortened(graph_for(*batch)))
        device = space.scenario.hardware.device
        self._listed = len(device) if isinstance(device, list) else 0
        names = {layer.name: layer for layer in self._graph.layers}
        experts = self._graph.expert_weights
        self._has_experts = [not experts.isdisjoint(names[each].weights) for each in digest.names]
        self._passes: dict[object, Array | None] = {}
        self._kinds: dict[object, Array] = {}
        self._states: dict[object, StateFloors] = {}
        self._straggles: dict[Degrees, float] = {}
        self.buffers: dict[tuple[LayerSharding, int], Buffers] = {}
        """By sharding and micro-batch size, of those whose passes are known."""
        self.errors: list[ScenarioError] = []
        self.costed = 0
        """How many layers have been costed, as a measure of the work done."""

    def passes(
        self, sharding: LayerSharding, recompute: RecomputeChoice, size: int, batches: int = 1
    ) -> Array | None:
        """[row, rank, kind], without ZeRO. None if the model cannot take these."""
        if (key := (sharding, recompute, size, batches)) not in self._passes:
            try:
                self._passes[key] = self._cost_passes(*key)
            except ScenarioError as error:
                self._passes[key] = None
                self.errors.append(error)
        return self._passes[key]

    def links(self, job: Job, size: int, batches: int) -> Links:
        return Links(cost_layers(job, self._short(size, batches)), self._digest.outline)

    def state(self, degrees: Degrees, zero: Zero) -> StateFloors:
        return self._shared_state(degrees, zero)._replace(straggle=self._straggle(degrees))

    def _straggle(self, degrees: Degrees) -> float:
        sharding, pipeline, data = degrees
        if data * sharding.context == 1:
            return 0.0
        if (
            plain := Degrees(LayerSharding(), pipeline, data * sharding.ranks)
        ) not in self._straggles:
            costs = cost_layers(self._jobs.of(ParallelConfig(plain)), self._graph)
            shares = (optimizer_step.straggling_s(costs, rank, 1.0) for rank in range(pipeline))
            self._straggles[plain] = min(shares)
        return self._straggles[plain]

    def _shared_state(self, degrees: Degrees, zero: Zero) -> StateFloors:
        sharding, pipeline, data = degrees
        # Context ranks hold weights as replicas do, and a longer pipeline places no rank better.
        spread = sharding._replace(sequence=False, context=1)
        degrees = Degrees(spread, self._listed or min(pipeline, 2), data * sharding.context)
        zero = zero._replace(shard=zero.shard and zero.shard * sharding.context)
        if (key := (degrees, zero)) not in self._states:
            config = ParallelConfig(degrees, recompute=self._jobs.policies[0], zero=zero)
            self._states[key] = self._cost_state(cost_layers(self._jobs.of(config), self._graph))
        return self._states[key]

    def _cost_passes(
        self, sharding: LayerSharding, recompute: RecomputeChoice, size: int, batches: int
    ) -> Array:
        replicas = lcm(sharding.ranks, sharding.expert_ranks) // sharding.ranks
        degrees = Degrees(sharding, self._listed or 1, replicas)
        job = self._jobs.of(ParallelConfig(degrees, size, batches, recompute))
        costs = cost_layers(job, self._short(size, batches))
        self.buffers[sharding, size] = Buffers.of(costs, self._digest.outline)
        dense, kinds = sharding._replace(expert=1, expert_tensor=1), []
        for name, has_experts in zip(self._digest.names, self._has_experts, strict=True):
            key = (name, sharding if has_experts else dense, recompute, size, batches)
            if key not in self._kinds:
                self._kinds[key] = _layer_passes(costs, name)
                self.costed += 1
            kinds.append(self._kinds[key])
        return np.stack(kinds, axis=2)

    def _cost_state(self, costs: LayerCosts) -> StateFloors:
        ranks = range(self._listed or 1)
        rows = [[_layer_state(costs, r, each) for each in self._digest.weights] for r in ranks]
        self.costed += 1
        table, profile = np.array(rows).transpose(2, 0, 1), costs.profile
        shares = (0.0, profile.overheads.data_overlap_cost, not profile.frees_gradients)
        return StateFloors.of(table, *shares)


def _layer_passes(costs: LayerCosts, name: str) -> Array:
    """[row, rank], with the losses that read the layer, in the cheapest micro-batch."""
    layer = costs.graph.producers[name]
    layers, rows = (layer, *costs.graph.losses_on(layer)), []
    for rank in range(len(costs.ranks)):
        variants = []
        for variant in set(costs.by_micro_batch) or [costs]:
            own = [variant.of(each, rank) for each in layers]
            adding = [(*cost[:3], *cost.dispatch_s[:2], cost.saved_bytes) for cost in own]
            host_s = sum(sum(each.host_s) if any(each[1:3]) else each.host_s[0] for each in own)
            rise_bytes = own[-1].memory.backward_rise_bytes
            variants.append((*map(sum, zip(*adding, strict=True)), rise_bytes, host_s))
        rows.append([*map(min, zip(*variants, strict=True))])
    return np.array(rows, float).T


def _layer_state(costs: LayerCosts, rank: int, weights: tuple[str, ...]) -> Sequence[float]:
    if not weights:
        return (0.0,) * 9
    held, timer = costs.state.of(weights), costs.ranks[rank]
    many, memory = ParameterState(*(_MANY * each for each in held)), held_state(costs.state, held)
    traffic_s = optimizer_step.reduction_s(costs, rank, many)
    traffic_s += optimizer_step.gathering_s(costs, rank, many)
    exposed_s = timer.exposed_s(traffic_s, inf) if costs.job.runtime.overlaps("data") else traffic_s
    update_s = optimizer_step.update_s(costs, rank, many) / timer.device.tuning.cache_speedup
    zero_s: list[float] = []
    for beside_s in (_INSTANT_S, inf):
        backward_s = beside_s if held.parameters else 0.0
        ops = [*timer.zero_costs(costs.state, held, (beside_s, backward_s, 0.0))]
        zero_s += sum(op.times_s[0] for op in ops), sum(sum(op.times_s[1:]) for op in ops)
    sizes = (memory.lasting_bytes, memory.gradients, memory.update_rise)
    return *sizes, (exposed_s + update_s) / _MANY, (traffic_s - exposed_s) / _MANY, *zero_s
