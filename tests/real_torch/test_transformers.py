"""Logits, gradients, losses and updates against PyTorch and transformers."""

import json

import numpy as np
import pytest
from scenario_kit import tiny_lm, with_keys

import pipesim
from pipesim.model.families import FAMILIES

pytestmark = pytest.mark.torch
STEPS = 3


def relative_error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


def train_in_torch(source, rows, optimizer_name, lr):
    """The first step's logits, each step's loss, and the weights before and after each step."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()
    kinds = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}
    optimizer = kinds[optimizer_name](model.parameters(), lr=lr)

    def by_name(pick):
        named = model.named_parameters()
        return {name: pick(p).detach().numpy().copy() for name, p in named}

    record = {"losses": [], "initial": by_name(lambda p: p)}
    for batch in torch.from_numpy(rows).chunk(STEPS):
        optimizer.zero_grad()
        logits = model(batch[:, :-1]).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        if not record["losses"]:
            record |= {"logits": logits.detach().numpy(), "gradients": by_name(lambda p: p.grad)}
        record["losses"].append(loss.item())
        optimizer.step()
    return record | {"final": by_name(lambda p: p)}


def compare_with_torch(scenario, tmp_path):
    estimate = pipesim.estimate(scenario)
    sizes, filled = estimate.setup.graph.transformer, estimate.scenario
    shape = (STEPS * estimate.setup.job.global_batch_size, filled.batch.seq + 1)
    rows = np.random.default_rng(0).integers(sizes.vocab, size=shape)
    np.save(tmp_path / "rows.npy", rows)
    scenario = with_keys(scenario, batch__data=str(tmp_path / "rows.npy"), training__steps=STEPS)
    training = filled.training
    wanted = train_in_torch(filled.model.huggingface, rows, training.optimizer, training.lr)

    def theirs(part, name):
        stored = FAMILIES[sizes.family].parameter_name(name)
        value = wanted[part][stored]
        return value.T if FAMILIES[sizes.family].is_transposed(name) else value

    inference = pipesim.verify({key: value for key, value in scenario.items() if key != "training"})
    assert inference.verdict == "pass"
    assert relative_error(inference.outputs["head"], wanted["logits"]) < 1e-4

    # One SGD step with a huge rate shows the gradient, clear of the weight's own rounding.
    probe = pipesim.verify(
        with_keys(scenario, training={"optimizer": "sgd", "lr": 1e4, "steps": 1})
    )
    for name, value in probe.weights.items():
        gradient = (theirs("initial", name) - value) / 1e4
        assert relative_error(gradient, theirs("gradients", name)) < 1e-3, name
    del probe

    trained = pipesim.verify(scenario)
    assert trained.verdict == "pass"
    assert trained.losses == pytest.approx(wanted["losses"], rel=1e-4)
    initial, final = theirs("initial", "embed.weight"), theirs("final", "embed.weight")
    error = relative_error(trained.weights["embed.weight"] - initial, final - initial)
    assert error < 0.01
    print(f"update error {error:.2g}, losses", np.array(trained.losses) / wanted["losses"] - 1)


@pytest.mark.hub
def test_pretrained_gpt2(tmp_path):
    compare_with_torch(pipesim.load("gpt2_pretrained").stated(), tmp_path)


@pytest.mark.hub
def test_pretrained_llama_with_a_tied_head(tmp_path):
    scenario = pipesim.load("gpt2_pretrained").stated()
    model = {"huggingface": "HuggingFaceTB/SmolLM2-135M-Instruct", "weights": "pretrained"}
    compare_with_torch(with_keys(scenario, model=model), tmp_path)


SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 50,
    "initializer_range": 0.2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@pytest.mark.parametrize(
    ("family", "options", "dtype", "optimizer"),
    [
        ("qwen2", SMALL | {"tie_word_embeddings": True}, "bfloat16", "sgd"),
        ("llama", SMALL | {"rope_parameters": LLAMA3_ROPE, "head_dim": 16}, "float32", "adamw"),
        ("llama", SMALL | {"attention_bias": True, "mlp_bias": True}, "float16", "sgd"),
        (
            "gpt2",
            {"n_layer": 2, "n_embd": 32, "n_head": 4, "vocab_size": 50, "n_inner": 40}
            | {"activation_function": "gelu", "tie_word_embeddings": False},
            "float32",
            "adamw",
        ),
    ],
)
def test_config_options_and_sharded_checkpoints(tmp_path, family, options, dtype, optimizer):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **options))
    model.to(getattr(torch, dtype)).save_pretrained(tmp_path, max_shard_size="10KB")
    assert (
        len(
            set(
                json.loads((tmp_path / "model.safetensors.index.json").read_text())[
                    "weight_map"
                ].values()
            )
        )
        > 1
    )
    scenario = tiny_lm(
        model={"huggingface": str(tmp_path), "weights": "pretrained", "dropout": 0},
        batch__seq=24,
        training={"optimizer": optimizer, "lr": 1e-2},
    )
    assert pipesim.estimate(scenario).parameters == model.num_parameters()
    compare_with_torch(scenario, tmp_path)
