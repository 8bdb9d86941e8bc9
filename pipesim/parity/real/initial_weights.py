"""Does the run hold the reference's weights: all of them, unchanged, and each in its place?"""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np

from pipesim.parity.diagnosis import names
from pipesim.parity.diagnosis.causes import Cause, Diagnosis
from pipesim.parity.diagnosis.findings import ErrorTable, Finding
from pipesim.parity.diagnosis.measures import relative_error
from pipesim.parity.real.by_value import is_distinctive
from pipesim.parity.real.matching import Matching
from pipesim.parity.real.placements import Placement, at_positions
from pipesim.parity.real.runs import HeldWeight
from pipesim.parity.real.sorting import distinct

_PLACED_SHARE, _PLACED_SHARE_OF_A_SAMPLE = 0.99, 0.55
"""A shard's edges lose a few values. A sample loses more: the runs that cross them, and in fp16
the keys that rounding twice has changed."""
_UNRELATED = 0.5
"""The gradients of two layers differ by more."""


def differing(matching: Matching) -> list[Placement]:
    return [each for each in matching.differing if not matching.is_spare(each)]


def unequal_copies(matching: Matching, table: ErrorTable) -> Finding | None:
    """Where one holder starts with the reference's values, another that does not is at fault."""
    wrong, witnesses = differing(matching), []
    for each in wrong:
        right = [p for p in matching.placements[each.target] if not matching.is_spare(p)]
        of_tie = [p for p in right if matching.use_of(p) != matching.use_of(each)]
        is_tie = matching.reference.is_tied(each.target) or not names.numbers_in(each.weight.name)
        replicas = [p for p in right if p.weight.shape == p.target.shape and p not in of_tie]
        if not (found := (of_tie if is_tie else []) or replicas):
            return None
        witnesses.append((found[0], found is of_tie))
    if not wrong:
        return None
    first, (witness, _) = wrong[0], witnesses[0]
    divergence = table.reject(
        "weights", first.weight.name, first.weight.device, first.weight_error()
    )
    summary = first.weight.summary("weight")
    state = "has other values" if summary and summary.norm else "is all zero: it was never loaded"
    evidence = f"Before the step, {first.weight} {state}, while {witness.weight} is right."
    if all(is_tie for _, is_tie in witnesses):
        return Finding(divergence, Diagnosis(Cause.TIE_INIT_DIFFERS, evidence))
    evidence += " Replicas must start out equal: broadcast their weights, or seed them alike."
    return Finding(divergence, Diagnosis(Cause.UNKNOWN, evidence))


def unheld(matching: Matching) -> list[HeldWeight]:
    """The reference's weights that the ranks lack, wholly or in part."""
    named = {each.target for each in matching.differing}
    return [
        t for t in matching.placements if t.size and t not in named and not _is_held(matching, t)
    ]


def _is_held(matching: Matching, target: HeldWeight) -> bool:
    own = matching.placements[target]
    if any(each.wanted is None or each.weight.shape == target.shape for each in own):
        return True
    if not is_distinctive(target):
        return sum(each.weight.size for each in own) >= target.size
    shards = {each.wanted.tobytes(): each for each in own if each.wanted is not None}
    if sum(each.weight.size for each in shards.values()) < target.size:
        return False
    if any(each.is_sampled and each.weight.size > target.size for each in own):
        return True  # a larger tensor's sample is thinner, so its count says nothing
    count = len(distinct(np.concatenate([each.wanted for each in own if each.wanted is not None])))
    share = _PLACED_SHARE_OF_A_SAMPLE if any(p.is_sampled for p in own) else _PLACED_SHARE
    return count >= share * matching.index.placeable(target)


class Misplaced(NamedTuple):
    placement: Placement
    rightful: HeldWeight
    """The reference's weight that belongs there."""
    evidence: str


def misplaced(matching: Matching, lacking: list[HeldWeight]) -> Iterator[Misplaced]:
    """Signs that a layer has another's weights. They count only if the results are wrong too."""
    used = [each for each in matching.used if is_distinctive(each.weight)]
    for each in used:
        if not (named := matching.certainly_named(each.weight)):
            continue
        is_there = any(p.weight is each.weight for p in matching.placements[named])
        if not is_there and names.pattern_of(named.name) == names.pattern_of(each.target.name):
            text = f"{each.weight} has the values of the reference's {each.target.name}."
            yield Misplaced(each, named, text)
    for target in lacking:
        pattern = names.pattern_of(target.name)
        for other in (t for t in matching.placements if names.pattern_of(t.name) == pattern):
            if twice := _held_twice(matching, other):
                text = (
                    f"{twice[0].weight} and {twice[1].weight} both have the values of the "
                    f"reference's {other.name}, and no rank has those of {target.name}."
                )
                yield Misplaced(twice[1], target, text)
    yield from _out_of_order(matching, used)


def _held_twice(matching: Matching, target: HeldWeight) -> tuple[Placement, Placement] | None:
    """Two layers that hold the same values. Replicas would share their name and gradient too."""
    if matching.reference.is_tied(target) or not is_distinctive(target):
        return None
    for first, other in combinations(matching.placements[target], 2):
        if not np.array_equal(first.wanted, other.wanted):  # type: ignore[arg-type]
            continue
        summaries = first.weight.summary("grad"), other.weight.summary("grad")
        samples = [each.sample for each in summaries if each]
        is_comparable = len(samples) == 2 and samples[0].shape == samples[1].shape
        are_unrelated = is_comparable and relative_error(samples[0], samples[1]) > _UNRELATED
        if are_unrelated or matching.use_of(first) != matching.use_of(other):
            return first, other
    return None


def _place(weight: HeldWeight) -> tuple[int, ...]:
    """Among its counterparts in other layers: by the order of calls, or else by its number."""
    use = weight.facts().use
    return names.numbers_in(weight.name) if use is None else (use,)


def _out_of_order(matching: Matching, used: list[Placement]) -> Iterator[Misplaced]:
    series = defaultdict(list)
    for each in used:
        target = each.target
        if not (matching.reference.is_tied(target) or names.is_expert(target.name)):
            patterns = names.pattern_of(target.name), names.pattern_of(each.weight.name)
            series[each.weight.device, *patterns].append(each)
    starts = defaultdict(list)
    for (device, pattern, _), own in series.items():
        own.sort(key=lambda each: _place(each.weight))
        starts[pattern].append((matching.pp_rank[device], own[0]))
        yield from filter(None, (_reversal(*pair) for pair in pairwise(own)))
    entry = min(matching.placements, key=lambda target: target.facts().use or math.inf)
    begins_at_rank_0 = any(p.weight.device == 0 for p in matching.placements[entry])
    for pattern, firsts in starts.items():
        ordered = [each for _, each in sorted(dict(firsts).items())]
        is_local = len({each.weight.name for each in ordered}) == 1
        is_known = begins_at_rank_0 if matching.run.is_recording else is_local
        if is_known and names.is_in_a_block(pattern.replace("#", "0")):
            yield from filter(None, (_reversal(*pair) for pair in pairwise(ordered)))


def _reversal(a: Placement, b: Placement) -> Misplaced | None:
    if _place(a.target) <= _place(b.target) or a.weight is b.weight:
        return None
    return Misplaced(
        a,
        b.target,
        f"{a.weight} comes before {b.weight}, but they have the values of the reference's "
        f"{a.target.name} and {b.target.name}, which come in the other order.",
    )


def distance_from(rightful: HeldWeight, placement: Placement) -> float:
    """At the same positions, which a shard has in every layer."""
    if rightful.shape != placement.target.shape:
        return math.inf
    positions = np.full(placement.weight.stored_count, -1)
    own = slice(None) if placement.own is None else placement.own
    positions[own] = placement.target.positions_at(placement.wanted)
    return at_positions(placement.weight, rightful, positions).weight_error()
