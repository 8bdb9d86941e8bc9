"""No advice names what the framework would refuse."""

import pytest
from scenario_kit import tiny_lm, with_keys

import pipesim
from pipesim.report.bottleneck import bottleneck
from pipesim.report.spans import Spans

SIZES = {"family": "llama", "layers": 32, "hidden": 4096, "heads": 32}
BASE = {
    "model": {"transformer": SIZES, "dtype": "bf16"},
    "batch": {"batches_per_step": 8, "seq": 2048},
    "hardware": {"device": "h100-sxm"},
    "training": {"optimizer": "adamw"},
}


def advice(scenario, framework):
    return bottleneck(Spans.of(pipesim.estimate(with_keys(scenario, runtime__framework=framework))))


@pytest.mark.parametrize(("framework", "layers"), [("megatron", 56), ("deepspeed", 72)])
def test_every_remedy_for_an_overflow_exports(framework, layers):
    scenario = with_keys(
        BASE,
        model__transformer__layers=layers,
        hardware__device="a100-40gb",
        parallel={"pipeline": 2, "data": 8, "zero": 1},
        training__recompute="full",
        runtime__framework=framework,
    )
    remedies = pipesim.estimate(scenario).overflow.remedies
    assert remedies
    for remedy in remedies:
        assert pipesim.export(pipesim.load(scenario, remedy.changes), framework).text


def test_a_bubble_gets_only_the_frameworks_own_schedules():
    scenario = with_keys(BASE, parallel__pipeline=8)
    assert "zb-h1" in advice(scenario, "generic")
    assert "zb-h1" in advice(scenario, "pytorch")
    assert advice(scenario, "megatron").endswith("Try more micro-batches than 8.")


def test_overlap_is_advised_only_where_it_can_be_had():
    scenario = with_keys(BASE, parallel={"data": 16, "zero": 1}, batch__batches_per_step=1)
    scenario = with_keys(scenario, hardware__network="100 Gb/s")
    assert "runtime.overlap" in advice(scenario, "megatron")
    assert "16 replicas" in advice(scenario, "deepspeed")
    assert "runtime.overlap" not in advice(scenario, "deepspeed")


def test_zero_is_not_advised_for_an_optimizer_that_cannot_be_sharded():
    scenario = with_keys(BASE, parallel={"data": 2}, batch={"batches_per_step": 1, "seq": 8})
    scenario = with_keys(scenario, hardware__link="100000 GB/s", model__transformer__layers=8)
    assert "parallel.zero: 1" in advice(scenario, "megatron")
    with_sgd = advice(with_keys(scenario, training__optimizer="sgd"), "megatron")
    assert with_sgd.startswith("The optimizer")
    assert "parallel.zero" not in with_sgd


def test_a_plan_says_what_the_export_cannot_write():
    scenario = tiny_lm(model__frozen=["embed"], runtime__framework="megatron")
    assert any("no argument for frozen" in note for note in pipesim.plan(scenario).notes)
