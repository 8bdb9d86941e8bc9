"""Following a file's nodes for given input shapes, which turns every Shape into a constant."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.formats import FLOAT_FORMATS
from pipesim.model.importers.onnx.call import Call
from pipesim.model.importers.onnx.file import KEY, STANDARD_DOMAINS, OnnxFile, all_nodes, format_of
from pipesim.model.importers.onnx.rules import RULES
from pipesim.model.importers.onnx.rules.arithmetic import COMMUTATIVE
from pipesim.model.importers.onnx.ties import ConstantFinder, find_copies
from pipesim.model.importers.onnx.values import Value, applied, literal
from pipesim.ops.base import ShapeError, require
from pipesim.ops.forward_only.pointwise import computed_as
from pipesim.ops.forward_only.rearranging import Transpose
from pipesim.ops.tensors import Array, Spec

Trace = dict[str, Value]
"""By the file's names, in its order. A node that does nothing gives its input a second name."""

_LARGEST_CONSTANT_NODE = 1024
"""Elements. A Constant node with more floats is a weight: some exporters store all theirs so."""

_NONSENSE = (ValueError, TypeError, AttributeError, LookupError, ArithmeticError, MemoryError)
"""What a rule raises on settings that are well typed, and so pass the checker, but mean nothing."""


class Tracer:
    def __init__(self, file: OnnxFile, float_format: str | None = None):
        """`float_format` replaces every float format of the file."""
        _refuse_unsupported(file)
        file.check()
        self.file, self._float_format = file, float_format
        self._constants = ConstantFinder(file)
        self._stored = {name: self._value(name, each) for name, each in file.initializers.items()}
        for name, (original, transposed) in find_copies(file).items():
            value = self._stored[original]
            self._stored[name] = applied(name, Transpose((1, 0)), (value,)) if transposed else value

    def format_of(self, element_type: int) -> str:
        name = format_of(element_type)
        return self._float_format or name if name in FLOAT_FORMATS else name

    def trace(self, inputs: Mapping[str, Spec]) -> Trace:
        """Raises ShapeError, which names the node."""
        trace = dict(self._stored)
        for name, spec in inputs.items():
            trace[name] = Value(name, spec, varies=True, in_file=True)
            if not spec.elements:
                trace[name] = literal(name, np.empty(spec.shape), spec.dtype)
        for node in self.file.graph.node:
            try:
                self._convert(node, trace, self.file.opset)
            except ScenarioError:
                raise
            except _NONSENSE as error:
                reason = error if isinstance(error, ShapeError) else f"it is malformed ({error})"
                name = node.name or next(iter(node.output), "")
                raise ShapeError(f"{node.op_type} {name!r}: {reason}") from None
        return trace

    def _convert(self, node: Any, scope: Trace, opset: int, parent: Call | None = None) -> None:
        """A nested node's results are steps of its `parent`."""
        inputs = [scope[name] if name else None for name in node.input]
        if node.op_type in COMMUTATIVE:
            inputs = [*sorted((scope[name] for name in node.input), key=_precedence)]
        own_name = f"{parent.name}/{node.output[0]}" if parent else node.output[0]
        call = Call(node, own_name, opset, inputs, self.format_of, self._value, self._inline, scope)
        given = RULES[node.op_type](call, *inputs)
        results = [given] if isinstance(given, Value) else given
        for name, value in zip_longest(node.output, results):
            if not name:
                continue
            if value is None:
                raise ShapeError(f"its output {name!r} is not supported")
            if not parent:
                value = self._named(name, value, call)
            scope[name] = value
        if parent:
            parent.steps += call.steps

    def _named(self, name: str, value: Value, call: Call) -> Value:
        if value.in_file or value not in call.steps:
            if not (value.varies and name in self.file.outputs):
                return value
            value = call.reshape(value, value.shape)  # an output is a layer of that name
        value.name, value.in_file = name, True
        return value

    def _inline(self, parent: Call, nodes: Sequence[Any], scope: Trace, opset: int) -> Trace:
        for node in nodes:
            require(node.op_type in RULES, f"it needs {node.op_type}, which is not supported")
            self._convert(node, scope, opset, parent)
        return scope

    def _value(self, name: str, tensor: Any) -> Value:
        """Scalars, masks and integers are part of the graph. Other stored tensors are weights."""
        spec = Spec(tuple(tensor.dims), self.format_of(tensor.data_type))
        least = 1 if name in self.file.initializers else _LARGEST_CONSTANT_NODE + 1
        is_large = spec.is_float and spec.shape and spec.elements >= least
        if is_large and not self._constants.includes(name, tensor):
            return Value(name, spec, load=partial(self._load, tensor, spec), has_weights=True)
        return literal(name, self.file.read(tensor), spec.dtype)

    def _load(self, tensor: Any, spec: Spec) -> Array:
        return np.asarray(self.file.read(tensor), computed_as(spec.dtype))


def _precedence(operand: Value) -> tuple[bool, int, str]:
    """One order for the operands of a commutative node, whichever the file has."""
    return not operand.varies, -operand.rank, operand.name


def _refuse_unsupported(file: OnnxFile) -> None:
    names = (
        node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
        for node in all_nodes(file.graph)
    )
    if missing := Counter(str(name) for name in names if name not in RULES):
        listed = ", ".join(f"{name} ({count})" for name, count in sorted(missing.items()))
        raise ScenarioError(
            f"{file.path} has unsupported operators, in this many nodes: {listed}. Export the "
            "model without them, and before any runtime has fused or quantized it.",
            KEY,
        )
