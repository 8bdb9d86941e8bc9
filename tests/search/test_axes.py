"""Each axis is taken where it is what helps, and idle devices and the margin are real."""

from functools import partial

import pytest
from scenario_kit import with_keys

import pipesim
from pipesim.search.plan import planner

LLAMA = pipesim.load("plan_llama").stated()
SMALL = with_keys(LLAMA, model__transformer__layers=4, pipeline={"schedule": "1f1b"})


def best(scenario, **options):
    return pipesim.plan(scenario, top=1, workers=1, **options).plans[0]


@pytest.mark.parametrize(("count", "batch"), [(9, 8), (11, 8), (9, 72)])
def test_more_devices_are_never_slower(count, batch):
    scenario = with_keys(SMALL, batch__global_size=batch)
    on_eight, plan = (best(with_keys(scenario, hardware__count=n)) for n in (8, count))
    assert plan.step_time_s <= on_eight.step_time_s
    assert plan.devices + plan.idle_devices == count
    assert plan.scenario.hardware.count == plan.devices
    assert pipesim.estimate(plan.scenario.stated()).step_time_s == plan.step_time_s


def test_idle_devices_are_named():
    result = pipesim.plan(with_keys(SMALL, hardware__count=9, batch__global_size=8), top=1)
    assert result.plans[0].idle_devices == 1
    assert any("one device idle" in note for note in result.notes)


def test_one_long_sample_is_shared_by_context_ranks():
    scenario = with_keys(SMALL, batch={"global_size": 1, "seq": 65536}, parallel={"tensor": 1})
    plan = best(with_keys(scenario, hardware__count=8))
    assert (plan.context, plan.pipeline) == (8, 1)


def test_a_slow_network_keeps_zero_within_nodes():
    scenario = with_keys(
        SMALL,
        hardware__network="50 Gb/s",
        parallel={"pipeline": 1, "tensor": 1, "data": 16, "zero": 3},
        runtime={"framework": "torchtitan"},
    )
    plan = best(scenario)
    assert plan.shard == 8
    assert plan.step_time_s < best(with_keys(scenario, parallel__shard=16)).step_time_s


def test_an_open_overlap_takes_what_the_framework_offers_and_a_stated_one_stays():
    scenario = with_keys(SMALL, parallel={"pipeline": 1, "tensor": 2, "data": 8, "zero": 1})
    plan, stated = best(scenario), best(with_keys(scenario, runtime__overlap=False))
    assert (plan.overlap, stated.overlap) == (["tensor", "data"], [])
    assert plan.step_time_s < stated.step_time_s
    assert best(with_keys(scenario, runtime__framework="deepspeed")).overlap == []


def on_devices_of(scenario, capacity_bytes):
    device = {"preset": "h100-sxm", "memory": float(capacity_bytes), "reserved": 0}
    return with_keys(scenario, hardware__device=device)


FIXED = with_keys(
    SMALL,
    model__transformer__layers=8,
    model__transformer__vocab=1024,
    parallel={"pipeline": 1, "tensor": 1, "data": 16, "zero": 1, "shard": 16},
    batch__micro_batch_size=2,
)


@pytest.mark.parametrize(
    ("framework", "policy"), [("megatron", "selective"), ("torchtitan", "selective-op")]
)
def test_the_mildest_recompute_that_fits_is_the_frameworks_own(framework, policy):
    zero = 3 if framework == "torchtitan" else 1
    scenario = with_keys(FIXED, runtime__framework=framework, parallel__zero=zero)
    roomy = best(scenario)
    plan = best(on_devices_of(scenario, 0.98 * roomy.peak_memory_bytes), memory_margin=0)
    assert (roomy.recompute, plan.recompute) == ("none", policy)
    assert plan.recompute_modules == (["layernorm"] if framework == "megatron" else [])


def test_a_margin_is_kept_by_default():
    tight = on_devices_of(FIXED, 1.005 * best(FIXED).peak_memory_bytes)
    result = pipesim.plan(tight, top=1)
    (plan,) = result.plans
    assert plan.headroom_bytes >= result.memory_margin * plan.peak_memory_bytes > 0
    assert best(tight, memory_margin=0).step_time_s < plan.step_time_s


def test_a_layout_that_fits_only_without_the_margin_is_given_with_a_warning():
    scenario = with_keys(FIXED, training__recompute="full")
    result = pipesim.plan(on_devices_of(scenario, 1.005 * best(scenario).peak_memory_bytes))
    assert result.plans[0].fits
    assert any("memory margin" in warning for warning in result.warnings)


def test_a_margin_is_a_share():
    with pytest.raises(pipesim.ScenarioError, match=r"such as 0\.05"):
        pipesim.plan(FIXED, memory_margin=5)


@pytest.mark.slow
@pytest.mark.parametrize(("framework", "batch"), [("megatron", 15360), ("generic", 4096)])
def test_deepseek_on_1024_devices_is_planned_to_within_a_tenth(framework, batch):
    result = pipesim.plan(
        {
            "model": {"huggingface": {"model_type": "deepseek_v3"}, "dtype": "bf16"},
            "batch": {"global_size": batch, "seq": 4096},
            "hardware": {"device": "h100-sxm", "count": 1024, "network": "3200 Gb/s"},
            "training": {"optimizer": "adamw"},
            "runtime": {"framework": framework},
        },
        workers=1,
    )
    assert result.lower_bound_s <= result.plans[0].step_time_s <= 1.1 * result.lower_bound_s


@pytest.mark.slow
def test_loose_bounds_do_not_keep_the_search_from_a_plan():
    """On so slow a network, thousands of branches promise more than any layout gives."""
    scenario = with_keys(LLAMA, hardware__count=64, hardware__network="100 Gb/s", runtime={})
    by_hand = with_keys(scenario, parallel={"pipeline": 8, "tensor": 2, "data": 4, "zero": 1})
    result = pipesim.plan(scenario, top=1, workers=1)
    assert result.plans[0].step_time_s < pipesim.estimate(by_hand).step_time_s
    assert result.plans[0].speedup >= 1


def test_deepspeed_runs_sequence_parallelism_where_it_is_stated():
    scenario = with_keys(SMALL, runtime__framework="deepspeed", hardware__count=2)
    scenario = with_keys(scenario, batch__global_size=2, parallel={"tensor": 2})
    assert not best(scenario).sequence  # which its export cannot write
    plan = best(with_keys(scenario, parallel__sequence=True))
    assert not any("refuse" in warning for warning in plan.estimate.warnings)
    with pytest.raises(pipesim.ScenarioError, match="cannot write sequence parallelism"):
        pipesim.export(plan.scenario, "deepspeed")


def test_one_schedule_is_not_listed_under_two_names():
    plans = pipesim.plan(pipesim.load("profiled_costs"), improve=True, top=9, workers=1).plans
    assert len({"zb-h1", "interleaved-zb"} & {each.schedule for each in plans}) == 1


def test_a_saved_plan_keeps_the_order_of_the_sizes(tmp_path):
    best(with_keys(SMALL, hardware__count=1, batch__global_size=1)).save(tmp_path / "plan.yaml")
    text = (tmp_path / "plan.yaml").read_text()
    assert text.index("family") < text.index("layers") < text.index("kv_heads")


def test_a_model_that_the_devices_cannot_hold_is_refused_without_a_search():
    result = pipesim.plan(with_keys(LLAMA, hardware__count=1, batch__global_size=2), workers=1)
    assert result.effort.candidates == 0
    assert result.shortfall


def test_a_search_that_is_cut_short_is_no_slower_than_its_baseline(monkeypatch):
    monkeypatch.setattr(
        planner, "Budget", partial(planner.Budget, proving=0, hoping=0, listing=0, gap=10)
    )
    scenario = with_keys(SMALL, pipeline={}, batch__global_size=16, hardware__network="10 Gb/s")
    assert best(scenario).speedup >= 1
