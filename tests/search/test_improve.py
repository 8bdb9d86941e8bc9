"""`plan --improve`, and what a saved plan is like."""

import json
import shutil

import pytest
from click.testing import CliRunner
from scenario_kit import tiny_lm, unit_costs, with_keys

import pipesim
from pipesim.cli import main

JOB = with_keys(
    pipesim.load("plan_llama").stated(),
    model__transformer__layers=8,
    batch={"micro_batch_size": 1, "batches_per_step": 8, "seq": 4096},
    hardware={"device": "h100-sxm"},
    parallel={"pipeline": 2, "tensor": 2, "data": 1},
    training__recompute="full",
    measured={"step_time_s": 1.0},
)


@pytest.fixture(scope="module")
def improved():
    return pipesim.plan(JOB, improve=True, workers=1)


def test_the_stated_layout_is_the_baseline(improved):
    own, best = pipesim.estimate(JOB), improved.plans[0]
    assert improved.baseline.step_time_s == own.step_time_s
    assert best.speedup == own.step_time_s / best.step_time_s > 1.2
    assert (best.devices, best.estimate.job.global_batch_size) == (4, 8)


def test_only_the_baseline_keeps_what_was_measured(improved):
    assert improved.baseline.scenario.measured
    assert not any(plan.scenario.measured for plan in improved.plans)


def test_each_change_is_simulated():
    scenario = with_keys(JOB, parallel={"pipeline": 1}, batch__batches_per_step=1)
    ((gain,),) = (plan.gains for plan in pipesim.plan(scenario, improve=True, top=1).plans)
    before, after = (
        pipesim.estimate(with_keys(scenario, training__recompute=each)) for each in ("full", "none")
    )
    assert gain.change == "recompute none"
    assert gain.saved_s == pytest.approx(before.step_time_s - after.step_time_s)


def test_the_changes_add_up(improved):
    for plan in improved.plans:
        lead_s = improved.baseline.step_time_s - plan.step_time_s
        assert sum(gain.saved_s for gain in plan.gains) == pytest.approx(lead_s)
        assert "recompute none" in [gain.change for gain in plan.gains]


def test_a_layout_that_cannot_be_beaten_stays(improved):
    best = improved.plans[0]
    (again,) = pipesim.plan(best.scenario.stated(), improve=True, workers=1).plans
    assert (again.step_time_s, again.speedup, again.gains) == (best.step_time_s, 1, [])


def test_a_layout_inside_the_margin_is_not_traded_for_a_slower_one():
    scenario = with_keys(JOB, parallel={}, batch__batches_per_step=1, training__recompute="none")
    own = pipesim.estimate(scenario)
    device = {"preset": "h100-sxm", "memory": float(own.peak_memory_bytes), "reserved": 0}
    result = pipesim.plan(with_keys(scenario, hardware__device=device), improve=True)
    assert result.plans[0].step_time_s == own.step_time_s


def test_a_layout_that_overflows_is_mended_even_if_that_is_slower():
    scenario = with_keys(JOB, parallel={}, training__recompute="none", batch__micro_batch_size=16)
    result = pipesim.plan(scenario, improve=True, top=1)
    assert (result.baseline.fits, result.plans[0].fits) == (False, True)


@pytest.mark.parametrize(
    "keys",
    [
        {"pipeline": {"schedule": "gpipe", "placement": [1, 0]}, "batch__rounds": 2},
        {"pipeline": {"schedule": "auto", "max_in_flight": 2}},
        {
            "pipeline": {
                "stages": [{"layers": ["embed"]}, {"layers": ["block.0..3", "norm", "head"]}]
            }
        },
        {"batch": {"global_size": 7, "micro_batch_size": 2, "seq": 6}},
    ],
)
def test_any_way_of_stating_a_layout_is_opened(keys):
    scenario = tiny_lm(**keys)
    own, (best,) = pipesim.estimate(scenario), pipesim.plan(scenario, improve=True, top=1).plans
    assert best.step_time_s < own.step_time_s
    assert best.estimate.job.global_batch_size == own.job.global_batch_size
    assert sum(each.saved_s for each in best.gains) == pytest.approx(
        own.step_time_s - best.step_time_s
    )


def test_measured_times_get_another_schedule():
    result = pipesim.plan(unit_costs(4, 8, pipeline={"schedule": "gpipe"}), improve=True, top=1)
    (best,) = result.plans
    assert (result.baseline.schedule, result.baseline.step_time_s) == ("gpipe", 3 * (8 + 3))
    assert [(each.change, each.saved_s) for each in best.gains] == [("zb-h1", 6)]


def test_the_command_prints_splits_that_can_be_pasted(tmp_path):
    scenario = with_keys(JOB, model__transformer__layers=2, parallel={"pipeline": 2})
    (tmp_path / "job.json").write_text(json.dumps(scenario))
    ran = CliRunner().invoke(main, ["plan", str(tmp_path / "job.json"), "--improve", "--no-verify"])
    assert ran.exit_code == 0
    assert "your layout" in ran.stdout
    assert "split [1, 1]" in ran.stdout


def test_a_saved_plan_moves_with_its_folder(tmp_path):
    project = tmp_path / "project"
    (project / "plans").mkdir(parents=True)
    (project / "device.yaml").write_text("{preset: a100-80gb}")
    (project / "job.json").write_text(json.dumps(tiny_lm(hardware__device="device.yaml")))
    (best,) = pipesim.plan(project / "job.json", top=1).plans
    best.save(project / "plans" / "best.yaml")
    moved = shutil.move(project, tmp_path / "moved") / "plans" / "best.yaml"
    assert "../device.yaml" in moved.read_text()
    assert pipesim.estimate(moved).step_time_s == best.step_time_s


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    scenario = with_keys(
        JOB,
        batch={"global_size": 32, "seq": 4096},
        hardware__count=4,
        parallel={"pipeline": 2},
        pipeline={"schedule": "interleaved-1f1b"},
    )
    path = tmp_path_factory.mktemp("plans") / "best.yaml"
    pipesim.plan(scenario, top=1, workers=1).plans[0].save(path)
    return path


@pytest.mark.parametrize(
    "change",
    [
        {"hardware.count": 8},
        {"batch.global_size": 64},
        {"batch.micro_batch_size": 8},
        {"parallel.tensor": 2},
        {"parallel.pipeline": 1},
        {"pipeline.split": [2, 2, 1, 1, 1, 1]},
        {"pipeline.split": "balanced"},
        {"pipeline.schedule": "gpipe"},
        {"training.recompute": "none"},
        {"runtime.framework": "pytorch"},
    ],
    ids=str,
)
def test_a_saved_plan_survives_a_change_to_one_key(saved, change):
    ((key, value),) = change.items()
    section, name = key.split(".")
    assert pipesim.estimate(pipesim.load(saved, change)).scenario.shown()[section][name] == value


def test_layers_measured_far_from_the_model_keep_their_work():
    scenario = with_keys(JOB, variation={"slow_layers": {"block.0..7": [50, 50]}})
    result = pipesim.plan(scenario, improve=True, top=1, workers=1)
    (best,) = result.plans
    assert (best.micro_batch_size, best.tensor, best.recompute) == (1, 2, "full")
    assert any("stay as they were measured" in note for note in result.notes)


def test_a_plan_of_many_ranks_is_not_verified_unasked():
    scenario = with_keys(JOB, parallel={"pipeline": 8, "tensor": 8, "context": 2, "data": 1})
    result = pipesim.plan(scenario, top=1, verify=None, workers=1)
    assert result.parity is None
    assert any("--verify" in note for note in result.notes)


def test_an_expected_verdict_is_checked_however_many_ranks_there_are(monkeypatch):
    monkeypatch.setattr("pipesim.search.plan.planning._MOST_VERIFIED_RANKS", 0)
    result = pipesim.plan(tiny_lm(expect={"parity": "pass"}), top=1, verify=None, workers=1)
    assert result.parity.verdict == "pass"
