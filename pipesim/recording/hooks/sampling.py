"""Which values of a large weight to record, so that any sharding of it records the same ones.

A rank does not know where its shard lies in the whole weight. So the places are chosen by content,
as in content-defined chunking: four neighbouring initial values make a key, and a short run of
values is kept wherever a key's hash is small. The same keys later say which value is which.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

WINDOW = 4
"""Values in a key. They are rounded to bf16, so that a run in bf16 has an fp32 reference's keys."""
RUN = 32
"""Values that are kept from each chosen place."""
CHUNK = 2**18
MOST_WHOLE = 2**16
"""Weights up to this size are kept whole."""
MOST_WHOLE_CONSTANT = 2**22
"""The same for those that have no content to go by, such as a matrix of zeros."""
FOLD = 122
"""An output row is kept as so many sums. Half of it is a prime, which no head size divides."""

_LEAST_RUNS, _MOST_RUNS, _VALUES_PER_RUN = 1024, 8192, 2048
_CHANCE_SPREAD = 4
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_REPEATED = np.uint64(0x0001000100010001)


def keys_of(codes: NDArray[np.uint16]) -> NDArray[np.uint64]:
    """A key for each window of these bf16 bit patterns, as a view that takes no memory."""
    count = max(0, len(codes) - WINDOW + 1)
    return np.ndarray((count,), np.uint64, np.ascontiguousarray(codes), strides=(codes.itemsize,))


def chunk_slices(size: int) -> list[slice]:
    """They overlap, so that each window lies whole in the chunk where it begins."""
    return [slice(start, start + CHUNK + WINDOW - 1) for start in range(0, size, CHUNK)]


def run_count(size: int) -> int:
    return min(max(_LEAST_RUNS, size // _VALUES_PER_RUN), _MOST_RUNS)


def run_starts(chunks: Iterable[NDArray[np.uint16]], size: int) -> NDArray[np.int64] | None:
    """Where the kept runs begin, smallest hash first. None if the values are too alike.

    `chunks` are the bf16 bit patterns of the `chunk_slices`.
    A shard is sampled more densely than its whole, and so has every run that the whole has in it.
    """
    wanted = run_count(size)
    limit = np.uint64(min(2**64 - 1, 2**64 * wanted // max(1, size)))
    starts, hashes = [], []
    for index, codes in enumerate(chunks):
        keys = keys_of(codes)
        found = np.flatnonzero(keys * _MULTIPLIER < limit)
        found = found[keys[found] != codes[found] * _REPEATED]
        starts.append(found + index * CHUNK)
        hashes.append(keys[found] * _MULTIPLIER)
    if len(np.unique(np.concatenate(hashes))) * _CHANCE_SPREAD < min(wanted, size):
        return None
    ranked: NDArray[np.int64] = np.concatenate(starts)[np.argsort(np.concatenate(hashes))]
    return ranked[: _CHANCE_SPREAD * wanted]


def even_starts(size: int) -> NDArray[np.int64]:
    return np.linspace(0, size - RUN, run_count(size)).astype(np.int64)


def positions_of(starts: NDArray[Any], size: int, run: int = RUN) -> NDArray[np.int64]:
    """The flat positions that the runs cover, sorted and each once."""
    positions = np.sort((starts[:, None] + np.arange(run)).ravel())
    kept: NDArray[np.int64] = positions[(np.diff(positions, prepend=-1) > 0) & (positions < size)]
    return kept
