"""What Megatron and Transformer Engine launch for experts and for latent attention."""

from pipesim.cost.kernel_rules.work import Rule, Site, Work, in_fp32, memory_bound, per_expert
from pipesim.ops.base import Kernel, Op, Saved
from pipesim.ops.combining import AppendToHeads
from pipesim.ops.experts import GroupedLinear, Permute, Unpermute
from pipesim.ops.routing import RoutingWeights
from pipesim.ops.tensors import Spec

_ROUTER_KERNELS = 40, 16
"""In forward and in backward: PyTorch's calls for the scores, the top k, the balancing loss, and
the dispatcher's maps and counts. Each passes over a score for every token and expert."""
_ATOMIC_COPIES = 3
"""Assumed: adding a value atomically takes as long as this many strided copies of it."""


def _router(site: Site, own: Work) -> Work:
    scores = in_fp32(site.operands[0])
    forward, backward = (memory_bound("softmax", scores, *[2] * n) for n in _ROUTER_KERNELS)
    return own._replace(forward=forward, input_grad=backward)


def _grouped_linear(site: Site, own: Work) -> Work:
    """One call launches cuBLAS for each expert, on several streams so that they fill the device.
    Without `grouped_gemm` each is a call of its own besides."""
    more = per_expert(site.operands[1].shape[0])
    forward, input_grad, weight_grad = ([*kernels, *more] for kernels in own[:3])
    return own._replace(forward=forward, input_grad=input_grad, weight_grad=weight_grad)


def _fused_permutation(site: Site, own: Work) -> Work:
    """It walks a map of tokens by experts, which is slower than a copy."""
    forward, input_grad = ([each._replace(kind="scatter") for each in some] for some in own[:2])
    return own._replace(forward=forward, input_grad=input_grad, saved=_saved(site, own))


def _permutation(site: Site, own: Work) -> Work:
    """`index_select` one way, and `scatter_add_` into zeros the other."""
    is_out, sides = isinstance(site.op, Permute), (site.operands[0], site.output)
    tokens, rows = sides if is_out else sides[::-1]
    out = memory_bound("strided", rows, 2)
    back = [*memory_bound("elementwise", tokens, 1), _atomic_sum(rows)]
    forward, input_grad = (out, back) if is_out else (back, out)
    return own._replace(forward=forward, input_grad=input_grad, saved=_saved(site, own))


def _atomic_sum(rows: Spec) -> Kernel:
    return Kernel("strided", _ATOMIC_COPIES * rows.elements, 3 * rows.size_bytes, rows.dtype)


def _saved(site: Site, own: Work) -> Saved:
    """The routing weights are applied within the experts, so their result is not saved."""
    is_result = isinstance(site.op, Unpermute) and 0 in own.saved.operands
    return Saved(own.saved.operands[1:]) if is_result else own.saved


def _fused_latent_heads(site: Site, own: Work) -> Work:
    """The kernel that joins the keys also copies the values out of the same projection."""
    values = memory_bound("elementwise", site.operands[0], 2)
    return own._replace(forward=[*own.forward, *values], input_grad=[*own.input_grad, *values])


def _latent_heads(site: Site, own: Work) -> Work:
    """Heads are split, eager kernels apply RoPE to their ends, and `torch.cat` joins them."""
    keys, values = site.output, site.operands[0]
    ends = keys.reshaped(keys.elements - values.elements)
    copies = memory_bound("strided", keys, 2, 2) + memory_bound("strided", values, 2)
    rope = memory_bound("strided", ends, 2, 2, 2, 2, 3)
    return own._replace(forward=copies + rope, input_grad=copies + rope + rope[:2])


PLAIN: dict[type[Op], Rule] = {
    RoutingWeights: _router,
    GroupedLinear: _grouped_linear,
    Permute: _permutation,
    Unpermute: _permutation,
    AppendToHeads: _latent_heads,
}
"""Megatron's defaults."""
FUSED: dict[type[Op], Rule] = {
    Permute: _fused_permutation,
    Unpermute: _fused_permutation,
    AppendToHeads: _fused_latent_heads,
}
"""`moe_permute_fusion` and `apply_rope_fusion`, which the recipes that use DeepEP turn on."""
