"""What experts cost: their state, their traffic, uneven routing, and paired passes."""

import pytest
from expert_kit import mixtral_8x7b
from scenario_kit import with_keys

import pipesim
from pipesim.cost.kernel_rules.experts import busiest_load
from pipesim.hardware.cluster import Ring
from pipesim.program.pairing import pairs
from pipesim.schedule.actions import Action, Kind, Schedule

EXPERT, DENSE = 3 * 4096 * 14336, 4096 * (2 * 4096 + 2 * 1024 + 8 + 2)
"""Parameters of one expert, and of the rest of its block."""


def estimate(**keys):
    return pipesim.estimate(mixtral_8x7b(**keys))


def op(result, name):
    return next(each for each in result.setup.layout.by_op() if each.name == f"block.ffn.{name}")


def middle_rank(result):
    setup = result.setup
    return setup.layout.memory_curve(setup.program, setup.program.run(), 1)


def test_zero_shards_an_expert_over_its_own_replicas_only():
    held = middle_rank(estimate(parallel__expert=4)).at(0)
    assert held["weights"] == 8 * 2 * (2 * EXPERT + DENSE)
    assert held["optimizer_state"] == 8 * 12 * (2 * EXPERT // 2 + DENSE // 8)


def test_an_expert_without_replicas_is_not_reduced():
    def reduction_s(expert):
        steady = {"hardware__device": {"preset": "h100-sxm", "tuning": {"straggle": 0}}}
        program = estimate(parallel__expert=expert, runtime__overlap=False, **steady).setup.program
        tasks = (task for task, phase in program.phases.items() if phase.kind == "reduce_data")
        return program.workload.duration_s[sorted(tasks)[1]]

    assert reduction_s(1) / reduction_s(8) == pytest.approx(1 + 8 * EXPERT / DENSE, rel=0.1)


def test_mfu_counts_the_experts_that_a_token_uses():
    result = estimate()
    active = 32 * (2 * EXPERT + DENSE) + 32000 * 4096
    tokens, peak = 8 * 16 * 4096, 32 * 989e12
    assert result.mfu == pytest.approx(6 * active * tokens / peak / result.step_time_s, rel=0.1)


def test_an_all_to_all_pools_no_network_bandwidth():
    ring = Ring(16, nodes=2, link_bandwidth=400.0, network_bandwidth=50.0)
    assert ring.time_s("all_to_all", 100) == 50 / 50
    assert ring._replace(members=8, nodes=1).time_s("all_to_all", 800) == 700 / 400


def test_learned_routing_is_slower_and_fuller():
    balanced, padded, learned = (
        estimate(runtime__routing=each) for each in ("balanced", "padded", "learned")
    )
    load = busiest_load(2 * 4096, 8, 2, 8)
    assert 1.05 < load < 1.1 < 1.4 < busiest_load(8 * 4096, 128, 8, 32) < 1.6
    assert busiest_load(8 * 4096, 128, 8, 32, has_bias=True) < 1.2
    flops = [op(each, "experts.down").flops for each in (balanced, padded, learned)]
    assert flops == pytest.approx([flops[0], flops[0], load * flops[0]], rel=1e-3)
    assert learned.step_time_s / balanced.step_time_s == pytest.approx(1.04, abs=0.015)  # published
    fuller = learned.stages[1].activation_bytes / balanced.stages[1].activation_bytes
    assert 1 < fuller < 1 + (load - 1) / 2  # not the same rank in every layer


def fine_grained(**keys):
    config = {"model_type": "deepseek_v3", "num_hidden_layers": 8, "first_k_dense_replace": 0}
    parallel = {"pipeline": 2, "data": 64, "expert": 64, "zero": 1}
    return with_keys(mixtral_8x7b(model__huggingface=config, parallel=parallel), **keys)


def test_deepep_sends_a_token_once_to_each_node():
    plain, gathered, deepep = (
        op(pipesim.estimate(fine_grained(runtime__expert_dispatch=each)), "dispatch").time_s
        for each in ("all-to-all", "all-gather", "deepep")
    )
    assert 0.3 < deepep / plain < 0.5  # its eight experts are on at most four nodes
    # Eight experts a token, or eight nodes that each take all tokens: a port carries as much.
    assert gathered == pytest.approx(plain, rel=0.2)


@pytest.mark.parametrize("samples", [1, 4])
def test_megatron_gains_nothing_by_looping_over_its_experts(samples):
    keys = {"batch__micro_batch_size": samples, "runtime__framework": "megatron"}
    grouped, looped = (
        pipesim.estimate(fine_grained(runtime__grouped_gemm=each, parallel__expert=16, **keys))
        for each in (True, False)
    )
    assert looped.step_time_s > grouped.step_time_s


def test_many_small_experts_need_a_grouped_gemm():
    """With 32 rows for each of 64 experts, launching a matmul takes as long as running it."""
    grouped, looped = (
        pipesim.estimate(
            fine_grained(
                parallel__expert=4,
                batch__seq=256,
                runtime={"framework": "pytorch", "grouped_gemm": each},
            )
        )
        for each in (True, False)
    )
    assert op(looped, "experts.down").flops == pytest.approx(op(grouped, "experts.down").flops)
    assert looped.stages[0].forward_s > 1.1 * grouped.stages[0].forward_s


def test_only_neighbours_of_two_micro_batches_pair():
    row = [(Kind.F, 0), (Kind.F, 1), (Kind.B, 0), (Kind.F, 2), (Kind.I, 1), (Kind.W, 1)]
    row += [(Kind.F, 3), (Kind.B, 3)]
    first, second = pairs(Schedule.from_rows([[Action(0, *each) for each in row]] * 2))
    assert (first.tolist(), second.tolist()) == ([1, 3, 9, 11], [2, 4, 10, 12])


@pytest.mark.parametrize(
    ("schedule", "by_default"),
    [("interleaved-1f1b", False), ("dualpipe", True), ("dualpipe-v", True)],
)
def test_paired_passes_hide_the_all_to_all(schedule, by_default):
    scenario = fine_grained(pipeline__schedule=schedule)
    usual, exposed, hidden = (
        pipesim.estimate(with_keys(scenario, **keys)).step_time_s
        for keys in (
            {},
            {"runtime__overlap": ["data", "pipeline"]},
            {"runtime__overlap": ["data", "pipeline", "expert"]},
        )
    )
    assert 0.5 * exposed < hidden < 0.85 * exposed
    assert usual == (hidden if by_default else exposed)


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [{}, {"runtime__overlap": True}])
def test_the_plan_is_the_best_whether_or_not_traffic_is_hidden(overlap):
    scenario = fine_grained(model__huggingface__num_hidden_layers=4, batch__batches_per_step=8)
    scenario = with_keys(scenario, training__recompute="none", **overlap)
    result = pipesim.plan(scenario, top=1, workers=1)
    others = [
        pipesim.estimate(with_keys(scenario, pipeline__schedule=name))
        for name in ("1f1b", "zb-h1", "interleaved-1f1b", "zb-v", "dualpipe", "dualpipe-v")
    ]
    assert result.optimal
    assert result.lower_bound_s <= result.plans[0].step_time_s
    assert result.plans[0].step_time_s <= min(each.step_time_s for each in others if each.fits)


def test_a_short_micro_batch_hides_only_its_own_traffic():
    batch = {"seq": 4096, "micro_batch_size": 16, "global_size": 8 * (16 * 7 + 1)}
    slow = {"hardware__devices_per_node": 1, "hardware__network": "10 Gb/s"}
    exposed_s, hidden_s = (
        pipesim.estimate(
            mixtral_8x7b(batch=batch, runtime__overlap=overlap, **slow)
        ).setup.program.workload.duration_s
        for overlap in ([], ["expert"])
    )
    assert (hidden_s <= exposed_s).all()
    assert hidden_s.sum() < exposed_s.sum()


def test_no_cuda_graph_removes_the_wait_for_the_counts():
    def wait_s(**keys):
        dropless, padded = (
            op(pipesim.estimate(fine_grained(runtime__routing=each, **keys)), "tokens_per_expert")
            for each in ("balanced", "padded")
        )
        return dropless.time_s - padded.time_s

    assert wait_s(runtime__cuda_graphs=True) == pytest.approx(wait_s())
    assert 1e-4 < wait_s() / 8 < wait_s(parallel__expert=4) / 8  # more experts to launch for


def test_cuda_graphs_help_small_experts_more_than_large_ones():
    def gain(scenario):
        eager, captured = (
            pipesim.estimate(with_keys(scenario, runtime__cuda_graphs=each)).step_time_s
            for each in (False, True)
        )
        return eager / captured

    small = {"model_type": "qwen3_moe", "num_hidden_layers": 48}
    keys = {"model__matmul_dtype": "fp8", "hardware__device": "gb200"}
    assert gain(mixtral_8x7b(model__huggingface=small, **keys)) > 1.2 > gain(mixtral_8x7b(**keys))
