"""A model cut into stages, laid on devices and costed."""

from collections.abc import Iterator
from dataclasses import dataclass

from pipesim.cost.layers import LayerCosts, Memo
from pipesim.cost.profiled import ProfiledCosts
from pipesim.cost.stages import StageCosts
from pipesim.errors import ScenarioError
from pipesim.hardware.cluster import Cluster
from pipesim.model.graph import Graph
from pipesim.model.sources import build_graph
from pipesim.ops.attention import Attention
from pipesim.partition import split
from pipesim.partition.stages import Partition, Placement, chain, cut
from pipesim.program.closing import closing_phases
from pipesim.program.frameworks import framework_warnings
from pipesim.program.lowering import lower
from pipesim.program.program import Program
from pipesim.scenario import Scenario
from pipesim.schedule.actions import Schedule
from pipesim.schedule.written import WrittenSchedule
from pipesim.simulation.completion import complete
from pipesim.simulation.presets import with_presets


@dataclass(frozen=True, eq=False)
class Layout:
    """A model on its devices, before any order of work is chosen."""

    scenario: Scenario
    """With its defaults filled in."""
    partition: Partition
    costs: StageCosts | ProfiledCosts
    warnings: tuple[str, ...] = ()

    def program_for(self, schedule: Schedule) -> Program:
        phases = closing_phases(self.scenario, self.partition, schedule)
        blocking = self.scenario.runtime.sends == "blocking"
        return lower(schedule, phases, self.partition, self.costs, blocking)


def lay_out(scenario: Scenario, written: WrittenSchedule | None = None) -> Layout:
    scenario, placement = complete(scenario, written)
    warnings = written.warnings if written else ()
    interleaves = len(placement) > scenario.devices
    if profiled := scenario.model.costs:
        scenario = with_presets(scenario, None, interleaves)
        if scenario.hardware.device is not None:
            Cluster.of(scenario)  # unused, but a mistake in it is still refused
        partition = chain(placement, scenario.trains)
        warnings += tuple(framework_warnings(scenario, partition))
        return Layout(scenario, partition, ProfiledCosts(profiled, len(placement)), warnings)
    graph = build_graph(scenario)
    scenario = with_presets(_with_model_defaults(scenario, graph), graph, interleaves)
    layer_costs = cost_layers(scenario, graph)
    partition = cut(graph, _groups(layer_costs, placement), placement)
    warnings += (*graph.warnings, *_doubts(layer_costs), *framework_warnings(scenario, partition))
    return Layout(scenario, partition, StageCosts(layer_costs, partition), warnings)


def cost_layers(scenario: Scenario, graph: Graph, memo: Memo | None = None) -> LayerCosts:
    """`scenario` must be completed, and have its presets."""
    if scenario.parallel.tensor > 1 and graph.transformer is None:
        message = "only a transformer can be sharded. Set it to 1, and use pipeline or data."
        raise ScenarioError(message, "parallel.tensor")
    return LayerCosts(scenario, graph, Cluster.of(scenario), memo=memo)


def _doubts(costs: LayerCosts) -> Iterator[str]:
    scenario, cluster, dtype = costs.scenario, costs.cluster, costs.graph.dtype
    if cluster.count > cluster.devices_per_node and cluster.network is None:
        gigabits = cluster.devices[0].network.bandwidth * 8 / 1e9
        yield (
            f"The {cluster.count} devices span several nodes, but `hardware.network` is not given. "
            f"The preset's {gigabits:g} Gb/s for each node is assumed."
        )
    for name in dict.fromkeys(each.name for each in cluster.devices if dtype not in each.flops):
        yield f"{name} lists no rate for {dtype}, so that of its nearest format is assumed."
    if scenario.training and scenario.training.recompute == "selective":
        bodies = {layer.body for layer in costs.graph.layers}
        if not any(isinstance(node.op, Attention) for body in bodies for node in body.nodes):
            yield "`recompute: selective` recomputes attention, and this model has none."


def _with_model_defaults(scenario: Scenario, graph: Graph) -> Scenario:
    model, pipeline = scenario.model, scenario.pipeline
    if model.recsys and scenario.training:  # its default loss is not the usual one
        op = graph.losses[0].body.nodes[-1].op.name
        scenario = scenario.updated(
            training={"loss": scenario.training.loss.model_copy(update={"op": op})}
        )
    return scenario.updated(
        model={
            "dtype": graph.dtype,
            "weights": model.weights or ("pretrained" if graph.stored else "random"),
            "transformer": model.transformer and graph.transformer,
        },
        pipeline={"split": pipeline.split or (None if pipeline.stages else "even")},
    )


def _groups(costs: LayerCosts, placement: Placement) -> split.Groups:
    graph, pipeline = costs.graph, costs.scenario.pipeline
    if pipeline.stages:
        return split.by_names(graph, pipeline.stages)
    if isinstance(pipeline.split, list):
        return split.by_counts(graph, pipeline.split)
    if pipeline.split == "even":
        return split.by_counts(graph, split.even_counts(graph, len(placement)))
    totals_s = [costs.total_s(devices[0]) for devices in placement]
    return split.by_counts(graph, split.balanced_counts(graph, totals_s))
