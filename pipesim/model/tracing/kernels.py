"""What a recorded call launches and saves, found by running it and its backward on meta tensors."""

import math
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch.fx.experimental import _config as meta_config

from pipesim.errors import ScenarioError
from pipesim.model.tracing.calls import (
    Argument,
    AtenCall,
    Setting,
    Strided,
    Tensor,
    ViewStep,
    aten,
    tensors_in,
)
from pipesim.model.tracing.cpu import EagerMode, grouped_mm
from pipesim.ops.attention import Attention
from pipesim.ops.base import Kernel, Op, Saved
from pipesim.ops.matmul import matmul_kernel
from pipesim.ops.norms import RmsNorm
from pipesim.ops.tensors import Spec

_KINDS = {
    "reduction": "all amax amin any argmax argmin cumprod cumsum histc linalg_vector_norm "
    "logsumexp max mean min prod sort std sum topk var var_mean",
    "softmax": "_log_softmax _log_softmax_backward_data _safe_softmax _softmax "
    "_softmax_backward_data",
    "norm": "native_batch_norm native_batch_norm_backward native_group_norm "
    "native_group_norm_backward native_layer_norm native_layer_norm_backward",
    "gather": "embedding gather index index_select nll_loss_forward",
    "scatter": "_index_put_impl embedding_dense_backward index_add index_put scatter scatter_add",
    "fill": "fill full_like new_full new_ones new_zeros ones_like zero zeros_like",
    "none": "empty empty_like empty_strided new_empty new_empty_strided",
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names.split()}
_MATMULS = ("mm", "addmm", "bmm", "baddbmm", "_grouped_mm")
_ON_META: dict[str, Any] = {
    "_grouped_mm": grouped_mm,
    "_ctc_loss_backward": lambda _, log_probs, *__, **___: torch.empty_like(log_probs),
}
"""Kernels that the meta device lacks."""


class Probed(NamedTuple):
    forward: list[Kernel]
    backward: list[Kernel]
    saved: Saved


def probe(call: AtenCall, result: int, needed: tuple[bool, ...]) -> Probed:
    """`needed` marks the operands whose gradient is asked for."""
    alike = replace(call, invocation=call.invocation._replace(args=_at_start(call.invocation.args)))
    try:
        return _probe(alike, result, needed)
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        message = f"cannot trace the backward of {call.name}: {reason}."
        raise ScenarioError(message, "model") from error


def attention_result(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
    """As the fused kernels lay it out: like the queries, whose heads lie side by side."""
    if query.ndim < 4 or query.is_contiguous():
        return query.new_empty((*query.shape[:-1], value.shape[-1]))
    *batch, heads, seq = query.shape[:-1]
    return query.new_empty((*batch, seq, heads, value.shape[-1])).transpose(-2, -3)


def attention_of(
    query: Tensor, key: Tensor, value: Tensor, causal: bool, dropout: float
) -> tuple[Attention, list[Spec]]:
    """Our operator for it, and its operands as [batch, seq, width]."""
    shapes = [(1, 1, *each.shape) for each in (query, key, value)]
    batch, dtype = math.prod(shapes[0][:-3]), Strided.of(query).spec.dtype
    specs = [Spec((batch, each[-2], each[-3] * each[-1]), dtype) for each in shapes]
    causal = causal and query.shape[-2] == key.shape[-2]
    return Attention(shapes[0][-3], shapes[1][-3], causal=causal, dropout=dropout), specs


def _at_start(frozen: Any) -> Any:
    """Each step of a scan selects another index, and all cost the same."""
    if isinstance(frozen, Argument):
        return frozen._replace(views=tuple(map(_at_start, frozen.views)))
    if isinstance(frozen, ViewStep) and frozen.invocation.function is aten.select.int:
        return ViewStep(
            frozen.invocation._replace(args=(*frozen.invocation.args[:2], Setting(int, 0)))
        )
    return tuple(map(_at_start, frozen)) if type(frozen) is tuple else frozen


@lru_cache(maxsize=2**14)
def _probe(call: AtenCall, result: int, needed: tuple[bool, ...]) -> Probed:
    counter, kept = _Counter(), list[Tensor]()

    def keep(tensor: Tensor) -> Tensor:
        kept.append(tensor.detach())
        return kept[-1]

    with torch.inference_mode(False), torch.enable_grad():
        pairs = zip(call.layouts, needed, strict=True)
        leaves = [layout.empty().requires_grad_(is_needed) for layout, is_needed in pairs]
        operands = call.prepared(leaves)
        fused = _FUSED.get(call.function)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda each: each), counter:
            output = call.run(operands, fused and partial(fused, counter))[result]
        forward, counter.kernels = counter.kernels, []
        sources = [leaf for leaf in leaves if leaf.requires_grad]
        if sources and output.requires_grad:
            gradient = torch.empty_like(output)
            # The backward of `x[mask] = token` selects by the mask, at most everything.
            with counter, meta_config.patch(meta_nonzero_assume_all_nonzero=True):
                torch.autograd.grad(output, sources, gradient, allow_unused=True)
    sizes = {each.untyped_storage()._cdata: each.untyped_storage().nbytes() for each in kept}

    def is_kept(tensor: Tensor) -> bool:
        return sizes.pop(tensor.untyped_storage()._cdata, None) is not None

    keeps_output = is_kept(output)
    indices = tuple([index for index, each in enumerate(operands) if is_kept(each)])
    return Probed(forward, counter.kernels, Saved(indices, keeps_output, sum(sizes.values())))


class _Counter(EagerMode):
    def __init__(self) -> None:
        super().__init__()
        self.kernels: list[Kernel] = []

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op.overloadpacket.__name__.removesuffix("_")
        returned = _ON_META.get(name, op)(*args, **kwargs)
        read, results = tensors_in([*args, *kwargs.values()]), tensors_in(returned)
        is_view = op.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in op.tags
        if results and not is_view and any(each.numel() for each in results):
            self.kernels += _kernels(name, args, read, results)
        return returned


def _kernels(name: str, args: Any, read: list[Tensor], results: list[Tensor]) -> list[Kernel]:
    if name in _MATMULS:
        a, b = read[:2] if name == "_grouped_mm" else read[-2:]
        return [_matmul(a, b, results[0])]
    if name == "convolution":
        x, weight, *_, transposed, _, groups = args
        return [_convolution(x if transposed else results[0], weight, groups)]
    if name == "convolution_backward":
        gradient, x, weight, *_, transposed, _, groups, wanted = args
        return [_convolution(x if transposed else gradient, weight, groups)] * sum(wanted[:2])
    kind = _KIND_OF.get(name, "elementwise")
    if kind == "none":
        return []
    if kind == "fill":
        kind, read = "elementwise", []
    elif kind == "gather":  # it reads only what it gives
        read = [results[0], *read[1:]]
    elif name == "copy":
        read = read[1:]
    largest = max([*results, *read], key=torch.numel)
    if kind == "elementwise" and (name == "cat" or not _is_vectorized(read, results[0])):
        kind = "strided"
    moved_bytes = sum(map(_stored_bytes, read + results))
    kernel = Kernel(kind, largest.numel(), moved_bytes, Strided.of(largest).spec.dtype)
    if name in ("slice_backward", "select_backward"):  # zeros, and then a copy into them
        copy = Kernel("strided", read[0].numel(), 2 * _stored_bytes(read[0]), kernel.dtype)
        return [kernel._replace(kind="elementwise", moved_bytes=_stored_bytes(results[0])), copy]
    return [kernel]


def _is_vectorized(read: list[Tensor], result: Tensor) -> bool:
    """PyTorch's fast elementwise kernel takes operands of one layout, and never widens."""
    return all(
        each.shape == result.shape
        and (each.stride() == result.stride() or (each.is_contiguous() and result.is_contiguous()))
        and (each.element_size() >= result.element_size() or each.dtype == torch.bool)
        for each in read
        if each.ndim
    )


def _stored_bytes(tensor: Tensor) -> int:
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return int(math.prod(sizes) * tensor.element_size())


def _matmul(a: Tensor, b: Tensor, result: Tensor) -> Kernel:
    """In a grouped one, the groups are taken to share their axis evenly."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    batch = max(math.prod(each.shape[:-2]) for each in (a, b, result))
    if a.ndim == b.ndim < result.ndim:
        k = math.ceil(k / batch)
    elif a.ndim < b.ndim:
        m = math.ceil(m / batch)
    elif b.ndim < a.ndim:
        n = math.ceil(n / batch)
    kernel = matmul_kernel(batch, m, n, max(k, 1), Strided.of(result).spec.dtype)
    return kernel._replace(kind="matmul_transposed") if a.stride(-2) < a.stride(-1) else kernel


def _convolution(at_each_stop: Tensor, weight: Tensor, groups: int) -> Kernel:
    """An implicit matmul, which never stores its unfolded input. A depthwise one is a stream."""
    stops, spec = at_each_stop.numel() // at_each_stop.shape[1], Strided.of(at_each_stop).spec
    kernel = matmul_kernel(groups, stops, len(weight) // groups, weight[0].numel(), spec.dtype)
    moved_bytes = spec.size_bytes * (1 + groups * weight.shape[1] / len(weight))
    moved_bytes += _stored_bytes(weight)
    if groups > 1 and weight.shape[1] == 1:
        return Kernel("strided", spec.elements, moved_bytes, spec.dtype)
    return kernel._replace(moved_bytes=moved_bytes)


class _Fused(torch.autograd.Function):  # type: ignore[misc]
    """Costs what one of our operators does, where a GPU has a kernel that the meta device lacks."""

    @staticmethod
    def forward(ctx: Any, counter: _Counter, op: Op, specs: Any, make: Any, *read: Tensor) -> Any:
        output, result = op.output(*specs), make()
        counter.kernels += op.kernels(specs, output)
        saved = op.saved_for_backward(specs, output)
        statistics = torch.empty(saved.extra_bytes, dtype=torch.uint8, device="meta")
        ctx.save_for_backward(*read, statistics, *[result] * saved.output)
        ctx.costed, ctx.layouts = (counter, op, specs, output), [*map(Strided.of, read)]
        return result

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        counter, op, specs, output = ctx.costed
        counter.kernels += op.gradient_kernels(
            specs, output, ctx.needs_input_grad[4:][: len(specs)]
        )
        return None, None, None, None, *(torch.empty_like(each.empty()) for each in ctx.layouts)


def _attention(
    counter: _Counter,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: Any,
) -> Tensor:
    if attn_mask is not None and attn_mask.dtype == torch.bool:  # the kernel takes a bias
        attn_mask = attn_mask.to(query.dtype)
    op, specs = attention_of(query, key, value, is_causal, dropout_p)
    make = partial(attention_result, query, key, value)
    return _Fused.apply(counter, op, specs, make, query, key, value, *tensors_in(attn_mask))


def _rms_norm(counter: _Counter, x: Tensor, shape: Any, weight: Tensor = None, *_: Any) -> Tensor:
    width, dtype = math.prod(shape), Strided.of(x).spec.dtype
    specs = [Spec((x.numel() // width, width), dtype), Spec((width,), dtype)]
    make = partial(x.new_empty, x.shape)
    return _Fused.apply(counter, RmsNorm(), specs, make, x, *tensors_in(weight))


def _dropout(_: _Counter, x: Tensor, p: float, train: bool) -> Tensor:
    return torch.native_dropout(x, p, train)[0]


_FUSED: dict[Any, Any] = {
    aten.scaled_dot_product_attention.default: _attention,
    aten.rms_norm.default: _rms_norm,
    aten.dropout.default: _dropout,
}
