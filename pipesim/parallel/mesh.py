"""Devices as a grid with named axes. All arithmetic on ranks is here.

With tp = 2, dp = 2 and pp = 2, the ranks are numbered as in Megatron-LM:

    pp 0:   dp 0: [0 1]   dp 1: [2 3]
    pp 1:   dp 0: [4 5]   dp 1: [6 7]
"""

import math
from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate
from operator import mul
from typing import NamedTuple, Self

from pipesim.scenario.layout import Parallel


class Axis(NamedTuple):
    name: str
    key: str
    """Of its degree, in the scenario's `parallel` section."""
    splits_batch: bool = False
    """Whether its ranks take different samples, so that their gradients must be summed."""


AXES = (Axis("tp", "tensor"), Axis("dp", "data", splits_batch=True), Axis("pp", "pipeline"))
"""Innermost first: neighbours along the first axis are neighbours in a node."""


class Mesh:
    batch_axes = tuple(axis.name for axis in AXES if axis.splits_batch)
    model_axes = tuple(axis.name for axis in AXES if not axis.splits_batch and axis.name != "pp")
    """Those whose ranks share the work of one layer on one micro-batch."""

    def __init__(self, *, sequence_parallel: bool = False, **sizes: int):
        """An axis that is left out has size 1."""
        self.sizes = {axis.name: sizes.pop(axis.name, 1) for axis in AXES}
        if sizes:
            raise ValueError(f"the mesh has no axis {', '.join(sizes)}")
        self.sequence_parallel = sequence_parallel and self.sizes["tp"] > 1
        """Whether the tensor ranks split the sequence between their regions."""
        *strides, self.world_size = accumulate(self.sizes.values(), mul, initial=1)
        self._strides = dict(zip(self.sizes, strides, strict=True))
        self.stage_size = self.world_size // self.sizes["pp"]
        """Devices in each pipeline rank."""
        self._groups: dict[tuple[str, ...], list[list[int]]] = {}

    @classmethod
    def of(cls, parallel: Parallel) -> Self:
        sizes = {axis.name: getattr(parallel, axis.key) or 1 for axis in AXES}
        return cls(sequence_parallel=parallel.sequence, **sizes)

    def size(self, *axes: str) -> int:
        return math.prod([self.sizes[axis] for axis in axes])

    def without(self, *axes: str) -> "Mesh":
        """One slice across those axes, with its ranks numbered from 0."""
        sizes = self.sizes | dict.fromkeys(axes, 1)
        return Mesh(sequence_parallel=self.sequence_parallel, **sizes)

    @property
    def model_size(self) -> int:
        """Devices in each pipeline rank of one replica."""
        return self.size(*self.model_axes)

    @cached_property
    def coordinates(self) -> list[Mapping[str, int]]:
        """For each rank, its place along each axis."""
        return [
            {axis: rank // self._strides[axis] % size for axis, size in self.sizes.items()}
            for rank in range(self.world_size)
        ]

    def replica_of(self, rank: int) -> int:
        """Which part of the batch it takes."""
        return next(group.index(rank) for group in self.groups(*self.batch_axes) if rank in group)

    def groups(self, *axes: str) -> list[list[int]]:
        """The process groups: ranks that differ only along these axes."""
        if axes not in self._groups:
            fixed = [axis for axis in self.sizes if axis not in axes]
            if len(fixed) + len(axes) != len(self.sizes):
                raise KeyError(axes)
            found: dict[tuple[int, ...], list[int]] = {}
            for rank, coordinate in enumerate(self.coordinates):
                found.setdefault(tuple(coordinate[axis] for axis in fixed), []).append(rank)
            self._groups[axes] = list(found.values())
        return self._groups[axes]

    def ranks_between(self, first_pp_rank: int, last_pp_rank: int) -> range:
        return range(first_pp_rank * self.stage_size, (last_pp_rank + 1) * self.stage_size)

    def spans(self, axis: str, pp_rank: int, most: int) -> list[range]:
        """A pipeline rank's first few runs of ranks, each of which holds whole groups of the axis.

        Unlike `groups`, it takes no longer on a large mesh.
        """
        length = self._strides[axis] * self.sizes[axis]
        starts = self.ranks_between(pp_rank, pp_rank)[::length][:most]
        return [range(start, start + length) for start in starts]
