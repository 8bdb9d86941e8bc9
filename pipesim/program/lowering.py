"""Laying a schedule and its phases out as lanes of timed tasks."""

from collections.abc import Callable, Sequence

import numpy as np

from pipesim.engine.workload import Workload
from pipesim.ops.tensors import Array
from pipesim.partition.stages import Partition
from pipesim.program import messages
from pipesim.program.costs import Costs, Phase, Route, StageTimes
from pipesim.program.messages import Messages, signals
from pipesim.program.pairing import paired_durations_s
from pipesim.program.program import Program
from pipesim.program.step_end import PhasesByDevice
from pipesim.schedule.actions import Kind, Schedule

NO_ACTIONS = Schedule.from_rows([])


def lower(
    schedule: Schedule,
    phases: PhasesByDevice,
    partition: Partition,
    costs: Costs,
    blocking: bool = False,
    pairs_passes: bool = False,
) -> Program:
    """Each device loads its batch, runs its row and then its other phases."""
    lanes = _Lanes(schedule, phases)
    tasks = lanes.tasks
    duration_s = _action_times(tasks, partition, costs.stage_times)
    if pairs_passes:
        traffic_s = _action_times(tasks, partition, costs.hideable_times)
        duration_s = paired_durations_s(tasks, duration_s, traffic_s, costs.overlap_cost)
    for task, phase in lanes.phases.items():
        if tasks.kind[task] == Kind.PHASE.value:
            duration_s[task] = costs.phase_s(phase)

    routes = messages.find_routes(partition) if len(schedule) else []
    in_lockstep = schedule.has(Kind.SYNC)
    receives_wait = in_lockstep or (blocking and schedule.is_verbatim)
    data, *stalls = messages.transfers(tasks, routes, costs, receives_wait)
    groups = [data, *lanes.meetings()]
    if in_lockstep:  # the cycle decides when copies run
        return lanes.program(duration_s, routes, groups)
    if not blocking:
        return lanes.program(duration_s, routes, groups + stalls)
    if schedule.is_verbatim:
        return lanes.program(duration_s, routes, groups + messages.written_rendezvous(data))
    unit_costs = np.where(tasks.kind == Kind.B.value, 2.0, 1.0)
    free_links = [signals(group.sender, group.receiver) for group in groups]
    dry_run = lanes.program(unit_costs, routes, free_links).run()
    waits = messages.implied_rendezvous(data, tasks.device, dry_run.start_s, dry_run.end_s)
    return lanes.program(duration_s, routes, groups + waits)


def _action_times(
    tasks: Schedule, partition: Partition, times_of: Callable[[int, int], StageTimes]
) -> Array:
    held = [
        (index, device) for index, each in enumerate(partition.stages) for device in each.devices
    ]
    stages, devices = zip(*held, strict=True)
    kinds = len(StageTimes._fields)
    first_row = np.zeros((len(partition.stages), partition.devices), np.int32)
    first_row[stages, devices] = kinds * np.arange(len(held))
    times = [time_s for stage, device in held for time_s in times_of(stage, device)]
    timed = np.flatnonzero(tasks.kind < kinds)
    row = first_row[tasks.stage[timed], tasks.device[timed]] + tasks.kind[timed]
    duration_s = np.zeros(len(tasks))
    duration_s[timed] = messages.look_up(times, row, tasks.micro_batch[timed])
    return duration_s


class _Lanes:
    """Numbers the tasks: the devices' lanes, one for each shared phase, then one for barriers."""

    def __init__(self, schedule: Schedule, phases: PhasesByDevice):
        self.devices = len(phases)
        self.phases: dict[int, Phase] = {}
        self._entries: dict[Phase, list[int]] = {}
        self._added: list[tuple[int, int, int]] = []  # before which action, in which lane, what
        row_starts = np.searchsorted(schedule.device, np.arange(self.devices + 1)).tolist()
        for device, own_phases in enumerate(phases):
            self._add(row_starts[device], device, Kind.MARK)
            end = row_starts[device + 1]
            for phase in own_phases:
                if phase.kind == "load":
                    self._add(row_starts[device], device, Kind.PHASE, phase)
                elif len(phase.devices) == 1:
                    self._add(end, device, Kind.PHASE, phase)
                else:
                    entry = self._add(end, device, Kind.ENTER, phase)
                    self._entries.setdefault(phase, []).append(entry)
                    self._add(end, device, Kind.LEAVE, phase)
            self._add(end, device, Kind.MARK)
        self._shared = {
            phase: self._add(len(schedule), lane, Kind.PHASE, phase)
            for lane, phase in enumerate(self._entries, self.devices)
        }
        for _ in range(np.count_nonzero(schedule.kind == Kind.SYNC.value) // self.devices):
            self._add(len(schedule), self.devices + len(self._shared), Kind.BARRIER)
        self.tasks = self._with_added(schedule)

    def _add(self, before: int, lane: int, kind: Kind, phase: Phase | None = None) -> int:
        task = before + len(self._added)
        self._added.append((before, lane, kind))
        if phase:
            self.phases[task] = phase
        return task

    def _with_added(self, schedule: Schedule) -> Schedule:
        before, lane, kind = np.array(self._added).T
        is_action = np.ones(len(schedule) + len(before), bool)
        is_action[before + np.arange(len(before))] = False
        columns = {}
        for name, added in {"device": lane, "kind": kind, "stage": 0, "micro_batch": 0}.items():
            own = getattr(schedule, name)
            columns[name] = column = np.empty(len(is_action), own.dtype)
            column[is_action], column[~is_action] = own, added
        return Schedule(**columns, is_verbatim=schedule.is_verbatim)

    def meetings(self) -> list[Messages]:
        """Each device tells the meeting that it has come, and its next task awaits the end."""
        arrivals = [task for entries in self._entries.values() for task in entries]
        places = [self._shared[self.phases[task]] for task in arrivals]
        barriers = np.flatnonzero(self.tasks.kind == Kind.BARRIER.value)
        syncs = np.flatnonzero(self.tasks.kind == Kind.SYNC.value)
        arrival = np.concatenate([arrivals, syncs]).astype(np.int32)
        place = np.concatenate([places, np.tile(barriers, self.devices)]).astype(np.int32)
        return [signals(arrival, place), signals(place, arrival + 1)]

    def program(
        self, duration_s: Array, routes: list[Route], groups: Sequence[Messages]
    ) -> Program:
        sender, receiver, route, link, wire_s, latency_s = messages.merged(groups)
        lane_starts = np.array(self.tasks.row_starts)
        workload = Workload(lane_starts, duration_s, sender, receiver, link, wire_s, latency_s)
        return Program(workload, self.tasks, self.devices, self.phases, routes, route)
