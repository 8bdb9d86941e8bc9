"""Connecting the recorder to PyTorch: by its global hooks, and by patches where it has none."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from . import clipping, dropout
from .recorder import Recorder


@functools.cache
def _recorder_of(pid: int) -> Recorder:
    return Recorder()


def _recorder() -> Recorder:
    """A forked rank starts with one of its own."""
    return _recorder_of(os.getpid())


def install() -> None:
    dropout.turn_off()
    _watch_clipping()
    modules = torch.nn.modules.module
    modules.register_module_forward_pre_hook(lambda module, _: _recorder().before_forward(module))
    modules.register_module_forward_hook(
        lambda *call: _recorder().after_forward(*call), always_call=True
    )
    optimizers.register_optimizer_step_pre_hook(
        lambda optimizer, args, kwargs: _recorder().before_update(
            optimizer, any(map(callable, [*args[1:], kwargs.get("closure")]))
        )
    )
    optimizers.register_optimizer_step_post_hook(
        lambda optimizer, *_: _recorder().after_update(optimizer)
    )
    _watch_what_has_no_hook()
    _recorder().announce()


def _watch_clipping() -> None:
    clipping.watch(lambda factor: _recorder().on_clipped(factor))


def _watch_what_has_no_hook() -> None:
    """The making of an optimizer, and an update that GradScaler skips."""
    construct, scaled_step = torch.optim.Optimizer.__init__, torch.amp.GradScaler.step

    @functools.wraps(construct)
    def watched_construct(*args: Any, **kwargs: Any) -> None:
        construct(*args, **kwargs)
        _recorder().on_new_optimizer()
        _watch_clipping()  # a framework has been imported by now

    @functools.wraps(scaled_step)
    def watched_step(*args: Any, **kwargs: Any) -> Any:
        calls = _recorder().optimizer_calls
        result = scaled_step(*args, **kwargs)
        if _recorder().optimizer_calls == calls:
            _recorder().on_skipped_update()
        return result

    torch.optim.Optimizer.__init__, torch.amp.GradScaler.step = watched_construct, watched_step
