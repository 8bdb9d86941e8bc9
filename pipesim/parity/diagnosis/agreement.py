"""Whether gradients are the reference's but for rounding.

In fp32 and fp64 that is one limit on each tensor's error. In 16 bits, such a limit would have to
be wider than many faults, so each gradient is split into a fitted scale and a residual:

    gradient = scale * reference's + residual

Rounding errors are unbiased. They fill the residual and leave the scale at 1, and they are of
much the same size in all matrices and all rows. Each test below looks for a departure from that.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from pipesim.parity.diagnosis import names
from pipesim.parity.diagnosis.evidence import CopyFit, Evidence, copies_of
from pipesim.parity.diagnosis.measures import Fit


class Limit(NamedTuple):
    """Right runs stay under `doubt`. Between the two, the verdict is inconclusive."""

    doubt: float
    failure: float


_ERROR = Limit(1, 1)
"""In fp32 and fp64: a tensor's error over the tolerance."""
_SCALE = Limit(1.6, 2.5)
"""A scale's distance from 1, over its residual plus a bias."""
_MATRIX_BIAS, _VECTOR_BIAS, _FEW_VALUES_BIAS = 0.004, 0.01, 0.15
_FEW_VALUES = 16
"""With fewer, the fitted scale takes up rounding errors too."""
_BLOCK_SCALE = Limit(1, 1.5)
"""A block's median scale likewise. It averages out all but this share of the residual."""
_BLOCK_BIAS, _BLOCK_RESIDUAL_SHARE = 0.01, 0.15
_MEDIAN_RESIDUAL, LEAST_RESIDUAL = Limit(2, 3), Limit(2.5, 4)
"""Over all matrices, in units of the expected error."""
_SHALLOW_BLOCKS = 4
"""The expected error is that of so many blocks. Deeper models add to it in squares."""
_OUTLIER = Limit(3, 5)
"""A block's largest residual, over its second largest plus half the expected error."""
_RESIDUAL = Limit(1, 1.5)
"""Any residual, over what is gross for its kind."""
_GROSS_MATRIX, GROSS_VECTOR, _GROSS_WITH_FLIPS = 0.1, 0.2, 0.4
_MANY_ROWS, ANY_ROW = Limit(1.3, 1.8), Limit(3.5, 5)
"""The test of `_SCALE` on an embedding's rows: their 90th percentile, and the largest."""
_ENOUGH_ROWS = 10
_MICRO_BATCH_WEIGHT = Limit(1, 1.5)
"""A micro-batch's weight's distance from the median, over its uncertainty."""


class Symptom(NamedTuple):
    """The outcome of one test."""

    value: float
    limit: Limit
    copy: CopyFit
    text: str

    @property
    def is_doubtful(self) -> bool:
        return not self.value <= self.limit.doubt

    @property
    def is_failure(self) -> bool:
        return not self.value <= self.limit.failure


Factors = Callable[[CopyFit], float]


def worst_symptom(evidence: Evidence, factor_of: Factors = lambda _: 1.0) -> Symptom | None:
    """None if rounding explains all that is left once each gradient's factor is divided out."""
    copies = [copy.divided(factor_of(copy)) for copy in evidence.copies]
    symptoms = [each for copy in copies for each in _of_one(evidence, copy)]
    if evidence.precision.is_narrow:
        symptoms += _of_many(evidence, copies)
    doubtful = [each for each in symptoms if each.is_doubtful]
    return max(doubtful, key=_severity, default=None)


def have_factor(evidence: Evidence, copies: Iterable[CopyFit], factor: float) -> bool:
    """Whether each of these could be `factor` times the reference's."""
    tests = (each for copy in copies for each in _of_one(evidence, copy.divided(factor)))
    return bool(factor) and not any(each.is_doubtful for each in tests)


def has_fit(evidence: Evidence, copy: CopyFit, fit: Fit, factor: float) -> bool:
    """The same for another tensor in the place of `copy`, such as the sum of several."""
    return have_factor(evidence, [copy._replace(fit=fit)], factor)


def _severity(symptom: Symptom) -> float:
    return math.inf if math.isnan(symptom.value) else symptom.value / symptom.limit.failure


def _may_flip(evidence: Evidence) -> bool:
    """Whether a token may get another expert, or land on the other side of a ReLU.

    That takes forward passes that round differently. Most gradients then differ by far more than
    rounding alone gives.
    """
    return not evidence.precision.rounds_alike


def _of_one(evidence: Evidence, copy: CopyFit) -> Iterator[Symptom]:
    """The tests that look at a single gradient."""
    precision, fit = evidence.precision, copy.fit
    subject = f"The gradient of {copy.name} on device {copy.device}"
    if not precision.is_narrow:
        text = f"{subject} is off by {fit.plain_error:.2g}."
        yield Symptom(fit.error() / precision.tolerance, _ERROR, copy, text)
        return
    bias, gross = (_MATRIX_BIAS, _GROSS_MATRIX) if copy.is_matrix else (_VECTOR_BIAS, GROSS_VECTOR)
    if math.prod(copy.shape) < _FEW_VALUES:
        bias = _FEW_VALUES_BIAS
    if evidence.has_experts or _may_flip(evidence):
        gross = _GROSS_WITH_FLIPS
    residual = fit.error(fit.scale, relative_to=1)
    shift = abs(fit.scale - 1) * fit.size / (fit.size + fit.floor) if fit.size else 0.0
    text = f"{subject} is {fit.scale:.3g} times the reference's, with a residual of {residual:.2g}."
    yield Symptom(shift / (bias + residual + precision.slack), _SCALE, copy, text)
    yield Symptom(residual / (gross + precision.slack), _RESIDUAL, copy, text)


def _of_many(evidence: Evidence, copies: list[CopyFit]) -> Iterator[Symptom]:
    """The 16-bit tests that hold gradients against each other, to see what one alone hides."""
    matrices = [copy for copy in copies if copy.is_matrix and copy.fit.is_above_noise]
    blocks: defaultdict[tuple[str, int], list[CopyFit]] = defaultdict(list)
    for copy in matrices:
        blocks[names.block_of(copy.name), copy.device].append(copy)
    depth = len({block for block, _ in blocks if names.numbers_in(f"{block}.")})
    expected = evidence.precision.expected_error * math.sqrt(max(1, depth / _SHALLOW_BLOCKS))
    if matrices:
        yield from _of_residuals(evidence, matrices, expected)
        yield from _of_micro_batches(evidence, matrices[0])
    for (block, _), own in blocks.items():
        yield from _of_block(evidence, block, own, expected)
    tied = {copy.name for copy in copies_of(evidence.tied) if not names.is_in_a_block(copy.name)}
    for copy in matrices:
        if (copy.name in tied or names.is_embedding(copy.name)) and not evidence.precision.slack:
            yield from _of_rows(evidence, copy)


def _of_residuals(
    evidence: Evidence, matrices: list[CopyFit], expected: float
) -> Iterator[Symptom]:
    """A sample that is lost or has a wrong weight leaves a residual in every gradient."""
    ranked = sorted(matrices, key=lambda copy: copy.fit.relative_residual)
    tests = [(ranked[0], LEAST_RESIDUAL, "Every")]
    if not (evidence.has_experts or _may_flip(evidence)):
        tests.append((ranked[len(ranked) // 2], _MEDIAN_RESIDUAL, "Every second"))
    for copy, limit, which in tests:
        residual = copy.fit.relative_residual
        text = (
            f"{which} matrix's gradient has a residual of at least {residual:.2g}, where rounding "
            f"gives about {expected:.2g}."
        )
        yield Symptom(residual / expected, limit, copy, text)


def _of_block(
    evidence: Evidence, block: str, matrices: list[CopyFit], expected: float
) -> Iterator[Symptom]:
    ranked = sorted(matrices, key=lambda copy: copy.fit.relative_residual)
    worst, others = ranked[-1], [copy for copy in ranked if copy.name != ranked[-1].name]
    if len(others) < 2:
        return
    scale = statistics.median(copy.fit.scale for copy in matrices)
    typical = ranked[len(ranked) // 2].fit.relative_residual
    allowed = _BLOCK_BIAS + _BLOCK_RESIDUAL_SHARE * typical + evidence.precision.slack
    text = f"The gradients of {block} are {scale:.3g} times the reference's."
    yield Symptom(abs(scale - 1) / allowed, _BLOCK_SCALE, worst, text)
    largest, second = worst.fit.relative_residual, others[-1].fit.relative_residual
    text = (
        f"The gradient of {worst.name} has a residual of {largest:.2g}, and no other matrix of "
        f"{block} more than {second:.2g}."
    )
    if not _may_flip(evidence) or names.is_router(worst.name):
        yield Symptom(largest / (second + expected / 2), _OUTLIER, worst, text)


def _of_rows(evidence: Evidence, copy: CopyFit) -> Iterator[Symptom]:
    """A token's row comes from few samples, so it shows a wrong weight on those undiluted."""
    rows = copy.rows
    factors, residuals = rows.factors[rows.are_large], rows.residuals[rows.are_large]
    if len(factors) < _ENOUGH_ROWS:
        return
    bias = _MATRIX_BIAS
    if _may_flip(evidence):  # a token's own loss then differs too, which scales its whole row
        bias = _VECTOR_BIAS + (copy.fit.relative_residual / 2 if evidence.has_experts else 0)
    shifts = abs(factors - 1) / (bias + residuals)
    for share, limit in ((0.9, _MANY_ROWS), (1.0, ANY_ROW)):
        shift = float(np.quantile(shifts, share, method="lower"))
        beyond = factors[shifts >= shift]
        text = (
            f"{len(beyond)} of {len(factors)} rows of the gradient of {copy.name} are from "
            f"{beyond.min(initial=math.inf):.3g} to {beyond.max(initial=-math.inf):.3g} times the "
            "reference's."
        )
        yield Symptom(shift, limit, copy, text)


def _of_micro_batches(evidence: Evidence, copy: CopyFit) -> Iterator[Symptom]:
    if measured := evidence.micro_batch_weights:
        weights = measured.weights
        text = f"Micro-batches count from {weights.min():.3g} to {weights.max():.3g} times."
        yield Symptom(unevenness(evidence), _MICRO_BATCH_WEIGHT, copy, text)


def unevenness(evidence: Evidence) -> float:
    """Above 1, the measured weights of the micro-batches differ by more than their uncertainty."""
    if not (measured := evidence.micro_batch_weights):
        return 0.0
    largest = float(abs(measured.weights).max())
    return float(np.ptp(measured.weights)) / (2 * measured.uncertainty * largest) if largest else 0
