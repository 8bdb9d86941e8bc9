"""A device's KV cache, and how a batch finds its tokens in it: through block tables, as in vLLM.

slot = block table[position // block_tokens] * block_tokens + position % block_tokens

Layers that see only a window have tables of their own, from which the blocks behind it are freed.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pipesim.ops.attention import Attention
from pipesim.ops.tensors import Array

NULL_BLOCK = 0
"""Stands in a table for a block that was freed. Nothing is ever written to it."""


def first_key(op: Attention, first_query: int) -> int:
    """No earlier token is read. The operator counts its chunks from the first key it is given."""
    if op.chunk:
        return first_query - first_query % op.chunk
    return max(0, first_query - op.window + 1) if op.window else 0


class Segment(NamedTuple):
    """One request's tokens in a batch: a chunk of its prompt, or the one that it decodes."""

    request: int
    start: int
    """The position of the first. All before it are in the cache."""
    tokens: int
    samples: bool
    """Whether the last one's logits give the request its next token."""
    block_table: tuple[int, ...]
    window_table: tuple[int, ...]

    @property
    def end(self) -> int:
        return self.start + self.tokens


@dataclass(frozen=True)
class PagedBatch:
    segments: tuple[Segment, ...]
    block_tokens: int
    returned: int
    """How many batches had come back from the last stage when this one set out."""

    def slots(self, op: Attention, segment: Segment, first: int) -> Array:
        """Of the request's tokens from position `first` to the segment's end."""
        table = segment.window_table if op.window or op.chunk else segment.block_table
        index, offset = np.divmod(np.arange(first, segment.end), self.block_tokens)
        slots: Array = np.array(table)[index] * self.block_tokens + offset
        return slots

    def new_slots(self, op: Attention) -> Array:
        """Where each of the batch's tokens is written: vLLM's `slot_mapping`."""
        return np.concatenate([self.slots(op, each, each.start) for each in self.segments])

    @property
    def cache_slots(self) -> int:
        """How many a cache needs for this batch."""
        highest = max(max(each.block_table + each.window_table) for each in self.segments)
        return (highest + 1) * self.block_tokens

    @cached_property
    def positions(self) -> Array:
        return np.concatenate([np.arange(each.start, each.end) for each in self.segments])

    @cached_property
    def sampling(self) -> list[Segment]:
        return [each for each in self.segments if each.samples]

    @cached_property
    def sampled_rows(self) -> Array:
        """Among the batch's tokens, the last of each segment that samples."""
        ends: Array = np.cumsum([each.tokens for each in self.segments])
        return ends[[each.samples for each in self.segments]] - 1


class PagedCache:
    """One device's. A slot holds NaN until it is written, and then whatever was written last.

    So a read through a wrong block table gives NaN or another request's values, and shows.
    """

    def __init__(self, slots: int):
        self._slots = slots
        self.pools: dict[Hashable, Array] = {}
        """[slots, width], for each tensor that is cached."""

    def write(self, name: Hashable, slots: Array, values: Array) -> None:
        """`values` are [1, tokens, width]."""
        if name not in self.pools:
            self.pools[name] = np.full((self._slots, values.shape[-1]), np.nan, values.dtype)
        self.pools[name][slots] = values[0]

    def read(self, name: Hashable, slots: Array) -> Array:
        values: Array = self.pools[name][None, slots]
        return values
