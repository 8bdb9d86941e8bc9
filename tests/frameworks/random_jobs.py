"""Random jobs within each framework's limits, and what must survive an export and an import."""

import random

from scenario_kit import tiny_lm, with_keys

import pipesim
from pipesim.frameworks.architecture import Architecture

YARN = {"kind": "yarn", "factor": 4, "original_positions": 4096}
LLAMA3 = {"kind": "llama3", "factor": 8}
EXPERTS = {"experts": 8, "experts_per_token": 2, "expert_ffn": 128}
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 32, "head_width": 48, "rope_width": 16}
LATENT |= {"value_width": 32, "dense_layers": [0], "shared_ffn": 256, **EXPERTS}
GROUPS = {"expert_groups": 4, "groups_per_token": 2}
BOTH = [
    {"family": "llama", "kv_heads": 2, "rope_theta": 500_000, "rope_scaling": LLAMA3},
    {"family": "llama", "ffn": 704},
    {"family": "deepseek_v2", **LATENT, "q_lora_rank": 0},
    {"family": "deepseek_v3", **LATENT, **GROUPS},
]
QWEN_LIKE = [
    {"family": "qwen3", "kv_heads": 4, "head_width": 64, "tied": True},
    {"family": "qwen3_moe", **EXPERTS, "renormalize_routing": True},
    {"family": "mixtral", "kv_heads": 2},
]
ONLY_MEGATRON = [
    {"family": "gpt2", "activation": "gelu", "attention_dropout": 0.2},
    {"family": "gpt2", "tied": False, "embedding_dropout": 0.1, "residual_dropout": 0.1},
    {"family": "llama", "rope_scaling": {"kind": "linear", "factor": 2}, "tied": True},
    {"family": "llama", "rope_scaling": YARN | {"beta_fast": 16, "attention_factor": 1.5}},
    {"family": "qwen2", "window": 16, "local_layers": [4, 5, 6, 7]},
    {"family": "mistral", "window": 32},
    {"family": "phi3", "rope_width": 24},
    {"family": "gpt_neox", "parallel_residual": False},
    {"family": "nemotron"},
    {"family": "qwen2_moe", **EXPERTS, "dense_layers": [0, 2]},
    {
        "family": "llama4_text",
        "experts": 4,
        "dense_layers": [0],
        "temperature_scale": 0,
        "chunk": 0,
    },
    {"family": "deepseek_v3", **LATENT, **GROUPS, "rope_scaling": YARN, "attention_scale": 0.2},
    {"family": "gpt_oss", **EXPERTS, "window": 8, "rope_scaling": YARN | {"truncate": False}},
]
MODELS = {"megatron": BOTH + QWEN_LIKE + ONLY_MEGATRON, "torchtitan": BOTH + QWEN_LIKE}
WITH_EXPERTS = ("deepseek", "qwen3_moe", "qwen2_moe", "mixtral", "llama4", "gpt_oss")


def random_job(seed, framework):
    """Seeds go through the models in turn. The rest is drawn until the framework takes it."""
    sizes = MODELS[framework][seed % len(MODELS[framework])]
    draw = random.Random(seed).choice
    while True:
        keys = _layout(draw, sizes) | CHOICES[framework](draw, sizes)
        scenario = with_keys(tiny_lm(runtime={"framework": framework}), **keys)
        try:
            pipesim.export(scenario, framework)
        except pipesim.ScenarioError as error:
            if "would refuse this" not in error.message:
                raise
        else:
            return scenario


def _layout(draw, sizes):
    whole = {"layers": 8, "hidden": 256, "heads": 8, "vocab": 1000, **sizes}
    tensor, replicas = draw([1, 2]), draw([2, 4])
    keys = {
        "model": {"transformer": whole, "dtype": "bf16"},
        "hardware": {"device": "b200"},
        "batch": {"micro_batch_size": draw([1, 2]), "batches_per_step": 8, "seq": 64},
        "parallel": {"tensor": tensor, "sequence": tensor > 1, "data": replicas},
        "parallel.context": draw([1, 1, 2]),
        "training": {"lr": draw([3e-4, 0.1]), "clip_grad_norm": draw([None, 0.5])},
        "training.weight_decay": draw([None, 0.1]),
    }
    if sizes["family"].startswith(WITH_EXPERTS):
        keys["parallel.expert"] = draw([1, 2])
        keys["parallel.expert_tensor"] = draw([1, tensor])
        keys["runtime.routing"] = draw(["learned", "balanced"])
        keys["runtime.expert_dispatch"] = draw(["all-to-all", "all-to-all", "deepep"])
    return keys


def _stages(draw, ranks, schedules):
    if ranks == 1:
        return {"parallel.pipeline": 1}
    schedule = draw(schedules)
    splits = {2: [[5, 3], [8, 0]], 4: [[0, 3, 3, 2], [2, 3, 2, 1]], 8: [[1] * 8]}
    split = draw([None, *splits[ranks * (1 if schedule in ("1f1b", "gpipe") else 2)]])
    return {"parallel.pipeline": ranks, "pipeline": {"schedule": schedule, "split": split}}


def _fp8(draw, recipes):
    recipe = draw([None, None, *recipes])
    return {"model.matmul_dtype": recipe and "fp8", "runtime.fp8_recipe": recipe}


def _megatron(draw, sizes):
    ranks, dtype = draw([1, 2, 4]), draw(["bf16", "bf16", "fp16", "fp32"])
    zero, recompute = (
        draw([0, 1, 2, 3][: 4 if ranks == 1 else 2]),
        draw(["none", "selective", "full"]),
    )
    keys = _stages(draw, ranks, ["1f1b", "interleaved-1f1b"]) | {
        "model.dtype": dtype,
        "parallel.zero": zero,
        "parallel.shard": draw([None, 2]) if zero else None,
        "training.optimizer": "adamw" if zero else draw(["adamw", "sgd"]),
        "training.recompute": recompute,
        "runtime.attention": draw(["flash", "flash-2", "fused", "unfused"]),
        "runtime.context_exchange": draw(["ring", "all-gather"]),
        "runtime.loss_scaling": draw(["per-token", "mean-of-means"]),
        "runtime.overlap": [x for x in ("tensor", "data", "pipeline", "expert") if draw([0, 1])],
        "runtime.cuda_graphs": draw([False, False, True]),
    }
    if recompute == "selective":
        keys["training.recompute_modules"] = draw([["core_attn"], ["layernorm", "core_attn"]])
    if dtype == "bf16":
        keys |= _fp8(draw, ["tensorwise", "blockwise", "mxfp8"])
        keys["runtime.gradient_dtype"] = draw([None, "bf16"])
        keys["runtime.moment_dtype"] = draw([None, "bf16"]) if zero else None
    if sizes["family"].startswith(WITH_EXPERTS):
        keys["training.aux_loss"] = draw([None, 0.01])
        keys["runtime.grouped_gemm"] = draw([True, False])
    if sizes["family"] == "deepseek_v3":
        keys["training.mtp_layers"] = draw([0, 1, 2])
    return keys


def _torchtitan(draw, sizes):
    ranks = draw([1, 2, 4]) if sizes in BOTH else 1
    schedules = ["1f1b", "gpipe", "interleaved-1f1b", "looped-bfs", "interleaved-zb"]
    zero = draw([0, 2, 3, 3])
    return {
        **_stages(draw, ranks, [*schedules, "zb-v", "dualpipe-v"]),
        **_fp8(draw, ["tensorwise", "rowwise", "mxfp8"]),
        "batch.rounds": draw([1, 2]) if ranks > 1 else 1,
        "parallel.zero": zero,
        "parallel.shard": draw([None, 2]) if zero else None,
        "training.master_weights": draw([True, True, False]),
        "training.recompute": draw(["none", "selective-op", "full"]),
        "runtime.compile": draw([True, False]),
        "runtime.overlap": ["data", "pipeline", *draw([[], ["tensor"]])],
    }


CHOICES = {"megatron": _megatron, "torchtitan": _torchtitan}


def facts(scenario):
    estimate = pipesim.estimate(scenario)
    job, training, runtime = estimate.job, estimate.job.training, estimate.job.runtime
    return {
        "model": Architecture.of(job, estimate.setup.graph).traits,
        "formats": (job.dtype, job.model.quantized, training.master_weights),
        "degrees": job.parallel.model_dump(exclude={"shard"}) | {"zero_ranks": job.zero_ranks},
        "batch": (job.batch.micro_batch_size, job.micro_batches, job.batch.rounds, job.batch.seq),
        "stages": (job.pipeline.schedule, [each.layers for each in estimate.stages]),
        "update": (training.optimizer, training.lr, training.decay_rate, training.clip_grad_norm),
        "loss": (runtime.loss_scaling, training.first_loss_scale, training.aux_loss),
        "recompute": (training.recompute, training.recompute_modules),
        "figures": (estimate.parameters, estimate.step_time_s, estimate.peak_memory_bytes),
    }
