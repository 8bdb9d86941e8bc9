"""Turning dropout off. Two runs that cut the batch differently cannot draw the same masks."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

_KINDS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_RATE = re.compile(r"dropout(_p|_prob|_rate)?$|^drop_prob$|^layerdrop$")


def turn_off() -> None:
    """Patches the operators that modules, `torch.nn.functional` and hand-written code all call."""
    for name in (*_KINDS, *(f"{kind}_" for kind in _KINDS)):
        replacement = _with_no_rate(getattr(torch, name), "p", 1)
        setattr(torch, name, replacement)
        setattr(torch._VF, name, replacement)
    functional = torch.nn.functional
    attention = functional.scaled_dot_product_attention
    functional.scaled_dot_product_attention = _with_no_rate(attention, "dropout_p", 4)


def _with_no_rate(function: Callable[..., Any], keyword: str, position: int) -> Callable[..., Any]:
    @functools.wraps(function)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            return function(*args[:position], 0.0, *args[position + 1 :], **kwargs)
        return function(*args, **{**kwargs, keyword: 0.0})

    # TorchScript cannot compile the replacement, so it is told which operator that stands for.
    torch.jit._builtins._register_builtin(replacement, f"aten::{function.__name__}")
    return replacement


def clear_rates(module: torch.nn.Module) -> None:
    """For kernels with dropout of their own: RNNs, fused attention, stochastic depth."""
    has_bare_rate = isinstance(module, torch.nn.modules.dropout._DropoutNd) or (
        type(module).__name__ == "StochasticDepth"
    )
    for name, value in vars(module).items():
        if isinstance(value, float) and (_RATE.search(name) or (name == "p" and has_bare_rate)):
            vars(module)[name] = 0.0
