"""The reference for a traced graph: the module's own forward and backward, never the trace."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from pipesim.errors import ScenarioError
from pipesim.model.graph import Graph
from pipesim.model.objective import loss_of
from pipesim.model.tracing.calls import Tensor
from pipesim.model.tracing.cpu import computing, fixed_host_draws, from_array, to_array, widened
from pipesim.model.tracing.hooks import watch_parameter_hooks, watching_hooks
from pipesim.model.tracing.source import Traced
from pipesim.model.tracing.trace import refusing
from pipesim.model.tracing.values import evaluate
from pipesim.ops.base import Context
from pipesim.ops.tensors import Array, Gradient


def run_module(
    graph: Graph,
    weights: Mapping[str, Array],
    batch: Mapping[str, Array],
    context: Context | None,
    samples: int,
) -> tuple[dict[str, Array], float | None, dict[str, Gradient]]:
    """The outputs, the loss and the gradients, taking that many samples at a time.

    Without a `context` nothing is random, and there are no gradients.
    """
    assert graph.traced
    subject, trains = graph.traced.subject, bool(context and graph.losses)
    is_double = any(each.dtype == np.float64 for each in (*weights.values(), *batch.values()))
    precision = torch.float64 if is_double else torch.float32
    parts: dict[str, list[Array]] = {name: [] for name in graph.outputs}
    loss = 0.0
    with torch.inference_mode(False), torch.set_grad_enabled(trains):
        parameters = _parameters(graph, weights)
        for first in range(0, len(next(iter(batch.values()))), samples):
            rows = {n: from_array(x[first : first + samples].copy()) for n, x in batch.items()}
            here = context and context._replace(first_sample=first)
            outputs = _forward(graph.traced, parameters, rows, precision, here)
            for name, own in parts.items():
                own.append(to_array(outputs[name]).copy())
            for scored in graph.losses:
                op, (prediction, target) = loss_of(scored), scored.inputs
                share = _summed(op.name, outputs[prediction], rows[target])
                share = share / max(1, op.count(batch[target]))
                loss += share.item()
                if trains and share.requires_grad:
                    with refusing(subject, subject.module, "train"), computing(precision, here):
                        share.backward()
    gradients: dict[str, Gradient] = {
        name: to_array(parameters[name].grad.to_dense()).reshape(weights[name].shape)
        for name in graph.weights
        if name in parameters and parameters[name].grad is not None
    }
    joined = {name: np.concatenate(own) for name, own in parts.items()}
    return joined, loss if graph.losses else None, gradients


def _parameters(graph: Graph, weights: Mapping[str, Array]) -> dict[str, Tensor]:
    assert graph.traced
    parameters = {}
    for name, own in graph.traced.subject.parameters.items():
        value = from_array(weights[name].copy())
        value = torch.view_as_complex(value) if own.is_complex() else value.reshape(own.shape)
        parameters[name] = nn.Parameter(value, own.requires_grad and name not in graph.frozen)
    watch_parameter_hooks(graph.traced.subject, parameters)
    return parameters


def _forward(
    traced: Traced,
    parameters: dict[str, Tensor],
    rows: dict[str, Tensor],
    precision: Any,
    context: Context | None,
) -> dict[str, Tensor]:
    """By the graph's names. Each call starts from the buffers that the module has."""
    subject = traced.subject
    buffers = {
        name: widened(subject.value(name).to("cpu", copy=True), precision)
        for name in subject.tensors.keys() - parameters.keys()
    }
    module = subject.copy(parameters | buffers)
    inputs = {name: rows[name].clone() for name in subject.inputs}
    watching = watching_hooks(module, subject.key)
    with (
        refusing(subject, module, "run"),
        watching,
        fixed_host_draws(),
        computing(precision, context),
    ):
        outputs = subject.outputs(module, inputs)
    if context:
        _check_guards(traced, parameters | rows, outputs, precision, context)
    return {own: torch.atleast_1d(outputs[n]) for n, own in traced.assembly.outputs.items()}


def _check_guards(
    traced: Traced,
    given: dict[str, Tensor],
    outputs: dict[str, Tensor],
    precision: Any,
    context: Context,
) -> None:
    """Another answer is harmless if it changes no result, as where it only prints a warning."""

    def is_close(found: Tensor, wanted: Tensor) -> bool:
        fits = found.shape == wanted.shape
        return bool(fits and torch.allclose(found.double(), wanted.double(), 1e-4, 1e-5, True))

    for use, answer, place in traced.trace.guards:
        if is_close(evaluate(use, given, precision, context), answer):
            continue
        uses = traced.trace.outputs.items()
        if all(is_close(evaluate(x, given, precision, context), outputs[n]) for n, x in uses):
            return
        raise ScenarioError(
            f"cannot trace {place}: it takes another path for other data, so no one graph holds. "
            "Use tensor operators there, such as torch.where.",
            traced.subject.key,
        )


def _summed(loss: str, prediction: Tensor, target: Tensor) -> Tensor:
    if loss == "own_loss":
        return prediction.sum() * len(target)
    if loss == "squared_error":
        return nn.functional.mse_loss(prediction, target, reduction="sum")
    return nn.functional.cross_entropy(prediction.flatten(0, -2), target.flatten(), reduction="sum")
