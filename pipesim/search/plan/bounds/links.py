"""What the transfers between pipeline ranks take. They are the same in every split."""

from collections import Counter
from collections.abc import Sequence

from pipesim.cost.layers import LayerCosts
from pipesim.cost.transfers import transfer
from pipesim.program.costs import Route, Transfer
from pipesim.schedule.actions import Kind
from pipesim.search.plan.bounds.outline import Outline
from pipesim.search.plan.bounds.paths import KINDS, Slots

_FREE = Transfer(0.0, 0.0)


class Links:
    """Where stages send different tensors, a transfer counts as free."""

    def __init__(self, costs: LayerCosts, outline: Outline):
        self._costs, self._tensor = costs, outline.crossing
        has_gradients = costs.job.trains and not outline.frozen_layers
        self._sent = [Kind.F, Kind.B] if has_gradients else [Kind.F]
        self._transfers: dict[tuple[int, int], Transfer] = {}

    def delays_s(self, source: int, target: int) -> Sequence[float]:
        """How long a tensor takes between two ranks, and how long it stalls the sender. A blocking
        send waits in a manner of its own, which the stall leaves out."""
        sent = self._transfer(source, target)
        stall_s = sent.sender_stall_s * (self._costs.job.runtime.sends == "async")
        return float(sent.wire_s + sent.latency_s), float(stall_s)

    def busiest_s(self, slots: Slots) -> float:
        """How long one micro-batch of each slot holds the link that carries most."""
        held_s: dict[tuple[int, int], float] = {}
        hops = Counter(slots.hop.reshape(-1, KINDS)[:, self._sent].ravel().tolist())
        for hop, count in hops.items():
            source, target = slots.hops[hop]
            sent = self._transfer(source, target)
            key = source, sent.link
            held_s[key] = held_s.get(key, 0.0) + count * float(sent.wire_s)
        return max(held_s.values())

    def _transfer(self, source: int, target: int) -> Transfer:
        if source == target or self._tensor is None:
            return _FREE
        if (source, target) not in self._transfers:
            route = Route(0, 1, source, target, (self._tensor,), is_gradient=False)
            self._transfers[source, target] = transfer(self._costs, route)
        return self._transfers[source, target]
