"""Predictions against the project's measurements, and the figures that the docs give."""

from pathlib import Path

import numpy as np
import pytest
from pytest import approx

import pipesim
from pipesim.cost.profiles import Overheads
from pipesim.hardware.tuning import Tuning, fitted
from tools.fitting import accuracy, bundled, measured

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "benchmarks" / "measurements"
DOCS = (ROOT / "docs" / "accuracy.md").read_text()
RUNS = measured.read_runs(FOLDER)
TIME_TARGETS = {
    "h100": 0.03,
    "korthikanti22": 0.02,
    "zero_bubble": 0.03,
    "vocab_parallel": 0.025,
    "simumax": 0.03,
    "vtrain_multi": 0.05,
    "nvidia_dgxc": 0.03,
}


@pytest.mark.parametrize("source", bundled.NEVER_FITTED)
def test_a_source_that_was_never_fitted_has_its_recorded_error(source):
    runs = [each for each in RUNS if each.source == source]
    errors = [abs(pipesim.estimate(run.scenario).step_time_s / run.step_time_s - 1) for run in runs]
    assert np.mean(errors) == approx(fitted()["sources"][source]["left_out"], abs=1e-3)


@pytest.mark.parametrize("source", TIME_TARGETS)
def test_a_source_meets_its_targets_and_its_recorded_errors(source):
    time_errors, memory_errors = [], []
    for run in (each for each in RUNS if each.source == source):
        found = pipesim.estimate(run.scenario)
        assert found.fits == run.fits, run.name
        assert run.parameters in (None, found.parameters), run.name
        if run.step_time_s:
            time_errors.append(abs(found.step_time_s / run.step_time_s - 1))
        if run.peak_memory_bytes:
            memory_errors.append(abs(found.peak_memory_bytes / run.peak_memory_bytes - 1))
    recorded = fitted()["sources"][source]
    assert np.mean(time_errors) < TIME_TARGETS[source]
    assert np.mean(time_errors) == approx(recorded["time"], abs=1e-3)
    if memory_errors:
        assert np.mean(memory_errors) < 0.02
        assert np.mean(memory_errors) == approx(recorded["memory"], abs=1e-3)


def test_stages_match_the_h100s():
    stages, table = measured.read_stages(FOLDER), fitted()["constants"]
    times = np.divide([each.predicted_s(table) for each in stages], [s.times_s for s in stages])
    sizes = [
        each.costs_with(table).total(each.stage, 0).activation_bytes / each.activation_bytes
        for each in stages
    ]
    errors = [*np.abs(times - 1).mean(axis=0), np.abs(np.subtract(sizes, 1)).mean()]
    assert max(errors) < 0.05
    assert " | ".join(f"{error:.1%}" for error in errors) in DOCS


def test_the_docs_give_the_recorded_errors_and_every_constant():
    for row in accuracy.table_rows(fitted()["sources"]):
        assert row in DOCS
    rows = {line.split("`")[1]: line for line in DOCS.splitlines() if line.startswith("| `")}
    assert rows.keys() >= {*Tuning.model_fields, *Overheads._fields}
    for constants in fitted()["constants"].values():
        for name, value in constants.items():
            assert f"{value:g}" in rows[name], name


@pytest.mark.slow
def test_the_fitting_code_gives_the_bundled_constants():
    alone, clusters = bundled.by_size(RUNS)
    one_gpu = bundled.one_gpu_step(alone, measured.read_stages(FOLDER))
    table = bundled.cluster_step(clusters).fitted(one_gpu.fitted(bundled.fit_parts(FOLDER)))
    for owner, constants in fitted()["constants"].items():
        assert table[owner] == approx(constants, rel=0.05), owner
