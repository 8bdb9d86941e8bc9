"""PyTorch's eager kernels, and the chains of them that Hugging Face's models are written in."""

from pipesim.cost.kernel_rules.work import Site, Work, casts, in_fp32, memory_bound
from pipesim.ops.base import Kernel, Saved
from pipesim.ops.rotary import Rotary
from pipesim.ops.tensors import Spec

_TENSORS_MOVED = {
    "zero": 1,
    **dict.fromkeys(("add.Scalar", "mul.Scalar", "pow", "rsqrt", "tanh"), 2),
    **dict.fromkeys(("add", "mul", "tanh_backward"), 3),
}
"""By each of ATen's elementwise kernels: its tensor operands and its result."""


def _aten(over: Spec, names: str) -> list[Kernel]:
    return memory_bound("elementwise", over, *(_TENSORS_MOVED[name] for name in names.split()))


def embedding(site: Site, own: Work) -> Work:
    """The gradient is a whole table, zeroed first. Its rows are sorted and summed in fp32."""
    if site.op.sparse_gradient_rows(site.operands) is not None:
        return own
    indices, table = site.operands[:2]
    zeroing = _aten(table, "zero") + memory_bound("elementwise", indices, *[2] * 16)
    summing = memory_bound("scatter", in_fp32(site.output), 3)
    return own._replace(weight_grad=[*zeroing, *summing, *own.weight_grad])


def cross_entropy(site: Site, own: Work) -> Work:
    """A log-softmax that reads its input three times, and a one-hot gradient."""
    logits, targets = site.operands[:2]
    picking = memory_bound("elementwise", targets, 2)
    return Work(
        forward=memory_bound("elementwise", logits, 4) + picking,
        input_grad=picking + memory_bound("elementwise", logits, 1, 4),
        saved=Saved(operands=(1,), extra_bytes=logits.size_bytes),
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
    both_ways = widen + narrow + memory_bound("reduction", wide, 1) + memory_bound("strided", x, 2)
    both_ways += memory_bound("strided", wide, 2) + _aten(rows, "add.Scalar rsqrt")
    of_square = memory_bound("strided", wide, 1) + _aten(wide, "mul pow mul.Scalar mul add")
    return Work(
        forward=both_ways + _aten(wide, "pow"),
        input_grad=both_ways + _aten(rows, "mul") + of_square,
        weight_grad=_aten(x, "mul") + memory_bound("reduction", x, 1),
        saved=Saved(extra_bytes=wide.size_bytes + x.size_bytes + rows.size_bytes),
        forward_scratch_bytes=wide.size_bytes,
        backward_scratch_bytes=4 * wide.size_bytes,
    )


def gelu_tanh(site: Site, own: Work) -> Work:
    """`0.5 * x * (1 + tanh(a * (x + b * x.pow(3))))`. It saves x, both factors and the tanh."""
    x = site.output
    return Work(
        forward=_aten(x, "mul.Scalar pow mul.Scalar add mul.Scalar tanh add.Scalar mul"),
        input_grad=_aten(x, "mul mul tanh_backward mul.Scalar mul.Scalar")
        + _aten(x, "pow mul.Scalar mul mul.Scalar add add"),
        saved=Saved(operands=(0,), extra_bytes=3 * x.size_bytes),
        backward_scratch_bytes=x.size_bytes,
    )


def rotary(site: Site, own: Work) -> Work:
    """`x * cos + cat(-x[half:], x[:half]) * sin`, on a transposed view."""
    assert isinstance(site.op, Rotary)
    x = site.op.turned(site.output)
    joining = [] if x == site.output else memory_bound("strided", site.output, 2)
    half = Spec((x.elements // 2,), x.dtype)
    return own._replace(
        forward=memory_bound("strided", x, 2, 2, 2, 3) + memory_bound("strided", half, 2) + joining,
        input_grad=memory_bound("strided", x, 2, 2, 3, 2)
        + memory_bound("strided", half, 2, 2, 2)
        + _aten(x, "zero zero add")
        + joining,
        forward_scratch_bytes=2 * x.size_bytes,
        backward_scratch_bytes=2 * x.size_bytes,
    )


def packed_attention(site: Site, own: Work) -> Work:
    """Where queries, keys and values are one tensor, their gradients are joined again."""
    if len(site.operands) > 1:
        return own
    return own._replace(input_grad=[*own.input_grad, *memory_bound("strided", site.operands[0], 2)])
