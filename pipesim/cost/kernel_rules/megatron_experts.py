"""What Megatron and Transformer Engine launch for an expert layer, beyond its arithmetic."""

from pipesim.cost.kernel_rules.work import Rule, Site, Work, in_fp32, memory_bound, per_expert
from pipesim.ops.base import Op, Saved
from pipesim.ops.experts import GroupedLinear, Permute, Unpermute
from pipesim.ops.routing import RoutingWeights

_ROUTER_KERNELS = 40, 16
"""In forward and in backward: PyTorch's calls for the scores, the top k, the balancing loss, and
the dispatcher's maps and counts. Each passes over a score for every token and expert."""


def _router(site: Site, own: Work) -> Work:
    scores = in_fp32(site.operands[0])
    forward, backward = (memory_bound("softmax", scores, *[2] * n) for n in _ROUTER_KERNELS)
    return own._replace(forward=forward, input_grad=backward)


def _grouped_linear(site: Site, own: Work) -> Work:
    """One call launches cuBLAS for each expert, on several streams so that they fill the device."""
    assert isinstance(site.op, GroupedLinear)
    if not site.op.is_grouped:
        return own
    more = per_expert(site.operands[1].shape[0])
    forward, input_grad, weight_grad = ([*kernels, *more] for kernels in own[:3])
    return own._replace(forward=forward, input_grad=input_grad, weight_grad=weight_grad)


def _permutation(site: Site, own: Work) -> Work:
    """It walks a map of tokens by experts, which is slower than a copy."""
    forward, input_grad = ([each._replace(kind="scatter") for each in some] for some in own[:2])
    return own._replace(forward=forward, input_grad=input_grad)


def _unpermute(site: Site, own: Work) -> Work:
    """The routing weights are applied within the experts, so their result is not saved."""
    if 0 in own.saved.operands:
        own = own._replace(saved=Saved(own.saved.operands[1:]))
    return _permutation(site, own)


RULES: dict[type[Op], Rule] = {
    RoutingWeights: _router,
    GroupedLinear: _grouped_linear,
    Permute: _permutation,
    Unpermute: _unpermute,
}
