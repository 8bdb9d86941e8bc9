"""What real runs show beyond one step's gradients, for a diagnosis that those leave vague."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from pipesim.ops.tensors import Array
from pipesim.parity.diagnosis import names
from pipesim.parity.diagnosis.agreement import have_factor
from pipesim.parity.diagnosis.causes import Cause, Diagnosis
from pipesim.parity.diagnosis.evidence import Evidence
from pipesim.parity.diagnosis.measures import span_error
from pipesim.parity.real.matching import Matching
from pipesim.parity.real.runs import RankFiles, RunFiles

VAGUE = (Cause.UNKNOWN, Cause.SAMPLES_REWEIGHTED, Cause.MEAN_OF_MEANS)
"""The causes that other evidence may overrule."""
_SPAN_GAIN = 5
"""How much better a gradient must be explained with the last step's than without."""


def refined(diagnosis: Diagnosis, evidence: Evidence, matching: Matching, step: int) -> Diagnosis:
    cause, text = diagnosis
    if cause in (Cause.GRADIENT_SCALED, Cause.LOSS_SCALED_TWICE):
        return _empty_micro_batches(evidence, matching.run, step) or diagnosis
    if cause not in VAGUE:
        return diagnosis
    if found := _not_cleared(evidence, matching, step):
        return found
    own, wanted = map(_batch_norm_samples, (matching.run, matching.reference.files))
    if cause is Cause.UNKNOWN and own and wanted and own != wanted:
        seen = f"Batch norm sees {own} samples at a time, and in the reference {wanted}."
        return Diagnosis(Cause.BATCH_NORM, f"{seen} {text}")
    clues = [*never_called(matching), *_not_trained(matching, step), *_same_samples(matching, step)]
    if cause is Cause.UNKNOWN and not clues:
        clues += _where_to_look(evidence, matching.run)
    return Diagnosis(cause, " ".join([text, *clues]))


def _passes(rank: RankFiles, step: int) -> dict[str, Array]:
    """By weight, a row for each backward pass."""
    probed = (each.name for each in rank.weights if each.has("passes", step))
    return {name: rank.steps[step].read("passes", name) for name in probed}


def _empty_micro_batches(evidence: Evidence, run: RunFiles, step: int) -> Diagnosis | None:
    """One with no targets adds nothing to the gradient, yet counts in a mean of means."""
    are_empty: list[bool] = []
    for own in filter(None, (_passes(rank, step).values() for rank in run.ranks)):
        count = Counter(map(len, own)).most_common(1)[0][0]
        passes = np.hstack([each for each in own if len(each) == count])
        are_empty += [not each.any() for each in passes]
    share = float(np.mean(are_empty)) if are_empty else 0.0
    if not (share and have_factor(evidence, evidence.copies, 1 - share)):
        return None
    return Diagnosis(
        Cause.MEAN_OF_MEANS,
        f"Every gradient is {1 - share:.4g} times the reference's, and {share:.0%} of the backward "
        "passes give none at all, as for a micro-batch with no targets. They still count in the "
        "mean.",
    )


def _not_cleared(evidence: Evidence, matching: Matching, step: int) -> Diagnosis | None:
    if not step:
        return None
    stale = []
    for each in matching.all:
        if len(each.target.shape) > 1 and all(each.both_have("grad", s) for s in (step, step - 1)):
            (found, wanted), (last, _) = each.pair("grad", step), each.pair("grad", step - 1)
            alone = span_error([wanted], found)
            with_last = max(span_error([wanted, last], found), evidence.precision.copy_tolerance)
            if alone > _SPAN_GAIN * with_last:
                stale.append(each.target.name)
    if not stale:
        return None
    return Diagnosis(
        Cause.UNKNOWN,
        f"The gradients of {names.listed(stale)} are the reference's plus a multiple of the last "
        "step's. Check that both runs call zero_grad() in each step.",
    )


def _batch_norm_samples(run: RunFiles) -> int:
    return min(filter(None, (dump.facts.batch_norm_samples for dump in run.first_files)), default=0)


def never_called(matching: Matching) -> Iterator[str]:
    skipped = [
        target.name
        for target, own in matching.placements.items()
        if own and target.facts().use is not None and all(map(matching.is_spare, own))
    ]
    if skipped and matching.run.is_recording:
        yield f"The run holds {names.listed(skipped)}, but never calls the module."


def _not_trained(matching: Matching, step: int) -> Iterator[str]:
    frozen, left_out = [], []
    for target, own in matching.placements.items():
        facts = [each.weight.facts(step) for each in own if each.weight.has("weight", step)]
        if not (facts and target.gradient_norm(step)):
            continue
        if all(each.is_frozen for each in facts):
            frozen.append(target.name)
        elif not any(each.is_optimized for each in facts):
            left_out.append(target.name)
    if frozen:
        yield f"The run has requires_grad=False on {names.listed(frozen)}."
    if left_out:
        yield f"No optimizer of the run holds {names.listed(left_out)}."


def _same_samples(matching: Matching, step: int) -> Iterator[str]:
    """Tensor ranks have the same samples too, but other values in their shards."""
    by_rank = {rank.number: _passes(rank, step) for rank in matching.run.ranks}
    for (first, own), (second, other) in combinations(by_rank.items(), 2):
        is_alike = own.keys() == other.keys() and any(each.any() for each in own.values())
        if is_alike and all(np.array_equal(own[name], other[name]) for name in own):
            yield (
                f"Devices {first} and {second} have the same backward passes, so they were given "
                "the same samples."
            )
            return


def _where_to_look(evidence: Evidence, run: RunFiles) -> Iterator[str]:
    precision = evidence.precision
    limit = precision.expected_error if precision.is_narrow else precision.copy_tolerance
    right = [c for c in evidence.copies if c.fit.is_above_noise and c.fit.error() <= limit]
    if 2 * len(right) > len(evidence.copies):
        return
    # A bias's gradient is a sum over all tokens, which other masks hardly move.
    if right := [copy for copy in right if not copy.name.endswith("bias")]:
        yield f"That of {right[-1].name} is right, which points to the backward pass."
        if not run.is_recording:
            yield "If it recomputes, check that it draws the same dropout masks."
    elif run.is_recording:
        yield "Check that both runs have the same loss, and the same samples once in each step."
    else:
        yield (
            "Check that both runs had the same data, dropout masks and averaging over targets. "
            "If they computed in a narrower format than they saved, give --precision."
        )
