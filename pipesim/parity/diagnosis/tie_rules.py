"""Causes that show in the copies of a weight: those of a tie, or its replicas."""

import statistics

from pipesim.ops.tensors import Array
from pipesim.parity.diagnosis import names
from pipesim.parity.diagnosis.agreement import has_fit, have_factor
from pipesim.parity.diagnosis.causes import Cause, Diagnosis
from pipesim.parity.diagnosis.evidence import (
    CopyFit,
    Evidence,
    Parts,
    WeightEvidence,
    median_scale,
)
from pipesim.parity.diagnosis.measures import ratio

_CLEARLY_SMALLER = 1.5
"""A row that was divided again is smaller by a whole number."""
_SPAN_GAIN = 5
"""How much better all copies together must fit the reference than the best does alone."""


def _untied_scale(evidence: Evidence) -> float | None:
    """The factor on every untied gradient, if there is one. Clipping may have put it there."""
    scales = (1.0, median_scale(evidence.untied))
    return next((s for s in scales if s > 0 and have_factor(evidence, evidence.untied, s)), None)


def replicas_not_reduced(evidence: Evidence) -> Diagnosis | None:
    differing = [(each, each.replica_parts) for each in evidence.weights if each.replica_parts]
    for each, parts in differing:
        # A rank whose tokens are all masked has a zero gradient, which is a multiple of any.
        tolerance, worst = evidence.precision.tolerance, max(c.fit.error() for c in parts.copies)
        shows = parts.total.is_above_noise or worst > _SPAN_GAIN * tolerance
        error = min(map(parts.total.error, (1, len(parts.copies))))  # a sum or a mean
        adds_up = shows and error <= tolerance
        if adds_up or _are_parts_of_the_whole(evidence, parts):
            which = names.listed([weight.name for weight, _ in differing])
            return Diagnosis(
                Cause.REPLICA_NOT_REDUCED,
                f"The replicas of {which} have different gradients. Those of {each.name} add up "
                f"to {parts.total.scale:.3g} times the reference's. {_each_alone(parts.copies)}",
            )
    return None


def _are_parts_of_the_whole(evidence: Evidence, parts: Parts) -> bool:
    """No copy is a multiple of the reference's gradient, but a sum of them is."""
    first, total = parts.copies[0], parts.total
    least = min(copy.fit.relative_residual for copy in parts.copies)
    if not first.fit.is_above_noise or least <= evidence.precision.copy_tolerance:
        return False
    limit = min(evidence.precision.tolerance, least / _SPAN_GAIN)
    is_sum = total.scale > 0 and total.relative_residual < least / 2
    return parts.span_error <= limit or (is_sum and has_fit(evidence, first, total, total.scale))


def _each_alone(copies: list[CopyFit], scale: float = 1.0) -> str:
    errors = [f"{copy.fit.divided(scale).plain_error:.0%}" for copy in copies]
    if len({copy.device for copy in copies}) == len(copies):  # tensor ranks may share a number
        errors = [f"{error} on device {c.device}" for error, c in zip(errors, copies, strict=True)]
    return f"Alone, they are off by {names.listed(errors, 4)}."


def scaled_twice(evidence: Evidence) -> Diagnosis | None:
    if not (scale := _untied_scale(evidence)):
        return None
    for each in evidence.tied:
        is_right = have_factor(evidence, each.copies, scale)
        is_suspect = each.shared_on_device and not (each.copies_differ or is_right)
        if is_suspect and (sign := _sign_of_second_division(evidence, each, scale)):
            return Diagnosis(
                Cause.TIE_SCALED_TWICE,
                f"Two stages on one device share {each.name}, and unshared gradients are "
                f"right{'' if scale == 1 else ' but for one factor'}. {sign}",
            )
    return None


def _sign_of_second_division(evidence: Evidence, each: WeightEvidence, scale: float) -> str | None:
    copy = each.copies[0]
    if parts := each.contributions:
        count = evidence.as_micro_batches(parts.scale)
        if count and has_fit(evidence, copy, parts, count):
            if have_factor(evidence, [copy], count):
                return None
            return f"Its uses gave {count} times the reference's, but it is not 1/{count} of that."
        return None
    if have_factor(evidence, [copy], copy.fit.scale):  # then all of its uses have that factor
        return None
    rows = [row for row in _multiples(evidence, copy) if 0 < row < scale / _CLEARLY_SMALLER]
    if rows and (count := evidence.as_micro_batches(ratio(scale, statistics.median(rows)))):
        return f"In {len(rows)} rows, where one use counts, it is 1/{count} of the reference's."
    return None


def _multiples(evidence: Evidence, copy: CopyFit) -> Array:
    return copy.rows.multiples(evidence.precision.tolerance / 2)


def tie_reduction(evidence: Evidence) -> Diagnosis | None:
    # Where every weight has copies, as under DualPipe, none is a witness to the scale.
    if scale := _untied_scale(evidence) or (1.0 if evidence.least_holders > 1 else None):
        found = (reduction_of(evidence, each, scale) for each in evidence.weights)
        if diagnosis := next(filter(None, found), None):
            return diagnosis
    # Another fault, such as clipping by stage, may have given each copy a factor of its own.
    for each in evidence.weights:
        if each.tie_parts and _are_parts_of_the_whole(evidence, each.tie_parts):
            return Diagnosis(
                Cause.TIE_NOT_REDUCED,
                f"The copies of {each.name} have different gradients, and the reference's is a "
                f"weighted sum of them. {_each_alone(each.tie_parts.copies)}",
            )
    return None


def reduction_of(
    evidence: Evidence, each: WeightEvidence, scale: float, raw_is_right: bool = False
) -> Diagnosis | None:
    """`raw_is_right` if the gradients added up to the reference's before they were reduced."""
    are_right = [have_factor(evidence, [copy], scale) for copy in each.copies]
    if each.tie_parts is None:
        for count in {each.holders, each.holders // evidence.least_holders} - {0, 1}:
            if not all(are_right) and have_factor(evidence, each.copies, scale / count):
                return Diagnosis(
                    Cause.TIE_AVERAGED,
                    f"The {count} copies of {each.name} have the same gradient, and it is "
                    f"{each.copies[0].fit.scale / scale:.3g} times the reference's"
                    f"{'' if scale == 1 else f', apart from a factor of {scale:.4g} on all'}.",
                )
        return None
    if has_fit(evidence, each.copies[0], each.tie_parts.total, scale):
        by_rank = list({copy.pp_rank: copy for copy in each.copies}.values())
        copies = max(by_rank, each.tie_parts.copies, key=len)
        return Diagnosis(
            Cause.TIE_NOT_REDUCED,
            f"The copies of {each.name} have different gradients, which add up to the "
            f"reference's. {_each_alone(copies, scale)}",
        )
    worst = max(each.copies, key=lambda copy: copy.fit.error(scale))
    is_partial = _has_untouched_rows(evidence, worst, scale) or (
        each.holders > 2 and worst.fit.lacks_a_part
    )
    is_multiple = have_factor(evidence, [worst], worst.fit.scale)
    if any(are_right) and not all(are_right) and (raw_is_right or (is_partial and not is_multiple)):
        return Diagnosis(
            Cause.TIE_NOT_REDUCED,
            f"One copy of {each.name} has the reference's gradient, but the one on device "
            f"{worst.device} lacks a part of it.",
        )
    return None


def _has_untouched_rows(evidence: Evidence, copy: CopyFit, scale: float) -> bool:
    """Rows that only one use reaches: they are right if that use counted, and else zero."""
    return any(not row or evidence.is_near(row, scale) for row in _multiples(evidence, copy))


def use_dropped(evidence: Evidence) -> Diagnosis | None:
    if not (scale := _untied_scale(evidence)):
        return None
    for each in evidence.tied:
        copy = each.copies[0]
        fit = copy.fit.divided(scale)
        is_multiple = any(have_factor(evidence, [copy], s) for s in (scale, copy.fit.scale))
        if each.copies_differ or is_multiple:
            continue
        if fit.lacks_a_part and _has_untouched_rows(evidence, copy, scale):
            return Diagnosis(
                Cause.TIE_USE_DROPPED,
                f"Untied gradients are right, but that of {each.name} is off by "
                f"{fit.plain_error:.0%}: a part of it is missing, and rows that only one use "
                "reaches are right or zero.",
            )
    return None
