"""The factor that clipping puts on the gradients. It would hide any other factor on all of them."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch

from .owners import caller_with
from .tensors import dot, flat, unobserved

_FUNCTIONS = (
    ("torch.nn.utils", "clip_grad_norm_"),
    ("torch.nn.utils", "clip_grads_with_norm_"),
    ("deepspeed.runtime.engine", "clip_grad_norm_"),
    ("megatron.core.optimizer.optimizer", "clip_grad_by_total_norm_fp32"),
)
_watched: set[tuple[str, str]] = set()


def watch(on_clipped: Callable[[float], None]) -> None:
    """Wraps the clipping functions of the frameworks that have been imported so far."""
    for module, name in set(_FUNCTIONS) - _watched:
        if clip := getattr(sys.modules.get(module), name, None):
            setattr(sys.modules[module], name, _measuring(clip, on_clipped))
            _watched.add((module, name))


def factor_under_zero() -> float | None:
    """DeepSpeed's ZeRO and bf16 optimizers clip as they unscale, but keep the norm."""
    zero = caller_with("update_lp_params") or caller_with("get_fp32_grad_partitions")
    norm, limit = (
        float(getattr(zero, key, None) or 0) for key in ("_global_grad_norm", "clip_grad")
    )
    return limit / (norm + 1e-6) if 0 < limit < norm < math.inf else None


def _measuring(clip: Callable[..., Any], on_clipped: Callable[[float], None]) -> Callable[..., Any]:
    """Measures the factor on one local gradient: a DTensor's total norm takes a collective."""

    @functools.wraps(clip)
    def measured(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        weights = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        norms = ((each, _gradient_norm(each)) for each in weights if each.grad is not None)
        witness, before = next((pair for pair in norms if pair[1]), (None, 0.0))
        result = clip(weights, *args, **kwargs)
        if witness is not None and 0 < (after := _gradient_norm(witness)) < before:
            on_clipped(after / before)
        return result

    return measured


def _gradient_norm(weight: torch.Tensor) -> float:
    with unobserved():
        values = flat(weight.grad)
        return math.sqrt(dot(values, values))
