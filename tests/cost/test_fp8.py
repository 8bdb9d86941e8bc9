"""What fp8 gains in time and memory, by recipe, and where it is refused."""

import pytest
from scenario_kit import with_keys

import pipesim
from pipesim.hardware.device import find_device
from pipesim.hardware.kernels import kernel_s
from pipesim.hardware.quantization import quantized_matmul
from pipesim.ops.matmul import matmul_kernel


def llama(hidden=8192, **keys):
    sizes = {"family": "llama", "layers": 2, "hidden": hidden, "heads": hidden // 128}
    scenario = {
        "model": {"transformer": sizes | {"ffn": 4 * hidden, "vocab": 4096}, "dtype": "bf16"},
        "batch": {"batches_per_step": 2, "seq": 8192},
        "hardware": {"device": "h100-sxm"},
        "training": {"optimizer": "adamw"},
        "runtime": {"framework": "megatron"},
    }
    return pipesim.estimate(with_keys(scenario, **keys))


def in_fp8(hidden=8192, **keys):
    return llama(hidden, model__matmul_dtype="fp8", **keys)


def op_s(result, name):
    return next(each.time_s for each in result.setup.layout.by_op() if each.name == name)


def speedup(hidden=8192, **keys):
    name = "block.ffn.down"
    return op_s(llama(hidden, **keys), name) / op_s(in_fp8(hidden, **keys), name)


def test_casts_take_more_of_the_gain_from_a_small_layer():
    assert 2 > speedup(8192) > 1.4 > speedup(1024)


def test_the_head_stays_in_16_bits():
    wide, narrow = llama().setup.layout.by_op(), in_fp8().setup.layout.by_op()
    heads = [[op.time_s for op in ops if op.name.startswith("head")] for ops in (wide, narrow)]
    assert heads[0] == heads[1] != []


def test_mfu_counts_the_same_flops():
    wide, narrow = llama(), in_fp8()
    assert narrow.mfu * narrow.step_time_s == pytest.approx(wide.mfu * wide.step_time_s)


def test_uncompiled_casts_take_most_of_the_gain():
    eager, compiled = (
        speedup(4096, runtime__framework="pytorch", runtime__compile=each) for each in (False, True)
    )
    assert eager < 1.1 < compiled


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "mxfp8"])
def test_finer_scales_cost_a_little(recipe):
    plain, fine = (
        in_fp8(hardware__device="b200", runtime__fp8_recipe=each).step_time_s
        for each in ("tensorwise", recipe)
    )
    assert 1 < fine / plain < 1.12


def test_transformer_engine_saves_a_byte_for_each_input_but_attentions_result():
    saved = [each().stages[0].activation_bytes for each in (llama, in_fp8)]
    assert saved[0] - saved[1] == 2 * 8192 * (8192 + 8192 + 4 * 8192)


def test_a_recomputed_norm_frees_nothing_between_an_adapters_matmuls():
    def freed_bytes(rank):
        norms = {"training__recompute": "selective", "training__recompute_modules": ["layernorm"]}
        kept, repeated = (in_fp8(model__lora={"rank": rank}, **keys) for keys in ({}, norms))
        return kept.stages[0].activation_bytes - repeated.stages[0].activation_bytes

    assert freed_bytes(16) == freed_bytes(64) > 0


def test_sequence_ranks_gather_their_tokens_in_fp8():
    keys = {"parallel": {"tensor": 8, "sequence": True}, "runtime__overlap": False}
    name = "block.ffn.input"
    assert op_s(in_fp8(**keys), name) < 0.8 * op_s(llama(**keys), name)


def test_a_decoding_matmul_goes_with_its_weights_bytes():
    b200, kernel = find_device("b200", ""), matmul_kernel(1, 8, 65536, 16384, "bf16")
    fp8_s, fp4_s = (kernel_s(quantized_matmul(kernel, each), b200) for each in ("fp8", "fp4"))
    assert fp8_s / kernel_s(kernel, b200) == pytest.approx(0.5, abs=0.03)
    assert fp4_s / kernel_s(kernel, b200) == pytest.approx(0.28, abs=0.03)


@pytest.mark.parametrize(
    ("keys", "key", "words"),
    [
        ({"hardware__device": "a100-80gb"}, "model.matmul_dtype", "a100-80gb has no rate"),
        ({"runtime__fp8_recipe": "mxfp8"}, "runtime.fp8_recipe", "h100-sxm cannot run"),
        (
            {"hardware__device": "l40s", "runtime__fp8_recipe": "blockwise"},
            "runtime.fp8_recipe",
            "Use tensorwise or rowwise",
        ),
        ({"model__matmul_dtype": "fp4"}, "model.matmul_dtype", "serving only"),
        ({"model__matmul_dtype": "fp16"}, "model.matmul_dtype", "the model is in bf16"),
    ],
)
def test_what_a_device_cannot_run_is_refused(keys, key, words):
    with pytest.raises(pipesim.ScenarioError, match=words) as refusal:
        llama(**{"model__matmul_dtype": "fp8"} | keys)
    assert refusal.value.key == key


def test_an_input_that_is_computed_again_leaves_no_fp8_copy():
    plain = in_fp8().stages[0].activation_bytes
    again = in_fp8(training__recompute="selective", training__recompute_modules=["layernorm"])
    assert plain - again.stages[0].activation_bytes >= 2 * 2 * 8192 * 8192


@pytest.mark.parametrize(("recipe", "share"), [("tensorwise", 0.5), ("rowwise", 1)])
def test_zero_gathers_weights_in_fp8_if_their_scales_allow(recipe, share):
    keys = {"parallel": {"data": 8, "zero": 3}, "runtime__gradient_dtype": "bf16"}
    wide, narrow = (
        next(op.moved_bytes for op in each.setup.layout.by_op() if op.name == "block.zero")
        for each in (llama(**keys), in_fp8(runtime__fp8_recipe=recipe, **keys))
    )
    assert narrow / wide == pytest.approx((2 * share + 1) / 3, rel=0.03)  # two gathers, a scatter
