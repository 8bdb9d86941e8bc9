"""One tensor spread over the devices of a pipeline rank, after PyTorch's DTensor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, assert_never

import numpy as np

from pipesim.numerics.gradients import joined, rows_of, summed
from pipesim.ops.tensors import RowSparse
from pipesim.parallel.mesh import Mesh
from pipesim.parallel.placements import REPLICATE, Partial, Placement, Placements, Replicate, Shard

Parts = Sequence[Any]
"""What each rank of the mesh has of a tensor."""


@dataclass(frozen=True)
class TensorLayout:
    mesh: Mesh
    placements: Placements
    shape: tuple[int, ...]
    """Of the whole tensor."""

    def placed(self, placement: Placement, *axes: str) -> Self:
        """The same tensor, placed like this along those axes."""
        changes = {axis: placement for axis in axes if self.mesh.sizes[axis] > 1}
        return replace(self, placements={**self.placements, **changes}) if changes else self

    def local(self, whole: Any, rank: int) -> Any:
        """A rank's part. It may share memory with the whole."""
        for axis, placement in self.placements.items():
            whole = _part(
                whole, placement, self.mesh.sizes[axis], self.mesh.coordinates[rank][axis]
            )
        return whole

    def full(self, parts: Parts) -> list[Any]:
        """Each whole copy that the ranks hold between them. In a right run they are equal."""
        whole = replace(self, placements={})
        for axis in reversed(list(self.placements)) if parts else ():
            parts = self.redistributed(parts, axis, whole)
        return list({id(each): each for each in parts}.values())

    def redistributed(self, parts: Parts, axis: str, target: "TensorLayout") -> list[Any]:
        """An all-reduce, a reduce-scatter or an all-gather, as the placements on the axis imply."""
        results = list(parts)
        if self._along(axis) != target._along(axis):
            known: dict[tuple[int, ...], Parts] = {}  # groups often hold the very same arrays
            for group in self.mesh.groups(axis):
                own = [parts[rank] for rank in group]
                if (copies := known.get(key := tuple(map(id, own)))) is None:
                    copies = known[key] = self._combined(own, axis)
                for index, rank in enumerate(group):
                    whole = copies[index % len(copies)]
                    results[rank] = _part(whole, target._along(axis), len(group), index)
        return results

    def _along(self, axis: str) -> Placement:
        return self.placements.get(axis, REPLICATE)

    def _combined(self, group: Parts, axis: str) -> Parts:
        match placement := self._along(axis):
            case Replicate():
                return group
            case Partial():
                return [summed(group)]
            case Shard(dim) if placement == Shard(dim):
                return [joined(group, dim)]
            case Shard(dim):
                return _from_runs(group, placement, self.shape[dim])
        assert_never(placement)


def _part(whole: Any, placement: Placement, ranks: int, rank: int) -> Any:
    if not isinstance(placement, Shard):
        return whole
    dim = placement.dim
    length = whole.shape[dim]
    runs = [_narrowed(whole, dim, run) for run in placement.runs(length, ranks, rank)]
    own: Any = runs[0] if len(runs) == 1 else joined(runs, dim)
    if placement.multiple and (missing := placement.local_length(length, ranks) - own.shape[dim]):
        zeros = list(own.shape)
        zeros[dim] = missing
        own = np.concatenate([own, np.zeros(zeros, own.dtype)], dim)
    return own


def _from_runs(group: Parts, shard: Shard, length: int) -> list[Any]:
    """Without the padding, and once for each copy of a head."""
    held: dict[int, list[Any]] = {}
    for rank, part in enumerate(group):
        offset = 0
        for run in shard.runs(length, len(group), rank):
            end = offset + run.stop - run.start
            if end > offset:
                held.setdefault(run.start, []).append(
                    _narrowed(part, shard.dim, slice(offset, end))
                )
            offset = end
    runs = [held[start] for start in sorted(held)]
    if shard.sums_copies:
        return [joined([summed(copies) for copies in runs], shard.dim)]
    return [
        joined([copies[copy % len(copies)] for copies in runs], shard.dim)
        for copy in range(shard.copies(len(group)))
    ]


def _narrowed(tensor: Any, dim: int, run: slice) -> Any:
    if isinstance(tensor, RowSparse):  # tables are only ever cut into rows
        return rows_of(tensor, run)
    return tensor[(slice(None),) * (dim % tensor.ndim) + (run,)]
