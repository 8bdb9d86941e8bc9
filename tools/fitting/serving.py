"""Fit serving's constants to the measured runs, and print the errors that remain.

`python -m tools.fitting.serving` writes `pipesim/serving/fitted.json`. Run it again whenever the
kernel model or its own fit has changed.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import click
import numpy as np

from pipesim import files
from pipesim.calibration.fitting import FitProblem, Prior, Response, rounded
from pipesim.ops.tensors import Array
from pipesim.scenario.loading import load
from pipesim.serving.accuracy import traits
from pipesim.serving.constants import FITTED_FILE, ServingConstants, fitted
from pipesim.serving.deployment import Deployment
from pipesim.serving.history import History
from pipesim.serving.resolve import lay_out_serving
from pipesim.serving.scheduler import BatchSlot, Request
from pipesim.serving.timing import BatchTimes
from tools.fitting.joint import Unknowns
from tools.fitting.measured import FOLDER, grouped, read_csv
from tools.fitting.priors import Priors
from tools.fitting.tables import Table

THROUGHPUT, TPOT, TTFT = FIGURES = ("output_tokens_per_s", "tpot_s", "ttft_s")

_USUAL = ServingConstants()
_HOST = {"step_s": 0.5, "request_s": 0.5, "launch_s": 0.4, "frontend_s": 0.5}
_SHARED = {
    "start_share": Prior(_USUAL.start_share, 0.3),
    "weight_speed": Prior(_USUAL.weight_speed, 0.08, 1.06),
    "cache_speed": Prior(_USUAL.cache_speed, 0.08, 1.06),
    "matmul_speed": Prior(1.0, 0.1),
    "quantized_speed": Prior(1.0, 0.1),
    "quantized_streaming": Prior(1.0, 0.1, 1.0),
    "reduce_start_share": Prior(_USUAL.reduce_start_share, 0.4),
    "exposed_share": Prior(_USUAL.exposed_share, 0.5, 1.0),
    "scan_share": Prior(_USUAL.scan_share, 0.3, 1.0),
    **{name: Prior(getattr(_USUAL, name), spread) for name, spread in _HOST.items()},
}
_OF_ENGINE = {name: Prior(1.0, 0.3) for name in ("step_s", "request_s", "frontend_s")}
_OF_ENGINE |= {name: Prior(1.0, 0.08) for name in ("weight_speed", "cache_speed")}
_OF_CHIP = {name: Prior(1.0, 0.08) for name in ("weight_speed", "cache_speed", "matmul_speed")}
_OWNERS: Priors = {
    "shared": _SHARED,
    **dict.fromkeys(("vllm", "sglang", "tensorrt-llm"), _OF_ENGINE),
    **dict.fromkeys(("sm80", "sm100", "sm120"), _OF_CHIP),  # Hopper's are the shared ones
}
_SCATTER = {THROUGHPUT: 0.08, TPOT: 0.1, TTFT: 0.4}
_TYPICAL_BATCHES = 6


@dataclass(frozen=True, eq=False)
class ServingRun:
    source: str
    name: str
    stated: dict[str, Any]
    """The scenario, by dotted key."""
    measured: dict[str, float]

    @cached_property
    def deployment(self) -> Deployment:
        return Deployment.of(lay_out_serving(load({}, self.stated)))

    @property
    def layout(self) -> str:
        """Equal for runs whose batches cost the same."""
        keys = (key for key in self.stated if not key.startswith("serving.") or "dtype" in key)
        return repr([(key, self.stated[key]) for key in keys])


def read_runs() -> list[ServingRun]:
    """The first token's time depends on a request count that only InferenceMAX states."""
    configs = {row.pop("model"): row for row in read_csv(FOLDER / "serving" / "models.csv")}
    runs = []
    for row in read_csv(FOLDER / "serving" / "runs.csv"):
        stated = {key: value for key, value in row.items() if "." in key}
        name = " ".join(map(str, [row["model"], row["version"], *stated.values()]))
        stated["model.huggingface"] = configs[row["model"]]
        knows_ttft = row["source"] == "inferencemax" or row.get("serving.concurrency") == 1
        measured = {key: row[key] for key in FIGURES[: 2 + knows_ttft] if key in row}
        runs.append(ServingRun(row["source"], name, stated, measured))
    return runs


class Outcome:
    """A run as simulated with one table, and a cheap guess at it with any other.

    The guess keeps the batches as they were, and times a few typical ones again.
    """

    def __init__(self, run: ServingRun, times: BatchTimes):
        self.run, self._times = run, times
        history = History.of(run.deployment.server(times=times))
        each_token_s = 1 / history.output_tokens_per_s
        means = {THROUGHPUT: each_token_s, TPOT: history.tpot_s.mean(), TTFT: history.ttft_s.mean()}
        self.times_s = {figure: float(means[figure]) for figure in run.measured}
        self._typical = {figure: list(_typical(history, figure)) for figure in run.measured}
        self._rounds_s = {figure: self._round_s(figure, times) for figure in run.measured}

    def error(self, figure: str) -> float:
        found = self.times_s[figure]
        return (1 / found if figure == THROUGHPUT else found) / self.run.measured[figure] - 1

    def guesses_s(self, times: BatchTimes) -> Iterator[float]:
        for figure, time_s in self.times_s.items():
            slowdown = float(np.mean(self._round_s(figure, times) / self._rounds_s[figure]))
            waits = figure == TTFT
            yield (time_s - waits * self._times.frontend_s) * slowdown + waits * times.frontend_s

    def _round_s(self, figure: str, times: BatchTimes) -> Array:
        legs = (times.legs(slot)[0] for slot in self._typical[figure])
        return np.array([max(leg[1] for leg in each) for each in legs])


def _typical(history: History, figure: str) -> Iterator[BatchSlot]:
    """Batches that stand for equal parts of the time that makes up the figure."""
    flights, prompt = history.flights, int(history.prompt_tokens.mean())
    shares = {
        THROUGHPUT: np.ones_like(flights.steps),
        # A prompt holds up those that decode, whether or not it shares their batch.
        TPOT: np.where(flights.decodes, flights.decodes, flights.running - flights.samples),
        TTFT: flights.samples - flights.decodes,
    }[figure]
    order = np.lexsort((flights.keys, flights.tokens))
    weights = ((flights.end_s - flights.start_s) * shares)[order].cumsum()
    cuts = np.linspace(0, weights[-1], 2 * _TYPICAL_BATCHES + 1)[1::2]
    for index in order[weights.searchsorted(cuts)]:
        slot = BatchSlot(1)
        slot.tokens, slot.decodes, slot.samples, slot.keys = (
            int(column[index]) for column in flights[1:5]
        )
        slot.keys += slot.decodes * int(flights.steps[index]) // 2
        rest = slot.tokens - slot.decodes
        request, count = Request(0, prompt, 1, 0.0), min(rest, prompt)
        slot.chunks = [(request, (prompt - count) // 2, count)] * (rest and round(rest / count))
        yield slot


def _timed(runs: Sequence[ServingRun], table: Table) -> list[BatchTimes]:
    examples = {run.layout: run for run in runs}
    by_layout = {layout: run.deployment.timed(table) for layout, run in examples.items()}
    return [by_layout[run.layout] for run in runs]


def simulated(runs: Sequence[ServingRun], table: Table) -> list[Outcome]:
    return list(map(Outcome, runs, _timed(runs, table)))


def fitter(runs: Sequence[ServingRun], start: Table) -> Callable[[str | None], Table]:
    """From a source to leave out, or None, to the constants that the others give."""
    outcomes, unknowns = simulated(runs, start), Unknowns.of(_OWNERS, {})
    priors, values = list(unknowns.priors.values()), Unknowns.of(_OWNERS, start).start

    def guesses_s(values: Array) -> Array:
        pairs = zip(outcomes, _timed(runs, unknowns.rounded_table(values)), strict=True)
        return np.array([each for outcome, times in pairs for each in outcome.guesses_s(times)])

    response = Response.of(guesses_s, priors, values)
    rows = [(run, figure, value) for run in runs for figure, value in run.measured.items()]
    measured_s = np.array([1 / value if name == THROUGHPUT else value for _, name, value in rows])

    def table(without: str | None) -> Table:
        weights = np.array([(run.source != without) / _SCATTER[name] for run, name, _ in rows])
        problem = FitProblem(priors, measured_s, weights)
        best = problem.best(response)
        if without is None:  # a batch's time has kinks, so a whole step may overshoot
            steps = (values + share * (best - values) for share in (1, 0.5, 0.25, 0))
            best = min(steps, key=lambda each: problem.cost(each, guesses_s(each)))
        return unknowns.rounded_table(best)

    return table


TARGETS: dict[str, tuple[str, Callable[[ServingRun], bool]]] = {
    "tokens a second, one stage": (THROUGHPUT, lambda run: run.stated["parallel.pipeline"] == 1),
    "tokens a second, two stages": (THROUGHPUT, lambda run: run.stated["parallel.pipeline"] > 1),
    "time for each token": (TPOT, lambda run: True),
    "first token, InferenceMAX": (TTFT, lambda run: run.source == "inferencemax"),
}


def mean_errors(outcomes: Sequence[Outcome]) -> dict[str, float]:
    return {
        name: fmean(abs(e.error(figure)) for e in outcomes if figure in e.times_s and counts(e.run))
        for name, (figure, counts) in TARGETS.items()
    }


def _record(left_out: Sequence[Outcome], inside: Sequence[Outcome]) -> dict[str, Any]:
    def errors(outcomes: Sequence[Outcome]) -> list[float]:
        return [each.error(name) for each in outcomes for name in each.times_s if name != TTFT]

    def seen(outcomes: Sequence[Outcome]) -> list[str]:
        return sorted({trait for each in outcomes for trait in traits(each.run.deployment)})

    by_device = grouped(left_out, lambda each: each.run.stated["hardware.device"])
    return {
        "left_out": {name: rounded(each) for name, each in mean_errors(left_out).items()},
        "fitted": {name: rounded(each) for name, each in mean_errors(inside).items()},
        "reach": rounded(np.quantile(np.abs(np.log1p(errors(left_out))), 0.8)),
        "traits": seen(left_out),
        "devices": {
            device: {
                "runs": len(own),
                "left_out": rounded(np.abs(errors(own)).mean()),
                "traits": seen(own),
            }
            for device, own in by_device.items()
        },
    }


def _show(title: str, outcomes: Sequence[Outcome]) -> None:
    print(title)
    for name, error in mean_errors(outcomes).items():
        print(f"  {name:30} {error:6.1%}")
    for source, own in grouped(outcomes, lambda each: each.run.source).items():
        by_figure = {name: [e.error(name) for e in own if name in e.times_s] for name in FIGURES}
        means = (f"{name} {np.abs(each).mean():.1%}" for name, each in by_figure.items() if each)
        print(f"    {source:16} {len(own):3} runs  {'  '.join(means)}")


@click.command()
@click.option("--check", is_flag=True, help="Only print the bundled constants' errors.")
@click.option("--rows", is_flag=True, help="Print each run's errors too.")
def main(check: bool, rows: bool) -> None:
    runs, table = read_runs(), fitted()["constants"]
    if check:
        _show("With the bundled constants", inside := simulated(runs, table))
    else:
        table_without = fitter(runs, table)
        by_source = grouped(runs, lambda run: run.source).items()
        left_out = [e for source, own in by_source for e in simulated(own, table_without(source))]
        inside = simulated(runs, table := table_without(None))
        record = {"constants": table, "errors": _record(left_out, inside)}
        files.write_text(FITTED_FILE, json.dumps(record, indent=1) + "\n")
        _show("Each source left out of the fit", left_out)
        _show("All sources fitted", inside)
    for each in inside if rows else ():
        print(each.run.name, *(f"{name} {each.error(name):+.0%}" for name in each.times_s))


if __name__ == "__main__":
    main()
