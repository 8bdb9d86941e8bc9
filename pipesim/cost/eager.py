"""PyTorch's eager kernels, and the chains of them that Hugging Face's models are written in."""

from pipesim.cost.work import Site, Work, casts, in_fp32, sweeps
from pipesim.ops.base import SavedForBackward
from pipesim.ops.tensors import Spec


def embedding(site: Site, own: Work) -> Work:
    """The gradient is a whole table, zeroed first. Its rows are sorted and summed in fp32."""
    if site.op.sparse_gradient_rows(site.operands) is not None:
        return own
    indices, table = site.operands[:2]
    zeroing = sweeps("elementwise", table, 1) + sweeps("elementwise", indices, *[2] * 16)
    summing = sweeps("scatter", in_fp32(site.output), 3)
    return own._replace(weight_grad=[*zeroing, *summing, *own.weight_grad])


def cross_entropy(site: Site, own: Work) -> Work:
    """A log-softmax that reads its input three times, and a one-hot gradient."""
    logits, targets = site.operands[:2]
    picking = sweeps("elementwise", targets, 2)
    return Work(
        forward=sweeps("elementwise", logits, 4) + picking,
        input_grad=picking + sweeps("elementwise", logits, 1, 4),
        kept=SavedForBackward(operands=(1,), extra_bytes=logits.size_bytes),
        backward_scratch_bytes=logits.size_bytes,
    )


def widened_cross_entropy(site: Site, own: Work) -> Work:
    """Hugging Face's causal models cast the logits to fp32 first."""
    logits, wide = site.operands[0], in_fp32(site.operands[0])
    widen, narrow = casts(logits)
    work = cross_entropy(site._replace(operands=[wide, *site.operands[1:]]), own)
    return work._replace(
        forward=[*widen, *work.forward],
        input_grad=[*work.input_grad, *narrow],
        forward_scratch_bytes=wide.size_bytes * len(widen),
        backward_scratch_bytes=2 * wide.size_bytes - logits.size_bytes,
    )


def rms_norm(site: Site, own: Work) -> Work:
    """`weight * (x * rsqrt(x.pow(2).mean() + epsilon)).to(dtype)`, with x in fp32."""
    x, wide = site.output, in_fp32(site.output)
    rows = Spec((x.rows,), wide.dtype)
    widen, narrow = casts(x)
    both_ways = widen + narrow + sweeps("reduction", wide, 1) + sweeps("strided", x, 2)
    both_ways += sweeps("strided", wide, 2) + sweeps("elementwise", rows, 2, 2)
    of_square = sweeps("strided", wide, 1) + sweeps("elementwise", wide, 3, 2, 2, 3, 3)
    return Work(
        forward=both_ways + sweeps("elementwise", wide, 2),
        input_grad=both_ways + sweeps("elementwise", rows, 3) + of_square,
        weight_grad=sweeps("elementwise", x, 3) + sweeps("reduction", x, 1),
        kept=SavedForBackward(extra_bytes=wide.size_bytes + x.size_bytes + rows.size_bytes),
        forward_scratch_bytes=wide.size_bytes,
        backward_scratch_bytes=4 * wide.size_bytes,
    )


def gelu_tanh(site: Site, own: Work) -> Work:
    """`0.5 * x * (1 + tanh(a * (x + b * x.pow(3))))`. It keeps x, both factors and the tanh."""
    x = site.output
    return Work(
        forward=sweeps("elementwise", x, 2, 2, 2, 3, 2, 2, 2, 3),
        input_grad=sweeps("elementwise", x, 3, 3, 3, 2, 2, 2, 2, 3, 2, 3, 3),
        kept=SavedForBackward(operands=(0,), extra_bytes=3 * x.size_bytes),
        backward_scratch_bytes=x.size_bytes,
    )


def rotary(site: Site, own: Work) -> Work:
    """`x * cos + cat(-x[half:], x[:half]) * sin`, on a transposed view."""
    x = site.output
    half = Spec((x.elements // 2,), x.dtype)
    return own._replace(
        forward=sweeps("strided", x, 2, 2, 2, 3) + sweeps("strided", half, 2),
        input_grad=sweeps("strided", x, 2, 2, 3, 2)
        + sweeps("strided", half, 2, 2, 2)
        + sweeps("elementwise", x, 1, 1, 3),
        forward_scratch_bytes=2 * x.size_bytes,
        backward_scratch_bytes=2 * x.size_bytes,
    )


def packed_attention(site: Site, own: Work) -> Work:
    """Where queries, keys and values are one tensor, their gradients are joined again."""
    if len(site.operands) > 1:
        return own
    return own._replace(input_grad=[*own.input_grad, *sweeps("strided", site.operands[0], 2)])
