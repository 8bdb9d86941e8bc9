"""The graph.

A layer is what a stage holds: it reads named tensors and gives one or more. The first has the
layer's own name, and any other is called `<layer>:<position>`. What a layer computes is its
body, a few operators wired by local names. Identical blocks share one body, so whatever is worked
out for a body is worked out once.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pipesim.errors import ScenarioError
from pipesim.model.families import FAMILIES
from pipesim.model.families.base import Family
from pipesim.model.families.blocks import Sizes
from pipesim.model.initializers import Initializer, normal
from pipesim.model.inputs import Input
from pipesim.model.styles import Style
from pipesim.ops.base import Op, ShapeError
from pipesim.ops.experts import GroupedLinear
from pipesim.ops.tensors import Array, Spec

if TYPE_CHECKING:
    from pipesim.model.tracing.source import Traced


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
    """Operators in running order."""

    inputs: tuple[str, ...]
    weights: Mapping[str, Weight]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    """The nodes whose results leave the layer."""
    plan: Mapping[str, Style] = field(default_factory=dict)
    """By node, how tensor parallelism cuts its weights."""
    _inferred: dict[tuple[Spec, ...], dict[str, Spec]] = field(
        default_factory=dict, init=False, repr=False
    )

    def specs(self, inputs: tuple[Spec, ...]) -> Mapping[str, Spec]:
        """Every tensor in the body, by local name, for these inputs."""
        if (specs := self._inferred.get(inputs)) is None:
            specs = dict(zip(self.inputs, inputs, strict=True))
            specs |= {name: weight.spec for name, weight in self.weights.items()}
            for node in self.nodes:
                specs[node.name] = node.op.output(*(specs[name] for name in node.operands))
            self._inferred[inputs] = specs
        return specs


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

    @property
    def outputs(self) -> tuple[str, ...]:
        """The graph's names for the body's outputs."""
        if len(self.body.outputs) == 1:
            return (self.name,)
        return (self.name, *(f"{self.name}:{n}" for n in range(1, len(self.body.outputs))))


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
    stored: Callable[[str], Array | None] | None = None
    """Reads a weight's value by name, where weights are not random. None if that one is."""
    transformer: Sizes | None = None
    """The sizes that a family built it from, for whoever reports, exports or shrinks them."""
    uneven_inputs: tuple[Mapping[str, Spec], ...] = ()
    """For each micro-batch, the inputs whose size differs between them, as sparse ones do."""
    warnings: tuple[str, ...] = ()
    traced: "Traced | None" = None
    """The PyTorch module that it was recorded from."""

    @property
    def all_layers(self) -> tuple[Layer, ...]:
        return self.layers + self.losses

    @property
    def targets(self) -> list[str]:
        """The inputs that only losses read."""
        read = {name for layer in self.layers for name in layer.inputs}
        return [loss.inputs[1] for loss in self.losses if loss.inputs[1] not in read]

    @property
    def family(self) -> Family | None:
        return FAMILIES[self.transformer.family] if self.transformer else None

    def other_names(self, weight: str) -> list[str]:
        """What transformers calls the weight: a tied table has two names."""
        if not (family := self.family):
            return []
        if weight == "embed.weight" and "head" in self.users[weight]:
            return [*map(family.parameter_name, (weight, "head.weight"))]
        kind, _, inside = weight.partition(".")
        if kind == "mtp" and self.transformer and "projection" in family.modules["block"].children:
            index, _, inside = inside.partition(".")  # such checkpoints have it as a further block
            weight = f"block.{self.transformer.layers + int(index)}.{inside}"
        return [family.parameter_name(weight)]

    @cached_property
    def bodies(self) -> tuple[Body, ...]:
        """Each distinct body, once."""
        return tuple(dict.fromkeys([layer.body for layer in self.layers]))

    @property
    def is_shardable(self) -> bool:
        """Whether it has a plan for tensor parallelism."""
        return any(body.plan for body in self.bodies)

    @cached_property
    def expert_weights(self) -> frozenset[str]:
        """The routed experts' weights. Each is a stack with a matrix for every expert."""
        own = {
            body: {x for _, op, xs in body.nodes if isinstance(op, GroupedLinear) for x in xs}
            for body in self.bodies
        }
        return frozenset(
            name
            for each in self.layers
            if own[each.body]
            for local, name in zip(each.body.weights, each.weights, strict=True)
            if local in own[each.body]
        )

    @cached_property
    def has_sparse_gradients(self) -> bool:
        """Whether some lookup gives its table a gradient for only the rows that it read."""
        for layer in {each.body: each for each in self.layers}.values():
            specs = self.specs_inside(layer)
            for _, op, operands in layer.body.nodes:
                if op.sparse_gradient_rows([specs[name] for name in operands]) is not None:
                    return True
        return False

    @cached_property
    def shards(self) -> dict[Hashable, Any]:
        """Where `parallel.shard` remembers its results for this graph."""
        return {}

    @cached_property
    def producers(self) -> dict[str, Layer]:
        """The layer that gives each tensor."""
        return {name: layer for layer in self.all_layers for name in layer.outputs}

    def losses_on(self, *layers: Layer) -> tuple[Layer, ...]:
        """Those that read one of these layers, and so run where it does."""
        names = {name for layer in layers for name in layer.outputs}
        return tuple(loss for loss in self.losses if loss.inputs[0] in names)

    @cached_property
    def specs(self) -> dict[str, Spec]:
        """Each input and each layer's outputs, for one micro-batch."""
        specs = {name: source.spec for name, source in self.inputs.items()}
        for each in self.all_layers:
            specs |= output_specs(each, specs)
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
        """The weights that train, and the outputs that depend on one. Empty in inference."""
        if not self.losses:
            return frozenset()
        names = {name for name, weight in self.weights.items() if weight.trainable} - self.frozen
        for each in self.all_layers:
            if len(each.body.outputs) > 1:
                inside = _reached(each, names)
                names.update(name for local, name in output_bindings(each) if local in inside)
            elif not (names.isdisjoint(each.inputs) and names.isdisjoint(each.weights)):
                names.add(each.name)
        return frozenset(names)

    def is_trained(self, layer: Layer) -> bool:
        """Whether it has a backward pass."""
        return not self.needs_gradient.isdisjoint(layer.outputs)

    def recomputes(self, layer: Layer) -> bool:
        """Whether `recompute: full` runs it again. That takes blocks or, with none, all layers."""
        is_unit = layer.is_block if self._has_blocks else layer not in self.losses
        return is_unit and self.is_trained(layer)

    @cached_property
    def _has_blocks(self) -> bool:
        return any(layer.is_block for layer in self.layers)

    def gradients_inside(self, layer: Layer) -> set[str]:
        """The local names of the tensors in a layer's body that need a gradient."""
        return _reached(layer, self.needs_gradient)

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

    def with_bodies(self, rewrite: Callable[[Body], Body]) -> Self:
        """With each distinct body rewritten once, and so without the stored weights."""
        bodies = {body: rewrite(body) for body in self.bodies}
        layers = tuple([layer._replace(body=bodies[layer.body]) for layer in self.layers])
        return replace(self, layers=layers, stored=None)

    def with_inputs(self, inputs: Mapping[str, Input]) -> Self:
        return replace(self, inputs={**self.inputs, **inputs})


def bindings(layer: Layer) -> Iterator[tuple[str, str]]:
    """Pairs of a local name in the layer's body and the graph's name for that tensor."""
    local_names: Sequence[str] = (*layer.body.inputs, *layer.body.weights)
    return zip(local_names, layer.inputs + layer.weights, strict=True)


def output_bindings(layer: Layer) -> Iterator[tuple[str, str]]:
    return zip(layer.body.outputs, layer.outputs, strict=True)


def _reached(layer: Layer, tensors: Set[str]) -> set[str]:
    """The local names of all in the layer that is, or depends on, one of the graph's `tensors`."""
    names = {local for local, name in bindings(layer) if name in tensors}
    for node in layer.body.nodes:
        if not names.isdisjoint(node.operands):
            names.add(node.name)
    return names


def output_specs(layer: Layer, specs: Mapping[str, Spec]) -> dict[str, Spec]:
    try:
        inside = layer.body.specs(tuple([specs[name] for name in layer.inputs]))
    except ShapeError as error:
        message = f"layer {layer.name!r}: {error} (axis 0 is the micro-batch)."
        raise ScenarioError(message, layer.key) from None
    return {name: inside[local] for local, name in output_bindings(layer)}
