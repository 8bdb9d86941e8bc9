"""How fast, and does it fit: the result of a run without tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from pipesim.cost.breakdown import OpEstimate
from pipesim.cost.memory import MemoryCurve
from pipesim.engine.workload import Timeline
from pipesim.errors import ScenarioError
from pipesim.job import Job
from pipesim.program.program import Program
from pipesim.results import PYTHON_ONLY, Result
from pipesim.scenario import Scenario
from pipesim.schedule.actions import Kind
from pipesim.simulation.idle import Idle, Step, busy_s, critical_path, idle_account, peak_in_flight
from pipesim.simulation.layout import TieEstimate
from pipesim.simulation.overflow import Overflow, Remedy, overflow_of
from pipesim.simulation.setup import Setup
from pipesim.simulation.validation import Validation, memory_margin, step_time_range_s
from pipesim.simulation.variation import Spread, spread

if TYPE_CHECKING:
    from pipesim.serving.results import ServingEstimate

_HOUR_S = 3600
_DAY_S = 24 * _HOUR_S


@dataclass(kw_only=True)
class DeviceEstimate:
    rank: int
    busy_s: float
    peak_in_flight: int
    peak_memory_bytes: int | None = None
    capacity_bytes: int | None = None
    peak_by_kind_bytes: dict[str, int] | None = None
    """What the peak is made of."""
    arena_bytes: int | None = None
    arena_saved_bytes: int | None = None
    """In inference: the block that activations share, and what that saves over a buffer each."""
    setup: Setup = field(metadata=PYTHON_ONLY, repr=False)
    timeline: Timeline = field(metadata=PYTHON_ONLY, repr=False)

    derived: ClassVar[tuple[str, ...]] = ("idle",)

    @property
    def overflows(self) -> bool:
        return (self.peak_memory_bytes or 0) > (self.capacity_bytes or 0)

    @cached_property
    def idle(self) -> Idle:
        return idle_account(self.setup.program, self.timeline, self.rank)

    @property
    def memory(self) -> MemoryCurve | None:
        """Worked out on each use, since a large step's curves would fill memory."""
        return self.setup.layout.memory_curve(self.setup.program, self.timeline, self.rank)


@dataclass(frozen=True)
class StageEstimate:
    device: int
    layers: list[str]
    forward_s: float
    input_grad_s: float
    weight_grad_s: float
    activation_bytes: int | None
    """What one forward pass allocates and keeps, its output included."""


@dataclass(kw_only=True)
class Estimate(Result):
    serving: "ServingEstimate | None" = None
    step_time_s: float
    latency_s: float | None
    samples_per_s: float | None
    tokens_per_s: float | None
    mfu: float | None
    bubble_fraction: float
    parameters: int | None
    fits: bool | None
    overflow: Overflow | None
    days: float | None
    """For `training.tokens`."""
    cost: float | None
    """Of those days, at `hardware.price_per_hour`."""
    cost_per_step: float | None
    validation: list[Validation]
    ties: list[TieEstimate]
    devices: list[DeviceEstimate]
    stages: list[StageEstimate]
    step_time_spread: Spread | None
    notes: list[str]
    scenario: Scenario = field(repr=False)
    setup: Setup = field(metadata=PYTHON_ONLY, repr=False)
    timeline: Timeline = field(metadata=PYTHON_ONLY, repr=False)

    derived: ClassVar[tuple[str, ...]] = (
        "step_time_range_s",
        "fit_is_close",
        "critical_path",
        "by_op",
    )

    @property
    def job(self) -> Job:
        return self.setup.job

    @property
    def step_time_range_s(self) -> list[float]:
        """The low and the high end. It should hold the real time in four runs of five."""
        return step_time_range_s(self.step_time_s, self.validation)

    @property
    def fit_is_close(self) -> bool | None:
        """Whether the peak is within its own error of the capacity, so that `fits` may be wrong."""
        if self.setup.graph is None:
            return None
        fullest = max(self.devices, key=_excess_bytes)
        error_bytes = memory_margin(self.job, self.setup.graph) * (fullest.peak_memory_bytes or 0)
        return abs(_excess_bytes(fullest)) <= error_bytes

    @cached_property
    def critical_path(self) -> list[Step]:
        return critical_path(self.setup.program, self.timeline)

    @cached_property
    def by_op(self) -> list[OpEstimate]:
        return self.setup.layout.by_op()

    @property
    def peak_memory_bytes(self) -> int | None:
        """Of the fullest device."""
        peaks = [device.peak_memory_bytes for device in self.devices]
        return max((peak for peak in peaks if peak is not None), default=None)

    @property
    def peak_in_flight(self) -> int:
        return max(device.peak_in_flight for device in self.devices)


FindRemedies = Callable[[Setup], list[Remedy]]


def no_remedies(setup: Setup) -> list[Remedy]:
    return []


def estimate(setup: Setup, find_remedies: FindRemedies = no_remedies) -> Estimate:
    """`find_remedies` is a search, and so is called only if an overflow's remedies are read."""
    job, graph, layout = setup.job, setup.graph, setup.layout
    timeline = setup.program.run()
    step_s = timeline.makespan_s
    devices = _devices(setup, timeline)
    samples = job.global_batch_size
    samples_per_s = samples / step_s if step_s else None
    busy_share = sum(each.busy_s for each in devices) / (step_s * len(devices)) if step_s else 1.0
    jitters = job.variation.jitter > 0
    tokens_per_s = samples_per_s and job.batch.seq and samples_per_s * job.batch.seq
    fullest = max(devices, key=_excess_bytes)
    overflow = None
    if _excess_bytes(fullest) > 0 and (curve := fullest.memory):
        overflow = overflow_of(curve, setup.program, fullest.rank, partial(find_remedies, setup))
    budget_s = _budget_s(job, tokens_per_s)
    return Estimate(
        step_time_s=step_s,
        latency_s=None if job.trains else _latency_s(setup.program, timeline),
        samples_per_s=samples_per_s,
        tokens_per_s=tokens_per_s,
        mfu=layout.mfu(step_s),
        bubble_fraction=max(0.0, 1 - busy_share),
        parameters=graph.parameters if graph else None,
        fits=overflow is None if graph else None,
        overflow=overflow,
        days=budget_s and budget_s / _DAY_S,
        cost=_price(job, budget_s),
        cost_per_step=_price(job, step_s),
        validation=layout.validations(),
        ties=layout.ties(setup.program),
        devices=devices,
        stages=[_stage(setup, index) for index in range(len(setup.partition.stages))],
        step_time_spread=spread(setup.layout.program_for(setup.schedule), job) if jitters else None,
        notes=list(layout.notes()),
        warnings=setup.layout.warnings,
        scenario=job.scenario,
        setup=setup,
        timeline=timeline,
    )


def _devices(setup: Setup, timeline: Timeline) -> list[DeviceEstimate]:
    program, layout = setup.program, setup.layout
    in_flight = peak_in_flight(program, setup.job.trains)
    devices = [
        DeviceEstimate(
            rank=rank, busy_s=time_s, peak_in_flight=peak, setup=setup, timeline=timeline
        )
        for rank, (time_s, peak) in enumerate(zip(busy_s(program), in_flight, strict=True))
    ]
    for device, curve in zip(devices, layout.memory_curves(program, timeline), strict=False):
        device.capacity_bytes = curve.capacity_bytes
        device.peak_by_kind_bytes = curve.at(int(curve.total_bytes.argmax()))
        device.peak_memory_bytes = sum(device.peak_by_kind_bytes.values())
        if arenas := layout.arenas(device.rank):
            device.arena_bytes = shared_bytes = max(each.size_bytes for each in arenas)
            device.arena_saved_bytes = max(each.unshared_bytes for each in arenas) - shared_bytes
    return devices


def _excess_bytes(device: DeviceEstimate) -> int:
    return (device.peak_memory_bytes or 0) - (device.capacity_bytes or 0)


def _budget_s(job: Job, tokens_per_s: float | None) -> float | None:
    tokens = job.training.tokens if job.training else None
    if tokens and not job.batch.seq:
        raise ScenarioError("needs `batch.seq`, the tokens in a sample. Add it.", "training.tokens")
    return tokens / tokens_per_s if tokens and tokens_per_s else None


def _price(job: Job, time_s: float | None) -> float | None:
    hourly = job.hardware.price_per_hour
    return None if hourly is None or time_s is None else hourly * job.world_size * time_s / _HOUR_S


def _stage(setup: Setup, index: int) -> StageEstimate:
    stage, costs = setup.partition.stages[index], setup.layout.costs
    device = stage.devices[0]
    times = costs.stage_times(index, device)
    means_s = [
        float(each.mean()) if isinstance(each, np.ndarray) else each
        for each in (times.forward_s, times.input_grad_s, times.weight_grad_s)
    ]
    total = setup.layout.stage_total(index, device)
    saved_bytes = total.activation_bytes if total else None
    names = [layer.name for layer in stage.layers]
    return StageEstimate(device, names, means_s[0], means_s[1], means_s[2], saved_bytes)


def _latency_s(program: Program, timeline: Timeline) -> float:
    """The first micro-batch, which meets an empty pipeline."""
    first = (program.tasks.kind == Kind.F.value) & (program.tasks.micro_batch == 0)
    return float(timeline.end_s[first].max() - timeline.start_s[first].min())
