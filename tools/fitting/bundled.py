"""Fits the bundled constants: `python -m tools.fitting.bundled`, in a clone.

Kernels and collectives decide the constants that they show directly. The rest are fitted together
to stages and whole steps, once with every source and once without each.
"""

import json
import re
from collections.abc import Sequence
from fnmatch import fnmatch
from typing import Any, NamedTuple

import click
import numpy as np

from pipesim import files
from pipesim.calibration.fitting import FitProblem
from pipesim.calibration.kernel_fit import fit_kernels
from pipesim.calibration.timings import read_timings
from pipesim.hardware.device import find_device
from pipesim.hardware.tuning import FITTED_FILE, fitted
from pipesim.ops.tensors import Array
from pipesim.simulation.evidence import LEFT_OUT_FILE, Errors, LeftOutErrors, bundled_evidence
from tools.fitting import accuracy, measured, page, priors
from tools.fitting.accuracy import Score
from tools.fitting.joint import JointFit, Unknowns
from tools.fitting.measured import FOLDER, MeasuredRun, grouped, origin_of
from tools.fitting.tables import Table, in_force, merged
from tools.fitting.trials import trials

_COLLECTIVE_ERROR = 0.05
_ROUNDS = 4


class Tables(NamedTuple):
    table: Table
    left_out: dict[str, Table]
    """By the origin that it has not seen."""


def fit_parts(table: Table) -> Table:
    """The table, with the constants that timings of single kernels and collectives decide."""
    with in_force(merged(table, {"device": priors.KERNELS}, priors.HELD)):
        h100 = find_device("h100-sxm", "").tuned(priors.KERNELS)
    kernels = fit_kernels(read_timings(FOLDER / "h100_kernels.csv"), h100)
    # For odd rows cuBLAS falls back on kernels for older chips, which lose less on those.
    own = {"h100-sxm": {"unaligned_load": kernels.pop("unaligned_load")}}
    table = merged(table, {"device": priors.KERNELS | kernels}, own, priors.HELD)
    unknowns = Unknowns.of(priors.COLLECTIVES, table)
    collectives = measured.read_collectives(FOLDER)

    def predict(values: Array) -> Array:
        with in_force(unknowns.table_at(values)):
            return np.array([each.predicted_s() for each in collectives])

    measured_s = np.array([each.time_s for each in collectives])
    weights = np.full(len(collectives), 1 / _COLLECTIVE_ERROR)
    problem = FitProblem(list(unknowns.priors.values()), measured_s, weights)
    return unknowns.rounded_table(problem.solve(predict, _ROUNDS))


def fit_steps(unknowns: Unknowns, runs: Sequence[MeasuredRun]) -> Tables:
    sources = {run.source for run in runs}
    stages = [each for each in measured.read_stages(FOLDER) if each.source in sources]
    stages += [run.middle_stage for run in runs if run.middle_stage]
    joint = JointFit(unknowns, [*(run for run in runs if run.fits), *stages])
    origins = sorted(set(map(origin_of, sources)))
    return Tables(joint.table(), {origin: joint.table(without=origin) for origin in origins})


def fit_all(runs: Sequence[MeasuredRun]) -> Tables:
    return fit_steps(Unknowns.of(priors.STEPS, fit_parts(fitted()["constants"])), runs)


def record_of(scores: Sequence[Score], calibrated: list[Errors]) -> dict[str, Any]:
    """The evidence behind every range, and each source's figures."""
    runs = [each.run for each in scores]
    evidence = LeftOutErrors(
        list(accuracy.cohorts(scores)), calibrated, accuracy.profiled_errors(runs)
    )
    factors = accuracy.range_factors(runs, evidence)
    sources = {"all": scores} | grouped(scores, lambda score: score.run.source)
    return {
        "sources": {
            name: accuracy.figures(own) | accuracy.range_figures(own, factors)
            for name, own in sources.items()
        },
        "profiled": evidence.profiled._asdict(),
        "calibrated": [each._asdict() for each in calibrated],
        "cohorts": [each._asdict() for each in evidence.cohorts],
    }


@click.command()
@click.option("--sources", default="*", help="Only these, such as 'foundry*,h100'.")
@click.option(
    "--constants", default="*", help="Only these, such as 'b200/*,*/loss_s'; '' for none."
)
@click.option("--runs", "lists_runs", is_flag=True, help="Print each run's errors too.")
@click.option("--draws", default=8, help="Trials of `calibrate` on each site. 0 keeps the last.")
def main(sources: str, constants: str, lists_runs: bool, draws: int) -> None:
    """Refit the constants, and write them with their errors. A partial fit only prints."""
    runs = [run for run in measured.read_runs(FOLDER) if _matches(run.source, sources)]
    every = Unknowns.of(priors.STEPS, fitted()["constants"])
    chosen = {key: each for key, each in every.priors.items() if _matches("/".join(key), constants)}
    if is_whole := sources == constants == "*":
        fit = fit_all(runs)
    elif chosen:
        fit = fit_steps(Unknowns(chosen, every.table), runs)
    else:
        fit = Tables(every.table, {origin_of(run.source): every.table for run in runs})
    scores = accuracy.scores(runs, *fit)
    for (owner, name), prior in chosen.items():
        print(f"{owner}/{name}: {fit.table[owner][name]:g} (prior {prior.value:g})")
    for each in scores if lists_runs else ():
        shown = ("-" if error is None else f"{error:+.1%}" for error in each[1:4])
        print(each.run.source, each.run.name, *shown, "" if each.fit_is_right else "wrong on fit")
    if is_whole:
        _write(fit, scores, draws)
        return
    by_source = grouped(scores, lambda score: score.run.source)
    figures = {source: accuracy.figures(own) for source, own in by_source.items()}
    print(page.by_source(figures, page.ERRORS))


def _write(fit: Tables, scores: Sequence[Score], draws: int) -> None:
    fitted().update(constants=fit.table, errors=accuracy.by_device(scores))
    files.write_text(FITTED_FILE, json.dumps(fitted(), indent=1) + "\n")
    with in_force(fit.table):
        if draws:
            tried = list(trials([each.run for each in scores], fit.left_out, draws))
            record = record_of(scores, accuracy.calibrated_errors(tried))
            record["trials"] = accuracy.trial_figures(tried)
        else:
            record = record_of(scores, bundled_evidence().calibrated)
            record["trials"] = json.loads(LEFT_OUT_FILE.read_bytes())["trials"]
    # A line for each source or cohort keeps the file short, and its changes readable.
    files.write_text(
        LEFT_OUT_FILE,
        re.sub(r'(?<=\},) (?="\w+": \{"(runs|one)|\{)', "\n", json.dumps(record)) + "\n",
    )
    files.write_text(page.PAGE, page.with_tables(page.PAGE.read_text(), record, fit.table))
    page.plot(scores)
    print(page.by_source(record["sources"], page.ERRORS))
    print(page.by_source(record["trials"], page.TRIALS))


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns.split(","))


if __name__ == "__main__":
    main()
