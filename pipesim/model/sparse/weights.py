"""Weights that store only some of their entries, for `matmul` layers with a `storage`."""

import numpy as np

from pipesim.model.building import BodyBuilder
from pipesim.model.graph import Weight
from pipesim.model.initializers import Initializer
from pipesim.model.sparse.sparsity import Uniform, distinct, nonzeros, row_starts
from pipesim.ops.tensors import Array, Spec

STRUCTURE = ("indices", "indptr")
"""The weights that say where the values are."""


def csr_weight(body: BodyBuilder, rows: int, width: int, density: float) -> list[str]:
    """Values, columns and row starts. The rows share the non-zeros equally."""
    count = max(1, nonzeros(rows, width, density))

    def lengths() -> Array:
        return count // rows + (np.arange(rows) < count % rows)

    def columns(generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return Uniform(density).columns(generator, lengths(), width).astype(np.int32)

    return [
        body.weight("weight", count),
        body.declare("indices", _structure((count,), columns)),
        body.declare("indptr", _structure((rows + 1,), lambda *_: row_starts(lengths()))),
    ]


def row_sparse_weight(body: BodyBuilder, rows: int, width: int, density: float) -> list[str]:
    """The stored rows and their numbers."""
    count = max(1, nonzeros(rows, 1, density))

    def numbers(generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
        return distinct(generator, count, rows).astype(np.int32)

    return [
        body.weight("weight", count, width),
        body.declare("indices", _structure((count,), numbers)),
    ]


def _structure(shape: tuple[int, ...], initialize: Initializer) -> Weight:
    return Weight(Spec(shape, "int32"), initialize, trainable=False, parameters=0)
