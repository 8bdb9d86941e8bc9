"""Finding a rank's values in the reference, whatever its names and however it is cut.

Four neighbouring values of a random weight occur nowhere else. So a join on such windows places
row and column shards, fused and interleaved matrices, stacked experts and flat buffers alike.
"""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from pipesim.numerics.arithmetic import as_bf16
from pipesim.ops.tensors import Array
from pipesim.parity.real.placements import Placement, at_positions, weight_tolerance
from pipesim.parity.real.runs import HeldWeight
from pipesim.parity.real.sorting import distinct, occurring_once
from pipesim.recording.hooks import sampling

_MOST_JOINED = 2**20
"""Of a larger tensor, only the sample that a recording would have is placed."""
_INDEXED_KEYS = 512
_LEAST_WINDOWS, _LEAST_SHARE = 4, 0.01
_DISTINCT_VALUES, _DISTINCT_SHARE = 100, 0.5
_ELEMENT_SLACK = 4
_LEAST_WIDTH = 8
"""A convolution's kernel is narrower, and nothing shards that axis."""


class _Windows(NamedTuple):
    keys: Array
    """Sorted, and only those that occur once."""
    members: Array
    """The indices of each one's stored values."""
    is_sampled: bool


def bf16_codes(values: Array) -> Array:
    return (as_bf16(values).view(np.uint32) >> 16).astype(np.uint16)


def windows_of(
    values: Array, positions: Array, indices: Array, width: int = 0
) -> tuple[Array, Array]:
    """Keys and members, for values at these sorted flat positions in rows of `width`.

    No window spans two rows, since in a column shard those are no neighbours in the whole.
    """
    keys = sampling.keys_of(bf16_codes(values))
    firsts, lasts = positions[: len(keys)], positions[sampling.WINDOW - 1 :]
    is_window = lasts - firsts < sampling.WINDOW
    if width >= _LEAST_WIDTH:
        is_window &= firsts // width == lasts // width
    once = occurring_once(keys := keys[is_window])
    starts = np.flatnonzero(is_window)[once]
    return keys[once], np.stack([indices[n:][starts] for n in range(sampling.WINDOW)], axis=1)


def _windows(weight: HeldWeight, through_fp16: bool = False, transposed: bool = False) -> _Windows:
    values, positions = weight.read("weight"), weight.positions
    indices = None
    if positions is None and len(values) > _MOST_JOINED:
        parts = (bf16_codes(values[part]) for part in sampling.chunk_slices(len(values)))
        starts = sampling.run_starts(parts, len(values))
        indices = positions = sampling.positions_of(
            np.empty(0, int) if starts is None else starts, len(values)
        )
    indices = np.arange(len(values)) if indices is None else indices
    is_sampled = positions is not None
    positions = indices if positions is None else positions
    if transposed:
        indices = indices.reshape(weight.shape).T.ravel()
    values = values[indices].astype(np.float16) if through_fp16 else values[indices]
    width = weight.shape[0 if transposed else -1]
    return _Windows(*windows_of(values, positions, indices, width), is_sampled)


def is_distinctive(weight: HeldWeight) -> bool:
    """Whether its values can place it, as those of a constant or of a fresh norm cannot."""
    summary = weight.summary("weight")
    if summary is None or summary.is_constant or weight.size < 2 * sampling.WINDOW:
        return False
    count = len(distinct(bf16_codes(summary.sample)))
    return count >= min(_DISTINCT_VALUES, _DISTINCT_SHARE * len(summary.sample))


class ValueIndex:
    def __init__(self, targets: list[HeldWeight]):
        self._targets = list(filter(is_distinctive, targets))
        self._windows = lru_cache(maxsize=8)(_windows)

    @cached_property
    def _index(self) -> tuple[Array, Array]:
        """A few keys of each target, and whose they are."""
        every = (_windows(each).keys for each in self._targets)
        keys = [each[:: 1 + len(each) // _INDEXED_KEYS] for each in every]
        owners = np.repeat(np.arange(len(keys)), [len(each) for each in keys])
        return np.concatenate([np.empty(0, np.uint64), *keys]), owners

    def find(self, weight: HeldWeight, named: HeldWeight | None) -> list[Placement]:
        """Its placement in every target that has some of its values."""
        keys, owners = self._index
        can_transpose = (
            len(weight.shape) == 2 and weight.stored_count == weight.size <= _MOST_JOINED
        )
        for transposed in (False, True) if can_transpose else (False,):
            own = self._windows(weight, False, transposed).keys
            likely = [self._targets[i] for i in np.unique(owners[found_in(own, keys) >= 0])]
            likely += [named] if named in self._targets and named not in likely else []
            if found := [p for target in likely if (p := self._join(weight, target, transposed))]:
                return found
        return []

    def _join(self, weight: HeldWeight, target: HeldWeight, transposed: bool) -> Placement | None:
        through_fp16 = "fp16" in (weight.facts().format, target.facts().format)
        a = self._windows(weight, through_fp16, transposed)
        b = self._windows(target, through_fp16, False)
        at = found_in(b.keys, a.keys)
        least = max(min(_LEAST_WINDOWS, len(a.keys)), _LEAST_SHARE * min(len(a.keys), len(b.keys)))
        if not (at >= 0).any() or np.count_nonzero(at >= 0) < least:
            return None
        own, wanted = _agreed(a.members[at >= 0].ravel(), b.members[at[at >= 0]].ravel())
        same_places = np.array_equal(weight.positions_at(own), target.positions_at(wanted))
        if weight.shape == target.shape and same_places:
            whole = at_positions(weight, target, None)
            return whole if whole.has_same_values else None
        x, y = weight.read("weight")[own], target.read("weight")[wanted]
        typical = np.sqrt(np.mean(np.square(y, dtype=float)))
        limit = _ELEMENT_SLACK * weight_tolerance(weight, target) * (abs(y) + typical)
        if (are_close := abs(x.astype(float) - y) <= limit).mean() < _DISTINCT_SHARE:
            return None
        is_sampled = a.is_sampled or b.is_sampled
        return Placement(weight, target, own[are_close], wanted[are_close], is_sampled)

    def placeable(self, target: HeldWeight) -> int:
        """How many of its values a join can place. A row of zeros has no keys of its own."""
        return len(distinct(self._windows(target, False, False).members))


def found_in(ranked: Array, keys: Array) -> Array:
    """Each key's index in the sorted array, or -1."""
    if not len(ranked):
        return np.full(len(keys), -1)
    at = np.minimum(np.searchsorted(ranked, keys), len(ranked) - 1)
    return np.where(ranked[at] == keys, at, -1)


def _agreed(own: Array, wanted: Array) -> tuple[Array, Array]:
    """Each pair once. At a shard's edge a window can match by chance, and then claims conflict."""
    span = wanted.max() + 1
    own, wanted = np.divmod(distinct(own * span + wanted), span)
    kept = occurring_once(own)
    kept = kept[occurring_once(wanted[kept])]
    return own[kept], wanted[kept]
