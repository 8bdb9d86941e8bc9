"""Where each device's step goes, and which chain of work sets the step's length."""

from dataclasses import dataclass

import numpy as np

from pipesim.engine.workload import Timeline
from pipesim.program.program import Program
from pipesim.schedule.actions import Kind


@dataclass(frozen=True)
class Idle:
    """A device's idle time by cause. With its busy time, these add up to the step."""

    warm_up_s: float
    """Until its first backward or, in inference, its first forward."""
    cool_down_s: float
    """After its last forward."""
    slower_stage_s: float
    """In between, waiting for another device to finish computing."""
    transfer_s: float
    """Waiting for a tensor that was on its way."""
    tie_reduction_s: float
    gradient_reduction_s: float
    """Between replicas and for the norm, with ZeRO's gathering of weights."""


@dataclass(frozen=True)
class Step:
    """One task on the critical path."""

    action: str
    device: int | None
    """None for a phase that several devices share."""
    start_s: float
    end_s: float


def busy_s(program: Program) -> list[float]:
    """For each device, the time in passes and in the optimizer."""
    workload, kind = program.workload, program.tasks.kind
    computing_s = np.where(kind <= Kind.UPDATE.value, workload.duration_s, 0)
    for task, phase in program.phases.items():
        if phase.kind == "update":
            computing_s[task] = workload.duration_s[task]
    totals: list[float] = np.add.reduceat(computing_s, workload.lane_starts[:-1]).tolist()
    return totals[: program.devices]


def peak_in_flight(program: Program, trains: bool) -> list[int]:
    """For each device. A forward adds a stage's activations, and its weight gradient frees them."""
    if not trains:
        return [1] * program.devices
    change = np.zeros(len(Kind), np.int8)
    change[Kind.F], change[Kind.B], change[Kind.W] = 1, -1, -1
    held = np.cumsum(change[program.tasks.kind], dtype=np.int32)  # each lane ends at 0
    peaks: list[int] = np.maximum.reduceat(held, program.workload.lane_starts[:-1]).tolist()
    return peaks[: program.devices]


def idle_account(program: Program, timeline: Timeline, device: int) -> Idle:
    workload, span = program.workload, program.device_tasks[device]
    kind, awaited = program.tasks.kind[span], timeline.last_awaited[span]
    gap_s = timeline.idle_before_s[span].copy()

    # The end of a gap may be a message's journey, or the phase that the device has entered.
    waiting = np.flatnonzero(awaited >= 0)
    sender = workload.sender[awaited[waiting]]
    journey_s = np.minimum(gap_s[waiting], timeline.start_s[span][waiting] - timeline.end_s[sender])
    gap_s[waiting] -= journey_s
    reductions_s = {"reduce_tie": 0.0, "other": 0.0}
    for task in span.start + np.flatnonzero((kind == Kind.PHASE) | (kind == Kind.LEAVE)):
        phase, spent_s = program.phases[task], workload.duration_s[task]
        message = timeline.last_awaited[task]
        if len(phase.devices) > 1 and message >= 0:
            spent_s = min(gap_s[task - span.start], workload.duration_s[workload.sender[message]])
            gap_s[task - span.start] -= spent_s
        if phase.kind == "load":
            gap_s[task - span.start] += spent_s
        elif phase.kind != "update":
            reductions_s[phase.kind if phase.kind in reductions_s else "other"] += float(spent_s)

    forwards = np.flatnonzero(kind == Kind.F)
    backwards = np.flatnonzero((kind == Kind.B) | (kind == Kind.I))
    first_forward, last_forward = (forwards[0], forwards[-1]) if len(forwards) else (0, 0)
    warm = 1 + (backwards[0] if len(backwards) else first_forward)
    cooling = max(warm, last_forward + 1)
    after_s = timeline.makespan_s - timeline.end_s[span.stop - 1]
    return Idle(
        warm_up_s=float(gap_s[:warm].sum()),
        cool_down_s=float(gap_s[cooling:].sum() + after_s),
        slower_stage_s=float(gap_s[warm:cooling].sum()),
        transfer_s=float(journey_s.sum()),
        tie_reduction_s=reductions_s["reduce_tie"],
        gradient_reduction_s=reductions_s["other"],
    )


def critical_path(program: Program, timeline: Timeline) -> list[Step]:
    """Tasks that take no time are left out. A gap between two steps is a transfer."""
    lane, start_s, end_s = program.tasks.device, timeline.start_s, timeline.end_s
    return [
        Step(
            program.label(task),
            int(lane[task]) if lane[task] < program.devices else None,
            float(start_s[task]),
            float(end_s[task]),
        )
        for task in timeline.critical_path()
        if end_s[task] > start_s[task]
    ]
