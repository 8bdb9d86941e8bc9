"""Attention's generations, compiled kernels, CUDA graphs, power limits and the formats of state."""

from itertools import pairwise

import pytest
from pytest import approx
from scenario_kit import with_keys

import pipesim
from pipesim.hardware.device import find_device
from pipesim.hardware.kernels import kernel_s, throttled
from pipesim.ops.attention import Attention
from pipesim.ops.tensors import Spec

SIZES = {"family": "llama", "layers": 2, "hidden": 4096, "heads": 32, "ffn": 11008, "vocab": 32000}
LLAMA = {
    "model": {"transformer": SIZES, "dtype": "bf16"},
    "batch": {"batches_per_step": 2, "seq": 8192},
    "hardware": {"device": "h100-sxm"},
    "training": {"optimizer": "adamw"},
}
SMALL = {"model__transformer__hidden": 256, "model__transformer__heads": 4, "batch__seq": 128}
SMALL |= {"model__transformer__ffn": 512}


def estimate(**keys):
    return pipesim.estimate(with_keys(LLAMA, **keys))


def step_s(**keys):
    return estimate(**keys).step_time_s


def rate(device, generation="flash", width=128, seq=16384, window=0):
    """Of the forward pass, in FLOP/s."""
    op, qkv = Attention(32, 32, window=window), [Spec((4, seq, 32 * width), "bf16")] * 3
    (kernel,) = op.kernels(qkv, op.output(*qkv))
    return kernel.flops / kernel_s(kernel, find_device(device, ""), generation)


def test_older_kernels_gain_less_from_a_newer_chip():
    chips = ("a100-80gb", "h100-sxm", "b200")
    ampere, hopper, blackwell = (rate(each, "flash-2") / rate(each) for each in chips)
    assert ampere == 1
    assert 0.6 > hopper > 0.4 > blackwell > 0.2
    assert all(rate(each, "flash-1") < 0.75 * rate(each, "flash-2") for each in chips)


def test_the_softmax_bounds_narrow_heads_most_on_the_fastest_chip():
    chips = ("a100-80gb", "h100-sxm", "b200")
    ampere, hopper, blackwell = (rate(each, width=64) / rate(each) for each in chips)
    assert 1 > ampere > hopper > blackwell > 0.5


def test_a_head_runs_as_the_next_multiple_of_32():
    assert rate("h100-sxm", width=104) / 104 == approx(rate("h100-sxm") / 128)


def test_a_window_saves_time_at_a_lower_rate():
    windowed, whole = rate("h100-sxm", window=128), rate("h100-sxm")
    assert whole / 8 < windowed < whole / 4


@pytest.mark.parametrize("seq", [1024, 8192])
def test_a_wider_window_is_never_faster(seq):
    windows = [seq // each for each in (16, 8, 4, 2, 1)]
    scores = [Attention(32, 32, window=each).causal_scores(seq) for each in windows]
    times_s = [
        n / rate("h100-sxm", seq=seq, window=w) for n, w in zip(scores, windows, strict=True)
    ]
    assert times_s == sorted(times_s)


@pytest.mark.parametrize("generation", ["flash", "flash-2", "flash-1"])
def test_amds_newer_chip_is_faster_in_every_generation(generation):
    assert rate("mi355x", generation) > rate("mi325x", generation)


@pytest.mark.parametrize(
    ("framework", "attention"),
    [("megatron", "flash"), ("pytorch", "flash"), ("deepspeed", "unfused")],
)
def test_odd_heads_are_slower_than_wider_ones(framework, attention):
    keys = {"runtime": {"framework": framework, "attention": attention}}
    odd, even = (step_s(model__transformer__head_width=each, **keys) for each in (108, 112))
    assert odd > 1.05 * even


def test_torchtitan_defaults_to_the_best_kernel_and_its_flash_backend_is_the_second():
    def titan_s(**keys):
        return step_s(runtime__framework="torchtitan", **keys)

    flash_s = titan_s(runtime__attention="flash")
    assert titan_s() < flash_s == titan_s(runtime__attention="flash-2")
    assert step_s(runtime__attention="fused") == step_s()


@pytest.mark.parametrize("attention", ["flash", "flash-2", "flash-1"])
@pytest.mark.parametrize("sizes", [{}, SMALL], ids=["large", "small"])
def test_a_faster_chip_is_never_slower(attention, sizes):
    """A GB200 comes with a slower CPU of its own, so it joins in only for large kernels."""
    chips = ("a100-40gb", "a100-80gb", "h100-sxm", "h200", "b200", *["gb200"] * (not sizes))
    times_s = [step_s(hardware__device=x, runtime__attention=attention, **sizes) for x in chips]
    assert times_s == sorted(times_s, reverse=True)


@pytest.mark.parametrize("framework", ["pytorch", "torchtitan"])
def test_compiling_saves_time_and_memory_but_no_matmul(framework):
    eager, compiled = (
        estimate(runtime={"framework": framework, "compile": each}) for each in (False, True)
    )
    assert 0.7 * eager.step_time_s < compiled.step_time_s < 0.97 * eager.step_time_s
    assert compiled.stages[0].activation_bytes < 0.85 * eager.stages[0].activation_bytes


def test_cuda_graphs_help_only_where_the_host_is_the_limit():
    assert step_s(runtime__cuda_graphs=True, **SMALL) < 0.75 * step_s(**SMALL)
    assert step_s() >= step_s(runtime__cuda_graphs=True) > 0.97 * step_s()


def test_a_lower_power_limit_slows_matmuls_less_than_in_proportion():
    times_s = [
        step_s(hardware__device={"preset": "h100-sxm", "power": f"{watts} W"})
        for watts in (700, 500, 350)
    ]
    assert times_s[0] == step_s() < times_s[1] < times_s[2] < 2 * times_s[0]


@pytest.mark.parametrize("device", ["h100-sxm", "b200", {"preset": "b200", "power": "400 W"}])
def test_slower_other_kernels_never_shorten_a_throttled_layer(device):
    found, others_s = find_device(device, ""), [each / 10 for each in range(30)]
    times_s = [throttled(1 / (1 + other_s), found) + other_s for other_s in others_s]
    assert all(before <= after + 1e-12 for before, after in pairwise(times_s))


def test_a_tpu_does_not_throttle():
    assert throttled(1.0, find_device("tpu-v5p", "")) == 1 < throttled(1.0, find_device("b200", ""))


@pytest.mark.parametrize(
    ("runtime", "gradient", "state"),
    [({}, 4, 12), ({"gradient_dtype": "bf16"}, 2, 12), ({"moment_dtype": "bf16"}, 4, 8)],
)
def test_the_formats_of_gradients_and_moments_set_their_bytes(runtime, gradient, state):
    result = estimate(hardware__device="a100-80gb", runtime={"framework": "megatron", **runtime})
    held = result.devices[0].peak_by_kind_bytes
    assert held["gradients"] == gradient * result.parameters
    assert held["optimizer_state"] == state * result.parameters


def test_narrow_gradients_halve_their_traffic():
    def traffic_s(dtype):
        keys = {"runtime": {"overlap": False, "gradient_dtype": dtype}, "hardware__link": "10 GB/s"}
        return step_s(parallel__data=8, **keys) - step_s(**keys)

    assert traffic_s("bf16") == approx(traffic_s("fp32") / 2, rel=0.02)


def test_prefetched_weights_cost_the_same_on_any_network_that_keeps_up():
    def forward_s(network):
        keys = {"parallel": {"data": 16, "zero": 3}, "runtime__framework": "pytorch"}
        result = estimate(batch__micro_batch_size=8, hardware__network=network, **keys)
        costs = result.setup.layout.costs.layers
        return costs.of(costs.graph.layers[1], 0).forward_s

    assert forward_s("3200 Gb/s") == approx(forward_s("800 Gb/s"))
    assert forward_s("10 Gb/s") > 2 * forward_s("800 Gb/s")


def test_a_host_bound_backward_is_no_quicker_for_ending_in_the_loss():
    _, middle, last = estimate(
        parallel__pipeline=3, model__transformer__layers=6, pipeline__split=[2, 2, 2], **SMALL
    ).stages
    assert last.input_grad_s + last.weight_grad_s > middle.input_grad_s + middle.weight_grad_s
