"""The response to many inputs and tables at once, from backward passes.

Running the model again for each of n tables costs n forward passes, and an interaction makes each
of those grow with n squared. The slopes of the results say the same to first order, for all.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pipesim.model.graph import Graph, Layer
from pipesim.numerics import reference
from pipesim.numerics.gradients import norm
from pipesim.numerics.passes import run_layer
from pipesim.ops.base import Context
from pipesim.ops.batch_norm import BatchNorm
from pipesim.ops.tensors import Gradient, dense

_FEW_INPUTS = 8
_PROJECTIONS = 3
_DEVIATIONS = 5
"""A random projection of a change is hardly ever this many times the change's norm."""


class Slopes:
    """Gradients of the results by the outputs of the entries, the layers that read only inputs."""

    def __init__(
        self, graph: Graph, usual: Mapping[str, Any], results: Collection[str], context: Context
    ):
        """`usual` has every input, weight and layer's output."""
        self._usual, self._context = usual, context
        self._readers: dict[str, list[Layer]] = {}
        for layer in graph.layers:
            for name in dict.fromkeys(layer.inputs + layer.weights):
                self._readers.setdefault(name, []).append(layer)
        inputs = graph.inputs.keys()
        self._entries = {each.name for each in graph.layers if set(each.inputs) <= inputs}
        rest = tuple(each for each in graph.layers if each.name not in self._entries)
        self._slopes: list[dict[str, Gradient]] = []
        if len(inputs) > _FEW_INPUTS and all(_has_backward(each, context) for each in rest):
            self._project(graph, replace(graph, layers=rest, losses=()), results)

    def _project(self, graph: Graph, rest: Graph, results: Collection[str]) -> None:
        varied = {
            name
            for layer in graph.layers
            for name in layer.outputs
            if layer.name in self._entries
            if graph.specs[name].is_float and graph.specs[name].nonzeros is None
        }
        _, tape = reference.forward(rest, dict(self._usual), self._context, varied, set())
        generator, values = np.random.default_rng(0), {n: dense(self._usual[n]) for n in results}
        for _ in range(_PROJECTIONS):
            slopes: dict[str, Gradient] = {
                name: generator.standard_normal(value.shape).astype(value.dtype) / norm(value)
                for name, value in sorted(values.items())
                if name in varied and value.any()
            }
            reference.backward([*tape], slopes, varied)
            self._slopes.append(slopes)

    def show_response(self, name: str, value: Any, tolerance: float) -> bool:
        """Whether this value surely moves a result by more than that. False proves nothing."""
        readers = self._readers[name] if self._slopes else []
        if not readers or any(layer.name not in self._entries for layer in readers):
            return False
        changes = {}
        for layer in readers:
            operands = {each: self._usual[each] for each in layer.inputs + layer.weights}
            for output, found in run_layer(layer, operands | {name: value}, self._context).items():
                if output in self._slopes[0]:
                    changes[output] = found - self._usual[output]
        return any(
            abs(sum(np.vdot(dense(slopes[output]), change) for output, change in changes.items()))
            > _DEVIATIONS * tolerance
            for slopes in self._slopes
        )


def _has_backward(layer: Layer, context: Context) -> bool:
    """In inference, dropout and batch norm save nothing for one."""
    ops = [node.op for node in layer.body.nodes]
    saves = context.training or not any(op.is_random or isinstance(op, BatchNorm) for op in ops)
    return saves and all(op.differentiable for op in ops)
