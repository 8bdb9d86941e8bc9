"""A finished step as what can be drawn: spans on devices, transfers, and memory."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import numpy as np

from pipesim.cost.memory import MemoryCurve
from pipesim.ops.tensors import Array
from pipesim.report.palette import Activity
from pipesim.results import Result
from pipesim.schedule.actions import Kind
from pipesim.simulation.estimate import Estimate
from pipesim.simulation.overflow import Overflow, overflow_of

if TYPE_CHECKING:
    from pipesim.serving.results import Served

_BY_KIND = {
    Kind.F: Activity.FORWARD,
    Kind.B: Activity.BACKWARD,
    Kind.I: Activity.INPUT_GRADIENT,
    Kind.W: Activity.WEIGHT_GRADIENT,
    Kind.UPDATE: Activity.OPTIMIZER,
    Kind.UNSHARD: Activity.WEIGHT_GATHERING,
}
_BY_PHASE = {
    "load": Activity.LOADING,
    "update": Activity.OPTIMIZER,
    "reduce_tie": Activity.TIE_REDUCTION,
    "gather_weights": Activity.WEIGHT_GATHERING,
}
NONE = -1
"""In place of the index of a span, a stage or a micro-batch."""


class Transfers(NamedTuple):
    """Tensors between devices, in the order that they leave."""

    source_device: Array
    target_device: Array
    start_s: Array
    end_s: Array
    micro_batch: Array
    is_gradient: Array
    producer: Array
    consumer: Array
    """The spans at either end, or NONE where that pass takes no time."""


@dataclass(frozen=True, eq=False)
class Spans:
    """All that takes time on a device, by device and then in order. Each is a row across arrays.

    A phase that several devices share is a span on each of them.
    """

    estimate: Estimate
    task: Array
    device: Array
    start_s: Array
    end_s: Array
    activity: Array
    stage: Array
    micro_batch: Array

    @classmethod
    def of(cls, estimate: Estimate) -> Self:
        program, timeline = estimate.setup.program, estimate.timeline
        tasks, phases = program.tasks, program.phases
        by_kind = np.array([_BY_KIND.get(kind, Activity.GRADIENT_REDUCTION) for kind in Kind])
        activity, timed_as = by_kind[tasks.kind], np.arange(len(tasks))
        meetings = {phase: task for task, phase in phases.items() if tasks.kind[task] == Kind.PHASE}
        for task, phase in phases.items():
            activity[task] = _BY_PHASE.get(phase.kind, Activity.GRADIENT_REDUCTION)
            if tasks.kind[task] == Kind.LEAVE:
                timed_as[task] = meetings[phase]
        takes_time = (timeline.end_s > timeline.start_s)[timed_as]
        shown = np.flatnonzero(takes_time & (tasks.device < program.devices))
        timed, kind = timed_as[shown], tasks.kind[shown]
        return cls(
            estimate,
            timed,
            tasks.device[shown],
            timeline.start_s[timed],
            timeline.end_s[timed],
            activity[shown],
            np.where(kind < Kind.SYNC, tasks.stage[shown], NONE),
            np.where(kind <= Kind.W, tasks.micro_batch[shown], NONE),
        )

    def __len__(self) -> int:
        return len(self.task)

    @property
    def devices(self) -> int:
        return len(self.estimate.devices)

    @cached_property
    def activities(self) -> list[Activity]:
        return [Activity(each) for each in np.flatnonzero(np.bincount(self.activity)).tolist()]

    def names(self) -> list[str]:
        """As schedule files write them, such as `2F0`."""
        label = self.estimate.setup.program.label
        columns = (self.task, self.stage, self.activity, self.micro_batch)
        return [
            label(task) if batch == NONE else f"{stage}{'FBIW'[activity]}{batch}"
            for task, stage, activity, batch in rows(*columns)
        ]

    @cached_property
    def opacity(self) -> Array:
        """Each later stage of a device is drawn paler."""
        partition = self.estimate.setup.partition
        table = np.ones((self.devices, len(partition.stages) + 1))  # NONE picks the last column
        for device, stages in enumerate(partition.stages_on):
            table[device, stages] = np.linspace(1, 0.5, len(stages))
        return table[self.device, self.stage]

    @cached_property
    def critical(self) -> Array:
        """The spans of the critical path, in order."""
        span_of = np.full(len(self.estimate.timeline.start_s), NONE)
        span_of[self.task] = np.arange(len(self))
        path = span_of[self.estimate.timeline.critical_path()]
        spans: Array = path[path != NONE]
        return spans

    def sampled(self, columns: int) -> Array:
        """For each device, the span in the middle of each of so many slices of the step."""
        times_s = (np.arange(columns) + 0.5) * self.estimate.step_time_s / columns
        grid = np.full((self.devices, columns), NONE)
        for device in range(self.devices):
            first, last = np.searchsorted(self.device, [device, device + 1])
            if first < last:
                latest = first + np.searchsorted(self.start_s[first:last], times_s, "right") - 1
                is_busy = (latest >= first) & (times_s < self.end_s[latest])
                grid[device, is_busy] = latest[is_busy]
        return grid

    @cached_property
    def transfers(self) -> Transfers:
        program, timeline = self.estimate.setup.program, self.estimate.timeline
        left_s = timeline.end_s[program.workload.sender]
        departure_s = np.clip(timeline.departure_s, left_s, timeline.arrival_s)  # against rounding
        message = np.flatnonzero(program.route >= 0)
        message = message[np.argsort(departure_s[message], kind="stable")]
        routes = [
            (each.source, each.target, each.source_device, each.target_device, each.is_gradient)
            for each in program.routes
        ]
        table = np.array(routes, np.int32).reshape(-1, 5)[program.route[message]]
        source, target, source_device, target_device, is_gradient = table.T
        batch = program.tasks.micro_batch[program.workload.sender[message]]
        return Transfers(
            source_device,
            target_device,
            departure_s[message],
            timeline.arrival_s[message],
            batch,
            is_gradient.astype(bool),
            self._find(Activity.INPUT_GRADIENT)[is_gradient, source, batch],
            self._find(Activity.WEIGHT_GRADIENT)[is_gradient, target, batch],
        )

    def _find(self, up_to: Activity) -> Array:
        """The first span at [is backward, stage, micro-batch], among the passes up to that one."""
        stages = len(self.estimate.stages)
        table = np.full((2, stages, self.estimate.job.step_micro_batches), NONE)
        for activity in range(up_to, -1, -1):
            chosen = np.flatnonzero(self.activity == activity)
            table[min(activity, 1), self.stage[chosen], self.micro_batch[chosen]] = chosen
        return table


def estimate_in(result: Result) -> Estimate | None:
    """The result itself, or the estimate of a run."""
    estimate = getattr(result, "estimate", result)
    return estimate if isinstance(estimate, Estimate) else None


def served_in(result: Result) -> "Served | None":
    """The same, if it is of serving. What shows one is imported only then."""
    estimate = estimate_in(result)
    return cast("Served", estimate) if estimate and estimate.serving else None


def overflows_of(estimate: Estimate) -> list[Overflow]:
    """When and where each device that is past its capacity first runs out."""
    return [
        overflow_of(curve, estimate.setup.program, device.rank, list)
        for device in estimate.devices
        if device.overflows and (curve := device.memory)
    ]


def rows(*columns: Array) -> "zip[tuple[Any, ...]]":
    """Across arrays, in Python's own types."""
    return zip(*(column.tolist() for column in columns), strict=True)


def memory_steps(
    curve: MemoryCurve, step_time_s: float, most: int | None = None
) -> tuple[Array, dict[str, Array]]:
    """Times that span the step, and from each on, the bytes of each kind that the device holds.

    Past `most` points, each stretch of time keeps its fullest moment, so the peak is never lost.
    """
    kept = np.arange(len(curve.times_s))
    if most and len(kept) > most:
        stretch = (curve.times_s * most / (step_time_s or 1)).astype(int)
        order = np.lexsort((-curve.total_bytes, stretch))
        kept = np.union1d(order[np.unique(stretch[order], return_index=True)[1]], kept[[0, -1]])
    times_s = np.concatenate([[0], curve.times_s[kept], [step_time_s]])
    kept = np.concatenate([kept[:1], kept, kept[-1:]])
    return times_s, {kind: held[kept] for kind, held in curve.bytes_by_kind.items() if held.any()}
