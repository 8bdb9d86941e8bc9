"""Each scenario key changes an export, is refused by name, or is listed here as without bearing."""

from fnmatch import fnmatch
from functools import cache
from typing import Literal, get_args, get_origin

import pytest
from pydantic import BaseModel
from scenario_kit import tiny_lm, with_keys

import pipesim
from pipesim.exporting.api import targets
from pipesim.model.families import FAMILIES
from pipesim.scenario import Scenario

WITHOUT_BEARING = {
    "labels": ["version", "name", "description"],
    "questions to pipesim": [
        *("expect.*", "measured.*", "sweep", "variation.*"),
        *("training.steps", "training.resume.*", "training.tokens", "hardware.price_per_hour"),
    ],
    "the user's own weights and data": [
        *("seed", "model.weights", "batch.data", "batch.padding", "training.loss.target"),
    ],
    "the machines, which decide only whether it fits": [
        *("hardware.device", "hardware.devices_per_node", "hardware.link.*", "hardware.network.*"),
    ],
    "what other frameworks would be given; its own become switches": ["runtime.remedies.*"],
    "profiled times, which only a search reads": ["model.costs.*"],
}
# These are written whole or refused whole, which tests of their own show.
OTHER_SOURCES = ["model.layers.*", "model.inputs.*", "model.recsys.*", "model.onnx"]
OTHER_SOURCES += ["model.module", "model.trace"]
OTHER_SOURCES += ["model.huggingface", "serving.*"]
# A schedule file is the order of work and no more. Everything else is in the user's own loop.
IN_A_SCHEDULE_FILE = [
    *("batch.batches_per_step", "batch.global_size", "parallel.pipeline"),
    *("pipeline.schedule", "pipeline.chunks", "pipeline.placement", "pipeline.max_in_flight"),
    "pipeline.stages.device",
]
NOT_IN_A_SCHEDULE_FILE = [
    *("model.*", "training.*", "runtime.*", "hardware.count"),
    *(
        "batch.micro_batch_size",
        "batch.rounds",
        "batch.seq",
        "pipeline.split",
        "pipeline.stages.layers",
    ),
    *("parallel.tensor", "parallel.data", "parallel.sequence", "parallel.zero"),
    *("parallel.context", "parallel.shard", "parallel.expert", "parallel.expert_tensor"),
]

LLAMA = {"model.transformer.family": "llama"}
SCALED = LLAMA | {"model.transformer.rope_scaling": {"kind": "llama3", "factor": 8}}
STAGES = [{"layers": ["embed", "block.0..1"]}, {"layers": ["block.2..3", "norm", "head"]}]
PLACED = [stage | {"device": rank} for rank, stage in enumerate(STAGES)]
# What a key needs beside it, and the values to try. A switch's values come from the schema.
CHANGES = {
    "model.transformer.family": (
        {},
        [name for name in FAMILIES if name not in ("gpt2", "mistral")],
    ),
    "model.transformer.layers": ({}, [6]),
    "model.transformer.hidden": ({}, [32]),
    "model.transformer.heads": ({}, [4]),
    "model.transformer.kv_heads": (LLAMA, [1]),
    "model.transformer.head_width": (LLAMA, [4]),
    "model.transformer.ffn": ({}, [24]),
    "model.transformer.vocab": ({}, [64]),
    "model.transformer.positions": ({}, [64]),
    "model.transformer.distinct_blocks": ({}, [2]),
    "model.transformer.extra_heads": ({}, [1]),
    "model.transformer.padding_index": ({}, [0]),
    "model.transformer.token_types": ({"model.transformer.family": "bert"}, [3]),
    "model.transformer.ffn_bias": ({"model.transformer.activation": "gelu"}, [False]),
    "model.transformer.norm_epsilon": ({}, [1e-3]),
    "model.transformer.rope_theta": (LLAMA, [500, 10_000.5]),
    "model.transformer.rope_scaling.kind": (SCALED, ["linear"]),
    "model.transformer.rope_scaling.factor": (
        LLAMA | {"model.transformer.rope_scaling": {"kind": "linear", "factor": 2}},
        [2.5, 4],
    ),
    "model.transformer.rope_scaling.low_frequency_factor": (SCALED, [2]),
    "model.transformer.rope_scaling.high_frequency_factor": (SCALED, [8]),
    "model.transformer.rope_scaling.original_positions": (SCALED, [4096]),
    "model.transformer.embedding_dropout": ({}, [0.1]),
    "model.transformer.attention_dropout": ({}, [0.1]),
    "model.transformer.residual_dropout": ({"model.transformer.embedding_dropout": 0}, [0.1]),
    "model.matmul_dtype": ({}, ["fp8"]),
    "model.dropout": ({}, [0.1]),
    "model.frozen": ({}, [["embed*"], ["block.0.ffn.up"]]),
    "model.lora.rank": ({}, [2]),
    "model.lora.targets": ({}, [["c_attn"]]),
    "model.lora.alpha": ({}, [2]),
    "training.mtp_layers": ({}, [1]),
    "batch.micro_batch_size": ({}, [1]),
    "batch.batches_per_step": ({}, [8]),
    "batch.global_size": ({"batch.batches_per_step": None, "batch.global_size": 16}, [32]),
    "batch.rounds": ({}, [2]),
    "batch.seq": ({}, [4]),
    "hardware.count": ({"parallel.data": None}, [8]),
    "parallel.pipeline": ({}, [1, 4]),
    "parallel.tensor": ({}, [2]),
    "parallel.context": ({"batch.seq": 8}, [2]),
    "parallel.data": ({}, [4]),
    "parallel.shard": ({"parallel.zero": 1}, [1]),
    "parallel.sequence": ({"parallel.tensor": 2}, [True]),
    "parallel.zero": ({"parallel.pipeline": 1}, [1, 2, 3]),
    "pipeline.schedule": ({}, ["gpipe", "interleaved-1f1b", "zb-v", "lockstep", "pipedream"]),
    "pipeline.chunks": ({"pipeline.schedule": "interleaved-1f1b"}, [3]),
    "pipeline.split": ({}, [[3, 1]]),
    "pipeline.placement": ({}, [[1, 0]]),
    "pipeline.stages.layers": (
        {"pipeline.stages": STAGES},
        [[{"layers": ["embed", "block.0..3"]}, {"layers": ["norm", "head"]}]],
    ),
    "pipeline.stages.device": (
        {"pipeline.stages": PLACED},
        [[stage | {"device": 1 - stage["device"]} for stage in PLACED]],
    ),
    "pipeline.max_in_flight": ({"pipeline.schedule": "auto"}, [1]),
    "training.recompute_modules": ({"training.recompute": "selective"}, [["mlp"], ["layernorm"]]),
    "training.lr": ({}, [0.5]),
    "training.weight_decay": ({}, [0, 0.1]),
    "training.loss.output": ({}, ["norm"]),
    "training.clip_grad_norm": ({}, [None, 2]),
    "training.loss_scale": ({"model.dtype": "fp16"}, [128, 100]),
    "runtime.framework": ({}, ["popart"]),
    "runtime.overlap": ({"parallel": {"tensor": 2, "data": 2}}, [False, ["data"], ["tensor"]]),
}
CONTEXTS = {"runtime.fp8_recipe": {"model.matmul_dtype": "fp8", "hardware.device": "b200"}}
"""What a switch needs beside it."""
# The keys that only some families take, with a value for each.
FAMILY_KEYS = {
    "mistral": {"window": 3},
    "gpt_neox": {"rope_width": 4, "parallel_residual": False},
    "gemma3_text": {"local_layers": [0], "local_rope_theta": 50, "attention_scale": 1}
    | {"logit_cap": 5},
    "llama4_text": {"no_rope_layers": [0], "chunk": 2, "qk_norm": False, "rope_interleaved": False}
    | {"temperature_scale": 1, "temperature_interval": 2},
    "deepseek_v2": {"q_lora_rank": 4, "kv_lora_rank": 4, "value_width": 4, "dense_layers": [0]},
    "mixtral": {"experts": 4, "experts_per_token": 1, "expert_ffn": 8, "shared_ffn": 8}
    | {"expert_groups": 2, "groups_per_token": 1, "routing_scale": 2, "aux_loss": 0.1}
    | {"renormalize_routing": False},
    "gpt_oss": {"swiglu_limit": 2, "swiglu_alpha": 1},
}
for family, sizes in FAMILY_KEYS.items():
    for name, size in sizes.items():
        CHANGES[f"model.transformer.{name}"] = ({"model.transformer.family": family}, [size])
for key in ("parallel.expert", "parallel.expert_tensor", "training.aux_loss"):
    CHANGES[key] = ({"model.transformer.family": "mixtral"}, [2])
CHANGES["model.transformer.temperature_scale"][0]["model.transformer.temperature_interval"] = 2
CHANGES["model.transformer.expert_groups"][0]["model.transformer.groups_per_token"] = 1
CHANGES["model.transformer.groups_per_token"][0]["model.transformer.expert_groups"] = 2
for key in ("runtime.routing", "runtime.expert_dispatch", "runtime.grouped_gemm"):
    CONTEXTS[key] = {"model.transformer.family": "mixtral", "parallel.expert": 2}
YARN = {"kind": "yarn", "factor": 4}
LONGROPE = {"kind": "longrope", "factor": 4, "short_factors": [1] * 4, "long_factors": [1] * 4}
SCALING_KEYS = [
    (YARN, {"kind": "linear", "factor": 2, "original_positions": 4, "attention_factor": 2}),
    (YARN, {"beta_fast": 8, "beta_slow": 2, "truncate": False}),
    (LONGROPE, {"short_factors": [2] * 4, "long_factors": [2] * 4}),
    ({"kind": "llama3", "factor": 8}, {"low_frequency_factor": 2, "high_frequency_factor": 8}),
]
for family, key in (("llama", "rope_scaling"), ("gemma3_text", "local_rope_scaling")):
    for scaling, sizes in SCALING_KEYS:
        context = {"model.transformer.family": family, f"model.transformer.{key}": scaling}
        for name, size in sizes.items():
            CHANGES.setdefault(f"model.transformer.{key}.{name}", (context, [size]))
BASE = tiny_lm(
    model__dtype="bf16",
    parallel__data=2,
    training={"optimizer": "adamw", "lr": 0.1, "clip_grad_norm": 1},
)
# torchtitan has no GPT-2, no tie across stages, and no replicas without FSDP beside a pipeline.
BASES = {
    "torchtitan": with_keys(
        BASE, **LLAMA, model__transformer__tied=False, parallel__zero=3, batch__seq=8
    )
}


def types_in(annotation):
    yield annotation
    for argument in () if get_origin(annotation) is Literal else get_args(annotation):
        yield from types_in(argument)


def leaves(section, prefix=""):
    """Each dotted key with its type. A list or a mapping of sections adds no part to the key."""
    for name, field in section.model_fields.items():
        types = types_in(field.annotation)
        inner = [each for each in types if isinstance(each, type) and issubclass(each, BaseModel)]
        if inner:
            yield from leaves(inner[0], f"{prefix}{name}.")
        else:
            yield prefix + name, field.annotation


def switch_values(annotation):
    types = list(types_in(annotation))
    words = [word for each in types if get_origin(each) is Literal for word in get_args(each)]
    return words + [False, True] * (bool in types)


def matches(key, patterns):
    return any(fnmatch(key, pattern) for pattern in patterns)


def bears(key, to):
    if matches(key, [each for keys in WITHOUT_BEARING.values() for each in keys] + OTHER_SOURCES):
        return False
    if to == "torchtitan":  # its positions rotate, and it has one value for each numerical switch
        return key not in ("model.transformer.positions", "runtime.framework")
    return (
        to != "torch-csv" or key in IN_A_SCHEDULE_FILE or not matches(key, NOT_IN_A_SCHEDULE_FILE)
    )


def outcome(scenario, to):
    try:
        return pipesim.export(scenario, to)
    except pipesim.ScenarioError as refusal:
        return refusal


@cache
def plain_export(to):
    return pipesim.export(BASES.get(to, BASE), to)


KEYS = dict(leaves(Scenario))
BEARING = [
    pytest.param(key, to, marks=() if to == "megatron" else pytest.mark.slow)
    for to in targets()
    for key in KEYS
    if bears(key, to)
]


@pytest.mark.parametrize(("key", "to"), BEARING)
def test_no_two_values_of_a_key_give_the_same_export(key, to):
    context, values = CHANGES.get(key, (CONTEXTS.get(key, {}), switch_values(KEYS[key])))
    assert values, f"Say in CHANGES how to vary {key}, or in WITHOUT_BEARING why it has none."
    base = with_keys(BASES.get(to, BASE), **context)
    first = outcome(base, to) if context else plain_export(to)
    path = "pipeline.stages" if key.startswith("pipeline.stages") else key
    texts = {}
    if not isinstance(first, Exception) and key in CHANGES and key != "runtime.overlap":
        texts[first.text] = "the first"
    for value in (x for x in values if not texts or with_keys(base, **{path: x}) != base):
        found = outcome(with_keys(base, **{path: value}), to)
        if isinstance(found, Exception):
            is_named = (
                key.rpartition(".")[2] in str(found)
                or found.key.startswith(path)
                or path.startswith(f"{found.key}.")
            )
            assert is_named or isinstance(first, Exception), found
        else:
            assert texts.setdefault(found.text, value) == value


def test_each_listed_key_is_in_the_schema():
    listed = [each for keys in WITHOUT_BEARING.values() for each in keys]
    listed += OTHER_SOURCES + IN_A_SCHEDULE_FILE + NOT_IN_A_SCHEDULE_FILE + list(CHANGES)
    assert [each for each in listed if not any(fnmatch(key, each) for key in KEYS)] == []


@pytest.mark.parametrize("name", ["weight_sharing", "sparse_wide_deep", "recsys"])
def test_a_model_that_is_no_transformer_is_written_whole_or_refused(name):
    model = pipesim.load(name).model
    for to in ("torch", "deepspeed"):
        keys = {"pipeline": {}, "parallel": {}, "hardware": {"device": "h200"}}
        written = pipesim.export(pipesim.load(name, keys), to).settings["model"]
        again = pipesim.load({"model": written}).model
        assert (again.layers, again.inputs, again.recsys) == (
            model.layers,
            model.inputs,
            model.recsys,
        )
    with pytest.raises(pipesim.ScenarioError, match="a GPT or a Llama"):
        pipesim.export(name, "megatron")


@pytest.mark.parametrize("to", ["megatron", "deepspeed", "torch"])
def test_a_hugging_face_config_is_written_as_its_sizes(tmp_path, to):
    for depth in (2, 4):
        path = tmp_path / f"{depth}.json"
        path.write_text(f'{{"model_type": "gpt2", "n_layer": {depth}}}')
        settings = pipesim.export(tiny_lm(model={"huggingface": str(path)}), to).settings
        if to == "megatron":
            assert settings["arguments"][:2] == ["--num-layers", str(depth)]
        else:
            assert settings["model"]["layers"] == depth
