"""Causes that change the loss itself: the weights of its samples, or of its terms."""

import math

import numpy as np

from pipesim.ops.tensors import Array
from pipesim.parity.diagnosis import names
from pipesim.parity.diagnosis.agreement import have_factor, unevenness
from pipesim.parity.diagnosis.causes import Cause, Diagnosis
from pipesim.parity.diagnosis.evidence import CopyFit, Evidence, copies_of, median_scale
from pipesim.parity.diagnosis.measures import Rows

_LEAST_CHANGE = 0.005
"""Of a row's factor, for it to count as a sample's weight."""
_LEAST_ROWS, _LEAST_SHARE_OF_ROWS = 6, 0.005
_LEAST_SHARE_OF_MULTIPLES = 0.15
"""Of a table's rows. Other dropout masks or a wrong layer turn rows instead of scaling them."""
_LEAST_SHARE_ON_EACH_SIDE = 0.05
_MEAN_WEIGHT_SLACK = 0.1
_LEAST_MEAN_OF_MEANS_WEIGHT = 0.2
_LEAST_SHARE_OF_LEVEL = 0.02
_BLUR_SHARE = 0.1
_ROUTER_EXCESS = 2
"""How much further off than the experts a router is, if a loss acts on it directly."""


def micro_batches_reweighted(evidence: Evidence) -> Diagnosis | None:
    """From a recording of each backward pass."""
    if not (measured := evidence.micro_batch_weights) or unevenness(evidence) <= 1:
        return None
    weights = [f"{round(weight, 4) + 0:.4g}" for weight in measured.weights.tolist()]
    listed = ", ".join(weights[:16]) + (", ..." if weights[16:] else "")
    return Diagnosis(
        Cause.MEAN_OF_MEANS if measured.are_means else Cause.SAMPLES_REWEIGHTED,
        f"In the order of their backward passes, the {len(weights)} micro-batches count {listed} "
        "times as much as in the reference.",
    )


def rows_reweighted(evidence: Evidence) -> Diagnosis | None:
    """A token's row that one micro-batch dominates shows the weight that it was given."""
    copies = [copy for copy in evidence.copies if copy.fit.is_above_noise]
    # A sample adds to every gradient, so none can have stayed a multiple of the reference's.
    precision = evidence.precision
    exact = precision.expected_error / 2 if precision.is_narrow else precision.copy_tolerance
    if any(copy.fit.relative_residual < exact for copy in copies if copy.is_matrix):
        return None
    tied = {copy.name for copy in copies_of(evidence.tied)}
    tables = [copy for copy in copies if copy.name in tied or not names.is_in_a_block(copy.name)]
    if any(copy.rows.extra for copy in tables if names.is_embedding(copy.name)):  # other samples
        return None
    tables.sort(key=lambda copy: not names.is_embedding(copy.name))
    return next(filter(None, (_from_rows(evidence, copy) for copy in tables)), None)


def _from_rows(evidence: Evidence, copy: CopyFit) -> Diagnosis | None:
    rows, precision = copy.rows, evidence.precision
    noise = 2 * precision.expected_error if precision.is_narrow else _LEAST_CHANGE
    factors, residuals = rows.factors[rows.are_large], rows.residuals[rows.are_large]
    if len(factors) < _LEAST_ROWS:
        return None
    # Clipping moves all rows alike, so they are measured from the typical one as well as from 1.
    change = np.minimum(abs(factors - 1), abs(factors - np.median(factors)))
    changed = factors[(change > noise) & (residuals < change / 2)]
    if len(changed) < max(_LEAST_ROWS, _LEAST_SHARE_OF_ROWS * len(factors)):
        return None
    # In a tied table every row also has a little of every sample, from the head.
    blur = max(noise, _BLUR_SHARE * float(np.median(abs(changed - np.median(factors)))))
    are_multiples = residuals < np.maximum(blur, abs(factors - 1) / 2)
    if are_multiples.mean() < _LEAST_SHARE_OF_MULTIPLES:
        return None
    weights = factors[are_multiples]
    is_mean = _is_mean_of_means(evidence, rows, weights, noise)
    return Diagnosis(
        Cause.MEAN_OF_MEANS if is_mean else Cause.SAMPLES_REWEIGHTED,
        f"Every gradient is off, but {len(weights)} rows of {copy.name} are close to multiples of "
        f"the reference's, from {weights.min():.3g} to {weights.max():.3g}: some samples weigh "
        "more than others.",
    )


def _is_mean_of_means(evidence: Evidence, rows: Rows, weights: Array, noise: float) -> bool:
    """Of N targets, a micro-batch with n gets the weight N / (m n).

    So there are weights on both sides of 1, which average to 1 over the targets, and whose
    reciprocals average to 1 over the micro-batches.
    """
    on_fewer_side = min(np.mean(weights < 1 - noise), np.mean(weights > 1 + noise))
    if on_fewer_side < _LEAST_SHARE_ON_EACH_SIDE or weights.min() < _LEAST_MEAN_OF_MEANS_WEIGHT:
        return False
    if count := evidence.micro_batches:
        least_sum = 1 / np.quantile(weights, _LEAST_SHARE_OF_LEVEL) + (count - 1) / weights.max()
        if least_sum > count * (1 + 2 * noise + _LEAST_SHARE_OF_LEVEL):
            return False
    sharpest = rows.multiples(noise)
    levels = _levels(sharpest if len(sharpest) >= _LEAST_ROWS else weights, noise)
    if len(levels) == evidence.micro_batches:
        return math.isclose(float(np.mean(1 / levels)), 1, rel_tol=2 * noise)
    return len(levels) != 2 and abs(float(weights.mean()) - 1) <= _MEAN_WEIGHT_SLACK


def _levels(weights: Array, gap: float) -> Array:
    """The values around which the weights cluster."""
    ranked = np.sort(weights)
    clusters = np.split(ranked, np.flatnonzero(np.diff(ranked) > gap) + 1)
    least = max(2, _LEAST_SHARE_OF_LEVEL * len(weights))
    return np.array([np.median(each) for each in clusters if len(each) >= least])


def aux_loss(evidence: Evidence) -> Diagnosis | None:
    """A balancing loss reaches the routers and all before them, but nothing after the last."""
    copies = [copy for copy in evidence.copies if copy.fit.is_above_noise or copy.is_matrix]
    routers = [copy for copy in copies if names.is_router(copy.name) and copy.is_matrix]
    if not routers or any(each.copies_differ for each in evidence.weights):
        return None
    last = max(routers, key=lambda copy: names.numbers_in(copy.name))
    block = names.block_of(last.name)
    experts = [c for c in copies if names.is_expert(c.name) and names.block_of(c.name) == block]
    scale = median_scale(experts)
    if not experts or not have_factor(evidence, experts, scale):
        return None
    error, of_experts = (max(c.fit.error(scale) for c in own) for own in ([last], experts))
    if last.fit.relative_residual < _ROUTER_EXCESS * of_experts or not error:
        return None
    if not evidence.precision.is_narrow and have_factor(evidence, [last], scale):
        return None
    return Diagnosis(
        Cause.AUX_LOSS_SCALED,
        f"The gradient of the last router, {last.name}, is off by {error:.2g}, and those of its "
        f"experts by at most {of_experts:.2g}. So a loss on the routers alone differs.",
    )
