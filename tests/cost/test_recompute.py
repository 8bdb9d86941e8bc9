"""What each kind of recompute repeats and keeps, and that it leaves the numbers alone."""

from typing import get_args

import pytest
from pytest import approx
from scenario_kit import tiny_lm, with_keys

import pipesim
from pipesim.model.recompute import Recompute
from pipesim.scenario.training import RecomputedModule

HIDDEN, KEYS, FFN, SEQ = 4096, 1024, 14336, 4096
SIZES = {"family": "llama", "layers": 2, "hidden": HIDDEN, "heads": 32, "kv_heads": 8, "ffn": FFN}
LLAMA = {
    "model": {"transformer": SIZES, "dtype": "bf16"},
    "batch": {"batches_per_step": 1, "seq": SEQ},
    "hardware": {"device": "h100-sxm"},
    "training": {"optimizer": "adamw"},
}
DEEPSEEK = {
    "model__transformer": {"family": "deepseek_v2", "layers": 2, "hidden": HIDDEN, "heads": 32},
    "runtime__routing": "balanced",
}
MODULES = get_args(RecomputedModule)


def block(**keys):
    """The last block's cost."""
    costs = pipesim.estimate(with_keys(LLAMA, **keys)).setup.layout.costs.layers
    return costs.of([each for each in costs.graph.layers if each.is_block][-1], 0)


def selective(*modules):
    return {"training__recompute": "selective", "training__recompute_modules": list(modules)}


def values_per_token(cost):
    return cost.saved_bytes / (2 * SEQ)


@pytest.mark.parametrize("framework", ["torchtitan", "generic"])
def test_selective_op_keeps_attention_and_every_second_matmul(framework):
    plain, cost = (
        block(runtime__framework=framework, training__recompute=each)
        for each in ("none", "selective-op")
    )
    # The input, the queries, the values, attention's result, the gate and the last projection.
    assert values_per_token(cost) == approx(4 * HIDDEN + KEYS + FFN, rel=0.01)
    repeated = sum(op.flops for op in cost.ops) - sum(op.flops for op in plain.ops)
    assert repeated == approx(2 * SEQ * HIDDEN * (KEYS + HIDDEN + FFN), rel=0.01)


@pytest.mark.parametrize(
    ("module", "model", "freed"),
    [
        ("layernorm", {}, 2 * HIDDEN),
        ("mlp", {}, 3 * FFN),
        ("moe_act", DEEPSEEK, 6 * 1408),
        ("mla_up_proj", DEEPSEEK, 32 * (192 + 192 + 128) - 64),
    ],
)
def test_a_module_frees_its_own_tensors(module, model, freed):
    plain, cost = block(**model), block(**model, **selective(module))
    assert values_per_token(plain) - values_per_token(cost) == approx(freed, rel=0.01)
    assert cost.forward_s == plain.forward_s
    assert plain.input_grad_s < cost.input_grad_s < plain.input_grad_s + plain.forward_s


def test_an_expert_layer_is_repeated_with_its_dispatch():
    keys = DEEPSEEK | {"parallel": {"data": 4, "expert": 4}}
    plain, act, whole = block(**keys), *(block(**keys, **selective(x)) for x in ("moe_act", "moe"))
    assert whole.dispatch_s[1] == approx(sum(plain.dispatch_s))
    assert whole.saved_bytes < act.saved_bytes < plain.saved_bytes


def test_a_module_that_a_block_lacks_changes_nothing():
    assert block(**selective("moe", "moe_act", "mla_up_proj"))[:4] == block()[:4]
    assert block(**DEEPSEEK, **selective("mlp"))[:4] == block(**DEEPSEEK)[:4]


def test_a_repeated_norm_leaves_no_fp8_copy():
    keys = {"model__matmul_dtype": "fp8"}
    freed_bytes = block(**keys).saved_bytes - block(**keys, **selective("layernorm")).saved_bytes
    assert freed_bytes == approx(2 * HIDDEN * SEQ, rel=0.01)


def test_a_tpu_keeps_only_what_matmuls_give():
    cost = block(hardware__device="tpu-v5p", training__recompute="selective")
    assert values_per_token(cost) == 3 * HIDDEN + 2 * KEYS + 2 * FFN


@pytest.mark.parametrize(
    "recompute",
    [{"training__recompute": "selective-op"}, selective(*MODULES), selective("moe_act", "mlp")],
    ids=["selective-op", "every module", "some modules"],
)
def test_a_partial_recompute_gives_the_same_numbers(recompute):
    sizes = {"family": "deepseek_v2", "layers": 2, "hidden": 16, "heads": 2, "vocab": 37}
    sizes |= {"q_lora_rank": 8, "kv_lora_rank": 8, "head_width": 8, "rope_width": 4, "ffn": 16}
    sizes |= {"value_width": 4, "experts": 4, "experts_per_token": 2, "expert_ffn": 8}
    scenario = tiny_lm(
        model__transformer=sizes | {"dense_layers": [0]},
        parallel={"tensor": 2, "sequence": True, "expert": 2},
        batch__seq=8,
        training__steps=1,
        **recompute,
    )
    assert pipesim.verify(scenario).verdict == "pass"
    setup = pipesim.estimate(scenario).setup
    graph, asked = setup.partition.graph, Recompute.of(setup.job.training)
    assert all(asked.nodes(graph, layer) for layer in graph.layers if layer.is_block)


def test_fresh_dropout_masks_are_caught_under_selective_op():
    keys = {"model__dropout": 0.1, "runtime__recompute_rng": "fresh", "training__steps": 1}
    result = pipesim.verify(tiny_lm(training__recompute="selective-op", **keys))
    assert result.cause == "recompute-rng-differs"
