"""Which of a layer's operators run again in its backward pass. Costs and numerics both ask."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple, Self

from pipesim.model.graph import Body, Graph, Layer, Node
from pipesim.ops.attention import Attention
from pipesim.ops.collectives import ReduceScatterToSequenceRegion
from pipesim.ops.experts import GroupedLinear
from pipesim.ops.matmul import Linear
from pipesim.scenario.training import Training

_AROUND_FFN = ("ffn.norm", "ffn.output_norm", "ffn.dropout", "ffn.residual", "ffn.load")
_BY_NAME = {
    "layernorm": ("attention.norm", "ffn.norm"),
    "moe_act": ("ffn.experts.activation", "ffn.experts.clamp", "ffn.experts.product"),
    "mla_up_proj": ("attention.[qkv]_up*", "attention.q", "attention.[qk].*"),
}


class Recompute(NamedTuple):
    policy: str = "none"
    modules: frozenset[str] = frozenset()
    """What `selective` repeats, by Megatron's names."""

    @classmethod
    def of(cls, training: Training | None) -> Self:
        if training is None:
            return cls()
        if training.recompute == "selective":
            return cls("selective", frozenset(training.recompute_modules))
        return cls(training.recompute)

    def nodes(self, graph: Graph, layer: Layer) -> list[Node]:
        """The operators that run again, in running order."""
        body = layer.body
        if self.policy == "selective":
            again = {node.name for each in self.modules for node in module_nodes(body, each)}
            return [node for node in body.nodes if node.name in again]
        if self.policy == "none" or not graph.recomputes(layer):
            return []
        return list(body.nodes if self.policy == "full" else _selective_op(body))


def module_nodes(body: Body, module: str) -> Sequence[Node]:
    """The operators of one of Megatron's modules. Empty where the layer has no such module."""
    nodes = body.nodes
    if module == "core_attn":
        return [node for node in nodes if node.op.kind is Attention]
    if module in ("mlp", "moe"):
        if any(isinstance(node.op, GroupedLinear) for node in nodes) != (module == "moe"):
            return []
        inner = (node for node in nodes if not node.name.startswith(_AROUND_FFN))
        return [node for node in inner if node.name.startswith("ffn.")]
    if module == "mla_up_proj" and all(node.name != "attention.k_up" for node in nodes):
        return []
    return [x for x in nodes if any(fnmatchcase(x.name, each) for each in _BY_NAME[module])]


def _selective_op(body: Body) -> Iterator[Node]:
    """torchtitan keeps attention, reduce-scatters, and the first, third, fifth... plain matmul."""
    matmuls = 0
    for node in body.nodes:
        if isinstance(node.op, Linear):
            matmuls += 1
            if matmuls % 2 == 0:
                yield node
        elif not (node.op.kind is Attention or isinstance(node.op, ReduceScatterToSequenceRegion)):
            yield node
