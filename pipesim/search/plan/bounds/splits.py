"""Lower bounds on the step time and the peak memory of given splits of one candidate.

    of               along a few paths through the schedule, and at each rank's peaks
    longest_path_s   along every path

A split is a row with the units of each stage. A spare unit is one that is left when each stage
has the least that it can hold.
"""

from functools import cached_property
from math import inf
from typing import NamedTuple

import numpy as np

from pipesim.engine.workload import Timeline
from pipesim.ops.tensors import Array
from pipesim.program.program import Program
from pipesim.schedule.actions import Kind
from pipesim.search.plan.bounds.any_schedule import Machine
from pipesim.search.plan.bounds.longest_path import ScheduleAnalysis
from pipesim.search.plan.bounds.pairing import ROLES
from pipesim.search.plan.bounds.paths import KINDS
from pipesim.search.plan.bounds.tables import RANK_PHASES, Figures, FigureTable

ROUNDING = 1e-9
"""Times closer than this share are equal."""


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


class PathTerms(NamedTuple):
    """A path's time is linear in the times of the passes and of the ranks' phases."""

    counts: Array
    """[path, slot * KINDS + kind]."""
    constants_s: Array
    """[path]: its transfers, or minus infinity for a path that does not exist."""
    phases: Array
    """[path, rank * len(RANK_PHASES) + phase]."""
    roles: Array
    """[path, slot * ROLES + role]."""


class SplitBounds:
    def __init__(self, table: FigureTable, analysis: ScheduleAnalysis, machine: Machine):
        self.table, self.analysis, self.slots = table, analysis, analysis.slots
        self.machine, self._outline = machine, table.outline
        self.ends_in_update = analysis.trains and analysis.entry.flushes
        self.has_gradients = analysis.peaks.has_gradients | table.keeps_gradients
        """[peak]."""
        self.buffer_bytes = table.buffers.held_bytes(analysis)
        self.least_counts = self._outline.least_counts(self.slots.stages)
        self.spare_units = self._outline.units - int(self.least_counts.sum())
        self._terms_by_frozen: dict[int, PathTerms] = {}
        self.work = 0.0
        """What its bounds have taken, in the units of `Budget`."""

    def of(self, splits: Array) -> LowerBounds:
        slots, in_flight = self.slots, self.analysis.peaks.in_flight
        if not len(splits):
            return LowerBounds(np.zeros((0, 1)), np.zeros((0, 1)))
        cuts = self._outline.cuts(splits)
        figures, times_s, phases_s = self._figures(cuts)
        groups = [(self._terms(frozen), rows) for frozen, rows in self._by_frozen_stages(cuts)]
        self.work += 0.3 + len(splits) * slots.count / 2000
        paths_s = np.full((len(splits), max(len(terms.counts) for terms, _ in groups)), -inf)
        pairing_s = figures.pairing_s * self.machine.slowdown[slots.rank, None]
        for (counts, constants_s, phases, roles), rows in groups:
            at_end_s = phases_s.reshape(len(splits), -1)[rows] @ phases.T
            paths_s[rows, : len(counts)] = times_s[rows] @ counts.T + constants_s + at_end_s
            if self.table.hides_dispatch:
                paths_s[rows, : len(counts)] += pairing_s.reshape(len(splits), -1)[rows] @ roles.T

        at_peaks, in_last_pass, in_update = self.buffer_bytes
        held_bytes = figures.saved_bytes @ in_flight.T + at_peaks
        held_bytes += figures.backward_rise_bytes * in_flight.diagonal().astype(bool)
        held_bytes += figures.gradient_bytes[:, slots.rank] * self.has_gradients
        peaks_bytes = figures.gradient_bytes + figures.update_rise_bytes * self.ends_in_update
        peaks_bytes = np.maximum(peaks_bytes + in_update, in_last_pass)
        peaks_bytes = np.maximum(peaks_bytes, slots.most_by_rank(held_bytes))
        return LowerBounds(
            paths_s, peaks_bytes + figures.lasting_bytes - self.machine.capacity_bytes
        )

    def longest_path_s(self, splits: Array) -> Array:
        if not len(splits) or (longest := self.analysis.longest_path) is None:
            return self.of(splits).step_s
        cuts = self._outline.cuts(splits)
        _, times_s, phases_s = self._figures(cuts)
        ends_s = phases_s.sum(axis=2)
        self.work += len(longest) * (1 + len(splits) * self.slots.devices / 1000) / 200
        for frozen, rows in self._by_frozen_stages(cuts):
            ends_s[rows] += longest.ends_s(times_s[rows], self._delays_s(frozen, unsent_s=-inf))
        step_s: Array = ends_s.max(axis=1)
        if self.table.hides_dispatch:  # the waves take all traffic as hidden
            step_s = np.maximum(step_s, self.of(splits).step_s)
        return step_s

    def heuristic_s(self, step_s: Array, bounds: LowerBounds) -> float:
        """An estimate of the best step among splits near these, and no bound. Moving blocks off a
        rank that overflows is taken to slow the step by the mean share of overflow."""
        overflow = bounds.excess_bytes.clip(min=0) / self.machine.capacity_bytes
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
        phases = np.zeros((self.slots.devices, len(RANK_PHASES)))
        for task in path[tasks.kind[path] == Kind.PHASE.value]:
            phase = program.phases[task]
            if phase.kind in RANK_PHASES:
                phases[phase.devices[0], RANK_PHASES.index(phase.kind)] = 1
            elif phase.weights and self._outline.units_share_weights:
                return  # which ranks meet here depends on the split
            elif self.slots.copies == 1:  # otherwise what is tied depends on the split
                constant_s += work.duration_s[task]
        (frozen,) = self._outline.frozen_stages(self._outline.cuts(split[None])).tolist()
        learnt = (counts, constant_s, phases.ravel(), np.zeros(self.slots.count * ROLES))
        rows = zip(self._terms(frozen), learnt, strict=True)
        self._terms_by_frozen[frozen] = PathTerms(*(np.append(old, [new], 0) for old, new in rows))

    def paths_of_any_split(self) -> PathTerms:
        """Those that exist with the most frozen stages, and were not learnt from one split."""
        (frozen,) = self._outline.frozen_stages(
            self._outline.cuts(self.least_counts[None])
        ).tolist()
        return PathTerms(*(each[: len(self.analysis.paths.in_row)] for each in self._terms(frozen)))

    def _figures(self, cuts: Array) -> tuple[Figures, Array, Array]:
        """With the times of the passes as [split, column], and those of the phases."""
        figures = self.table.figures(cuts, self.slots)
        times_s = figures.times_s * self.machine.slowdown[self.slots.rank, None]
        return figures, times_s.reshape(len(cuts), -1), figures.phases_s * self.ends_in_update

    def _by_frozen_stages(self, cuts: Array) -> list[tuple[int, Array | slice]]:
        """No gradient goes back to a frozen stage, so their number decides which paths exist."""
        frozen = self._outline.frozen_stages(cuts)
        counts = set(frozen.tolist())
        return [(each, frozen == each if len(counts) > 1 else slice(None)) for each in counts]

    def _terms(self, frozen: int) -> PathTerms:
        if frozen not in self._terms_by_frozen:
            paths, (journeys_s, stalls_s) = self.analysis.paths, self._delays_s(frozen)
            constants_s = paths.passed_on @ journeys_s
            constants_s += paths.in_row @ stalls_s if stalls_s.any() else 0
            constants_s[paths.most_frozen < frozen] = -inf
            last_slot = np.minimum(paths.last_slot + frozen, paths.latest_last_slot)
            phases = np.repeat(self.slots.on_device[last_slot], len(RANK_PHASES), axis=1)
            counts = np.add(paths.in_row, paths.passed_on, dtype=float)
            roles = paths.roles
            roles = np.zeros((len(counts), self.slots.count * ROLES)) if roles is None else roles
            self._terms_by_frozen[frozen] = PathTerms(counts, constants_s, phases, roles)
        return self._terms_by_frozen[frozen]

    def _delays_s(self, frozen: int, unsent_s: float = 0.0) -> Array:
        """For each slot and kind: its result's journey, and how long that stalls the sender."""
        if not frozen:
            return self._all_delays_s
        delays_s = self._all_delays_s.reshape(2, -1, KINDS).copy()
        delays_s[:, self.slots.stage <= frozen, Kind.B :] = np.reshape([unsent_s, 0], (2, 1, 1))
        return delays_s.reshape(2, -1)

    @cached_property
    def busiest_link_s(self) -> float:
        """Transfers queue for their link, which no path shows."""
        analysis = self.analysis
        if analysis.entry.has_barriers or not analysis.is_known:
            return 0.0
        batches = analysis.rounds * (analysis.micro_batches // self.slots.copies)
        return batches * self.table.links.busiest_s(self.slots)

    @cached_property
    def _all_delays_s(self) -> Array:
        delays_s = np.array([self.table.links.delays_s(*hop) for hop in self.slots.hops])
        delays_s[:, 1] *= self.analysis.is_known and not self.analysis.entry.has_barriers
        return delays_s[self.slots.hop].T
