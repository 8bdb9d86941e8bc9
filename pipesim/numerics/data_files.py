"""The user's samples, from the file that `batch.data` names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.model.graph import Graph
from pipesim.model.inputs import Indices
from pipesim.ops.losses import IGNORED_TARGET
from pipesim.ops.tensor_files import TensorFile
from pipesim.ops.tensors import Array

_KEY = "batch.data"


def read_rows(path: Path, graph: Graph, samples: int, known: Mapping[str, Any]) -> dict[str, Any]:
    """By input name. A step takes `samples` rows, and `known` inputs have their rows already."""
    file, inputs = TensorFile(path, _KEY), graph.inputs
    unread = (n for n in file.names if known.keys().isdisjoint([n, n.rpartition(".")[0]]))
    given = {name: file.read(name) for name in unread}
    if "" in given:
        given = _from_token_rows(given[""], path, graph)
    targets = set(graph.targets)
    if unknown := sorted(given.keys() - inputs.keys() - {"target"}):
        message = f"{path} has {unknown[0]!r}, but the inputs are {', '.join(inputs)}."
        raise ScenarioError(f"{message} Rename or remove it.", _KEY)
    if missing := sorted(inputs.keys() - given.keys() - known.keys() - targets):
        raise ScenarioError(f"{path} has no array {missing[0]!r}. Add it.", _KEY)
    checked = {}
    for name in given.keys() & inputs.keys():
        try:
            checked[name] = rows = inputs[name].check(given[name])
        except ValueError as error:
            raise ScenarioError(f"{name!r} in {path} {error}.", _KEY) from None
        if rows.shape[0] < samples:
            message = f"{name!r} in {path} has {rows.shape[0]} rows, but a step takes"
            raise ScenarioError(f"{message} {samples}. Add rows.", _KEY)
    if len({rows.shape[0] for rows in {**checked, **known}.values()}) > 1:
        raise ScenarioError(f"the arrays in {path} differ in their number of rows.", _KEY)
    return checked


def _from_token_rows(rows: Array, path: Path, graph: Graph) -> dict[str, Any]:
    """Rows of seq + 1 tokens give a language model its inputs and, shifted, its targets."""
    targets = graph.targets
    names = [name for name in graph.inputs if name not in targets]
    first, *others = (graph.inputs[name] for name in names)
    spec, is_one_text = first.spec, all(isinstance(x, Indices) and x.lookahead for x in others)
    if not is_one_text or spec.is_float or len(spec.shape) != 2:
        message = f"an .npy holds token rows. Save an .npz with the keys {', '.join(names)}."
        raise ScenarioError(message, _KEY)
    if rows.shape[1:] != (spec.shape[1] + 1,):
        message = f"{path} has shape {list(rows.shape)}, but needs rows of seq + 1 ="
        raise ScenarioError(f"{message} {spec.shape[1] + 1} tokens.", _KEY)
    if rows.dtype.kind not in "iu":
        raise ScenarioError(f"{path} holds {rows.dtype}, but tokens are integers.", _KEY)

    def ahead(places: int, beyond: int) -> Array:
        padded = np.pad(rows.astype(np.int64), ((0, 0), (0, places)), constant_values=beyond)
        return padded[:, places : places + spec.shape[1]]

    # Each further head of a multi-token model reads, and predicts, one token further on.
    given = {name: ahead(depth, 0) for depth, name in enumerate(names)}
    return given | {name: ahead(n, IGNORED_TARGET) for n, name in enumerate(targets, 1)}
