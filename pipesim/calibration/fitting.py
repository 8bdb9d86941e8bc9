"""The one fitting routine, behind both `pipesim calibrate` and the bundled constants.

A prediction is a simulation, and so is slow. But a time is nearly a sum of terms, each of which
grows with one constant (a cost) or with its inverse (an efficiency). So each constant is nudged
once, and the search runs on that `Response`, which real predictions then correct.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import exp, inf, log
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import least_squares

from pipesim.ops.tensors import Array

Predict = Callable[[Array], Array]
"""From the constants' values to a time for each measurement."""

_TYPICAL_ERROR = 0.02
"""Larger errors count in proportion and not squared, so a slow run cannot drag the fit."""
_NUDGE = 0.25
"""How far a constant is moved to take its slope, in standard deviations of its prior."""
_FARTHEST = 6
"""The search's bound, in the same unit. It only keeps the numbers from overflowing."""
_SHORTEST = 0.05
"""No change of constants is believed to leave less than this share of a time."""


class Prior(NamedTuple):
    """What is known of a constant before any measurement."""

    value: float
    spread: float = 0.3
    """The deviation of its logarithm. Where `value` is 0, the deviation of the constant itself."""
    ceiling: float = inf

    def at(self, deviations: float) -> float:
        """The value that lies so many standard deviations from the prior's own."""
        shift = self.spread * deviations
        return min(self.ceiling, self.value * exp(shift) if self.value else shift)

    def deviations(self, value: float) -> float:
        return (log(value / self.value) if self.value else value) / self.spread

    @property
    def bounds(self) -> tuple[float, float]:
        return -_FARTHEST if self.value else 0, min(_FARTHEST, self.deviations(self.ceiling))

    def nudged(self, value: float) -> float:
        here = self.deviations(value)
        return self.at(here + (_NUDGE if here + _NUDGE < self.bounds[1] else -_NUDGE))


@dataclass(frozen=True)
class Response:
    """How times follow the constants: a row for each measurement, a column for each constant."""

    offset_s: Array
    direct: Array
    inverse: Array

    @classmethod
    def of(cls, predict: Predict, priors: Sequence[Prior], values: Array) -> Self:
        times_s = predict(values)
        direct, inverse = np.zeros((2, len(times_s), len(values)))
        for column, (prior, value) in enumerate(zip(priors, values.tolist(), strict=True)):
            moved = values.copy()
            moved[column] = nudged = prior.nudged(value)
            slopes = (predict(moved) - times_s) / (nudged - value)
            is_inverse = (slopes < 0) & bool(prior.value)
            direct[:, column] = slopes * ~is_inverse
            inverse[:, column] = -slopes * value * nudged * is_inverse
        return cls(times_s, direct, inverse).through(values, times_s)

    def through(self, values: Array, times_s: Array) -> Self:
        """With the same slopes, but exact at these values."""
        return replace(self, offset_s=times_s - self._terms_s(values))

    def times_s(self, values: Array) -> Array:
        times_s: Array = self.offset_s + self._terms_s(values)
        return times_s

    def _terms_s(self, values: Array) -> Array:
        inverses = np.divide(1, values, out=np.zeros_like(values), where=values > 0)
        terms_s: Array = self.direct @ values + self.inverse @ inverses
        return terms_s


@dataclass(frozen=True)
class FitProblem:
    """Find the likeliest constants, given their priors and these measurements."""

    priors: Sequence[Prior]
    measured_s: Array
    weights: Array
    """The inverse of the relative error that is expected of each. Zero leaves one out."""

    def best(self, response: Response) -> Array:
        """Starts from the priors, so that a constant which no measurement shows stays there."""

        def residuals(deviations: Array) -> Array:
            return self._residuals(response.times_s(self._values(deviations)), deviations)

        lowest, highest = np.array([each.bounds for each in self.priors]).T
        # The search takes its first step's length from its start, so that must not be zero.
        start = np.clip(-_NUDGE, lowest + _NUDGE, highest - _NUDGE)
        return self._values(least_squares(residuals, start, bounds=(lowest, highest)).x)

    def solve(self, predict: Predict, rounds: int, start: Array | None = None) -> Array:
        """Each round takes the slopes anew, and its step is kept only if it really helps."""
        values = np.array([each.value for each in self.priors], float) if start is None else start
        cost = self.cost(values, predict(values))
        for _ in range(rounds):
            step = self.best(Response.of(predict, self.priors, values)) - values
            trials = (values + step / each for each in (1, 2, 4))
            costed = ((self.cost(each, predict(each)), each) for each in trials)
            if (better := next((each for each in costed if each[0] < 0.999 * cost), None)) is None:
                break
            cost, values = better
        return values

    def cost(self, values: Array, times_s: Array) -> float:
        deviations = np.array(list(map(Prior.deviations, self.priors, values)))
        return float(np.square(self._residuals(times_s, deviations)).sum())

    def _values(self, deviations: Array) -> Array:
        return np.array(list(map(Prior.at, self.priors, deviations.tolist())))

    def _residuals(self, times_s: Array, deviations: Array) -> Array:
        errors = np.log(np.maximum(times_s / self.measured_s, _SHORTEST))
        losses = self.weights * (np.hypot(errors, _TYPICAL_ERROR) - _TYPICAL_ERROR)
        return np.concatenate([np.sign(errors) * np.sqrt(2 * losses), deviations])


def rounded(value: float) -> float:
    """No measurement here tells more than three digits."""
    return float(f"{value:.3g}")
