"""What context ranks and ZeRO groups cost, and the layouts that cannot be."""

import pytest
from scenario_kit import tiny_lm, with_keys

import pipesim
from pipesim.parallel.mesh import Mesh

EXCHANGES = ["ring", "all-to-all", "all-gather"]
SIZES = {"family": "llama", "layers": 2, "hidden": 2048, "heads": 16, "kv_heads": 4, "vocab": 1024}


def long_context(**keys):
    scenario = tiny_lm(
        model={"transformer": SIZES, "dtype": "bf16"},
        batch={"batches_per_step": 2, "seq": 65536},
        parallel={"context": 4},
        training={"optimizer": "adamw"},
    )
    return with_keys(scenario, **keys)


def held(estimate, kind):
    return estimate.devices[0].peak_by_kind_bytes[kind]


def test_the_views_group_ranks_as_megatron_does():
    mesh = Mesh(tp=2, cp=2, dp=4, shard=2, ep=4)
    assert mesh.groups("cp")[:2] == [[0, 2], [1, 3]]
    assert mesh.groups("dp_cp")[0] == list(range(0, 16, 2))
    assert mesh.groups("dp_shard")[0] == [0, 2, 4, 6]
    assert mesh.groups("dp_replicate")[1] == [1, 9]
    assert mesh.groups("ep")[1] == [4, 5, 6, 7]
    assert mesh.groups("edp")[0] == [0, 4, 8, 12]


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_four_ranks_share_the_work_and_the_activations(exchange):
    alone = pipesim.estimate(long_context(parallel={}))
    shared = pipesim.estimate(long_context(runtime__context_exchange=exchange))
    assert 3.3 < alone.step_time_s / shared.step_time_s < 4
    assert 3.6 < held(alone, "activations") / held(shared, "activations") < 4.01
    assert shared.mfu * shared.step_time_s * 4 == pytest.approx(alone.mfu * alone.step_time_s)


def test_only_the_ring_hides_a_slow_link():
    def slowdown_s(exchange):
        fast = long_context(runtime__context_exchange=exchange, model__frozen=["*.ffn.*"])
        estimates = map(pipesim.estimate, (fast, with_keys(fast, hardware__link="30 GB/s")))
        fast_s, slow_s = (each.stages[0].forward_s for each in estimates)
        return slow_s - fast_s

    assert 0 <= slowdown_s("ring") < slowdown_s("all-gather") / 2
    assert slowdown_s("all-to-all") > slowdown_s("all-gather") / 2


@pytest.mark.parametrize("exchange", EXCHANGES)
def test_unfused_scores_are_shared_too(exchange):
    keys = {"runtime": {"attention": "unfused", "context_exchange": exchange}, "batch__seq": 8192}
    alone, shared = (
        pipesim.estimate(long_context(parallel=each, **keys)) for each in ({}, {"context": 4})
    )
    assert 3.4 < held(alone, "activations") / held(shared, "activations") < 4.01


def test_zero_shards_over_data_and_context_within_its_group():
    def state_bytes(**parallel):
        return held(pipesim.estimate(long_context(parallel=parallel)), "optimizer_state")

    whole = state_bytes()
    assert state_bytes(context=2, data=4, zero=1) == whole // 8
    assert state_bytes(context=2, data=4, zero=1, shard=2) == whole // 4
    assert state_bytes(context=2, zero=3) == whole // 2


def test_hsdp_gathers_within_a_node_and_still_reduces_across_nodes():
    fsdp = long_context(
        batch={"batches_per_step": 4, "seq": 2048},
        parallel={"data": 32, "zero": 3},
        hardware__network="100 Gb/s",
    )
    hsdp = with_keys(fsdp, parallel__shard=8)
    one_node = with_keys(fsdp, parallel__data=8)
    one_node_s, hsdp_s, fsdp_s = (pipesim.estimate(s).step_time_s for s in (one_node, hsdp, fsdp))
    assert one_node_s * 1.1 < hsdp_s < fsdp_s / 2


@pytest.mark.parametrize(
    ("keys", "key", "text"),
    [
        ({"batch__seq": 36}, "parallel.context", "work: 2, 3, 6. The nearest lengths: 32, 40"),
        (
            {"batch__seq": 24, "parallel": {"context": 4, "tensor": 4, "sequence": True}},
            "parallel.context",
            "work: 2, 3, 6. The nearest lengths: 16, 32",
        ),
        (
            {"parallel": {"context": 32}, "runtime__context_exchange": "all-to-all"},
            "parallel.context",
            "4, 8, 16",
        ),
        ({"parallel": {"data": 6, "shard": 4, "zero": 1}}, "parallel.shard", "2, 3, 6"),
        ({"parallel": {"data": 4, "shard": 2}}, "parallel.shard", "without `parallel.zero`"),
        ({"hardware__count": 6}, "hardware.count", "4 or 8"),
    ],
)
def test_an_impossible_layout_names_the_nearest_that_work(keys, key, text):
    with pytest.raises(pipesim.ScenarioError) as refusal:
        pipesim.estimate(long_context(**keys))
    assert refusal.value.key == key
    assert text in refusal.value.message


@pytest.mark.slow
def test_a_plan_keeps_the_stated_context_and_groups():
    scenario = long_context(
        batch={"global_size": 8, "seq": 4096, "rounds": 2},
        parallel={"context": 2, "shard": 2, "zero": 1},
        hardware__count=8,
    )
    for plan in pipesim.plan(scenario).plans:
        job = plan.estimate.job
        assert (plan.context, job.zero_ranks, job.world_size, job.global_batch_size) == (2, 4, 8, 8)
