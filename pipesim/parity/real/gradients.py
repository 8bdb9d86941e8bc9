"""The ranks' gradients of one step, as evidence for the diagnosis."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pipesim.numerics.gradients import norm
from pipesim.ops.tensors import Array
from pipesim.parity.diagnosis.evidence import Evidence, GradientCopy, WeightEvidence, examine
from pipesim.parity.diagnosis.measures import ratio
from pipesim.parity.diagnosis.precision import Precision
from pipesim.parity.real.by_value import is_distinctive
from pipesim.parity.real.matching import Matching
from pipesim.parity.real.micro_batches import micro_batch_weights
from pipesim.parity.real.placements import Placement, taken
from pipesim.parity.real.reference import unwrapped
from pipesim.parity.real.runs import HeldWeight
from pipesim.parity.real.sorting import distinct
from pipesim.progress import Progress

_SLIVER_SHARE = 0.05


class GradientShard(NamedTuple):
    """Values of the reference's weight that the same tensors of the run hold."""

    wanted: Array | None
    holders: list[tuple[Placement, Array | None]]
    """Each with the indices of those values in its own gradient."""


def shards_of(placements: list[Placement], step: int) -> list[GradientShard]:
    """Groups the values by who holds them. Two stages under ZeRO cut a tie at different places."""
    held = [(p, *p.indices("grad", step)) for p in placements if p.weight.has("grad", step)]
    if all(wanted is None for _, _, wanted in held):
        return [GradientShard(None, [(each, None) for each, _, _ in held])] if held else []
    known = [
        [np.arange(p.target.stored_count) if each is None else each for each in (own, wanted)]
        for p, own, wanted in held
    ]
    union = distinct(np.concatenate([wanted for _, wanted in known]))
    lookups, labels = [], np.zeros(len(union), np.int64)
    for own, wanted in known:
        lookups.append(lookup := np.full(len(union), -1))
        lookup[np.searchsorted(union, wanted)] = own
        labels = np.unique(2 * labels + (lookup >= 0), return_inverse=True)[1]
    groups = [np.flatnonzero(labels == label) for label in range(labels.max(initial=-1) + 1)]
    holders: list[list[tuple[Placement, Array | None]]] = [
        [(each[0], at[group]) for each, at in zip(held, lookups, strict=True) if at[group[0]] >= 0]
        for group in groups
    ]
    # A value that only some holders could place would pass for a weight that only those have.
    most = max(map(len, holders), default=0)
    return [
        GradientShard(union[group], own)
        for group, own in zip(groups, holders, strict=True)
        if len(own) == most or len(group) > _SLIVER_SHARE * len(union)
    ]


def evidence_of(
    matching: Matching,
    step: int,
    precision: Precision,
    micro_batches: int | None,
    progress: Progress,
) -> Evidence:
    targets = matching.reference.weights
    level = matching.reference.noise_level(step)
    weights: list[WeightEvidence] = []
    for done, target in enumerate(targets):
        progress("comparing", done, len(targets))
        weights += _examined(matching, target, step, level, precision)
    ranks = max(matching.ranks_per_stage)
    measured = micro_batch_weights(matching, step, precision)
    return Evidence(weights, precision, micro_batches, ranks, ranks, measured)


def _examined(
    matching: Matching, target: HeldWeight, step: int, level: float, precision: Precision
) -> Iterator[WeightEvidence]:
    """A gradient that one side lacks is zero there."""
    placements = [p for p in matching.placements[target] if step < len(p.weight.rank.steps)]
    shards = shards_of(placements, step)
    if not placements or not (shards or target.has("grad", step)):
        return
    whole = target.read("grad", step) if target.has("grad", step) else np.zeros(target.stored_count)
    gradients = {p: p.weight.read("grad", step) for shard in shards for p, _ in shard.holders}
    if not shards:
        gradients = {placements[0]: np.zeros_like(whole)}
        shards = [GradientShard(None, [(placements[0], None)])]
    if len(unclaimed := _unclaimed(placements)):
        least = min(gradients, key=lambda each: norm(gradients[each]))
        blank = replace(least, own=np.arange(len(unclaimed)), wanted=unclaimed)
        gradients[blank] = np.zeros(len(unclaimed), whole.dtype)
        shards.append(GradientShard(unclaimed, [(blank, None)]))
    parts = [taken(whole, shard.wanted) for shard in shards]
    # A sample is scaled to the whole tensor's norm, which the rules on clipping go by.
    is_sampled = any(each.is_sampled for each in placements)
    seen = math.hypot(*map(norm, parts)) if is_sampled else 0.0
    overall = target.gradient_norm(step) / seen if seen else 1.0
    spread = Counter(each for shard in shards for each, _ in shard.holders)
    uses = matching.uses(target)
    is_shared = len({rank for rank, _ in uses}) < len(uses) or (
        len(uses) == 1 and matching.reference.is_tied(target)
    )
    for shard, wanted in zip(shards, parts, strict=True):
        rows = _Rows(target, shard.wanted)
        copies, factor, (first, indices) = [], overall, shard.holders[0]
        if seen and len(shards) > 1 and spread[first] == matching.parts[first.weight] == 1:
            exact = ratio(first.weight.gradient_norm(step), norm(taken(gradients[first], indices)))
            factor = exact if 0 < exact < math.inf else overall
        for each, own in shard.holders:
            weight, values = each.weight, taken(gradients[each], own)
            if not math.isfinite(weight.gradient_norm(step)):  # perhaps outside the sample
                values = np.full_like(values, np.nan)
            tensor, pp_rank = rows.arranged(values, factor), matching.pp_rank[weight.device]
            copies.append(GradientCopy(unwrapped(weight.name), weight.device, tensor, pp_rank))
        count = len(wanted) * (target.size / sum(map(len, parts)) if seen else 1)
        floor = level * math.sqrt(count)
        yield examine(
            target.name, copies, rows.arranged(wanted, factor), floor, precision, is_shared
        )


def _unclaimed(placements: list[Placement]) -> Array:
    """A constant's shards are placed by their gradients, so a wrong one may leave a gap."""
    target = placements[0].target
    claimed = [p.wanted for p in placements if p.wanted is not None and not p.is_sampled]
    if len(claimed) < len(placements) or is_distinctive(target):
        return np.empty(0, int)
    return np.delete(np.arange(target.stored_count), np.concatenate(claimed))


class _Rows:
    """Puts some of a matrix's values back into rows. Zeros, which change no fit, fill those up."""

    def __init__(self, target: HeldWeight, indices: Array | None):
        self._shape = (target.shape[0], -1) if len(target.shape) > 1 and target.size else (-1,)
        self._cells: tuple[Array, Array] | None = None
        if len(self._shape) > 1 and (indices is not None or target.positions is not None):
            rows = target.positions_at(indices) // (target.size // target.shape[0])
            _, firsts, rows = np.unique(rows, return_index=True, return_inverse=True)
            self._cells = rows, np.arange(len(rows)) - firsts[rows]

    def arranged(self, values: Array, factor: float) -> Array:
        values = values if factor == 1 else values * factor
        if self._cells is None:
            return values.reshape(self._shape)
        matrix = np.zeros([int(each.max()) + 1 for each in self._cells], values.dtype)
        matrix[self._cells] = values
        return matrix
