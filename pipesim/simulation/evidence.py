"""The errors that estimates made on measured runs, each with its source left out of the fit."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from pipesim.ops.tensors import Array
from pipesim.simulation.traits import JobTraits

LEFT_OUT_FILE = Path(__file__).with_name("left_out.json")

COVERAGE = 0.8
"""The share of real runs that a range is to hold."""
RUNS_WORTH = 12
"""A source's runs share their quirks, so that any number of them say no more than this many."""
_LIKENESS = 0.8
"""What is left of a run's weight for each feature in which it differs, and for another device."""
_SIZE_MARGIN = 2
"""How many times smaller or larger than any measured run a like scenario may be."""


class Errors(NamedTuple):
    """Of step times."""

    mean: float
    """Absolute and relative."""
    reach: float
    """Four real times of five are within this of the estimate, as the logarithm of their ratio."""

    @classmethod
    def of(cls, errors: Sequence[float] | Array, weights: Array | None = None) -> Self:
        weights = np.ones(len(errors)) if weights is None else weights
        sizes = np.abs(np.log1p(errors))
        order = sizes.argsort()
        shares = weights[order].cumsum() / weights.sum()
        reach = sizes[order[shares.searchsorted(COVERAGE)]]
        return cls(float(np.average(np.abs(errors), weights=weights)), float(reach))


class Cohort(NamedTuple):
    """The runs of one source on one device that have the same features."""

    source: str
    device: str
    features: list[str]
    sizes: dict[str, list[int]]
    """The least and the most of each."""
    errors: list[float]
    memory_errors: list[float]


@dataclass(frozen=True)
class LeftOutErrors:
    cohorts: list[Cohort]
    calibrated: list[Errors]
    """On a source's other runs, after calibrating on one of them, and on three."""
    profiled: Errors
    """Of steps that were simulated from profiled passes."""
    _like: dict[object, Errors] = field(default_factory=dict, init=False)

    def without(self, sources: Iterable[str]) -> Self:
        unwanted = set(sources)
        return replace(self, cohorts=[each for each in self.cohorts if each.source not in unwanted])

    def errors_like(self, device: str, features: frozenset[str]) -> Errors:
        """Every run counts, and the more the fewer features it differs in. The few runs that are
        just like a job would tell only how well their own sites were predicted."""
        if (device, features) not in self._like:
            differences = [
                len(features.symmetric_difference(each.features)) + (each.device != device)
                for each in self.cohorts
            ]
            likeness = np.repeat(_LIKENESS ** np.array(differences), self._runs)
            mean = float(np.average(np.abs(self._errors), weights=likeness * self._worth))
            # A quantile of like runs would jump from source to source, and their mean does not.
            self._like[device, features] = Errors(mean, mean * self.usual.reach / self.usual.mean)
        return self._like[device, features]

    @cached_property
    def usual(self) -> Errors:
        """Of all runs."""
        return Errors.of(self._errors, self._worth)

    def unmeasured(self, traits: JobTraits, device: str | None = None) -> list[str]:
        """What no run had: on that device, or on any."""
        features, ranges = self._extents[device]
        return sorted(traits.features - features) + [
            name
            for name, size in traits.sizes.items()
            if name in ranges
            and not min(ranges[name]) / _SIZE_MARGIN <= size <= max(ranges[name]) * _SIZE_MARGIN
        ]

    def sources_on(self, device: str) -> int:
        return len({each.source for each in self.cohorts if each.device == device})

    def memory_errors(self, features: Iterable[str]) -> list[float]:
        """Of the runs that had all of these."""
        wanted = set(features)
        like = (each for each in self.cohorts if wanted.issubset(each.features))
        return [abs(error) for each in like for error in each.memory_errors]

    @cached_property
    def _errors(self) -> Array:
        return np.concatenate([each.errors for each in self.cohorts])

    @cached_property
    def _runs(self) -> list[int]:
        return [len(each.errors) for each in self.cohorts]

    @cached_property
    def _worth(self) -> Array:
        """Of each run."""
        sources = np.repeat([each.source for each in self.cohorts], self._runs)
        return worth(np.unique(sources, return_inverse=True)[1])

    @cached_property
    def _extents(self) -> dict[str | None, tuple[set[str], dict[str, set[int]]]]:
        """The features and the sizes that were measured on each device, and under None on all."""
        extents: dict[str | None, tuple[set[str], dict[str, set[int]]]] = {}
        for cohort in self.cohorts:
            for device in (cohort.device, None):
                features, sizes = extents.setdefault(device, (set(), {}))
                features.update(cohort.features)
                for name, ends in cohort.sizes.items():
                    sizes.setdefault(name, set()).update(ends)
        return extents


def worth(sources: Array) -> Array:
    """The weight of each run, given the number of its source."""
    weights: Array = 1 / (1 + np.bincount(sources) / RUNS_WORTH)[sources]
    return weights


@cache
def bundled_evidence() -> LeftOutErrors:
    """What `python -m tools.fitting.bundled` wrote."""
    record: dict[str, Any] = json.loads(LEFT_OUT_FILE.read_bytes())
    return LeftOutErrors(
        [Cohort(**each) for each in record["cohorts"]],
        [Errors(**each) for each in record["calibrated"]],
        Errors(**record["profiled"]),
    )
