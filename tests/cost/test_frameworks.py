"""What each framework holds and launches, and what stands in where none is named."""

import json
import random

import pytest
from pytest import approx
from scenario_kit import with_keys

import pipesim
from pipesim.report import summary

GIB = 2**30
HIDDEN, SEQ, VOCAB = 4096, 4096, 128256
LOGITS_BYTES, HIDDEN_BYTES = 2 * SEQ * VOCAB, 2 * SEQ * HIDDEN


def llama(framework, **keys):
    sizes = {"family": "llama", "layers": 16, "hidden": HIDDEN, "heads": 32, "kv_heads": 8}
    scenario = {
        "model": {"transformer": sizes | {"ffn": 14336, "vocab": VOCAB}, "dtype": "bf16"},
        "batch": {"batches_per_step": 8, "seq": SEQ},
        "hardware": {"device": "h100-sxm", "network": "3200 Gb/s"},
        "parallel": {"pipeline": 2},
        "training": {"optimizer": "adamw"},
        "runtime": {"framework": framework},
    }
    return pipesim.estimate(with_keys(scenario, **keys))


def peaks(estimate):
    return [device.peak_memory_bytes for device in estimate.devices]


def test_pytorchs_last_stage_keeps_every_output_and_then_joins_them():
    few, many = (peaks(llama("pytorch", batch__batches_per_step=m)) for m in (32, 64))
    assert many[1] - few[1] == 32 * (2 * LOGITS_BYTES + HIDDEN_BYTES)


def test_pytorchs_stages_hold_a_receive_buffer_for_every_micro_batch():
    keys = {"runtime__return_outputs": False, "parallel__pipeline": 4}
    few, many = (peaks(llama("pytorch", batch__batches_per_step=m, **keys)) for m in (8, 16))
    growth = [
        (later - earlier) / (8 * HIDDEN_BYTES) for earlier, later in zip(few, many, strict=True)
    ]
    assert growth == [1, 2, 2, 1]


@pytest.mark.parametrize(
    ("micro_batches", "reserved_gib"), [(2, 40.3), (4, 42.3), (8, 48.3), (16, 65.5)]
)
def test_a_reported_fsdp_pipeline_reserved_a_little_more_than_its_peak(micro_batches, reserved_gib):
    """The figures are those of https://github.com/pytorch/pytorch/issues/159251."""
    training = {"recompute": "full", "master_weights": True}
    parallel = {"pipeline": 2, "data": 2, "zero": 3}
    found = llama(
        "pytorch", training=training, parallel=parallel, batch__batches_per_step=micro_batches
    )
    for peak, reserved in zip(peaks(found), (36, reserved_gib), strict=True):
        assert 0.75 * reserved < peak / GIB < 1.03 * reserved


@pytest.mark.parametrize("framework", ["pytorch", "generic"])
@pytest.mark.parametrize("zero", [2, 3])
def test_fsdp_under_a_pipeline_keeps_whole_weights_and_gradients(framework, zero):
    plain, sharded = (
        llama(framework, parallel={"pipeline": 2, "data": 8, "zero": each}) for each in (0, zero)
    )
    whole, held = (each.devices[0].memory.bytes_by_kind for each in (plain, sharded))
    assert held["weights"].max() >= whole["weights"].max()
    assert held["gradients"].max() == whole["gradients"].max()
    assert held["optimizer_state"].max() == whole["optimizer_state"].max() // 8
    assert not any(op.op == "collective" for op in sharded.by_op)  # once a step, not once a pass


def test_deepspeed_shards_the_optimizer_of_a_bf16_pipeline_only():
    def cost(dtype, zero):
        parallel = {"pipeline": 2, "data": 8, "zero": zero}
        found = llama("deepspeed", parallel=parallel, model__dtype=dtype)
        return found.peak_memory_bytes, found.step_time_s

    assert cost("bf16", 0) == cost("bf16", 1)
    assert cost("fp16", 0)[0] > 1.5 * cost("fp16", 1)[0]


@pytest.mark.parametrize("device", ["a100-80gb", "h100-sxm", "b200"])
def test_megatrons_default_loss_keeps_an_fp32_softmax_on_every_chip(device):
    default, fused = (
        llama("megatron", hardware__device=device, **keys).stages[1].activation_bytes
        for keys in ({}, {"runtime__cross_entropy": "fused"})
    )
    assert default - fused == approx(2 * LOGITS_BYTES - LOGITS_BYTES, rel=0.01)


@pytest.mark.parametrize("framework", ["pytorch", "megatron", "deepspeed"])
def test_each_leaner_loss_holds_less(framework):
    keys = {"batch__micro_batch_size": 4, "training__recompute": "full"}
    keys |= {"parallel__pipeline": 1, "parallel__data": 8, "parallel__zero": 1}
    unfused, fused, chunked = (
        llama(framework, runtime__cross_entropy=each, **keys)
        for each in ("unfused", "fused", "chunked")
    )
    assert unfused.peak_memory_bytes > fused.peak_memory_bytes > chunked.peak_memory_bytes
    assert fused.step_time_s < chunked.step_time_s == approx(unfused.step_time_s, rel=0.02)
    assert chunked.mfu * chunked.step_time_s == approx(fused.mfu * fused.step_time_s)


def test_a_chunked_loss_needs_a_linear_head():
    layers = [{"name": "a", "op": "linear", "width": 8}, {"name": "b", "op": "relu"}]
    scenario = {
        "model": {"inputs": {"x": {"shape": [8]}}, "layers": layers},
        "batch": {"batches_per_step": 1},
        "hardware": {"device": "h100-sxm"},
        "training": {"optimizer": "sgd"},
        "runtime": {"cross_entropy": "chunked"},
    }
    with pytest.raises(pipesim.ScenarioError, match="linear layer"):
        pipesim.estimate(scenario)


def test_with_no_framework_a_transformer_costs_what_it_does_under_megatron():
    generic, megatron = (llama(each, runtime__overlap=False) for each in ("generic", "megatron"))
    assert (generic.step_time_s, peaks(generic)) == (megatron.step_time_s, peaks(megatron))
    assert "Megatron" in generic.notes[0]
    assert not megatron.notes


def test_with_no_framework_any_other_model_costs_what_it_does_under_pytorch():
    generic, pytorch = (
        pipesim.estimate(
            pipesim.load("recsys", keys | {"hardware": {"device": "h100-sxm"}, "pipeline": {}})
        )
        for keys in ({}, {"runtime.framework": "pytorch"})
    )
    assert generic.step_time_s == pytorch.step_time_s


@pytest.mark.parametrize("framework", ["paddle", "pytorch", "megatron"])
def test_an_ipu_never_gets_a_gpus_costs(framework):
    found, popart = (
        pipesim.estimate(pipesim.load("weight_sharing", {"runtime.framework": each}))
        for each in (framework, "popart")
    )
    assert found.stages == popart.stages


def test_paddle_on_an_ipu_has_poparts_limits():
    def warnings(**keys):
        keys |= {"runtime.framework": "paddle"}
        return pipesim.estimate(pipesim.load("weight_sharing", keys)).warnings

    assert not warnings()
    assert "PopART" in warnings(**{"pipeline.stages.2.device": 2})[0]


def test_a_resolved_scenario_follows_a_change_of_framework():
    resolved = llama("pytorch").scenario
    changed = pipesim.estimate(pipesim.load(resolved, {"runtime.framework": "megatron"}))
    assert changed.scenario.runtime == llama("megatron").scenario.runtime
    assert peaks(changed) == peaks(llama("megatron"))


def test_the_scenario_in_json_shows_every_default_and_freezes_none():
    shown = json.loads(llama("pytorch").to_json())["scenario"]
    assert (shown["runtime"]["tie_gradient"], shown["training"]["master_weights"]) == (
        "none",
        False,
    )
    changed = pipesim.estimate(pipesim.load(shown, {"runtime.framework": "megatron"}))
    assert peaks(changed) == peaks(llama("megatron"))
    shown["runtime"]["tie_gradient"] = "mean"
    assert pipesim.load(shown).runtime.given() == {"framework": "pytorch", "tie_gradient": "mean"}


@pytest.mark.parametrize("change", [{"hidden": 2048}, {"family": "gpt2"}])
def test_a_resolved_scenario_follows_a_change_to_the_model(change):
    sizes = {"family": "llama", "layers": 2, "hidden": 1024, "heads": 8}
    resolved = llama("generic", model__transformer=sizes).scenario
    keys = {f"model.transformer.{key}": value for key, value in change.items()}
    fresh = llama("generic", model__transformer=sizes | change)
    assert pipesim.estimate(pipesim.load(resolved, keys)).parameters == fresh.parameters


def test_advice_names_no_schedule_with_more_stages_than_blocks():
    found = llama(
        "pytorch", model__transformer__layers=4, model__transformer__vocab=512, parallel__pipeline=4
    )
    advice = " ".join(fact.text for fact in summary.advice(found))
    assert "zb-h1" in advice and "interleaved" not in advice and "zb-v" not in advice


@pytest.mark.parametrize("seed", range(60))
def test_a_faster_chip_is_never_slower(seed):
    pick = random.Random(seed).choice
    hidden, tensor = pick([256, 1024, 2048, 4096, 8192]), pick([1, 2, 8])
    sizes = {"family": pick(["gpt2", "llama"]), "layers": 8, "hidden": hidden, "heads": 8}
    keys = {
        "model__transformer": sizes | {"vocab": pick([32000, 50257])},
        "batch": {"batches_per_step": 8, "seq": pick([128, 1024, 4096])},
        "parallel": {"pipeline": pick([1, 2, 4]), "tensor": tensor, "data": pick([1, 4])},
        "parallel__sequence": pick([False, tensor > 1]),
        "training__recompute": pick(["none", "full"]),
        "model__dtype": pick(["bf16", "fp16", "fp32"]),
    }
    framework = pick(["generic", "pytorch", "megatron", "deepspeed"])
    times_s = [
        llama(framework, hardware={"device": chip}, **keys).step_time_s
        for chip in ("a100-80gb", "h100-sxm", "h200", "b200")
    ]
    assert times_s == sorted(times_s, reverse=True)
