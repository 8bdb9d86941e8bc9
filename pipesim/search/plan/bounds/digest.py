"""A model reduced to its few kinds of layer, which are all that has to be costed.

    layers   embed | dense dense dense | moe moe moe ... moe | norm head
    kinds      0   |   1     1     1   |  2   2   2  ...  2  |  3    4
             lead  |     odd units     |     usual units     |   tail

Bounds count the usual units as whole things, since a rank takes three or four but never three
and a half. The odd ones are known only to be somewhere.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from itertools import pairwise

import numpy as np

from pipesim.model.graph import Graph, Layer
from pipesim.ops.tensors import Array
from pipesim.search.plan.bounds.outline import Outline, first_equal

LEAD, UNIT, TAIL, WHOLE, CHEAPEST = range(5)
"""The rows of `Digest.parts`."""
_USUAL_SHARE = 0.75
"""A kind of unit is the usual one if it is this common. Otherwise all are, at the least price."""


class Digest:
    def __init__(self, graph: Graph, outline: Outline, factors: Mapping[str, Hashable]):
        """`factors` are those of `variation.slow_layers`, by layer."""
        self.outline, layers = outline, graph.layers
        owned = [tuple(graph.users[w][0] == each.name for w in each.weights) for each in layers]
        alike: list[Hashable] = outline.cost_class.tolist()
        if graph.transformer:
            alike = [_likeness(graph, each, factors) for each in layers]
        firsts, self.kind = np.unique(
            first_equal(zip(alike, owned, strict=True)), return_inverse=True
        )
        self.names = [layers[index].name for index in firsts]
        """Of the first layer of each kind. `kind` has each layer's place in this list."""
        self.weights = [_owned(layers[index], owned[index]) for index in firsts]
        """For each kind. A shared weight belongs to its first user, and so is counted once."""
        self._spared = _beyond_the_second(layers, self.kind) if graph.transformer else set()

        starts = outline.starts
        unit_kind = first_equal(tuple(self.kind[a:b].tolist()) for a, b in pairwise(starts))
        is_commonest = unit_kind == np.bincount(unit_kind).argmax()
        self.is_usual = is_commonest | (is_commonest.mean() < _USUAL_SHARE)
        """For each unit."""
        self.usual_units = int(self.is_usual.sum())
        self.odd_units = np.flatnonzero(~self.is_usual)

    def shortened(self, graph: Graph) -> Graph:
        """A transformer with two blocks of each kind, which is quicker to shard. The graph may
        have any micro-batch size."""
        if not self._spared:
            return graph
        layers, source = [], dict[str, str]()
        for layer in graph.layers:
            inputs = tuple(source.get(name, name) for name in layer.inputs)
            if layer.name in self._spared:
                source[layer.name] = inputs[0]
            else:
                layers.append(layer._replace(inputs=inputs))
        return replace(graph, layers=tuple(layers), losses=graph.losses_on(*layers), stored=None)

    def prefix_sums(self, by_kind: Array) -> Array:
        """From [..., kind] to [..., i]: the sum over the first i layers."""
        sums = np.zeros((*by_kind.shape[:-1], len(self.kind) + 1))
        np.cumsum(by_kind[..., self.kind], axis=-1, out=sums[..., 1:])
        return sums

    def parts(self, by_kind: Array) -> Array:
        """From [..., kind] to [..., part]: the lead, a usual unit, the tail, all, and any unit."""
        sums, starts = self.prefix_sums(by_kind), self.outline.starts
        units, whole = np.diff(sums[..., starts]), sums[..., -1]
        usual, tail = units[..., self.is_usual].min(axis=-1), whole - sums[..., starts[-1]]
        return np.stack([sums[..., starts[0]], usual, tail, whole, units.min(axis=-1)], axis=-1)

    def least_usual(self, stages: int) -> Array:
        """How many usual units each stage holds at least: none where an odd one could fill it."""
        least, units = self.outline.least_counts(stages), self.outline.units
        before = np.cumsum(least) - least
        after = least.sum() - before - least
        odd = self.odd_units[:, None]
        could_reach = (odd >= before) & (units - 1 - odd >= after)
        return np.where(could_reach.any(axis=0), 0, least)


def _likeness(graph: Graph, layer: Layer, factors: Mapping[str, Hashable]) -> Hashable:
    if not layer.is_block:
        return layer.name
    return graph.likeness(layer), len(graph.losses_on(layer)), factors.get(layer.name)


def _owned(layer: Layer, is_owned: tuple[bool, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(w for w, owns in zip(layer.weights, is_owned, strict=True) if owns))


def _beyond_the_second(layers: tuple[Layer, ...], kinds: Array) -> set[str]:
    """Two are kept, so that an input which several blocks read still has several readers."""
    seen, names = Counter[int](), set()
    for layer, kind in zip(layers, kinds.tolist(), strict=True):
        seen[kind] += 1
        if seen[kind] > 2:
            names.add(layer.name)
    return names
