"""Running every point of a grid."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pipesim.errors import DeadlockError, ScenarioError
from pipesim.formats import FORMATS
from pipesim.outcome import judge
from pipesim.parity.result import Parity
from pipesim.progress import Progress
from pipesim.scenario import Scenario
from pipesim.scenario.training import Training
from pipesim.search.prepare import estimated, prepare
from pipesim.search.results import SERVING_FIGURES, Row, Sweep
from pipesim.search.sweep.grid import Axes, Grid, scenario_at
from pipesim.search.sweep.journal import Journal
from pipesim.search.sweep.row_ids import row_ids
from pipesim.search.workers import Workers
from pipesim.simulation.setup import Setup

_FIGURES = (
    *("step_time_s", "latency_s", "samples_per_s", "tokens_per_s"),
    *("mfu", "bubble_fraction", "peak_memory_bytes", "fits"),
)

_Finding = tuple[Row, list[str]]
"""A row and its point's warnings."""


def sweep(
    scenario: Scenario,
    axes: Axes,
    output: Path | None,
    verifies: bool,
    workers: Workers,
    progress: Progress,
) -> Sweep:
    grid = Grid(scenario, axes)
    with workers:
        journal = Journal(output, grid, row_ids(grid, verifies)) if output else None
        rows = journal.resume() if journal else {}
        resumed, warned = len(rows), dict[str, int]()
        left = [(index, grid.point(index)) for index in range(grid.size) if index not in rows]
        run = partial(_run_point, grid.base, grid.folder, verifies)
        for _, (row, warnings) in workers.as_finished(run, left):
            rows[row.index] = row
            if journal:
                journal.append(row)
            for warning in warnings:
                warned[warning] = min(row.index, warned.get(warning, row.index))
            progress("sweeping", len(rows), grid.size)
    ordered = [rows[index] for index in range(grid.size)]
    if journal:  # so that the file does not depend on which worker finished first
        journal.rewrite(ordered)
    warnings = sorted(warned, key=lambda warning: (warned[warning], warning))
    if journal and journal.kept_as:
        warnings.insert(
            0,
            f"{output} had rows of other inputs, points or versions of pipesim, or had been "
            f"edited. The file as it was is kept as {journal.kept_as}.",
        )
    return Sweep(
        grid=grid.axes, rows=ordered, resumed=resumed, scenario=scenario, warnings=warnings
    )


def _run_point(
    base: Mapping[str, Any], folder: Path, verifies: bool, entry: tuple[int, dict[str, Any]]
) -> _Finding:
    index, point = entry
    try:
        scenario = scenario_at(base, point, folder)
        dtype = scenario.model.dtype if "model.dtype" in point else None
        if dtype and scenario.training and not FORMATS[dtype].needs_loss_scale:
            scenario = scenario.model_copy(update={"training": _unscaled(scenario.training)})
        setup = prepare(scenario)
        estimate = estimated(setup)
        parity = _verified(setup) if verifies and setup.graph else None
    except Exception as error:  # whatever one point does, the others still get their rows
        is_foreseen = isinstance(error, ScenarioError | DeadlockError)
        reason = str(error) if is_foreseen else f"{type(error).__name__}: {error}"
        return Row(index=index, point=point, error=" ".join(reason.split())), []
    low_s, high_s = estimate.step_time_range_s
    row = Row(
        index=index,
        point=point,
        step_time_low_s=low_s,
        step_time_high_s=high_s,
        **{name: getattr(estimate, name) for name in _FIGURES},
        **{name: getattr(estimate.serving, name, None) for name in SERVING_FIGURES},
        parity=None if parity is None else parity.verdict,
        cause=None if parity is None else parity.cause,
        ok=all(each.holds for each in judge(scenario.expect, estimate, parity)),
    )
    return row, estimate.warnings + ([] if parity is None else parity.warnings)


def _unscaled(training: Training) -> Training:
    """In a sweep over formats, a stated loss scale is for those that have one."""
    return Training.model_validate(training.given() | {"loss_scale": None})


def _verified(setup: Setup) -> Parity:
    from pipesim.parity.simulated.verification import verify

    return verify(setup)
