"""What recomputing a part of a layer repeats on the device, and what it lets go."""

from collections.abc import Set
from typing import NamedTuple

from pipesim.cost.lowering import Lowered
from pipesim.cost.profiles import Profile
from pipesim.model.graph import Graph, Layer
from pipesim.model.recompute import Recompute
from pipesim.ops.collectives import RegionOutput
from pipesim.ops.experts import GroupedLinear
from pipesim.ops.matmul import Linear

_ENDS_MATMUL = (Linear, GroupedLinear, RegionOutput)


def dropped_nodes(recompute: Recompute, graph: Graph, layer: Layer, profile: Profile) -> set[str]:
    """The nodes that keep nothing from the forward pass, not even their results.

    `core_attn` is not among them: its result stays, so `lower` sees to it.
    """
    if recompute.policy == "selective" and profile.keeps_only_matmuls and graph.recomputes(layer):
        kept = {name for name, op, _ in layer.body.nodes if isinstance(op, _ENDS_MATMUL)}
        by_module = {node.name for node in recompute.nodes(graph, layer)}
        return {node.name for node in layer.body.nodes} - (kept - by_module) - {*layer.body.outputs}
    others = recompute._replace(modules=recompute.modules - {"core_attn"})
    return {node.name for node in others.nodes(graph, layer)}


class Repeats(NamedTuple):
    nodes: Set[str] = frozenset()
    """Those whose forward kernels run again."""
    is_hooked: bool = False
    """Whether hooks intercept every saved tensor, which slows the host."""


def repeats(lowered: Lowered, dropped: Set[str], profile: Profile) -> Repeats:
    """Early stopping skips the nodes after the last saved tensor."""
    if not dropped:
        return Repeats()
    names = list(lowered.work)
    while profile.non_reentrant_checkpoint and len(names) > 1:
        saved = lowered.work[names[-1]].saved
        if saved.output or saved.extra_bytes:
            break
        names.pop()
        if saved.operands:  # they are saved before the kernel would run
            break
    is_hooked = profile.non_reentrant_checkpoint and not profile.is_torch_compiled
    return Repeats(dropped & set(names), is_hooked)
