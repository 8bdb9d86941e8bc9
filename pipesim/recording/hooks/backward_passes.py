"""A few values of each backward pass's gradient, before it is accumulated, scaled or clipped.

The final gradient is a weighted sum of these, so `compare` can solve for each pass's weight.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from weakref import ref

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from . import sampling
from .tensors import FORMATS, Array, Sampler, flat, gather, is_partial, local, unobserved

MOST_PASSES = 4096
_RUNS = 256
_LEAST_VALUES = 16


@dataclass
class _GradientProbe:
    module: ref[torch.nn.Module]
    attribute: str
    """FSDP puts another tensor there for the forward pass than the optimizer sees."""
    positions: Array
    initial: Array
    passes: list[Array] = field(default_factory=list)


class BackwardPasses:
    def __init__(self, sampler: Sampler, on_pass: Callable[[int], None]):
        """`on_pass` is told how many passes a weight has had in this step."""
        self._sampler, self._on_pass = sampler, on_pass
        self._seen = WeakIdKeyDictionary()
        self._probes: list[_GradientProbe] = []

    def watch(self, module: torch.nn.Module) -> None:
        for attribute, weight in module._parameters.items():
            if weight is None or weight in self._seen or torch.nn.parameter.is_lazy(weight):
                continue
            if weight.requires_grad and weight.is_leaf and weight.dtype in FORMATS:
                self._seen[weight] = None
                with unobserved():
                    self._watch(module, attribute, weight)

    def _watch(self, module: torch.nn.Module, attribute: str, weight: torch.Tensor) -> None:
        # Under ZeRO 3 it has been gathered for its forward pass, and its gradient will be whole.
        whole = weight.detach() if hasattr(weight, "ds_tensor") else weight
        own = local(whole)
        size = own.numel()
        has_values = size >= _LEAST_VALUES and own.untyped_storage().nbytes()
        if own.is_meta or not has_values or (starts := self._sampler.run_starts(whole)) is None:
            return
        positions = sampling.positions_of(starts[:_RUNS], size, sampling.WINDOW)
        probe = _GradientProbe(ref(module), attribute, positions, gather(flat(whole), positions))
        self._probes.append(probe)

        def note(gradient: torch.Tensor | None) -> None:
            if gradient is None or is_partial(gradient) or len(probe.passes) >= MOST_PASSES:
                return
            if local(gradient).numel() == size:
                with unobserved():
                    probe.passes.append(gather(flat(gradient), positions))
                self._on_pass(len(probe.passes))

        weight.register_hook(torch.utils.hooks.unserializable_hook(note))

    def tensors(self, name_of: Mapping[int, str]) -> dict[str, Array]:
        """`name_of` has the weights' names by their `id`."""
        tensors = {}
        for probe in self._probes:
            name = name_of.get(id(getattr(probe.module(), probe.attribute, None)))
            if name and probe.passes:
                tensors[f"probe_positions/{name}"] = probe.positions
                tensors[f"probe_weight/{name}"] = probe.initial
                tensors[f"passes/{name}"] = np.stack(probe.passes)
        return tensors

    def have_overflowed(self) -> bool:
        return not all(np.isfinite(probe.passes).all() for probe in self._probes)

    def clear(self) -> None:
        for probe in self._probes:
            probe.passes.clear()
