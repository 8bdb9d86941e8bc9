"""Plans, sweeps and reports of serving, and its accuracy."""

import csv
import json
from itertools import pairwise

import pytest
from click.testing import CliRunner
from serving_kit import served_8b

import pipesim
from pipesim.cli import main
from pipesim.serving.constants import fitted
from pipesim.serving.timeline import busy_shares


def open_layout(**keys):
    sizes = {"model__transformer__layers": 6, "hardware__count": 2, "hardware__link": "8 GB/s"}
    return served_8b(serving__concurrency=16, serving__max_batch_tokens=1024, **sizes | keys)


def test_a_plan_is_the_best_of_all_layouts_that_meet_the_bounds(tmp_path):
    layouts = [(2, [6]), *((1, [n, 6 - n]) for n in range(1, 6))]
    every = [
        pipesim.estimate(open_layout(parallel__tensor=tensor, pipeline__split=split)).serving
        for tensor, split in layouts
    ]
    best = max(every, key=lambda each: each.output_tokens_per_s)
    assert pipesim.plan(open_layout(), workers=1).plans[0].serving == best
    for figure in ("ttft_s", "tpot_s"):
        bound = sorted(getattr(each, figure) for each in every)[0] * 1.001
        plans = pipesim.plan(open_layout(expect={figure: f"< {bound}"}), workers=1).plans
        assert [getattr(each.serving, figure) < bound for each in plans] == [True]
    plans[0].save(tmp_path / "plan.yaml")
    assert pipesim.estimate(tmp_path / "plan.yaml").serving == plans[0].serving


def test_the_last_stage_gets_more_blocks_where_the_others_wait_for_their_hosts():
    keys = {"runtime__framework": "tensorrt-llm", "parallel__pipeline": 8}
    keys |= {"model__transformer__vocab": 8000, "serving__prompt_tokens": 32}
    keys |= {"serving__requests": 2048, "serving__max_batch_requests": 256}
    even, best = (
        pipesim.estimate(served_8b(pipeline__split=split, **keys)).serving
        for split in ("even", "balanced")
    )
    assert even.limiting_stage < 7 and len(best.stages[7].layers) > len(even.stages[7].layers)
    assert best.output_tokens_per_s > even.output_tokens_per_s


def test_a_plan_says_when_no_layout_will_do():
    unmet = pipesim.plan(open_layout(expect={"tpot_s": "< 1 us"}), workers=1)
    assert "No layout meets" in unmet.warnings[-1]
    too_long = pipesim.plan(open_layout(serving__prompt_tokens=10**8), workers=1)
    assert not too_long.plans and too_long.shortfall.excess_bytes > 0


def test_improving_a_stated_layout():
    stated = open_layout(parallel__pipeline=2, pipeline__split=[1, 5])
    assert pipesim.plan(stated, workers=1).plans[0].split == [1, 5]
    improved = pipesim.plan(stated, improve=True, workers=1)
    assert improved.baseline.split == [1, 5] and improved.plans[0].speedup > 1.1


def test_a_sweep_has_the_figures_and_resumes(tmp_path):
    scenario, path = served_8b(expect={"ttft_s": "< 100 ms"}), tmp_path / "rows.csv"
    axes = {"serving.concurrency": [1, 40]}
    first = pipesim.sweep(scenario, axes, output=path, workers=1)
    assert [row.ok for row in first.rows] == [True, False]
    rows = csv.DictReader(path.read_text().splitlines())
    assert [float(row["tpot_s"]) for row in rows] == [row.tpot_s for row in first.rows]
    again = pipesim.sweep(scenario, axes, output=path, workers=1)
    assert again.resumed == 2 and again.rows == first.rows


@pytest.mark.parametrize("requests", [1, 200])
def test_the_outline_of_the_run_adds_up_to_each_stages_utilisation(requests):
    keys = {"parallel__pipeline": 2, "serving__concurrency": 4, "serving__requests": requests}
    result = pipesim.estimate(served_8b(**keys))
    busy = sum(busy_shares(result.deployment, result.history, 50))
    assert busy.mean(axis=1) == pytest.approx([each.utilisation for each in result.serving.stages])


def test_the_command_line_the_trace_and_the_report(tmp_path):
    (file := tmp_path / "s.json").write_text(json.dumps(served_8b(parallel__pipeline=2)))
    trace, report = tmp_path / "t.json", tmp_path / "r.html"
    words = ["estimate", str(file), "--trace", str(trace), "--report", str(report)]
    shown, result = CliRunner().invoke(main, words), pipesim.estimate(file)
    assert shown.exit_code == 0 and shown.output.startswith("Throughput")
    assert "Requests and KV cache" in report.read_text()
    slices = [each for each in json.loads(trace.read_text())["traceEvents"] if each["ph"] == "X"]
    for stage, device in enumerate(result.devices):
        own = slices[stage::2]
        assert sum(each["dur"] for each in own) == pytest.approx(1e6 * device.busy_s)
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-3 for a, b in pairwise(own))
    for key in ("expect.tpot_p99_s=< 1 ms", "serving.prompt_tokens=1000000000"):
        assert CliRunner().invoke(main, ["estimate", str(file), "--set", key]).exit_code == 1


def test_a_long_run_shows_its_middle():
    keys = {"serving__concurrency": 1, "serving__output_tokens": 2000}
    result = pipesim.estimate(served_8b(**keys))
    rows = result.records("batches")
    assert (
        len(rows) == 5000 and rows[0]["start_s"] < result.serving.duration_s / 2 < rows[-1]["end_s"]
    )


@pytest.mark.slow
def test_pictures_and_pages(tmp_path):
    result = pipesim.estimate(served_8b(parallel__pipeline=2))
    plans = pipesim.plan(open_layout(), workers=1)
    sweep = pipesim.sweep(served_8b(), {"serving.concurrency": [1, 4]}, workers=1)
    too_long = pipesim.estimate(served_8b(serving__prompt_tokens=10**6))
    assert "KV cache" in result.figure("memory").axes[0].get_title("left")
    for each in (result, plans, sweep):
        assert each.figure().encoded("png").startswith(b"\x89PNG")
    result.save_report(page := tmp_path / "all.html", beside=[plans, sweep, too_long])
    assert all(words in page.read_text() for words in ("Side by side", "can never fit", "TPOT"))


@pytest.mark.slow
def test_the_measured_runs_are_within_their_targets():
    from tools.fitting.serving import mean_errors, read_runs, simulated

    errors = mean_errors(simulated(read_runs(), fitted()["constants"]))
    targets = {
        "tokens a second, one stage": 0.07,
        "tokens a second, two stages": 0.06,
        "time for each token": 0.09,
        "first token, InferenceMAX": 0.2,
    }
    assert {name: error for name, error in errors.items() if error > targets[name]} == {}
    assert errors == pytest.approx(fitted()["errors"]["fitted"], abs=0.005)
