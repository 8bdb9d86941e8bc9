"""Expert parallelism: an expert layer as a rank along the `ep` and `etp` axes runs it.

    permute -> dispatch -> gate, up, down of the rank's own experts -> combine -> unpermute

Each device of a pipeline rank routes tokens that no other has. So an expert's replicas are not a
dense weight's: they are all the devices that hold the same part of it, along `edp`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from pipesim.errors import ScenarioError
from pipesim.model.divisors import require_divisor
from pipesim.model.graph import Body, Graph, Node, bindings
from pipesim.ops.collectives import ReduceFromRegion
from pipesim.ops.expert_parallel import (
    EXPERT_AXIS,
    GROUP_AXIS,
    TENSOR_AXIS,
    Combine,
    Dispatch,
    ExchangeCounts,
    GatherFeatures,
    ReduceScatterFeatures,
)
from pipesim.ops.experts import GroupedLinear, Permute, TokensPerExpert, Unpermute
from pipesim.ops.routing import ExpertLoad
from pipesim.parallel import context
from pipesim.parallel.mesh import Mesh
from pipesim.parallel.placements import REPLICATE, Placements, Shard

KEYS = {EXPERT_AXIS: "parallel.expert", TENSOR_AXIS: "parallel.expert_tensor"}


def check_experts(graph: Graph, mesh: Mesh) -> None:
    for axis, key in KEYS.items():
        if mesh.size(axis) > 1 and not graph.expert_weights:
            raise ScenarioError("spreads experts, and this model has none. Set it to 1.", key)
    for body in graph.bodies:
        for name, placements in _placements(body, mesh).items():
            for axis, placement in placements.items():
                if isinstance(placement, Shard):
                    size = body.weights[name].spec.shape[placement.dim]
                    width = "the adapters' rank" if ".lora_" in name else "an expert's width"
                    what = "experts" if axis == EXPERT_AXIS else width
                    require_divisor(mesh.size(axis), size, what, KEYS[axis])


def expert_placements(graph: Graph, mesh: Mesh) -> dict[str, Placements]:
    """How each routed weight is placed. Each names the `ep` axis, which marks it as routed."""
    by_body = {body: _placements(body, mesh) for body in graph.bodies}
    return {
        name: by_body[layer.body][local]
        for layer in graph.layers
        for local, name in bindings(layer)
        if local in by_body[layer.body]
    }


def shard_experts(local: Graph, mesh: Mesh) -> Graph:
    """`local` is what the tensor and context ranks have made of the model."""
    if not local.expert_weights or mesh.size(GROUP_AXIS, context.AXIS) == 1:
        return local
    return local.with_bodies(lambda body: _shard_body(body, mesh))


def _placements(body: Body, mesh: Mesh) -> Mapping[str, Placements]:
    """By local name. An expert's tensor ranks share its inner width."""
    found: dict[str, Placements] = {}
    for _, op, operands in body.nodes:
        if isinstance(op, GroupedLinear):
            _, weight, _, *bias = operands
            found[weight] = _cut(mesh, 2 if op.is_rowwise else 1)
            found |= dict.fromkeys(bias, _cut(mesh, None if op.is_rowwise else 1))
    return found


def _cut(mesh: Mesh, inner_dim: int | None) -> Placements:
    by_expert = {EXPERT_AXIS: Shard(0) if mesh.size(EXPERT_AXIS) > 1 else REPLICATE}
    if inner_dim is None or mesh.size(TENSOR_AXIS) == 1:
        return by_expert
    return {**by_expert, TENSOR_AXIS: Shard(inner_dim)}


def _shard_body(body: Body, mesh: Mesh) -> Body:
    weights = dict(body.weights)
    for name, placements in _placements(body, mesh).items():
        for axis, placement in placements.items():
            if isinstance(placement, Shard):
                spec = placement.local_spec(weights[name].spec, mesh.size(axis))
                weights[name] = weights[name]._replace(spec=spec)
    nodes = tuple(_with_exchanges(body, mesh)) if mesh.size(GROUP_AXIS) > 1 else body.nodes
    if mesh.size(context.AXIS) > 1:
        nodes = tuple(each for node in nodes for each in _load_of_all_tokens(node, mesh))
    return replace(body, weights=weights, nodes=nodes)


def _with_exchanges(body: Body, mesh: Mesh) -> Iterator[Node]:
    group = GROUP_AXIS, mesh.size(GROUP_AXIS), mesh.size(TENSOR_AXIS)
    arrived: dict[str, str] = {}
    """What the rank's own experts read in place of a tensor about the rank's own tokens."""
    counts = ""
    for name, op, operands in body.nodes:
        scope = name.partition(".")[0]
        if isinstance(op, GroupedLinear):
            operands = tuple(arrived.get(each, each) for each in operands)
            if name.endswith(".lora_B") and (ranks := mesh.size(TENSOR_AXIS)) > 1:
                # A and B are both cut as the expert's matrix is, so neither has a copy to sum.
                exchange = ReduceScatterFeatures if op.is_rowwise else GatherFeatures
                yield Node(f"{name}.input", exchange(TENSOR_AXIS, ranks), operands[:1])
                operands = (f"{name}.input", *operands[1:])
            op = replace(op, summed_over=TENSOR_AXIS) if op.is_rowwise else op
        elif isinstance(op, Unpermute):
            yield Node(f"{scope}.combine", Combine(*group), (operands[0], counts))
            operands = (f"{scope}.combine", *operands[1:])
        yield Node(name, op, operands)
        if isinstance(op, TokensPerExpert):
            counts, arrived[name] = name, f"{scope}.exchange_counts"
            yield Node(arrived[name], ExchangeCounts(*group), (name,))
        elif isinstance(op, Permute):
            arrived[name] = f"{scope}.dispatch"
            yield Node(arrived[name], Dispatch(*group), (name, counts))


def _load_of_all_tokens(node: Node, mesh: Mesh) -> list[Node]:
    """The balancing loss is over whole samples, of which a context rank has a part."""
    if not isinstance(node.op, ExpertLoad):
        return [node]
    own = node._replace(name=f"{node.name}.own_tokens")
    total = ReduceFromRegion(context.AXIS, mesh.size(context.AXIS))
    return [own, Node(node.name, total, (own.name,))]
