"""A layer's tensor-parallel plan: which operators have their weights cut, and how.

Plans are written by hand, as torchtitan's are. An operator with no style keeps its weights whole
and works on whichever part of its input the rank has. `parallel.shard` carries the plan out.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Colwise:
    """A linear layer of which each rank computes some of the output features."""

    heads: tuple[int, ...] = ()
    """If the features are heads, how many: one count, or one each for packed q, k and v."""


@dataclass(frozen=True)
class Rowwise:
    """A linear layer of which each rank reads some of the input features, for a partial sum."""


@dataclass(frozen=True)
class VocabParallel:
    """An embedding or a head of which each rank holds some of the tokens."""


@dataclass(frozen=True)
class ByHead:
    """An operator on a rank's heads, whose weights have a part for each of this many heads."""

    heads: int


@dataclass(frozen=True)
class SharedHead:
    """An operator that gives one head, of which every rank needs a copy for all tokens."""


@dataclass(frozen=True)
class Routed:
    """Part of an expert layer, on a rank's own tokens. The expert axes cut its weights instead."""


Style = Colwise | Rowwise | VocabParallel | ByHead | SharedHead | Routed
