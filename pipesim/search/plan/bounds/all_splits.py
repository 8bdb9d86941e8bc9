"""A bound on one candidate's step under all its splits at once.

Each stage starts with the least that it can hold, and the spare units have to go somewhere. For
each rank, some path through the schedule grows with every unit that the rank takes, and so does
its memory. The bound is the lowest level up to which the ranks have room for them all.
"""

from functools import cached_property
from math import inf

import numpy as np

from pipesim.ops.tensors import Array
from pipesim.search.plan.bounds.any_schedule import units_in, water_level_s
from pipesim.search.plan.bounds.digest import LEAD, TAIL, UNIT
from pipesim.search.plan.bounds.splits import SplitBounds
from pipesim.search.plan.bounds.tables import (
    END,
    GRADIENTS,
    LASTING,
    PAIRING,
    RANK_PHASES,
    SAVED,
    TIMES,
    UPDATE_RISE,
    FloorTable,
)

_PASS_COLUMNS = np.r_[TIMES, PAIRING]


class AllSplits:
    def __init__(self, bounds: SplitBounds, floors: FloorTable):
        """`bounds` gives the paths and the transfers."""
        self.bounds, self.floors, self.slots = bounds, floors, bounds.slots
        self._digest = floors.digest
        self._least = self._digest.least_usual(self.slots.stages)
        self._spare = self._digest.usual_units - int(self._least.sum())
        self._parts = floors.parts[floors.rows(self.slots.rank)]
        self._parts[..., _PASS_COLUMNS] *= bounds.machine.slowdown[self.slots.rank, None, None]
        self.unit = self._parts[:, UNIT]
        """[slot, column]: what a usual unit costs there."""

    @cached_property
    def step_s(self) -> float:
        """Infinite if no split can fit."""
        room = self._room_in_memory
        if room.min() < 0 or room.sum() < self._spare:
            return inf
        base_s, slope_s, mean_s = self._time_lines
        level_s = float(water_level_s(base_s, slope_s, room, self._spare))
        return max(mean_s, level_s, self.bounds.busiest_link_s)

    def room(self, cutoff_s: float) -> Array:
        """How many units of any kind each rank can take beyond `bounds.least_counts`, if it is to
        fit and beat the cutoff. Negative if it cannot."""
        base_s, slope_s, _ = self._time_lines
        usual = np.minimum(self._room_in_memory, units_in(cutoff_s - base_s, slope_s))
        held = np.bincount(self.slots.owner, self._least - self.bounds.least_counts, len(usual))
        room = (usual + held + len(self._digest.odd_units)).clip(max=self.bounds.spare_units)
        return np.where(usual < 0, -1, room * (self.slots.owned > 0)).astype(int)

    def costs_of(self, counts: Array) -> Array:
        """[slot, column]: with that many usual units in each stage, the lead and the tail."""
        stages = self.slots.stages
        costs: Array = self.unit * counts[self.slots.stage, None]
        costs[::stages] += self._parts[::stages, LEAD]
        costs[stages - 1 :: stages] += self._parts[stages - 1 :: stages, TAIL]
        return costs

    def bytes_at_peaks(self, costs: Array) -> Array:
        """From [slot, column] to [peak, slot]: what each slot adds to each of its rank's peaks."""
        slots, in_flight = self.slots, self.bounds.analysis.peaks.in_flight
        state = costs[:, LASTING] + self.bounds.has_gradients[:, None] * costs[:, GRADIENTS]
        held: Array = (state + in_flight * costs[:, SAVED]) * slots.shares_rank
        return held

    @cached_property
    def free_bytes(self) -> Array:
        """[peak]: its rank's capacity, less the buffers and what that pass rises in any split."""
        slots, starts = self.slots, self._digest.outline.starts
        rises = self.floors.rise_bytes.min(axis=0)
        rise_bytes = np.full(slots.stages, rises[starts[1:] - 1].min(), float)
        rise_bytes[0], rise_bytes[-1] = rise_bytes[0] * self.bounds.least_counts[0], rises[-1]
        rise_bytes = rise_bytes[slots.stage] * (self.bounds.analysis.peaks.in_flight.diagonal() > 0)
        free_bytes: Array = self.bounds.machine.capacity_bytes[slots.rank] - rise_bytes
        free_bytes -= self.bounds.buffer_bytes[0]
        return free_bytes

    @cached_property
    def _room_in_memory(self) -> Array:
        """[rank]: in spare usual units, each put where it takes least."""
        slots, least = self.slots, self.costs_of(self._least)
        free_bytes = self.free_bytes - self.bytes_at_peaks(least).sum(axis=1)
        by_stage = self.bytes_at_peaks(self.unit).reshape(slots.count, slots.copies, -1).sum(axis=1)
        each_bytes = slots.least_by_owner(by_stage)[np.arange(slots.count), slots.rank]
        room = np.full(slots.devices, float(self._spare))
        np.minimum.at(room, slots.rank, units_in(free_bytes, each_bytes))

        _, in_last_pass, in_update = self.bounds.buffer_bytes
        at_end = [LASTING, GRADIENTS] + [UPDATE_RISE] * self.bounds.ends_in_update
        for held, buffer_bytes in (([LASTING], in_last_pass), (at_end, in_update)):
            used_bytes = least[:, held].sum(axis=1) @ slots.on_device + buffer_bytes
            free_bytes = self.bounds.machine.capacity_bytes - used_bytes
            room = np.minimum(room, units_in(free_bytes, self.unit[:, held].sum(axis=1).min()))
        own: Array = np.where(slots.owned > 0, room, room.clip(max=0))
        return own

    @cached_property
    def _time_lines(self) -> tuple[Array, Array, float]:
        """For each rank, the base and the slope of a line in the spare usual units that it takes.
        Then the mean of those lines' paths, which counts the odd units too."""
        slots, bounds = self.slots, self.bounds
        counts, constants_s, phases, roles = bounds.paths_of_any_split()
        ends = phases[:, :: len(RANK_PHASES)][:, slots.rank] * bounds.ends_in_update
        by_slot = (each.reshape(len(counts), slots.count, -1) for each in (counts, roles))
        mirrored = ends * bounds.table.mirror_s_per_byte * (slots.copies > 1)
        weights, columns = np.dstack([*by_slot, ends, mirrored]), [*_PASS_COLUMNS, END, GRADIENTS]

        def by_stage(costs: Array) -> Array:
            """[path, stage]: what those costs, which are [slot, column], add to the path."""
            each_s = np.einsum("psc,sc->ps", weights, costs[:, columns])
            added_s: Array = each_s.reshape(len(weights), slots.copies, -1).sum(axis=1)
            return added_s

        unit_s = by_stage(self.unit)
        least_s = by_stage(self.costs_of(self._least)).sum(axis=1) + constants_s
        anywhere_s = unit_s.min(axis=1)
        base_s = least_s + anywhere_s * self._spare
        slope_s = slots.least_by_owner(unit_s - anywhere_s[:, None])
        best = (base_s[:, None] + slope_s * self._spare / np.count_nonzero(slots.owned)).argmax(
            axis=0
        )

        mean_s = least_s[best].mean() + unit_s[best].mean(axis=0).min() * self._spare
        mean = weights[best].mean(axis=0).reshape(slots.copies, slots.stages, -1).sum(axis=0)
        mean_s += (self._uncounted[:, columns] @ mean.T).min(axis=1).sum()
        return base_s[best], slope_s[best, np.arange(slots.devices)], float(mean_s)

    @cached_property
    def _uncounted(self) -> Array:
        """[unit, column]: what each costs at least beyond the price that the lines count."""
        digest, floors = self._digest, self.floors
        units = np.diff(floors.sums[:, digest.outline.starts], axis=1)
        extra: Array = (units - floors.parts[:, None, UNIT] * digest.is_usual[:, None]).min(axis=0)
        extra[:, _PASS_COLUMNS] *= self.bounds.machine.slowdown.min()
        return extra
