"""One micro-batch through one stage: forward, input gradient and weight gradient."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pipesim.model.graph import Graph, Layer, Node, bindings
from pipesim.numerics.arithmetic import Rounding
from pipesim.numerics.gradients import added
from pipesim.ops.attention import Attention
from pipesim.ops.base import Context
from pipesim.ops.losses import Loss
from pipesim.ops.tensors import Array, Gradient, dense

Tensors = dict[str, Any]


def run_layer(
    layer: Layer, tensors: Mapping[str, Any], context: Context, rounding: Rounding | None = None
) -> tuple[Tensors, dict[str, Any]]:
    """Every tensor of the layer's body and what each operator saved, both by local name."""
    local = {name: tensors[outer] for name, outer in bindings(layer)}
    saved = {}
    for node in layer.body.nodes:
        local[node.name], saved[node.name] = _run_node(layer, node, local, context, rounding)
    return local, saved


def _run_node(
    layer: Layer, node: Node, local: Tensors, context: Context, rounding: Rounding | None
) -> tuple[Any, Any]:
    here = context._replace(site=f"{layer.name}/{node.name}")
    result, saved = node.op.forward(here, *[local[name] for name in node.operands])
    return rounding(result) if rounding and not isinstance(node.op, Loss) else result, saved


class _Step(NamedTuple):
    """One operator's part in the backward pass."""

    node: Node
    activations: list[bool]
    """For each operand, whether it is an activation that needs a gradient."""
    weights: list[str | None]
    """For each operand, the name of the weight if it is one that trains."""


class LayerPlan(NamedTuple):
    """What is the same for every micro-batch."""

    layer: Layer
    recomputed: list[Node]
    backward: list[_Step]


def plan_layers(graph: Graph, recompute: str) -> dict[str, LayerPlan]:
    has_blocks = any(layer.is_block for layer in graph.layers)
    plans = {}
    for layer in graph.all_layers:
        needed = graph.gradients_inside(layer)
        own = zip(layer.body.weights, layer.weights, strict=True)
        trained = {name: outer for name, outer in own if name in needed}
        is_whole = recompute == "full" and (layer.is_block or not has_blocks)
        recomputed = [
            node
            for node in layer.body.nodes
            if is_whole or (recompute == "selective" and isinstance(node.op, Attention))
        ]
        backward = [
            _Step(
                node,
                [name in needed and name not in trained for name in node.operands],
                [trained.get(name) for name in node.operands],
            )
            for node in reversed(layer.body.nodes)
        ]
        plans[layer.name] = LayerPlan(layer, recomputed, backward)
    return plans


class _Stash(NamedTuple):
    """What a layer leaves for its backward."""

    saved: dict[str, Any]
    operands: Tensors
    """To compute the rest again."""
    witness: Any
    """The last result that will be computed again, to check it against."""


@dataclass
class StagePass:
    plans: list[LayerPlan]
    rounding: Rounding | None
    on_recompute: Callable[[str, Any, Any], None]
    """Told the layer, the first result and the second."""
    _stashes: list[_Stash] = field(default_factory=list)
    _deferred: list[tuple[_Step, Array, Any]] = field(default_factory=list)

    def forward(self, tensors: Tensors, context: Context) -> None:
        """`tensors` has the weights and the stage's inputs, and gains each layer's output."""
        for layer, recomputed, _ in self.plans:
            local, saved = run_layer(layer, tensors, context, self.rounding)
            tensors[layer.name] = local[layer.body.output]
            for node in recomputed:
                del saved[node.name]
            needed = {name for node in recomputed for name in node.operands}
            needed -= {node.name for node in recomputed}
            witness = local[recomputed[-1].name] if recomputed else None
            self._stashes.append(_Stash(saved, {name: local[name] for name in needed}, witness))

    def input_grad(self, gradients: dict[str, Array], context: Context) -> None:
        """`gradients` has those of the stage's outputs, and ends with those of its inputs."""
        for layer, recomputed, backward in reversed(self.plans):
            saved, local, witness = self._stashes.pop()
            if layer.name not in gradients:
                continue
            for node in recomputed:
                again = _run_node(layer, node, local, context, self.rounding)
                local[node.name], saved[node.name] = again
            if recomputed:
                self.on_recompute(layer.name, witness, local[recomputed[-1].name])
            inside = {layer.body.output: gradients.pop(layer.name)}
            self._through_body(backward, inside, saved)
            for name, outer in zip(layer.body.inputs, layer.inputs, strict=True):
                if name in inside:
                    add_gradient(gradients, outer, inside[name])

    def weight_grad(self) -> Iterator[tuple[str, Gradient]]:
        """One gradient for each use of a weight."""
        self._deferred.reverse()
        while self._deferred:
            step, gradient, saved = self._deferred.pop()
            wanted = [name is not None for name in step.weights]
            parts = step.node.op.backward(gradient, saved, wanted)
            for name, part in zip(step.weights, parts, strict=True):
                if name is not None and part is not None:
                    yield name, self.rounding(part) if self.rounding else part

    def _through_body(self, steps: list[_Step], gradients: Tensors, saved: Tensors) -> None:
        for step in steps:
            node = step.node
            if node.name not in gradients:
                continue
            gradient, kept = dense(gradients.pop(node.name)), saved.pop(node.name)
            if any(step.weights):
                self._deferred.append((step, gradient, kept))
            if any(step.activations):
                parts = node.op.backward(gradient, kept, step.activations)
                for name, part in zip(node.operands, parts, strict=True):
                    if part is not None:
                        add_gradient(
                            gradients, name, self.rounding(part) if self.rounding else part
                        )


def add_gradient(gradients: Tensors, name: str, part: Gradient) -> None:
    """Never in place: an operator may hand the same array to several operands."""
    gradients[name] = added(gradients[name], part) if name in gradients else part
