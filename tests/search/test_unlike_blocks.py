"""Plans for blocks that share weights, are frozen or differ, and for a stated balanced split."""

from functools import partial

import pytest
from scenario_kit import with_keys

import pipesim
from pipesim.search.plan import planner


def llama(**sizes):
    return {
        "model": {"transformer": {"family": "llama", **sizes}, "dtype": "bf16"},
        "batch": {"micro_batch_size": 1, "batches_per_step": 8, "seq": 2048},
        "hardware": {"device": "h100-sxm"},
        "training": {"optimizer": "adamw"},
    }


def test_a_shared_block_is_held_once():
    scenario = llama(layers=48, hidden=8192, heads=64, distinct_blocks=1)
    scenario = with_keys(
        scenario, hardware__count=2, parallel__tensor=1, training__recompute="full"
    )
    plain = pipesim.estimate(with_keys(scenario, parallel__pipeline=2))
    assert plain.fits
    assert pipesim.plan(scenario, top=1, workers=1).plans[0].step_time_s <= plain.step_time_s


def test_replicas_of_a_shared_block_are_not_ruled_out():
    scenario = with_keys(
        llama(layers=48, hidden=4096, heads=32, distinct_blocks=1),
        batch={"global_size": 16, "seq": 512},
        hardware={"device": "a100-40gb", "count": 4},
    )
    plain = pipesim.estimate(with_keys(scenario, parallel__data=4, batch__micro_batch_size=4))
    assert plain.fits
    assert pipesim.plan(scenario, top=1, workers=1).plans[0].step_time_s <= plain.step_time_s


@pytest.mark.usefixtures("toy_family")
def test_unlike_blocks_get_the_best_of_all_splits():
    scenario = with_keys(
        llama(layers=8, hidden=2048, heads=16, family="toy"),
        parallel={"pipeline": 3},
        pipeline={"schedule": "1f1b", "placement": [0, 1, 2]},
        batch__batches_per_step=16,
        training__recompute="none",
    )
    splits = [[a, b, 8 - a - b] for a in range(8) for b in range(1, 9 - a)]
    times_s = [pipesim.estimate(with_keys(scenario, pipeline__split=s)).step_time_s for s in splits]
    result = pipesim.plan(scenario, top=1, workers=1)
    assert result.optimal
    assert result.plans[0].step_time_s == pytest.approx(min(times_s))
    assert min(times_s) < 0.95 * times_s[splits.index([3, 3, 2])]


@pytest.mark.parametrize("frozen", ["embed", "block.0"])
def test_a_frozen_weight_leaves_the_bounds_tight(frozen):
    problem = pipesim.load("plan_llama", {"parallel.tensor": 1, "batch.micro_batch_size": 1})
    result = pipesim.plan(pipesim.load(problem, {"model.frozen": [frozen]}), top=1, workers=1)
    assert result.effort.simulations < 25
    assert result.plans[0].step_time_s < 1.1 * result.lower_bound_s


@pytest.mark.parametrize("schedule", ["interleaved-1f1b", "zb-v", "1f1b"])
def test_a_balanced_split_is_the_one_that_estimate_finds(schedule):
    scenario = with_keys(
        llama(layers=32, hidden=2048, heads=16, vocab=128256),
        parallel={"pipeline": 4},
        pipeline={"schedule": schedule, "split": "balanced", "chunks": 1 + (schedule != "1f1b")},
        training__recompute="none",
    )
    (best,) = pipesim.plan(scenario, top=1, workers=1).plans
    estimate = pipesim.estimate(scenario)
    assert best.step_time_s == estimate.step_time_s
    assert best.split == [sum("block" in name for name in s.layers) for s in estimate.stages]


def test_without_a_tight_bound_the_search_keeps_to_a_budget_and_says_so(monkeypatch):
    scenario = llama(layers=8, hidden=1024, heads=8, distinct_blocks=2)
    scenario = with_keys(scenario, parallel={"pipeline": 4}, training__recompute="none")
    monkeypatch.setattr(
        planner, "Budget", partial(planner.Budget, proving=0, hoping=0, listing=0, gap=10)
    )
    result = pipesim.plan(scenario, workers=1)
    assert not result.optimal
    assert result.lower_bound_s < result.plans[0].step_time_s
