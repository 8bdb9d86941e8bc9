"""Weights from safetensors files, under our names or under Hugging Face's."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from pipesim.errors import ScenarioError
from pipesim.model.graph import Graph
from pipesim.ops.tensor_files import TensorFile
from pipesim.ops.tensors import Array

_KEY = "model.weights"


class Checkpoint:
    """Reads a weight at a time. The files are not looked for until the first is needed."""

    def __init__(self, graph: Graph, find_files: Callable[[], list[Path]]):
        self._graph = graph
        self._find_files = find_files

    @cached_property
    def _files_by_name(self) -> dict[str, TensorFile]:
        files = [TensorFile(path, _KEY) for path in self._find_files()]
        return {name: file for file in files for name in file.names}

    def __call__(self, name: str) -> Array:
        candidates = self._candidates(name)
        stored_name = next((each for each in candidates if each in self._files_by_name), None)
        if stored_name is None:
            some = ", ".join(list(self._files_by_name)[:5])
            message = f"the checkpoint has no tensor {' or '.join(candidates[:2])}. It has {some}"
            raise ScenarioError(f"{message}, ... Is it this model's?", _KEY)
        value = self._files_by_name[stored_name].read(stored_name)
        family = self._graph.family
        if family and stored_name != name and family.is_transposed(name):
            value = value.T
        if value.shape != (wanted := self._graph.weights[name].spec.shape):
            message = f"the checkpoint's {stored_name} is {list(value.shape)}, but the model needs"
            raise ScenarioError(f"{message} {list(wanted)}. Check the model's sizes.", _KEY)
        return value

    def _candidates(self, name: str) -> list[str]:
        if not (family := self._graph.family):
            return [name]
        # A tied table is stored once, under the name of either of its uses.
        is_tied = name == "embed.weight" and "head" in self._graph.users[name]
        theirs = [*map(family.parameter_name, [name, "head.weight"] if is_tied else [name])]
        for ending, other in family.older_endings.items():
            theirs += [each.replace(ending, other) for each in theirs if each.endswith(ending)]
        # A checkpoint of the base model alone lacks its prefix, such as "transformer.".
        prefix = family.modules["embed"].path.partition(".")[0] + "."
        return [name, *dict.fromkeys([*theirs, *(each.removeprefix(prefix) for each in theirs)])]
