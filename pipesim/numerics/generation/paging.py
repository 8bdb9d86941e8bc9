"""A device's KV cache, and how a batch finds its tokens in it: through block tables, as in vLLM.

slot = block table[position // block_tokens] * block_tokens + position % block_tokens
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pipesim.ops.tensors import Array


class Segment(NamedTuple):
    """One request's tokens in a batch: a chunk of its prompt, or the one that it decodes."""

    request: int
    start: int
    """The position of the first. All before it are in the cache."""
    tokens: int
    samples: bool
    """Whether the last one's logits give the request its next token."""
    block_table: tuple[int, ...]

    @property
    def end(self) -> int:
        return self.start + self.tokens


@dataclass(frozen=True)
class PagedBatch:
    segments: tuple[Segment, ...]
    block_tokens: int
    returned: int
    """How many batches had come back from the last stage when this one set out."""

    def slots(self, segment: Segment, first: int) -> Array:
        """Of the request's tokens from position `first` to the segment's end."""
        index, offset = np.divmod(np.arange(first, segment.end), self.block_tokens)
        slots: Array = np.array(segment.block_table)[index] * self.block_tokens + offset
        return slots

    @cached_property
    def new_slots(self) -> Array:
        """Where each of the batch's tokens is written: vLLM's `slot_mapping`."""
        return np.concatenate([self.slots(each, each.start) for each in self.segments])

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
