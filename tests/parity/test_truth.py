"""A result is true only if it passed, and a false one is still shown and judged."""

import numpy as np
import pytest
from click.testing import CliRunner
from scenario_kit import tiny_lm

import pipesim
from pipesim.cli import run as run_command

BROKEN = {"runtime__tie_gradient": "none"}


@pytest.mark.parametrize(
    ("source", "verdict"),
    [
        (tiny_lm(), "pass"),
        ("tie_averaged", "fail"),
        ("signal_dies", "inconclusive"),
        ("profiled_costs", None),
    ],
)
def test_parity(source, verdict):
    parity = pipesim.verify(source)
    assert (parity.verdict, bool(parity)) == (verdict, verdict == "pass")


@pytest.mark.parametrize("factor", [1, 2])
def test_compare(tmp_path, factor):
    weight, gradient = np.random.default_rng(0).normal(size=(2, 8, 8))
    np.savez(tmp_path / "reference.npz", **{"weight/w": weight, "grad/w": gradient})
    np.savez(tmp_path / "rank0.npz", **{"weight/w": weight, "grad/w": factor * gradient})
    parity = pipesim.compare(tmp_path / "rank0.npz", tmp_path / "reference.npz")
    assert bool(parity) == (factor == 1)


@pytest.mark.parametrize(
    ("source", "ok", "truth"),
    [
        (tiny_lm(), True, True),
        ("profiled_costs", True, True),
        (tiny_lm(**BROKEN), False, False),
        (tiny_lm(expect={"step_time_s": "< 1 us"}), False, False),
        (tiny_lm(expect={"parity": "fail"}), False, False),
        ("tie_averaged", True, False),
        ("signal_dies", True, False),
        ("first_rank_overflows_memory", True, False),
    ],
)
def test_run(source, ok, truth):
    run = pipesim.run(source)
    assert (run.ok, bool(run)) == (ok, truth)


def test_a_failure_is_still_shown(tmp_path):
    report = tmp_path / "report.html"
    shown = CliRunner().invoke(run_command.command, ["tie_averaged", "--report", str(report)])
    assert shown.exit_code == 0
    assert "sum, and do not divide" in " ".join(shown.output.split())
    assert "sum, and do not divide" in report.read_text()
    assert pipesim.run("tie_averaged").records("summary")[0]["verdict"] == "fail"


def test_a_failure_is_still_a_row_of_a_sweep():
    scenario = tiny_lm(sweep={"runtime.tie_gradient": ["none"]})
    (row,) = pipesim.sweep(scenario, verify=True).rows
    assert (row.parity, row.cause, row.ok) == ("fail", "tie-gradient-not-reduced", False)
