"""LoRA (Hu et al., 2021), as a rewrite of the graph.

A chosen linear layer y = W x becomes y = W x + (alpha / rank) B A x, where only A and B train.
B starts at zero, so the model starts as it was. Under tensor parallelism, the matrix that faces
the sharded side is cut as W is, and the ranks exchange only the narrow A x.
"""

from collections.abc import Set
from dataclasses import replace
from functools import cache

import numpy as np

from pipesim.errors import ScenarioError, suggest
from pipesim.model.graph import Body, BodyBuilder, Graph, Layer, Node, bindings, zeros
from pipesim.model.styles import Rowwise, Style
from pipesim.ops.activations import Scale
from pipesim.ops.combining import Add
from pipesim.ops.matmul import Linear
from pipesim.ops.tensors import Array
from pipesim.scenario.model import Lora

_KEY = "model.lora"
_Groups = tuple[tuple[Node, ...], ...]
"""Nodes that are one module in transformers, as those of `qkv_proj` are, share one A."""


def is_adapter(weight: str) -> bool:
    return weight.endswith(("lora_A.weight", "lora_B.weight"))


def with_lora(graph: Graph, lora: Lora) -> Graph:
    modules = {layer.name: _linear_modules(graph, layer) for layer in graph.layers}
    chosen = _chosen(graph, modules, lora)
    adapt = cache(lambda body, groups: _adapted(body, groups, lora))
    layers = []
    for layer in graph.layers:
        groups = tuple(nodes for name, nodes in modules[layer.name].items() if name in chosen)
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


def _linear_modules(graph: Graph, layer: Layer) -> dict[str, tuple[Node, ...]]:
    """By Hugging Face's name for the module, or else by our own."""
    names, family = dict(bindings(layer)), graph.family
    modules: dict[str, tuple[Node, ...]] = {}
    for node in layer.body.nodes:
        if isinstance(node.op, Linear) and node.operands[1] in layer.body.weights:
            name = f"{_owner(graph, names[node.operands[1]])}.weight"
            name = (family.parameter_name(name) if family else name).removesuffix(".weight")
            modules[name] = (*modules.get(name, ()), node)
    return modules


def _chosen(graph: Graph, modules: dict[str, dict[str, tuple[Node, ...]]], lora: Lora) -> Set[str]:
    if lora.targets is None:
        blocks = [layer for layer in graph.layers if layer.is_block] or graph.layers
        chosen = {name for layer in blocks for name in modules[layer.name]}
        if not (chosen := {name for name in chosen if not _is_router(graph, name)}):
            raise ScenarioError("the model has no linear layer to adapt. Remove it.", _KEY)
        return chosen
    names, chosen = [name for each in modules.values() for name in each], set()
    for index, target in enumerate(lora.targets):
        if not (found := [name for name in names if f".{name}".endswith(f".{target}")]):
            last_parts = dict.fromkeys(name.rpartition(".")[2] for name in names)
            message = f"{target!r} names no linear layer. {suggest(target, last_parts)}"
            if graph.transformer and graph.transformer.experts:
                message += " Routed experts take no adapters."
            raise ScenarioError(message, f"{_KEY}.targets.{index}")
        chosen.update(found)
    return chosen


def _is_router(graph: Graph, module: str) -> bool:
    return graph.family is not None and module.endswith((".gate", ".router"))


def _uniform(generator: "np.random.Generator", shape: tuple[int, ...]) -> Array:
    """As `nn.Linear` starts."""
    bound: float = shape[1] ** -0.5
    return generator.uniform(-bound, bound, shape).astype(np.float32)


def _adapted(body: Body, groups: _Groups, lora: Lora) -> Body:
    new = BodyBuilder(body.weights[groups[0][0].operands[1]].spec.dtype, *body.inputs)
    for name, weight in body.weights.items():
        new.declare(name, weight)
    first_of = {node.name: group[0].name for group in groups for node in group}
    renamed: dict[str, str] = {}
    narrow: dict[str, str] = {}

    def project(name: str, x: str, style: Style | None, *shape: int) -> str:
        initialize = _uniform if name.endswith("A") else zeros
        weight = new.weight(f"{name}.weight", *shape, initialize=initialize)
        return new.add(name, Linear(), x, weight, style=style)

    for node in body.nodes:
        name, style = node.name, body.plan.get(node.name)
        operands = [renamed.get(operand, operand) for operand in node.operands]
        new.add(name, node.op, *operands, style=style)
        if name not in first_of:
            continue
        out_width, in_width = body.weights[operands[1]].spec.shape
        of_a, of_b = (style, None) if isinstance(style, Rowwise) else (None, style)
        if (shared := first_of[name]) not in narrow:
            x = project(f"{name}.lora_A", operands[0], of_a, lora.rank, in_width)
            if lora.scale != 1:
                x = new.add(f"{name}.lora_scale", Scale(lora.scale), x)
            narrow[shared] = x
        update = project(f"{name}.lora_B", narrow[shared], of_b, out_width, lora.rank)
        renamed[name] = new.add(f"{name}.adapted", Add(), name, update)
    return new.build(*(renamed.get(name, name) for name in body.outputs))


def _bound(graph: Graph, layer: Layer, body: Body, groups: _Groups) -> Layer:
    """The layer with its adapted body, and the graph's names for the new weights."""
    names = dict(bindings(layer))
    for node in (node for group in groups for node in group):
        owner = _owner(graph, names[node.operands[1]])
        names |= {f"{node.name}.lora_{x}.weight": f"{owner}.lora_{x}.weight" for x in "AB"}
    return layer._replace(body=body, weights=tuple([names[local] for local in body.weights]))
