"""The unsplit model on one device, given the whole batch at once.

It shares the operators and the optimizers' formulas with the pipelined run, and nothing else: it
has no stages, no shards, no micro-batches and only one tensor for each weight.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipesim.model.graph import Graph, bindings, output_bindings
from pipesim.model.objective import loss_of
from pipesim.numerics.data import Batch
from pipesim.numerics.gradients import added
from pipesim.ops.base import Context, Op
from pipesim.ops.tensors import Array, Gradient, dense

_Tape = list[tuple[Op, str, list[str], Any]]


@dataclass(frozen=True)
class ReferencePass:
    outputs: dict[str, Array]
    """With whatever else was to be kept."""
    loss: float | None
    gradients: dict[str, Gradient]


def run_reference(
    graph: Graph,
    weights: Mapping[str, Array],
    batch: Batch,
    context: Context,
    keep: Collection[str] = (),
) -> ReferencePass:
    if graph.traced:
        from pipesim.model.tracing.reference import run_module

        samples = next(iter(graph.inputs.values())).spec.shape[0]
        return ReferencePass(*run_module(graph, weights, batch, context, samples))
    kept = {*graph.outputs, *keep}
    differentiable = set(graph.needs_gradient)
    wanted_later = kept | {layer.name for layer in graph.losses}
    values, tape = forward(graph, {**batch, **weights}, context, differentiable, wanted_later)
    outputs = {name: values[name] for name in kept}
    if not graph.losses:
        return ReferencePass(outputs, None, {})

    gradients: dict[str, Gradient] = {}
    loss = 0.0
    for layer in graph.losses:
        share = 1 / max(1, loss_of(layer).count(batch[layer.inputs[1]]))
        loss += float(values[layer.name]) * share
        gradients[layer.name] = np.asarray(share, values[layer.name].dtype)
    backward(tape, gradients, differentiable)
    in_order = {name: gradients[name] for name in graph.weights if name in gradients}
    return ReferencePass(outputs, loss, in_order)


def backward(tape: _Tape, gradients: dict[str, Gradient], differentiable: set[str]) -> None:
    """Uses up the tape. `gradients` ends with those of the tensors that are not on it."""
    while tape:
        op, name, operands, saved = tape.pop()
        if name in gradients:
            wanted = [each in differentiable for each in operands]
            parts = op.backward(dense(gradients.pop(name)), saved, wanted)
            for operand, part in zip(operands, parts, strict=True):
                if part is not None:
                    earlier = gradients.get(operand)
                    gradients[operand] = part if earlier is None else added(earlier, part)


def forward(
    graph: Graph, values: dict[str, Any], context: Context, differentiable: set[str], keep: set[str]
) -> tuple[dict[str, Any], _Tape]:
    """`differentiable` gains the tensors inside layers that need a gradient."""
    tape: _Tape = []
    last_reader = {name: layer.name for layer in graph.all_layers for name in layer.inputs}
    for layer in graph.all_layers:
        names = {node.name: f"{layer.name}/{node.name}" for node in layer.body.nodes}
        names |= dict(bindings(layer)) | dict(output_bindings(layer))
        for node in layer.body.nodes:
            name, operands = names[node.name], [names[each] for each in node.operands]
            here = context._replace(site=f"{layer.name}/{node.name}")
            values[name], saved = node.op.forward(here, *(values[each] for each in operands))
            if not differentiable.isdisjoint(operands):
                differentiable.add(name)
                tape.append((node.op, name, operands, saved))
        spent = {name for name in layer.inputs if last_reader[name] == layer.name} - keep
        inner = {names[node.name] for node in layer.body.nodes}.difference(layer.outputs)
        for name in spent | inner:
            del values[name]
    return values, tape
