"""Recorded calls as operators of the graph. PyTorch computes them, and autograd their gradients."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from pipesim.formats import NARROW_FORMATS
from pipesim.model.tracing.calls import AtenCall, Strided, Tensor, aten, looked_at
from pipesim.model.tracing.cpu import computing, from_array, to_array, widened
from pipesim.model.tracing.kernels import Probed, attention_of, probe
from pipesim.model.tracing.values import TracedTensor
from pipesim.ops.attention import Attention, AttentionShape
from pipesim.ops.base import Context, Gradients, Kernel, Op, Saved, Wanted
from pipesim.ops.tensors import Array, Spec

_PLAIN = (
    "add addmm bmm cat clone contiguous copy cumsum div exp gelu layer_norm linear matmul mean mul "
    "neg pow relu reshape rsqrt sigmoid silu softmax sub sum tanh"
)


class _Tape(NamedTuple):
    result: Tensor
    leaves: list[Tensor]
    precision: Any


@dataclass(frozen=True, kw_only=True)
class TracedOp(Op):
    """One result of one call. Its shapes are those of the trace."""

    call: AtenCall
    result: int
    layout: Strided
    constants: tuple[TracedTensor | None, ...]
    """For each of the call's operands. The graph supplies those that are None."""
    flows: tuple[bool, ...]
    """For each of them, whether a gradient can reach it."""
    reads_weight: bool
    launches: bool = True
    """Not where an earlier operator of the graph gave another result of the same call."""

    @property
    def name(self) -> str:
        return self.call.name

    @property
    def is_random(self) -> bool:
        return self.call.is_random

    @property
    def is_module_call(self) -> bool:
        """Arithmetic between submodules costs the host only its launches."""
        return self.reads_weight or isinstance(self, Attention)

    @property
    def is_rounded(self) -> bool:
        return self.layout.spec.dtype in NARROW_FORMATS

    def output(self, *operands: Spec) -> Spec:
        return self.layout.spec

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        leaves = [*map(from_array, operands)]
        # What comes of integers alone is in fp64 until it meets a float of the run.
        is_single = any(each.dtype == torch.float32 for each in leaves)
        precision = torch.float32 if is_single else torch.float64
        tensors = [each and each.constant(precision) for each in self.constants]
        with torch.inference_mode(False), torch.set_grad_enabled(context.training):
            for index, leaf in zip(self._supplied, leaves, strict=True):
                leaf.requires_grad_(context.training and self.flows[index])
                tensors[index] = _as_recorded(widened(leaf, precision), self.call.layouts[index])
            prepared = self.call.prepared(tensors)
            with computing(precision, context) if self._needs_mode else nullcontext():
                result = self.call.run(prepared)[self.result]
            result = torch.view_as_real(result.resolve_conj()) if result.is_complex() else result
        return to_array(result), _Tape(result, leaves, precision)

    def backward(self, gradient: Array, saved: _Tape, wanted: Wanted) -> Gradients:
        result, leaves, precision = saved
        asked = [n for n, leaf in enumerate(leaves) if wanted[n] and leaf.requires_grad]
        gradients: list[Array | None] = [None] * len(leaves)
        if asked and result.requires_grad:
            seed = from_array(gradient).to(result.dtype).reshape(result.shape)
            sources = [leaves[index] for index in asked]
            with computing(precision) if self._needs_mode else nullcontext():
                # The graph is kept, for the other half of a split backward.
                found = torch.autograd.grad(result, sources, seed, True, allow_unused=True)
            for index, each in zip(asked, found, strict=True):
                if each is not None:
                    gradients[index] = np.asarray(to_array(each.to_dense()), order="C")
        return gradients

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return list(self._probed([False] * len(operands)).forward) if self.launches else []

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        return list(self._probed(wanted).backward)

    def saved_for_backward(self, operands: Sequence[Spec], output: Spec) -> Saved:
        return self.saved_for_gradients(operands, output, [True] * len(operands))

    def saved_for_gradients(self, operands: Sequence[Spec], output: Spec, wanted: Wanted) -> Saved:
        saved = self._probed(wanted).saved
        own = tuple([n for n, index in enumerate(self._supplied) if index in saved.operands])
        return saved._replace(operands=own)

    @cached_property
    def _needs_mode(self) -> bool:
        """Most calls follow their operands' format by themselves, and are quicker left alone."""
        args, kwargs = self.call.invocation.arguments(lambda slot: slot)
        states_format = any(
            isinstance(x, torch.dtype | torch.device) for x in (*args, *kwargs.values())
        )
        is_plain = self.call.name in _PLAIN.split() and all(x.is_inexact for x in self.call.layouts)
        return states_format or not is_plain

    @cached_property
    def _supplied(self) -> list[int]:
        return [index for index, constant in enumerate(self.constants) if constant is None]

    def _probed(self, wanted: Wanted) -> Probed:
        asked = {
            index for index, is_wanted in zip(self._supplied, wanted, strict=True) if is_wanted
        }
        needed = tuple([flows and index in asked for index, flows in enumerate(self.flows)])
        return probe(self.call, self.result, needed)


@dataclass(frozen=True, kw_only=True)
class TracedAttention(TracedOp, Attention):
    """As an `Attention`, it follows `runtime.attention` and selective recompute."""

    sizes: AttentionShape

    def shape(self, operands: Sequence[Spec]) -> AttentionShape:
        return self.sizes


def operator_for(value: TracedTensor, launches: bool) -> TracedOp:
    call = value.call
    assert call
    settings: dict[str, Any] = {
        "call": call,
        "result": value.result,
        "layout": value.layout,
        "constants": tuple([None if each.origin else each for each in value.operands]),
        "flows": tuple([value.differentiable and each.differentiable for each in value.operands]),
        "reads_weight": any(each.is_weight for each in value.operands),
        "launches": launches,
    }
    if call.function is not aten.scaled_dot_product_attention.default:
        return TracedOp(**settings)
    slots = [call.setting(name) for name in ("query", "key", "value")]
    query, key, values = (looked_at(call.layouts[n].empty(), views, {}) for n, views in slots)
    op, specs = attention_of(query, key, values, *map(call.setting, ("is_causal", "dropout_p")))
    return TracedAttention(**vars(op), sizes=op.shape(specs), **settings)


def _as_recorded(tensor: Tensor, layout: Strided) -> Tensor:
    if layout.dtype.is_complex:
        return torch.view_as_complex(tensor.contiguous())
    return tensor if tensor.shape == layout.shape else tensor.reshape(layout.shape)
