"""Every key of each family's config class, changed in turn, beside transformers.

Where transformers computes the same with the key changed, pipesim must too. Where it computes
something else, pipesim must follow it or refuse the key by name.
"""

import dataclasses
import inspect
import json
import re
from importlib import import_module

import numpy as np
import pytest
from family_kit import SEQ, TINY, VOCAB
from scenario_kit import tiny_lm

import pipesim
from pipesim.model.families import FAMILIES
from pipesim.model.importers import huggingface

pytestmark = pytest.mark.torch

TOKENS, TARGET = np.random.default_rng(0).permuted(np.tile(np.arange(VOCAB), (2, 1)), axis=1)
LINEAR = {"rope_type": "linear", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
BY_LAYER_TYPE = {"rope_parameters": {"full_attention": YARN, "sliding_attention": LINEAR}}
WINDOW = {"use_sliding_window": True, "sliding_window": 3}

# A value for each key that is no flag or number, or whose default says nothing of a good one.
# Every family gets them all, since it must also ignore the keys of the others.
CHANGES = [
    *({key: 32} for key in ("hidden_size", "n_embd")),
    *({key: 2} for key in ("num_attention_heads", "n_head")),
    *({key: 3} for key in ("num_hidden_layers", "n_layer", "sliding_window")),
    *({key: 40} for key in ("intermediate_size", "n_inner", "vocab_size")),
    *({key: 64} for key in ("max_position_embeddings", "n_positions")),
    *({key: 0.3} for key in ("layer_norm_epsilon", "layer_norm_eps", "rms_norm_eps")),
    *({key: 5} for key in ("bos_token_id", "eos_token_id", "pad_token_id", "num_labels")),
    *({"pad_token_id": index} for index in (-1, None)),
    *({"num_key_value_heads": count} for count in (1, None)),
    *({"is_causal": flag} for flag in (True, False, None)),
    *({key: True} for key in ("attention_bias", "mlp_bias", "is_decoder", "add_cross_attention")),
    {"head_dim": 8},
    {"embedding_size": 8},
    {"chunk_size_feed_forward": 4},
    {"classifier_dropout": 0.5, "hidden_dropout": 0.5, "problem_type": "regression"},
    {"summary_type": "mean", "summary_activation": "tanh", "summary_last_dropout": 0.5},
    {"id2label": {"0": "a", "1": "b"}, "label2id": {"a": 0, "b": 1}},
    {"transformers_version": "4.30.0", "_attn_implementation": "eager"},
    {"position_embedding_type": "relative_key"},
    {"scale_attn_weights": False},
    {"rope_theta": 50.0},
    {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}, "rope_theta": 9.0},
    {"rope_parameters": LINEAR, "rope_theta": 50.0},
    {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_parameters": LINEAR},
    {"rope_scaling": None, "rope_parameters": LINEAR},
    {"rope_scaling": LLAMA3, "max_position_embeddings": 32},
    {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 16}},
    {
        "rope_scaling": LLAMA3 | {"original_max_position_embeddings": 1024},
        "original_max_position_embeddings": 16,
    },
    {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}},
    {"rope_scaling": YARN | {"beta_fast": 2, "beta_slow": 0.1, "truncate": False}},
    {"rope_scaling": YARN | {"mscale": 0.5, "mscale_all_dim": 2}, "rope_theta": 20.0},
    {"rope_scaling": YARN | {"attention_factor": 0.7}},
    {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 8},
    {"rope_local_base_freq": 5.0, "rotary_emb_base": 5.0, "rotary_pct": 1.0},
    {"partial_rotary_factor": 0.5},
    {"original_max_position_embeddings": 64},
    {"sliding_window": None, "attention_chunk_size": None},
    {"sliding_window_pattern": 1, "attn_logit_softcapping": 0.5},
    {"use_bidirectional_attention": True},
    {"no_rope_layers": [0, 1], "moe_layers": [0], "mlp_only_layers": [1]},
    {"topk_method": "greedy", "q_lora_rank": 5},
    {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3},
    *({key: 12} for key in ("num_experts", "num_local_experts", "n_routed_experts")),
    *({key: 4} for key in ("moe_intermediate_size", "qk_nope_head_dim")),
    *({key: 2} for key in ("qk_rope_head_dim", "decoder_sparse_step", "final_logit_softcapping")),
    WINDOW,
    WINDOW | {"max_window_layers": 1},
    WINDOW | {"max_window_layers": 0, "sliding_window": None},
    WINDOW | {"max_window_layers": 0, "layer_types": ["full_attention"] * 2},
    WINDOW | {"layer_types": ["sliding_attention", "full_attention"]},
]
TESTED_APART = {"architectures", "dtype", "hidden_act", "activation_function", "hidden_activation"}
TRIED_WITH_ALL = ("gpt2", "llama", "qwen2", "bert")
"""The others get only the keys that their code names."""
MAY_BREAK_TRANSFORMERS = {"add_cross_attention", "return_dict", "rope_scaling"}
# These matter, though a tiny model gives the same numbers: other kernels, and a clip at 10.
UNSEEN = [{"chunk_size_feed_forward": 4}, {"hidden_act": "gelu_10"}]


def config_class(family):
    from transformers import CONFIG_MAPPING

    return CONFIG_MAPPING[family]


def model_class(family):
    from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

    return AutoModelForMaskedLM if family == "bert" else AutoModelForCausalLM


def source_of(family, part):
    module = config_class(family).__module__.replace("configuration_", f"{part}_")
    return inspect.getsource(import_module(module))


def changes_for(family):
    """The listed ones, then each other flag turned over and each other number moved."""
    listed = TESTED_APART.union(*CHANGES)
    changes = CHANGES + [BY_LAYER_TYPE] * (family == "gemma3_text")
    if family not in TRIED_WITH_ALL:
        sources = (source_of(family, part) for part in ("configuration", "modeling"))
        words = set(re.findall(r"\w+", " ".join(sources))) | {"rope_scaling", "rope_theta"}
        changes = [change for change in changes if words & change.keys()]
    if family == "phi3":  # its LongRoPE factors are for one width of head
        changes.remove({"head_dim": 8})
    if family == "nemotron":  # only its eager attention acts on this
        changes.remove({"is_causal": False})
    for each in dataclasses.fields(config_class(family)):
        value = TINY[family].get(each.name, each.default)
        if each.name not in listed and isinstance(value, bool):
            changes.append({each.name: not value})
        elif each.name not in listed and isinstance(value, int | float):
            changes.append({each.name: value + (1 if value >= 1 else 0.25)})
    return changes


def write_config(folder, family, keys):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": family} | keys))


def in_transformers(folder, family):
    """Saves the weights, and gives the count of parameters, the logits and the table's gradient."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig

    torch.manual_seed(0)
    model = model_class(family).from_config(AutoConfig.from_pretrained(folder)).eval()
    with torch.no_grad():
        for each in model.parameters():  # or biases and the padding row would be zero
            each += 0.1 * torch.randn_like(each)
    tensors = {name: value.clone() for name, value in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    logits = model(torch.from_numpy(TOKENS).view(-1, SEQ), return_dict=True).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.from_numpy(TARGET)).backward()
    gradient = model.get_input_embeddings().weight.grad
    return model.num_parameters(), logits.detach().numpy(), gradient.numpy()


def in_pipesim(folder, family):
    from safetensors.numpy import load_file

    np.savez(folder / "data.npz", tokens=TOKENS.reshape(-1, SEQ), target=TARGET.reshape(-1, SEQ))
    np.save(folder / "tokens.npy", np.pad(TOKENS.reshape(-1, SEQ), [(0, 0), (0, 1)]))
    scenario = tiny_lm(
        model={"huggingface": str(folder), "weights": "pretrained", "dropout": 0},
        batch={"batches_per_step": 2, "seq": SEQ, "data": folder / "data.npz"},
        training={"optimizer": "sgd", "lr": 1, "steps": 1},
    )
    if "experts" in FAMILIES[family].defaults:
        scenario["training"]["aux_loss"] = 0
    trained = pipesim.run(scenario)
    del scenario["training"]
    scenario["batch"]["data"] = folder / "tokens.npy"
    stored = load_file(folder / "model.safetensors")
    (table,) = (
        stored[n] for n in stored if n.endswith(FAMILIES[family].parameter_name("embed.weight"))
    )
    gradient = table - trained.parity.weights["embed.weight"]
    return trained.estimate.parameters, pipesim.verify(scenario).outputs["head"], gradient


def agree(found, wanted):
    return found[0] == wanted[0] and all(
        np.linalg.norm(ours - theirs) < 2e-5 * np.linalg.norm(theirs)
        for ours, theirs in zip(found[1:], wanted[1:], strict=True)
    )


def outcome(folder, family, change, unchanged):
    write_config(folder, family, TINY[family] | change)
    try:
        wanted = in_transformers(folder, family)
    except Exception:  # with transformers' own refusal there is nothing to compare
        return "invalid"
    try:
        return "followed" if agree(in_pipesim(folder, family), wanted) else "misread"
    except pipesim.ScenarioError as error:
        named = [key for key in change if key in error.message]
        matters = (
            not agree(wanted, unchanged)
            or (family == "bert" and change in UNSEEN)
            or "router_jitter_noise" in change
        )  # only in training
        return "refused" if named and matters else f"wrongly refused: {error}"


@pytest.mark.parametrize("family", FAMILIES)
def test_each_key_is_followed_or_refused(tmp_path, family):
    from transformers.activations import ACT2CLS

    write_config(tmp_path, family, TINY[family])
    unchanged = in_transformers(tmp_path, family)
    key = FAMILIES[family].config.keys.get("activation")
    activation = key.name if key else "hidden_act"
    activations = ACT2CLS if family in TRIED_WITH_ALL else ["relu"]
    outcomes = {}
    for index, change in enumerate(
        changes_for(family) + [{activation: each} for each in activations]
    ):
        found = outcome(tmp_path / str(index), family, change, unchanged)
        outcomes.setdefault(found, []).append(change)
    invalid = outcomes.pop("invalid", ())
    if family in TRIED_WITH_ALL:
        assert all(MAY_BREAK_TRANSFORMERS & change.keys() for change in invalid)
    assert len(invalid) < len(outcomes["followed"]) / 2
    assert set(outcomes) <= {"followed", "refused"}, outcomes | {"followed": ...}


@pytest.mark.parametrize("family", FAMILIES)
def test_no_key_that_transformers_reads_is_left_out(family):
    classes = source_of(family, "modeling").split("\nclass ")
    multimodal = r"Llama4(Vision|Multi|Unfold|PreTrained)|\w*(Conditional|MultiModal|Gemma3Model)"
    source = "".join(each for each in classes if not re.match(multimodal, each))
    read = set(re.findall(r'config(?:\.|, ")(\w+)', source))
    declared = {each.name for each in dataclasses.fields(config_class(family))}
    assert read | declared <= TESTED_APART.union(*CHANGES, *changes_for(family))


@pytest.mark.parametrize("family", FAMILIES)
def test_defaults_and_aliases_are_those_of_the_config_class(tmp_path, family):
    import torch

    ours, theirs = FAMILIES[family].config, config_class(family)
    defaults = {each.name: each.default for each in dataclasses.fields(theirs)}
    assert {key.name: key.default for key in ours.keys.values()} == {
        key.name: defaults.get(key.name) for key in ours.keys.values()
    }
    # Whichever of two names is no field of the class is set last, and wins.
    pairs = theirs.attribute_map.items()
    assert ours.aliases == dict(
        (b, a) if a in defaults and b not in defaults else (a, b) for a, b in pairs
    )
    assert {name for name in defaults if re.search("drop", name)} <= {
        *(key.name for key in ours.keys.values()),
        *("classifier_dropout", "summary_first_dropout"),  # of other heads
        "embd_pdrop",  # which Phi-3 declares, and never reads
    }
    needed = {"num_key_value_heads": 8} if family == "nemotron" else {}  # its default cannot run
    write_config(tmp_path, family, needed)
    with torch.device("meta"):
        model = model_class(family).from_config(theirs(**needed))
    estimate = pipesim.estimate(tiny_lm(model={"huggingface": str(tmp_path)}))
    assert estimate.parameters == model.num_parameters()


@pytest.mark.parametrize("family", FAMILIES)
def test_only_the_language_model_is_accepted_as_the_architecture(tmp_path, family):
    module = import_module(config_class(family).__module__.replace("configuration_", "modeling_"))
    accepted = []
    for name in module.__all__:
        write_config(tmp_path, family, TINY[family] | {"architectures": [name]})
        try:
            huggingface.read(str(tmp_path))
            accepted.append(name)
        except pipesim.ScenarioError as error:
            assert "architectures" in error.message
    assert accepted == [model_class(family)._model_mapping[config_class(family)].__name__]


def test_transformers_follows_the_keys_that_say_how_to_run(tmp_path):
    """That is why pipesim refuses them unless the scenario says the same."""
    write_config(tmp_path, "llama", TINY["llama"])
    in_transformers(tmp_path, "llama")
    keys = {"attn_implementation": "eager", "gradient_checkpointing": True}
    write_config(tmp_path, "llama", TINY["llama"] | keys)
    model = model_class("llama").from_pretrained(tmp_path)
    assert (model.config._attn_implementation, model.model.gradient_checkpointing) == (
        "eager",
        True,
    )
    scenario = tiny_lm(
        model={"huggingface": str(tmp_path)},
        runtime__attention="unfused",
        training__recompute="full",
    )
    assert pipesim.estimate(scenario).parameters == model.num_parameters()
