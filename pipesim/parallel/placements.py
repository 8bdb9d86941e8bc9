"""How a tensor lies along one axis of the mesh, in the words of PyTorch's DTensor."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from pipesim.ops.ring_attention import balanced_runs
from pipesim.ops.tensors import Spec


@dataclass(frozen=True)
class Replicate:
    """Every rank has the whole tensor."""


@dataclass(frozen=True)
class Partial:
    """The tensor is the sum of what the ranks have."""


@dataclass(frozen=True)
class Shard:
    """Each rank has a part of one dimension: by default a run, as even as can be."""

    dim: int
    heads: tuple[int, ...] = ()
    """The dimension is made of these groups of heads, and a rank has its share of each group.

    Where a group has fewer heads than there are ranks, neighbouring ranks hold copies of one.
    """
    multiple: int = 0
    """Unless 0, the dimension is padded with zeros until each rank has a multiple of this."""
    sums_copies: bool = False
    """For a gradient: copies of a head are partial sums."""
    is_balanced: bool = False
    """Each rank has an early run and a late one, which evens out causal attention."""

    def copies(self, ranks: int) -> int:
        """How many ranks hold the head that most of them hold."""
        return max(1, ranks // min(self.heads, default=ranks))

    def local_length(self, length: int, ranks: int) -> int:
        """With any padding, on the rank that has most."""
        if self.heads:
            return sum(run.stop - run.start for run in self.runs(length, ranks, 0))
        step = self.multiple or 1
        return -(-length // (ranks * step)) * step

    def runs(self, length: int, ranks: int, rank: int) -> list[slice]:
        """The parts of the whole dimension that a rank has, in the order that it has them."""
        if self.is_balanced:
            return balanced_runs(length, ranks, rank)
        if self.multiple:
            own = self.local_length(length, ranks)
            return [slice(min(length, rank * own), min(length, (rank + 1) * own))]
        if not self.heads:
            return [slice(length * rank // ranks, length * (rank + 1) // ranks)]
        width, before, runs = length // sum(self.heads), 0, []
        for count in self.heads:
            first = before + count * rank // ranks
            runs.append(slice(first * width, (first + local_heads(count, ranks)) * width))
            before += count
        return runs

    def local_spec(self, whole: Spec, ranks: int) -> Spec:
        shape = list(whole.shape)
        shape[self.dim] = self.local_length(shape[self.dim], ranks)
        return replace(whole, shape=tuple(shape))


Placement = Replicate | Partial | Shard
Placements = Mapping[str, Placement]
"""By axis, in the order that the whole is cut. It is replicated along any that is left out."""

REPLICATE, PARTIAL = Replicate(), Partial()


def local_heads(heads: int, ranks: int) -> int:
    return max(1, heads // ranks)
