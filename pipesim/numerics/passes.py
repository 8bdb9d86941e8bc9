"""One micro-batch through one stage: forward, input gradient and weight gradient.

All the devices of a pipeline rank take each operator together, so that they can meet inside a
layer. Only a `GroupOp` sees more than one device's tensors.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pipesim.model.graph import Graph, Layer, Node, bindings, output_bindings
from pipesim.model.recompute import Recompute
from pipesim.numerics.arithmetic import Rounding
from pipesim.numerics.dtensor import Parts
from pipesim.numerics.gradients import added
from pipesim.ops.base import Context, Gradients, Op, Wanted
from pipesim.ops.collectives import GroupOp
from pipesim.ops.losses import Loss
from pipesim.ops.tensors import Gradient, dense
from pipesim.parallel.mesh import Mesh

Tensors = dict[str, Any]
"""One device's, by name."""
RankTensors = dict[str, Parts]
"""By name, and then by rank."""


class Executor(NamedTuple):
    """Runs operators on every rank of a mesh."""

    mesh: Mesh
    contexts: Sequence[Context]
    rounding: Rounding | None = None

    def layer(self, layer: Layer, tensors: RankTensors) -> tuple[RankTensors, RankTensors]:
        """`tensors` gains the layer's outputs. Gives its own tensors, and what each node saved."""
        local = {name: tensors[outer] for name, outer in bindings(layer)}
        saved = {}
        for node in layer.body.nodes:
            local[node.name], saved[node.name] = self.forward(layer, node, local)
        tensors |= {outer: local[name] for name, outer in output_bindings(layer)}
        return local, saved

    def forward(self, layer: Layer, node: Node, local: RankTensors) -> tuple[Parts, Parts]:
        op, contexts, operands = node.op, self.contexts, [local[name] for name in node.operands]
        if op.is_random:
            contexts = [each._replace(site=f"{layer.name}/{node.name}") for each in contexts]
        if isinstance(op, GroupOp):
            by_rank = self._by_group(op.axis, op.forward_in, [contexts, *operands])
            results, saved = zip(*by_rank, strict=True)
        else:
            results, saved = zip(*map(op.forward, contexts, *operands), strict=True)
        if self.rounding and op.is_rounded and not isinstance(op, Loss):
            results = tuple(map(self.rounding, results))
        return results, saved

    def backward(self, op: Op, gradients: Parts, saved: Parts, wanted: Wanted) -> Iterator[Parts]:
        """For each operand, its gradient on each rank."""
        by_rank: Sequence[Gradients]
        if isinstance(op, GroupOp):
            by_rank = self._by_group(
                op.axis, lambda *own: op.backward_group(own[0], own[1], wanted), [gradients, saved]
            )
        else:
            by_rank = [*map(op.backward, gradients, saved, [wanted] * len(saved))]
        if op.is_rounded and (rounding := self.rounding):
            by_rank = [[None if x is None else rounding(x) for x in own] for own in by_rank]
        return zip(*by_rank, strict=True)

    def _by_group(self, axis: str, run: Callable[..., Parts], arguments: Sequence[Parts]) -> Parts:
        groups = self.mesh.groups(axis)
        if len(groups) == 1:
            return run(*arguments)
        results: dict[int, Any] = {}
        for group in groups:
            own = run(*([parts[rank] for rank in group] for parts in arguments))
            results |= zip(group, own, strict=True)
        return [results[rank] for rank in range(len(results))]


def run_layer(layer: Layer, tensors: Mapping[str, Any], context: Context) -> Tensors:
    """The outputs of an unsharded layer, on one device."""
    held: RankTensors = {name: [tensors[name]] for name in layer.inputs + layer.weights}
    Executor(Mesh(), [context]).layer(layer, held)
    return {name: held[name][0] for name in layer.outputs}


class _BackwardNode(NamedTuple):
    node: Node
    activations: list[bool]
    """For each operand, whether it is an activation that needs a gradient."""
    weights: list[str | None]
    """For each operand, the name of the weight if it is one that trains."""


class LayerPlan(NamedTuple):
    """What is the same for every micro-batch."""

    layer: Layer
    recomputed: list[Node]
    checkpointed: set[str]
    """The tensors that the recomputation starts from."""
    backward: list[_BackwardNode]


def plan_layers(graph: Graph, recompute: Recompute) -> dict[str, LayerPlan]:
    plans = {}
    for layer in graph.all_layers:
        needed = graph.gradients_inside(layer)
        own = zip(layer.body.weights, layer.weights, strict=True)
        trained = {name: outer for name, outer in own if name in needed}
        recomputed = recompute.nodes(graph, layer)
        read = {name for node in recomputed for name in node.operands}
        backward = [
            _BackwardNode(
                node,
                [name in needed and name not in trained for name in node.operands],
                [trained.get(name) for name in node.operands],
            )
            for node in reversed(layer.body.nodes)
        ]
        checkpointed = read - {node.name for node in recomputed}
        plans[layer.name] = LayerPlan(layer, recomputed, checkpointed, backward)
    return plans


class _Stash(NamedTuple):
    """What a layer leaves for its backward."""

    saved: RankTensors
    checkpointed: RankTensors
    first_results: RankTensors
    """Of the recomputation's last nodes, to check it against."""


@dataclass
class StagePass:
    plans: list[LayerPlan]
    on_recompute: Callable[[str, Parts, Parts], None]
    """Told the layer, the first result and the second."""
    _stashes: list[_Stash] = field(default_factory=list)
    _deferred: list[tuple[_BackwardNode, Parts, Parts]] = field(default_factory=list)

    def forward(self, executor: Executor, tensors: RankTensors) -> None:
        """`tensors` has the weights and the stage's inputs, and gains each layer's outputs."""
        for layer, recomputed, checkpointed, _ in self.plans:
            local, saved = executor.layer(layer, tensors)
            first_results = {}
            for node in recomputed:
                del saved[node.name]
                if node is recomputed[-1] or node.name in layer.body.outputs:
                    first_results[node.name] = local[node.name]
            self._stashes.append(
                _Stash(saved, {name: local[name] for name in checkpointed}, first_results)
            )

    def input_grad(self, executor: Executor, gradients: RankTensors) -> None:
        """`gradients` has those of the stage's outputs, and ends with those of its inputs."""
        for layer, recomputed, _, backward in reversed(self.plans):
            saved, local, first_results = self._stashes.pop()
            outputs = output_bindings(layer)
            inside = {name: gradients.pop(outer) for name, outer in outputs if outer in gradients}
            if not inside:
                continue
            for node in recomputed:
                local[node.name], saved[node.name] = executor.forward(layer, node, local)
            for name, first in first_results.items():
                self.on_recompute(layer.name, first, local[name])
            self._through_body(executor, backward, inside, saved)
            for name, outer in zip(layer.body.inputs, layer.inputs, strict=True):
                if name in inside:
                    add_gradient(gradients, outer, inside[name])

    def weight_grad(self, executor: Executor) -> Iterator[tuple[str, Sequence[Gradient]]]:
        """For each use of a weight, its gradient on each rank."""
        self._deferred.reverse()
        while self._deferred:
            step, gradient, saved = self._deferred.pop()
            wanted = [name is not None for name in step.weights]
            found = executor.backward(step.node.op, gradient, saved, wanted)
            for name, parts in zip(step.weights, found, strict=True):
                if name is not None and parts[0] is not None:
                    yield name, parts

    def _through_body(
        self,
        executor: Executor,
        steps: list[_BackwardNode],
        gradients: RankTensors,
        saved: RankTensors,
    ) -> None:
        for step in steps:
            node = step.node
            if node.name not in gradients:
                continue
            gradient, own = [*map(dense, gradients.pop(node.name))], saved.pop(node.name)
            if any(step.weights):
                self._deferred.append((step, gradient, own))
            if any(step.activations):
                found = executor.backward(node.op, gradient, own, step.activations)
                for name, parts in zip(node.operands, found, strict=True):
                    if parts[0] is not None:
                        add_gradient(gradients, name, parts)


def add_gradient(gradients: RankTensors, name: str, parts: Parts) -> None:
    """Never in place: an operator may hand the same array to several operands."""
    gradients[name] = [*map(added, gradients[name], parts)] if name in gradients else parts
