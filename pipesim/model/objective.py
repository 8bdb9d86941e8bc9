"""Attaching a loss to a graph."""

from dataclasses import replace

from pipesim.errors import ScenarioError, suggest
from pipesim.model.building import BodyBuilder, layer
from pipesim.model.graph import Graph, Layer
from pipesim.model.inputs import Indices, Input, Values
from pipesim.ops import losses
from pipesim.ops.tensors import Spec
from pipesim.scenario.training import LossEntry

_KEY = "training.loss"


def with_loss(graph: Graph, loss: LossEntry) -> Graph:
    """The graph with one more loss. Its target becomes an input, unless it is one already."""
    output = loss.output or graph.outputs[0]
    names = [name for each in graph.layers for name in each.outputs]
    if output not in names:
        raise ScenarioError(f"{output!r} is no layer. {suggest(output, names)}", f"{_KEY}.output")
    if loss.target in names:
        message = f"{loss.target!r} is a layer. Give the targets another name in `loss.target`."
        raise ScenarioError(message, f"{_KEY}.target")
    body = BodyBuilder(graph.dtype, "prediction", "target")
    body.add(loss.op, losses.LOSSES[loss.op], "prediction", "target")
    scored = layer(f"loss({output})", body.build(), output, loss.target, key=_KEY)
    target = _target(loss, graph.specs[output], graph.inputs.get(loss.target))
    if loss.op == "own_loss" and loss.target not in graph.inputs:
        target = Values(Spec(next(iter(graph.inputs.values())).spec.shape[:1], "fp32"))
    return replace(graph.with_inputs({loss.target: target}), losses=(*graph.losses, scored))


def loss_of(scored: Layer) -> losses.Loss:
    """The operator of one of a graph's losses."""
    op = scored.body.nodes[-1].op
    assert isinstance(op, losses.Loss)
    return op


def _target(loss: LossEntry, prediction: Spec, declared: Input | None) -> Input:
    if loss.op != "cross_entropy":
        return declared or Values(prediction)
    classes = prediction.shape[-1]
    if declared is None:
        return Indices(Spec(prediction.shape[:-1], "int64"), classes, is_target=True)
    if not isinstance(declared, Indices):
        return declared  # the operator's own check says what is wrong
    if declared.high > classes:
        message = f"is {declared.high}, but the loss has only {classes} classes. Lower it."
        raise ScenarioError(message, f"model.inputs.{loss.target}.high")
    return replace(declared, high=declared.high or classes, is_target=True)
