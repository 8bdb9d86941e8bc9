"""Checking the values of a gradient that a recording's sample leaves out.

Its norm, and its dot product with the weight, are sums over all values and over all shards.
"""

import math
from collections.abc import Iterator

import numpy as np

from pipesim.numerics.gradients import norm
from pipesim.ops.tensors import Array
from pipesim.parity.diagnosis.causes import Cause, Diagnosis
from pipesim.parity.diagnosis.findings import ErrorTable, Finding
from pipesim.parity.diagnosis.measures import ratio
from pipesim.parity.diagnosis.precision import Precision
from pipesim.parity.real.matching import Matching
from pipesim.parity.real.placements import Placement

_CHECKSUM_DEVIATIONS = 5


def wrong_totals(matching: Matching, precision: Precision, table: ErrorTable) -> Finding | None:
    """Given that the sampled values agree."""
    level = matching.reference.noise_level(table.step)
    for shards in _whole_copies(matching, table.step):
        error, first = _error(shards, table.step, level, precision), shards[0]
        if not error <= precision.tolerance:
            text = (
                f"The sampled values of the gradient of {first.weight} are right, but its sums "
                f"over all values are off by {error:.2g}."
            )
            divergence = table.reject("gradients", first.target.name, first.weight.device, error)
            return Finding(divergence, Diagnosis(Cause.UNKNOWN, text))
    return None


def _whole_copies(matching: Matching, step: int) -> Iterator[list[Placement]]:
    """Sets of shards that make up a sampled gradient. A fused tensor's sums cover others too."""
    for target, placements in matching.placements.items():
        if not (target.has("grad", step) and any(each.is_sampled for each in placements)):
            continue
        for shards in _tilings(matching, placements, step):
            spans = [each.weight.facts(step).span or (0, each.weight.size) for each in shards]
            is_fused = any(matching.parts[each.weight] > 1 for each in shards)
            if sum(stop - start for start, stop in spans) >= target.size and not is_fused:
                yield shards


def _error(shards: list[Placement], step: int, noise_level: float, precision: Precision) -> float:
    target = shards[0].target
    size = target.gradient_norm(step)
    found = math.hypot(*(each.weight.gradient_norm(step) for each in shards))
    size_with_floor = size + noise_level * math.sqrt(target.size)
    error = ratio(abs(found - size), size_with_floor)
    if precision.is_narrow or not target.has("weight"):
        return error
    values, wanted = target.read("weight", step), target.checksum(step)
    spread = size_with_floor * norm(values) / math.sqrt(len(values))
    scale = _CHECKSUM_DEVIATIONS * spread + abs(wanted)
    gap = abs(sum(each.weight.checksum(step) for each in shards) - wanted)
    # After an update the two runs' weights differ too, most of all small ones.
    drift = max(each.weight_error(step) for each in shards)
    return max(error, ratio(max(0.0, gap - drift * scale), scale))


def _tilings(matching: Matching, placements: list[Placement], step: int) -> list[list[Placement]]:
    """Sets of holders that have no value twice."""
    tilings: list[tuple[list[Placement], Array]] = []
    for each in (p for p in placements if p.weight.has("grad", step)):
        wanted = each.indices("grad", step)[1]
        own = np.zeros(each.target.stored_count, bool)
        own[slice(None) if wanted is None else wanted] = True
        for group, held in tilings:
            is_same_use = matching.use_of(group[0]) == matching.use_of(each)
            if is_same_use and own.any() and not (held & own).any():
                group.append(each)
                held |= own
                break
        else:
            tilings.append(([each], own))
    return [group for group, _ in tilings]
