"""A model cut into stages and laid on devices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from pipesim.errors import ScenarioError
from pipesim.model.graph import Graph, Layer

Placement = Sequence[tuple[int, ...]]
"""For each stage, the devices that hold it: one, or two under DualPipe."""


class Stage(NamedTuple):
    layers: tuple[Layer, ...]
    losses: tuple[Layer, ...]
    devices: tuple[int, ...]

    @property
    def all_layers(self) -> tuple[Layer, ...]:
        return self.layers + self.losses


class Edge(NamedTuple):
    """What one stage computes and a later one reads. It travels straight there."""

    source: int
    target: int
    tensors: tuple[str, ...]
    has_gradient: bool


class TiedWeight(NamedTuple):
    """A weight with several uses, or one that several devices hold."""

    weight: str
    layers: tuple[str, ...]
    devices: tuple[int, ...]
    """Those with a copy, lowest first. The first owns the weight."""


@dataclass(frozen=True, eq=False)
class Partition:
    stages: tuple[Stage, ...]
    edges: tuple[Edge, ...]
    devices: int
    graph: Graph | None
    """None where there are only profiled costs."""

    @property
    def placement(self) -> Placement:
        return [stage.devices for stage in self.stages]

    @property
    def is_consecutive(self) -> bool:
        """Whether the stages, end to end, have the layers in the model's own order."""
        staged = [layer.name for stage in self.stages for layer in stage.layers]
        return self.graph is None or staged == [layer.name for layer in self.graph.layers]

    def of_graph(self, graph: Graph) -> "Partition":
        """The same cut of a graph whose layers have the same names, such as one rank's shard."""
        if graph is self.graph:
            return self
        by_name = {layer.name: layer for layer in graph.layers}
        groups = (tuple(by_name[layer.name] for layer in stage.layers) for stage in self.stages)
        stages = (
            Stage(group, graph.losses_on(*group), devices)
            for group, devices in zip(groups, self.placement, strict=True)
        )
        return replace(self, stages=tuple(stages), graph=graph)

    @cached_property
    def stages_on(self) -> list[list[int]]:
        """For each device, the stages that it holds."""
        held: list[list[int]] = [[] for _ in range(self.devices)]
        for index, stage in enumerate(self.stages):
            for device in stage.devices:
                held[device].append(index)
        return held

    @cached_property
    def weights_of(self) -> list[tuple[str, ...]]:
        """For each stage, the weights that it uses, each once."""
        return [
            tuple(dict.fromkeys([name for layer in stage.layers for name in layer.weights]))
            for stage in self.stages
        ]

    @cached_property
    def weights_on(self) -> list[tuple[str, ...]]:
        """For each device, the weights that it holds, each once."""
        return [
            tuple(dict.fromkeys([name for stage in held for name in self.weights_of[stage]]))
            for held in self.stages_on
        ]

    @cached_property
    def ties(self) -> list[TiedWeight]:
        if self.graph is None:
            return []
        devices_of = {layer.name: stage.devices for stage in self.stages for layer in stage.layers}
        return [
            TiedWeight(
                name, tuple(users), tuple(sorted({d for user in users for d in devices_of[user]}))
            )
            for name, users in self.graph.users.items()
            if len(users) > 1 or len(devices_of[users[0]]) > 1
        ]

    @property
    def copied_ties(self) -> list[TiedWeight]:
        """The ties that several devices hold, whose copies must be kept equal."""
        return [tie for tie in self.ties if len(tie.devices) > 1]

    def copies_on(self, device: int) -> set[str]:
        """The tied weights that the device holds, but that a lower one owns."""
        return {tie.weight for tie in self.ties if device in tie.devices[1:]}


def cut(graph: Graph, groups: Sequence[Sequence[Layer]], placement: Placement) -> Partition:
    """Make each group of layers a stage, and find what passes between the stages."""
    stage_of = {
        name: index
        for index, group in enumerate(groups)
        for layer in group
        for name in layer.outputs
    }
    stages = tuple(
        Stage(tuple(group), graph.losses_on(*group), devices)
        for group, devices in zip(groups, placement, strict=True)
    )
    crossing: dict[tuple[int, int], dict[str, None]] = {}
    for target, stage in enumerate(stages):
        for layer in stage.layers:
            for name in layer.inputs:
                source = stage_of.get(name, target)  # the host feeds inputs to any stage
                if source > target:
                    raise ScenarioError(
                        f"{layer.name!r} reads {name!r}, which the later stage {source} computes. "
                        "List the stages in the order that the model runs.",
                        f"pipeline.stages.{target}",
                    )
                if source != target:
                    crossing.setdefault((source, target), {})[name] = None
    edges = tuple(
        Edge(source, target, tuple(names), not graph.needs_gradient.isdisjoint(names))
        for (source, target), names in crossing.items()
    )
    return Partition(stages, edges, _device_count(placement), graph)


def chain(placement: Placement, trains: bool) -> Partition:
    """Stages of which nothing is known but that each feeds the next."""
    stages = tuple(Stage((), (), devices) for devices in placement)
    edges = tuple(Edge(*pair, (), trains) for pair in pairwise(range(len(stages))))
    return Partition(stages, edges, _device_count(placement), None)


def _device_count(placement: Placement) -> int:
    return 1 + max(max(devices) for devices in placement)
