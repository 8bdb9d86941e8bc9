"""What any run of layers costs under one spread, looked up for many splits at once."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from math import inf
from typing import NamedTuple

import numpy as np

from pipesim.cost import optimizer_step
from pipesim.cost.layers import LayerCosts
from pipesim.cost.state import ModelState, ParameterState
from pipesim.cost.totals import stage_total
from pipesim.cost.transfers import transfer
from pipesim.model.graph import Graph, Layer
from pipesim.ops.tensors import Array
from pipesim.partition.split import unit_positions
from pipesim.program.costs import Route
from pipesim.schedule.actions import Kind

# A stage's figures. The times are in the order of `Kind`.
TIMES, KEPT, RISE = slice(0, 4), 4, 5
# A device's figures.
STATE, GRADIENTS, WIDENED, UPDATE, TRAFFIC, UNHIDDEN = 0, 1, 2, 3, slice(4, 6), slice(6, 8)


class Whole(NamedTuple):
    """The least that one micro-batch takes of the whole pipeline."""

    work_s: float
    latency_s: float
    kept_bytes: float
    byte_seconds: float
    """Each layer keeps its bytes until the micro-batch has been to the end and come back."""


class Outline:
    """A graph as the search sees it: a row of layers, and the places where it may be cut."""

    def __init__(self, graph: Graph):
        layers, positions = graph.layers, unit_positions(graph)
        self.units = len(positions)
        self.starts = np.array([*positions, positions[-1] + 1])
        """The layer at which each unit begins, and the one after the last."""
        self.layers = len(layers)
        self.is_stack = graph.transformer is not None and not graph.frozen
        """Its blocks cost the same, and every cut is crossed by a tensor of one size."""
        self.is_chain = all(one.name in other.inputs for one, other in pairwise(layers)) and (
            not graph.losses or layers[0].name in graph.needs_gradient
        )
        """However it is cut, each stage waits for its neighbour, forward and backward."""
        self.stand_ins = np.arange(len(layers))
        """For each layer, the first that costs the same."""
        if self.is_stack:
            self.stand_ins[positions] = positions[0]
        # Random 64-bit tags, summed with wrap-around, name a set of layers by one number.
        tags = np.random.default_rng(0).integers(-(2**62), 2**62, len(layers) + 1)
        self.rank_tag, self.tag_sums = tags[-1], np.cumsum([0, *tags[self.stand_ins]])

    def cuts(self, splits: Array) -> Array:
        """For each split, the layer at which each stage begins, and the end."""
        cuts = np.zeros((len(splits), splits.shape[1] + 1), int)
        cuts[:, 1:] = self.starts[np.cumsum(splits, axis=1)]
        cuts[:, -1] = self.layers
        return cuts

    def least_counts(self, stages: int) -> Array:
        """A stage at either end may hold no block if it has other layers."""
        least = np.ones(stages, int)
        least[0] -= self.starts[0] > 0
        least[-1] -= self.starts[-1] < self.layers
        return least.clip(min=0)


class Prices:
    """Every figure is at most what the cost model would give, and most are exactly that."""

    def __init__(self, costs: LayerCosts, outline: Outline):
        self.costs, self.outline = costs, outline
        self.twins = np.array([costs.ranks.index(rank) for rank in costs.ranks])
        """For each rank, the first on which everything costs the same."""
        slow = costs.job.variation.slow_devices
        self.pace = np.array([slow.get(rank, 1.0) for rank in range(len(costs.ranks))])
        self.capacity_bytes = np.array([each.capacity_bytes for each in costs.cluster.devices])
        self._variants = costs.by_micro_batch or [costs]
        self._stages: dict[int, Sequence[float]] = {}
        self._devices: dict[int, Sequence[float]] = {}
        self._delays: dict[tuple[int, int], Sequence[float]] = {}

    @cached_property
    def layer_sums(self) -> Array:
        """[rank, i, figure]: the times and kept bytes of the first i layers, added up."""
        by_twin = {int(rank): self._layer_sums(int(rank)) for rank in set(self.twins)}
        return np.array([by_twin[rank] for rank in self.twins])

    @cached_property
    def whole(self) -> Whole:
        """With each layer on the rank where it costs least."""
        layers = np.diff(self.layer_sums[np.unique(self.twins)], axis=1).min(axis=0)
        work_s = layers[:, Kind.F].sum() + layers[:, Kind.B].sum()
        if not self.outline.is_chain:
            return Whole(work_s, 0.0, 0.0, 0.0)
        there_and_back_s = np.cumsum((layers[:, Kind.F] + layers[:, Kind.I])[::-1])[::-1]
        kept_bytes = layers[:, KEPT]
        return Whole(work_s, there_and_back_s[0], kept_bytes.sum(), kept_bytes @ there_and_back_s)

    @cached_property
    def parts(self) -> Array:
        """[part, rank, figure] for what precedes the units, the cheapest unit, and what follows."""
        sums, starts = self.layer_sums, self.outline.starts
        unit = np.diff(sums[:, starts], axis=1).min(axis=1)
        parts = np.array([sums[:, starts[0]], unit, sums[:, -1] - sums[:, starts[-1]]])
        parts[:, :, TIMES] *= self.pace[:, None]
        return parts

    @cached_property
    def part_bytes(self) -> list[tuple[int, ...]]:
        """The state and the gradients of what precedes the blocks, one block, and what follows."""
        starts, layers, state = self.outline.starts, self.costs.graph.layers, self.costs.state
        parts = (layers[: starts[0]], layers[starts[0] : starts[1]], layers[starts[-1] :])
        return [held_bytes(state, holding(state, part))[:WIDENED] for part in parts]

    def stages(self, cuts: Array, stage: Array, rank: Array) -> Array:
        """[split, slot, figure], where slot i is `stage[i]` on `rank[i]`."""
        keys = self._tags(cuts)[:, stage] + self.twins[rank] * self.outline.rank_tag

        def work_out(row: int, slot: int) -> Sequence[float]:
            return self._stage(cuts[row, stage[slot]], cuts[row, stage[slot] + 1], rank[slot])

        return _looked_up(keys, self._stages, work_out)

    def devices(self, cuts: Array, holds: Array) -> Array:
        """[split, rank, figure], where `holds[stage, rank]` says who has which stage."""
        keys = self._tags(cuts) @ holds + self.twins * self.outline.rank_tag

        def work_out(row: int, rank: int) -> Sequence[float]:
            layers = self.costs.graph.layers
            runs = (cuts[row, stage : stage + 2] for stage in np.flatnonzero(holds[:, rank]))
            return self._device([each for start, end in runs for each in layers[start:end]], rank)

        return _looked_up(keys, self._devices, work_out)

    def _device(self, layers: Sequence[Layer], rank: int) -> Sequence[float]:
        costs, state = self.costs, self.costs.state
        held = holding(state, layers)
        state_bytes, gradient_bytes, widened_bytes = held_bytes(state, held)
        placeholders = {spec for layer in layers for spec in costs.of(layer, rank).placeholders}
        gradient_bytes += sum(spec.size_bytes for spec in placeholders)
        traffic_s = [
            optimizer_step.reduction_s(costs, rank, held),
            optimizer_step.gathering_s(costs, rank, held),
        ]
        unhidden_s = [costs.ranks[rank].exposed_s(each_s, inf) for each_s in traffic_s]
        update_s = optimizer_step.update_s(costs, rank, held)
        return state_bytes, gradient_bytes, widened_bytes, update_s, *traffic_s, *unhidden_s

    def delays_s(self, source: int, target: int) -> Sequence[float]:
        """How long a tensor takes between two ranks, and how long it stalls the sender."""
        if source == target or not self.outline.is_stack:
            return 0.0, 0.0
        if (source, target) not in self._delays:
            tensors = (self.costs.graph.layers[0].name,)
            sent = transfer(self.costs, Route(0, 1, source, target, tensors, is_gradient=False))
            delays_s = (sent.wire_s + sent.latency_s, sent.sender_stall_s)
            self._delays[source, target] = [*map(float, delays_s)]
        return self._delays[source, target]

    def _tags(self, cuts: Array) -> Array:
        return np.diff(self.outline.tag_sums[cuts], axis=1)

    def _with_losses(self, layers: Sequence[Layer]) -> list[Layer]:
        return [*layers, *self.costs.graph.losses_on(*layers)]

    def _stage(self, start: int, end: int, rank: int) -> Sequence[float]:
        layers = self.costs.graph.layers[start:end]
        sent = {layers[-1].name} if self.outline.is_stack and end < self.outline.layers else set()
        whole = self._with_losses(layers)
        totals = [stage_total(each, whole, sent, rank) for each in self._variants]
        forward_s, input_s, weight_s = map(min, zip(*(t.times_s for t in totals), strict=True))
        kept_bytes = max(total.kept_bytes for total in totals)
        rise_bytes = max(total.backward_rise_bytes for total in totals)
        return forward_s, input_s + weight_s, input_s, weight_s, kept_bytes, rise_bytes

    def _layer_sums(self, rank: int) -> Array:
        graph, stand_ins = self.costs.graph, self.outline.stand_ins
        table = np.zeros((len(graph.layers), KEPT + 1))
        for index in set(stand_ins.tolist()):
            for layer in self._with_losses(graph.layers[index : index + 1]):
                table[index] += np.min([_figures(each, layer, rank) for each in self._variants], 0)
        return np.vstack([np.zeros(KEPT + 1), np.cumsum(table[stand_ins], axis=0)])


def holding(state: ModelState, layers: Sequence[Layer]) -> ParameterState:
    return state.holding(tuple(dict.fromkeys([name for each in layers for name in each.weights])))


def held_bytes(state: ModelState, held: ParameterState) -> tuple[int, int, int]:
    """What a device holds throughout, its gradients, and what it adds to those in the update."""
    static = state.static(held)
    state_bytes = static.weights + static.optimizer_state + state.bucket_bytes(held)
    return state_bytes, static.gradients, held.widened_bytes // state.optimizer_shards


def _figures(costs: LayerCosts, layer: Layer, rank: int) -> Sequence[float]:
    forward_s, input_s, weight_s, kept_bytes = costs.of(layer, rank)[:4]
    return forward_s, input_s + weight_s, input_s, weight_s, kept_bytes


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
