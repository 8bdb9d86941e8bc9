"""The longest path through a schedule, for many splits at once.

It is the engine's step with links that never queue, and so a bound that is nearly always tight.
Actions are sorted into waves, each of which needs only earlier waves, so that NumPy can advance
every device and every split together.
"""

from functools import cached_property

import numpy as np

from pipesim.engine.simulate import simulate
from pipesim.engine.workload import Workload
from pipesim.ops.tensors import Array
from pipesim.schedule.actions import Kind, Schedule
from pipesim.search.plan.bounds.paths import KINDS, Slots, of_any_schedule, paths_and_peaks
from pipesim.search.plan.candidates import ScheduleChoice

_MOST_CELLS = 4_000_000
"""Of ends that are remembered at once."""


class LongestPath:
    """For stages that form a chain. Each table is [wave, device]."""

    def __init__(self, schedule: Schedule, slots: Slots):
        passes = schedule.select(schedule.kind < KINDS)
        column, device = slots.of(passes) * KINDS + passes.kind, passes.device
        receiver, sender = _dependencies(passes, slots.stages)
        wave = _wave_of(passes, slots.devices, receiver, sender)
        self._idle = slots.count * KINDS
        """The column of a device that does nothing in a wave."""
        shape = (wave.max() + 1, slots.devices)
        self._own, self._previous, self._sender = np.full((3, *shape), self._idle, np.int32)
        self._own[wave, device] = column
        follows = np.flatnonzero(device[1:] == device[:-1])
        self._previous[wave[follows + 1], device[follows]] = column[follows]
        self._sender[wave[receiver], device[receiver]] = column[sender]

        # Ends are kept in a ring of waves, with one more row that stays 0.
        self._depth = int((wave[receiver] - wave[sender]).max(initial=0)) + 1
        self._awaited = np.full(shape, self._depth * slots.devices)
        place = wave[sender] % self._depth * slots.devices + device[sender]
        self._awaited[wave[receiver], device[receiver]] = place

    def __len__(self) -> int:
        return len(self._own)

    def ends_s(self, times_s: Array, delays_s: Array) -> Array:
        """[split, device]: when each ends its passes.

        `times_s` is [split, column]. `delays_s` has, for each column, the journey of its result and
        how long that stalls the sender.
        """
        journey_s, stall_s = np.pad(delays_s, ((0, 0), (0, 1)))
        stalls_s = stall_s[self._previous][:, :, None]
        journeys_s = journey_s[self._sender][:, :, None]
        pieces = -(-len(times_s) * self._depth * self._own.shape[1] // _MOST_CELLS)
        columns_s = np.array_split(np.pad(times_s, ((0, 0), (0, 1))), min(pieces, len(times_s)))
        return np.vstack([self._run(each.T.copy(), stalls_s, journeys_s) for each in columns_s])

    def _run(self, times_s: Array, stalls_s: Array, journeys_s: Array) -> Array:
        devices, splits = self._own.shape[1], times_s.shape[1]
        ring_s = np.zeros((self._depth + 1, devices, splits))
        ends_s, clock_s = ring_s.reshape(-1, splits), np.zeros((devices, splits))
        waves = zip(self._own, self._awaited, stalls_s, journeys_s, strict=True)
        for index, (own, awaited, stall_s, journey_s) in enumerate(waves):
            start_s = np.maximum(clock_s + stall_s, ends_s.take(awaited, 0) + journey_s)
            clock_s = np.add(start_s, times_s.take(own, 0), out=ring_s[index % self._depth])
        return clock_s.T


class ScheduleAnalysis:
    """What the bounds need of a schedule. It depends only on the placement and the number of
    micro-batches, so one serves many configs."""

    def __init__(
        self,
        choice: ScheduleChoice,
        micro_batches: int,
        trains: bool,
        is_chain: bool,
        rounds: int,
        pairs_passes: bool,
    ):
        self.entry, self.slots, self.trains = choice.entry, Slots(choice.placement), trains
        self._arguments, self._is_chain = (choice.placement, micro_batches, trains), is_chain
        self.micro_batches, self.rounds = micro_batches, rounds
        self.is_known = self.entry.generate is not None
        """The order is the same for every split, and known without reading or searching."""
        if self.is_known:
            self.paths, self.peaks = paths_and_peaks(
                self._generate(), self.slots, is_chain, pairs_passes
            )
        else:
            self.paths, self.peaks = of_any_schedule(self.slots, rounds * micro_batches, trains)

    @cached_property
    def fullest(self) -> Array:
        """Each rank's peak with the most in flight."""
        peaks: Array = (self.peaks.in_flight.sum(axis=1)[:, None] * self.slots.on_device).argmax(0)
        return peaks

    @cached_property
    def longest_path(self) -> LongestPath | None:
        has_one = self.is_known and self._is_chain
        return LongestPath(self._generate(), self.slots) if has_one else None

    def _generate(self) -> Schedule:
        return self.entry.schedule(*self._arguments).repeated(self.rounds, self.micro_batches)


def _dependencies(passes: Schedule, stages: int) -> tuple[Array, Array]:
    """Each action that needs a result from another device, and the action that gives it."""
    stage, batch = passes.stage.astype(int), passes.micro_batch
    sends = np.flatnonzero(passes.kind != Kind.W.value)
    step = np.where(passes.kind == Kind.F.value, stage, 2 * stages - 1 - stage)
    at_step = np.zeros((2 * stages, batch.max() + 1), int)
    at_step[step[sends], batch[sends]] = sends
    receiver = sends[step[sends] > 0]
    sender = at_step[step[receiver] - 1, batch[receiver]]
    crosses = passes.device[sender] != passes.device[receiver]
    return receiver[crosses], sender[crosses]


def _wave_of(passes: Schedule, devices: int, receiver: Array, sender: Array) -> Array:
    """When each action would start if all took one second."""
    by_sender, free = np.argsort(sender), np.zeros(len(sender))
    lane_starts = np.searchsorted(passes.device, np.arange(devices + 1))
    ends = (sender[by_sender], receiver[by_sender])
    workload = Workload(lane_starts, np.ones(len(passes)), *ends, free.astype(int), free, free)
    return simulate(workload).start_s.astype(int)
