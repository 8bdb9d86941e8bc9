"""How fast, and does it fit: the result of a run without tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np

from pipesim.cost.breakdown import OpEstimate, by_op, model_flops
from pipesim.cost.layers import LayerCosts
from pipesim.cost.memory import MemoryCurve, memory_curve
from pipesim.cost.stages import StageCosts
from pipesim.engine.workload import Timeline
from pipesim.errors import ScenarioError
from pipesim.frameworks import FRAMEWORKS
from pipesim.job import Job
from pipesim.partition.stages import Tie
from pipesim.program.costs import Phase
from pipesim.program.program import Program
from pipesim.results import PYTHON_ONLY, Result
from pipesim.scenario import Scenario
from pipesim.schedule.actions import Kind
from pipesim.simulation import account
from pipesim.simulation.overflow import Overflow, overflow_on
from pipesim.simulation.setup import Setup
from pipesim.simulation.validation import Validation, validation
from pipesim.simulation.variation import Spread, spread

INFERENCE_NOTE = "Inference is one forward pass, with no generation and no KV cache."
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
    costs: StageCosts | None = field(default=None, metadata=PYTHON_ONLY, repr=False)
    program: Program = field(metadata=PYTHON_ONLY, repr=False)
    timeline: Timeline = field(metadata=PYTHON_ONLY, repr=False)

    derived: ClassVar[tuple[str, ...]] = ("idle",)

    @cached_property
    def idle(self) -> account.Idle:
        return account.idle_account(self.program, self.timeline, self.rank)

    @property
    def memory(self) -> MemoryCurve | None:
        """Worked out on each use, since a large step's curves would fill memory."""
        if self.costs is None:
            return None
        return memory_curve(self.costs, self.program, self.timeline, self.rank)


@dataclass(frozen=True)
class StageEstimate:
    device: int
    layers: list[str]
    forward_s: float
    input_grad_s: float
    weight_grad_s: float
    activation_bytes: int | None
    """What one forward pass allocates and keeps, its output included."""


@dataclass(frozen=True)
class TieEstimate:
    weight: str
    uses: int
    devices: list[int]
    layers: list[str]
    copy_bytes: int
    broadcast_s: float
    """Once, before the first step."""
    reduction_s: float
    """In each step."""


@dataclass(kw_only=True)
class Estimate(Result):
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

    derived: ClassVar[tuple[str, ...]] = ("critical_path", "by_op")

    @property
    def job(self) -> Job:
        return self.setup.job

    @cached_property
    def critical_path(self) -> list[account.Step]:
        return account.critical_path(self.setup.program, self.timeline)

    @cached_property
    def by_op(self) -> list[OpEstimate]:
        costs = self.setup.layout.costs
        return by_op(costs) if isinstance(costs, StageCosts) else []

    @property
    def peak_memory_bytes(self) -> int | None:
        """Of the fullest device."""
        peaks = [device.peak_memory_bytes for device in self.devices]
        return max((peak for peak in peaks if peak is not None), default=None)

    @property
    def peak_in_flight(self) -> int:
        return max(device.peak_in_flight for device in self.devices)


def estimate(setup: Setup) -> Estimate:
    job, graph, costs = setup.job, setup.graph, setup.layout.costs
    timeline = setup.program.run()
    step_s = timeline.makespan_s
    devices = _devices(setup, timeline)
    samples = job.global_batch_size
    samples_per_s = samples / step_s if step_s else None
    busy_share = sum(each.busy_s for each in devices) / (step_s * len(devices)) if step_s else 1.0
    jitters = job.variation.jitter > 0
    modelled = costs if isinstance(costs, StageCosts) else None
    tokens_per_s = samples_per_s and job.batch.seq and samples_per_s * job.batch.seq
    fullest = max(devices, key=_excess_bytes)
    overflow = overflow_on(setup, timeline, fullest.rank) if _excess_bytes(fullest) > 0 else None
    budget_s = _budget_s(job, tokens_per_s)
    return Estimate(
        step_time_s=step_s,
        latency_s=None if job.trains else _latency_s(setup.program, timeline),
        samples_per_s=samples_per_s,
        tokens_per_s=tokens_per_s,
        mfu=_mfu(modelled, step_s) if modelled else None,
        bubble_fraction=max(0.0, 1 - busy_share),
        parameters=graph.parameters if graph else None,
        fits=overflow is None if graph else None,
        overflow=overflow,
        days=budget_s and budget_s / _DAY_S,
        cost=_price(job, budget_s),
        cost_per_step=_price(job, step_s),
        validation=_validations(modelled.layers) if modelled else [],
        ties=_ties(modelled, setup.program) if modelled else [],
        devices=devices,
        stages=[_stage(setup, index) for index in range(len(setup.partition.stages))],
        step_time_spread=spread(setup.layout.program_for(setup.schedule), job) if jitters else None,
        notes=list(_notes(job, modelled)),
        warnings=setup.layout.warnings,
        scenario=job.scenario,
        setup=setup,
        timeline=timeline,
    )


def _devices(setup: Setup, timeline: Timeline) -> list[DeviceEstimate]:
    program, costs = setup.program, setup.layout.costs
    in_flight = account.peak_in_flight(program, setup.job.trains)
    devices = [
        DeviceEstimate(
            rank=rank, busy_s=busy_s, peak_in_flight=peak, program=program, timeline=timeline
        )
        for rank, (busy_s, peak) in enumerate(zip(account.busy_s(program), in_flight, strict=True))
    ]
    if isinstance(costs, StageCosts):
        for device in devices:
            _add_memory(device, costs)
    return devices


def _add_memory(device: DeviceEstimate, costs: StageCosts) -> None:
    curve = memory_curve(costs, device.program, device.timeline, device.rank)
    device.costs, device.capacity_bytes = costs, curve.capacity_bytes
    device.peak_by_kind_bytes = curve.at(int(curve.total_bytes.argmax()))
    device.peak_memory_bytes = sum(device.peak_by_kind_bytes.values())
    if not costs.job.trains:
        arenas = [costs.arenas[stage] for stage in costs.partition.stages_on[device.rank]]
        device.arena_bytes = max(each.size_bytes for each in arenas)
        device.arena_saved_bytes = max(each.unshared_bytes for each in arenas) - device.arena_bytes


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


def _validations(costs: LayerCosts) -> list[Validation]:
    kinds = {id(each): each for each in costs.cluster.devices}
    return list(dict.fromkeys(validation(costs, each) for each in kinds.values()))


def _notes(job: Job, costs: StageCosts | None) -> Iterator[str]:
    if not job.trains:
        yield INFERENCE_NOTE
    if costs is None:
        return
    profile = costs.layers.profile
    if profile.is_eager and (lender := FRAMEWORKS[profile.name]) is not job.framework:
        yield f"Time and memory are {lender.title}'s. Set `runtime.framework` for another's."
    yield from job.framework.notes(job)


def _stage(setup: Setup, index: int) -> StageEstimate:
    stage, costs = setup.partition.stages[index], setup.layout.costs
    device = stage.devices[0]
    times = costs.stage_times(index, device)
    means_s = [
        float(each.mean()) if isinstance(each, np.ndarray) else each
        for each in (times.forward_s, times.input_grad_s, times.weight_grad_s)
    ]
    kept_bytes = (
        costs.total(index, device).activation_bytes if isinstance(costs, StageCosts) else None
    )
    names = [layer.name for layer in stage.layers]
    return StageEstimate(device, names, means_s[0], means_s[1], means_s[2], kept_bytes)


def _ties(costs: StageCosts, program: Program) -> list[TieEstimate]:
    reduced = {weight for phase in program.phases.values() for weight in phase.weights}
    return [_tie(costs, tie, tie.weight in reduced) for tie in costs.partition.ties]


def _tie(costs: StageCosts, tie: Tie, reduces: bool) -> TieEstimate:
    weights, is_copied = (tie.weight,), len(tie.devices) > 1
    broadcasts = is_copied and costs.job.runtime.tie_init == "broadcast"
    return TieEstimate(
        tie.weight,
        len(tie.layers),
        list(tie.devices),
        list(tie.layers),
        costs.size_bytes(weights) if is_copied else 0,
        costs.phase_s(Phase("broadcast", tie.devices, weights)) if broadcasts else 0.0,
        costs.phase_s(Phase("reduce_tie", tie.devices, weights)) if reduces else 0.0,
    )


def _latency_s(program: Program, timeline: Timeline) -> float:
    """The first micro-batch, which meets an empty pipeline."""
    first = (program.tasks.kind == Kind.F.value) & (program.tasks.micro_batch == 0)
    return float(timeline.end_s[first].max() - timeline.start_s[first].min())


def _mfu(costs: StageCosts, step_s: float) -> float:
    flops = model_flops(costs.layers) * costs.job.micro_batches
    peak = sum(device.peak_flops(costs.graph.dtype) for device in costs.cluster.devices)
    return flops / (peak * costs.cluster.tensor * step_s) if step_s else 0.0
