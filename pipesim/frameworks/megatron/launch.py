"""A job as the arguments of pretrain_gpt.py, and what those cannot say."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from pipesim.errors import ScenarioError
from pipesim.frameworks import flags
from pipesim.frameworks.architecture import Architecture, beyond_a_language_model, lost_traits
from pipesim.frameworks.base import Launch, Refusal, Rule, broken
from pipesim.frameworks.megatron.arguments import ARGUMENTS, zero_stage
from pipesim.frameworks.megatron.model import MODEL, read_model
from pipesim.frameworks.megatron.spellings import canonical, spelled
from pipesim.frameworks.megatron.stages import layout
from pipesim.hardware.cluster import devices_of
from pipesim.hardware.device import BLACKWELL
from pipesim.job import Job
from pipesim.model.graph import Graph
from pipesim.partition.stages import Partition

SWITCHES = {
    "runtime.decayed_weights": ("matrices",),
    "runtime.context_loss": ("global", "per-shard"),
    "runtime.attention": ("flash", "flash-2", "fused", "unfused"),
    "runtime.cuda_graphs": (False, True),
    "runtime.gradient_dtype": (None, "fp32", "bf16", "fp16"),
    "runtime.moment_dtype": (None, "fp32", "bf16", "fp16"),
    "runtime.fp8_recipe": (None, "tensorwise", "blockwise", "mxfp8"),
    "runtime.context_exchange": ("ring", "all-to-all", "all-gather"),
    "runtime.routing": ("learned", "balanced", "padded"),
    "runtime.expert_dispatch": ("all-to-all", "all-gather", "deepep"),
    "runtime.grouped_gemm": (True, False),
}


def launch(job: Job, partition: Partition) -> Launch:
    arch = flags.SplitJob(job, partition).arch
    arguments = flags.written(MODEL, arch) | flags.write(ARGUMENTS, job, partition)
    groups = spelled(arguments)
    environment = _environment(job)
    exports = [f"# Before launching: export {name}={to}\n" for name, to in environment.items()]
    words = [word for group in groups for word in group]
    settings = {
        "world_size": job.world_size,
        "layout": layout(partition),
        "arguments": words,
        "environment": environment,
    }
    text = " \\\n".join(map(shlex.join, groups)) + "\n" + "".join(exports)
    return Launch(text, settings, [*_notes(arch, arguments)])


def _notes(arch: Architecture, arguments: Mapping[str, Any]) -> Iterator[str]:
    if arch.sizes.padding_index is not None:
        yield "Megatron's embedding has no padding row: that token trains as the others do."
    if "lr" in arguments:
        yield "A scenario has a constant learning rate and Adam's default betas. Keep your own."
    if "cross-entropy-loss-fusion" in arguments:
        yield (
            "Megatron refuses Transformer Engine's in-place loss. Its native fusion stands in, "
            "which keeps fp32 logits as the unfused loss does."
        )
    if arch.moe and (weight := arguments.get("moe-aux-loss-coeff")):
        layers = arch.sizes.layers - len(arch.dense_layers)
        alike = weight * arch.moe.routing.top_k / layers
        yield (
            "Megatron sums a balancing loss over the expert layers and divides it by top-k, where "
            f"transformers takes one mean. For a weight from transformers, {alike:.3g} pulls alike."
        )


def _environment(job: Job) -> dict[str, str]:
    """Megatron asserts both: one connection for tensor or context ranks, and more for FSDP."""
    if zero_stage(job) > 1:
        return {"CUDA_DEVICE_MAX_CONNECTIONS": "8"}  # CUDA's default
    if job.hides_dispatch:
        return {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}  # as it advises, or the streams take turns
    is_blackwell = all(each.compute_capability >= BLACKWELL for each in devices_of(job.hardware))
    if job.parallel.ranks_per_layer > 1 and not is_blackwell:
        return {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    return {}


def inexpressible(job: Job, graph: Graph | None) -> Iterator[Refusal]:
    if not graph or not graph.family or graph.family.is_encoder or job.training is None:
        key = "model.transformer.family" if job.model.transformer else f"model.{job.model.source}"
        reason = "Megatron's arguments describe the training of a decoder, as of a GPT or a Llama."
        yield Refusal(key if job.training else "training", reason)
        return
    arch = Architecture.of(job, graph)
    for key, what in (*_lost_in_round_trip(job, arch), *beyond_a_language_model(job)):
        yield Refusal(key, f"Megatron has no argument for {what}.")
    for key, reason in broken(_export_rules(job, arch)):
        yield Refusal(key, f"Megatron {reason}.")


def _lost_in_round_trip(job: Job, arch: Architecture) -> Iterator[tuple[str, str]]:
    settings = canonical(flags.written(MODEL, arch) | {"seq-length": arch.seq})
    try:
        read_back = Architecture.from_keys(read_model(settings), arch.seq)
    except ScenarioError as error:  # as when a factor below 1 is rounded down
        yield f"model.{job.model.source}", f"this model ({error})"
    else:
        yield from lost_traits(job, arch, read_back)


def _export_rules(job: Job, arch: Architecture) -> Iterator[Rule]:
    assert job.training
    runtime, each_round = job.runtime, job.batch.batches_per_step or 1
    yield "model.dtype", job.dtype == "fp64", "has no argument for fp64"
    yield (
        "batch.rounds",
        job.batch.rounds > 1 and job.pipeline_ranks > 1,
        f"runs its pipeline once in a step. Use 1 round of {each_round * job.batch.rounds}",
    )
    is_global = runtime.loss_scaling == "per-token" or job.parallel.context == 1
    yield (
        "runtime.context_loss",
        runtime.states("context_loss") and (runtime.context_loss == "global") != is_global,
        "counts the context ranks' targets together with `loss_scaling: per-token`, and only then",
    )
    yield (
        "runtime.cross_entropy",
        runtime.cross_entropy == "chunked",
        "has no chunked loss. Use unfused or fused",
    )
    yield "model.matmul_dtype", job.model.quantized not in (None, "fp8"), "is exported only in fp8"
    has_yarn = arch.get("rope_scaling.kind") == "yarn" and not arch.attention.latent
    yield (
        "training.mtp_layers" if job.training.mtp_layers else "model.transformer.extra_heads",
        (job.training.mtp_layers or arch.sizes.extra_heads)
        and (has_yarn or not arch.family.rotary),
        "has multi-token prediction only with plain rotary positions",
    )
    yield (
        "runtime.gradient_dtype",
        runtime.gradient_dtype not in (None, "fp32", job.dtype),
        "keeps gradients in fp32, or in the model's format",
    )
    yield (
        "runtime.moment_dtype",
        runtime.moment_dtype not in (None, "fp32") and job.training.optimizer == "sgd",
        "narrows only Adam's moments",
    )
    yield (
        "runtime.fp8_recipe",
        runtime.fp8_recipe and job.model.matmul_dtype != "fp8",
        "takes a recipe only for fp8 matmuls",
    )
