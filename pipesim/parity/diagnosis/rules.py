"""Naming the cause of wrong gradients.

The rules are blind: they see `Evidence`, whether that comes from the simulator or from a real run.
Each names its cause only if the numbers bear it out, and the more specific ones come first.
"""

import math

from pipesim.parity.diagnosis import loss_rules, names, scale_rules, tie_rules
from pipesim.parity.diagnosis.agreement import have_factor, worst_symptom
from pipesim.parity.diagnosis.causes import Cause, Diagnosis
from pipesim.parity.diagnosis.evidence import Evidence, median_scale


def diagnose(evidence: Evidence) -> Diagnosis:
    rules = (
        _not_finite,
        tie_rules.replicas_not_reduced,
        tie_rules.scaled_twice,
        tie_rules.tie_reduction,
        scale_rules.twice_in_norm,
        scale_rules.loss_scaling,
        scale_rules.clipped_alone,
        scale_rules.clipped_by_first_stage,
        scale_rules.scaled_per_stage,
        loss_rules.micro_batches_reweighted,
        tie_rules.use_dropped,
        scale_rules.scaled,
        loss_rules.aux_loss,
        loss_rules.rows_reweighted,
    )
    return next(filter(None, (rule(evidence) for rule in rules)), None) or _unknown(evidence)


def diagnose_reduction(evidence: Evidence) -> Diagnosis:
    """Given that the gradients added up to the reference's before they were reduced."""
    of_ties = (
        tie_rules.reduction_of(evidence, each, 1.0, raw_is_right=True) for each in evidence.weights
    )
    return (
        tie_rules.replicas_not_reduced(evidence)
        or next(filter(None, of_ties), None)
        or scale_rules.scaled(evidence)
        or _unknown(evidence)
    )


def _not_finite(evidence: Evidence) -> Diagnosis | None:
    broken = [copy for copy in evidence.copies if not math.isfinite(copy.fit.found_size)]
    if not broken:
        return None
    return Diagnosis(
        Cause.NOT_FINITE,
        f"There is a NaN or an infinity in the gradients of "
        f"{names.listed([copy.name for copy in broken])}, first on device {broken[0].device}. "
        "The reference's are finite.",
    )


def _unknown(evidence: Evidence) -> Diagnosis:
    """When no rule names a cause, the evidence says what is certain."""
    copies = evidence.copies
    # With clipping on, one wrong gradient puts a common factor on all the rest.
    wrong_under = {
        factor: [copy for copy in copies if not have_factor(evidence, [copy], factor)]
        for factor in (1.0, median_scale(copies))
    }
    base, wrong = min(wrong_under.items(), key=lambda item: len(item[1]))
    sentences = []
    if wrong:
        which = list(dict.fromkeys(copy.name for copy in wrong))
        total = len({copy.name for copy in copies})
        sentences.append(f"{len(which)} of {total} gradients differ: {names.listed(which)}.")
    if base != 1:
        sentences.append(f"{'The rest' if wrong else 'They'} have a factor of {base:.4g}.")
    for subject, some in (
        ("The run's optimizer gets no gradient for", [c for c in wrong if not c.fit.found_size]),
        ("The reference has no gradient for", [c for c in wrong if not c.fit.size]),
        ("Holders disagree on", [e.copies[0] for e in evidence.weights if e.copies_differ]),
    ):
        if some:
            sentences.append(f"{subject} {names.listed([copy.name for copy in some])}.")
    multiples = [c for c in wrong if c.is_matrix and have_factor(evidence, [c], c.fit.scale)]
    if multiples := [copy for copy in multiples if copy.fit.is_above_noise]:
        factor = multiples[0].fit.scale
        alike = [copy.name for copy in multiples if have_factor(evidence, [copy], factor)]
        sentences.append(f"Those of {names.listed(alike)} are {factor:.4g} times the reference's.")
    if symptom := worst_symptom(evidence):
        sentences.append(symptom.text)
    return Diagnosis(Cause.UNKNOWN, " ".join(sentences))
