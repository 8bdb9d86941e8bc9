"""Devices as a grid with named axes. All arithmetic on ranks is here.

With tp = 2, dp = 2 and pp = 2, the ranks are numbered as in Megatron-LM:

    pp 0:   dp 0: [0 1]   dp 1: [2 3]
    pp 1:   dp 0: [4 5]   dp 1: [6 7]

The four `AXES` make the devices. Any other axis is a view: the devices of one pipeline rank,
grouped in another way. Each row below covers them once, innermost first.

    activations      | tp  | cp | dp                       |
    dense weights    | tp  | dp_cp                         |
      under ZeRO     | tp  | dp_shard       | dp_replicate |
    experts          | etp | ep | edp                      |
      under ZeRO     | etp_ep   | edp_shard | dp_replicate |
"""

import math
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import NamedTuple, Self

from pipesim.model.divisors import require_divisor
from pipesim.scenario.layout import Parallel


class Axis(NamedTuple):
    name: str
    key: str
    """Of its degree, in the scenario's `parallel` section."""
    splits_batch: bool = False
    """Whether its ranks take different samples."""


AXES = (
    Axis("tp", "tensor"),
    Axis("cp", "context"),
    Axis("dp", "data", splits_batch=True),
    Axis("pp", "pipeline"),
)
"""Innermost first: neighbours along the first axis are neighbours in a node."""


class ReplicaAxes(NamedTuple):
    """The ranks that hold the same part of a weight, and see different tokens."""

    whole: str
    shard: str
    """One ZeRO group of them."""
    replicate: str = "dp_replicate"
    """Across the ZeRO groups, as in HSDP."""


DENSE_REPLICAS, EXPERT_REPLICAS = ReplicaAxes("dp_cp", "dp_shard"), ReplicaAxes("edp", "edp_shard")


class Mesh:
    batch_axes = tuple(axis.name for axis in AXES if axis.splits_batch)
    model_axes = tuple(axis.name for axis in AXES if not axis.splits_batch and axis.name != "pp")
    """Those whose ranks share the work of one layer on one micro-batch."""
    layer_axes = (*model_axes, "etp", "ep")
    """Those along which ranks meet inside a layer."""

    def __init__(self, *, sequence_parallel: bool = False, shard: int | None = None, **sizes: int):
        """Takes the sizes of `AXES`, `etp` and `ep`, each 1 if it is left out.

        `shard` is how many of the `dp` replicas make one ZeRO group: by default, all.
        """
        self._given, self._shard = dict(sizes), shard
        tp, cp, dp, pp = (sizes.pop(axis.name, 1) for axis in AXES)
        etp, ep = sizes.pop("etp", 1), sizes.pop("ep", 1)
        if sizes:
            raise ValueError(f"the mesh has no axis {', '.join(sizes)}")
        self.sequence_parallel = sequence_parallel and tp > 1
        """Whether the tensor ranks split the sequence between their regions."""
        self.stage_size = stage = tp * cp * dp
        """Devices in each pipeline rank."""
        self.world_size, zero_group = stage * pp, tp * cp * (shard or dp)
        bounds = {
            "tp": (1, tp),
            "cp": (tp, tp * cp),
            "dp": (tp * cp, stage),
            "pp": (stage, self.world_size),
            "dp_cp": (tp, stage),
            "dp_shard": (tp, zero_group),
            "dp_replicate": (zero_group, stage),
            "etp": (1, etp),
            "ep": (etp, etp * ep),
            "etp_ep": (1, etp * ep),
            "edp": (etp * ep, stage),
            "edp_shard": (etp * ep, zero_group),
        }
        self._strides = {axis: stride for axis, (stride, _) in bounds.items()}
        self.sizes = {axis: max(1, span // stride) for axis, (stride, span) in bounds.items()}
        self._groups: dict[tuple[str, ...], list[list[int]]] = {}

    @classmethod
    def of(cls, parallel: Parallel) -> Self:
        sizes = {axis.name: getattr(parallel, axis.key) or 1 for axis in AXES}
        if shard := parallel.shard:
            require_divisor(shard, sizes["dp"], "parallel.data", "parallel.shard")
            shard = shard if parallel.zero else None
        devices = parallel.ranks_per_layer * (shard or sizes["dp"])
        name = f"tensor x context x {'shard' if shard else 'data'}"
        etp, ep = parallel.expert_tensor, parallel.expert
        require_divisor(etp, devices, name, "parallel.expert_tensor")
        require_divisor(
            ep, devices // etp, name + " / expert_tensor" * (etp > 1), "parallel.expert"
        )
        return cls(sequence_parallel=parallel.sequence, shard=shard, etp=etp, ep=ep, **sizes)

    def size(self, *axes: str) -> int:
        return math.prod([self.sizes[axis] for axis in axes])

    def without(self, *axes: str) -> "Mesh":
        """One slice across some of the `AXES`, with its ranks numbered from 0."""
        sizes, shard = self._given | dict.fromkeys(axes, 1), None if "dp" in axes else self._shard
        return Mesh(sequence_parallel=self.sequence_parallel, shard=shard, **sizes)

    @property
    def model_size(self) -> int:
        """Devices in each pipeline rank of one replica."""
        return self.size(*self.model_axes)

    @property
    def stage_axes(self) -> list[str]:
        """All that lie within a pipeline rank, views included."""
        return [axis for axis in self.sizes if axis != "pp"]

    @staticmethod
    def replica_axes(placed_along: Collection[str]) -> ReplicaAxes:
        """Of a weight that has a placement along those axes."""
        return EXPERT_REPLICAS if "ep" in placed_along or "etp" in placed_along else DENSE_REPLICAS

    @cached_property
    def coordinates(self) -> list[Mapping[str, int]]:
        """For each rank, its place along each axis."""
        return [
            {axis: rank // self._strides[axis] % size for axis, size in self.sizes.items()}
            for rank in range(self.world_size)
        ]

    def replica_of(self, rank: int) -> int:
        """Which part of the batch it takes."""
        return self.coordinates[rank]["dp"]

    def groups(self, *axes: str) -> list[list[int]]:
        """The process groups: ranks that differ only along these axes, which may not overlap."""
        if axes not in self._groups:
            found: dict[int, list[int]] = {}
            for rank, coordinate in enumerate(self.coordinates):
                first = rank - sum(coordinate[axis] * self._strides[axis] for axis in axes)
                found.setdefault(first, []).append(rank)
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
