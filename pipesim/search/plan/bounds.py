"""Lower bounds on one candidate's step time and peak memory, from loose and quick to tight.

    over_all_splits_s   for every split at once, from a line in each rank's number of units
    of                  for given splits, along a few paths through the schedule
    longest_path_s      for given splits, along every path

A spare unit is one that is left when each stage has the least that it can hold.
"""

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
    ACTIVATIONS,
    TIMES,
    CostTable,
    RankFigures,
    StageFigures,
)
from pipesim.search.plan.longest_path import ScheduleAnalysis
from pipesim.search.plan.paths import KINDS

ROUNDING = 1e-9
"""Times closer than this share are equal."""
_RANK_PHASES = ("reduce_data", "gather_weights", "update")
"""The parts of the step's end that a pipeline rank goes through by itself."""


class LowerBounds(NamedTuple):
    """For each of some splits."""

    paths_s: Array
    """[split, path]."""
    excess_bytes: Array
    """[split, rank]: the peak less the capacity."""

    @property
    def step_s(self) -> Array:
        step_s: Array = self.paths_s.max(axis=1)
        return step_s

    @property
    def may_fit(self) -> Array:
        fits: Array = self.excess_bytes.max(axis=1) <= 0
        return fits


class _PathTerms(NamedTuple):
    """A path's time is linear in the times of the passes and of the ranks' phases."""

    counts: Array
    """[path, slot * KINDS + kind]."""
    constants_s: Array
    """[path]: its transfers, or minus infinity for a path that does not exist."""
    phases: Array
    """[path, rank * len(_RANK_PHASES) + phase]."""


class Bounds:
    def __init__(self, table: CostTable, analysis: ScheduleAnalysis):
        self.table, self.analysis, self.slots = table, analysis, analysis.slots
        self._job, self._outline = table.costs.job, table.outline
        self._ends_in_update = self._job.trains and analysis.entry.flushes
        self.least_counts = self._outline.least_counts(self.slots.stages)
        self.spare_units = self._outline.units - int(self.least_counts.sum())
        self._terms_by_frozen: dict[int, _PathTerms] = {}

    def of(self, splits: Array) -> LowerBounds:
        slots, in_flight = self.slots, self.analysis.peaks.in_flight
        if not len(splits):
            return LowerBounds(np.zeros((0, 1)), np.zeros((0, 1)))
        cuts = self._outline.cuts(splits)
        stages, ranks, times_s, phases_s = self._figures(cuts)
        groups = [(self._terms(frozen), rows) for frozen, rows in self._by_frozen_stages(cuts)]
        paths_s = np.full((len(splits), max(len(terms.counts) for terms, _ in groups)), -inf)
        for (counts, constants_s, phases), rows in groups:
            at_end_s = phases_s.reshape(len(splits), -1)[rows] @ phases.T
            paths_s[rows, : len(counts)] = times_s[rows] @ counts.T + constants_s + at_end_s

        held_bytes = stages.activation_bytes @ in_flight.T
        held_bytes += stages.backward_rise_bytes * in_flight.diagonal().astype(bool)
        held_bytes += ranks.gradient_bytes[:, slots.rank] * self._has_gradients
        peaks_bytes = ranks.gradient_bytes + ranks.update_rise_bytes * self._ends_in_update
        for slot, rank in enumerate(slots.rank):
            np.maximum(peaks_bytes[:, rank], held_bytes[:, slot], out=peaks_bytes[:, rank])
        return LowerBounds(paths_s, peaks_bytes + ranks.lasting_bytes - self.table.capacity_bytes)

    def longest_path_s(self, splits: Array) -> Array:
        if not len(splits) or (longest := self.analysis.longest_path) is None:
            return self.of(splits).step_s
        cuts = self._outline.cuts(splits)
        _, _, times_s, phases_s = self._figures(cuts)
        ends_s = phases_s.sum(axis=2)
        for frozen, rows in self._by_frozen_stages(cuts):
            ends_s[rows] += longest.ends_s(times_s[rows], self._delays_s(frozen, unsent_s=-inf))
        step_s: Array = ends_s.max(axis=1)
        return step_s

    def heuristic_s(self, step_s: Array, bounds: LowerBounds) -> float:
        """An estimate of the best step among splits near these, and no bound. Moving blocks off a
        rank that overflows is taken to slow the step by the mean share of overflow."""
        overflow = bounds.excess_bytes.clip(min=0) / self.table.capacity_bytes
        return float((step_s * (1 + overflow.mean(axis=1))).min())

    def learn(self, split: Array, program: Program, timeline: Timeline) -> None:
        """Add a simulated step's critical path to those of `of`. That needs the same chain of
        tasks, with the same messages between them, to be in the other splits."""
        if self._outline.crossing is None or not self.analysis.is_known:
            return
        work, tasks = program.workload, program.tasks
        path = np.array(timeline.critical_path())
        passes = tasks.select(path[tasks.kind[path] < KINDS])
        columns = self.slots.of(passes) * KINDS + passes.kind
        counts = np.bincount(columns, minlength=self.slots.count * KINDS)
        messages = timeline.last_awaited[path]
        messages = messages[messages >= 0]
        constant_s = (work.wire_s[messages] + work.latency_s[messages]).sum()
        phases = np.zeros((self.slots.devices, len(_RANK_PHASES)))
        for task in path[tasks.kind[path] == Kind.PHASE.value]:
            phase = program.phases[task]
            if phase.kind in _RANK_PHASES:
                phases[phase.devices[0], _RANK_PHASES.index(phase.kind)] = 1
            elif phase.weights and self._outline.units_share_weights:
                return  # which ranks meet here depends on the split
            elif self.slots.copies == 1:  # otherwise what is tied depends on the split
                constant_s += work.duration_s[task]
        (frozen,) = self._outline.frozen_stages(self._outline.cuts(split[None])).tolist()
        rows = zip(self._terms(frozen), (counts, constant_s, phases.ravel()), strict=True)
        self._terms_by_frozen[frozen] = _PathTerms(*(np.append(old, [new], 0) for old, new in rows))

    def over_all_splits_s(self, cutoff_s: float = inf) -> float:
        """Each spare unit has to go to some rank that has room for it. Infinite if no split can
        fit and beat the cutoff."""
        spare, room = self.spare_units, self._room_in_memory
        if room.min() >= 0 and room.sum() >= spare:
            room = self.room(cutoff_s)
        if room.min() < 0 or room.sum() < spare:
            return inf
        base_s, slope_s = self._time_lines
        added = np.arange(1, spare + 1)
        steps_s = np.where(added <= room[:, None], base_s[:, None] + slope_s[:, None] * added, inf)
        return float(np.sort(steps_s, axis=None)[:spare].max(initial=base_s.max()))

    def room(self, cutoff_s: float) -> Array:
        """How many spare units each rank can take, if it is to fit and beat the cutoff."""
        base_s, slope_s = self._time_lines
        room: Array = np.minimum(self._room_in_memory, self._units_in(cutoff_s - base_s, slope_s))
        return room

    @cached_property
    def least_and_unit(self) -> tuple[Array, Array]:
        """[slot, column]: what each costs with its least count, and for each unit more."""
        slots = self.slots
        lead, unit, tail, _ = (each[slots.rank] for each in self.table.passes)
        least = unit * self.least_counts[slots.stage, None]
        least[:: slots.stages] += lead[:: slots.stages]
        least[slots.stages - 1 :: slots.stages] += tail[slots.stages - 1 :: slots.stages]
        return least, unit

    @cached_property
    def memory_lines(self) -> tuple[Array, Array, Array]:
        """What each rank has free with the least counts, what a unit takes in each stage, and by
        how much a rank's units may together take less than that."""
        table, slots = self.table, self.slots
        least, unit = self.least_and_unit
        fullest, held = self.analysis.fullest
        gradients = self._has_gradients[fullest]
        lead, block, tail, discount = (state + grads * gradients for state, grads in table.state)
        ends_bytes = np.maximum(lead * slots.holds[0], tail * slots.holds[-1])  # they may be tied
        used_bytes = ends_bytes + block * (self.least_counts @ slots.holds)
        used_bytes = used_bytes + (least[:, ACTIVATIONS] * held) @ slots.on_device
        unit_bytes = (block[slots.rank] + unit[:, ACTIVATIONS] * held).reshape(slots.copies, -1)
        most_held = (held[:, None] * slots.on_device).max(axis=0)
        discount = discount + table.passes.discount[:, ACTIVATIONS] * most_held
        return table.capacity_bytes - used_bytes, unit_bytes.min(axis=0), discount

    @cached_property
    def _room_in_memory(self) -> Array:
        free_bytes, unit_bytes, discount_bytes = self.memory_lines
        each_bytes = self.slots.least_by_owner(unit_bytes[None])[0]
        room = self._units_in(free_bytes + discount_bytes, each_bytes)
        return np.where(self.slots.owned > 0, room, 0)

    def _units_in(self, free: Array, each: Array) -> Array:
        """-1 where not even none fit."""
        units = np.divide(free, each, out=np.where(free < 0, -1.0, inf), where=each > 0)
        return np.floor(np.minimum(np.maximum(units + ROUNDING, -1), self.spare_units)).astype(int)

    @cached_property
    def _time_lines(self) -> tuple[Array, Array]:
        """For each rank, a bound on the step as a line in the spare units that it takes."""
        (least, unit), slots, outline = self.least_and_unit, self.slots, self._outline
        # The paths that exist with the most frozen stages exist in every split.
        (frozen,) = outline.frozen_stages(outline.cuts(self.least_counts[None])).tolist()
        counts, constants_s, _ = self._terms(frozen)
        counts = counts[: len(self.analysis.paths.in_row)]  # without those that were learnt
        base_s = counts @ least[:, TIMES].ravel() + constants_s[: len(counts)]
        by_stage = counts.reshape(len(counts), slots.copies, slots.stages, KINDS)
        base_s -= by_stage.sum(axis=1).max(axis=1) @ self.table.passes.discount[:, TIMES].max(0)
        slope_s = (by_stage * unit[:, TIMES].reshape(by_stage.shape[1:])).sum(axis=(1, 3))
        anywhere_s = slope_s.min(axis=1)
        base_s += anywhere_s * self.spare_units
        slope_s = slots.least_by_owner(slope_s - anywhere_s[:, None])
        best = (base_s[:, None] + slope_s * self.spare_units / slots.devices).argmax(axis=0)
        return base_s[best], slope_s[best, np.arange(slots.devices)]

    @property
    def _has_gradients(self) -> Array:
        return self.analysis.peaks.has_gradients | (not self.table.costs.profile.frees_gradients)

    def _figures(self, cuts: Array) -> tuple[StageFigures, RankFigures, Array, Array]:
        """Of the stages and the ranks, and from those the times of the passes and the phases."""
        table, slots = self.table, self.slots
        stages, ranks = table.stages(cuts, slots.stage, slots.rank), table.ranks(cuts, slots.holds)
        times_s = (stages.times_s * table.slowdown[slots.rank, None]).reshape(len(cuts), -1)
        return stages, ranks, times_s, self._phases_s(stages, ranks) * self._ends_in_update

    def _by_frozen_stages(self, cuts: Array) -> list[tuple[int, Array | slice]]:
        """No gradient goes back to a frozen stage, so their number decides which paths exist."""
        frozen = self._outline.frozen_stages(cuts)
        counts = set(frozen.tolist())
        return [(each, frozen == each if len(counts) > 1 else slice(None)) for each in counts]

    def _terms(self, frozen: int) -> _PathTerms:
        if frozen not in self._terms_by_frozen:
            paths, (journeys_s, stalls_s) = self.analysis.paths, self._delays_s(frozen)
            constants_s = paths.passed_on @ journeys_s
            constants_s += paths.in_row @ stalls_s if stalls_s.any() else 0
            constants_s[paths.most_frozen < frozen] = -inf
            last_slot = np.minimum(paths.last_slot + frozen, paths.latest_last_slot)
            phases = np.repeat(self.slots.on_device[last_slot], len(_RANK_PHASES), axis=1)
            counts = np.add(paths.in_row, paths.passed_on, dtype=float)
            self._terms_by_frozen[frozen] = _PathTerms(counts, constants_s, phases)
        return self._terms_by_frozen[frozen]

    def _delays_s(self, frozen: int, unsent_s: float = 0.0) -> Array:
        """For each slot and kind: its result's journey, and how long that stalls the sender."""
        if not frozen:
            return self._all_delays_s
        delays_s = self._all_delays_s.reshape(2, -1, KINDS).copy()
        delays_s[:, self.slots.stage <= frozen, Kind.B :] = np.reshape([unsent_s, 0], (2, 1, 1))
        return delays_s.reshape(2, -1)

    @cached_property
    def _all_delays_s(self) -> Array:
        delays_s = np.array([self.table.delays_s(*hop) for hop in self.slots.hops])
        # The other ways of sending wait in their own manner.
        is_async = self._job.runtime.sends == "async" and not self.analysis.entry.has_barriers
        delays_s[:, 1] *= is_async and self.analysis.is_known
        return delays_s[self.slots.hop].T

    def _phases_s(self, stages: StageFigures, ranks: RankFigures) -> Array:
        """[split, rank, phase], in the order of _RANK_PHASES."""
        costs, slots, batches = self.table.costs, self.slots, self._job.micro_batches
        passes_s = np.stack([stages.times_s[..., k] @ slots.on_device for k in (Kind.B, Kind.F)], 2)
        traffic_s = ranks.traffic_s
        if self._job.runtime.overlaps("data"):
            # It can hide behind no more than one round of micro-batches.
            rounds = 1 if slots.count == slots.devices else min(slots.devices, batches)
            traffic_s = np.maximum(traffic_s - rounds * passes_s, ranks.unhidden_s)
        shares = [optimizer_step.straggling_s(costs, r, batches) for r in range(slots.devices)]
        phases_s = np.concatenate([traffic_s, ranks.update_s[..., None]], axis=2)
        phases_s[:, :, 0] += stages.compute_s @ slots.on_device * shares + ranks.tie_s
        return phases_s
