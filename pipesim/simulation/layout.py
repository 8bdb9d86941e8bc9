"""A model cut into stages, laid on devices and costed."""

from collections.abc import Iterator
from dataclasses import dataclass

from pipesim.cost.layers import LayerCosts, Memo
from pipesim.cost.profiled import ProfiledCosts
from pipesim.cost.stages import StageCosts
from pipesim.errors import ScenarioError
from pipesim.hardware.cluster import Cluster
from pipesim.job import Job
from pipesim.model.graph import Graph
from pipesim.ops.attention import Attention
from pipesim.partition import split
from pipesim.partition.stages import Partition, Placement, chain, cut
from pipesim.program.closing import closing_phases
from pipesim.program.lowering import lower
from pipesim.program.program import Program
from pipesim.scenario import Scenario
from pipesim.schedule.actions import Schedule
from pipesim.schedule.written import WrittenSchedule
from pipesim.simulation.resolve import resolve


@dataclass(frozen=True, eq=False)
class Layout:
    """A model on its devices, before any order of work is chosen."""

    job: Job
    partition: Partition
    costs: StageCosts | ProfiledCosts
    doubts: tuple[str, ...] = ()

    @property
    def refusals(self) -> list[str]:
        """Why the job's framework would not run it."""
        framework = self.job.framework
        return [framework.refusal(each) for each in framework.limits(self.job, self.partition)]

    @property
    def warnings(self) -> list[str]:
        return [*self.doubts, *self.refusals]

    def program_for(self, schedule: Schedule) -> Program:
        phases = closing_phases(self.job, self.partition, schedule)
        blocking = self.job.runtime.sends == "blocking"
        return lower(schedule, phases, self.partition, self.costs, blocking)


def lay_out(scenario: Scenario, written: WrittenSchedule | None = None) -> Layout:
    job, placement, graph = resolve(scenario, written)
    warnings = written.warnings if written else ()
    if graph is None:
        assert job.model.costs
        partition = chain(placement, job.trains)
        return Layout(job, partition, ProfiledCosts(job.model.costs, len(placement)), warnings)
    layer_costs = cost_layers(job, graph)
    partition = cut(graph, _groups(layer_costs, placement), placement)
    warnings += (*graph.warnings, *_doubts(layer_costs))
    return Layout(job, partition, StageCosts(layer_costs, partition), warnings)


def cost_layers(job: Job, graph: Graph, memo: Memo | None = None) -> LayerCosts:
    if job.parallel.tensor > 1 and graph.transformer is None:
        message = "only a transformer can be sharded. Set it to 1, and use pipeline or data."
        raise ScenarioError(message, "parallel.tensor")
    return LayerCosts(job, graph, Cluster.of(job), memo=memo)


def _doubts(costs: LayerCosts) -> Iterator[str]:
    job, cluster, dtype = costs.job, costs.cluster, costs.graph.dtype
    if cluster.count > cluster.devices_per_node and cluster.network is None:
        gigabits = cluster.devices[0].network.bandwidth * 8 / 1e9
        yield (
            f"The {cluster.count} devices span several nodes, but `hardware.network` is not given. "
            f"The preset's {gigabits:g} Gb/s for each node is assumed."
        )
    for name in dict.fromkeys(each.name for each in cluster.devices if dtype not in each.flops):
        yield f"{name} lists no rate for {dtype}, so that of its nearest format is assumed."
    if job.training and job.training.recompute == "selective":
        bodies = {layer.body for layer in costs.graph.layers}
        if not any(isinstance(node.op, Attention) for body in bodies for node in body.nodes):
            yield "`recompute: selective` recomputes attention, and this model has none."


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
