"""Unfused attention, which writes its scores to memory and keeps them."""

from typing import Literal

from pipesim.cost.kernel_rules.work import Site, Work, casts, in_fp32, memory_bound
from pipesim.formats import ITEM_BYTES
from pipesim.ops.attention import Attention
from pipesim.ops.base import Kernel, Saved
from pipesim.ops.matmul import matmul_kernel
from pipesim.ops.tensors import Spec

Softmax = Literal["fused", "stepwise", "widened", "fused_if_small"]
"""One kernel that also scales and masks; a kernel for each of those; that, in fp32; or fused for
the shapes that Megatron's kernel takes, and otherwise stepwise."""

_LONGEST_FUSED = 4096


def has_odd_heads(op: Attention, site: Site) -> bool:
    """Tensor cores take 16-bit rows in eights."""
    is_narrow = ITEM_BYTES[site.output.dtype] == 2
    return is_narrow and any(width % 8 for width in op.shape(site.operands)[3:])


def unfused_attention(site: Site, own: Work, softmax: Softmax, is_odd: bool = False) -> Work:
    """The batched matmuls of odd heads run on the plain cores, at the rate of fp32."""
    op, output = site.op, site.output
    assert isinstance(op, Attention)
    batch, queries, keys, qk_width, value_width = op.shape(site.operands)
    matrices = batch * op.heads
    scores = Spec((matrices, queries, keys), output.dtype)
    if softmax == "fused_if_small":
        softmax = "fused" if _suits_fused_softmax(scores) else "stepwise"
    probs = in_fp32(scores) if softmax == "widened" else scores

    def matmul(m: int, n: int, k: int) -> Kernel:
        kernel = matmul_kernel(matrices, m, n, k, output.dtype)
        return kernel._replace(dtype="fp32") if is_odd else kernel

    forward = [matmul(queries, keys, qk_width), matmul(queries, value_width, keys)]
    forward += memory_bound("scores", probs, 2) + memory_bound("strided", output, 2)
    # The gradients of the probabilities, the values, the queries and the keys.
    backward = [matmul(queries, keys, value_width), matmul(keys, value_width, queries)]
    backward += [matmul(queries, qk_width, keys), matmul(keys, qk_width, queries)]
    backward += memory_bound("scores", probs, 3) + memory_bound("strided", output, 2, 2, 2, 2)
    saved_bytes = probs.size_bytes
    if softmax != "fused":
        forward += memory_bound("elementwise", scores, 2) + memory_bound("strided", scores, 2)
        backward += memory_bound("elementwise", scores, 2) + memory_bound("elementwise", probs, 3)
    if probs is not scores:
        widen, narrow = casts(scores)
        forward, backward = forward + widen + narrow, backward + widen + narrow
    if op.dropout:
        dropping = memory_bound("scores", scores, 2 + scores.elements / scores.size_bytes)
        forward, backward = forward + dropping, backward + dropping
        saved_bytes += scores.elements
    if op.dropout or probs is not scores:  # what multiplies the values is a tensor of its own
        saved_bytes += scores.size_bytes
    if op.kv_heads < op.heads:  # keys and values are repeated for each head, and kept that way
        forward += memory_bound("strided", output, 1, 1)
        backward += memory_bound("reduction", output, 1, 1)
        repeated = output.reshaped(batch, keys, op.heads - op.kv_heads, qk_width + value_width)
        saved_bytes += repeated.size_bytes
    return Work(
        forward,
        backward,
        saved=Saved(own.saved.operands, extra_bytes=saved_bytes),
        forward_scratch_bytes=probs.size_bytes,
        backward_scratch_bytes=probs.size_bytes * (1 if softmax == "fused" else 2),
    )


def _suits_fused_softmax(scores: Spec) -> bool:
    """After `FusedScaleMaskSoftmax.is_kernel_available`."""
    matrices, _, seq = scores.shape
    is_narrow = ITEM_BYTES[scores.dtype] == 2
    return is_narrow and 16 < seq <= _LONGEST_FUSED and seq % 4 == matrices % 4 == 0
