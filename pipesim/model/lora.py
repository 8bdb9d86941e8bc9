"""LoRA (Hu et al., 2021), as a rewrite of the graph.

A chosen linear layer y = W x becomes y = W x + (alpha / rank) B A x, where only A and B train.
B starts at zero, so the model starts as it was. Under tensor parallelism, the matrix that faces
the sharded side is cut as W is, and the ranks exchange only the narrow A x. Each routed expert
has adapters of its own, which are stacked as the experts' weights are.
"""

from collections.abc import Iterator
from dataclasses import replace
from fnmatch import filter as matching
from functools import cache
from typing import NamedTuple

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.model.building import BodyBuilder
from pipesim.model.freezing import advice_on
from pipesim.model.graph import Body, Graph, Layer, Node, bindings
from pipesim.model.initializers import zeros
from pipesim.model.styles import Routed, Rowwise, Style
from pipesim.ops.activations import Scale
from pipesim.ops.combining import Add
from pipesim.ops.experts import GroupedLinear
from pipesim.ops.matmul import Linear
from pipesim.ops.tensors import Array
from pipesim.scenario.model import Lora

_KEY = "model.lora"
_Groups = tuple[tuple[Node, ...], ...]
"""Nodes that are one module in transformers, as those of `qkv_proj` are, share one A."""


class _Module(NamedTuple):
    name: str
    """Hugging Face's, or else our own."""
    layer: str
    nodes: tuple[Node, ...]
    is_parameter: bool = False
    """Whether the name is that of all the experts' fused weights, and so of no module."""


def is_adapter(weight: str) -> bool:
    return weight.endswith(("lora_A.weight", "lora_B.weight"))


def with_lora(graph: Graph, lora: Lora) -> Graph:
    modules = [module for layer in graph.layers for module in _linear_modules(graph, layer)]
    chosen = _targeted(modules, lora.targets) if lora.targets else _all_linear(graph, modules)
    groups_of: dict[str, _Groups] = {}
    for module in chosen:
        earlier = groups_of.get(module.layer, ())
        if not any(module.nodes[0] in nodes for nodes in earlier):
            groups_of[module.layer] = (*earlier, module.nodes)
    adapt = cache(lambda body, groups: _adapted(body, groups, lora))
    layers = []
    for layer in graph.layers:
        groups = groups_of.get(layer.name)
        layers.append(_bound(graph, layer, adapt(layer.body, groups), groups) if groups else layer)
    # Prediction layers are new, so they train with the adapters.
    frozen = {name for name in graph.weights if not (graph.family and name.startswith("mtp."))}
    base = graph.stored
    stored = (lambda name: None if is_adapter(name) else base(name)) if base else None
    return replace(graph, layers=tuple(layers), frozen=frozenset(frozen), stored=stored)


def _owner(graph: Graph, weight: str) -> str:
    """What the adapters of a weight are named after. Layers that share it share them."""
    is_tied_head = graph.family and weight == "embed.weight"
    return "head" if is_tied_head else weight.removesuffix(".weight")


def _linear_modules(graph: Graph, layer: Layer) -> Iterator[_Module]:
    """The experts come twice: fused, and then under the names that each has on the hub."""
    names, family = dict(bindings(layer)), graph.family
    fused: dict[str, tuple[Node, ...]] = {}
    apart = []
    for node in layer.body.nodes:
        if isinstance(node.op, Linear | GroupedLinear) and node.operands[1] in layer.body.weights:
            ours = f"{_owner(graph, names[node.operands[1]])}.weight"
            name = (family.parameter_name(ours) if family else ours).removesuffix(".weight")
            fused[name] = (*fused.get(name, ()), node)
            if family and (own := family.name_in_each_expert(ours)):
                apart.append(_Module(own.removesuffix(".weight"), layer.name, (node,)))
    for name, nodes in fused.items():
        yield _Module(name, layer.name, nodes, is_parameter=_is_routed(nodes[0]))
    yield from apart


def _is_routed(node: Node) -> bool:
    return isinstance(node.op, GroupedLinear)


def _all_linear(graph: Graph, modules: list[_Module]) -> list[_Module]:
    blocks = {layer.name for layer in graph.layers if layer.is_block}
    chosen = [
        module
        for module in modules
        if module.layer in blocks or not blocks
        if not (_is_routed(module.nodes[0]) or _is_router(graph, module.name))
    ]
    if not chosen:
        raise ScenarioError("the model has no linear layer to adapt. Remove it.", _KEY)
    return chosen


def _targeted(modules: list[_Module], targets: list[str]) -> list[_Module]:
    """A target is the end of a name. It means a parameter only if no module is called so."""
    dotted, chosen = [f".{module.name}" for module in modules], set()
    for index, target in enumerate(targets):
        names = set(matching(dotted, f"*.{target}"))
        if not (found := [each for each in modules if f".{each.name}" in names]):
            advice = advice_on(target, [module.name for module in modules])
            message = f"{target!r} names no linear layer. {advice}"
            raise ScenarioError(message, f"{_KEY}.targets.{index}")
        chosen.update([each for each in found if not each.is_parameter] or found)
    return [module for module in modules if module in chosen]


def _is_router(graph: Graph, module: str) -> bool:
    return graph.family is not None and module.endswith((".gate", ".router"))


def _uniform(generator: "np.random.Generator", shape: tuple[int, ...]) -> Array:
    """As `nn.Linear` starts."""
    bound: float = shape[-1] ** -0.5
    return generator.uniform(-bound, bound, shape).astype(np.float32)


def _adapted(body: Body, groups: _Groups, lora: Lora) -> Body:
    new = BodyBuilder(body.weights[groups[0][0].operands[1]].spec.dtype, *body.inputs)
    for name, weight in body.weights.items():
        new.declare(name, weight)
    first_of = {node.name: group[0].name for group in groups for node in group}
    renamed: dict[str, str] = {}
    narrow: dict[str, str] = {}

    def project(base: Node, matrix: str, x: str, style: Style | None, *shape: int) -> str:
        name, initialize = f"{base.name}.lora_{matrix}", _uniform if matrix == "A" else zeros
        weight = new.weight(f"{name}.weight", *shape, initialize=initialize)
        if _is_routed(base):
            return new.add(name, base.op, x, weight, base.operands[2], style=Routed())
        return new.add(name, Linear(), x, weight, style=style)

    for node in body.nodes:
        name, style = node.name, body.plan.get(node.name)
        operands = [renamed.get(operand, operand) for operand in node.operands]
        new.add(name, node.op, *operands, style=style)
        if name not in first_of:
            continue
        *experts, out_width, in_width = body.weights[operands[1]].spec.shape
        of_a, of_b = (style, None) if isinstance(style, Rowwise) else (None, style)
        between = style if experts else None
        if (shared := first_of[name]) not in narrow:
            x = project(node, "A", operands[0], of_a, *experts, lora.rank, in_width)
            if lora.scale != 1:
                x = new.add(f"{name}.lora_scale", Scale(lora.scale), x, style=between)
            narrow[shared] = x
        update = project(node, "B", narrow[shared], of_b, *experts, out_width, lora.rank)
        renamed[name] = new.add(f"{name}.adapted", Add(), name, update, style=between)
    return new.build(*(renamed.get(name, name) for name in body.outputs))


def _bound(graph: Graph, layer: Layer, body: Body, groups: _Groups) -> Layer:
    """The layer with its adapted body, and the graph's names for the new weights."""
    names = dict(bindings(layer))
    for node in (node for group in groups for node in group):
        owner = _owner(graph, names[node.operands[1]])
        names |= {f"{node.name}.lora_{x}.weight": f"{owner}.lora_{x}.weight" for x in "AB"}
    return layer._replace(body=body, weights=tuple([names[local] for local in body.weights]))
