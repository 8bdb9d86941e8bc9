"""Naming the cause of wrong gradients.

The rules are blind: they see tensors, their names and their devices, whether those come from the
simulator or from a real run. Each names a cause only if the numbers bear it out.
"""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pipesim.ops.tensors import Array
from pipesim.parity.causes import Cause, Diagnosis
from pipesim.parity.examination import Copy, Examined
from pipesim.parity.measures import TOLERANCES, Rows, ratio

_CLIP_SLACK = 1e-3
"""Clipping adds 1e-6 to the norm that it divides by, which shows where the norm is small."""
_IN_A_BLOCK = re.compile(r"\.\d+\.")
"""The rows of such a matrix belong to no token."""


@dataclass(frozen=True)
class Gradients:
    weights: Sequence[Examined]
    micro_batches: int | None
    tolerance: float

    @property
    def agree(self) -> bool:
        """A factor on all of a device's gradients shows well below the noise of any one."""
        scales = map(_median_scale, self._on_device.values())
        return (
            self._are(_copies(self.weights), 1)
            and all(self._is_near(scale, 1) for scale in scales)
            and not any(each.total for each in self.weights)
            and not (self._twice_in_norm() or self._reweighted_samples())
        )

    def diagnose(self) -> Diagnosis:
        rules = (
            self._scaled_twice,
            self._tie_reduction,
            self._twice_in_norm,
            self._common_factor,
            self._clipped_by_device,
            self._clipped_by_first_device,
            self._factor_by_stage,
            self._reweighted_samples,
        )
        return next(filter(None, (rule() for rule in rules)), None) or self._unknown()

    def diagnose_reduction(self) -> Diagnosis:
        """Given that the gradients added up to the reference's before they were reduced."""
        found = (self._reduction_of(each, 1.0, raw_is_right=True) for each in self.weights)
        return next(filter(None, found), None) or self._unknown()

    def _is_near(self, scale: float, wanted: float) -> bool:
        """A scale is an average over many values, so it is held to a closer limit."""
        return abs(scale - wanted) <= 0.3 * self.tolerance * abs(wanted)

    def _has_whole_norm(self, norm: float) -> bool:
        limit = max(0.3 * self.tolerance, _CLIP_SLACK)
        return math.isclose(norm, self._whole_norm, rel_tol=limit)

    @cached_property
    def _replicas(self) -> int:
        """On how many devices even an untied weight is."""
        return min(each.holders for each in self.weights)

    @cached_property
    def _tied(self) -> list[Examined]:
        return [e for e in self.weights if e.shared_on_device or e.holders > self._replicas]

    @cached_property
    def _plain(self) -> list[Copy]:
        """The gradients that no tie touches, which show what happened to all."""
        tied = {id(each) for each in self._tied}
        return _copies(each for each in self.weights if id(each) not in tied)

    @cached_property
    def _on_device(self) -> dict[int, list[Copy]]:
        """Each weight once for each device that holds it."""
        on_device: defaultdict[int, list[Copy]] = defaultdict(list)
        for each in self.weights:
            for device, copy in {copy.device: copy for copy in each.copies}.items():
                on_device[device].append(copy)
        return on_device

    def _are(self, copies: Iterable[Copy], factor: float) -> bool:
        return all(copy.fit.error(factor) <= self.tolerance for copy in copies)

    def _count(self, factor: float) -> int | None:
        """The number of micro-batches, if that is what `factor` is."""
        count = self.micro_batches or (round(factor) if math.isfinite(factor) else 0)
        return count if count > 1 and self._is_near(factor, count) else None

    def _multiples(self, copy: Copy) -> Array:
        return copy.rows.multiples(self.tolerance / 2)

    @cached_property
    def _plain_scale(self) -> float | None:
        """The factor on every untied gradient, if there is one. Clipping may have put it there."""
        scale = _median_scale(self._plain)
        scale = 1.0 if self._is_near(scale, 1) else scale
        return scale if scale > 0 and self._are(self._plain, scale) else None

    @cached_property
    def _whole_norm(self) -> float:
        """Of the reference's gradients."""
        return math.hypot(*(each.copies[0].fit.size for each in self.weights))

    def _scaled_twice(self) -> Diagnosis | None:
        if not (scale := self._plain_scale):
            return None
        for each in self._tied:
            is_suspect = each.shared_on_device and not (each.total or self._are(each.copies, scale))
            if is_suspect and (sign := self._sign_of_second_division(each, scale)):
                return Diagnosis(
                    Cause.TIE_SCALED_TWICE,
                    f"Two stages on one device share {each.name}, and unshared gradients are "
                    f"right{'' if scale == 1 else ' but for one factor'}. {sign}",
                )
        return None

    def _sign_of_second_division(self, each: Examined, scale: float) -> str | None:
        copy = each.copies[0]
        if parts := each.contributions:
            count = self._count(parts.scale)
            if count and parts.error(count) <= self.tolerance and not self._are([copy], count):
                return (
                    f"Its uses gave {count} times the reference's, but it is not 1/{count} of that."
                )
            return None
        rows = [row for row in self._multiples(copy) if 0 < row < scale / 1.5]
        if self._are([copy], copy.fit.scale):
            rows = [copy.fit.scale]
        if rows and (count := self._count(ratio(scale, statistics.median(rows)))):
            return f"Where only its earlier use counts, it is 1/{count} of the reference's."
        return None

    def _tie_reduction(self) -> Diagnosis | None:
        # Where every weight has copies, as under DualPipe, none is a witness to the scale.
        if not (scale := self._plain_scale or float(self._replicas > 1)):
            return None
        found = (self._reduction_of(each, scale, raw_is_right=False) for each in self.weights)
        return next(filter(None, found), None)

    def _reduction_of(self, each: Examined, scale: float, raw_is_right: bool) -> Diagnosis | None:
        errors = [copy.fit.error(scale) for copy in each.copies]
        if each.total is None:
            for count in {each.holders, each.holders // self._replicas} - {1}:
                if max(errors) > self.tolerance and self._are(each.copies, scale / count):
                    return Diagnosis(
                        Cause.TIE_AVERAGED,
                        f"The {count} copies of {each.name} have the same gradient, and it is "
                        f"1/{count} of the reference's.",
                    )
            return None
        if each.total.error(scale) <= self.tolerance:
            by_device = {c.device: error for c, error in zip(each.copies, errors, strict=True)}
            listed = ", ".join(f"{error:.0%} on device {d}" for d, error in by_device.items())
            return Diagnosis(
                Cause.TIE_NOT_REDUCED,
                f"The copies of {each.name} have different gradients, which add up to the "
                f"reference's. Alone, they are off by {listed}.",
            )
        worst = each.copies[errors.index(max(errors))]
        has_untouched_rows = any(not r or self._is_near(r, scale) for r in self._multiples(worst))
        is_partial = has_untouched_rows or (each.holders > 2 and worst.fit.lacks_a_part)
        if min(errors) <= self.tolerance < max(errors) and (raw_is_right or is_partial):
            return Diagnosis(
                Cause.TIE_NOT_REDUCED,
                f"One copy of {each.name} has the reference's gradient, but the one on device "
                f"{worst.device} lacks a part of it.",
            )
        return None

    @cached_property
    def _common_scale(self) -> float | None:
        """The factor that every gradient has, if there is one."""
        scale = _median_scale(copies := _copies(self.weights))
        is_meaningful = scale > 0 and any(copy.fit.size for copy in copies)
        return scale if is_meaningful and self._are(copies, scale) else None

    def _common_factor(self) -> Diagnosis | None:
        if not (scale := self._common_scale):
            return None
        found = f"Every gradient is {scale:.4g} times the reference's"
        if count := self._count(scale):
            reason = "and there are" if self.micro_batches else "as it would be with"
            return Diagnosis(Cause.LOSS_NOT_SCALED, f"{found}, {reason} {count} micro-batches.")
        # Clipping can give any factor below one, so this needs the count to be known.
        if self.micro_batches and (count := self._count(1 / scale)):
            return Diagnosis(
                Cause.LOSS_SCALED_TWICE, f"{found}, and there are {count} micro-batches."
            )
        return None

    def _twice_in_norm(self) -> Diagnosis | None:
        """The factor is known beforehand, so it is told from rounding even where it is near 1."""
        each_copy = math.hypot(*(copy.fit.size for own in self._on_device.values() for copy in own))
        wanted = ratio(self._whole_norm * math.sqrt(self._replicas), each_copy)
        limit = min(max(self.tolerance / 10, _CLIP_SLACK), (1 - wanted) / 4)
        scale = self._common_scale
        if not scale or 1 - wanted < self.tolerance / 8 or abs(scale - wanted) > limit:
            return None
        return Diagnosis(
            Cause.TIE_TWICE_IN_NORM,
            f"Every gradient is {scale:.4g} times the reference's, which is the ratio of the true "
            "norm to one that counts every copy of a tied weight.",
        )

    def _clipped_by_device(self) -> Diagnosis | None:
        """Clipped alone, a device ends with the norm that the whole model should have."""
        on_device = self._on_device
        scales = {device: _median_scale(copies) for device, copies in on_device.items()}
        if not all(scale > 0 and self._are(on_device[d], scale) for d, scale in scales.items()):
            return None
        whole = self._whole_norm
        norms = {d: math.hypot(*(copy.fit.found_size for copy in on_device[d])) for d in on_device}
        clipped = [device for device in norms if self._has_whole_norm(norms[device])]
        # The others were under the threshold, so they share the largest factor.
        largest = max(scales.values())
        others = [device for device in norms if device not in clipped]
        if not clipped or (others and self._is_near(min(scales.values()), largest)):
            return None
        if not all(norms[d] < whole and self._is_near(scales[d], largest) for d in others):
            return None
        return Diagnosis(
            Cause.CLIP_NORM_PER_STAGE,
            f"Each device's gradients have a factor of their own, and on device {clipped[0]} alone "
            f"their norm is {whole:.4g}, that of the whole clipped reference.",
        )

    def _clipped_by_first_device(self) -> Diagnosis | None:
        """All are clipped alike, until the first device alone has the whole model's norm."""
        scale, first = self._common_scale, min(self._on_device)
        norm = math.hypot(*(copy.fit.found_size for copy in self._on_device[first]))
        if not scale or scale < 1 or self._is_near(scale, 1) or not self._has_whole_norm(norm):
            return None
        return Diagnosis(
            Cause.CLIP_NORM_PER_STAGE,
            f"Every gradient is {scale:.4g} times the reference's, and on device {first} alone "
            f"their norm is {self._whole_norm:.4g}, that of the whole clipped reference.",
        )

    def _factor_by_stage(self) -> Diagnosis | None:
        telling = [copy for copy in self._plain if copy.fit.is_telling]
        scales = sorted((copy.fit.scale for copy in telling), reverse=True)
        if not all(0 < scale < math.inf for scale in scales):
            return None
        next_down = next((scale for scale in scales if scale < scales[0] / 1.5), None)
        if next_down is None or (count := self.micro_batches or round(scales[0] / next_down)) < 2:
            return None
        # Clipping puts one more factor on every stage: on both runs, or on the larger reference.
        found_norm = math.hypot(*(each.copies[0].fit.found_size for each in self.weights))
        top = statistics.median(scale for scale in scales if scale > next_down)
        is_clipped = self._has_whole_norm(found_norm) or (top > 1 and found_norm < self._whole_norm)
        clip = top if is_clipped else 1.0
        by_power: defaultdict[int, list[Copy]] = defaultdict(list)
        for copy in telling:
            by_power[round(math.log(copy.fit.scale / clip, count))].append(copy)
        # A stage has one factor of its own, so a few tensors that differ are something else.
        devices = [copy.device for copy in telling]
        has_stray = any(len(own) == 1 < devices.count(own[0].device) for own in by_power.values())
        spans = max(len({copy.device for copy in own}) for own in by_power.values())
        if spans > self._replicas or max(by_power) > 0 or (has_stray and len(by_power) == 2):
            return None
        if not all(self._are(own, clip * count**power) for power, own in by_power.items()):
            return None
        listed = ", ".join(f"{clip * count**power:.3g}" for power in sorted(by_power, reverse=True))
        return Diagnosis(
            Cause.LOSS_SCALED_PER_STAGE,
            f"Stage by stage, the gradients are {listed} times the reference's: steps of {count}.",
        )

    def _reweighted_samples(self) -> Diagnosis | None:
        """A token's row that one micro-batch dominates shows the weight that it was given."""
        telling = [copy for copy in _copies(self.weights) if copy.fit.is_telling]
        is_any_exact = any(copy.fit.error(copy.fit.scale) < TOLERANCES["fp32"] for copy in telling)
        if is_any_exact or abs(_median_scale(telling) - 1) > 0.2:  # the weights average to 1
            return None
        tied = {copy.name for copy in _copies(self._tied)}
        for copy in (c for c in telling if c.name in tied or not _IN_A_BLOCK.search(c.name)):
            if len(weights := _sample_weights(copy.rows, max(0.005, 0.3 * self.tolerance))):
                return Diagnosis(
                    Cause.MEAN_OF_MEANS,
                    f"Every gradient is off, but {len(weights)} rows of {copy.name} are close to "
                    f"multiples of the reference's, from {weights.min():.3g} to "
                    f"{weights.max():.3g}: some samples weigh more, and others less.",
                )
        return None

    def _unknown(self) -> Diagnosis:
        if (scale := self._common_scale) and not self._is_near(scale, 1):
            found = f"Every gradient is {scale:.4g} times the reference's"
            return Diagnosis(Cause.UNKNOWN, f"{found}, a factor that no known fault gives.")
        wrong = [each.name for each in self.weights if each.total or not self._are(each.copies, 1)]
        if not wrong:
            scales = (
                f"{_median_scale(own):.3g} on device {d}" for d, own in self._on_device.items()
            )
            return Diagnosis(Cause.UNKNOWN, f"The gradients have the factors {', '.join(scales)}.")
        listed = ", ".join(wrong[:3]) + (", ..." if len(wrong) > 3 else "")
        found = f"{len(wrong)} of {len(self.weights)} gradients differ: {listed}."
        return Diagnosis(Cause.UNKNOWN, found)


def _sample_weights(rows: Rows, least_change: float) -> Array:
    """The factors of a table's rows, if they are what a mean of means gives, and else none.

    Of N targets, a micro-batch with n gets the weight N / (m n), so there are weights on both
    sides of 1. Other data leaves most rows as they were, a lost micro-batch leaves zeros, and
    other dropout masks turn rows instead of scaling them.
    """
    factors, rests = rows.factors[rows.are_large], rows.rests[rows.are_large]
    change = abs(factors - 1)
    weights: Array = factors[(change > least_change) & (rests < change / 2)]
    on_fewer_side = min(sum(weights < 1), sum(weights > 1))
    if len(weights) < max(6, len(factors) / 10) or on_fewer_side < max(2, len(weights) / 20):
        return np.empty(0)
    unchanged = np.hypot(change, rests) < np.median(abs(weights - 1)) / 100
    return weights if unchanged.mean() < 0.5 and weights.min() > 0.2 else np.empty(0)


def _copies(weights: Iterable[Examined]) -> list[Copy]:
    return [copy for each in weights for copy in each.copies]


def _median_scale(copies: Sequence[Copy]) -> float:
    telling = [copy.fit.scale for copy in copies if copy.fit.is_telling]
    return statistics.median(telling or [copy.fit.scale for copy in copies] or [1.0])
