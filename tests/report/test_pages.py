"""What a page says, short of drawing it."""

from pathlib import Path

import ml_dtypes  # noqa: F401 - teaches NumPy bf16
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file
from scenario_kit import tiny_lm

import pipesim
from pipesim.cli import main
from pipesim.report.html.contents import view_of
from pipesim.search.results import Row, Sweep

DEADLOCK = "ties_in_different_orders"
DUMPS = Path(__file__).parents[1] / "parity" / "dumps"


@pytest.fixture
def old_report(tmp_path):
    (path := tmp_path / "report.html").write_text("old")
    return path


@pytest.mark.parametrize("command", ["run", "estimate", "verify"])
def test_a_deadlock_replaces_the_old_report(old_report, command):
    done = CliRunner().invoke(main, [command, DEADLOCK, "--report", str(old_report)])
    page = old_report.read_text(encoding="utf-8")
    assert done.exit_code == 0 and "earlier run" not in done.stderr
    assert "Wait cycle" in page and page.count("<li>") == 4


@pytest.mark.parametrize("command", ["run", "estimate", "plan"])
def test_bad_input_keeps_the_old_report_and_says_so(old_report, command):
    done = CliRunner().invoke(main, [command, "absent", "--report", str(old_report)])
    assert (done.exit_code, old_report.read_text()) == (2, "old")
    assert "report.html was not written, and is still from an earlier run" in done.stderr


def test_a_deadlock_says_that_the_trace_is_old(tmp_path):
    (trace := tmp_path / "trace.json").write_text("{}")
    done = CliRunner().invoke(main, ["run", DEADLOCK, "--trace", str(trace)])
    assert "trace.json was not written" in done.stderr


def sweep_of(*rows):
    """Each row is a length, samples a second, and what else differs."""
    made = [
        Row(
            index=index,
            point={"batch.seq": seq},
            **{"step_time_s": 1 / rate, "samples_per_s": rate, "tokens_per_s": rate * seq}
            | {"fits": True, "ok": True}
            | keys,
        )
        for index, (seq, rate, keys) in enumerate(rows)
    ]
    grid = {"batch.seq": [row[0] for row in rows]}
    return Sweep(grid=grid, rows=made, scenario=pipesim.load(tiny_lm()))


@pytest.mark.parametrize("flaw", [{"fits": False}, {"parity": "fail"}, {"ok": False}])
def test_the_best_point_of_a_sweep_works_and_is_ranked_by_tokens(flaw):
    fastest, shortest, _ = view_of(sweep_of((10, 8, {}), (100, 2, {}), (1000, 9, flaw))).tiles
    assert (fastest.value, fastest.detail) == ("200 tokens/s", "batch.seq=100")
    assert shortest.detail == "batch.seq=10"


def test_a_sweep_in_which_nothing_fits_has_no_best_point():
    assert view_of(sweep_of((10, 8, {"fits": False}))).tiles[0].value == "NONE"


def error_map(parity):
    (chart,) = view_of(parity).sections[0].charts()
    shown = dict(chart["choice"])[chart["chosen"]]
    return dict(zip(shown["layout"]["yaxis"]["ticktext"], shown["data"][0]["z"], strict=True))


@pytest.mark.parametrize("case", ["case02", "case04"], ids=["bf16", "fp32"])
def test_a_right_run_is_all_in_the_colour_of_rounding(case):
    *ranks, reference = sorted((DUMPS / case).iterdir())
    levels = error_map(pipesim.compare(ranks, reference)).values()
    assert {level for row in levels for level in row} == {0, None}


def test_an_error_lies_at_the_layer_of_the_reference_whatever_a_stage_calls_it(tmp_path):
    first, second, reference = sorted((DUMPS / "case04").iterdir())
    tensors = {key.replace("h.1.", "h.0."): value for key, value in load_file(second).items()}
    for key in tensors:
        tensors[key] = tensors[key] * (2 if key.startswith("grad/h.0.") else 1)
    save_file(tensors, renumbered := tmp_path / "rank1.safetensors")
    levels = error_map(pipesim.compare([first, renumbered], reference))
    assert (levels["h.0"], levels["h.1"]) == ([0, None], [None, 4])


def test_a_fault_under_the_tolerance_of_bf16_still_stands_out(tmp_path):
    first, second, reference = sorted((DUMPS / "case02").iterdir())
    tensors = load_file(second)
    for key in [key for key in tensors if key.startswith("grad/h.1.")]:
        tensors[key] = (tensors[key] * 1.07).astype(tensors[key].dtype)
    save_file(tensors, scaled := tmp_path / "rank1.safetensors")
    parity = pipesim.compare([first, scaled], reference)
    assert parity.first_divergence.relative_error < parity.tolerance
    levels = error_map(parity)
    assert levels["h.1"][1] > levels["h.0"][0] == 0
