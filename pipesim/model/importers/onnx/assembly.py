"""From traces to layers: one for each node that a sample reaches, named after its output.

The file is traced for the micro-batch and for twice that. Whatever differs between the two depends
on the batch size, and is traced again for any other size that it meets.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.model.graph import Body, Layer, Node
from pipesim.model.importers.onnx import batching
from pipesim.model.importers.onnx.file import KEY
from pipesim.model.importers.onnx.tracing import Trace
from pipesim.model.importers.onnx.values import Folded, Value, ancestry
from pipesim.model.importers.onnx.weights import declared_weights
from pipesim.ops.base import Op
from pipesim.ops.tensors import Spec
from pipesim.ops.views import View

Specs = dict[str, Spec]


@dataclass(frozen=True)
class Needed:
    """What the outputs of one trace are computed from."""

    outputs: dict[str, Value]
    values: dict[str, Value]
    """By name, in running order, with the steps inside nodes."""

    @classmethod
    def of(cls, trace: Trace, outputs: Sequence[str]) -> "Needed":
        results = {name: trace[name] for name in outputs}
        everything = Value("", trace[outputs[0]].spec, operands=tuple(results.values()))
        live = set(ancestry(everything, lambda _: False))
        values: dict[str, Value] = {}
        for value in filter(live.__contains__, trace.values()):
            steps = ancestry(value, lambda each: each.name in values)
            values.update({step.name: step for step in steps})
        return cls(results, values)


class Assembler:
    def __init__(
        self, needed: Callable[[int], Needed], samples: int, is_fixed: bool, inputs: Specs
    ):
        """`samples` is the micro-batch size, or the file's fixed one."""
        self._needed, self._samples, self._is_fixed = cache(needed), samples, is_fixed
        self.outputs, self.values = self._needed(samples).outputs, self._needed(samples).values
        self._twice = self.values if is_fixed else self._needed(2 * samples).values
        gauge = min(inputs, key=lambda name: (name not in self.values, inputs[name].size_bytes))
        self._input = Value(gauge, inputs[gauge], varies=True)
        self.weights = declared_weights(self.values.values())
        self.warnings: list[str] = []
        self._readers = Counter(
            name for each in self.values.values() for name in {x.name for x in each.operands}
        )
        self._follows_batch: set[str] = set()
        for value in self.values.values():
            if self._differs(value):
                self._follows_batch.add(value.name)
        self._fronted = {name: op for name in self.outputs if (op := self._to_front(name))}

    def layers(self) -> tuple[Layer, ...]:
        layers = [self._layer(value) for value in self.values.values() if self._is_layer(value)]
        for name, op in self._fronted.items():
            value = self.outputs[name]
            last = Value(f"{name} (by sample)", value.spec, op, (value, self._input), varies=True)
            layers.append(self._layer(last)._replace(name=name))
        return tuple(layers)

    def _differs(self, value: Value) -> bool:
        """Whether another batch size needs another operator, or for a constant, other values."""
        twice = self._twice.get(value.name)
        if value.varies and (twice is None or _wiring(value) != _wiring(twice)):
            message = f"{value.name!r} is computed in other ways for other batch sizes. Export the"
            raise ScenarioError(f"{message} model without that branch, or for a fixed batch.", KEY)
        if twice is None or value is twice:
            return False
        if value.literal is not None and twice.literal is not None:
            return not np.array_equal(value.literal, twice.literal, equal_nan=value.spec.is_float)
        inherits = any(each.name in self._follows_batch for each in value.operands)
        return value.op != twice.op or (inherits and not value.varies)

    def _to_front(self, name: str) -> Op | None:
        """Outputs are joined on axis 0, so that is where the samples must be."""
        value = self.outputs[name]
        if value.name == name and not value.op and value.literal is None:
            raise ScenarioError(f"no node computes the output {name!r}. Drop that output.", KEY)
        if not value.spec.elements:
            raise ScenarioError(f"the output {name!r} holds no values: it is {value.spec}.", KEY)
        if self._is_fixed and value.varies:
            return None
        sizes = zip(value.shape, self._twice[value.name].shape, strict=False)
        growth = {axis: b / a for axis, (a, b) in enumerate(sizes) if a != b}
        if list(growth.values()) not in ([], [2]) or value.rank != self._twice[value.name].rank:
            message = f"the output {name!r} does not grow in step with the batch, so micro-batches"
            raise ScenarioError(f"{message} cannot make it. Export the model without it.", KEY)
        axis = next(iter(growth), None)
        if axis is None:
            self.warnings.append(f"The output {name!r} has no batch axis. Each sample gets a copy.")
        elif axis:
            self.warnings.append(f"The output {name!r} has its batch on axis {axis}, now on 0.")
        return None if axis == 0 and value.varies else batching.SamplesFirst(axis)

    def _is_layer(self, value: Value) -> bool:
        """What is folded from weights is one too if several read it, or they would seem tied."""
        is_shared = value.has_weights and self._readers[value.name] > 1
        return bool(value.op) and value.in_file and (value.varies or is_shared)

    def _comes_from_outside(self, value: Value) -> bool:
        return self._is_layer(value) or bool(value.load) or (value.varies and not value.op)

    def _layer(self, root: Value) -> Layer:
        def is_whole(value: Value) -> bool:
            return not value.varies or self._comes_from_outside(value)

        steps = ancestry(root, is_whole) if root.varies else [root]
        own = [each for each in steps if each is root or not self._comes_from_outside(each)]
        nodes = tuple(map(self._node, own))
        computed = {node.name for node in nodes}
        read = dict.fromkeys(x for node in nodes for x in node.operands if x not in computed)
        weights = {name: self.weights[name] for name in read if name in self.weights}
        inputs = tuple(name for name in read if name not in weights)
        outer = tuple(map(self._layer_name, inputs))
        body = Body(inputs, weights, nodes, (nodes[-1].name,))
        return Layer(self._layer_name(root.name), body, outer, tuple(weights), key=KEY)

    def _layer_name(self, name: str) -> str:
        return f"{name} (as exported)" if name in self._fronted else name

    def _node(self, value: Value) -> Node:
        operands = value.operands
        if not value.varies:
            *sources, _ = ancestry(value, self._comes_from_outside)
            operands = tuple(filter(self._comes_from_outside, sources))
        names = tuple(each.name for each in operands)
        op = _operator(value, names)
        is_view = isinstance(op, View)
        if value.name in self._follows_batch:
            gauge = next(filter(self._grows_with_batch, operands), self._input)
            kind = batching.RetracedView if is_view else batching.Retraced
            retrace = partial(self._retraced, value.name, names)
            op = kind(op, gauge.spec.elements // self._samples, retrace)
        elif self._is_fixed and value.varies and value.name in self.values:
            gauge = next((x for x in operands if x.varies and x.spec.elements), self._input)
            shapes = tuple(each.shape if each.varies else None for each in operands)
            repeated = batching.RepeatedView if is_view else batching.Repeated
            op = repeated(op, gauge.spec.elements, shapes, value.spec)
        else:
            return Node(value.name, op, names)
        return Node(value.name, op, (*names, gauge.name))

    def _grows_with_batch(self, value: Value) -> bool:
        elements, twice = value.spec.elements, self._twice[value.name].spec.elements
        return value.varies and twice == 2 * elements > 0 and elements % self._samples == 0

    def _retraced(self, name: str, operand_names: tuple[str, ...], samples: int) -> Op:
        return _operator(self._needed(samples).values[name], operand_names)


def _wiring(value: Value) -> list[str]:
    return [operand.name for operand in value.operands]


def _operator(value: Value, operand_names: tuple[str, ...]) -> Op:
    return value.op if value.op and value.varies else Folded(value, operand_names)
