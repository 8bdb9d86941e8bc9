"""Causes that leave gradients exact multiples of the reference's: scaling and clipping."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence

from pipesim.model.divisors import divisors
from pipesim.parity.diagnosis import names
from pipesim.parity.diagnosis.agreement import have_factor, worst_symptom
from pipesim.parity.diagnosis.causes import Cause, Diagnosis
from pipesim.parity.diagnosis.evidence import CopyFit, Evidence, median_scale
from pipesim.parity.diagnosis.measures import ratio

Groups = dict[float, list[CopyFit]]
"""The gradients that have each factor."""

_CLIP_SLACK = 1e-3
"""Clipping adds 1e-6 to the norm that it divides by, which shows where the norm is small."""
_LEAST_VALUES = 4
"""A tensor with fewer is close to some multiple of any other."""
_MOST_FACTORS_SHOWN = 4
_STAGES_TO_TELL = 3
"""With two stages, a factor of 1/m on the first is also what a wrong loss scale there gives."""


def _exact_factors(evidence: Evidence) -> Groups | None:
    """None unless every gradient is a multiple of the reference's, and some factor is not 1."""
    factors = [1.0]
    above_noise = (copy for copy in evidence.copies if copy.fit.is_above_noise)
    # The gradients with the least rounding in them give the factors most exactly.
    for copy in sorted(above_noise, key=lambda c: (not c.is_matrix, c.fit.relative_residual)):
        is_new = not any(have_factor(evidence, [copy], factor) for factor in factors)
        if is_new and math.prod(copy.shape) >= _LEAST_VALUES:
            if not have_factor(evidence, [copy], copy.fit.scale):
                return None
            factors.append(copy.fit.scale)
    if len(factors) == 1:  # in 16 bits, a small factor shows only in many gradients together
        of_blocks = map(median_scale, _blocks(evidence))
        factors += [scale for scale in of_blocks if not evidence.is_near(scale, 1)][:1]
    nearest: defaultdict[float, list[CopyFit]] = defaultdict(list)
    for copy in evidence.copies:
        nearest[min(factors, key=lambda factor: abs(copy.fit.scale - factor))].append(copy)
    factor_of = {id(copy): factor for factor, own in nearest.items() for copy in own}
    groups = {
        factor if factor == 1 else median_scale(own): own
        for factor, own in nearest.items()
        if any(copy.fit.is_above_noise for copy in own)
    }
    factor_of |= {id(copy): factor for factor, own in groups.items() for copy in own}
    rest = worst_symptom(evidence, lambda copy: factor_of[id(copy)])
    return None if set(groups) <= {1} or (rest and rest.is_failure) else groups


def _blocks(evidence: Evidence) -> list[list[CopyFit]]:
    blocks = defaultdict(list)
    for copy in evidence.copies:
        blocks[names.block_of(copy.name)].append(copy)
    return list(blocks.values())


def _common_scale(evidence: Evidence) -> float | None:
    """The factor that every gradient has, if there is one."""
    scale = median_scale(evidence.copies)
    if not (scale > 0 and evidence.reference_norm):
        return None
    rest = worst_symptom(evidence, lambda _: scale)
    return None if rest and rest.is_failure else scale


def _has_reference_norm(evidence: Evidence, norm: float) -> bool:
    limit = max(evidence.precision.scale_tolerance, _CLIP_SLACK)
    return math.isclose(norm, evidence.reference_norm, rel_tol=limit)


def _norm(copies: Sequence[CopyFit]) -> float:
    return math.hypot(*(copy.fit.found_size for copy in copies))


def loss_scaling(evidence: Evidence) -> Diagnosis | None:
    if not (scale := _common_scale(evidence)):
        return None
    found = f"Every gradient is {scale:.4g} times the reference's"
    count = evidence.as_micro_batches(max(scale, 1 / scale))
    if not count or evidence.ranks_per_stage % count == 0:
        return None
    if scale > 1:
        reason = "and there are" if evidence.micro_batches else "as it would be with"
        return Diagnosis(Cause.LOSS_NOT_SCALED, f"{found}, {reason} {count} micro-batches.")
    if evidence.micro_batches:  # clipping can give any factor below one
        return Diagnosis(Cause.LOSS_SCALED_TWICE, f"{found}, and there are {count} micro-batches.")
    return None


def twice_in_norm(evidence: Evidence) -> Diagnosis | None:
    """The factor is known beforehand, so it is told from rounding even where it is near 1."""
    precision = evidence.precision
    each_copy = math.hypot(*(copy.fit.size for own in evidence.by_pp_rank.values() for copy in own))
    wanted = ratio(evidence.reference_norm * math.sqrt(evidence.least_holders), each_copy)
    least_change = precision.expected_error / 2 if precision.is_narrow else precision.tolerance
    if 1 - wanted < least_change:
        return None
    limit = min(max(precision.copy_tolerance, _CLIP_SLACK), (1 - wanted) / 4)
    if not (scale := _common_scale(evidence)) or abs(scale - wanted) > limit:
        return None
    return Diagnosis(
        Cause.TIE_TWICE_IN_NORM,
        f"Every gradient is {scale:.4g} times the reference's, which is the ratio of the true "
        "norm to one that counts every copy of a tied weight.",
    )


def clipped_alone(evidence: Evidence) -> Diagnosis | None:
    """Clipped alone, a stage or a shard ends with the norm that the whole model should have."""
    by_stage = _clipped_alone(evidence, evidence.by_pp_rank, lambda copy: copy.pp_rank)
    return by_stage or _clipped_alone(evidence, evidence.by_device, lambda copy: copy.device)


def _clipped_alone(
    evidence: Evidence, held: dict[int, list[CopyFit]], place_of: Callable[[CopyFit], int]
) -> Diagnosis | None:
    scales = {place: median_scale(copies) for place, copies in held.items()}
    if not all(s > 0 and have_factor(evidence, held[place], s) for place, s in scales.items()):
        return None
    # In 16 bits, a gradient with a large residual could have almost any factor.
    if (rest := worst_symptom(evidence, lambda copy: scales[place_of(copy)])) and rest.is_failure:
        return None
    whole, largest = evidence.reference_norm, max(scales.values())
    counted = {place: _with_reference_norm(evidence, own) for place, own in held.items()}
    clipped = [place for place in held if counted[place]]
    # The others were under the threshold, so they share the largest factor.
    others = [place for place in held if place not in clipped]
    if not clipped or (others and evidence.is_near(min(scales.values()), largest)):
        return None
    if not all(_norm(held[p]) < whole and evidence.is_near(scales[p], largest) for p in others):
        return None
    factors = [f"{scale:.4g} on device {held[p][0].device}" for p, scale in scales.items()]
    first = counted[clipped[0]]
    return Diagnosis(
        Cause.CLIP_NORM_PER_STAGE,
        f"The gradients have the factors {names.listed(factors, 4)}. With device "
        f"{first[0].device}'s weights alone their norm is {_norm(first):.4g}, and that of the "
        f"whole clipped reference is {whole:.4g}.",
    )


def _with_reference_norm(evidence: Evidence, held: list[CopyFit]) -> list[CopyFit]:
    """Those of a stage's gradients that have the whole model's norm. It may leave a tie out."""
    untied = set(map(id, evidence.untied))
    ways = held, [copy for copy in held if id(copy) in untied]
    return next((each for each in ways if _has_reference_norm(evidence, _norm(each))), [])


def clipped_by_first_stage(evidence: Evidence) -> Diagnosis | None:
    """All are clipped alike, until the first stage alone has the whole model's norm."""
    first = next(iter(evidence.by_pp_rank.values()))
    scale = _common_scale(evidence)
    if not scale or scale < 1 or evidence.is_near(scale, 1):
        return None
    if not _has_reference_norm(evidence, _norm(first)):
        return None
    return Diagnosis(
        Cause.CLIP_NORM_PER_STAGE,
        f"Every gradient is {scale:.4g} times the reference's. On the first stage alone their norm "
        f"is {_norm(first):.4g}, and that of the whole clipped reference is "
        f"{evidence.reference_norm:.4g}.",
    )


def scaled_per_stage(evidence: Evidence) -> Diagnosis | None:
    """Each stage has 1/m of the next one's factor. A tie across stages has no single factor."""
    copies = [copy for copy in evidence.untied if copy.fit.is_above_noise]
    scales = sorted((copy.fit.scale for copy in copies), reverse=True)
    if not all(0 < scale < math.inf for scale in scales):
        return None
    next_down = next((scale for scale in scales if scale < scales[0] / math.sqrt(2)), None)
    if next_down is None or (count := evidence.micro_batches or round(scales[0] / next_down)) < 2:
        return None
    # Clipping puts one more factor on every stage: on both runs, or on the larger reference.
    norm = _norm([each.copies[0] for each in evidence.weights])
    top = statistics.median(scale for scale in scales if scale > next_down)
    is_clipped = _has_reference_norm(evidence, norm) or (top > 1 and norm < evidence.reference_norm)
    clip = top if is_clipped else 1.0
    by_power: defaultdict[int, list[CopyFit]] = defaultdict(list)
    for copy in copies:
        by_power[round(math.log(copy.fit.scale / clip, count))].append(copy)
    ranks = {power: {copy.pp_rank for copy in own} for power, own in by_power.items()}
    if max(by_power) > 0 or max(map(len, ranks.values())) > evidence.least_holders:
        return None
    only_tied = len(evidence.by_pp_rank) - len({copy.pp_rank for copy in copies})
    if len(by_power) + only_tied < _STAGES_TO_TELL:
        return None
    if min(map(min, ranks.values())) not in ranks[min(ranks)]:
        return None
    if not all(have_factor(evidence, own, clip * count**power) for power, own in by_power.items()):
        return None
    found = ", ".join(f"{median_scale(by_power[power]):.3g}" for power in sorted(by_power)[::-1])
    return Diagnosis(
        Cause.LOSS_SCALED_PER_STAGE,
        f"Stage by stage, the gradients are {found} times the reference's: steps of {count}.",
    )


def scaled(evidence: Evidence) -> Diagnosis | None:
    """What is left when no more specific cause explains the factors."""
    groups, of_experts = _exact_factors(evidence), _expert_factor(evidence)
    if groups:
        text = _describe_factors(evidence, groups)
        if of_experts:
            return Diagnosis(Cause.EXPERT_SCALED, text)
        return Diagnosis(Cause.GRADIENT_SCALED, text + _what_could_give(evidence, groups))
    # Among many experts, each gradient may be too small to give a factor, yet not to confirm one.
    if of_experts and not evidence.precision.is_narrow:
        text = f"Against the other gradients, the experts' are {of_experts} times the reference's."
        return Diagnosis(Cause.EXPERT_SCALED, text)
    return None


def _expert_factor(evidence: Evidence) -> int | None:
    """A number of expert ranks by which all experts' gradients, and no others, are too large."""
    experts = [copy for copy in evidence.copies if names.is_expert(copy.name)]
    others = [copy for copy in evidence.copies if not names.is_expert(copy.name)]
    if not (experts and others and have_factor(evidence, others, base := median_scale(others))):
        return None
    if have_factor(evidence, experts, base):
        return None
    counts = divisors(evidence.expert_ranks)[1:]
    return next((each for each in counts if have_factor(evidence, experts, base * each)), None)


def _describe_factors(evidence: Evidence, groups: Groups) -> str:
    if len(groups) == 1:
        return f"Every gradient is {next(iter(groups)):.4g} times the reference's."
    wrong = sorted((f for f in groups if f != 1), key=lambda factor: len(groups[factor]))
    sentences = [
        f"The gradients of {_holders(evidence, groups[factor])} are {factor:.4g} times the "
        "reference's."
        for factor in wrong[:_MOST_FACTORS_SHOWN]
    ]
    if more := len(wrong[_MOST_FACTORS_SHOWN:]):
        sentences.append(f"There are {more} more factors.")
    if 1 in groups:
        sentences.append("The rest are right.")
    return " ".join(sentences)


def _holders(evidence: Evidence, copies: list[CopyFit]) -> str:
    devices = sorted({copy.device for copy in copies})
    place = f"device{'s' * (len(devices) > 1)} {names.listed(list(map(str, devices)), 8)}"
    which = names.listed([copy.name for copy in copies])
    is_all = len(copies) == sum(copy.device in devices for copy in evidence.copies)
    return f"all weights on {place} ({which})" if is_all else f"{which} on {place}"


def _what_could_give(evidence: Evidence, groups: Groups) -> str:
    """Causes that fit these factors, though the factors cannot prove them."""
    step = max(map(abs, groups)) / min(map(abs, groups)) if len(groups) > 1 else abs(min(groups))
    step, hints = max(step, ratio(1, step)), []
    if evidence.micro_batches and (count := evidence.as_micro_batches(step)):
        hints.append(f"there are {count} micro-batches")
    if evidence.ranks_per_stage > 1 and evidence.is_near(step, evidence.ranks_per_stage):
        hints.append(f"each stage has {evidence.ranks_per_stage} ranks")
    return f" It may be no chance that {' and that '.join(hints)}." if hints else ""
