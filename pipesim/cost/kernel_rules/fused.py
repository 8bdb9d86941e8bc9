"""Megatron-LM's kernels, and Transformer Engine's."""

from pipesim.cost.kernel_rules.work import Rule, Site, Work, casts, in_fp32, memory_bound
from pipesim.ops.activations import FFN_ACTIVATIONS, Dropout
from pipesim.ops.base import Op, Saved
from pipesim.ops.combining import Add, Multiply


def activation(site: Site, own: Work) -> Work:
    """Before a gate's product, it runs inside that product's kernels."""
    if any(isinstance(reader, Multiply) for reader in site.readers):
        return Work(saved=own.saved if not own.saved.output else Saved(), is_rebuilt=True)
    return own


def gate(site: Site, own: Work) -> Work:
    """One kernel reads the gradient and both halves, and writes both of their gradients."""
    return own._replace(input_grad=memory_bound("elementwise", site.output, 5))


def dropout(site: Site, own: Work) -> Work:
    """Before a residual sum, it runs inside that sum's kernel."""
    return own._replace(forward=()) if any(isinstance(each, Add) for each in site.readers) else own


POINTWISE: dict[type[Op], Rule] = {
    **{type(op): activation for op in FFN_ACTIVATIONS.values()},
    Multiply: gate,
    Dropout: dropout,
}
"""The chains that Megatron fuses by hand, and that a compiler finds by itself."""


def cross_entropy(site: Site, own: Work) -> Work:
    """Over a sharded vocabulary: in fp32, one step at a time, leaving the softmax in place."""
    logits, wide = site.operands[0], in_fp32(site.operands[0])
    widen, narrow = casts(logits)
    softmax = memory_bound("reduction", wide, 1, 1) + memory_bound("strided", wide, 2, 2)
    softmax += memory_bound("elementwise", wide, 2)
    return Work(
        forward=widen + softmax,
        input_grad=memory_bound("strided", wide, 2) + narrow,
        saved=Saved(operands=(1,), extra_bytes=wide.size_bytes),
    )


def cross_entropy_in_place(site: Site, own: Work) -> Work:
    """Transformer Engine overwrites the logits with their gradient during the forward pass."""
    logits = site.operands[0]
    return own._replace(
        forward=memory_bound("softmax", logits, 1, 2),
        input_grad=memory_bound("elementwise", logits, 2),
        backward_scratch_bytes=-logits.size_bytes,
    )
