"""Lower bounds on one candidate's step time and memory, for any of its splits."""

from functools import cached_property
from math import inf
from typing import NamedTuple

import numpy as np

from pipesim.cost import optimizer_step
from pipesim.engine.workload import Timeline
from pipesim.ops.tensors import Array
from pipesim.program.program import Program
from pipesim.schedule.actions import Kind
from pipesim.search.plan.cost_table import (
    GRADIENTS,
    KEPT,
    RISE,
    STATE,
    TIMES,
    TRAFFIC,
    UNHIDDEN,
    UPDATE,
    WIDENED,
    Prices,
)
from pipesim.search.plan.paths import KINDS
from pipesim.search.shape import Shape

ROUNDING = 1e-9
"""Times closer than this share are equal."""
_OWN_PHASES = ("reduce_data", "gather_weights", "update")


class Floors(NamedTuple):
    """For each of some splits."""

    paths_s: Array
    """[split, path]."""
    excess_bytes: Array
    """[split, device]: the peak less the capacity."""

    @property
    def step_s(self) -> Array:
        step_s: Array = self.paths_s.max(axis=1)
        return step_s

    @property
    def fits(self) -> Array:
        """Whether it may."""
        fits: Array = self.excess_bytes.max(axis=1) <= 0
        return fits


class Bounds:
    def __init__(self, prices: Prices, shape: Shape):
        self.prices, self.shape, self.slots = prices, shape, shape.slots
        self._job = prices.costs.job
        self._closes = self._job.trains and shape.entry.flushes
        self.least_counts = prices.outline.least_counts(self.slots.stages)
        self.spare_units = prices.outline.units - int(self.least_counts.sum())

    def of(self, splits: Array) -> Floors:
        prices, slots, moments = self.prices, self.slots, self.shape.moments
        if not len(splits):
            return Floors(np.zeros((0, 1)), np.zeros((0, 1)))
        stages, devices, times_s, closing_s = self._figures(splits)
        paths_s = times_s @ self._counts.T + self._constants_s
        paths_s += closing_s.reshape(len(splits), -1) @ self._phases.T

        held_bytes = stages[:, :, KEPT] @ moments.in_flight.T
        held_bytes += stages[:, :, RISE] * moments.in_flight.diagonal().astype(bool)
        held_bytes += devices[:, slots.rank, GRADIENTS] * self._has_gradients
        peaks_bytes = devices[:, :, GRADIENTS] + devices[:, :, WIDENED] * self._closes
        for slot, rank in enumerate(slots.rank):
            np.maximum(peaks_bytes[:, rank], held_bytes[:, slot], out=peaks_bytes[:, rank])
        return Floors(paths_s, peaks_bytes + devices[:, :, STATE] - prices.capacity_bytes)

    def tight_s(self, splits: Array) -> Array:
        """A dearer bound on each split's step, which follows every path instead of a few."""
        if not len(splits) or (waves := self.shape.waves) is None:
            return self.of(splits).step_s
        _, _, times_s, closing_s = self._figures(splits)
        ends_s: Array = waves.ends_s(times_s, self._delays_s) + closing_s.sum(axis=2)
        step_s: Array = ends_s.max(axis=1)
        return step_s

    def promise_s(self, step_s: Array, floors: Floors) -> float:
        """No bound, but a guess at the best split near these: an overflow must be shared out."""
        overflow = floors.excess_bytes.clip(min=0) / self.prices.capacity_bytes
        return float((step_s * (1 + overflow.mean(axis=1))).min())

    def learn(self, program: Program, timeline: Timeline) -> None:
        """Add a simulated step's critical path. In a stack, every split has that same chain of
        tasks, with the same messages between them."""
        if not (self.prices.outline.is_stack and self.shape.is_known):
            return
        work, tasks = program.workload, program.tasks
        path = np.array(timeline.critical_path())
        passes = tasks.select(path[tasks.kind[path] < KINDS])
        columns = self.slots.of(passes) * KINDS + passes.kind
        counts = np.bincount(columns, minlength=self._counts.shape[1])
        messages = timeline.last_awaited[path]
        messages = messages[messages >= 0]
        constant_s = (work.wire_s[messages] + work.latency_s[messages]).sum()
        phases = np.zeros((self.slots.devices, len(_OWN_PHASES)))
        for task in path[tasks.kind[path] == Kind.PHASE.value]:
            phase = program.phases[task]
            if phase.kind in _OWN_PHASES:
                phases[phase.devices[0], _OWN_PHASES.index(phase.kind)] = 1
            elif self.slots.copies == 1:  # otherwise what is tied depends on the split
                constant_s += work.duration_s[task]
        self._counts = np.vstack([self._counts, counts])
        self._constants_s = np.append(self._constants_s, constant_s)
        self._phases = np.vstack([self._phases, phases.ravel()])

    def floor_s(self, cutoff_s: float = inf) -> float:
        """For all splits: each spare unit has to go to some device that has room for it. Infinite
        if none can fit and beat the cutoff."""
        spare, room = self.spare_units, self._room_in_memory
        if room.min() >= 0 and room.sum() >= spare:
            room = self.room(cutoff_s)
        if room.min() < 0 or room.sum() < spare:
            return inf
        base_s, slope_s = self._lines
        added = np.arange(1, spare + 1)
        steps_s = np.where(added <= room[:, None], base_s[:, None] + slope_s[:, None] * added, inf)
        return float(np.sort(steps_s, axis=None)[:spare].max(initial=base_s.max()))

    def room(self, cutoff_s: float) -> Array:
        """How many spare units each device can take, if it is to fit and beat the cutoff."""
        base_s, slope_s = self._lines
        room: Array = np.minimum(self._room_in_memory, self._units_in(cutoff_s - base_s, slope_s))
        return room

    @cached_property
    def _room_in_memory(self) -> Array:
        free_bytes, unit_bytes = self.memory_lines
        room = self._units_in(free_bytes, self.slots.least_by_owner(unit_bytes[None])[0])
        return np.where(self.slots.owned > 0, room, 0)

    def _units_in(self, free: Array, each: Array) -> Array:
        """-1 where not even none fit."""
        units = np.divide(free, each, out=np.where(free < 0, -1.0, inf), where=each > 0)
        return np.floor(np.minimum(np.maximum(units + ROUNDING, -1), self.spare_units)).astype(int)

    @cached_property
    def least_and_unit(self) -> tuple[Array, Array]:
        """[slot, figure]: what each costs with its least count, and at least for each unit more."""
        slots = self.slots
        lead, unit, tail = self.prices.parts[:, slots.rank]
        least = unit * self.least_counts[slots.stage, None]
        least[:: slots.stages] += lead[:: slots.stages]
        least[slots.stages - 1 :: slots.stages] += tail[slots.stages - 1 :: slots.stages]
        return least, unit

    @cached_property
    def memory_lines(self) -> tuple[Array, Array]:
        """What each device has free with the least counts, and what a unit takes in each stage."""
        prices, slots, outline = self.prices, self.slots, self.prices.outline
        if not outline.is_stack:
            return np.full(slots.devices, inf), np.zeros(slots.stages)
        least, unit = self.least_and_unit
        fullest, held = self.shape.fullest
        gradients = self._has_gradients[fullest]
        lead, block, tail = (state + grads * gradients for state, grads in prices.part_bytes)
        ends_bytes = np.maximum(lead * slots.holds[0], tail * slots.holds[-1])  # they may be tied
        used_bytes = ends_bytes + block * (self.least_counts @ slots.holds)
        used_bytes = used_bytes + (least[:, KEPT] * held) @ slots.on_device
        unit_bytes = (block[slots.rank] + unit[:, KEPT] * held).reshape(slots.copies, -1)
        return prices.capacity_bytes - used_bytes, unit_bytes.min(axis=0)

    @cached_property
    def _lines(self) -> tuple[Array, Array]:
        """For each device, a bound on the step as a line in the spare units that it takes."""
        least, unit = self.least_and_unit
        paths, slots = len(self._counts), self.slots
        base_s = self._counts @ least[:, TIMES].ravel() + self._constants_s
        slope_s = (self._counts * unit[:, TIMES].ravel()).reshape(paths, slots.copies, -1, KINDS)
        slope_s = slope_s.sum(axis=(1, 3))
        anywhere_s = slope_s.min(axis=1)
        base_s += anywhere_s * self.spare_units
        slope_s = slots.least_by_owner(slope_s - anywhere_s[:, None])
        best = (base_s[:, None] + slope_s * self.spare_units / slots.devices).argmax(axis=0)
        return base_s[best], slope_s[best, np.arange(slots.devices)]

    @property
    def _has_gradients(self) -> Array:
        return self.shape.moments.has_gradients | (not self.prices.costs.profile.frees_gradients)

    def _figures(self, splits: Array) -> tuple[Array, Array, Array, Array]:
        """Of the stages and the devices, and from those the times of the passes and the phases."""
        prices, slots = self.prices, self.slots
        cuts = prices.outline.cuts(splits)
        stages = prices.stages(cuts, slots.stage, slots.rank)
        devices = prices.devices(cuts, slots.holds)
        times_s = (stages[:, :, TIMES] * prices.pace[slots.rank, None]).reshape(len(splits), -1)
        return stages, devices, times_s, self._closing_s(stages, devices) * self._closes

    @cached_property
    def _counts(self) -> Array:
        """[path, column]. Like the next two, it gets a row for each path that is learnt."""
        counts: Array = np.add(self.shape.paths.in_row, self.shape.paths.passed_on, dtype=float)
        return counts

    @cached_property
    def _constants_s(self) -> Array:
        paths, (journeys_s, stalls_s) = self.shape.paths, self._delays_s
        constants_s: Array = paths.passed_on @ journeys_s
        return constants_s + paths.in_row @ stalls_s if stalls_s.any() else constants_s

    @cached_property
    def _phases(self) -> Array:
        last_devices = np.eye(self.slots.devices)[self.shape.paths.last_device]
        return np.repeat(last_devices, len(_OWN_PHASES), axis=1)

    @cached_property
    def _delays_s(self) -> Array:
        """For each column of a path: its result's journey, and how long that stalls the sender."""
        delays_s = np.array([self.prices.delays_s(*hop) for hop in self.slots.hops])
        # The other ways of sending wait in their own manner.
        is_async = self._job.runtime.sends == "async" and not self.shape.entry.has_barriers
        delays_s[:, 1] *= is_async and self.shape.is_known
        return delays_s[self.slots.hop].T

    def _closing_s(self, stages: Array, devices: Array) -> Array:
        """[split, device, phase], in the order of _OWN_PHASES."""
        costs, slots, batches = self.prices.costs, self.slots, self._job.micro_batches
        passes_s = np.stack([stages[:, :, kind] @ slots.on_device for kind in (Kind.B, Kind.F)], 2)
        traffic_s = devices[:, :, TRAFFIC]
        if self._job.runtime.overlaps("data"):
            # It can hide behind no more than one round of micro-batches.
            rounds = 1 if slots.count == slots.devices else min(slots.devices, batches)
            traffic_s = np.maximum(traffic_s - rounds * passes_s, devices[:, :, UNHIDDEN])
        shares = [
            optimizer_step.straggling_s(costs, rank, batches) for rank in range(slots.devices)
        ]
        closing_s = np.concatenate([traffic_s, devices[:, :, UPDATE, None]], axis=2)
        closing_s[:, :, 0] += passes_s.sum(axis=2) * shares
        return closing_s
