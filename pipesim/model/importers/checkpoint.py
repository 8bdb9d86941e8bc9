"""Weights from safetensors files, under our names or under Hugging Face's."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.model.families.base import EXPERTS, Family
from pipesim.model.graph import Graph
from pipesim.model.importers.quantization import DequantizedTensors
from pipesim.model.lora import is_adapter
from pipesim.ops.tensor_files import TensorFile
from pipesim.ops.tensors import Array

_KEY = "model.weights"


class Checkpoint:
    """Reads a weight at a time. The files are not looked for until the first is needed."""

    def __init__(self, graph: Graph, find_files: Callable[[], list[Path]]):
        self._graph = graph
        self._find_files = find_files

    @cached_property
    def _tensors(self) -> DequantizedTensors:
        return DequantizedTensors([TensorFile(path, _KEY) for path in self._find_files()])

    def __call__(self, name: str) -> Array | None:
        """None for a weight that this training adds, unless the checkpoint has it too."""
        family, value = self._graph.family, self._tensors.read(name)
        if value is None and family:
            value = self._from_transformers(family, name)
        if value is None:
            if is_adapter(name) or (family and name.startswith("mtp.")):
                return None
            tried = " or ".join(dict.fromkeys([name, *self._graph.other_names(name)]))
            some = ", ".join(self._tensors.names[:5])
            message = f"the checkpoint has no tensor {tried}. It has {some}"
            raise ScenarioError(f"{message}, ... Is it this model's?", _KEY)
        _require_shape(name, value, self._graph.weights[name].spec.shape)
        return value

    def _from_transformers(self, family: Family, name: str) -> Array | None:
        for theirs in self._graph.other_names(name):
            if (value := self._find(family, theirs)) is not None:
                if family.is_transposed(name) and value.ndim > 1:
                    value = value.mT
                return self._own_rows(family, name, value)
            if EXPERTS in name and name.endswith(".weight"):
                return self._stacked(family, name, theirs)
        return None

    def _stacked(self, family: Family, name: str, theirs: str) -> Array | None:
        """From a checkpoint that has each expert's matrices apart."""
        part, _, kind = name.partition(EXPERTS)[2].partition(".")
        count, *shape = self._graph.weights[name].spec.shape
        module, own = theirs.partition(".experts.")[0], family.expert_name(part)
        matrices = []
        for stored_name in (f"{module}.experts.{each}.{own}.{kind}" for each in range(count)):
            if (matrix := self._find(family, stored_name)) is None:
                return None
            _require_shape(stored_name, matrix, tuple(shape))
            matrices.append(matrix)
        return np.stack(matrices)

    def _find(self, family: Family, name: str) -> Array | None:
        found = (self._tensors.read(each) for each in family.spellings(name))
        return next((value for value in found if value is not None), None)

    def _own_rows(self, family: Family, name: str, value: Array) -> Array:
        """Its part of a matrix or a bias that holds several of our weights."""
        theirs, weights = self._graph.other_names(name)[0], self._graph.weights
        parts, shape = self._fused[theirs], weights[name].spec.shape
        axis = int(EXPERTS in name)
        before, after = shape[:axis], shape[axis + 1 :]
        rows = [weights[part].spec.shape[axis] for part in parts]
        _require_shape(theirs, value, (*before, sum(rows), *after))
        assert self._graph.transformer
        turns = 1
        if axis and family.interleaves_experts:
            turns = shape[axis]
        elif len(parts) > 1 and family.is_fused_by_head(name):
            turns = self._graph.transformer.heads
        ends = np.cumsum(rows[:-1], dtype=int) // turns
        pieces = np.split(value.reshape(*before, turns, -1, *after), ends, axis + 1)
        return pieces[parts.index(name)].reshape(shape)

    @cached_property
    def _fused(self) -> dict[str, list[str]]:
        """Our weights in each of transformers' parameters, in order."""
        parts: dict[str, list[str]] = {}
        for name in self._graph.weights:
            parts.setdefault(self._graph.other_names(name)[0], []).append(name)
        return parts


def _require_shape(name: str, value: Array, wanted: tuple[int, ...]) -> None:
    if value.shape != wanted:
        message = f"the checkpoint's {name} is {list(value.shape)}, but the model needs"
        raise ScenarioError(f"{message} {list(wanted)}. Check the model's sizes.", _KEY)
