"""The modules that a process has called, and the names that they give its weights."""

from __future__ import annotations

import gc
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from weakref import WeakKeyDictionary

import torch

from .tensors import FORMATS, local


@dataclass
class NamedWeight:
    weight: torch.Tensor
    names: list[str] = field(default_factory=list)
    """Several, if it is tied."""
    use: int | None = None
    """The place of its module in the order of first calls."""
    roots: list[int] = field(default_factory=list)
    """The same for the outermost modules that hold it."""


class Modules:
    def __init__(self) -> None:
        self.uses: WeakKeyDictionary[torch.nn.Module, int] = WeakKeyDictionary()
        self.roots: WeakKeyDictionary[torch.nn.Module, None] = WeakKeyDictionary()
        """Called by the program itself, and not by another module."""
        self._counter = count()

    def note_call(self, module: torch.nn.Module) -> bool:
        """Says whether this is the module's first call."""
        is_new = module not in self.uses
        if is_new:
            self.uses[module] = next(self._counter)
        return is_new

    def named_weights(self, optimized: Iterable[torch.Tensor] = ()) -> list[NamedWeight]:
        """The roots' weights, and those of `optimized` (oldest first) that some module has."""
        order = {id(tensor): index for index, tensor in enumerate(optimized)}
        wanted = set(order)
        roots = [root for root in self.roots if _weights(root)]
        # The model that trains first gets the plain names, and keeps them when another follows.
        roots.sort(key=lambda root: min(order.get(key, len(order)) for key in _weights(root)))
        in_roots = set[int]().union(*map(_weights, roots))
        # An optimizer that has more than the roots' weights points to a module around them.
        has_loose = wanted & in_roots and wanted - in_roots
        tops = _containers(roots) if len(roots) > 1 or has_loose else roots
        wanted |= in_roots
        found: dict[int, NamedWeight] = {}
        taken: set[str] = set()
        for index, top in enumerate(tops):
            own = dict(top.named_parameters(remove_duplicate=False))
            prefix = "" if taken.isdisjoint(own) else f"module{index}."
            taken.update(own)
            for name, weight in own.items():
                if id(weight) in wanted and weight.dtype in FORMATS and not local(weight).is_meta:
                    found.setdefault(id(weight), NamedWeight(weight)).names.append(prefix + name)
        for module, use in reversed(list(self.uses.items())):
            for weight in module.parameters(recurse=False):
                if id(weight) in found:
                    found[id(weight)].use = use
        for root in roots:
            for key in _weights(root) & found.keys():
                found[key].roots.append(self.uses[root])
        return list(found.values())


def _weights(module: torch.nn.Module) -> set[int]:
    return {id(weight) for weight in module.parameters()}


def _containers(roots: list[torch.nn.Module]) -> list[torch.nn.Module]:
    """The outermost modules around these, for a program that calls its layers one by one."""
    parents: dict[int, torch.nn.Module] = {}
    for each in gc.get_objects():
        if issubclass(type(each), torch.nn.Module):
            for child in vars(each).get("_modules", {}).values():
                parents.setdefault(id(child), each)
    tops = {}
    for top in roots:
        seen = set()
        while id(top) in parents and id(top) not in seen:
            seen.add(id(top))
            top = parents[id(top)]
        tops[id(top)] = top
    return list(tops.values())
