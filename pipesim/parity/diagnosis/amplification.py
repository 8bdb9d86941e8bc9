"""Rounding that the model itself has magnified.

In a trained model, a few tokens can sit where the gradient is steep, and make up most of it in the
early layers. If two forward passes round differently, those layers' gradients then differ in scale
as well as in direction, as a single token's row does. Clipping turns that into a factor on all the
others. A wrong factor looks different: it needs no residual.
"""

import math
import statistics
from collections import defaultdict

from pipesim.parity.diagnosis import names
from pipesim.parity.diagnosis.agreement import (
    ANY_ROW,
    GROSS_VECTOR,
    LEAST_RESIDUAL,
    have_factor,
    unevenness,
)
from pipesim.parity.diagnosis.evidence import CopyFit, Evidence, median_scale


def magnified_rounding(evidence: Evidence) -> str | None:
    """Describes the gradients if magnified rounding could explain them. A fault could too."""
    precision = evidence.precision
    if not precision.is_narrow or precision.rounds_alike or unevenness(evidence) > 1:
        return None
    if any(each.copies_differ for each in evidence.weights):
        return None
    matrices = [copy for copy in evidence.copies if copy.is_matrix and copy.fit.size]
    limit = LEAST_RESIDUAL.doubt * precision.expected_error
    if not (quiet := [copy for copy in matrices if copy.fit.relative_residual <= limit]):
        return None
    base = median_scale(quiet) if _are_clipped_alike(evidence) else 1.0
    if not have_factor(evidence, quiet, base):
        return None
    moved = [copy for copy in evidence.copies if not have_factor(evidence, [copy], base)]
    loud = [copy for copy in matrices if copy.fit.relative_residual > limit]
    if len({names.block_of(copy.name) for copy in loud}) < 2 or not _grows_backwards(matrices):
        return None
    if base == 1 and not any(copy.is_matrix for copy in moved):
        return None
    if not all(_is_like_one_row(copy, base) for copy in moved):
        return None
    worst = max(loud, key=lambda copy: copy.fit.error(base))
    clipping = "" if base == 1 else f", but for a factor of {base:.3g} that clipping may have given"
    error = worst.fit.divided(base).plain_error
    return (
        f"The gradient of {min(quiet, key=lambda copy: copy.fit.relative_residual).name} is right"
        f"{clipping}. That of {worst.name} is off by {error:.2g}, in direction as "
        "well as in scale, as when a trained model magnifies a difference in rounding."
    )


def _grows_backwards(matrices: list[CopyFit]) -> bool:
    """Rounding grows toward the first block. A fault in the loss is there from the last on."""
    residuals = defaultdict(list)
    for copy in matrices:
        if numbers := names.numbers_in(copy.name):
            residuals[numbers[0]].append(copy.fit.relative_residual)
    typical = [statistics.median(residuals[block]) for block in sorted(residuals)]
    return len(typical) > 1 and typical[0] > typical[-1]


def _are_clipped_alike(evidence: Evidence) -> bool:
    """Nothing else gives both gradients one norm, to within the rounding of one value."""
    found = math.hypot(*(each.copies[0].fit.found_size for each in evidence.weights))
    return math.isclose(
        found, evidence.reference_norm, rel_tol=evidence.precision.expected_error / 2
    )


def _is_like_one_row(copy: CopyFit, base: float) -> bool:
    """A bias sums those few tokens' gradients, so it may grow without turning."""
    fit = copy.fit.divided(base)
    is_turned = abs(fit.scale - 1) <= ANY_ROW.failure * fit.relative_residual
    return (is_turned or not copy.is_matrix) and fit.error() <= GROSS_VECTOR
