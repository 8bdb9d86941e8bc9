"""`calibrate` on scenarios with `measured`."""

import json
from functools import cache
from pathlib import Path
from statistics import fmean

import pytest
from click.testing import CliRunner
from pytest import approx
from scenario_kit import with_keys

import pipesim
from pipesim.cli import main

BASE = {
    "model": {"transformer": {"family": "llama", "layers": 8, "hidden": 4096, "heads": 32}},
    "batch": {"batches_per_step": 4, "seq": 4096},
    "hardware": {"device": "h100-sxm", "network": "400 Gb/s"},
    "parallel": {"data": 8},
    "training": {"optimizer": "adamw"},
    "runtime": {"framework": "megatron", "overlap": False},
}
BASE = with_keys(BASE, model__dtype="bf16")
RUNS = [BASE, with_keys(BASE, parallel__data=32), with_keys(BASE, batch__micro_batch_size=4)]
OTHER = with_keys(BASE, parallel__data=16, batch__micro_batch_size=2, batch__batches_per_step=2)
SITE = {"preset": "h100-sxm", "tuning": {"network_efficiency": 0.5, "block_s": "1.5 ms"}}


def on(device, scenario):
    return pipesim.estimate(with_keys(scenario, hardware__device=device))


def measured(scenario, **figures):
    return scenario | {"measured": figures or {"step_time_s": on(SITE, scenario).step_time_s}}


@cache
def calibrated():
    return pipesim.calibrate(runs=[measured(each) for each in RUNS])


def saved(path, scenario):
    path.write_text(json.dumps(scenario))
    return str(path)


def test_three_runs_find_a_site_that_no_overall_factor_describes():
    ratios = [on(SITE, each).step_time_s / on("h100-sxm", each).step_time_s for each in RUNS]
    assert max(ratios) > 1.25 * min(ratios)
    found, real_s = on(calibrated().device, OTHER), on(SITE, OTHER).step_time_s
    assert found.step_time_s == approx(real_s, rel=0.04)
    assert calibrated().mean_error < 0.03
    assert not calibrated().warnings


def test_calibrating_narrows_the_range_most_for_like_jobs():
    unlike = with_keys(OTHER, parallel__pipeline=2, parallel__tensor=2)
    like, other = (on(calibrated().device, each).validation[0] for each in (OTHER, unlike))
    assert like.time_factor < other.time_factor
    assert like.time_factor < on("h100-sxm", OTHER).validation[0].time_factor
    assert (like.validated, other.validated) == (True, False)


@pytest.mark.parametrize("factor", [0.9, 1, 1.2, 1.5])
def test_one_run_helps(factor):
    run = measured(BASE, step_time_s=factor * pipesim.estimate(BASE).step_time_s)
    device, longer = (
        pipesim.calibrate(runs=[run]).device,
        with_keys(BASE, batch__batches_per_step=6),
    )
    expected_s = factor * pipesim.estimate(longer).step_time_s
    assert on(device, longer).step_time_s == approx(expected_s, rel=0.01 if factor == 1 else 0.04)


def test_a_site_far_from_its_preset_is_still_reached():
    run = measured(BASE, step_time_s=3 * pipesim.estimate(BASE).step_time_s)
    assert pipesim.calibrate(runs=[run]).mean_error < 0.02


def test_the_command_writes_a_file_that_can_be_calibrated_in_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = measured(with_keys(BASE, hardware__device={"preset": "h100-sxm", "memory": "94 GiB"}))
    for scenario in (run, with_keys(run, hardware__device="mine.yaml")):
        arguments = ["calibrate", saved(tmp_path / "a.yaml", scenario), "--output", "mine.yaml"]
        result = CliRunner().invoke(main, arguments)
        assert (result.exit_code, "error after" in result.stdout) == (0, True), result.output
        found = on("mine.yaml", BASE)
        assert found.step_time_s == approx(run["measured"]["step_time_s"], rel=0.02)
        assert found.devices[0].capacity_bytes > 90 * 2**30


@pytest.mark.parametrize(("excess_gib", "added_gib"), [(1, 1), (-1, 0), (20, 0)])
def test_memory_adds_only_what_a_site_could_hold(excess_gib, added_gib):
    before = pipesim.estimate(BASE)
    run = measured(BASE, peak_memory_bytes=before.peak_memory_bytes + excess_gib * 2**30)
    result = pipesim.calibrate(runs=[run])
    after = on(result.device, BASE)
    assert after.peak_memory_bytes == before.peak_memory_bytes + added_gib * 2**30
    assert after.step_time_range_s == before.step_time_range_s
    assert ["max_memory_allocated" in each for each in result.warnings] == [True] * (excess_gib > 1)


def test_runs_that_contradict_each_other_get_a_warning():
    time_s = pipesim.estimate(BASE).step_time_s
    runs = [measured(BASE, step_time_s=factor * time_s) for factor in (1.1, 1.1, 2)]
    result = pipesim.calibrate(runs=runs)
    assert result.runs[0].after_s == approx(1.1 * time_s, rel=0.02)
    assert ["off in time" in each for each in result.warnings] == [True]


TIMED = measured(BASE, step_time_s=0.5)


@pytest.mark.parametrize(
    ("runs", "words"),
    [
        ([], "is empty"),
        ([TIMED, BASE], "Add `measured"),
        ([TIMED, with_keys(TIMED, hardware__device="h200")], "h200 and h100-sxm"),
        ([with_keys(TIMED, hardware__device=["h200", "b200"], parallel__pipeline=2)], "by itself"),
        ([measured(BASE, step_time_s=500)], "Check its unit"),
        ([measured(BASE, step_time_s=0.1)], "Check its unit"),
        ([measured(BASE, peak_memory_bytes=61.2)], "peak_memory_bytes"),
        ([measured(BASE, peak_memory_bytes="200 GiB")], "peak_memory_bytes"),
        ([measured({"model": {"costs": {"forward": 1}}}, step_time_s=1)], "times of its own"),
    ],
)
def test_runs_that_no_fit_could_use_are_refused_and_nothing_is_written(runs, words, tmp_path):
    with pytest.raises(pipesim.ScenarioError, match=words):
        pipesim.calibrate(runs=runs, output=tmp_path / "mine.yaml")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("more", [["--output", "a.yaml"], ["timings.csv"], ["--preset", "b200"]])
def test_the_command_refuses_a_muddle_and_keeps_the_run(more, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(main, ["calibrate", saved(Path("a.yaml"), TIMED), *more])
    assert result.exit_code == 2
    assert json.loads(Path("a.yaml").read_text()) == TIMED


SMALL = with_keys(BASE, model__transformer__hidden=2048, batch__seq=2048, parallel__tensor=2)
VARIED = [with_keys(BASE, batch__micro_batch_size=4), RUNS[1], SMALL]
NEXT = [
    OTHER,
    with_keys(BASE, parallel__data=64, batch__batches_per_step=1),
    with_keys(SMALL, parallel__data=4, batch__batches_per_step=8),
    with_keys(BASE, batch__seq=8192, parallel__data=4),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "planted",
    [
        {"tuning": {"launch_s": "14 us"}},
        {"tuning": {"network_efficiency": 0.4}},
        {"tuning": {"block_s": "3 ms"}},
        {"power": "450 W"},
    ],
    ids=["host", "network", "stalls", "clock"],
)
def test_three_varied_runs_find_what_slows_a_site(planted):
    site = {"preset": "h100-sxm"} | planted
    runs = [measured(each, step_time_s=on(site, each).step_time_s) for each in VARIED]
    before, after = (
        [abs(on(device, each).step_time_s / on(site, each).step_time_s - 1) for each in NEXT]
        for device in ("h100-sxm", pipesim.calibrate(runs=runs).device)
    )
    assert max(before) > 0.15
    assert fmean(after) < 0.05


def test_a_site_that_is_slow_throughout_keeps_its_proportions():
    runs = [measured(each, step_time_s=1.3 * on("h100-sxm", each).step_time_s) for each in VARIED]
    device = pipesim.calibrate(runs=runs).device
    ratios = [on(device, each).step_time_s / on("h100-sxm", each).step_time_s for each in NEXT]
    assert ratios == approx([1.3] * len(NEXT), rel=0.04)
