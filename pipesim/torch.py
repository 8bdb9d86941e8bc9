"""For training scripts: save a rank's tensors for `pipesim compare`, and list a module's ties."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from pipesim.arguments import type_checked
from pipesim.errors import ScenarioError, require_extra, suggest
from pipesim.files import replacing
from pipesim.recording.hooks.protocol import METADATA_KEY

require_extra("torch", "torch", "pipesim.torch")

import torch  # noqa: E402
from safetensors.torch import save_file  # noqa: E402

Modules: TypeAlias = torch.nn.Module | Sequence[torch.nn.Module] | Mapping[str, torch.nn.Module]
Split = Mapping[str, Any] | Sequence[str] | Sequence[Sequence[str]]

# What torch.compile, activation checkpointing and FSDP put into the names of parameters.
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


@dataclass(frozen=True)
class Tie:
    """One parameter under several names."""

    names: list[str]
    ranks: list[int]
    """For each name."""
    crosses_ranks: bool
    """If so, each rank holds a copy, and their gradients must be summed."""


@type_checked
def snapshot(module: Modules, path: str | Path) -> None:
    """Write the weights and their gradients. Call it just before `optimizer.step()`.

    `module` is a rank's stage, a list of its stages, or a mapping from the prefix that each stage
    has in the whole model to that stage. A sharded tensor is gathered, so every rank that holds a
    part of one must call this.
    """
    if Path(path).suffix == ".npz":
        raise ScenarioError(f"a snapshot is no .npz. End the name of {path} in .safetensors.")
    tensors = {}
    owners: dict[str, torch.Tensor] = {}
    for name, parameter in _named_parameters(module):
        if owners.setdefault(name, parameter) is not parameter:
            raise ScenarioError(
                f"two stages have different parameters called {name!r}. Give a mapping from each "
                "stage's prefix in the whole model to the stage."
            )
        tensors[f"weight/{name}"] = _whole_copy(parameter)
        gradient = getattr(parameter, "main_grad", parameter.grad)  # where Megatron keeps it
        if gradient is not None:
            tensors[f"grad/{name}"] = _whole_copy(gradient)
    with replacing(path) as scratch:
        scratch.touch()  # safetensors has no clear error for a path that cannot be written
        save_file(tensors, scratch, {METADATA_KEY: json.dumps({"world_size": _world_size()})})


def _world_size() -> int:
    """So that `compare` can tell when a rank's file is missing."""
    dist = torch.distributed
    return int(dist.get_world_size()) if dist.is_available() and dist.is_initialized() else 1


@type_checked
def find_ties(module: torch.nn.Module, split: Split = ()) -> list[Tie]:
    """The shared parameters of an unsplit model, and the ranks that a split puts them on.

    `split` is one of:
    - a mapping from submodule names to ranks, `{"wte": 0, "h.0": 0, "h.1": 1, "lm_head": 1}`;
    - the submodule names of each rank, `[["wte", "h.0"], ["h.1", "lm_head"]]`;
    - the submodules at which a new rank begins, `["h.1"]`, or PyTorch's `split_spec`. These two
      take the submodules to run in the order that they were registered.
    """
    names_of: dict[int, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names_of.setdefault(id(parameter), []).append(name)
    rank_of = _ranks([name for name, _ in module.named_modules(remove_duplicate=False)], split)
    ties = []
    for names in names_of.values():
        if len(names) > 1:
            ranks = [_rank_of_parameter(name, rank_of) for name in names]
            ties.append(Tie(names, ranks, len(set(ranks)) > 1))
    return ties


def _named_parameters(modules: Modules) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(modules, Mapping):
        stages = list(modules.items())
    else:
        listed = [modules] if isinstance(modules, torch.nn.Module) else modules
        stages = [("", module) for module in listed]
    for prefix, module in stages:
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            module = module.module
        for name, parameter in module.named_parameters(prefix, remove_duplicate=False):
            yield _WRAPPERS.sub("", name), parameter


def _whole_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, because safetensors refuses the shared memory of a tie."""
    tensor = tensor.detach()
    whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.to_dense()
    return whole.to("cpu", memory_format=torch.contiguous_format, copy=True)


def _places(split: Split) -> dict[str, Any]:
    """For each submodule that the split names: its rank, or at which end of it a rank begins."""
    if isinstance(split, Mapping):
        return dict(split)
    if all(isinstance(entry, str) for entry in split):
        return dict.fromkeys(map(str, split), "BEGINNING")
    return {name: rank for rank, names in enumerate(split) for name in names}


def _ranks(submodules: list[str], split: Split) -> dict[str, int]:
    places = _places(split)
    for name in places.keys() - set(submodules):
        hint = suggest(str(name), submodules[1:])
        raise ScenarioError(f"the split names no submodule {name!r}. {hint}")
    if places and all(isinstance(place, int) for place in places.values()):
        return places
    beginnings = []
    for name, place in places.items():
        inside = [i for i, each in enumerate(submodules) if f"{each}.".startswith(f"{name}.")]
        beginnings.append(inside[-1] + 1 if getattr(place, "name", place) == "END" else inside[0])
    return {name: sum(at <= index for at in beginnings) for index, name in enumerate(submodules)}


def _rank_of_parameter(name: str, rank_of: Mapping[str, int]) -> int:
    """That of the innermost submodule around it that has one."""
    parts = name.split(".")
    for length in reversed(range(len(parts))):
        if (owner := ".".join(parts[:length])) in rank_of:
            return rank_of[owner]
    raise ScenarioError(f"the split gives no rank to {name!r}. Add its submodule.")
