import pytest
from real_frameworks.oracle import (
    ADAMW,
    CLIPPED,
    GPT2,
    LLAMA,
    REPLICATED,
    TIED_LLAMA,
    TOLERANCES,
    assert_trains_as_verified,
    scenario_for,
    update_errors,
)
from scenario_kit import with_keys

pytestmark = pytest.mark.frameworks

INTERLEAVED = {"pipeline__schedule": "interleaved-1f1b"}
CASES = {
    "tie": {},
    "uneven split, untied, exact GELU": {
        "model__transformer": GPT2 | {"tied": False, "activation": "gelu"},
        "pipeline__split": [3, 1],
    },
    "ends on their own ranks, clipped": CLIPPED
    | {"parallel__pipeline": 3, "pipeline__split": [0, 4, 0]},
    "interleaved, clipped": INTERLEAVED | CLIPPED,
    "interleaved without overlap": INTERLEAVED
    | {"parallel__pipeline": 3, "batch__batches_per_step": 3, "runtime__overlap": False}
    | {"pipeline__split": [0, 1, 1, 1, 1, 0]},
    "replicas": REPLICATED,
    "a generic scenario's loss by token": REPLICATED | {"runtime": {}},
    "SGD with decay": {"training__weight_decay": 0.5},
    "AdamW": ADAMW,
    "ZeRO 1, overlapped": ADAMW
    | REPLICATED
    | {"parallel__zero": 1, "training__clip_grad_norm": 0.05, "runtime__overlap": True},
    "tensor parallelism": CLIPPED | {"parallel__tensor": 2},
    "tensor parallelism of grouped queries": TIED_LLAMA | {"parallel__tensor": 2},
    "full recompute": {"training__recompute": "full"},
    "selective recompute": {"training__recompute": "selective"},
    "Qwen2 on one rank": {"model__transformer": LLAMA | {"family": "qwen2"}, "parallel": {}},
    "linear rope": {
        "model__transformer": LLAMA | {"rope_scaling": {"kind": "linear", "factor": 3}}
    },
    "llama3 rope": {
        "model__transformer": LLAMA
        | {"rope_theta": 5e5, "rope_scaling": {"kind": "llama3", "factor": 8}}
    },
    "bf16": {"model__dtype": "bf16"},
    "fp16": {"model__dtype": "fp16", "training__loss_scale": 128},
}


@pytest.mark.parametrize("name", CASES)
def test_the_export_trains_to_the_verified_weights(tmp_path, name):
    assert_trains_as_verified("megatron", tmp_path, **CASES[name])


@pytest.mark.parametrize(
    "other", [{"runtime.tie_gradient": "none"}, {"runtime.decayed_weights": "all"}]
)
def test_another_prediction_does_not_match(tmp_path, other):
    scenario = scenario_for("megatron", training__weight_decay=0.5)
    errors, _ = update_errors("megatron", tmp_path, scenario, other)
    assert max(errors.values()) > 10 * TOLERANCES["fp32"]


@pytest.mark.parametrize(("switch", "matches"), [("global", True), ("local", False)])
def test_mixtral_on_two_expert_ranks_trains_to_the_verified_weights(tmp_path, switch, matches):
    llama = scenario_for("megatron", **TIED_LLAMA, **REPLICATED)
    sizes = {"family": "mixtral", "experts": 4, "rope_theta": 1e4, "norm_epsilon": 1e-6}
    mixtral = with_keys(
        llama,
        model__transformer=llama["model"]["transformer"] | sizes,
        parallel__expert=2,
        runtime__expert_gradient=switch,
    )
    trainer = "megatron_core:train_with_expert_ranks"
    errors, _ = update_errors("megatron", tmp_path, mixtral, trainer=trainer, stand_in=llama)
    assert any("local_experts" in name for name in errors)
    assert (max(errors.values()) < TOLERANCES["fp32"]) == matches, max(errors.values())
