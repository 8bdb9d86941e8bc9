"""Clipping takes out any factor that all gradients have, but only while their norm is large."""

import math
import statistics

from pipesim.parity.diagnosis import scale_rules
from pipesim.parity.diagnosis.causes import Diagnosis
from pipesim.parity.diagnosis.evidence import Evidence
from pipesim.parity.diagnosis.findings import ErrorTable, Finding
from pipesim.parity.diagnosis.precision import EPSILONS
from pipesim.parity.real.runs import RunFiles

_TOLERANCES = 2
"""Each of the two norms has been rounded."""


def clip_factor(run: RunFiles, step: int) -> float | None:
    """If a framework's own clipping shrank the gradients, and all of them alike."""
    dumps = [rank.steps[step] for rank in run.ranks if rank.steps[step:]]
    factors = [factor for dump in dumps for factor in dump.facts.clip_factors]
    is_one = factors and math.isclose(min(factors), max(factors), rel_tol=EPSILONS["bf16"])
    return statistics.median(factors) if is_one else None


def may_hide_a_factor(run: RunFiles, reference: RunFiles) -> bool:
    """Whether every step was clipped, by a factor that only the reference shows."""
    steps = range(min(run.steps, reference.steps))
    return all(clip_factor(reference, step) and not clip_factor(run, step) for step in steps)


def hidden_factor(
    evidence: Evidence, run: RunFiles, reference: RunFiles, table: ErrorTable
) -> Finding | None:
    """Given that the clipped gradients agree."""
    own, wanted = clip_factor(run, table.step), clip_factor(reference, table.step)
    if not (own and wanted) or abs(wanted / own - 1) <= _TOLERANCES * evidence.precision.tolerance:
        return None
    unclipped = evidence.divided(own / wanted)
    if not (found := scale_rules.loss_scaling(unclipped) or scale_rules.scaled(unclipped)):
        return None
    text = (
        f"{found.evidence} That is before clipping, which multiplies them by {own:.4g} and the "
        f"reference's by {wanted:.4g}. So it hides the factor until their norm has fallen."
    )
    divergence = table.reject("norm", "gradient norm", None, abs(wanted / own - 1))
    return Finding(divergence, Diagnosis(found.cause, text))
