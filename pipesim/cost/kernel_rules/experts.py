"""An expert layer as it is run: how uneven its load is, and how its tokens are dispatched.

A step waits for the slowest rank, and must fit on the fullest, so that is the rank which is costed.
"""

from collections.abc import Mapping
from math import ceil, comb, sqrt
from statistics import NormalDist
from typing import NamedTuple

from pipesim.cost.kernel_rules.work import HOST_SYNC, Site, Work, memory_bound
from pipesim.hardware.cluster import Ring
from pipesim.model.graph import Body
from pipesim.ops.base import Kernel, Saved, streaming
from pipesim.ops.expert_parallel import (
    EXPERT_AXIS,
    GROUP_AXIS,
    Combine,
    Dispatch,
    ExchangeCounts,
    RowExchange,
)
from pipesim.ops.experts import GroupedLinear, Permute, TokensPerExpert, Unpermute
from pipesim.ops.routing import Routing, TopK
from pipesim.ops.tensors import Spec

_LAYERS_HELD = 8
"""Assumed for a rank. Each layer has another busiest rank, so their memory evens out."""


def _popularity_spread(experts: int, has_bias: bool) -> float:
    """The relative deviation between the loads of a trained router's experts.

    A few broad experts are all about as popular, and many narrow ones are not. This gives 5% for
    Mixtral's 8 and 48% for Qwen3's 128, on which learned routing cost 4% and 9 to 25% of a step.
    A bias that steers the choice, as DeepSeek-V3's does, is assumed to hold it to 15%.
    """
    return min(experts / 160, 0.15 if has_bias else 0.48)


def busiest_load(rows: int, experts: int, top_k: int, ranks: int, has_bias: bool = False) -> float:
    """The most that one of the ranks gets from a learned router, over the mean of `rows`."""
    spread = _popularity_spread(experts, has_bias)
    variance = (spread**2 * ranks / experts + 1 / rows) * (1 - 1 / ranks)
    # Blom's estimate of the largest of so many normal draws.
    deviations = NormalDist().inv_cdf((ranks - 3 / 8) / (ranks + 1 / 4))
    return min(1 + deviations * sqrt(variance), ranks, experts / top_k)


def under_routing(
    body: Body, specs: Mapping[str, Spec], routing: str, for_memory: bool = False
) -> Mapping[str, Spec]:
    """The body's tensors, with as many rows at the experts as `runtime.routing` gives."""
    if routing == "balanced" or not (router := router_of(body)):
        return specs
    experts = next(op.experts for _, op, _ in body.nodes if isinstance(op, TokensPerExpert))
    has_bias = any(isinstance(op, TopK) and len(read) > 1 for _, op, read in body.nodes)
    loaded, permuted = dict(specs), None
    for name, op, operands in body.nodes:
        if permuted is None and not isinstance(op, Permute):
            continue
        if isinstance(op, Unpermute):
            break
        spec = op.output(*[loaded[each] for each in operands])
        if isinstance(op, Permute):
            rows = experts * ceil(spec.rows / experts) if routing == "padded" else spec.rows
            spec = permuted = spec.reshaped(rows, spec.shape[-1])
        elif isinstance(op, Dispatch) and routing == "learned":
            load = busiest_load(spec.rows, experts, router.top_k, op.expert_ranks, has_bias)
            load = 1 + (load - 1) / sqrt(_LAYERS_HELD) if for_memory else load
            spec = spec.reshaped(ceil(spec.rows * load), spec.shape[-1])
        elif isinstance(op, Combine) and permuted:
            spec = permuted
        loaded[name] = spec
    return loaded


def router_of(body: Body) -> Routing | None:
    return next((op.routing for _, op, _ in body.nodes if isinstance(op, TopK)), None)


class ExpertKernels(NamedTuple):
    """The keys of `runtime` that decide what an expert layer launches."""

    routing: str = "balanced"
    expert_dispatch: str = "all-to-all"
    grouped_gemm: bool = True


def exchange(site: Site, own: Work, kernels: ExpertKernels, router: Routing) -> Work:
    """Sending tokens to their experts or back, as `runtime.expert_dispatch` has it."""
    op, (routing, dispatch, _) = site.op, kernels
    if isinstance(op, ExchangeCounts):  # with a fixed capacity they are known
        return Work() if routing == "padded" else own
    assert isinstance(op, RowExchange)
    sides = (site.operands[0], site.output)
    at_home, at_experts = sides if isinstance(op, Dispatch) else sides[::-1]
    if dispatch == "all-gather":
        return _all_gather_dispatch(site, op, at_home, at_experts, router.top_k)
    # Rows arrive by sender, and are then sorted by expert. DeepEP permutes only on arrival.
    is_sorted = dispatch == "deepep" or site.operands[1].elements == op.expert_ranks
    sorting = [] if is_sorted else memory_bound("scatter", at_experts, 2)
    forward, backward = own.forward, own.input_grad
    if dispatch == "deepep":
        shape = (router.top_k, router.groups, router.top_groups)
        forward, backward = (
            [k._replace(kind="deepep", shape=shape) if k.axis == EXPERT_AXIS else k for k in each]
            for each in (forward, backward)
        )
    return _work(site, [*forward, *sorting], [*backward, *sorting], at_experts.size_bytes)


def _all_gather_dispatch(
    site: Site, op: RowExchange, at_home: Spec, at_experts: Spec, top_k: int
) -> Work:
    """Every rank gathers all tokens of its group and picks its own; the results are scattered."""
    gathered = at_home.reshaped(op.ranks * at_home.rows // top_k, at_home.shape[-1])
    picking = memory_bound("gather", at_experts, 2)
    out = [streaming("all_gather", 0, gathered)._replace(axis=GROUP_AXIS), *picking]
    back = [*memory_bound("elementwise", gathered, 1), *picking]
    back.append(streaming("reduce_scatter", 0, gathered)._replace(axis=GROUP_AXIS))
    forward, backward = (out, back) if isinstance(op, Dispatch) else (back, out)
    return _work(site, forward, backward, gathered.size_bytes)


def _work(site: Site, forward: list[Kernel], backward: list[Kernel], scratch_bytes: int) -> Work:
    backward = backward if site.of_inputs[0] else []
    return Work(forward, backward, (), Saved(), scratch_bytes, scratch_bytes)


def waiting_for_counts(own: Work, body: Body, specs: Mapping[str, Spec]) -> Work:
    """Without a fixed capacity, the host must read the experts' row counts before it can launch
    their matmuls. So the device runs dry, and no CUDA graph can reach across."""
    weight = next(node.operands[1] for node in body.nodes if isinstance(node.op, GroupedLinear))
    sync = Kernel(HOST_SYNC, 0, 0, "fp32", specs[weight].shape[:1])
    return own._replace(forward=[*own.forward, sync])


def dispatch_time_s(kernel: Kernel, ring: Ring) -> float:
    """DeepEP sends a token once to each node that has one of its experts, and there once to each
    such rank. A plain all-to-all sends it once for each expert."""
    if kernel.kind != "deepep":
        return ring.time_s(kernel.kind, kernel.moved_bytes)
    top_k, groups, top_groups = kernel.shape
    token_bytes = kernel.moved_bytes / top_k
    ranks, nodes = (
        _places_reached(places, top_k, groups, top_groups) for places in (ring.members, ring.nodes)
    )
    wire_s = ring.all_to_all_wire_s(token_bytes * ranks, token_bytes * nodes)
    return ring.with_start_s(wire_s)


def _places_reached(places: int, top_k: int, groups: int, top_groups: int) -> float:
    """The mean number of nodes, or of ranks, among which one token's experts lie."""
    if places >= groups:
        open_places = places * top_groups / groups
    else:  # a place is closed to the token if all of its groups are
        elsewhere = groups - groups // places
        open_places = places * (1 - comb(elsewhere, top_groups) / comb(groups, top_groups))
    open_places = max(1.0, open_places)
    return open_places * (1 - (1 - 1 / open_places) ** top_k)
