"""A job is final and consistent, and what comes out of it keeps no framework's defaults."""

import pytest
from scenario_kit import tiny_lm, with_keys

import pipesim


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"parallel": {"tensor": -1}}, "parallel.tensor"),
        ({"parallel": {"experts": 8}}, "parallel.experts"),
        ({"parallel": {"data": None}}, "parallel.data"),
        ({"parallel": {"data": 4}}, "hardware.count"),
        ({"batch": {"micro_batch_size": 1}}, "batch.global_size"),
        ({"runtime": {"framework": "none"}}, "runtime.framework"),
    ],
)
def test_no_copy_makes_a_bad_job(changes, key):
    job = pipesim.estimate(tiny_lm(hardware__count=4, batch__global_size=16)).job
    assert (job.pipeline_ranks, job.replicas, job.micro_batches, job.dtype) == (2, 2, 4, "fp32")
    with pytest.raises(pipesim.ScenarioError) as refusal:
        job.changed(**changes)
    assert refusal.value.key == key


@pytest.mark.parametrize("old", ["pytorch", "megatron", "deepspeed", "paddle", "popart"])
@pytest.mark.parametrize("keys", [{}, {"runtime__overlap": True}, {"model__dtype": "fp16"}])
def test_a_results_scenario_follows_a_change_of_framework(old, keys):
    scenario = tiny_lm(**keys)
    resolved = pipesim.estimate(with_keys(scenario, runtime__framework=old)).scenario
    for new in ("generic", "pytorch", "megatron"):
        changed = pipesim.estimate(pipesim.load(resolved, {"runtime.framework": new})).job
        fresh = pipesim.estimate(with_keys(scenario, runtime__framework=new)).job
        assert (changed.runtime, changed.training) == (fresh.runtime, fresh.training)


def test_a_saved_plan_keeps_its_remedies_for_its_own_framework(tmp_path):
    scenario = tiny_lm(pipeline={"schedule": "1f1b", "placement": [0, 1]})
    scenario = with_keys(scenario, runtime__framework="pytorch", training__clip_grad_norm=0.01)
    (best,) = pipesim.plan(scenario, top=1).plans
    best.save(path := tmp_path / "best.yaml")
    assert pipesim.verify(path).verdict == "pass"
    assert pipesim.plan(path, top=1).plans[0].requires == best.requires
    moved = pipesim.load(path, {"runtime.framework": "deepspeed"})
    assert pipesim.verify(moved).cause == "clip-norm-per-stage"
    undone = pipesim.load(path, {"runtime.tie_gradient": "none"})
    assert pipesim.verify(undone).cause == "tie-gradient-not-reduced"


def test_json_invents_no_learning_rate():
    unstated = pipesim.estimate(tiny_lm(training={"optimizer": "sgd"})).to_dict()["scenario"]
    assert "--lr" not in pipesim.export(unstated | {"runtime": {}}, "megatron").text
    assert pipesim.estimate(tiny_lm()).to_dict()["scenario"]["training"]["lr"] == 0.1
