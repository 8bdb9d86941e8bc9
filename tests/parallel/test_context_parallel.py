"""Context ranks and ZeRO groups: the numbers, the costs and the layouts that cannot be."""

import numpy as np
import pytest
from scenario_kit import inference, tiny_lm, with_keys

import pipesim
from pipesim.ops.attention import Attention
from pipesim.ops.base import Context
from pipesim.ops.ring_attention import RingAttention, own_tokens

SEQ, RANKS = 12, 3


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"causal": False},
        {"window": 3},
        {"chunk": 5},
        {"has_sinks": True},
        {"dropout": 0.3},
        {"dropout": 0.3, "causal": False},
    ],
    ids=str,
)
def test_the_ring_computes_what_one_device_does(variant):
    core, rng = Attention(4, 2, **variant), np.random.default_rng(0)
    q, k, v, gradient = (rng.normal(size=(2, SEQ, width)) for width in (12, 6, 4, 8))
    weights, context = [rng.normal(size=4)] * core.has_sinks, Context(training=True)
    wanted = [True] * (3 + len(weights))
    result, saved = core.forward(context, q, k, v, *weights)
    gradients = core.backward(gradient, saved, wanted)

    def shards(whole):
        return [whole[:, own_tokens(SEQ, RANKS, rank).indices] for rank in range(RANKS)]

    ring = RingAttention("cp", RANKS, core)
    operands = [*map(shards, (q, k, v)), *([each] * RANKS for each in weights)]
    results, saved = zip(*ring.forward_in([context] * RANKS, *operands), strict=True)
    np.testing.assert_allclose(results, shards(result), atol=1e-12)
    found = list(zip(*ring.backward_group(shards(gradient), saved, wanted), strict=True))
    for parts, whole in zip(found, gradients, strict=True):
        if whole.ndim == 1:
            np.testing.assert_allclose(sum(parts), whole, atol=1e-12)
        else:
            np.testing.assert_allclose(parts, shards(whole), atol=1e-12)


def test_each_rank_has_as_many_causal_scores():
    scores = [(own_tokens(64, 4, rank).indices + 1).sum() for rank in range(4)]
    assert scores == [64 * 65 // 2 // 4] * 4


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
@pytest.mark.parametrize(
    "parallel",
    [
        {"context": 4},
        {"context": 2, "tensor": 2, "sequence": True, "data": 2, "zero": 1, "pipeline": 2},
        {"context": 2, "tensor": 2, "data": 4, "shard": 2, "zero": 3},
    ],
    ids=str,
)
def test_a_step_is_that_of_one_device(family, parallel):
    scenario = tiny_lm(
        model__transformer__family=family,
        model__transformer__layers=2,
        model__dropout=0.1,
        batch__padding=0.3,
        batch__seq=8,
        batch__batches_per_step=2,
        parallel=parallel,
        training={"optimizer": "adamw", "clip_grad_norm": 0.1, "recompute": "selective"},
    )
    result = pipesim.verify(scenario)
    assert result.verdict == "pass", result.evidence


def test_inference_gives_the_tokens_back_in_order():
    alone = inference(tiny_lm(batch__seq=8))
    shared = with_keys(alone, parallel__context=2, parallel__tensor=2, parallel__data=2)
    wanted = pipesim.verify(with_keys(alone, parallel__data=2)).outputs["head"]
    np.testing.assert_allclose(pipesim.verify(shared).outputs["head"], wanted, atol=1e-6)
