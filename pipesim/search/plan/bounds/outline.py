"""A model as the planner sees it: a row of layers, where it may be cut, and which are alike.

A unit is what a split counts: a block or, in a model without blocks, a layer.
"""

from collections.abc import Hashable, Iterable, Mapping
from itertools import pairwise

import numpy as np

from pipesim.model.graph import Graph
from pipesim.ops.tensors import Array
from pipesim.partition.split import unit_positions

_HASH_BASE = 0x9E3779B97F4A7C15
"""Odd, so that it has an inverse modulo 2^64."""


class Outline:
    def __init__(self, graph: Graph, factors: Mapping[str, Hashable]):
        """`factors` are those of `variation.slow_layers`, by layer."""
        layers, positions = graph.layers, unit_positions(graph)
        self.units, self.layers = len(positions), len(layers)
        self.starts = np.array([*positions, positions[-1] + 1])
        """The layer at which each unit begins, and the one after the last."""
        self.is_chain = all(
            one.name in other.inputs for one, other in pairwise(layers[: self.starts[-1] + 1])
        )
        """However it is cut, each stage waits for its neighbour."""

        skips = _skipped_cuts(graph)
        cuts = [cut for cut in self.starts.tolist() if 0 < cut < len(layers)]
        crossing = {graph.specs[layers[cut - 1].name]: layers[cut - 1].name for cut in cuts[::-1]}
        is_even = self.is_chain and len(crossing) == 1 and not skips[cuts].any()
        self.crossing = (
            next(iter(crossing.values())) if is_even and not graph.uneven_inputs else None
        )
        """If every cut is crossed by one tensor, always of the same size: the first such tensor."""

        trained = [index for index, each in enumerate(layers) if each.name in graph.needs_gradient]
        self.frozen_layers = trained[0] if trained and self.is_chain else 0

        shared = [tuple(w for w in each.weights if len(graph.users[w]) > 1) for each in layers]
        self.shared = shared
        """For each layer, its weights that have other uses too."""
        self.units_share_weights = any(shared[positions[0] : positions[-1] + 1])
        self.cost_class = first_equal(
            (_cost_key(graph, i, skips), factors.get(each.name)) for i, each in enumerate(layers)
        )
        """For each layer, the first that costs the same."""
        kind = first_equal(zip(self.cost_class.tolist(), shared, strict=True))
        self.kinds: list[int] = kind.tolist()
        """For each layer, the first that costs the same and shares the same weights."""
        firsts = first_equal(tuple(kind[a:b].tolist()) for a, b in pairwise(self.starts))
        is_odd = firsts != np.bincount(firsts).argmax()
        self._odd_before = np.cumsum([0, *is_odd])

        # Random 64-bit tags, summed with wrap-around, name a run of layers by one number.
        tags = np.random.default_rng(0).integers(2**64, size=len(layers) + 1, dtype=np.uint64)
        self.rank_tag = tags[-1]
        self._set_sums = _prefix_sums(tags[kind])
        self._run_sums = _prefix_sums(tags[self.cost_class] * _powers(_HASH_BASE, len(layers)))
        self._unshift = _powers(pow(_HASH_BASE, -1, 2**64), len(layers) + 1)

    @property
    def has_tight_bounds(self) -> bool:
        return self.is_chain and not self.units_share_weights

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

    def frozen_stages(self, cuts: Array) -> Array:
        """For each split, how many stages at its front get no gradient, as nothing there trains."""
        counts: Array = (cuts[:, 1:-1] <= self.frozen_layers).sum(axis=1)
        return counts

    def run_hashes(self, cuts: Array) -> Array:
        """[split, stage]: equal for stages whose layers cost the same, in the same order."""
        hashes: Array = np.diff(self._run_sums[cuts], axis=1) * self._unshift[cuts[:, :-1]]
        return hashes

    def set_hashes(self, cuts: Array) -> Array:
        """[split, stage]: sums of these are equal where stages together hold like weights."""
        return np.diff(self._set_sums[cuts], axis=1)

    def covers(self, splits: Array, other: Array) -> Array:
        """[split, stage]: whether it has all that the stage has in `other`, or the like of it."""
        both = np.vstack([other, splits])
        ends = np.cumsum(both, axis=1)
        starts = ends - both
        is_usual = self._odd_before[ends] == self._odd_before[starts]
        has_the_same = (starts[1:] <= starts[0]) & (ends[1:] >= ends[0])
        covers: Array = has_the_same | (is_usual[1:] & is_usual[0] & (splits >= other))
        return covers


def _skipped_cuts(graph: Graph) -> Array:
    """For each place between layers, whether more crosses it than the result of the one before."""
    made_by = {layer.name: index for index, layer in enumerate(graph.layers)}
    skips = np.zeros(len(graph.layers) + 1, bool)
    for reader, layer in enumerate(graph.layers):
        for name in layer.inputs:
            if name not in graph.inputs:
                main, further, _ = name.partition(":") if name not in made_by else (name, "", "")
                skips[made_by[main] + (1 if further else 2) : reader + 1] = True
    return skips


def _cost_key(graph: Graph, index: int, skips: Array) -> Hashable:
    """What a layer costs in a stage also depends on who else reads its input and its output."""
    layer = graph.layers[index]
    is_inner = 0 < index < len(graph.layers) - 1 and not skips[index : index + 2].any()
    neighbours = graph.layers[index - 1 : index + 1]
    if not is_inner or graph.losses_on(*neighbours) or layer.name in graph.outputs:
        return index
    fed = tuple(name for name in layer.inputs if name in graph.inputs)
    return graph.likeness(layer), layer.is_block, fed


def first_equal(keys: Iterable[Hashable]) -> Array:
    firsts: dict[Hashable, int] = {}
    return np.array([firsts.setdefault(key, index) for index, key in enumerate(keys)])


def _powers(base: int, count: int) -> Array:
    return np.cumprod(np.array([1, *[base] * (count - 1)], np.uint64))


def _prefix_sums(values: Array) -> Array:
    return np.concatenate([np.zeros(1, np.uint64), np.cumsum(values)])
