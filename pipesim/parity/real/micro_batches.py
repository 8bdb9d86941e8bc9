"""How much each micro-batch counts, from a recording of each backward pass.

The reference's gradient is one weighted sum of the run's passes, and the run's own gradient is
another. Least squares gives both sets of weights, and their ratio is what the run gives each
micro-batch over what it should. The reference needs no micro-batches for that.
"""

import math
import statistics
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from pipesim.ops.tensors import Array
from pipesim.parity.diagnosis.evidence import MicroBatchWeights
from pipesim.parity.diagnosis.measures import relative_error
from pipesim.parity.diagnosis.precision import Precision
from pipesim.parity.real.by_value import found_in, windows_of
from pipesim.parity.real.matching import Matching
from pipesim.parity.real.placements import Placement
from pipesim.parity.real.runs import HeldWeight, RunFiles

_MOST_WEIGHTS = 12
"""Of each set of ranks. More add time, and little accuracy."""
_VALUES_PER_PASS = 8
_DEVIATIONS = 6
_NARROW_RESIDUAL, _NARROW_UNCERTAINTY = 0.05, 0.015
_LEAST_SHARE = 1e-3
_SHARE_SLACK = 0.02


class _Equations(NamedTuple):
    passes: Array
    """A column for each."""
    found: Array
    wanted: Array


def passes_per_rank(run: RunFiles) -> int | None:
    """The number of micro-batches, as the commonest count of a weight's backward passes."""
    probed = [each for each in run.weights if each.has("passes")][:: 1 + len(run.weights) // 64]
    counts = [len(each.rank.steps[0].read("passes", each.name)) for each in probed]
    return statistics.mode(counts) if counts else None


def _probe(weight: HeldWeight, step: int, target: HeldWeight) -> tuple[Array, Array]:
    """Its passes, and the indices of the target's stored values that they are for."""
    dump = weight.rank.steps[step]
    values, positions = (
        dump.read(kind, weight.name) for kind in ("probe_weight", "probe_positions")
    )
    keys, members = windows_of(values, positions, np.arange(len(values)))
    stored = np.arange(target.stored_count)
    all_keys, all_members = windows_of(target.read("weight"), target.positions_at(None), stored)
    at = found_in(all_keys, keys)
    wanted, first = np.unique(all_members[at[at >= 0]], return_index=True)
    return dump.read("passes", weight.name)[:, members[at >= 0].ravel()[first]].T, wanted


def _final_gradient(placements: list[Placement], step: int) -> Array:
    """In the reference's layout. Under FSDP and ZeRO, other ranks have most of it."""
    gradient = np.full(placements[0].target.stored_count, np.nan)
    for each in (p for p in placements if p.both_have("grad", step)):
        wanted = each.indices("grad", step)[1]
        gradient[slice(None) if wanted is None else wanted] = each.pair("grad", step)[0]
    return gradient


def _equations(matching: Matching, step: int) -> tuple[list[_Equations], int]:
    """For the ranks that have the most of them, and how many ranks those are."""
    by_ranks: defaultdict[tuple[tuple[int, int], ...], list[_Equations]] = defaultdict(list)
    matrices = [each for each in matching.placements if len(each.shape) > 1]
    for target in sorted(matrices, key=lambda each: -min(each.shape)):
        own = [each for each in matching.placements[target] if each.weight.has("passes", step)]
        is_tied = len(matching.uses(target)) > 1 or matching.reference.is_tied(target)
        if not own or is_tied or not target.has("grad", step):
            continue
        if max(map(len, by_ranks.values()), default=0) >= _MOST_WEIGHTS:
            break
        # Replicas have other samples for the same values. Tensor ranks have other values.
        probes = [each.weight.read("probe_weight", step) for each in own]
        replicas = [p for p, x in zip(own, probes, strict=True) if np.array_equal(x, probes[0])]
        indices = _probe(replicas[0].weight, step, target)[1]
        passes = [_probe(each.weight, step, target)[0] for each in replicas]
        found = _final_gradient(matching.placements[target], step)[indices]
        wanted, known = target.read("grad", step)[indices], ~np.isnan(found)
        if size := np.linalg.norm(wanted[known]):
            ranks = tuple(
                (p.weight.device, x.shape[1]) for p, x in zip(replicas, passes, strict=True)
            )
            arrays = (np.hstack(passes), found, wanted)
            by_ranks[ranks].append(_Equations(*(x[known].astype(float) / size for x in arrays)))
    best = max(by_ranks, key=lambda key: sum(len(e.found) for e in by_ranks[key]), default=())
    return by_ranks[best], len(best)


def micro_batch_weights(
    matching: Matching, step: int, precision: Precision
) -> MicroBatchWeights | None:
    """None unless the passes explain both gradients, as they do not with other samples."""
    if not (matching.run.is_recording and matching.reference.files.is_recording):
        return None
    equations, replicas = _equations(matching, step)
    if not equations:
        return None
    passes, found, wanted = (np.concatenate(each) for each in zip(*equations, strict=True))
    sizes = np.linalg.norm(passes, axis=0)
    if not (np.isfinite(passes).all() and np.isfinite(found).all() and sizes.any()):
        return None
    passes, sizes = passes[:, sizes > 0] / sizes[sizes > 0], sizes[sizes > 0]
    if len(sizes) < 2 or len(passes) < _VALUES_PER_PASS * len(sizes):
        return None
    inverse = np.linalg.pinv(passes, rcond=precision.copy_tolerance)
    shares, given = inverse @ wanted, inverse @ found
    residual = max(relative_error(passes @ shares, wanted), relative_error(passes @ given, found))
    limit = _NARROW_RESIDUAL if precision.is_narrow else precision.tolerance
    if not residual <= limit or shares.min() < _LEAST_SHARE * shares.max():
        return None
    deviation = residual * np.linalg.norm(wanted) / math.sqrt(len(passes))
    noise = _DEVIATIONS * deviation * float(np.max(np.linalg.norm(inverse, axis=1) / shares))
    uncertainty = noise + precision.slack + (_NARROW_UNCERTAINTY if precision.is_narrow else limit)
    are_equal = np.ptp(given / sizes) <= 2 * uncertainty * np.mean(given / sizes)
    total = float(np.sum(shares / sizes)) / _clip_factor(matching, step)
    # Each pass may have been divided by the count of micro-batches, and averaged over replicas.
    totals = (1, replicas, len(sizes) / replicas, len(sizes))
    are_shares = any(math.isclose(total, each, rel_tol=_SHARE_SLACK) for each in totals)
    return MicroBatchWeights(given / shares, uncertainty, bool(are_equal and are_shares))


def _clip_factor(matching: Matching, step: int) -> float:
    """The reference's final gradient, over the sum of its own passes."""
    for target in matching.reference.weights:
        if target.has("passes", step) and target.has("grad", step):
            passes, indices = _probe(target, step, target)
            if size := np.linalg.norm(passes.sum(axis=1)):
                return float(np.linalg.norm(target.read("grad", step)[indices]) / size) or 1.0
    return 1.0
