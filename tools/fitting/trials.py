"""How much `pipesim calibrate` helps on a source that the bundled constants have not seen."""

import random
from collections.abc import Iterator, Mapping, Sequence
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

from pipesim.calibration.site import SiteFit, costs_on, step_time_s
from tools.fitting.measured import MeasuredRun, grouped, origin_of
from tools.fitting.tables import Table, in_force

SIZES = (1, 3)
"""Of the sets of runs to calibrate on."""
_MOST_OTHERS = 12


class CalibrationTrial(NamedTuple):
    """Signed relative errors on a run that was not calibrated on."""

    source: str
    size: int
    calibrated: float
    one_factor: float
    """With only the mean error of the chosen runs taken out."""


def trials(
    runs: Sequence[MeasuredRun], left_out: Mapping[str, Table], draws: int
) -> Iterator[CalibrationTrial]:
    """A site is one source's runs on one device."""
    timed = (run for run in runs if run.fits)
    for site in grouped(timed, lambda run: f"{run.source} {run.scenario.hardware.device}").values():
        if len(site) <= max(SIZES):
            continue
        source = site[0].source
        generator = random.Random(source)
        with in_force(left_out[origin_of(source)]):
            for size in SIZES * draws:
                drawn = generator.sample(site, min(len(site), size + _MOST_OTHERS))
                yield from _tried(drawn[:size], drawn[size:])


def _tried(
    chosen: Sequence[MeasuredRun], others: Sequence[MeasuredRun]
) -> Iterator[CalibrationTrial]:
    device = chosen[0].device
    measured_s = np.array([run.times_s[0] for run in chosen])
    device = device.tuned(SiteFit(device, [run.setup for run in chosen], measured_s).fit())
    factor = geometric_mean(run.times_s[0] / run.predicted_s()[0] for run in chosen)
    for run in others:
        times_s = step_time_s(run.setup, costs_on(run.setup, device)), factor * run.predicted_s()[0]
        yield CalibrationTrial(
            run.source, len(chosen), *(each / run.times_s[0] - 1 for each in times_s)
        )
