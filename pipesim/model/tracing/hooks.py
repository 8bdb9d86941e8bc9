"""Hooks on gradients. A trace has none, which is right as long as they only look."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from pipesim.errors import ScenarioError
from pipesim.model.tracing.calls import Tensor, tensors_in
from pipesim.model.tracing.subject import Module, Subject

Hook = Callable[..., Any]


def watch_parameter_hooks(subject: Subject, copies: Mapping[str, Tensor]) -> None:
    for name, own in subject.parameters.items():
        if copies[name].requires_grad:
            for hook in (own._backward_hooks or {}).values():
                copies[name].register_hook(_watched(hook, name, subject.key))


@contextmanager
def watching_hooks(module: Module, key: str) -> Iterator[None]:
    """Those of a copy's submodules, and those that its forward puts on tensors."""
    for path, each in module.named_modules():
        for hooks in (each._backward_hooks, each._backward_pre_hooks):
            place = path or type(module).__name__
            hooks.update({n: _watched(hook, place, key) for n, hook in hooks.items()})
    register = torch.Tensor.register_hook

    def register_watched(tensor: Tensor, hook: Hook) -> Any:
        return register(tensor, _watched(hook, "an activation", key))

    with patch.object(torch.Tensor, "register_hook", register_watched):
        yield


def _watched(hook: Hook, place: str, key: str) -> Hook:
    def watched(*given: Any) -> None:
        before = tensors_in(given)
        returned = tensors_in(hook(*given))
        if not all(any(map(each.equal, before)) for each in returned):
            message = f"a backward hook on {place} changes a gradient, and no stage runs hooks."
            raise ScenarioError(f"{message} Write it as a torch.autograd.Function.", key)

    return watched
