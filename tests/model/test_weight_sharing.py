"""The project's reference case, against NumPy written out by hand."""

import numpy as np
import pytest
from safetensors.numpy import save_file
from scenario_kit import tiny_lm

import pipesim

SAMPLES, LR = 12, 0.5


@pytest.fixture(params=[(16, 16), (23, 8)], ids=["square", "not square"])
def case(request, tmp_path):
    vocab, width = request.param
    generator = np.random.default_rng(1)
    shapes = {"word_embedding": (vocab, width), "fc.weight": (width, width), "fc.bias": (width,)}
    weights = {name: generator.normal(0, 0.3, size).astype("f4") for name, size in shapes.items()}
    data = {name: generator.integers(vocab, size=(SAMPLES, 1)) for name in ("tokens", "target")}
    save_file(weights, tmp_path / "weights.safetensors")
    np.savez(tmp_path / "data.npz", **data)
    overrides = {
        "model.inputs.tokens.high": vocab,
        "model.layers.0.vocab": vocab,
        "model.layers.0.width": width,
        "model.layers.1.width": width,
        "model.weights": str(tmp_path / "weights.safetensors"),
        "batch": {"micro_batch_size": 4, "batches_per_step": 3, "data": tmp_path / "data.npz"},
    }
    return overrides, *weights.values(), data["tokens"][:, 0], data["target"][:, 0]


def test_inference_matches_numpy(case):
    overrides, table, dense, bias, tokens, _ = case
    parity = pipesim.verify(pipesim.load("weight_sharing", overrides))
    assert parity.verdict == "pass"
    wanted = (table[tokens] @ dense.T + bias) @ table.T
    np.testing.assert_allclose(parity.outputs["project"][:, 0], wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("head_device", [0, 2], ids=["shared", "copied"])
def test_training_matches_numpy(case, head_device):
    overrides, table, dense, bias, tokens, target = case
    overrides["training"] = {"optimizer": "sgd", "lr": LR, "steps": 1}
    overrides["pipeline.stages.2.device"] = head_device
    parity = pipesim.verify(pipesim.load("weight_sharing", overrides))

    hidden = table[tokens] @ dense.T + bias
    odds = np.exp(hidden @ table.T)
    chances = odds / odds.sum(axis=1, keepdims=True)
    of_logits = (chances - np.eye(len(table))[target]) / SAMPLES
    of_table = of_logits.T @ hidden
    np.add.at(of_table, tokens, of_logits @ table @ dense)
    assert parity.verdict == "pass"
    assert parity.losses == pytest.approx([-np.log(chances[range(SAMPLES), target]).mean()])
    updated = parity.weights["word_embedding"]
    np.testing.assert_allclose(updated, table - LR * of_table, rtol=1e-5, atol=1e-6)


def test_the_bundled_scenario_passes_on_three_different_micro_batches():
    result = pipesim.run("weight_sharing")
    assert result.ok
    assert result.parity.verdict == "pass"
    micro_batches = np.split(result.parity.outputs["project"], 3)
    assert len({each.tobytes() for each in micro_batches}) == 3


def test_adapters_on_shared_blocks_pass_though_they_start_with_no_effect():
    scenario = tiny_lm(model__transformer__distinct_blocks=2, model__lora={"rank": 2})
    assert pipesim.verify(scenario).verdict == "pass"
