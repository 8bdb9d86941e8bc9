"""Arguments for Megatron-LM's pretrain_gpt.py. Names and rules are those of commit d98e8a64dd."""

import shlex
from operator import attrgetter
from typing import Any

from pipesim.errors import ScenarioError
from pipesim.exporting import retargeting
from pipesim.exporting.result import Export
from pipesim.hardware.cluster import Cluster
from pipesim.job import Job
from pipesim.model.families import FAMILIES
from pipesim.ops.norms import LayerNorm
from pipesim.program.frameworks import limits
from pipesim.scenario.transformer import Transformer
from pipesim.simulation.setup import Setup

Flags = dict[str, Any]
"""True is a flag without a value. False and None are left out."""

# Its own fused loss still keeps fp32 logits, and it refuses Transformer Engine's in-place one.
SWITCHES = {**retargeting.SOUND_SWITCHES, "runtime.decayed_weights": ("matrices",)}

_LETTERS = {"embed": "E", "norm": "", "head": "L"}
# pretrain_gpt.py takes --rope-scaling-factor, but never passes it on to the model.
_LLAMA3_SCALING = {
    "factor": 8,
    "low_frequency_factor": 1,
    "high_frequency_factor": 4,
    "original_positions": 8192,
}


def export(source: Setup) -> Export:
    sizes = source.graph and source.graph.transformer
    if not sizes or FAMILIES[sizes.family].is_encoder or source.job.training is None:
        message = "Megatron's arguments describe the training of a GPT or a Llama."
        model = source.job.model
        key = "model.transformer.family" if model.transformer else f"model.{model.source}"
        raise ScenarioError(message, key if source.job.training else "training")
    faults = _inexpressible(sizes, source.job)
    retargeting.refuse_first(faults, "Megatron has no argument for {}.")
    setup, notes = retargeting.retargeted(source, "megatron", SWITCHES)
    job, layout = setup.job, _layout(setup)
    retargeting.refuse_limits("megatron", limits(job, setup.partition))
    retargeting.refuse_overflow(setup)
    if sizes.padding_index is not None:
        notes.append("Megatron's embedding has no padding row: that token trains as the others do.")

    flags = _model(sizes, job) | _parallelism(job, layout) | _training(job)
    groups = [
        [f"--{name}"] if value is True else [f"--{name}", str(value)]
        for name, value in flags.items()
        if value is not None and value is not False
    ]
    environment = _environment(job)
    exports = [
        f"# Before launching: export {name}={value}\n" for name, value in environment.items()
    ]
    return Export(
        to="megatron",
        text=" \\\n".join(map(shlex.join, groups)) + "\n" + "".join(exports),
        settings={
            "world_size": job.pipeline_ranks * job.parallel.tensor * job.replicas,
            "layout": layout,
            "arguments": [word for group in groups for word in group],
            "environment": environment,
        },
        notes=notes,
        scenario=setup.scenario,
    )


def _inexpressible(sizes: Transformer, job: Job) -> dict[str, Any]:
    assert job.training
    model, loss, scaling = job.model, job.training.loss, sizes.rope_scaling
    gelus = ("gelu", "gelu_tanh") if sizes.ffn_bias else ("gelu",)  # tanh is its fused bias + GELU
    activations = ("silu",) if FAMILIES[sizes.family].gated else gelus
    dropouts_differ = model.dropout is None and sizes.embedding_dropout != sizes.residual_dropout
    of_sizes = {
        "activation": sizes.activation not in activations,
        "output_bias": sizes.output_bias != sizes.ffn_bias,
        "qkv_bias": sizes.ffn_bias and not sizes.qkv_bias,
        "embedding_dropout": dropouts_differ,
        "distinct_blocks": sizes.distinct_blocks not in (None, sizes.layers),
        "extra_heads": sizes.extra_heads,
        "padding_index": model.transformer and sizes.padding_index is not None,
        "rope_theta": (sizes.rope_theta or 0) % 1,
    }
    if scaling and scaling.kind == "linear":
        of_sizes["rope_scaling.factor"] = scaling.factor % 1
    elif scaling:
        for name, only in _LLAMA3_SCALING.items():
            of_sizes[f"rope_scaling.{name}"] = getattr(scaling, name) != only
    beside = {
        "activation": "" if sizes.ffn_bias or FAMILIES[sizes.family].gated else " without ffn_bias",
        "output_bias": f" beside ffn_bias {sizes.ffn_bias}",
        "qkv_bias": f" beside ffn_bias {sizes.ffn_bias}",
        "embedding_dropout": f" beside residual_dropout {sizes.residual_dropout}",
    }
    faults = {
        f"model.transformer.{key}" if model.transformer else "model.huggingface": (
            f"{key} {attrgetter(key)(sizes)}{beside.get(key, '')}".lower()
        )
        for key, applies in of_sizes.items()
        if applies
    }
    return faults | {
        "model.frozen": model.frozen and "frozen weights",
        "model.dtype": model.dtype == "fp64" and "fp64",
        "training.loss.op": loss.op != "cross_entropy" and f"a {loss.op} loss",
        "training.loss.output": loss.output not in (None, "head") and "a loss before the head",
    }


def _layout(setup: Setup) -> str:
    """E is the embedding, t a block, and L the final norm with the head and the loss."""
    stages = setup.partition.stages
    letters = ("".join(_LETTERS.get(each.name, "t") for each in stage.layers) for stage in stages)
    return "|".join(letters)


def _environment(job: Job) -> dict[str, str]:
    """Megatron asserts both: one connection for tensor parallelism, and more than one for FSDP."""
    if job.parallel.zero > 1 and job.replicas > 1:
        return {"CUDA_DEVICE_MAX_CONNECTIONS": "8"}  # CUDA's default
    is_blackwell = all(each.name.lower() == "b200" for each in Cluster.of(job).devices)
    if job.parallel.tensor > 1 and not is_blackwell:
        return {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    return {}


def _model(sizes: Transformer, job: Job) -> Flags:
    family, rate, scaling = FAMILIES[sizes.family], job.model.dropout, sizes.rope_scaling
    is_grouped = sizes.kv_heads != sizes.heads
    is_llama3 = scaling is not None and scaling.kind == "llama3"
    return {
        "num-layers": sizes.layers,
        "hidden-size": sizes.hidden,
        "ffn-hidden-size": sizes.ffn,
        "num-attention-heads": sizes.heads,
        "kv-channels": sizes.head_width,
        "group-query-attention": is_grouped,
        "num-query-groups": is_grouped and sizes.kv_heads,
        "vocab-size": sizes.vocab,
        "untie-embeddings-and-output-weights": not sizes.tied,
        "seq-length": job.batch.seq,
        "max-position-embeddings": max(sizes.positions or 0, job.batch.seq or 0),
        "position-embedding-type": "rope" if family.rotary else "learned_absolute",
        "rotary-base": sizes.rope_theta and int(sizes.rope_theta),
        "use-rope-scaling": is_llama3,
        "rope-scaling-factor": scaling and is_llama3 and scaling.factor,
        "rotary-seq-len-interpolation-factor": scaling and not is_llama3 and int(scaling.factor),
        "swiglu": family.gated,
        "no-bias-gelu-fusion": sizes.activation == "gelu",  # the fused kernel is the tanh form
        "normalization": "LayerNorm" if family.norm is LayerNorm else "RMSNorm",
        "norm-epsilon": sizes.norm_epsilon,
        "disable-bias-linear": not sizes.ffn_bias,
        "add-qkv-bias": sizes.qkv_bias and not sizes.ffn_bias,
        "hidden-dropout": sizes.residual_dropout if rate is None else rate,
        "attention-dropout": sizes.attention_dropout if rate is None else rate,
        "bf16": job.model.dtype == "bf16",
        "fp16": job.model.dtype == "fp16",
    }


def _parallelism(job: Job, layout: str) -> Flags:
    parallel, runtime = job.parallel, job.runtime
    zero = parallel.zero if job.replicas > 1 else 0
    splits_sequence = parallel.sequence and parallel.tensor > 1
    overlaps_data = runtime.overlaps("data") and job.replicas > 1
    interleaves = layout.count("|") >= job.pipeline_ranks
    return {
        "tensor-model-parallel-size": parallel.tensor,
        "sequence-parallel": splits_sequence,
        "pipeline-model-parallel-size": job.pipeline_ranks,
        "pipeline-model-parallel-layout": job.pipeline_ranks > 1 and layout,
        "use-distributed-optimizer": zero > 0,
        "use-megatron-fsdp": zero > 1,
        "data-parallel-sharding-strategy": {2: "optim_grads", 3: "optim_grads_params"}.get(zero),
        "ckpt-format": zero > 1 and "fsdp_dtensor",
        "overlap-grad-reduce": overlaps_data,
        "overlap-param-gather": overlaps_data and zero > 0,
        "tp-comm-overlap": runtime.overlaps("tensor") and splits_sequence,
        "no-overlap-p2p-communication": interleaves and not runtime.overlaps("pipeline"),
        "attention-backend": "unfused" if runtime.attention == "unfused" else None,
    }


def _training(job: Job) -> Flags:
    """Most of these are written because Megatron's own default is another."""
    training, size = job.training, job.batch.micro_batch_size
    assert training
    has_lr, is_fp16 = training.states("lr"), job.model.dtype == "fp16"
    return {
        "micro-batch-size": size,
        "global-batch-size": size * job.micro_batches * job.replicas,
        "optimizer": "sgd" if training.optimizer == "sgd" else "adam",
        "sgd-momentum": 0.0 if training.optimizer == "sgd" else None,
        "lr": has_lr and training.lr,
        "lr-decay-style": has_lr and "constant",
        "weight-decay": training.decay_rate,
        "clip-grad": training.clip_grad_norm or 0.0,
        "initial-loss-scale": is_fp16 and training.loss_scale,
        "hysteresis": is_fp16 and 1,
        "calculate-per-token-loss": job.runtime.loss_scaling == "per-token",
        "recompute-granularity": training.recompute != "none" and training.recompute,
        "recompute-method": training.recompute == "full" and "uniform",
        "recompute-num-layers": 1 if training.recompute == "full" else None,
    }
