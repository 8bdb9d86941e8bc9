"""One node of the file, as the rule that converts it sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import onnx
from onnx import helper

from pipesim.model.importers.onnx.values import Value, applied, evaluate, literal
from pipesim.ops.base import Op, require
from pipesim.ops.forward_only.pointwise import Pointwise
from pipesim.ops.views import Reshape

Rule = Callable[..., Value | Sequence[Value | None]]
"""Takes the Call and the node's inputs, None for those left out, and gives the node's outputs."""


@cache
def _schema(op_type: str, opset: int) -> tuple[list[str], dict[str, Any]]:
    """The names of an operator's inputs, and the defaults of its attributes."""
    schema = onnx.defs.get_schema(op_type, opset)
    defaults = {name: each.default_value for name, each in schema.attributes.items()}
    return [each.name for each in schema.inputs], {n: d for n, d in defaults.items() if d.type}


@dataclass
class Call:
    node: Any
    name: str
    opset: int
    inputs: list[Value | None]
    format_of: Callable[[int], str]
    stored: Callable[[str, Any], Value]
    """The value of a tensor in the file, given a name for it."""
    inline: Callable[["Call", Sequence[Any], dict[str, Value], int], dict[str, Value]]
    """Follows nested nodes from the values given, under an opset, and adds their results."""
    scope: Mapping[str, Value]
    steps: list[Value] = field(default_factory=list)

    def setting(self, name: str, default: Any = None) -> Any:
        """As plain Python, from an attribute or from the constant input that later replaced it."""
        input_names, defaults = _schema(self.node.op_type, self.opset)
        if given := dict(zip(input_names, self.inputs, strict=False)).get(name):
            require(not given.varies, f"its {name} must be constant, but depends on an input")
            return evaluate(given, {}).tolist()
        attributes = defaults | {each.name: each for each in self.node.attribute}
        if name not in attributes:
            return default
        value = helper.get_attribute_value(attributes[name])
        return value.decode() if isinstance(value, bytes) else value

    def only(self, name: str, *supported: Any) -> Any:
        """A setting of which not every value is supported. The first is the default."""
        value = self.setting(name, supported[0])
        require(value in supported, f"{name}={value} is not supported")
        return value

    def axis(self, rank: int) -> int:
        return positive_axes([self.setting("axis")], rank)[0]

    def apply(self, op: Op, *operands: Value | None) -> Value:
        self.steps.append(applied(self._next_name(), op, tuple(filter(None, operands))))
        return self.steps[-1]

    def literal(self, array: Any, dtype: str = "int64") -> Value:
        self.steps.append(literal(self._next_name(), array, dtype))
        return self.steps[-1]

    def pointwise(self, function: str, *operands: Value) -> Value:
        return self.apply(Pointwise(function, operands[0].spec.dtype), *operands)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return self.apply(Reshape(tuple(shape)), x)

    def _next_name(self) -> str:
        return f"{self.name} (step {len(self.steps)})"


def positive_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    require(all(-rank <= axis < rank for axis in axes), f"there is no axis {axes} among {rank}")
    positive = tuple(axis % rank for axis in axes)
    require(len(set(positive)) == len(positive), f"the axes {axes} repeat")
    return positive
