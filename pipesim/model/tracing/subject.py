"""The module that is traced, and how it is called. Only copies of it ever run."""

import copy
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cached_property
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import nn

from pipesim.model.tracing.calls import Tensor
from pipesim.ops.tensors import Array
from pipesim.scenario.layers import InputEntry

Module = Any
BARE_OUTPUT = "output"
_REGISTRIES = {*vars(nn.Module()), "config"}


@dataclass(frozen=True, eq=False)
class Subject:
    module: Module
    key: str
    """Of the scenario, for errors."""
    inputs: Mapping[str, InputEntry]
    trains: bool
    dropout: float | None
    load_state: Callable[[], Mapping[str, Tensor]]
    """Values for its `tensors`, by name. It is called only once one is needed."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Arguments that are no tensors."""
    only_output: str | None = None
    """If the module gives this, the rest is left out."""
    batch_axes: Mapping[str, int] = field(default_factory=dict)
    """For an output that does not have one row for each sample, the axis that holds them."""

    @cached_property
    def parameters(self) -> dict[str, Tensor]:
        return dict(self.module.named_parameters())

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return named_tensors(self.module)

    @cached_property
    def _state(self) -> Mapping[str, Tensor]:
        return self.load_state()

    def value(self, name: str) -> Tensor:
        """A tensor's values. One on the meta device has none, and gets a harmless stand-in."""
        if (tensor := self._state.get(name)) is not None and not tensor.is_meta:
            return tensor.detach()
        like = self.tensors[name]
        if like.is_floating_point() or like.is_complex():
            generator = np.random.default_rng(zlib.crc32(name.encode()))
            return torch.from_numpy(random_values(name, generator, tuple(like.shape))).to(
                like.dtype
            )
        return torch.full(like.shape, like.dtype == torch.bool, dtype=like.dtype)

    def copy(self, tensors: Mapping[str, Tensor]) -> Module:
        """A copy of the module with these tensors, in the scenario's mode and with its dropout."""
        memo = {id(each): each.detach().clone() for each in _kept_activations(self.module)}
        memo |= {id(self.tensors[name]): each for name, each in tensors.items()}
        module = copy.deepcopy(self.module, memo)
        if self.dropout is not None:
            for each in module.modules():
                set_dropout(each, self.dropout)
        return module if self.trains else module.eval()

    def outputs(self, module: Module, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The tensors in what a copy returns, by their keys, fields or positions."""
        inputs = {n: x.bool() if self.inputs[n].dtype == "bool" else x for n, x in inputs.items()}
        # Both read values: a distribution to check them, and the fast path to drop padding.
        with (
            patch.object(torch.distributions.Distribution, "_validate_args", False),
            patch.object(torch.backends.mha, "_is_fastpath_enabled", False),
        ):
            outputs = dict(_named(module(**inputs, **self.settings), ""))
        for name, axis in self.batch_axes.items():
            samples, moved = len(next(iter(inputs.values()))), outputs[name].movedim(axis, 0)
            outputs[name] = moved if len(moved) == samples else moved.unflatten(0, (samples, -1))
        if self.only_output in outputs:
            return {self.only_output: outputs[self.only_output]}
        return outputs


def named_tensors(module: Module) -> dict[str, Tensor]:
    """Its parameters, its buffers and the tensors that it keeps as plain attributes, each once."""
    found = [*module.named_parameters(), *module.named_buffers()]
    for path, each in module.named_modules():
        own = ((name, x) for name, x in vars(each).items() if isinstance(x, torch.Tensor))
        found += [(f"{path}.{name}".lstrip("."), x) for name, x in own]
    first = {id(tensor): name for name, tensor in reversed(found)}
    return {name: tensor for name, tensor in found if first[id(tensor)] == name}


def set_dropout(holder: Any, rate: float) -> None:
    """Sets every dropout rate of a submodule or of a config."""
    if isinstance(holder, nn.modules.dropout._DropoutNd):
        holder.p = rate
    for name, value in list(vars(holder).items()):
        if type(value) in (float, int) and ("dropout" in name or name.endswith("pdrop")):
            setattr(holder, name, rate)


def random_values(name: str, generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Scaled so that a signal survives. A vector that is no bias is taken for a scale."""
    values = np.asarray(generator.standard_normal(shape, np.float32))
    if sum(size > 1 for size in shape) > 1:
        values *= 0.5 / math.sqrt(max(math.prod(shape[1:]), shape[-1], 1))
    else:
        values *= 0.02
        values += not name.endswith(("bias", "mean"))
    return values


def _kept_activations(module: Module) -> Iterator[Tensor]:
    """An earlier call may have left them in a list or a dict, and `deepcopy` refuses them."""
    for each in module.modules():
        own = {name: x for name, x in vars(each).items() if name not in _REGISTRIES}
        yield from (tensor for _, tensor in _named(own, "") if not tensor.is_leaf)


def _named(result: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    parts: Any = ()
    if isinstance(result, torch.Tensor):
        yield path or BARE_OUTPUT, result
    elif isinstance(result, Mapping):
        parts = result.items()
    elif is_dataclass(result) and not isinstance(result, type):
        parts = [(each.name, getattr(result, each.name)) for each in fields(result)]
    elif isinstance(result, tuple) and hasattr(result, "_asdict"):
        parts = result._asdict().items()
    elif isinstance(result, list | tuple):
        parts, path = enumerate(result), path or BARE_OUTPUT
    for key, part in parts:
        yield from _named(part, f"{path}.{key}" if path else str(key))
