"""Fits the bundled constants: `python -m tools.fitting.bundled`, in a clone.

Kernels and collectives decide the constants that they show directly. The rest are fitted together
to stages and whole steps, once with every source and once without each.
"""

import json
from collections.abc import Sequence
from fnmatch import fnmatch
from typing import NamedTuple

import click
import numpy as np

from pipesim import files
from pipesim.calibration.fitting import Problem
from pipesim.calibration.kernel_fit import fit_kernels
from pipesim.calibration.timings import read_timings
from pipesim.errors import ScenarioError
from pipesim.hardware.device import find_device
from pipesim.hardware.tuning import FITTED_FILE, fitted
from pipesim.ops.tensors import Array
from tools.fitting import accuracy, measured, priors
from tools.fitting.joint import JointFit, Unknowns
from tools.fitting.measured import FOLDER, MeasuredRun, origin_of
from tools.fitting.tables import Table, in_force, merged

_COLLECTIVE_ERROR = 0.05
_ROUNDS = 4


class Fit(NamedTuple):
    table: Table
    left_out: dict[str, Table]
    """By the origin that it has not seen."""


def fit_parts(table: Table) -> Table:
    """Kernels and collectives."""
    with in_force(merged(table, {"device": priors.KERNELS}, priors.HELD)):
        h100 = find_device("h100-sxm", "").tuned(priors.KERNELS)
    kernels = fit_kernels(read_timings(FOLDER / "h100_kernels.csv"), h100)
    # For odd rows cuBLAS falls back on kernels for older chips, which lose less on those.
    own = {"h100-sxm": {"unaligned_load": kernels.pop("unaligned_load")}}
    table = merged(table, {"device": priors.KERNELS | kernels}, own, priors.HELD)
    unknowns, collectives = (
        Unknowns.of(priors.COLLECTIVES, table),
        measured.read_collectives(FOLDER),
    )

    def predict(values: Array) -> Array:
        with in_force(unknowns.table_at(values)):
            return np.array([each.predicted_s() for each in collectives])

    measured_s = np.array([each.time_s for each in collectives])
    weights = np.full(len(collectives), 1 / _COLLECTIVE_ERROR)
    problem = Problem(list(unknowns.priors.values()), measured_s, weights)
    return unknowns.rounded_table(problem.solve(predict, _ROUNDS))


def fit_steps(unknowns: Unknowns, runs: Sequence[MeasuredRun]) -> Fit:
    sources = {run.source for run in runs}
    stages = [each for each in measured.read_stages(FOLDER) if each.source in sources]
    stages += [run.middle_stage for run in runs if run.middle_stage]
    joint = JointFit(unknowns, [*(run for run in runs if run.fits), *stages])
    origins = sorted(set(map(origin_of, sources)))
    return Fit(joint.table(), {origin: joint.table(without=origin) for origin in origins})


def fit_all(runs: Sequence[MeasuredRun]) -> Fit:
    return fit_steps(Unknowns.of(priors.STEPS, fit_parts(fitted()["constants"])), runs)


@click.command()
@click.option("--sources", default="*", help="Only these, such as 'foundry*,h100'.")
@click.option(
    "--constants", default="*", help="Only these, such as 'b200/*,*/loss_s'; '' for none."
)
@click.option("--runs", "lists_runs", is_flag=True, help="Print each run's errors too.")
def main(sources: str, constants: str, lists_runs: bool) -> None:
    """Refit the constants, and write them with their errors. A partial fit only prints."""
    runs = [run for run in measured.read_runs(FOLDER) if _matches(run.source, sources)]
    runs = [run for run in runs if _is_accepted(run)]
    every = Unknowns.of(priors.STEPS, fitted()["constants"])
    chosen = {key: each for key, each in every.priors.items() if _matches("/".join(key), constants)}
    if is_whole := sources == constants == "*":
        fit = fit_all(runs)
    elif chosen:
        fit = fit_steps(Unknowns(chosen, every.table), runs)
    else:
        fit = Fit(every.table, {origin_of(run.source): every.table for run in runs})
    scores = list(accuracy.scores(runs, *fit))
    for (owner, name), prior in chosen.items():
        print(f"{owner}/{name}: {fit.table[owner][name]:g} (prior {prior.value:g})")
    for each in scores if lists_runs else ():
        shown = ("-" if error is None else f"{error:+.1%}" for error in each[1:4])
        print(each.run.source, each.run.name, *shown, "" if each.fit_is_right else "wrong on fit")
    by_source = accuracy.by_source(scores)
    print(
        "| Source | Runs | Left out | Fitted | Memory |", *accuracy.table_rows(by_source), sep="\n"
    )
    print(f"Wrong on fit: {sum(not each.fit_is_right for each in scores)}")
    if is_whole:
        record = {
            "constants": fit.table,
            "errors": accuracy.by_device(scores),
            "sources": by_source,
        }
        files.write_text(FITTED_FILE, json.dumps(record, indent=1) + "\n")
        accuracy.plot(scores, FOLDER.parents[1] / "docs" / "images" / "accuracy.svg")


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns.split(","))


def _is_accepted(run: MeasuredRun) -> bool:
    try:
        return bool(run.setup)
    except ScenarioError as refusal:
        print(f"{run.source} {run.name} is refused: {refusal}"[:160])
        return False


if __name__ == "__main__":
    main()
