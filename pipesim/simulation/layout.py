"""A model cut into stages, laid on devices and costed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from pipesim.cost.breakdown import OpEstimate, by_op, model_flops
from pipesim.cost.layers import LayerCosts, Memo
from pipesim.cost.memory import MemoryCurve, memory_curve
from pipesim.cost.profiled import ProfiledCosts
from pipesim.cost.stages import StageCosts
from pipesim.cost.totals import StageTotal
from pipesim.engine.workload import Timeline
from pipesim.frameworks import FRAMEWORKS
from pipesim.frameworks.base import Framework, Refusal
from pipesim.hardware.cluster import Cluster
from pipesim.job import Job
from pipesim.model.divisors import IndivisibleError
from pipesim.model.graph import Graph
from pipesim.model.recompute import module_nodes
from pipesim.partition import split
from pipesim.partition.arena import ArenaPlan
from pipesim.partition.stages import Partition, Placement, TiedWeight, chain, cut
from pipesim.program.costs import Costs, Phase
from pipesim.program.lowering import lower
from pipesim.program.program import Program
from pipesim.program.step_end import step_phases
from pipesim.scenario import Scenario
from pipesim.schedule.actions import Schedule
from pipesim.schedule.csv_format import WrittenSchedule
from pipesim.simulation.resolve import resolve
from pipesim.simulation.validation import Validation, validation

INFERENCE_NOTE = "This is one forward pass. For generation with a KV cache, add `serving`."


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


@dataclass(frozen=True, eq=False)
class Layout:
    """Stages on their devices, before any order of work is chosen.

    This class serves profiled costs, which are only times. `ModelLayout` can answer more.
    """

    job: Job
    partition: Partition
    costs: Costs
    doubts: tuple[str, ...] = ()

    @property
    def refusals(self) -> list[str]:
        """Why the job's framework would not run it."""
        framework = self.job.framework
        return [framework.sentence(each) for each in framework.limits(self.job, self.partition)]

    @property
    def warnings(self) -> list[str]:
        return [*self.doubts, *self.refusals, *self.job.framework.defects(self.job)]

    def program_for(self, schedule: Schedule) -> Program:
        phases = step_phases(self.job, self.partition, schedule)
        blocking = self.job.runtime.sends == "blocking"
        schedule = schedule.repeated(self.job.batch.rounds, self.job.micro_batches)
        return lower(
            schedule, phases, self.partition, self.costs, blocking, self.job.hides_dispatch
        )

    def with_partition(self, partition: Partition) -> "Layout":
        return replace(self, partition=partition)

    def memory_curve(self, program: Program, timeline: Timeline, rank: int) -> MemoryCurve | None:
        return None

    def memory_curves(self, program: Program, timeline: Timeline) -> Iterator[MemoryCurve]:
        """One at a time, since those of a large step would fill memory."""
        curves = (self.memory_curve(program, timeline, rank) for rank in range(program.devices))
        return filter(None, curves)

    def stage_total(self, stage: int, rank: int) -> StageTotal | None:
        return None

    def arenas(self, rank: int) -> list[ArenaPlan]:
        """In inference, for each of the rank's stages."""
        return []

    def by_op(self) -> list[OpEstimate]:
        return []

    def mfu(self, step_s: float) -> float | None:
        return None

    def ties(self, program: Program) -> list[TieEstimate]:
        return []

    def device_names(self) -> list[str]:
        return []

    def validations(self) -> list[Validation]:
        return []

    def notes(self) -> Iterator[str]:
        """What the figures assume."""
        if not self.job.trains:
            yield INFERENCE_NOTE

    def who_could_run_it(self) -> Iterator[str]:
        """A note, if the framework whose kernels are borrowed would refuse the layout."""
        return iter(())


@dataclass(frozen=True, eq=False)
class ModelLayout(Layout):
    costs: StageCosts

    def with_partition(self, partition: Partition) -> Layout:
        return replace(self, partition=partition, costs=StageCosts(self.costs.layers, partition))

    def memory_curve(self, program: Program, timeline: Timeline, rank: int) -> MemoryCurve:
        return memory_curve(self.costs, program, timeline, rank)

    def stage_total(self, stage: int, rank: int) -> StageTotal:
        return self.costs.total(stage, rank)

    def arenas(self, rank: int) -> list[ArenaPlan]:
        stages = [] if self.job.trains else self.partition.stages_on[rank]
        return [self.costs.arenas[stage] for stage in stages]

    def by_op(self) -> list[OpEstimate]:
        return by_op(self.costs)

    def mfu(self, step_s: float) -> float:
        job = self.job
        flops = model_flops(self.costs.layers) * job.step_micro_batches * job.replicas
        peak = sum(device.peak_flops(job.dtype) for device in self.costs.cluster.devices)
        return flops / (peak * job.world_size / job.pipeline_ranks * step_s) if step_s else 0.0

    def ties(self, program: Program) -> list[TieEstimate]:
        reduced = {weight for phase in program.phases.values() for weight in phase.weights}
        return [_tie(self.costs, tie, tie.weight in reduced) for tie in self.partition.ties]

    def device_names(self) -> list[str]:
        return list(dict.fromkeys(device.name for device in self.costs.cluster.devices))

    def validations(self) -> list[Validation]:
        kinds = {id(each): each for each in self.costs.cluster.devices}
        return list(dict.fromkeys(validation(self.costs.layers, each) for each in kinds.values()))

    def notes(self) -> Iterator[str]:
        yield from super().notes()
        if lender := self._lender:
            yield f"Time and memory are {lender.title}'s. Set `runtime.framework` for another's."
            yield from self.who_could_run_it()
        yield from self.job.framework.notes(self.job)

    def who_could_run_it(self) -> Iterator[str]:
        if (lender := self._lender) and (broken := self._limits_under(lender)):
            real = (each for each in FRAMEWORKS.values() if not each.is_ideal)
            able = " or ".join(each.title for each in real if not self._limits_under(each))
            way_out = f"{able} can run it, at a time and memory of its own."
            yield f"{lender.sentence(broken[0])} {way_out if able else 'No framework runs it.'}"

    @property
    def _lender(self) -> Framework | None:
        """Whose kernels run, if not those of the job's own framework."""
        profile = self.costs.layers.profile
        lender = FRAMEWORKS[profile.name] if profile.is_eager else None
        return None if lender is self.job.framework else lender

    def _limits_under(self, framework: Framework) -> list[Refusal]:
        job = self.job.changed(runtime={"framework": framework.name})
        return framework.limits(job, self.partition)


def _tie(costs: StageCosts, tie: TiedWeight, reduces: bool) -> TieEstimate:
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


def lay_out(scenario: Scenario, written: WrittenSchedule | None = None) -> Layout:
    job, placement, graph = resolve(scenario, written)
    warnings = written.warnings if written else ()
    if graph is None:
        assert job.model.costs
        partition = chain(placement, job.trains)
        return Layout(job, partition, ProfiledCosts(job.model.costs, partition), warnings)
    try:
        layer_costs = cost_layers(job, graph)
    except IndivisibleError as error:
        raise error.among_working(partial(_try_degree, scenario, written, error.key)) from None
    partition = cut(graph, _groups(layer_costs, placement), placement)
    warnings += (*graph.warnings, *_doubts(layer_costs))
    return ModelLayout(job, partition, StageCosts(layer_costs, partition), warnings)


def _try_degree(scenario: Scenario, written: WrittenSchedule | None, key: str, degree: int) -> None:
    other = scenario.updated(parallel={key.removeprefix("parallel."): degree})
    job, _, graph = resolve(other, written)
    assert graph
    cost_layers(job, graph)


def cost_layers(job: Job, graph: Graph, memo: Memo | None = None) -> LayerCosts:
    return LayerCosts(job, graph, Cluster.of(job), memo=memo)


def _doubts(costs: LayerCosts) -> Iterator[str]:
    job, cluster, dtype = costs.job, costs.cluster, costs.graph.dtype
    if job.world_size > cluster.devices_per_node and cluster.network is None:
        gigabits = cluster.devices[0].network.bandwidth * 8 / 1e9
        yield (
            f"The {job.world_size} devices span several nodes, but `hardware.network` is not "
            f"given. The preset's {gigabits:g} Gb/s for each node is assumed."
        )
    for name in dict.fromkeys(each.name for each in cluster.devices if dtype not in each.flops):
        yield f"{name} lists no rate for {dtype}, so that of its nearest format is assumed."
    for name in dict.fromkeys(each.name for each in cluster.devices if each.ignores_power):
        yield f"`power` changes nothing on {name}: it needs a GPU with a `rated_power` to compare."
    for name in sorted(costs.factors.keys() - {each.name for each in costs.graph.all_layers})[:1]:
        yield f"`variation.slow_layers` names {name!r}, which is no layer of this model."
    if job.training and job.training.recompute == "selective":
        bodies = {layer.body for layer in costs.graph.layers}
        for module in job.training.recompute_modules:
            if not any(module_nodes(body, module) for body in bodies):
                yield f"`recompute: selective` repeats {module}, and this model has none."


def _groups(costs: LayerCosts, placement: Placement) -> split.Groups:
    graph, pipeline = costs.graph, costs.job.pipeline
    if pipeline.stages:
        return split.by_names(graph, pipeline.stages)
    if isinstance(pipeline.split, list):
        return split.by_counts(graph, pipeline.split)
    if pipeline.split == "even":
        return split.by_counts(graph, split.even_counts(graph, len(placement)))
    totals_s = [costs.total_s(devices[0]) for devices in placement]
    return split.by_counts(graph, split.balanced_counts(graph, totals_s))
