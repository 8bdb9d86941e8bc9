import numpy as np
import pytest
from pytest import approx
from scenario_kit import tiny_lm, unit_costs, with_keys

import pipesim
from pipesim.cost.optimizer_step import straggling_s
from pipesim.hardware.cluster import Cluster, Ring
from pipesim.hardware.device import find_device
from pipesim.hardware.kernels import kernel_s
from pipesim.ops.base import Kernel
from pipesim.ops.matmul import matmul_kernel
from pipesim.program.costs import Phase
from pipesim.simulation.resolve import resolve

H100 = find_device("h100-sxm", "")
HIDDEN, SEQ, BLOCKS, VOCAB = 4096, 2048, 8, 51200


def gpt(**keys):
    sizes = {"family": "gpt2", "layers": BLOCKS, "hidden": HIDDEN, "heads": 32, "vocab": VOCAB}
    scenario = {
        "model": {"transformer": sizes, "dtype": "fp16"},
        "batch": {"batches_per_step": 8, "seq": SEQ},
        "hardware": {"device": "a100-80gb", "network": "800 Gb/s"},
        "training": {"optimizer": "adamw"},
    }
    return pipesim.estimate(with_keys(scenario, **keys))


def cluster(**keys):
    return Cluster.of(resolve(pipesim.load(tiny_lm(hardware__network="80 GB/s", **keys))).job)


def test_an_odd_vocabulary_is_much_slower_unless_the_framework_pads_it():
    odd, even = (kernel_s(matmul_kernel(1, 8192, n, 4096, "bf16"), H100) for n in (50257, 50304))
    assert odd / even == approx(30041 / 4211, rel=0.1)  # as measured
    odd, even = (
        gpt(model__transformer__vocab=n, runtime__framework="megatron") for n in (50257, 50304)
    )
    assert odd.step_time_s == even.step_time_s
    assert even.parameters - odd.parameters == 47 * HIDDEN


def test_no_unknown_kernel_format_or_collective_is_given_a_time():
    assert 1 < kernel_s(Kernel("elementwise", 67e12, 1, "fp32"), H100) < 1.3
    with pytest.raises(KeyError, match="fft"):
        kernel_s(Kernel("fft", 67e12, 1, "fp32"), H100)
    with pytest.raises(KeyError, match="fp7"):
        H100.peak_flops("fp7")
    with pytest.raises(KeyError, match="shuffle"):
        Ring(members=2).time_s("shuffle", 1024)


def test_a_preset_may_be_written_in_capitals():
    assert find_device({"preset": "H100-SXM"}, "") == H100


def test_a_ring_moves_the_textbook_volume():
    ring = Ring(members=8, bandwidth=100.0)
    assert ring.time_s("all_reduce", 800) == 2 * ring.time_s("all_gather", 800) == 14


def test_ranks_fill_nodes_and_share_the_network():
    efficiency = H100.tuning.network_efficiency
    four = cluster(parallel={"pipeline": 4, "tensor": 2, "data": 2})
    assert [four.between(rank, rank + 1).crosses_nodes for rank in range(3)] == [False, True, False]
    assert four.between(1, 2).bandwidth == approx(efficiency * 80e9 / 4)
    assert four.ring("dp", 0).nodes == four.ring("tp", 3).nodes == 1
    # Eight rings share a node's network, or one has it all.
    assert cluster(parallel={"tensor": 8, "data": 4}).ring("dp", 0).bandwidth == efficiency * 10e9
    assert cluster(parallel={"data": 32}).ring("dp", 0).bandwidth == efficiency * 80e9
    assert cluster(parallel={"tensor": 16}).ring("tp", 0).nodes == 2


def test_replicas_add_one_all_reduce_which_overlap_mostly_hides():
    alone, exposed = gpt(), gpt(parallel__data=16, runtime__overlap=False)
    wire_s = 2 * 15 / 16 * 2 * alone.parameters / 100e9
    lag_s = straggling_s(exposed.setup.layout.costs.layers, 0, alone.step_time_s)
    assert wire_s < exposed.step_time_s - alone.step_time_s - lag_s < 1.2 * wire_s
    hidden_s = gpt(parallel__data=16).step_time_s - alone.step_time_s - lag_s
    assert 0 < hidden_s < 0.4 * wire_s


def test_zero_3_gathers_for_both_passes_of_each_micro_batch():
    def traffic_s(zero):
        keys = {"parallel": {"data": 16, "zero": zero}, "runtime__overlap": False}
        return sum(op.time_s for op in gpt(**keys).by_op if op.op == "collective")

    assert traffic_s(1) == 0
    assert traffic_s(3) == approx(3 * traffic_s(2))


def test_deepspeeds_zero_1_gathers_on_top_of_a_whole_all_reduce():
    def traffic_s(framework, zero):
        keys = {"parallel": {"data": 16, "zero": zero}, "runtime__framework": framework}
        fast, slow = (gpt(**keys, hardware__network=f"{each} GB/s") for each in (2, 1))
        return slow.step_time_s - fast.step_time_s

    assert traffic_s("paddle", 1) == approx(traffic_s("paddle", 0), rel=0.01)
    assert traffic_s("deepspeed", 1) == approx(1.5 * traffic_s("deepspeed", 0), rel=0.01)


def test_a_sharded_optimizer_still_takes_time_under_pytorch():
    def update_s(data):
        costs = gpt(
            parallel={"data": data, "zero": 1}, runtime__framework="pytorch"
        ).setup.layout.costs
        return costs.phase_s(Phase("update", (0,)))

    assert update_s(8) == approx(update_s(4) / 2, rel=0.01) != 0


@pytest.mark.parametrize(
    ("keys", "fuses"),
    [({}, True), ({"parallel__tensor": 16}, False), ({"batch__seq": 8192}, False)],
)
def test_megatrons_softmax_is_fused_only_for_some_shapes(keys, fuses):
    def moved_bytes(framework, device="a100-80gb"):
        runtime = {"framework": framework, "attention": "unfused"}
        found = gpt(**keys, runtime=runtime, hardware__device=device)
        return sum(op.moved_bytes for op in found.by_op if op.op == "attention")

    assert moved_bytes("megatron") == moved_bytes("pytorch", "tpu-v4" if fuses else "a100-80gb")


@pytest.mark.parametrize("parallel", [{"data": 16, "zero": 3}, {"tensor": 16}])
def test_a_faster_network_always_helps_traffic_between_nodes(parallel):
    times_s = [
        gpt(parallel=parallel, hardware__network=f"{n} GB/s").step_time_s for n in (5, 25, 125)
    ]
    assert times_s[0] > times_s[1] > times_s[2]


@pytest.mark.parametrize("traffic", ["tensor", "data", "pipeline"])
def test_each_kind_of_overlap_helps(traffic):
    keys = {"parallel": {"pipeline": 2, "tensor": 4, "data": 4}, "runtime__framework": "megatron"}
    keys |= {"pipeline__schedule": "interleaved-1f1b"}
    overlapped, plain = (gpt(**keys, runtime__overlap=each) for each in ([traffic], False))
    assert overlapped.step_time_s < plain.step_time_s


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved-1f1b"])
def test_megatron_overlaps_pipeline_transfers_only_when_it_interleaves(schedule):
    keys = {"parallel": {"pipeline": 4}, "pipeline__schedule": schedule}
    default, on, off = (
        gpt(**keys, runtime={"framework": "megatron"} | stated).step_time_s
        for stated in ({}, {"overlap": ["pipeline"]}, {"overlap": False})
    )
    assert default == on
    assert (on == off) == (schedule == "1f1b")


def test_a_ties_reduction_crosses_the_link_between_its_holders():
    near, far = (gpt(parallel__pipeline=2, hardware__devices_per_node=n).ties[0] for n in (2, 1))
    assert near.copy_bytes == 2 * VOCAB * HIDDEN
    assert far.reduction_s == approx(near.copy_bytes / 100e9, rel=0.15)
    assert near.reduction_s < far.reduction_s / 2


def test_recompute_repeats_the_forward_of_blocks_and_leaves_the_model_flops_alone():
    keys = {"parallel__pipeline": 4, "runtime__attention": "unfused"}
    none, selective, full = (
        gpt(**keys, training__recompute=r) for r in ("none", "selective", "full")
    )
    assert none.step_time_s < selective.step_time_s < full.step_time_s
    added_s = full.stages[1].input_grad_s - none.stages[1].input_grad_s
    blocks_s = sum(op.forward_s for op in none.by_op if op.name.startswith("block"))
    assert added_s == approx(blocks_s / 4)
    assert full.mfu * full.step_time_s == approx(none.mfu * none.step_time_s)


def test_mfu_counts_the_whole_model_over_all_devices():
    found = gpt(parallel={"pipeline": 2, "tensor": 2, "data": 2})
    per_token = 6 * (12 * BLOCKS * HIDDEN + VOCAB) * HIDDEN + 6 * BLOCKS * SEQ * HIDDEN
    assert found.mfu == approx(found.tokens_per_s * per_token / (8 * 312e12), rel=0.005)


def test_the_host_bounds_a_small_model():
    one, four = (
        pipesim.estimate(tiny_lm(batch__micro_batch_size=size, runtime__framework="pytorch"))
        for size in (1, 4)
    )
    assert four.step_time_s == approx(one.step_time_s, rel=0.01)
    assert one.by_op[0].name == "waiting for launches"


def test_stages_may_run_on_different_devices():
    found = gpt(hardware__device=["h100-sxm", "v100", "h100-sxm", "h100-sxm"])
    assert found.stages[1].forward_s > 4 * found.stages[2].forward_s
    assert found.devices[1].capacity_bytes < found.devices[2].capacity_bytes / 2
    assert [each.device for each in found.validation] == ["h100-sxm", "v100"]


def test_an_ipu_waits_for_its_host_streams():
    streams = {op.name: op for op in pipesim.estimate("weight_sharing").by_op}["host streams"]
    assert streams.time_s == approx(2 * 10e-6 + 128 * (8 + 4 * 768) / (25e9 / 8))


@pytest.mark.parametrize(
    "source", ["gpt3_175b", "weight_sharing", tiny_lm(parallel={"data": 2, "zero": 3})]
)
def test_operators_add_up_to_the_stages(source):
    found = pipesim.estimate(source)
    for key in ("forward_s", "input_grad_s", "weight_grad_s"):
        ops_s, stages_s = ([getattr(x, key) for x in each] for each in (found.by_op, found.stages))
        assert np.sum(ops_s) == approx(np.sum(stages_s))
    assert sum(op.share for op in found.by_op) == approx(1)


def test_days_and_cost_of_a_token_budget():
    found = gpt(parallel={"tensor": 2, "data": 3}, training__tokens=1e9, hardware__price_per_hour=2)
    hours = 1e9 / (3 * 8 * SEQ) * found.step_time_s / 3600
    assert (found.days, found.cost) == approx((hours / 24, 6 * 2 * hours))


def test_an_unstated_network_gets_a_warning_only_when_it_is_crossed():
    assert not pipesim.estimate(tiny_lm(parallel__data=4)).warnings
    assert "hardware.network" in pipesim.estimate(tiny_lm(parallel__data=5)).warnings[0]


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        (tiny_lm(hardware__device="a100"), "'a100-40gb' or 'a100-80gb'"),
        (tiny_lm(hardware__device="h100-smx"), "'h100-sxm'"),
        (tiny_lm(hardware__device={"preset": "b200", "tuning": {"wave_los": 1}}), "'wave_loss'"),
        (tiny_lm(hardware__device={"memory": "1 GiB"}), "required"),
        (tiny_lm(parallel__tensor=3), "nearest that do: 1, 2"),
        (
            with_keys(pipesim.load("weight_sharing").stated(), parallel__tensor=2),
            "only a transformer",
        ),
        (unit_costs(2, 2, parallel__tensor=2), "needs a model"),
        (unit_costs(2, 2, hardware__device="h300"), "unknown device"),
    ],
)
def test_bad_input_gets_the_nearest_valid_choice(scenario, message):
    with pytest.raises(pipesim.ScenarioError, match=message):
        pipesim.estimate(scenario)
