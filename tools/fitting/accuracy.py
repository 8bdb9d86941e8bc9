"""How far estimates are from measured runs, and how well their ranges hold."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np

import pipesim
from pipesim.scenario.measured import Measured
from pipesim.simulation.evidence import Cohort, Errors, LeftOutErrors, worth
from pipesim.simulation.traits import JobTraits
from pipesim.simulation.validation import validation
from tools.fitting.measured import MeasuredRun, grouped, origin_of
from tools.fitting.tables import Table, in_force
from tools.fitting.trials import SIZES, CalibrationTrial

Figures = dict[str, Any]
_NOTHING = Measured.model_construct()


class Score(NamedTuple):
    """Signed relative errors. None where nothing was measured."""

    run: MeasuredRun
    fitted: float | None
    left_out: float | None
    memory: float | None
    fit_is_right: bool


def scores(runs: Sequence[MeasuredRun], table: Table, left_out: Mapping[str, Table]) -> list[Score]:
    """By real estimates. `left_out` has, for each origin, the table that was fitted without it."""
    left_out_s: dict[MeasuredRun, float] = {}
    for origin, unseen in grouped(runs, lambda run: origin_of(run.source)).items():
        with in_force(left_out[origin]):
            left_out_s |= {run: run.predicted_s()[0] for run in unseen}
    with in_force(table):
        return [_score(run, left_out_s[run]) for run in runs]


def _score(run: MeasuredRun, left_out_s: float) -> Score:
    found, real = pipesim.estimate(run.scenario), run.scenario.measured or _NOTHING
    return Score(
        run,
        _error(found.step_time_s, real.step_time_s),
        _error(left_out_s, real.step_time_s),
        _error(found.peak_memory_bytes, real.peak_memory_bytes),
        found.fits == run.fits,
    )


def cohorts(scores: Sequence[Score]) -> Iterator[Cohort]:
    traits = {each.run: JobTraits.of(each.run.costs().layers) for each in scores if each.run.fits}

    def kind(score: Score) -> tuple[str, str, frozenset[str]]:
        return score.run.source, score.run.device.name, traits[score.run].features

    timed = (each for each in scores if each.run.fits)
    for (source, device, features), own in grouped(timed, kind).items():
        sizes = grouped((s for each in own for s in traits[each.run].sizes.items()), lambda s: s[0])
        yield Cohort(
            source,
            device,
            sorted(features),
            {name: [min(found)[1], max(found)[1]] for name, found in sizes.items()},
            [each.left_out or 0 for each in own],
            [each.memory for each in own if each.memory is not None],
        )


def calibrated_errors(trials: Sequence[CalibrationTrial]) -> list[Errors]:
    """For each of `SIZES`, with no source drowning another."""
    found = []
    for size in SIZES:
        own = [each for each in trials if each.size == size]
        sources = np.unique([each.source for each in own], return_inverse=True)[1]
        found.append(Errors.of([each.calibrated for each in own], worth(sources)))
    return found


def profiled_errors(runs: Iterable[MeasuredRun]) -> Errors:
    """Of steps that are simulated from one stage's profiled passes alone."""
    errors = []
    for run in runs:
        if run.middle_stage:
            forward_s, input_s, backward_s = run.middle_stage.times_s
            costs = {"forward": forward_s, "input_grad": input_s}
            job = run.setup.job
            scenario = {
                "model": {"costs": costs | {"weight_grad": backward_s - input_s}},
                "batch": {"batches_per_step": job.micro_batches},
                "parallel": {"pipeline": job.pipeline_ranks},
                "pipeline": {"schedule": job.pipeline.schedule},
            }
            errors.append(pipesim.estimate(scenario).step_time_s / run.times_s[0] - 1)
    return Errors.of(errors)


def range_factors(runs: Sequence[MeasuredRun], evidence: LeftOutErrors) -> dict[MeasuredRun, float]:
    """Each run's `time_factor`, from the errors of the other origins alone."""
    factors = {}
    for own in grouped(runs, lambda run: origin_of(run.source)).values():
        others = evidence.without(run.source for run in own)
        for run in own:
            factors[run] = validation(run.costs().layers, run.device, others).time_factor
    return factors


def figures(scores: Sequence[Score]) -> Figures:
    return {
        "runs": sum(each.run.fits for each in scores),
        "left_out": mean_size(each.left_out for each in scores),
        "fitted": mean_size(each.fitted for each in scores),
        "memory": mean_size(each.memory for each in scores),
        "wrong_on_fit": sum(not each.fit_is_right for each in scores),
    }


def range_figures(scores: Sequence[Score], factors: Mapping[MeasuredRun, float]) -> Figures:
    timed = [(each.left_out or 0, factors[each.run]) for each in scores if each.run.fits]
    return {
        "in_range": mean_size(1 / factor <= 1 + error <= factor for error, factor in timed),
        "range_width": round(median(factor - 1 / factor for _, factor in timed), 4),
    }


def trial_figures(trials: Sequence[CalibrationTrial]) -> dict[str, Figures]:
    """By source, and under `all` the mean of the sources."""
    found: dict[str, Figures] = {}
    for source, own in grouped(trials, lambda trial: trial.source).items():
        one, three = ([each for each in own if each.size == size] for size in SIZES)
        found[source] = {
            "one_run": mean_size(each.calibrated for each in one),
            "three_runs": mean_size(each.calibrated for each in three),
            "one_factor": mean_size(each.one_factor for each in three),
        }
    columns = next(iter(found.values()))
    return {
        "all": {key: mean_size(each[key] for each in found.values()) for key in columns}
    } | found


def by_device(scores: Sequence[Score]) -> dict[str, Figures]:
    """In the form of a device file's `checked`."""
    timed = (each for each in scores if each.run.fits)
    return {
        device: {
            "against": f"{len(own)} measured training steps",
            "time_error": mean_size(each.left_out for each in own),
            "sources": sorted({each.run.source for each in own}),
        }
        for device, own in grouped(timed, lambda score: score.run.device.name).items()
    }


def mean_size(errors: Iterable[float | None]) -> float | None:
    sizes = [abs(error) for error in errors if error is not None]
    return round(fmean(sizes), 4) if sizes else None


def _error(predicted: float | None, measured: float | None) -> float | None:
    return round(predicted / measured - 1, 4) if predicted and measured else None
