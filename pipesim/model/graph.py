"""The graph.

A layer is what a stage holds: it reads named tensors and gives one, under its own name. What it
computes is its body, a few operators wired by local names. Identical blocks share one body, so
whatever is worked out for a body is worked out once.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.model.inputs import Input
from pipesim.ops.base import Op, ShapeError
from pipesim.ops.tensors import Array, Spec
from pipesim.scenario.transformer import Transformer

Initializer = Callable[["np.random.Generator", tuple[int, ...]], Array]


def normal(generator: "np.random.Generator", shape: tuple[int, ...]) -> Array:
    values = generator.standard_normal(shape, np.float32)
    values *= 0.02
    return values


def ones(generator: "np.random.Generator", shape: tuple[int, ...]) -> Array:
    return np.ones(shape, np.float32)


def zeros(generator: "np.random.Generator", shape: tuple[int, ...]) -> Array:
    return np.zeros(shape, np.float32)


class Weight(NamedTuple):
    spec: Spec
    initialize: Initializer = normal
    trainable: bool = True
    parameters: int | None = None
    """Where not one for each element: a fused 8-bit row ends in a scale and an offset."""


class Node(NamedTuple):
    name: str
    op: Op
    operands: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Body:
    """Operators in running order. The last gives the result."""

    inputs: tuple[str, ...]
    weights: Mapping[str, Weight]
    nodes: tuple[Node, ...]
    _inferred: dict[tuple[Spec, ...], dict[str, Spec]] = field(default_factory=dict, repr=False)

    @property
    def output(self) -> str:
        return self.nodes[-1].name

    def specs(self, inputs: tuple[Spec, ...]) -> Mapping[str, Spec]:
        """Every tensor in the body, by local name, for these inputs."""
        if (specs := self._inferred.get(inputs)) is None:
            specs = dict(zip(self.inputs, inputs, strict=True))
            specs |= {name: weight.spec for name, weight in self.weights.items()}
            for node in self.nodes:
                specs[node.name] = node.op.output(*(specs[name] for name in node.operands))
            self._inferred[inputs] = specs
        return specs


class BodyBuilder:
    def __init__(self, dtype: str, *inputs: str):
        self.dtype = dtype
        self._inputs = inputs
        self._weights: dict[str, Weight] = {}
        self._nodes: list[Node] = []

    def weight(self, name: str, *shape: int, initialize: Initializer = normal) -> str:
        return self.declare(name, Weight(Spec(shape, self.dtype), initialize))

    def declare(self, name: str, weight: Weight) -> str:
        self._weights[name] = weight
        return name

    def add(self, name: str, op: Op, *operands: str) -> str:
        self._nodes.append(Node(name, op, operands))
        return name

    def build(self) -> Body:
        return Body(self._inputs, self._weights, tuple(self._nodes))


class Layer(NamedTuple):
    name: str
    body: Body
    inputs: tuple[str, ...]
    weights: tuple[str, ...]
    """The graph's names for the body's weights. A name that two layers give is a tie."""
    is_block: bool = False
    """Splits count blocks. In a graph with none, they count layers."""
    key: str = "model"
    """Where the scenario defines it, for errors."""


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


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: Mapping[str, Input]
    layers: tuple[Layer, ...]
    """In running order."""
    outputs: tuple[str, ...]
    dtype: str
    losses: tuple[Layer, ...] = ()
    """In training. Each reads a prediction and a target, and runs where the prediction is made."""
    frozen: frozenset[str] = frozenset()
    stored: Callable[[str], Array] | None = None
    """Reads a weight's value by name, where weights are not random."""
    transformer: Transformer | None = None
    """The sizes that it was built from, if it is one."""
    uneven_inputs: tuple[Mapping[str, Spec], ...] = ()
    """For each micro-batch, the inputs whose size differs between them, as sparse ones do."""
    warnings: tuple[str, ...] = ()

    @property
    def all_layers(self) -> tuple[Layer, ...]:
        return self.layers + self.losses

    def losses_on(self, *layers: Layer) -> tuple[Layer, ...]:
        """Those that read one of these layers, and so run where it does."""
        names = {layer.name for layer in layers}
        return tuple(loss for loss in self.losses if loss.inputs[0] in names)

    @cached_property
    def specs(self) -> dict[str, Spec]:
        """Each input and each layer's output, for one micro-batch."""
        specs = {name: source.spec for name, source in self.inputs.items()}
        for each in self.all_layers:
            specs[each.name] = output_spec(each, specs)
        return specs

    def specs_inside(self, layer: Layer) -> Mapping[str, Spec]:
        return layer.body.specs(tuple([self.specs[name] for name in layer.inputs]))

    @cached_property
    def weights(self) -> dict[str, Weight]:
        weights: dict[str, Weight] = {}
        for each in self.layers:
            for name, weight in zip(each.weights, each.body.weights.values(), strict=True):
                first = weights.setdefault(name, weight)
                if first is not weight and first.spec != weight.spec:
                    raise ScenarioError(
                        f"{each.name!r} needs {name!r} to be {list(weight.spec.shape)}, but "
                        f"{self.users[name][0]!r} makes it {list(first.spec.shape)}. Tied uses "
                        "must agree: change a size, or give this layer its own weight.",
                        each.key,
                    )
        return weights

    @cached_property
    def users(self) -> dict[str, list[str]]:
        """The layers that use each weight, once for each use."""
        users: dict[str, list[str]] = {}
        for each in self.layers:
            for name in each.weights:
                users.setdefault(name, []).append(each.name)
        return users

    @cached_property
    def parameters(self) -> int:
        return sum(
            weight.spec.elements if weight.parameters is None else weight.parameters
            for weight in self.weights.values()
        )

    @cached_property
    def needs_gradient(self) -> frozenset[str]:
        """The weights that train, and the layers that depend on one. Empty in inference."""
        if not self.losses:
            return frozenset()
        names = {name for name, weight in self.weights.items() if weight.trainable} - self.frozen
        for each in self.all_layers:
            if not (names.isdisjoint(each.inputs) and names.isdisjoint(each.weights)):
                names.add(each.name)
        return frozenset(names)

    def gradients_inside(self, layer: Layer) -> set[str]:
        """The local names of the tensors in a layer's body that need a gradient."""
        names = {local for local, name in bindings(layer) if name in self.needs_gradient}
        for node in layer.body.nodes:
            if not names.isdisjoint(node.operands):
                names.add(node.name)
        return names

    def likeness(self, layer: Layer) -> Hashable:
        """Equal for layers that cost the same: one body, on like inputs, trained alike."""
        inputs = tuple([self.specs[name] for name in layer.inputs])
        trained = tuple([name in self.needs_gradient for name in layer.inputs + layer.weights])
        return layer.body, inputs, trained

    @cached_property
    def block_kinds(self) -> dict[str, int]:
        """Each block's kind, by name. Kinds are numbered from 0, in the order that they appear.

        Blocks of one kind can take each other's place: they cost the same, and whichever weights
        one shares with another layer, the others use too.
        """
        numbers: dict[Hashable, int] = {}
        kinds = {}
        for block in (each for each in self.layers if each.is_block):
            shared = tuple([name if len(self.users[name]) > 1 else None for name in block.weights])
            kinds[block.name] = numbers.setdefault((self.likeness(block), shared), len(numbers))
        return kinds

    def check(self) -> None:
        """Raise now whatever is wrong with the ties or the shapes."""
        _ = self.weights, self.specs

    def for_micro_batch(self, index: int) -> Self:
        specs = self.uneven_inputs[index]
        return self.with_inputs({n: replace(self.inputs[n], spec=specs[n]) for n in specs})

    def with_inputs(self, inputs: Mapping[str, Input]) -> Self:
        return replace(self, inputs={**self.inputs, **inputs})


def bindings(layer: Layer) -> Iterator[tuple[str, str]]:
    """Pairs of a local name in the layer's body and the graph's name for that tensor."""
    local_names: Sequence[str] = (*layer.body.inputs, *layer.body.weights)
    return zip(local_names, layer.inputs + layer.weights, strict=True)


def output_spec(layer: Layer, specs: Mapping[str, Spec]) -> Spec:
    try:
        return layer.body.specs(tuple([specs[name] for name in layer.inputs]))[layer.body.output]
    except ShapeError as error:
        message = f"layer {layer.name!r}: {error} (axis 0 is the micro-batch)."
        raise ScenarioError(message, layer.key) from None
