import pytest
from real_frameworks.oracle import (
    ADAMW,
    BRANCHED,
    CLIPPED,
    GPT2,
    LLAMA,
    REPLICATED,
    TOLERANCES,
    assert_infers_as_transformers_does,
    assert_trains_as_verified,
    scenario_for,
    update_errors,
)

pytestmark = pytest.mark.frameworks

CLIPPED_ADAMW = ADAMW | {"training__clip_grad_norm": 0.05}
CASES = {
    "tie": {},
    "uneven split, untied": {"model__transformer": LLAMA, "pipeline__split": [3, 1]},
    "shared blocks": {"model__transformer": LLAMA | {"distinct_blocks": 2}},
    "skip tensors": BRANCHED | {"training__recompute": "full"},
    "first-stage clipping": CLIPPED | REPLICATED,
    "global clipping": CLIPPED | {"runtime__clip_norm": "global", "parallel__pipeline": 3},
    "a generic scenario's loss by token": REPLICATED | {"runtime": {}},
    "AdamW, sparing the norms": ADAMW | {"runtime__decayed_weights": "matrices"},
    "ZeRO 1": CLIPPED_ADAMW | REPLICATED | {"parallel__zero": 1},
    "ZeRO 1 with SGD": CLIPPED | REPLICATED | {"parallel__zero": 1},
    "ZeRO 2": CLIPPED | REPLICATED | {"parallel__zero": 2, "parallel__pipeline": 1},
    "ZeRO 3, recomputed": CLIPPED_ADAMW
    | {"parallel": {"data": 2, "zero": 3}, "training__recompute": "full"},
    "ZeRO 3 with tensor parallelism": CLIPPED | {"parallel": {"data": 2, "tensor": 2, "zero": 3}},
    "tensor parallelism": CLIPPED | {"parallel__tensor": 2},
    "tensor parallelism, clipped globally": CLIPPED | {"parallel__tensor": 2, "runtime": {}},
    "full recompute": {"training__recompute": "full"},
    "selective recompute": {"training__recompute": "selective", "runtime__attention": "unfused"},
    "frozen weights": {"model__frozen": ["embed*", "block.1.ffn.up"]},
    "a frozen stage": CLIPPED
    | REPLICATED
    | {
        "model": {"transformer": LLAMA, "frozen": ["embed"]},
        "pipeline__split": [0, 4],
        "parallel__zero": 1,
    },
    "BERT": {"model__transformer": GPT2 | {"family": "bert"}},
    "bf16": CLIPPED | REPLICATED | {"model__dtype": "bf16"},
    "fp16": {"model__dtype": "fp16"},
    "fp16, clipped": CLIPPED | REPLICATED | {"model__dtype": "fp16", "training__loss_scale": 128},
}


@pytest.mark.parametrize("name", CASES)
def test_the_export_trains_to_the_verified_weights(tmp_path, name):
    assert_trains_as_verified("deepspeed", tmp_path, **CASES[name])


def test_its_fp32_clipping_is_not_the_global_one(tmp_path):
    scenario, other = scenario_for("deepspeed", **CLIPPED), {"runtime.clip_norm": "global"}
    errors, _ = update_errors("deepspeed", tmp_path, scenario, other)
    assert max(errors.values()) > 10 * TOLERANCES["fp32"]


@pytest.mark.parametrize("parallel", [{"pipeline": 2, "tensor": 2}, {"data": 2, "zero": 3}])
def test_an_export_for_inference_gives_the_models_outputs(tmp_path, parallel):
    assert_infers_as_transformers_does("deepspeed", tmp_path, parallel=parallel)


def test_layer_specs_of_ones_own_are_tied_recomputed_and_frozen(tmp_path):
    layers = [{"name": "embed", "op": "embedding", "weight": "table", "vocab": 24, "width": 16}]
    layers += [{"name": name, "op": "linear", "width": 16} for name in "abc"]
    layers += [{"name": "head", "op": "linear", "weight": "table", "bias": False}]
    inputs = {"tokens": {"shape": [8], "dtype": "int"}}
    model = {"inputs": inputs, "layers": layers, "frozen": ["b.bias"]}
    scenario = scenario_for("deepspeed", model=model, training__recompute="full")
    trainer = "exported_job:train_in_layer_specs"
    errors, _ = update_errors("deepspeed", tmp_path, scenario, trainer=trainer)
    assert all(error < TOLERANCES["fp32"] for error in errors.values())
