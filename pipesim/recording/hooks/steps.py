"""What is recorded of a step: weights, final gradients, updates and the optimizer's state."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from . import sampling
from .modules import Modules, NamedWeight
from .owners import Span, spans_of, whole_span
from .tensors import FORMATS, Array, Sampler, dot, flat, gather, is_partial, local

_SETTINGS = ("lr", "weight_decay", "betas", "eps", "momentum", "nesterov", "amsgrad")


class _Part(NamedTuple):
    """One span of one of the optimizer's tensors."""

    name: str
    tensor: torch.Tensor
    span: Span
    positions: Array | None
    """Of the recorded values, within the span."""
    group: dict[str, Any]

    def of(self, like: torch.Tensor) -> torch.Tensor:
        """The span of a tensor that is laid out as the optimizer's."""
        if is_partial(like):  # the optimizer's first operator on it takes the same sum
            like = like.redistribute(placements=self.tensor.placements)
        return flat(like)[self.span.offset : self.span.offset + self.span.count]

    def read(self, like: torch.Tensor) -> Array:
        return gather(self.of(like), self.positions)


class Steps:
    def __init__(self, modules: Modules, sampler: Sampler):
        self._modules, self._sampler = modules, sampler
        self._starts: dict[tuple[str, int], Array | None] = {}
        """By name and size, so that a model that is built again keeps its first sample."""
        self._positions: dict[str, Array | None] = {}
        self._spans = WeakIdKeyDictionary()
        self._named: list[NamedWeight] = []
        self.name_of: dict[int, str] = {}
        self.clear()

    def clear(self) -> None:
        self.tensors: dict[str, Array] = {}
        self.facts: dict[str, dict[str, Any]] = {}
        self._before: dict[str, Array] = {}

    def start_over(self) -> None:
        """Weights may have been loaded since the forward passes that were recorded so far."""
        self._starts.clear()
        self.clear()

    def read_weights(self, optimized: list[torch.Tensor] | None = None, rank: int = 0) -> None:
        new = [tensor for tensor in optimized or () if tensor not in self._spans]
        if new or optimized is None:
            self._find_weights(new, rank)
        for each in self._named:
            if (name := each.names[0]) in self.facts:
                continue
            own = local(each.weight)
            if (key := (name, own.numel())) not in self._starts:
                starts = self._starts[key] = self._sampler.recorded_starts(each.weight)
                self._positions[name] = (
                    None if starts is None else sampling.positions_of(starts, own.numel())
                )
            values = gather(flat(each.weight), self._positions[name])
            if (starts := self._starts[key]) is None:
                values = values.reshape(own.shape)
            else:
                self.tensors[f"starts/{name}"] = starts
            self.tensors[f"weight/{name}"] = values
            self.facts[name] = {
                "shape": list(own.shape),
                "format": FORMATS[own.dtype],
                "aliases": each.names[1:],
                "use": each.use,
                "roots": each.roots,
                "is_frozen": not each.weight.requires_grad,
                "is_optimized": False,
            }

    def _find_weights(self, new: list[torch.Tensor], rank: int) -> None:
        earlier = [each for each in self._named if each.weight in self._spans]
        named = self._modules.named_weights([*self._spans, *new])
        found = spans_of(new, [each.weight for each in named], rank)
        known = {id(each.weight) for each in named}
        # Weights that no module has keep their names when another optimizer appears.
        named += [e for e in earlier if id(e.weight) not in known and e.names[0].isidentifier()]
        for index, tensor in enumerate(new):
            if not found[index] and tensor.dtype in FORMATS:
                named.append(NamedWeight(tensor, [f"parameter{len(self._spans)}"]))
                found[index] = [whole_span(tensor)]
            self._spans[tensor] = found[index]
        self._named = named
        self.name_of = {id(each.weight): each.names[0] for each in named}

    def _parts(self, optimizer: torch.optim.Optimizer) -> Iterator[_Part]:
        for group in optimizer.param_groups:
            for tensor in group["params"]:
                for span in self._spans.get(tensor, ()):
                    if name := self.name_of.get(id(span.weight)):
                        positions = self._positions[name]
                        if positions is not None:
                            ends = np.searchsorted(positions, [span.start, span.start + span.count])
                            positions = positions[ends[0] : ends[1]] - span.start
                        yield _Part(name, tensor, span, positions, group)

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        for part in self._parts(optimizer):
            self.facts[part.name]["is_optimized"] = True
            if part.name not in self._before:
                self._before[part.name] = part.read(part.tensor)

    def read_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        # A fused optimizer under GradScaler divides by the scale itself.
        scale = getattr(optimizer, "grad_scale", None)
        scale = float(scale) if isinstance(scale, torch.Tensor) else 1.0
        for part in self._parts(optimizer):
            gradient = part.tensor.grad
            if gradient is None or f"grad/{part.name}" in self.tensors:
                continue
            values, facts = part.of(gradient), self.facts[part.name]
            self.tensors[f"grad/{part.name}"] = gather(values, part.positions) / scale
            facts["span"] = [part.span.start, part.span.start + part.span.count]
            facts["gradient_format"] = FORMATS[gradient.dtype]
            if part.positions is not None:  # these two cover the values that are not in the sample
                facts["norm"] = math.sqrt(dot(values, values)) / scale
                facts["checksum"] = dot(values, part.of(part.tensor)) / scale

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        for part in self._parts(optimizer):
            name, facts = part.name, self.facts[part.name]
            if f"grad/{name}" not in self.tensors:
                continue
            self.tensors[f"update/{name}"] = part.read(part.tensor) - self._before[name]
            facts["update_format"] = FORMATS[part.tensor.dtype]
            facts.setdefault("optimizer", type(optimizer).__name__)
            settings = {key: _plain(part.group.get(key)) for key in _SETTINGS}
            facts["settings"] = {key: each for key, each in settings.items() if each is not None}
            for key, value in optimizer.state.get(part.tensor, {}).items():
                is_alike = isinstance(value, torch.Tensor) and value.shape == part.tensor.shape
                if key == "step":
                    facts["step_count"] = _plain(value)
                elif is_alike and value.dtype in FORMATS:
                    self.tensors[f"state.{key}/{name}"] = part.read(value)


def _plain(value: Any) -> Any:
    """A setting as numbers that JSON can hold. None for anything else."""
    if isinstance(value, (tuple, list)):
        return [_plain(each) for each in value]
    if isinstance(value, torch.Tensor):
        return float(value) if value.numel() == 1 else None
    return float(value) if isinstance(value, (int, float, np.number)) else None
