"""Floors for a transformer's configs that have not been costed, borrowed from those that have.

Each sharding is costed once, at a micro-batch size that all the others divide. That bounds all its
configs, and those of larger shardings, because in the cost model, to within `_BORROWED_SHARE`:

    more tensor or context ranks    never take fewer device-seconds, or bytes, for a sample
    a larger micro-batch            never takes more
    recomputing                     adds at least what it adds on one rank

Other models have one sharding, and each of their configs is costed itself.
"""

from functools import cached_property

import numpy as np

from pipesim.hardware.cluster import devices_of
from pipesim.ops.tensors import Array
from pipesim.search.plan.bounds import pairing
from pipesim.search.plan.bounds.floors import HOST, SAVED
from pipesim.search.plan.candidates import Degrees, LayerSharding, RecomputeChoice, Zero
from pipesim.search.plan.explorer import Explorer

_BORROWED_SHARE = 0.97
"""Smaller tensors fit the cache, and draw less power."""


class Lender:
    def __init__(self, explorer: Explorer):
        self._explorer, self._options = explorer, explorer.space.degrees
        graph, hardware = explorer.space.graph, explorer.space.scenario.hardware
        # A processor's cache is too large a part of its speed.
        self.lends = bool(graph and graph.transformer and devices_of(hardware)[0].kind != "cpu")
        self._tensors = sorted({each.tensor for each in self._options.shardings})
        self._contexts = sorted({each.context for each in self._options.shardings})
        self._sample_s: dict[LayerSharding, Array] = {}
        self._borrowed: dict[tuple[LayerSharding, int], Array] = {}
        self._costed: set[tuple[LayerSharding, int]] = set()
        self._added: dict[LayerSharding, Array] = {}
        """For one sample on one rank: the time that each policy adds, and the bytes it keeps."""

    def simpler(self, sharding: LayerSharding) -> list[LayerSharding]:
        """The shardings whose time bounds this one's, simplest first, and last itself."""
        base = self._on_one_rank(sharding)
        tensors = (each for each in self._tensors if sharding.tensor % each == 0)
        contexts = (each for each in self._contexts if sharding.context % each == 0)
        by_tensor = (base._replace(tensor=n, sequence=sharding.sequence and n > 1) for n in tensors)
        by_context = (base._replace(context=n) for n in contexts)
        return list(dict.fromkeys([*by_tensor, *by_context, sharding])) if self.lends else []

    def knows(self, sharding: LayerSharding) -> bool:
        return sharding in self._sample_s

    def sample_s(self, sharding: LayerSharding) -> Array:
        """[part]: the least time of one sample's passes. 0 where nothing is known."""
        if sharding not in self._sample_s:
            passes = self._per_sample(sharding, self._explorer.recomputes[0])
            self._sample_s[sharding] = self._passes_s(passes, sharding)
        return self._sample_s[sharding]

    def borrowed(self, sharding: LayerSharding, size: int) -> Array:
        """[row, recompute, part]: the floors of `Floors.passes` for that micro-batch size."""
        if (sharding, size) not in self._borrowed:
            plain = self._parts_of(self._per_sample(sharding, self._explorer.recomputes[0]))
            plain[:HOST] *= size
            plain[HOST] *= self._options.common_size(sharding)  # any size has as many launches
            self._borrowed[sharding, size] = self._with_recomputes(sharding, size, plain)
        return self._borrowed[sharding, size]

    def cost(self, sharding: LayerSharding, size: int) -> None:
        """Cost that size under the quickest policy, so that only what others add is borrowed."""
        if self.lends and (sharding, size) not in self._costed:
            self._costed.add((sharding, size))
            own = self._explorer.floors.passes(sharding, self._explorer.recomputes[0], size)
            if own is not None:
                plain = self._explorer.digest.parts(own.min(axis=1))
                self._borrowed[sharding, size] = self._with_recomputes(sharding, size, plain)

    def has_costed(self, sharding: LayerSharding, size: int) -> bool:
        return (sharding, size) in self._costed

    def _with_recomputes(self, sharding: LayerSharding, size: int, plain: Array) -> Array:
        if (base := self._on_one_rank(sharding)) not in self._added:
            added = np.stack([self._per_sample(base, r) for r in self._explorer.recomputes], axis=1)
            added[:SAVED] = (added - added[:, :1])[:SAVED].clip(min=0)
            self._added[base] = self._parts_of(added)
        floors: Array = self._added[base] * (size / sharding.ranks)
        floors[:SAVED] += plain[:SAVED, None]
        floors[SAVED:, 0], floors[HOST] = plain[SAVED:], plain[HOST]
        return floors

    def _parts_of(self, by_kind: Array) -> Array:
        return _BORROWED_SHARE * self._explorer.digest.parts(by_kind)

    def _may_hide_dispatch(self, sharding: LayerSharding) -> bool:
        runtime = self._explorer.space.scenario.runtime
        return runtime.overlaps("expert") if runtime.states("overlap") else sharding.expert > 1

    def _on_one_rank(self, sharding: LayerSharding) -> LayerSharding:
        return LayerSharding(expert=sharding.expert, expert_tensor=sharding.expert_tensor)

    def _per_sample(self, sharding: LayerSharding, recompute: RecomputeChoice) -> Array:
        """[row, kind]."""
        size, floors = self._options.common_size(sharding), self._explorer.floors
        passes = floors.passes(sharding, recompute, size) if self.lends else None
        if passes is None:
            return np.zeros((HOST + 1, len(self._explorer.digest.names)))
        least: Array = passes.min(axis=1) / size
        return least

    def _passes_s(self, passes: Array, sharding: LayerSharding) -> Array:
        share = self._overlap_cost if self._may_hide_dispatch(sharding) else 1.0
        forward_s, input_s, weight_s, out_s, back_s = passes[:SAVED]
        compute_s, layers = (forward_s, input_s + weight_s), np.bincount(self._explorer.digest.kind)
        *_, paired_forward_s, paired_backward_s = pairing.unhidden_s(
            compute_s, (out_s, back_s), share, layers.dot
        )
        traffic_s = share * (out_s + back_s) + paired_forward_s + paired_backward_s
        return self._parts_of(sum(compute_s) + traffic_s)

    @cached_property
    def _overlap_cost(self) -> float:
        return self._explorer.floors.state(Degrees(LayerSharding(), 1, 1), Zero()).overlap_cost
