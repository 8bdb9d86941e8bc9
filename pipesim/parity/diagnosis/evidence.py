"""What a diagnosis is given: statistics of each weight's gradients against the reference's.

It holds no tensors and no switches, so it is the same for a simulated run and a real one.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from pipesim.numerics.gradients import summed
from pipesim.ops.tensors import Array, Gradient
from pipesim.parity.diagnosis import names
from pipesim.parity.diagnosis.measures import (
    NO_ROWS,
    Fit,
    Rows,
    fit,
    fit_rows,
    relative_error,
    span_error,
)
from pipesim.parity.diagnosis.precision import Precision


class GradientCopy(NamedTuple):
    """One holder's gradient of a weight.

    Copies with the same name and pipeline rank are replicas: data-parallel ones, or the tensor
    ranks' copies of a weight that they do not shard. Any others are the copies of a tie.
    """

    name: str
    device: int
    tensor: Gradient
    pp_rank: int | None = None
    """If it is not `device`."""


class CopyFit(NamedTuple):
    name: str
    """The weight's, in the reference."""
    device: int
    pp_rank: int
    fit: Fit
    rows: Rows
    shape: tuple[int, ...]

    @property
    def is_matrix(self) -> bool:
        return sum(size > 1 for size in self.shape) > 1

    def divided(self, factor: float) -> "CopyFit":
        if factor == 1:
            return self
        return self._replace(fit=self.fit.divided(factor), rows=self.rows.divided(factor))


class Parts(NamedTuple):
    """Copies of one gradient that differ, and so may be parts that were never added up."""

    copies: list[CopyFit]
    total: Fit
    span_error: float
    """What is left of the reference's gradient when each copy may have a factor of its own."""


@dataclass(frozen=True)
class WeightEvidence:
    """For one weight, or for one shard of it."""

    copies: list[CopyFit]
    tie_parts: Parts | None
    replica_parts: Parts | None
    shared_on_device: bool
    """Whether two stages or layers of one device may use the weight."""
    contributions: Fit | None = None
    """Of the sum of what its uses gave, where a run shows that."""

    @property
    def name(self) -> str:
        return self.copies[0].name

    @property
    def holders(self) -> int:
        return len({copy.pp_rank for copy in self.copies})

    @property
    def copies_differ(self) -> bool:
        return bool(self.tie_parts or self.replica_parts)


def examine(
    name: str,
    held: Sequence[GradientCopy],
    wanted: Gradient,
    floor: float,
    precision: Precision,
    shared_on_device: bool,
) -> WeightEvidence:
    """`wanted` is the reference's gradient, and `floor` the norm under which it is mere noise."""
    limit, copies = precision.copy_tolerance, []
    replicas: defaultdict[tuple[int, str], list[tuple[CopyFit, Gradient]]] = defaultdict(list)
    for own_name, device, tensor, pp_rank in held:
        own = fit(tensor, wanted, floor)
        is_right = own.error() <= limit and not precision.is_narrow
        rows = NO_ROWS if is_right else fit_rows(tensor, wanted)
        copy = CopyFit(
            name, device, device if pp_rank is None else pp_rank, own, rows, wanted.shape
        )
        copies.append(copy)
        replicas[copy.pp_rank, own_name].append((copy, tensor))

    def parts(group: Iterable[tuple[CopyFit, Gradient]]) -> Parts | None:
        distinct: list[tuple[CopyFit, Gradient]] = []
        for copy, tensor in group:
            if not any(relative_error(tensor, other, floor) <= limit for _, other in distinct):
                distinct.append((copy, tensor))
        if len(distinct) < 2:
            return None
        tensors = [tensor for _, tensor in distinct]
        total = fit(summed(tensors), wanted, floor)
        return Parts([copy for copy, _ in distinct], total, span_error(tensors, wanted))

    of_tie = parts(group[0] for group in replicas.values())
    of_replicas = next(filter(None, map(parts, replicas.values())), None)
    return WeightEvidence(copies, of_tie, of_replicas, shared_on_device)


class MicroBatchWeights(NamedTuple):
    """How much each backward pass counts in the run's gradient, over how much it should."""

    weights: Array
    uncertainty: float
    """Of a weight, relative to it."""
    are_means: bool
    """Whether the passes count equally in the run, and in the reference by shares that add up to
    one, as counts of targets do."""


@dataclass(frozen=True)
class Evidence:
    weights: Sequence[WeightEvidence]
    precision: Precision
    micro_batches: int | None
    ranks_per_stage: int = 1
    """Ranks that a sum in place of a mean may have run over, which would explain such a factor."""
    expert_ranks: int = 1
    """Ranks that a layer's experts may be spread over."""
    micro_batch_weights: MicroBatchWeights | None = None

    @cached_property
    def copies(self) -> list[CopyFit]:
        return copies_of(self.weights)

    @cached_property
    def least_holders(self) -> int:
        """On how many pipeline ranks even an untied weight is: two under DualPipe."""
        return min(each.holders for each in self.weights)

    def is_tied(self, weight: WeightEvidence) -> bool:
        is_copied = weight.holders > self.least_holders
        return weight.shared_on_device or is_copied

    @cached_property
    def tied(self) -> list[WeightEvidence]:
        return list(filter(self.is_tied, self.weights))

    @cached_property
    def untied(self) -> list[CopyFit]:
        """The gradients that no tie touches, which show what happened to all."""
        return copies_of(each for each in self.weights if not self.is_tied(each))

    @cached_property
    def has_experts(self) -> bool:
        return any(names.is_expert(each.name) for each in self.weights)

    @cached_property
    def by_pp_rank(self) -> dict[int, list[CopyFit]]:
        return self._once_for_each(lambda copy: copy.pp_rank)

    @cached_property
    def by_device(self) -> dict[int, list[CopyFit]]:
        return self._once_for_each(lambda copy: copy.device)

    def _once_for_each(self, place: Callable[[CopyFit], int]) -> dict[int, list[CopyFit]]:
        held: defaultdict[int, list[CopyFit]] = defaultdict(list)
        for each in self.weights:
            for number, copy in {place(copy): copy for copy in reversed(each.copies)}.items():
                held[number].append(copy)
        return dict(sorted(held.items()))

    @cached_property
    def reference_norm(self) -> float:
        return math.hypot(*(each.copies[0].fit.size for each in self.weights))

    def divided(self, factor: float) -> "Evidence":
        """With that factor taken out of every copy of every gradient."""
        weights = [
            replace(each, copies=[copy.divided(factor) for copy in each.copies])
            for each in self.weights
        ]
        return replace(self, weights=weights)

    def is_near(self, scale: float, wanted: float) -> bool:
        return abs(scale - wanted) <= self.precision.scale_tolerance * abs(wanted)

    def as_micro_batches(self, factor: float) -> int | None:
        """The number of micro-batches, if that is what `factor` is."""
        count = self.micro_batches or (round(factor) if math.isfinite(factor) else 0)
        return count if count > 1 and self.is_near(factor, count) else None


def copies_of(weights: Iterable[WeightEvidence]) -> list[CopyFit]:
    return [copy for each in weights for copy in each.copies]


def median_scale(copies: Sequence[CopyFit]) -> float:
    above_noise = [copy.fit.scale for copy in copies if copy.fit.is_above_noise]
    return statistics.median(above_noise or [copy.fit.scale for copy in copies] or [1.0])
