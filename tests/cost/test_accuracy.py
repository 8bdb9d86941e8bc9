"""Predictions against the project's measurements, and the figures that the docs give."""

from pathlib import Path

import numpy as np
import pytest
from pytest import approx

import pipesim
from pipesim.cost.profiles import Overheads
from pipesim.hardware.tuning import Tuning, fitted
from tools.fitting import accuracy, measured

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


@pytest.mark.parametrize("source", TIME_TARGETS)
def test_a_source_meets_its_targets_and_its_recorded_errors(source):
    time_errors, memory_errors = [], []
    for run in (each for each in RUNS if each.source == source):
        found = pipesim.estimate(run.scenario)
        assert found.fits == run.fits, run.name
        assert run.parameters in (None, found.parameters), run.name
        if run.fits:
            time_errors.append(abs(found.step_time_s / run.times_s[0] - 1))
        if run.fits and (peak_bytes := run.scenario.measured.peak_memory_bytes):
            memory_errors.append(abs(found.peak_memory_bytes / peak_bytes - 1))
    recorded = fitted()["sources"][source]
    assert np.mean(time_errors) < TIME_TARGETS[source]
    assert np.mean(time_errors) == approx(recorded["time"], abs=1e-3)
    if memory_errors:
        assert np.mean(memory_errors) < 0.02
        assert np.mean(memory_errors) == approx(recorded["memory"], abs=1e-3)


def test_stages_match_the_h100s():
    stages = measured.read_stages(FOLDER)
    times = np.divide([each.predicted_s() for each in stages], [s.times_s for s in stages])
    sizes = [
        each.costs().total(each.stage, 0).activation_bytes / each.activation_bytes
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
