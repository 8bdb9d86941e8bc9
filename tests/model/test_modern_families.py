"""Configs as people have them, the costs of the newer parts, and their miniatures."""

import json

import numpy as np
import pytest
from family_kit import DECODERS, SEQ, TINY, tiny_config
from safetensors.numpy import save_file
from scenario_kit import tiny_lm, with_keys

import pipesim
from pipesim.model.families import FAMILIES
from pipesim.ops.attention import Attention
from pipesim.parity.simulated import miniature
from pipesim.search.prepare import prepare


def tiny(family, **keys):
    scenario = tiny_lm(model={"huggingface": tiny_config(family)}, batch__seq=SEQ)
    return with_keys(scenario, **{"batch__batches_per_step": 2} | keys)


def graph_of(scenario):
    return prepare(pipesim.load(scenario)).graph


def released(config, **keys):
    return tiny_lm(model={"huggingface": config}, **{"batch__seq": 4096} | keys)


def test_every_family_has_a_tiny_config():
    assert TINY.keys() == FAMILIES.keys()


@pytest.mark.parametrize("family", DECODERS[3:])
def test_it_runs_sharded_with_a_prediction_layer(family):
    keys = {"parallel__tensor": 2, "parallel__sequence": True, "training__steps": 1}
    parity = pipesim.verify(tiny(family, training__mtp_layers=1, **keys))
    assert parity.verdict == "pass"
    assert "mtp.0.projection.weight" in parity.weights


@pytest.mark.parametrize(
    ("family", "parameters"),
    [("deepseek_v3", 671_026_404_352), ("gpt_oss", 116_829_156_672), ("mistral", 7_241_732_096)],
)
def test_the_defaults_are_the_released_model(family, parameters):
    assert graph_of(released({"model_type": family})).parameters == parameters


@pytest.mark.parametrize("reach", [{"window": 50}, {"chunk": 64}, {}])
def test_attention_is_costed_for_the_scores_that_it_sees(reach):
    op, positions = Attention(1, 1, **reach), np.arange(200)
    assert op.causal_scores(200) == pytest.approx(op.sees(positions, positions).sum(), rel=0.02)


def test_a_window_shortens_only_a_longer_sequence():
    def step_s(window, seq):
        config = {"model_type": "mistral", "num_hidden_layers": 2, "sliding_window": window}
        return pipesim.estimate(released(config, batch__seq=seq, model__dtype="bf16")).step_time_s

    assert step_s(4096, 4096) == step_s(None, 4096)
    assert step_s(4096, 65536) < 0.7 * step_s(None, 65536)


def test_a_multimodal_config_gives_its_text_model_and_says_so():
    config = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"]}
    config |= {"text_config": TINY["gemma3_text"], "torch_dtype": "bfloat16"}
    estimate = pipesim.estimate(tiny_lm(model={"huggingface": config}))
    assert estimate.parameters == graph_of(tiny("gemma3_text")).parameters
    assert estimate.setup.graph.dtype == "bf16"
    assert "text model" in estimate.warnings[0]


def test_a_quantized_release_loads_but_not_weights_in_an_unknown_format(tmp_path):
    extras = {"auto_map": {"AutoModel": "a.B"}, "quantization_config": {"quant_method": "awq"}}
    (tmp_path / "config.json").write_text(json.dumps(tiny_config("deepseek_v3", **extras)))
    scenario = tiny_lm(model={"huggingface": str(tmp_path)})
    assert "awq" in pipesim.estimate(scenario).warnings[0]
    with pytest.raises(pipesim.ScenarioError, match="quantization_config is 'awq'"):
        pipesim.estimate(with_keys(scenario, model__weights="pretrained"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model__huggingface": {"hidden_size": 8}}, "model_type"),
        ({"model__weights": "pretrained"}, "hub id or a folder"),
        ({"model__huggingface": tiny_config("llama4_text", floor_scale=0)}, "floor_scale"),
        ({"model__huggingface": tiny_config("deepseek_v2", topk_method="x")}, "topk_method"),
        ({"model__huggingface": tiny_config("phi3", partial_rotary_factor=1)}, "2 factors"),
        ({"model__huggingface": tiny_config("bert"), "training__mtp_layers": 1}, "masked"),
        ({"model__lora": {"targets": ["qproj"]}}, "q_proj"),
        ({"model__frozen": ["block.0-2"]}, "'block.2' matches no weight. The blocks are block.0-1"),
        ({"model__frozen": ["model.embed_token"]}, "Did you mean 'embed_tokens'"),
        ({"model__frozen": ["^lm_head$"]}, "regular expression"),
        ({"model__lora": {"targets": ".*(q|v)_proj"}}, "regular expression"),
        ({"model__huggingface": {"model_type": "qwen3", "num_hiden_layers": 2}}, "num_hidden_l"),
        ({"model__huggingface": {"model_type": "qwen3", "layers": 2}}, "num_hidden_layers"),
        ({"model__huggingface": tiny_config("qwen3", head_dim=7)}, "head_dim: a head has 7"),
        ({"model__huggingface": tiny_config("deepseek_v3", n_group=7)}, "huggingface.n_group: 7"),
        ({"model__huggingface": tiny_config("qwen3", num_key_value_heads=3)}, "value_heads: 3"),
        ({"model": tiny_lm(model__transformer__window=4)["model"]}, "does not apply to gpt2"),
    ],
)
def test_what_cannot_be_built_is_refused_by_name(keys, message):
    with pytest.raises(pipesim.ScenarioError, match=message):
        pipesim.estimate(tiny("qwen3", **keys))


@pytest.mark.parametrize(
    ("patterns", "same_as"),
    [
        *(
            ([f"block.{x}"], ["block.9", "block.10"])
            for x in ("9-10", "9..10", "[9-10]", "{9..10}")
        ),
        (["model.layers.1-2.mlp"], [f"block.[12].ffn.{x}" for x in ("gate", "up", "down")]),
        (["model.layers.1"], ["block.1"]),
        (["layers.1."], ["block.1"]),
        (["language_model.model.layers.1", "model.language_model.norm"], ["block.1", "norm"]),
        (["ffn.up"], ["up_proj"]),
        (["q_proj"], ["*.attention.q.weight"]),
        (["lm_head"], ["embed"]),
        (["embed_tokens.weight"], ["embed"]),
        (["block.*", "!block.1-11"], ["block.0"]),
        (["!block.*"], ["embed", "norm"]),
    ],
)
def test_frozen_takes_ranges_negation_and_hugging_face_names(patterns, same_as):
    config = tiny_config("qwen3", num_hidden_layers=12, tie_word_embeddings=True)
    found, wanted = (
        graph_of(tiny_lm(model={"huggingface": config, "frozen": each})).frozen
        for each in (patterns, same_as)
    )
    assert found == wanted


@pytest.mark.parametrize(
    ("family", "pattern", "weight"),
    [
        ("mixtral", "layers.0.block_sparse_moe.gate", "block.0.ffn.router.weight"),
        ("mixtral", "layers.1.*.experts.*.w3", "block.1.ffn.experts.up.weight"),
        ("gpt_neox", "embed_out", "head.weight"),
    ],
)
def test_frozen_takes_the_names_that_the_hub_has(family, pattern, weight):
    assert graph_of(tiny(family, model__frozen=[pattern])).frozen == {weight}


def test_kimi_k2_is_a_deepseek_v3():
    config = tiny_config("deepseek_v3") | {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "a"}}
    for each in (config, {"model_type": "kimi_k25", "text_config": config}):
        assert graph_of(released(each)).parameters == graph_of(tiny("deepseek_v3")).parameters


@pytest.mark.parametrize(
    ("family", "targets", "adapters"),
    [
        ("mixtral", ["w1", "w2"], "gate.A gate.B down.A down.B"),
        ("qwen3_moe", ["gate_proj", "experts.*.up_proj"], "gate.A gate.B up.A up.B"),
        ("gpt_oss", ["gate_up_proj"], "gate.A gate.B up.B"),
        ("llama4_text", ["down_proj"], ""),
        ("llama4_text", ["experts.down_proj"], "down.A down.B"),
        ("qwen2_moe", ["all-linear"], ""),
    ],
)
def test_routed_experts_take_adapters_where_they_are_named(family, targets, adapters):
    graph = graph_of(tiny(family, model__lora={"targets": targets}))
    trained = {name.partition("experts.")[2] for name in graph.expert_weights - graph.frozen}
    assert trained == {f"{each.replace('.', '.lora_')}.weight" for each in adapters.split()}


def test_the_experts_adapters_run_sharded():
    lora = {"rank": 2, "alpha": 4, "targets": ["gate_up_proj", "down_proj"]}
    degrees = {"tensor": 2, "data": 2, "expert": 2, "expert_tensor": 2}
    parity = pipesim.verify(tiny("gpt_oss", model__lora=lora, parallel=degrees))
    assert parity.verdict == "pass"
    assert parity.weights["block.1.ffn.experts.down.lora_B.weight"].any()


def test_lora_starts_as_the_base_model_and_trains_only_its_adapters(tmp_path):
    base = pipesim.verify(tiny("phi3", training__steps=1))
    save_file(dict(base.weights), tmp_path / "base.safetensors")
    stored = tiny("phi3", model__weights=str(tmp_path / "base.safetensors"))
    run = pipesim.run(with_keys(stored, model__lora={"rank": 2, "targets": ["qkv_proj"]}))
    assert run.parity.losses[0] == pytest.approx(pipesim.verify(stored).losses[0], rel=1e-12)
    assert run.estimate.parameters == graph_of(stored).parameters + 2 * 2 * (16 + 32)
    for name, value in run.parity.weights.items():
        assert value.any() if "lora" in name else np.array_equal(value, base.weights[name])


def test_a_checkpoint_may_hold_the_prediction_layer_as_a_further_block(tmp_path):
    weights = dict(pipesim.verify(tiny("deepseek_v3", training__steps=1)).weights)
    weights["model.layers.2.eh_proj.weight"] = np.full((16, 32), 0.25)
    save_file(weights, path := tmp_path / "model.safetensors")
    graph = graph_of(tiny("deepseek_v3", training__mtp_layers=2, model__weights=str(path)))
    assert (graph.stored("mtp.0.projection.weight") == 0.25).all()
    assert graph.stored("mtp.1.projection.weight") is None


@pytest.mark.parametrize("family", ["gemma3_text", "llama4_text", "deepseek_v3", "gpt_oss"])
def test_a_miniature_keeps_each_kind_of_block_and_exercises_it(family):
    setup = prepare(pipesim.load(released({"model_type": family})))
    small = miniature.runnable(setup)
    kinds = setup.graph.block_kinds
    assert {kinds[name] for name in small.graph.block_kinds} == set(kinds.values())
    whole, sizes = setup.graph.transformer, small.graph.transformer
    for key in ("window", "chunk", "temperature_interval"):
        assert not getattr(whole, key) or 1 < getattr(sizes, key) < small.job.batch.seq
    assert not whole.experts or sizes.experts_per_token < sizes.experts < whole.experts


@pytest.mark.parametrize(
    "family",
    [
        each if each == "qwen3_moe" else pytest.param(each, marks=pytest.mark.slow)
        for each in DECODERS
    ],
)
def test_init_finds_a_layout_that_fits(tmp_path, family):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    starter = pipesim.init(tmp_path, tmp_path / "scenario.yaml")
    assert starter.scenario.parallel.expert > 1 or family != "deepseek_v3"
    assert pipesim.estimate(starter).fits


@pytest.mark.parametrize(
    "name", ["qwen3_lora", pytest.param("deepseek_v3", marks=pytest.mark.slow)]
)
def test_the_bundled_scenarios_fit_and_pass(name):
    assert pipesim.run(name)
