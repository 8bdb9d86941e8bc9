"""The format that a run computed in, which may be narrower than its files."""

import math
from dataclasses import replace

import numpy as np

from pipesim.formats import NARROW_FORMATS
from pipesim.ops.tensors import Array
from pipesim.parity.diagnosis.precision import EPSILONS, TOLERANCES, Precision
from pipesim.parity.real.runs import HeldWeight, RunFiles

_DIGITS = {"bf16": 8, "fp16": 11}
_ENOUGH_VALUES = 100
_MANTISSAS = 2**23
_MOST_VALUES, _MOST_MATRICES = 2**14, 64
_CHANCE_FACTOR, _CHANCE_DEVIATIONS = 1.5, 5
_ASSUMED_MICRO_BATCHES = 64
_USUAL_LOGIT_ERRORS = 2
"""The limits already allow for so many expected errors."""


def precision_of(
    runs: tuple[RunFiles, RunFiles], stated: str | None, micro_batches: int | None, is_sharded: bool
) -> Precision:
    sums = [_sum_formats(run) for run in runs]
    formats = [_narrowest(own | _other_formats(run)) for run, own in zip(runs, sums, strict=True)]
    has_narrow_sums = not set(NARROW_FORMATS).isdisjoint(sums[0] | sums[1])
    weights = [{each.facts().format for each in run.weights} for run in runs]
    precision = Precision(
        stated or _narrowest(set(formats)),
        narrow_sums=(micro_batches or _ASSUMED_MICRO_BATCHES) if has_narrow_sums else 0,
        rounds_alike=formats[0] == formats[1] and weights[0] == weights[1] and not is_sharded,
    )
    if not (precision.is_narrow and runs[1].has("grad")):
        return precision
    # A logit's absolute error is its probability's relative one, and GPT-2's are near -100.
    logit_error = runs[1].first_files[0].facts.output_size * EPSILONS[precision.format] / 2
    excess = logit_error - _USUAL_LOGIT_ERRORS * precision.expected_error
    return replace(precision, slack=max(0.0, excess))


def _narrowest(formats: set[str]) -> str:
    return max(formats & TOLERANCES.keys(), key=TOLERANCES.__getitem__, default="fp32")


def _sum_formats(run: RunFiles) -> set[str]:
    """Those that gradients were accumulated in. An .npz holds bf16 as fp32."""
    summaries = [summary for each in run.weights if (summary := each.summary("grad"))]
    samples = [each.sample for each in summaries if each.format not in NARROW_FORMATS]
    formats = {_by_digits(each) for each in (*samples, np.concatenate([[], *samples]))}
    formats |= {each.facts().gradient_format for each in run.weights}
    if run.is_recording:  # an optimizer's fp32 copy of a gradient says nothing of the sum's format
        formats |= {each.facts().format for each in run.weights}
    return set(filter(None, formats))


def _other_formats(run: RunFiles) -> set[str]:
    formats: set[str] = {each.facts().format for each in run.weights}
    formats.update(name for dump in run.first_files for name in dump.facts.formats)
    if not run.is_recording and _narrowest(formats) == "fp32" and _share_mantissas(run.weights):
        formats.add("bf16")
    return formats


def _by_digits(sample: Array) -> str | None:
    """The 16-bit format whose digits hold all of these values, if that cannot be chance."""
    values = np.unique(sample[np.isfinite(sample)])
    digits = np.frexp(values)[0]
    holding = (name for name, bits in _DIGITS.items() if not (np.ldexp(digits, bits) % 1).any())
    return next(holding, None) if len(values) > _ENOUGH_VALUES else None


def _share_mantissas(weights: list[HeldWeight]) -> bool:
    """Sums of 16-bit products have few digits, so many differ only by a power of two.

    Unlike the digits themselves, that survives a factor on all, such as clipping's.
    """
    counts = []
    matrices = [each for each in weights if len(each.shape) > 1 and each.has("grad")]
    for weight in matrices[:: 1 + len(matrices) // _MOST_MATRICES]:
        gradient = weight.read("grad")
        values = np.unique(abs(gradient[:: 1 + len(gradient) // _MOST_VALUES]))
        _, shared = np.unique(np.frexp(values[np.isfinite(values)])[0], return_counts=True)
        counts.append((int(shared @ (shared - 1)) // 2, math.comb(len(values), 2) / _MANTISSAS))
    # The rows of one table can be exact multiples of each other in any format.
    counts.sort(key=lambda count: count[0] - count[1])
    pairs, chance = np.reshape(counts[:-1] or counts, (-1, 2)).sum(axis=0)
    return bool(pairs > _CHANCE_FACTOR * chance + _CHANCE_DEVIATIONS * (math.sqrt(chance) + 1))
