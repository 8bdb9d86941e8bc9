"""Putting a layer together: its body an operator at a time, and then its place in the graph."""

from collections.abc import Mapping

from pipesim.model.graph import Body, Layer, Node, Weight
from pipesim.model.initializers import Initializer, normal
from pipesim.model.styles import Style
from pipesim.ops.base import Op
from pipesim.ops.tensors import Spec


class BodyBuilder:
    def __init__(self, dtype: str, *inputs: str):
        self.dtype = dtype
        self._inputs = inputs
        self._weights: dict[str, Weight] = {}
        self._nodes: list[Node] = []
        self._plan: dict[str, Style] = {}

    def weight(self, name: str, *shape: int, initialize: Initializer = normal) -> str:
        return self.declare(name, Weight(Spec(shape, self.dtype), initialize))

    def declare(self, name: str, weight: Weight) -> str:
        self._weights[name] = weight
        return name

    def add(self, name: str, op: Op, *operands: str, style: Style | None = None) -> str:
        self._nodes.append(Node(name, op, operands))
        if style:
            self._plan[name] = style
        return name

    def build(self, *outputs: str) -> Body:
        """By default, the last node gives the one output."""
        outputs = outputs or (self._nodes[-1].name,)
        return Body(self._inputs, self._weights, tuple(self._nodes), outputs, self._plan)


def layer(
    name: str,
    body: Body,
    *inputs: str,
    ties: Mapping[str, str] | None = None,
    is_block: bool = False,
    key: str = "model",
) -> Layer:
    """A layer whose weights are called `<name>.<local name>`, except those that `ties` names."""
    named = ties or {}
    weights = tuple([named.get(local) or f"{name}.{local}" for local in body.weights])
    return Layer(name, body, inputs, weights, is_block, key)
