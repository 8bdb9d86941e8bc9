"""All that the bounds need of an order of work. One serves every spread with its micro-batches."""

from functools import cached_property

import numpy as np

from pipesim.ops.tensors import Array
from pipesim.schedule.actions import Schedule
from pipesim.search.plan.longest_path import Waves
from pipesim.search.plan.paths import Slots, of_any_schedule, paths_and_moments
from pipesim.search.plan.space import Order


class Shape:
    def __init__(self, order: Order, micro_batches: int, trains: bool, is_chain: bool):
        self.entry, self.slots = order.entry, Slots(order.placement)
        self._arguments, self._is_chain = (order.placement, micro_batches, trains), is_chain
        self.is_known = self.entry.generate is not None
        """The order is the same for every split, and known without reading or searching."""
        if self.is_known:
            self.paths, self.moments = paths_and_moments(self._generate(), self.slots, is_chain)
        else:
            self.paths, self.moments = of_any_schedule(self.slots, micro_batches, trains)

    @cached_property
    def fullest(self) -> tuple[Array, Array]:
        """Each device's moment with the most in flight, and how many each slot holds then."""
        slots, in_flight = self.slots, self.moments.in_flight
        moment = (in_flight.sum(axis=1)[:, None] * slots.on_device).argmax(axis=0)
        return moment, in_flight[moment[slots.rank], np.arange(slots.count)]

    @cached_property
    def waves(self) -> Waves | None:
        return Waves(self._generate(), self.slots) if self.is_known and self._is_chain else None

    def _generate(self) -> Schedule:
        return self.entry.schedule(*self._arguments)
