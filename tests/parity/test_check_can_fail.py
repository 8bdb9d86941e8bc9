"""Faults planted in the simulator's own code, of which no switch tells the diagnosis."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file
from scenario_kit import tiny_lm, with_keys

import pipesim
from pipesim.numerics import device, dtensor, gradients, optimizers, pipelined, rank
from pipesim.parity.simulated import verification
from pipesim.search.prepare import prepare


def mlp(*layers, **keys):
    scenario = {
        "model": {"inputs": {"x": {"shape": [4]}}, "layers": list(layers)},
        "batch": {"micro_batch_size": 2, "batches_per_step": 3},
        "hardware": {"device": "h100-sxm"},
        "parallel": {"pipeline": len(layers)},
    }
    return with_keys(scenario, **keys)


def linear(name, **keys):
    return {"name": name, "op": "linear", "width": 4} | keys


def test_dropping_the_ties_gradient_sum(monkeypatch):
    monkeypatch.setattr(pipelined.PipelinedRun, "_reduce_tie", lambda *_: None)
    result = pipesim.verify(tiny_lm())
    assert (result.verdict, result.cause) == ("fail", "tie-gradient-not-reduced")
    first = result.first_divergence
    assert (first.step, first.phase, first.tensor) == (0, "reduced gradients", "embed.weight")


def test_swapping_two_micro_batches(monkeypatch):
    usual = device.VirtualDevice.host_data

    def swapped(self, batch, name, micro_batch):
        return usual(self, batch, name, {1: 2, 2: 1}.get(micro_batch, micro_batch))

    monkeypatch.setattr(device.VirtualDevice, "host_data", swapped)
    result = pipesim.verify(tiny_lm())
    assert (result.verdict, result.cause) == ("fail", "micro-batches-swapped")


def test_dropping_a_skip_tensor():
    joined = {"name": "sum", "op": "add", "inputs": ["a", "b"]}
    setup = prepare(pipesim.load(mlp(linear("a"), linear("b"), joined)))
    assert verification.verify(setup).verdict == "pass"
    edges = tuple(edge for edge in setup.partition.edges if edge[:2] != (0, 2))
    layout = replace(setup.layout, partition=replace(setup.partition, edges=edges))
    broken = replace(setup, layout=layout, program=layout.program_for(setup.schedule))
    result = verification.verify(broken)
    assert (result.verdict, result.cause) == ("fail", "tensor-not-sent")
    assert (result.first_divergence.tensor, result.first_divergence.device) == ("a", 2)


@pytest.mark.parametrize("step", ["reduce_data", "refresh_weights"])
@pytest.mark.parametrize("zero", [0, 1])
def test_replicas_need_their_collectives(monkeypatch, step, zero):
    if step == "reduce_data":  # each replica keeps its own part
        monkeypatch.setattr(dtensor, "summed", lambda parts: parts[0])
    else:
        monkeypatch.setattr(rank.PipelineRank, step, lambda *_: None)
    assert pipesim.verify(tiny_lm(parallel__data=2, parallel__zero=zero)).verdict == "fail"


def test_a_pattern_that_is_not_known_is_not_guessed(monkeypatch):
    monkeypatch.setattr(gradients, "add_into", lambda total, part: total)
    result = pipesim.verify(tiny_lm(pipeline__schedule="zb-v"))
    assert (result.verdict, result.cause, result.fix) == ("fail", "unknown", None)


def test_an_update_that_is_slightly_off_shows_however_small_it_is(monkeypatch):
    monkeypatch.setattr(rank, "clip_factor", lambda *_: 1.001)
    result = pipesim.verify(tiny_lm(training__lr=1e-6))
    assert (result.verdict, result.first_divergence.phase) == ("fail", "updated weights")


def test_optimizer_state_is_compared(monkeypatch):
    usual = rank.PipelineRank.refresh_weights

    def forgetful(self, names):
        usual(self, names)
        for optimizer in self.optimizers[0].values():
            assert isinstance(optimizer, optimizers.AdamW)
            optimizer.state.clear()

    monkeypatch.setattr(rank.PipelineRank, "refresh_weights", forgetful)
    result = pipesim.verify(tiny_lm(training__optimizer="adamw"))
    assert (result.verdict, result.first_divergence.phase) == ("fail", "optimizer state")


def test_a_dead_relu_is_inconclusive_and_named(tmp_path):
    weights = {"a.weight": np.zeros((4, 4)) + 0.01, "a.bias": np.zeros(4) - 5}
    save_file(weights, tmp_path / "weights.safetensors")
    dead = mlp(linear("a"), {"name": "clip", "op": "relu"})
    result = pipesim.verify(with_keys(dead, model__weights=str(tmp_path / "weights.safetensors")))
    assert result.verdict == "inconclusive"
    assert "all zero" in result.message
    assert "dies in layer 'clip'" in result.message


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        (np.tile(np.eye(2, 4), (3, 1)), "micro-batches are the same"),
        (np.full((6, 4), np.nan), "not finite"),
    ],
)
def test_data_that_could_show_nothing(tmp_path, rows, reason):
    np.savez(tmp_path / "data.npz", x=rows)
    result = pipesim.verify(mlp(linear("a"), linear("b"), batch__data=tmp_path / "data.npz"))
    assert result.verdict == "inconclusive"
    assert reason in result.message


def test_a_run_that_blows_up_is_inconclusive():
    training = {"optimizer": "sgd", "lr": 1e100, "steps": 4, "loss": "squared_error"}
    result = pipesim.verify(mlp(linear("a"), linear("b"), training=training))
    assert result.verdict == "inconclusive"
    assert "training.lr" in result.message


def test_strength_lists_what_would_be_caught_and_missed():
    scenario = tiny_lm(model__transformer__layers=2, batch__batches_per_step=2, training__steps=1)
    result = pipesim.verify(scenario, strength=True)
    by_switch = {each.switch: each for each in result.strength}
    assert by_switch["tie_gradient: none"].named == "tie-gradient-not-reduced"
    assert not by_switch["clip_norm: per-stage"].caught
    assert "clip_grad_norm" in by_switch["clip_norm: per-stage"].to_catch
    assert "clip-norm-per-stage" in result.unexercised
    assert all(each.named == each.fault for each in result.strength if each.caught)
