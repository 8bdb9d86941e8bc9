"""Ties that an exporter undid by storing a second copy, and shared tensors that are no weights."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np

from pipesim.formats import FLOAT_FORMATS
from pipesim.model.importers.onnx.file import OnnxFile, all_nodes, format_of
from pipesim.ops.tensors import Array

_SAMPLED = 16
_ROWS_AT_ONCE = 1024
_TAKE_WEIGHTS = ("Conv", "ConvTranspose", "Gather", "Gemm", "MatMul", "Transpose")
_MASKED_OUT = -1e4
"""What is added to a score to hide it is at most this."""


class Original(NamedTuple):
    name: str
    transposed: bool


def find_copies(file: OnnxFile) -> dict[str, Original]:
    """Matrices that are another's transpose, or that repeat an embedding table, by name.

    Other equal matrices are left apart, since cloned layers start out so without being tied.
    """
    tables = {node.input[0] for node in file.graph.node if node.op_type == "Gather"}
    read = dict.fromkeys(name for node in file.graph.node for name in node.input)
    alike: dict[tuple[object, ...], list[str]] = defaultdict(list)
    copies = {}
    for name in sorted(read, key=lambda each: each not in tables):
        tensor = file.initializers.get(name)
        if not (tensor and len(tensor.dims) == 2 and format_of(tensor.data_type) in FLOAT_FORMATS):
            continue
        matrix = file.read(tensor)
        # Transposing leaves the diagonal, so only matrices that share it are read in full.
        diagonal = matrix.diagonal()[:: max(1, min(matrix.shape) // _SAMPLED)]
        if len(set(diagonal.tolist())) < 2:
            continue  # zeros, ones and identities are equal by chance
        earlier = alike[*sorted(matrix.shape), diagonal.tobytes()]
        for other in earlier:
            original = file.read(file.initializers[other])
            transposed = _equal(original, matrix.T)
            if transposed or (other in tables and _equal(original, matrix)):
                copies[name] = Original(other, transposed)
                break
        else:
            earlier.append(name)
    return copies


class ConstantFinder:
    """Tells masks and shared scalars from weights. A file stores them all alike."""

    def __init__(self, file: OnnxFile):
        self._file, nodes = file, list(all_nodes(file.graph))
        self._readers = Counter(name for node in nodes for name in node.input)
        self._weights = {x for node in nodes if node.op_type in _TAKE_WEIGHTS for x in node.input}

    def includes(self, name: str, tensor: Any) -> bool:
        is_shared = self._readers[name] > 1
        if name in self._weights:
            return False
        if all(size == 1 for size in tensor.dims):
            return is_shared
        if len(tensor.dims) < 2:
            return False
        values = np.asarray(self._file.read(tensor), np.float64)
        is_hidden = values <= _MASKED_OUT
        is_mask = (is_hidden | (values == 0) | (values == 1)).all()
        return bool(is_mask and (is_shared or is_hidden.any()))


def _equal(a: Array, b: Array) -> bool:
    blocks = (slice(row, row + _ROWS_AT_ONCE) for row in range(0, len(a), _ROWS_AT_ONCE))
    return a.shape == b.shape and all(np.array_equal(a[rows], b[rows]) for rows in blocks)
