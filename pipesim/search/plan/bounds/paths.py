"""What a schedule forces on a step, whatever its stages cost.

A path is a chain of actions of which each waits for the one before, so no step is shorter than
any path. Those found here follow the first micro-batch to some stage, then run along that device's
row, and then follow the last micro-batch home. For 1F1B on two devices, one is in capitals:

    F0 f1 .  b0 f2 b1 .  B2
    .  F0 B0 F1 B1 F2 B2

Likewise, the activations in flight at any point of a device's row bound its peak memory from below.
"""

from dataclasses import dataclass

import numpy as np

from pipesim.ops.tensors import Array
from pipesim.partition.stages import Placement
from pipesim.schedule.actions import PASSES, Kind, Schedule
from pipesim.search.plan.bounds.pairing import ROLES, roles_along

KINDS = len(PASSES)
_MOST_ANCHORS = 4
"""Paths leave the first micro-batch at this many stages, besides each device's first."""


class Slots:
    """A slot is a stage on one device. Only DualPipe gives a stage two."""

    def __init__(self, placement: Placement):
        self.stages, self.copies = len(placement), len(placement[0])
        self.rank = np.array(placement).T.ravel()
        self.stage = np.tile(np.arange(self.stages), self.copies)
        self.count, self.devices = len(self.rank), int(self.rank.max()) + 1
        self.holds = np.zeros((self.stages, self.devices), int)
        self.holds[self.stage, self.rank] = 1
        self.on_device = np.eye(self.devices)[self.rank]
        """[slot, device]."""
        self.shares_rank = self.rank[:, None] == self.rank
        """[slot, slot]."""
        self._by_rank = np.argsort(self.rank, kind="stable")
        self.owner = self.holds.argmax(axis=1)
        """For each stage, the first device that holds it."""
        self.owned = np.bincount(self.owner, minlength=self.devices)
        self._by_owner = np.argsort(self.owner, kind="stable")
        ranks = self.rank.reshape(self.copies, -1)
        pairs = np.zeros((self.copies, self.stages, KINDS, 2), int)
        pairs[:, :-1, Kind.F] = np.stack([ranks[:, :-1], ranks[:, 1:]], axis=2)
        pairs[:, 1:, Kind.B] = pairs[:, 1:, Kind.I] = pairs[:, :-1, Kind.F, ::-1]
        hops, self.hop = np.unique(pairs.reshape(-1, 2) @ [self.devices, 1], return_inverse=True)
        self.hops = [divmod(each, self.devices) for each in hops.tolist()]
        """The pairs of ranks between which results go. `hop` has the index of each column's."""

    def least_by_owner(self, values: Array) -> Array:
        """From [row, stage] to the least for each [row, device], or 0 if it owns no stage."""
        owns, least = self.owned > 0, np.zeros((len(values), self.devices))
        firsts = (self.owned.cumsum() - self.owned)[owns]
        least[:, owns] = np.minimum.reduceat(values[:, self._by_owner], firsts, axis=1)
        return least

    def most_by_rank(self, values: Array) -> Array:
        """From [row, slot] to the most for each [row, device]."""
        firsts = np.searchsorted(self.rank[self._by_rank], np.arange(self.devices))
        most: Array = np.maximum.reduceat(values[:, self._by_rank], firsts, axis=1)
        return most

    def of(self, tasks: Schedule) -> Array:
        stage = tasks.stage.astype(int)
        slot: Array = stage + self.stages * (tasks.device != self.rank[stage])
        return slot


@dataclass(frozen=True)
class Paths:
    in_row: Array
    """[path, slot * KINDS + kind]: how many such actions are followed by the next in their row."""
    passed_on: Array
    """The same for actions that are followed by the one that takes their result."""
    last_slot: Array
    """Its rank's part of the step's end follows the path."""
    latest_last_slot: Array
    """A gradient stops short of frozen stages, so each moves `last_slot` on by one, up to this."""
    most_frozen: Array
    """With more frozen stages than this, the path awaits a gradient that is never sent."""
    roles: Array | None = None
    """[path, slot * ROLES + role], where passes run in pairs."""

    @classmethod
    def along_rows(cls, counts: Array, slots: Slots) -> "Paths":
        """One for each device, which waits for no other."""
        own_slot = slots.on_device.argmax(axis=0)
        return cls(counts, 0 * counts, own_slot, own_slot, np.full(slots.devices, slots.stages))


@dataclass(frozen=True)
class InFlightPeaks:
    """One for each slot, at the start of one of its backward passes."""

    in_flight: Array
    """[peak, slot]."""
    has_gradients: Array
    """Whether each of the device's stages has finished a backward pass by then."""


def paths_and_peaks(
    schedule: Schedule, slots: Slots, is_chain: bool, pairs_passes: bool
) -> tuple[Paths, InFlightPeaks]:
    rows = _PassRows(schedule.select(schedule.kind < KINDS), slots, pairs_passes)
    return _chained(rows) if is_chain else _trip_rows(rows), _peaks(rows)


def of_any_schedule(slots: Slots, micro_batches: int, trains: bool) -> tuple[Paths, InFlightPeaks]:
    """All that is known is that each device does its work, and holds one micro-batch at a time."""
    counts = np.kron(slots.on_device.T, [1, trains, 0, 0]) * (micro_batches // slots.copies)
    peaks = InFlightPeaks(np.eye(slots.count), np.zeros(slots.count, bool))
    return Paths.along_rows(counts, slots), peaks


class _PassRows:
    def __init__(self, passes: Schedule, slots: Slots, pairs_passes: bool):
        self._paired = passes if pairs_passes else None
        self.slots, self.kind, self.slot = slots, passes.kind, slots.of(passes)
        self.starts = np.searchsorted(passes.device, np.arange(slots.devices + 1))
        self.column = self.slot * KINDS + self.kind
        columns, index = slots.count * KINDS, np.arange(len(passes))
        first, last = np.full(columns, len(passes)), np.full(columns, -1)
        np.minimum.at(first, self.column, index)
        np.maximum.at(last, self.column, index)
        self.first, self.last = first.reshape(-1, KINDS), last.reshape(-1, KINDS)
        """[slot, kind]: where such an action first and last stands."""

    def counts(self, starts: Array, ends: Array) -> Array:
        """How many of each column stand from each start up to its end."""
        return _counts(self.column, self.slots.count * KINDS, starts, ends)

    def roles(self, starts: Array, ends: Array, trips: tuple[Array, Array]) -> Array | None:
        """`trips` are [path, column]: whether it passes the first such action on, and the last."""
        if self._paired is None:
            return None
        role, starts, ends = roles_along(self._paired, starts, ends)
        none = self.slots.count * ROLES
        column = np.where(role < 0, none, self.slot * ROLES + role)
        counts = _counts(column, none + 1, starts, ends)
        first, last, backward = self.first.copy(), self.last.copy(), [Kind.B, Kind.I]
        first[:, backward] = first[:, backward].min(axis=1, keepdims=True)
        last[:, backward] = last[:, backward].max(axis=1, keepdims=True)
        for takes, places in zip(trips, (first.ravel(), last.ravel()), strict=True):
            lone = np.flatnonzero(takes.any(axis=0) & (last.ravel() >= 0))
            lone = lone[role[places[lone]] < ROLES // 2]
            counts[:, column[places[lone]]] += takes[:, lone]
        return counts[:, :none]


def _counts(column: Array, columns: int, starts: Array, ends: Array) -> Array:
    marks = np.unique(np.concatenate([[0], starts, ends, [len(column)]]))
    cells = np.repeat(np.arange(1, len(marks)) * columns, np.diff(marks)) + column
    before = np.bincount(cells, minlength=len(marks) * columns).reshape(-1, columns).cumsum(0)
    counts: Array = before[marks.searchsorted(ends)] - before[marks.searchsorted(starts)]
    return counts.astype(np.float32)  # exact, and many analyses are kept


def _trip_rows(rows: _PassRows) -> Paths:
    counts = rows.counts(rows.starts[:-1], rows.starts[1:])
    return Paths.along_rows(counts, rows.slots)


def _chained(rows: _PassRows) -> Paths:
    slots, stages = rows.slots, rows.slots.stages
    trains, splits = (rows.kind != Kind.F.value).any(), (rows.kind == Kind.I.value).any()
    # A micro-batch's journey has a step for each forward pass, and then for each backward pass.
    steps = stages * (2 if trains else 1)
    copy, stage = np.divmod(np.arange(slots.count), stages)
    step_of = np.stack([stage, 2 * stages - 1 - stage], axis=1)[:, : steps // stages]
    backward = [Kind.B, Kind.I]
    first = np.stack([rows.first[:, Kind.F], rows.first[:, backward].min(axis=1)], axis=1)
    last = np.stack([rows.last[:, Kind.F], rows.last[:, backward].max(axis=1)], axis=1)
    step_in_column = np.full((slots.count, KINDS), np.nan)
    step_in_column[:, [Kind.F, backward[int(splits)]][: steps // stages]] = step_of

    spaced = np.linspace(0, slots.count - 1, _MOST_ANCHORS).astype(int)
    anchors = np.union1d(spaced, np.unique(slots.rank, return_index=True)[1])
    anchors = anchors[last[anchors, 0] >= 0]  # a copy that no micro-batch takes
    directions = step_of.shape[1]
    ways = np.meshgrid(anchors, np.arange(directions), np.arange(directions + 1), indexing="ij")
    slot, entry, exit_ = (each.ravel() for each in ways)
    stays = exit_ == directions  # to the end of the row
    exit_ = exit_ % directions
    start = first[slot, entry]
    end = np.where(stays, rows.starts[slots.rank[slot] + 1], last[slot, exit_])
    slot, entry, exit_, stays, start, end = (
        each[start <= end] for each in (slot, entry, exit_, stays, start, end)
    )

    step = step_in_column.ravel()
    before = step < step_of[slot, entry][:, None]
    after = (step >= step_of[slot, exit_][:, None]) & ~stays[:, None]
    same_copy = np.repeat(copy, KINDS) == copy[slot][:, None]
    trips = (before & same_copy, after & same_copy)
    passed_on = trips[0].astype(np.uint8) + trips[1]
    first_slot, last_slot = copy[slot] * stages, (copy[slot] + 1) * stages - 1
    home = np.where(stays, slot, first_slot if trains else last_slot)
    latest_home = np.where(stays | (exit_ == 1), slot, last_slot)
    most_frozen = np.where(entry == 1, stage[slot], stages)
    in_row, roles = rows.counts(start, end), rows.roles(start, end, trips)
    return Paths(in_row, passed_on, home, latest_home, most_frozen, roles)


def _peaks(rows: _PassRows) -> InFlightPeaks:
    """For each slot, the last of its backward passes at which its device holds the most."""
    slots, change = rows.slots, np.array([1, -1, 0, -1])
    held = np.cumsum(change[rows.kind]) - change[rows.kind]
    backward = np.flatnonzero((rows.kind == Kind.B.value) | (rows.kind == Kind.I.value))
    best = np.zeros(slots.count, int)
    np.maximum.at(best, rows.slot[backward], held[backward] * len(held) + backward)
    peak = best % len(held)
    counts = rows.counts(np.zeros_like(peak), peak).reshape(slots.count, -1, KINDS)
    first_done = rows.first[:, [Kind.B, Kind.W]].min(axis=1)
    all_done = (first_done[:, None] * slots.on_device).max(axis=0)
    return InFlightPeaks(counts @ change, peak > all_done[slots.rank])
