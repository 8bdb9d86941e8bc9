"""The keys that carry measured times, apart from any trace."""

import pytest
from scenario_kit import tiny_lm

import pipesim


def job(**variation):
    keys = tiny_lm() | {"variation": variation, "parallel": {"pipeline": 2}}
    keys["model"]["transformer"]["layers"] = 8
    return keys | {"pipeline": {"schedule": "1f1b", "chunks": 1}}


def test_profiled_time_outside_the_passes_adds_to_the_step():
    costs = {"forward": 1, "input_grad": 2, "load": [10, 0], "update": [100, 0]}
    costs |= {"load_each": [0.5, 0], "send": 0.25}
    keys = {"model": {"costs": costs}, "pipeline": {"schedule": "gpipe"}}
    estimate = pipesim.estimate(keys | {"batch": {"batches_per_step": 2}})
    forwards_s, backwards_s = 1.5 + 0.25 + 1.5 + 1, 2 + 0.25 + 2 + 2
    assert estimate.step_time_s == 10 + forwards_s + backwards_s + 100


def test_a_stall_adds_time_and_changes_no_tensor():
    stalled = pipesim.run(job(stall=1, slow_layers={"block.0..7": [1, 1]}))
    assert stalled.estimate.step_time_s == pytest.approx(1 + pipesim.estimate(job()).step_time_s)
    assert stalled.parity.verdict == "pass"


def test_the_plan_is_the_best_split_of_layers_with_unlike_factors():
    slow = job(stall=0.001, slow_layers={"block.1..2": [90, 70], "block.3..7": [20, 30]})
    plan = pipesim.plan(slow, top=1, workers=1).plans[0]
    splits = [pipesim.load(plan.scenario, {"pipeline.split": [n, 8 - n]}) for n in range(9)]
    best_s = min(pipesim.estimate(each).step_time_s for each in splits)
    assert plan.step_time_s == pytest.approx(best_s)
    assert best_s < pipesim.estimate(slow).step_time_s


def test_a_factor_for_no_layer_is_pointed_out():
    assert "'blok.1'" in pipesim.estimate(job(slow_layers={"blok.1": [2, 2]})).warnings[0]
