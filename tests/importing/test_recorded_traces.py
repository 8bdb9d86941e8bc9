"""Traces of gloo pipelines with planted times, beside runs of other schedules and splits."""

import json
from functools import cache
from pathlib import Path

import pytest
from scenario_kit import tiny_lm

import pipesim
from pipesim.report.summary import advice

FOLDER = Path(__file__).with_name("traces")
CASES = json.loads((FOLDER / "expected.json").read_text())
WORDS = {"slow rank": "Device 1 is a slow rank", "unbalanced stage": "device 1's heavy stage 3"}


@cache
def imported(name):
    return pipesim.import_job([FOLDER / each for each in reversed(CASES[name]["files"])])


@pytest.mark.parametrize("name", CASES)
def test_the_step_is_replayed_and_explained(name):
    case, scenario = CASES[name], imported(name).scenario
    estimate = pipesim.estimate(scenario)
    assert scenario["pipeline"]["schedule"] == case["schedule"]
    assert estimate.job.micro_batches == case["micro_batches"]
    assert imported(name).steps_s == pytest.approx(case["profiled_steps_s"], rel=1e-3)
    assert estimate.step_time_s == pytest.approx(case["step_time_s"], rel=0.01)
    stages = imported(name).stages
    assert [s.measured_forward_s for s in stages] == pytest.approx(case["forward_s"], rel=0.02)
    assert [s.measured_backward_s for s in stages] == pytest.approx(case["backward_s"], rel=0.02)
    bottleneck, *_, instead = advice(estimate)
    assert WORDS[case["cause"]] in bottleneck.value
    assert case["other"]["schedule"] in instead.value
    other = pipesim.load(scenario, {"pipeline.schedule": case["other"]["schedule"]})
    assert pipesim.estimate(other).step_time_s == pytest.approx(
        case["other"]["step_time_s"], rel=0.05
    )


def job_file(folder, case, **keys):
    job = tiny_lm() | {"batch": {"seq": 8}, "parallel": {}, "pipeline": {}} | keys
    job["model"]["transformer"]["layers"] = sum(case["blocks"])
    job["hardware"] = {}
    (folder / "job.json").write_text(json.dumps(job))
    return folder / "job.json"


@pytest.mark.parametrize("name", CASES)
def test_a_job_is_planned_with_the_measured_times(tmp_path, name):
    case = CASES[name]
    result = pipesim.import_job([FOLDER / name, job_file(tmp_path, case)])
    assert all(0 < s.predicted_forward_s < s.measured_forward_s / 10 for s in result.stages)
    result.save(tmp_path / "fitted.yaml")
    fitted = pipesim.load(tmp_path / "fitted.yaml")
    assert pipesim.estimate(fitted).step_time_s == pytest.approx(case["step_time_s"], rel=0.02)
    says_slow = "slow rank" in next(advice(pipesim.estimate(fitted))).value
    assert says_slow == (case["cause"] == "slow rank")
    measured_s = case["other_split"]["step_time_s"]
    resplit = pipesim.load(fitted, {"pipeline.split": case["other_split"]["blocks"]})
    resplit_s = pipesim.estimate(resplit).step_time_s
    assert resplit_s == pytest.approx(measured_s, rel=0.05)
    assert pipesim.plan(fitted, top=1, workers=1).plans[0].step_time_s <= resplit_s


def test_another_job_is_refused(tmp_path):
    name = "interleaved_heavy_last"
    job = job_file(tmp_path, CASES[name], batch={"seq": 8, "batches_per_step": 4})
    with pytest.raises(pipesim.ScenarioError, match="micro-batches in a step: 4, but the traces 6"):
        pipesim.import_job([FOLDER / name, job])


def test_the_wait_for_a_paired_pass_is_no_cost_of_sending():
    """Under ScheduleZBVZeroBubble, a step of these stages took 2.44 s."""
    result = pipesim.import_job(FOLDER / "dualpipe_v")
    assert result.scenario["pipeline"]["schedule"] == "dualpipe-v"
    assert result.scenario["model"]["costs"]["send"] < 0.002
    assert result.replayed_step_time_s == pytest.approx(result.measured_step_time_s, rel=0.05)
    other = pipesim.load(result.scenario, {"pipeline.schedule": "zb-v"})
    assert pipesim.estimate(other).step_time_s == pytest.approx(2.44, rel=0.05)
