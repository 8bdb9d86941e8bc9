"""Sets of integers by plain sorting. np.unique hashes them, which takes up to 100 times as long."""

import numpy as np

from pipesim.ops.tensors import Array


def distinct(values: Array) -> Array:
    """Sorted."""
    ranked = np.sort(values, axis=None)
    kept: Array = ranked[_begin_runs(ranked)[:-1]]
    return kept


def occurring_once(values: Array) -> Array:
    """Their indices, in the order of the values."""
    order = np.argsort(values)
    begins = _begin_runs(values[order])
    return order[begins[:-1] & begins[1:]]


def _begin_runs(ranked: Array) -> Array:
    """For each value and for the end, whether it differs from the value before."""
    begins = np.ones(len(ranked) + 1, bool)
    begins[1:-1] = ranked[1:] != ranked[:-1]
    return begins
