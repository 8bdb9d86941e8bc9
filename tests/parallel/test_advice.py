"""The values that a refused layout suggests do work, in `estimate` and in `plan`."""

import re

import pytest
from expert_kit import tiny_moe
from scenario_kit import tiny_lm, with_keys

import pipesim
from pipesim.report.summary import layout

SIX_EXPERTS = {"model__transformer__experts": 6}
BY_HEADS = {"runtime": {"context_exchange": "all-to-all"}}


def on_eight_devices(**keys):
    open_batch = {"global_size": 8, "micro_batch_size": 1, "seq": 8}
    scenario = tiny_moe(hardware__count=8, batch=open_batch, training__recompute="none", **keys)
    return with_keys(scenario, pipeline__schedule="1f1b", parallel__zero=0)


def resumed(**degrees):
    return tiny_moe(training__resume={"step": 1, "parallel": degrees}, **SIX_EXPERTS)


@pytest.mark.parametrize(
    ("command", "scenario", "key", "suggested"),
    [
        ("estimate", tiny_moe(parallel={"data": 8, "expert": 3}, **SIX_EXPERTS), "expert", "1, 2"),
        ("estimate", tiny_moe(parallel={"data": 8, "expert": 4}, **SIX_EXPERTS), "expert", "1, 2"),
        (
            "estimate",
            tiny_moe(parallel={"data": 8, "expert": 4, "zero": 1, "shard": 3}),
            "shard",
            "4, 8",
        ),
        ("estimate", tiny_moe(parallel={"context": 3}, **BY_HEADS), "context", "1, 2"),
        ("estimate", resumed(data=4, expert=4), "expert", "1, 2"),
        ("estimate", resumed(data=3, expert=2), "data", "2, 4"),
        ("plan", on_eight_devices(parallel={"expert": 4}, **SIX_EXPERTS), "expert", "1, 2"),
        ("plan", on_eight_devices(parallel={"context": 3}), "context", "1, 2, 4"),
        ("plan", on_eight_devices(parallel={"context": 4}, **BY_HEADS), "context", "1, 2"),
    ],
)
def test_the_nearest_degrees_keep_to_every_rule(command, scenario, key, suggested):
    with pytest.raises(pipesim.ScenarioError, match=rf"parallel\.{key}: .*: {suggested}\."):
        getattr(pipesim, command)(scenario)


def test_a_global_size_gets_the_nearest_on_both_sides():
    scenario = tiny_lm(parallel={"data": 8}, batch={"global_size": 24, "rounds": 2, "seq": 6})
    with pytest.raises(pipesim.ScenarioError, match="as 16 or 32 would"):
        pipesim.estimate(scenario)


def test_plan_names_the_rounds_and_a_global_size_that_it_can_plan():
    scenario = on_eight_devices(batch__rounds=3)
    with pytest.raises(pipesim.ScenarioError, match="in 3 rounds") as caught:
        pipesim.plan(scenario)
    size = int(re.findall(r"as (\d+) would", str(caught.value))[0])
    assert pipesim.plan(with_keys(scenario, batch__global_size=size), top=1).plans


def test_plan_passes_over_tensor_degrees_that_leave_too_few_heads_to_exchange():
    scenario = on_eight_devices(parallel={"context": 2, "pipeline": 1}, **BY_HEADS)
    plans = pipesim.plan(scenario).plans
    assert {plan.tensor for plan in plans} == {1}


def test_the_layout_line_names_the_groups_that_add_no_devices():
    parallel = {"data": 8, "expert": 2, "expert_tensor": 2, "zero": 1, "shard": 4}
    line = layout(pipesim.estimate(tiny_moe(parallel=parallel)))
    assert "(pipeline 1 x data 8, expert 2, expert_tensor 2, shard 4)" in line
