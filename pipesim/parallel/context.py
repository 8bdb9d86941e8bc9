"""Context parallelism: the graph as a rank along the `cp` axis runs it.

The host gives each rank its own tokens of every sample, and they stay there from the embedding to
the loss. Only attention needs other ranks' tokens. An operator that depends on a token's position,
or draws a mask, learns which tokens it has from its `Context`.
"""

from dataclasses import replace
from math import lcm

from pipesim.errors import ScenarioError
from pipesim.model.divisors import IndivisibleError, divisors, require_divisor
from pipesim.model.graph import Body, Graph
from pipesim.ops.attention import Attention
from pipesim.ops.collectives import SEQUENCE_DIM
from pipesim.ops.ring_attention import RingAttention
from pipesim.ops.tensors import Spec
from pipesim.parallel.mesh import Mesh
from pipesim.parallel.placements import Shard

AXIS, KEY = "cp", "parallel.context"
BY_TOKEN = Shard(SEQUENCE_DIM, is_balanced=True)


def sequence_length(graph: Graph) -> int:
    """The length of a transformer's first input, which is its tokens."""
    return next(iter(graph.inputs.values())).spec.shape[SEQUENCE_DIM]


def has_tokens(whole: Spec, graph: Graph) -> bool:
    """Whether an input or an activation of the unsharded graph has a part for each token."""
    return whole.shape[SEQUENCE_DIM:][:1] == (sequence_length(graph),)


def check_context(graph: Graph, mesh: Mesh) -> None:
    if not graph.transformer:
        message = "only a transformer's sequence can be shared. Set it to 1, and use data."
        raise ScenarioError(message, KEY)
    seq, ranks = sequence_length(graph), mesh.size(AXIS)
    parts, reason = 2, "Each takes two equal runs of the sequence"
    if mesh.sequence_parallel:
        parts = lcm(parts, mesh.size("tp"))
        reason += f", and shares them among {mesh.size('tp')} tensor ranks"
    if seq % (step := parts * ranks):
        lengths = [str(each) for each in (seq // step * step, -(-seq // step) * step) if each]
        raise IndivisibleError.of(
            f"{ranks} ranks cannot share batch.seq = {seq}. {reason}. The nearest degrees that "
            f"work: {{}}. The nearest lengths: {', '.join(lengths)}.",
            ranks,
            [1] if seq % parts else divisors(seq // parts),
            KEY,
        )


def check_exchange(local: Graph, exchange: str) -> None:
    """An all-to-all shares out the heads that `local`, one rank's graph, has left."""
    if exchange != "all-to-all":
        return
    name = "the heads of a tensor rank, which `context_exchange: all-to-all` shares"
    for body in local.bodies:
        for node in body.nodes:
            if isinstance(node.op, RingAttention):
                require_divisor(node.op.ranks, node.op.core.heads, name, KEY)


def shard_context(local: Graph, whole: Graph, mesh: Mesh) -> Graph:
    """`local` is what the tensor ranks have made of `whole`."""
    ranks = mesh.size(AXIS)
    inputs = {
        name: replace(each, spec=BY_TOKEN.local_spec(each.spec, ranks))
        if has_tokens(whole.specs[name], whole)
        else each
        for name, each in local.inputs.items()
    }
    return local.with_inputs(inputs).with_bodies(lambda body: _with_rings(body, ranks))


def _with_rings(body: Body, ranks: int) -> Body:
    nodes = (
        node._replace(op=RingAttention(AXIS, ranks, node.op))
        if isinstance(node.op, Attention)
        else node
        for node in body.nodes
    )
    return replace(body, nodes=tuple(nodes))
