"""Transformer families and Hugging Face configs."""

import json
import subprocess
import sys

import pytest
from safetensors.numpy import save_file
from scenario_kit import tiny_lm

import pipesim

SIZES = ("family", "layers", "hidden", "heads", "kv_heads", "ffn", "vocab", "tied")
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "intermediate_size": 8192,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}


@pytest.mark.parametrize(
    ("sizes", "parameters"),
    [
        (("gpt2", 12, 768, 12, 12, 3072, 50257, True), 124_439_808),
        (("llama", 32, 4096, 32, 8, 14336, 128256, False), 8_030_261_248),
        (("llama", 32, 4096, 32, None, None, None, None), 6_738_415_616),
        (("qwen2", 24, 896, 14, 2, 4864, 151936, True), 494_032_768),
    ],
    ids=["GPT-2", "Llama-3-8B", "Llama-2-7B", "Qwen2.5-0.5B"],
)
def test_parameter_counts_are_exact(sizes, parameters):
    scenario = tiny_lm(model__transformer=dict(zip(SIZES, sizes, strict=True)), batch__seq=1024)
    assert pipesim.estimate(scenario).parameters == parameters


@pytest.mark.parametrize("name", ["", "config.json"])
def test_a_config_gives_sizes_and_format(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA), encoding="utf-8-sig")
    estimate = pipesim.estimate(tiny_lm(model={"huggingface": str(tmp_path / name)}))
    assert estimate.parameters == 1_235_814_400  # Llama-3.2-1B
    assert estimate.scenario.model.dtype == "bf16"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rope_scaling": {"rope_type": "proportional"}}, "'proportional'"),
        ({"model_type": "qwen2", "layer_types": ["linear_attention"] * 16}, "layer_types"),
        ({"is_causal": False}, "is_causal"),
        ({"gradient_checkpointing": True}, "training.recompute: full"),
        ({"attn_implementation": "eager"}, "runtime.attention: unfused"),
        ({"pad_token_id": 128256}, "outside the vocabulary"),
        ({"intermediate_size": None}, "no usable `intermediate_size`"),
        ({"hidden_act": "mish"}, "hidden_act = 'mish'"),
        ({"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
        ({"hidden_size": None}, "no usable `hidden_size`"),
    ],
)
def test_an_option_that_would_change_the_maths_is_refused(tmp_path, options, message):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | options))
    with pytest.raises(pipesim.ScenarioError, match=message):
        pipesim.estimate(tiny_lm(model={"huggingface": str(tmp_path)}))


@pytest.mark.parametrize(
    ("config", "parameters"),
    [
        ({"model_type": "llama"}, 6_738_415_616),
        ({"model_type": "qwen2"}, 12_049_846_272),
        ({"model_type": "bert", "tie_word_embeddings": False}, 132_985_716),
        (
            {"model_type": "gpt2", "hidden_size": 1600, "n_embd": 768}
            | {"num_hidden_layers": 48, "num_attention_heads": 25},
            1_557_611_200,
        ),
        (LLAMA | {"use_sliding_window": True, "scale_attn_weights": False}, 1_235_814_400),
    ],
)
def test_defaults_aliases_and_foreign_keys_are_those_of_transformers(tmp_path, config, parameters):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert pipesim.estimate(tiny_lm(model={"huggingface": str(tmp_path)})).parameters == parameters


def test_a_cached_sharded_model_loads_offline(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--someone--tiny", "a" * 40
    snapshot = repository / "snapshots" / commit
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    config = {"model_type": "gpt2", "n_layer": 2, "n_embd": 8, "n_head": 2, "vocab_size": 11}
    (snapshot / "config.json").write_text(json.dumps(config))
    scenario = tiny_lm(model={"huggingface": "someone/tiny"}, training__steps=1)
    weights = pipesim.verify(scenario).weights
    scenario["model"]["weights"] = "pretrained"
    with pytest.raises(pipesim.ScenarioError, match=r"cannot get model\.safetensors of"):
        pipesim.verify(scenario)

    shards = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({n: weights[n] for n in weights if shards[n] == shard}, snapshot / shard)
    (snapshot / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    from_hub = pipesim.verify(scenario)
    scenario["model"]["huggingface"] = str(snapshot)
    assert from_hub.losses == pipesim.verify(scenario).losses


def test_estimating_175b_allocates_no_model_tensor():
    script = (
        "import pipesim, tracemalloc; pipesim.estimate('profiled_costs'); tracemalloc.start();"
        "print(pipesim.estimate('gpt3_175b').parameters, tracemalloc.get_traced_memory()[1])"
    )
    parameters, peak_bytes = map(
        int, subprocess.check_output([sys.executable, "-c", script]).split()
    )
    assert parameters > 174e9
    assert peak_bytes < 12288 * 12288 * 2 / 10  # a tenth of the smallest matrix


def test_a_deep_narrow_network_with_default_weights_still_responds_to_its_input():
    pair = ({"op": "linear", "width": 16}, {"op": "relu"})
    layers = [{"name": f"layer{index}"} | pair[index % 2] for index in range(23)]
    scenario = tiny_lm(model={"inputs": {"x": {"shape": [16]}}, "layers": layers})
    assert pipesim.verify(scenario).verdict == "pass"
