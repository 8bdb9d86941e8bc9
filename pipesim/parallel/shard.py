"""The graph as one rank of the mesh runs it. It is both what is timed and what `verify` runs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from pipesim.errors import ScenarioError
from pipesim.model.graph import Graph, Layer, bindings, output_bindings
from pipesim.model.styles import VocabParallel
from pipesim.parallel import context, expert
from pipesim.parallel.mesh import Mesh
from pipesim.parallel.placements import PARTIAL, REPLICATE, Placement, Placements, Shard
from pipesim.parallel.tensor import AXIS, KEY, ShardedBody, shard_body

_ONE_DEVICE = Mesh()


@dataclass(frozen=True, eq=False)
class ShardedGraph:
    local: Graph
    """One rank's shapes, with the collectives. Every layer and tensor keeps its name."""
    whole: Graph
    _bodies: Mapping[str, ShardedBody]
    """By layer. Empty if no weight is sharded."""
    _mesh: Mesh = _ONE_DEVICE

    def placements(self, tensor: str) -> Placements:
        """How an input, a weight or a layer's output is spread within one replica."""
        if tensor in self._of_experts:
            return self._of_experts[tensor]
        return {**self._along_context(tensor), **_along_axis(self._placed[0].get(tensor))}

    def _along_context(self, tensor: str) -> Placements:
        whole = self.whole
        if self._mesh.size(context.AXIS) == 1 or tensor in whole.weights:
            return {}
        if loss := next((each for each in whole.losses if each.name == tensor), None):
            return {context.AXIS: PARTIAL} if self._along_context(loss.inputs[0]) else {}
        has_tokens = context.has_tokens(whole.specs[tensor], whole)
        return {context.AXIS: context.BY_TOKEN} if has_tokens else {}

    def gradient_placements(self, weight: str) -> Placements:
        """How the backward pass leaves the gradient, before any reduction."""
        return self._of_experts.get(weight) or _along_axis(self._placed[1].get(weight))

    @cached_property
    def _of_experts(self) -> dict[str, Placements]:
        return expert.expert_placements(self.whole, self._mesh)

    @cached_property
    def _placed(self) -> tuple[dict[str, Placement], dict[str, Placement]]:
        """The placements of tensors and of gradients along `tp`. An estimate never needs them."""
        tensors: dict[str, Placement] = {}
        gradients: dict[str, Placement] = {}
        if not self._bodies:
            return tensors, gradients
        for layer in self.local.all_layers:
            _, own, own_gradients = self._bodies[layer.name]
            for local, name in (*bindings(layer), *output_bindings(layer)):
                _agree(tensors, name, own[local])
                if local in own_gradients:
                    _agree(gradients, name, own_gradients[local])
        return tensors, gradients


def shard(graph: Graph, mesh: Mesh, vocab_multiple: int = 1) -> ShardedGraph:
    """Each rank's share of a vocabulary is padded to a multiple of `vocab_multiple`."""
    key = (*map(mesh.size, mesh.layer_axes), mesh.sequence_parallel, vocab_multiple)
    if key not in graph.shards:
        graph.shards[key] = _sharded(graph, mesh, vocab_multiple)
    result: ShardedGraph = graph.shards[key]
    return result


def _sharded(graph: Graph, mesh: Mesh, vocab_multiple: int) -> ShardedGraph:
    expert.check_experts(graph, mesh)
    if shares_tokens := mesh.size(context.AXIS) > 1:
        context.check_context(graph, mesh)
    sharded = _by_tensor(graph, mesh, vocab_multiple)
    local = context.shard_context(sharded.local, graph, mesh) if shares_tokens else sharded.local
    return replace(sharded, local=expert.shard_experts(local, mesh), _mesh=mesh)


def _by_tensor(graph: Graph, mesh: Mesh, vocab_multiple: int) -> ShardedGraph:
    ranks = mesh.size(AXIS)
    if ranks == 1 and not _needs_padding(graph, vocab_multiple):
        return ShardedGraph(graph, graph, {})
    if not graph.is_shardable:
        raise ScenarioError(
            "only a transformer can be sharded. Set it to 1, and use pipeline or data.", KEY
        )

    placed: dict[str, Placement] = dict.fromkeys(graph.inputs, REPLICATE)
    known: dict[object, ShardedBody] = {}
    bodies, inputs = {}, dict(graph.inputs)
    for layer in graph.all_layers:
        given = tuple([placed[name] for name in layer.inputs])
        if (own := known.get((layer.body, given))) is None:
            own = shard_body(layer.body, graph.specs_inside(layer), given, mesh, vocab_multiple)
            known[layer.body, given] = own
        bodies[layer.name] = own
        for local, name in zip(own.body.outputs, layer.outputs, strict=True):
            placed[name] = own.placements[local]
    for loss in graph.losses:  # the host gives each rank the targets that it scores
        name, placement = loss.inputs[1], bodies[loss.name].placements[loss.body.inputs[1]]
        if isinstance(placement, Shard):
            spec = placement.local_spec(graph.specs[name], ranks)
            inputs[name] = replace(inputs[name], spec=spec)

    def on_rank(layers: tuple[Layer, ...]) -> tuple[Layer, ...]:
        return tuple([layer._replace(body=bodies[layer.name].body) for layer in layers])

    layers, losses = on_rank(graph.layers), on_rank(graph.losses)
    return ShardedGraph(
        replace(graph, inputs=inputs, layers=layers, losses=losses, stored=None), graph, bodies
    )


def _needs_padding(graph: Graph, multiple: int) -> bool:
    return multiple > 1 and any(
        body.weights[node.operands[1]].spec.shape[0] % multiple
        for body in graph.bodies
        for node in body.nodes
        if isinstance(body.plan.get(node.name), VocabParallel)
    )


def _along_axis(placement: Placement | None) -> Placements:
    return {AXIS: placement} if placement and placement != REPLICATE else {}


def _agree(placed: dict[str, Placement], name: str, placement: Placement) -> None:
    if placed.setdefault(name, placement) != placement:
        message = f"{name!r} is {placed[name]} in one of its uses and {placement} in another."
        raise ScenarioError(f"{message} Set it to 1.", KEY)
