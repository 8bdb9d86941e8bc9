"""An expert layer's operators, and the loss that balances its experts.

    x -> router -> top_k -> permute -> gate, up, down of each expert -> unpermute -> + shared expert

The balancing loss pools the tokens of all layers, as transformers' does. So each block with experts
adds their load to a second, small output, which goes down the pipeline beside the activations.
"""

from collections.abc import Callable
from dataclasses import replace

from pipesim.errors import ScenarioError
from pipesim.model.building import BodyBuilder, layer
from pipesim.model.families.blocks import FfnSpec
from pipesim.model.families.moe import MoeSpec
from pipesim.model.graph import Body, Graph, Layer, Node, Weight
from pipesim.model.initializers import zeros
from pipesim.model.styles import Routed
from pipesim.ops.activations import FFN_ACTIVATIONS, Sigmoid
from pipesim.ops.combining import Add, Multiply
from pipesim.ops.experts import (
    ClampedPlusOne,
    ClampedSilu,
    GroupedLinear,
    Permute,
    TokensPerExpert,
    Unpermute,
)
from pipesim.ops.routing import BalancingLoss, ExpertLoad, RouterLinear, RoutingWeights, TopK
from pipesim.ops.tensors import Spec

AUX_LOSS, _KEY = "aux_loss", "training.aux_loss"
"""The name of the balancing loss's layer, and its key."""


def expert_layer(
    body: BodyBuilder, spec: MoeSpec, x: str, hidden: int, dense: Callable[[FfnSpec, str], str]
) -> str:
    """`dense` adds a plain feed-forward network on `x`, under a name."""
    choice, weights = _route(body, spec, x, hidden)
    before, after = ([weights], []) if spec.scales_input else ([], [weights])
    counts = body.add(
        "ffn.tokens_per_expert", TokensPerExpert(spec.experts), choice, style=Routed()
    )
    rows = body.add("ffn.permute", Permute(), x, choice, *before, style=Routed())
    rows = _experts(body, spec, rows, counts, hidden)
    routed = body.add("ffn.unpermute", Unpermute(), rows, choice, *after, style=Routed())
    if not spec.shared_width:
        return routed
    shared = dense(FfnSpec(spec.shared_width, spec.activation, False, True), "ffn.shared")
    if spec.gates_shared:
        weight = body.weight("ffn.shared_gate.weight", 1, hidden)
        gate = body.add("ffn.shared_gate", RouterLinear(), x, weight)
        gate = body.add("ffn.shared_gate.sigmoid", Sigmoid(), gate)
        shared = body.add("ffn.shared_gate.product", Multiply(), gate, shared)
    return body.add("ffn.with_shared", Add(), routed, shared)


def _route(body: BodyBuilder, spec: MoeSpec, x: str, hidden: int) -> tuple[str, str]:
    """Each token's experts, and their weights."""
    router = [body.weight("ffn.router.weight", spec.experts, hidden)]
    if spec.bias:
        router.append(body.weight("ffn.router.bias", spec.experts))
    ranked = [logits := body.add("ffn.router", RouterLinear(), x, *router)]
    if spec.correction_bias:
        buffer = Weight(Spec((spec.experts,), "fp32"), zeros, trainable=False, parameters=0)
        ranked.append(body.declare("ffn.router.e_score_correction_bias", buffer))
    choice = body.add("ffn.top_k", TopK(spec.routing), *ranked)
    return choice, body.add("ffn.routing_weights", RoutingWeights(spec.routing), logits, choice)


def _experts(body: BodyBuilder, spec: MoeSpec, rows: str, counts: str, hidden: int) -> str:
    def linear(name: str, x: str, shape: tuple[int, int], is_rowwise: bool = False) -> str:
        name = f"ffn.experts.{name}"
        operands = [x, body.weight(f"{name}.weight", spec.experts, *shape), counts]
        if spec.bias:
            operands.append(body.weight(f"{name}.bias", spec.experts, shape[0]))
        return body.add(name, GroupedLinear(is_rowwise), *operands, style=Routed())

    gate, up = (linear(name, rows, (spec.width, hidden)) for name in ("gate", "up"))
    activation = ClampedSilu(*spec.clamp) if spec.clamp else FFN_ACTIVATIONS[spec.activation]
    gate = body.add("ffn.experts.activation", activation, gate, style=Routed())
    if spec.clamp:
        up = body.add("ffn.experts.clamp", ClampedPlusOne(spec.clamp.limit), up, style=Routed())
    inner = body.add("ffn.experts.product", Multiply(), gate, up, style=Routed())
    return linear("down", inner, (hidden, spec.width), is_rowwise=True)


def routers(body: Body) -> list[Node]:
    return [node for node in body.nodes if isinstance(node.op, TopK)]


def with_balancing_loss(graph: Graph, weight: float, tokens: str) -> Graph:
    """Over the blocks' routers. `tokens` is an input, which tells the loss its samples."""
    layers: list[Layer] = []
    counting: dict[tuple[Body, int], Body] = {}
    so_far: tuple[str, ...] = ()
    for each in graph.layers:
        if each.is_block and routers(each.body):
            if (key := (each.body, len(so_far))) not in counting:
                counting[key] = _counting_load(each.body, bool(so_far))
            each = each._replace(body=counting[key], inputs=each.inputs + so_far)
            so_far = each.outputs[-1:]
        layers.append(each)
    if not so_far:
        raise ScenarioError("balances experts, and this model has none. Remove it.", _KEY)
    router = routers(next(iter(counting.values())))[0].op
    assert isinstance(router, TopK)
    body = BodyBuilder(graph.dtype, "load", "tokens")
    body.add("balancing_loss", BalancingLoss(weight, router.routing.top_k), "load", "tokens")
    loss = layer(AUX_LOSS, body.build(), *so_far, tokens, key=_KEY)
    return replace(graph, layers=tuple(layers), losses=(*graph.losses, loss))


def _counting_load(body: Body, follows_another: bool) -> Body:
    ((choice, router, (logits, *_)),) = routers(body)
    assert isinstance(router, TopK)
    nodes, inputs = [Node("ffn.load", ExpertLoad(router.routing), (logits, choice))], body.inputs
    if follows_another:
        nodes.append(Node("ffn.load.total", Add(), ("earlier_load", "ffn.load")))
        inputs += ("earlier_load",)
    outputs = (*body.outputs, nodes[-1].name)
    return replace(body, inputs=inputs, nodes=(*body.nodes, *nodes), outputs=outputs)
