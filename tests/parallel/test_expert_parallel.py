"""Experts spread over ranks compute what one device does, and impossible degrees are refused."""

import numpy as np
import pytest
from expert_kit import mixtral_8x7b, tiny_moe
from scenario_kit import inference, tiny_lm

import pipesim
from pipesim.ops import routing
from pipesim.ops.expert_parallel import Combine, Dispatch
from pipesim.ops.routing import RouterLinear
from pipesim.parity.simulated import miniature

LAYOUTS = {
    "over replicas": {"data": 2, "expert": 2},
    "with replicas of their own": {"data": 4, "expert": 2, "zero": 1},
    "replicated over tensor ranks": {"tensor": 2, "zero": 1},
    "over tensor ranks": {"tensor": 2, "expert": 2},
    "cut over replicas": {"data": 2, "expert_tensor": 2},
    "over context ranks": {"context": 2, "tensor": 2, "expert": 4},
    "under HSDP": {"data": 4, "shard": 2, "zero": 3, "expert": 2},
    "all at once": {"tensor": 2, "sequence": True, "context": 2, "data": 2, "zero": 2}
    | {"expert": 2, "expert_tensor": 2},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_it_trains_as_one_device_does(name):
    training = {"optimizer": "adamw", "clip_grad_norm": 0.05, "recompute": "full", "aux_loss": 0.1}
    result = pipesim.verify(tiny_moe(parallel=LAYOUTS[name] | {"pipeline": 2}, training=training))
    assert result.verdict == "pass", result.evidence


@pytest.mark.parametrize("family", ["gpt_oss", "llama4_text", "qwen2_moe"])
def test_biases_scaled_inputs_and_shared_experts_shard_too(family):
    parallel = {"tensor": 2, "data": 2, "expert": 2, "expert_tensor": 2}
    sizes = {"model__transformer__family": family, "model__transformer__experts_per_token": 2}
    sizes |= {"model__transformer__expert_ffn": 4, "model__transformer__shared_ffn": 6}
    assert pipesim.verify(tiny_moe(parallel=parallel, **sizes)).verdict == "pass"


def test_ranks_and_experts_that_get_no_token_are_no_fault():
    batch = {"batches_per_step": 1, "seq": 1}
    scenario = tiny_moe(batch=batch, parallel={"tensor": 2, "data": 2, "expert": 4})
    scenario["model"]["transformer"] |= {"experts": 16, "experts_per_token": 2}
    assert pipesim.verify(scenario).verdict == "pass"
    assert pipesim.verify(inference(scenario)).verdict == "pass"


def test_rows_reach_their_experts_in_order_and_come_back():
    counts = [np.array([1, 0, 2, 0]), np.array([1, 1, 0, 1])]
    rows = [np.array([[0.0], [2], [2.1]]), np.array([[0.5], [1.5], [3.5]])]
    arrived = [own for own, _ in Dispatch("etp_ep", 2, 1).forward_group(rows, counts)]
    assert [own.ravel().tolist() for own in arrived] == [[0, 0.5, 1.5], [2, 2.1, 3.5]]
    returned = [own for own, _ in Combine("etp_ep", 2, 1).forward_group(arrived, counts)]
    assert np.array_equal(returned, rows)


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        (tiny_moe(parallel={"data": 3, "expert": 3}), r"experts = 4. The nearest that do: 1\."),
        (tiny_moe(parallel={"data": 2, "expert": 4}), "data = 2. The nearest that do: 1, 2"),
        (tiny_moe(parallel={"data": 5, "expert_tensor": 5}), "an expert's width = 12"),
        (tiny_moe(model__transformer__experts_per_token=5), "4 experts to choose from"),
        (tiny_moe(model__transformer__expert_groups=3), "does not divide experts = 4"),
        (tiny_lm(parallel={"data": 2, "expert": 2}), "this model has none"),
        (tiny_lm(runtime={"routing": "padded"}), "this model has none"),
        (tiny_lm(training__aux_loss=0.1), "this model has none"),
        (tiny_lm(model__transformer__experts=4), "gpt2"),
    ],
)
def test_what_cannot_be_is_refused(scenario, message):
    with pytest.raises(pipesim.ScenarioError, match=message):
        pipesim.estimate(scenario)


def test_a_miniature_keeps_the_expert_axes_and_their_replicas():
    scenario = mixtral_8x7b(parallel__data=32, parallel__expert_tensor=2, training__aux_loss=0.01)
    small = miniature.runnable(pipesim.estimate(scenario).setup)
    parallel = small.job.parallel
    assert (parallel.expert, parallel.expert_tensor, small.job.expert_replicas) == (2, 2, 2)
    assert len(small.graph.block_kinds) <= 6


def test_strength_plants_the_faults_of_experts():
    scenario = tiny_moe(parallel={"data": 2, "expert": 2}, training__steps=1)
    planted = {each.fault: each for each in pipesim.verify(scenario, strength=True).strength}
    assert planted["expert-gradient-scaled"].caught
    assert planted["aux-loss-scaled"].caught


def test_a_token_that_changes_expert_by_rounding_is_no_fault(monkeypatch):
    """Two experts have the same logit for every token, but for noise that each run draws anew."""
    generator, exact = np.random.default_rng(0), RouterLinear.forward

    def nearly_tied(op, context, x, weight):
        logits, saved = exact(op, context, x, weight)
        logits[..., 1] = logits[..., 0] * generator.normal(1, 1e-14, logits.shape[:-1])
        return logits, saved

    monkeypatch.setattr(RouterLinear, "forward", nearly_tied)
    assert pipesim.verify(tiny_moe()).verdict == "pass"
    monkeypatch.setattr(routing, "_settled", lambda close_calls, logits, choice: choice)
    assert pipesim.verify(tiny_moe()).verdict == "fail"
