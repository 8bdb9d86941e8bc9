"""From a layer's operators to the kernels that a framework launches for them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Set
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pipesim.cost.kernel_rules.context_exchange import context_attention
from pipesim.cost.kernel_rules.experts import ExpertKernels, exchange, router_of, waiting_for_counts
from pipesim.cost.kernel_rules.fp8 import Fp8, as_saved, in_fp8
from pipesim.cost.kernel_rules.unfused_attention import has_odd_heads, unfused_attention
from pipesim.cost.kernel_rules.work import Site, Work, memory_bound, own_work
from pipesim.cost.profiles import Profile
from pipesim.formats import ITEM_BYTES
from pipesim.model.graph import Body, Node
from pipesim.ops.attention import Attention
from pipesim.ops.base import Op, Saved
from pipesim.ops.collectives import RegionInput
from pipesim.ops.expert_parallel import ExpertExchange
from pipesim.ops.experts import GroupedLinear, TokensPerExpert
from pipesim.ops.matmul import Linear
from pipesim.ops.ring_attention import RingAttention
from pipesim.ops.tensors import Spec


class Settings(NamedTuple):
    profile: Profile
    stores_scores: bool
    """Attention is unfused."""
    recomputes_scores: bool
    """Megatron's `core_attn` recompute."""
    gradient_formats: Mapping[str, str]
    """For weights whose gradients add up in another format than their own."""
    context_exchange: str = "ring"
    experts: ExpertKernels = ExpertKernels()
    fp8: Fp8 | None = None


class Lowered(NamedTuple):
    """One layer's body, for one set of inputs."""

    body: Body
    specs: Mapping[str, Spec]
    trained: Set[str]
    """The local names that need a gradient."""
    work: Mapping[str, Work]
    """By node."""


def lower(body: Body, specs: Mapping[str, Spec], trained: Set[str], settings: Settings) -> Lowered:
    readers: defaultdict[str, list[Op]] = defaultdict(list)
    for node in body.nodes:
        for name in node.operands:
            readers[name].append(node.op)
    merged = _merged_matmuls(body, trained) if settings.profile.merges_projections else {}
    reads_counts = settings.profile.is_eager and settings.experts.routing != "padded"
    gradients_so_far: Counter[str] = Counter()
    work = {}
    for node in body.nodes:
        site = _site(node, body, specs, trained, readers[node.name])
        group = merged.get(node.name, [node])
        if node is not group[0]:
            work[node.name] = Work()
            continue
        if len(group) > 1:
            site = _widened(site, sum(specs[each.name].shape[-1] for each in group))
        if isinstance(site.op, GroupedLinear):
            site = site._replace(op=replace(site.op, is_grouped=settings.experts.grouped_gemm))
        own = _work_at(site, settings)
        if isinstance(site.op, ExpertExchange) and (router := router_of(body)):
            own = exchange(site, own, settings.experts, router)
        if isinstance(site.op, TokensPerExpert) and reads_counts:
            own = waiting_for_counts(own, body, specs)
        for name, is_wanted in zip(node.operands, site.of_inputs, strict=True):
            if is_wanted and gradients_so_far[name]:  # a tensor that is read twice
                summing = memory_bound("elementwise", specs[name], 3)
                own = own._replace(input_grad=[*own.input_grad, *summing])
            gradients_so_far[name] += is_wanted
        work[node.name] = own
    for name in work.keys() - trained:
        work[name] = work[name]._replace(saved=Saved())
    return Lowered(body, as_saved(body, specs, settings.fp8), trained, work)


def _site(
    node: Node, body: Body, specs: Mapping[str, Spec], trained: Set[str], readers: list[Op]
) -> Site:
    of_inputs = [name in trained and name not in body.weights for name in node.operands]
    of_weights = [name in trained and name in body.weights for name in node.operands]
    operands = [specs[name] for name in node.operands]
    source = next((each.op for each in body.nodes if each.name in node.operands[:1]), None)
    return Site(node.op, operands, specs[node.name], of_inputs, of_weights, readers, source)


def _merged_matmuls(body: Body, trained: Set[str]) -> dict[str, list[Node]]:
    """For each linear node, all that read the same input, and train or are frozen as it is."""
    by_input: defaultdict[tuple[str, bool], list[Node]] = defaultdict(list)
    for node in body.nodes:
        if type(node.op) in (Linear, GroupedLinear):
            by_input[node.operands[0], node.operands[1] in trained].append(node)
    return {node.name: group for group in by_input.values() for node in group}


def _widened(site: Site, width: int) -> Site:
    """The one matmul that stands for a merged group, whose outputs are that wide together."""
    (x, *others), dim = site.operands, int(isinstance(site.op, GroupedLinear))  # experts come first
    wide = (
        each.reshaped(*each.shape[:dim], width, *each.shape[dim + 1 :]) if each.is_float else each
        for each in others
    )
    return site._replace(
        operands=[x, *wide],
        output=site.output.reshaped(*site.output.shape[:-1], width),
    )


def _framework_work(site: Site, settings: Settings) -> Work:
    op, profile, work = site.op, settings.profile, own_work(site)
    if isinstance(op, Attention):
        is_odd = profile.is_eager and has_odd_heads(op, site)
        if settings.stores_scores or (is_odd and not profile.pads_heads):
            return unfused_attention(site, work, profile.softmax, is_odd)
    rule = profile.rules.get(op.kind)
    return rule(site, work) if rule else work


def _work_at(site: Site, settings: Settings) -> Work:
    op, plain = site.op, partial(_framework_work, settings=settings)
    if isinstance(op, RingAttention):
        work = context_attention(site, settings.context_exchange, plain, not settings.stores_scores)
    else:
        work = plain(site)
    if settings.fp8:
        work = in_fp8(site, work, settings.fp8)
    if op.kind is Attention and settings.recomputes_scores:
        work = work._replace(
            input_grad=[*work.forward, *work.input_grad],
            saved=Saved(work.saved.operands),
            forward_scratch_bytes=work.forward_scratch_bytes + work.saved.extra_bytes,
            backward_scratch_bytes=work.backward_scratch_bytes + work.saved.extra_bytes,
        )
    if isinstance(op, RegionInput) and settings.profile.gathers_inputs_again:
        work = work._replace(input_grad=[*work.forward, *work.input_grad], is_rebuilt=True)
    if isinstance(op, Linear | GroupedLinear) and not site.of_weights[1]:
        work = work._replace(saved=Saved())  # only that gradient needs the input
    if not any(site.of_inputs):
        work = work._replace(input_grad=())
    if not any(site.of_weights):
        return work._replace(weight_grad=())
    return _accumulating(site, work, settings)


def _accumulating(site: Site, work: Work, settings: Settings) -> Work:
    """Add each weight's gradient to the sum over micro-batches."""
    profile, kernels, scratch_bytes = settings.profile, list(work.weight_grad), 0
    sparse_table = (
        site.operands[1] if site.op.sparse_gradient_rows(site.operands) is not None else None
    )
    for weight, is_wanted in zip(site.operands, site.of_weights, strict=True):
        if not is_wanted or weight is sparse_table:
            continue
        summed = settings.gradient_formats.get(weight.dtype, weight.dtype)
        passes = 1 + 2 * ITEM_BYTES[summed] / ITEM_BYTES[weight.dtype]
        # The weight gradient's matmuls are the first of the kernels.
        matmuls = sum(each.kind == "matmul_transposed" for each in kernels)
        if profile.fuses_accumulation and matmuls and weight is site.operands[1]:
            moved_bytes = kernels[0].moved_bytes + (passes - 2) * weight.size_bytes / matmuls
            kernels[:matmuls] = [kernels[0]._replace(moved_bytes=moved_bytes)] * matmuls
        elif profile.is_eager:  # autograd hands over a whole tensor
            kernels += memory_bound("accumulate", weight, passes)
            scratch_bytes += weight.size_bytes
    return work._replace(
        weight_grad=kernels, backward_scratch_bytes=work.backward_scratch_bytes + scratch_bytes
    )
