"""Megatron-LM and Megatron-Core."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, get_args

from pipesim.cost.kernel_rules import eager, fused, megatron_experts
from pipesim.cost.profiles import Profile
from pipesim.formats import NARROW_FORMATS
from pipesim.frameworks import flags
from pipesim.frameworks.base import (
    ALWAYS,
    EITHER,
    NEVER,
    Framework,
    Launch,
    Overlaps,
    Refusal,
    pipelined_zero_limits,
)
from pipesim.frameworks.megatron import arguments
from pipesim.hardware.cluster import devices_of
from pipesim.hardware.device import Device
from pipesim.job import Job
from pipesim.model.families import FAMILIES
from pipesim.model.graph import Graph
from pipesim.ops.attention import Attention
from pipesim.ops.embeddings import Embedding
from pipesim.ops.losses import CrossEntropy
from pipesim.ops.rotary import Rotary
from pipesim.partition.stages import Partition, Placement
from pipesim.scenario.runtime import Runtime, Traffic
from pipesim.schedule.catalogue import Entry

_LOSS_SCALE = 2.0**32
_BLACKWELL = 10
"""Its compute capability."""

_KERNELS = Profile(
    "megatron",
    {
        **fused.POINTWISE,
        **megatron_experts.RULES,
        CrossEntropy: fused.cross_entropy,
        Embedding: eager.embedding,
        Rotary: eager.rotary,
        Attention: eager.packed_attention,
    },
    vocab_multiple=128,
    merges_projections=True,
    softmax="fused_if_small",
    fp32_gradients=True,
    copies_to_main_grad=True,
    hides_backward_collectives=True,
    stops_for_loss=True,
    casts_weights_once=True,
)
_TRANSFORMER_ENGINE = replace(
    _KERNELS,
    rules={op: rule for op, rule in _KERNELS.rules.items() if op is not Rotary},
    placeholder_gradients=True,
    pads_heads=False,
)
PORTED_KERNELS = replace(
    _KERNELS, fp32_gradients=False, fuses_accumulation=False, hides_backward_collectives=False
)
"""What is left of them where another framework has taken over Megatron's layers."""


class Megatron(Framework):
    title = "Megatron-core"
    switches: ClassVar = {
        "loss_scaling": "mean-of-means",
        "decayed_weights": "matrices",
        "overlap": ["pipeline"],
    }
    schedules = ("1f1b", "interleaved-1f1b")
    device_kinds = ("gpu", "cpu")
    deals_stages_in_order = has_export = True
    flags = arguments.ARGUMENTS
    exported_switches: ClassVar = {"runtime.decayed_weights": ("matrices",)}
    fixes: ClassVar = {
        "tie-gradient-not-reduced": "Set finalize_model_grads_func on the config that the model "
        "uses, and have get_embedding_ranks list every holder.",
        "replica-gradient-not-reduced": "Set finalize_model_grads_func on the config that the "
        "model uses. Under sequence parallelism, set sequence_parallel = True on each replicated "
        "weight.",
        "tie-counted-twice-in-norm": "Set shared = True on every copy but the first.",
        "mean-of-means": "Turn on calculate_per_token_loss (`loss_scaling: per-token`).",
    }

    def runtime_defaults(self, job: Job) -> dict[str, Any]:
        """Without `calculate_per_token_loss`, each context rank divides by its own count."""
        stated = job.stated.runtime
        is_per_token = stated.states("loss_scaling") and stated.loss_scaling == "per-token"
        by_shard = job.parallel.context > 1 and not is_per_token
        return super().runtime_defaults(job) | ({"context_loss": "per-shard"} if by_shard else {})

    def training_defaults(self, job: Job) -> dict[str, Any]:
        loss_scale = _LOSS_SCALE if job.dtype == "fp16" else None
        return super().training_defaults(job) | {"loss_scale": loss_scale}

    def overridden(self, job: Job, runtime: Runtime) -> dict[str, Any]:
        """It turns `overlap_p2p_comm` off unless it interleaves."""
        if job.interleaves or not runtime.overlaps("pipeline"):
            return {}
        rest = [each for each in get_args(Traffic) if each != "pipeline" and runtime.overlaps(each)]
        return {"overlap": rest or False}

    def kernels(self, job: Job, graph: Graph, device: Device) -> Profile:
        return _TRANSFORMER_ENGINE if device.transformer_engine else _KERNELS

    def schedule_limits(self, job: Job, schedule: Entry, placement: Placement) -> Iterator[Refusal]:
        interleaves = schedule.name == "interleaved-1f1b" and len(placement) > 1
        if interleaves and job.pipeline_ranks in (1, len(placement)):
            reason = "it interleaves at least 2 chunks on at least 2 ranks. Use 1f1b"
            yield Refusal("pipeline.schedule", reason)
        yield from super().schedule_limits(job, schedule, placement)

    def micro_batch_rules(self, job: Job, schedule: str, stages: int) -> Iterator[tuple[bool, str]]:
        if schedule == "interleaved-1f1b":
            ranks = job.pipeline_ranks
            yield (
                job.micro_batches % ranks == 0,
                f"a multiple of {ranks} micro-batches to interleave",
            )

    def parallelism_limits(self, job: Job, graph: Graph | None) -> Iterator[Refusal]:
        yield from pipelined_zero_limits(job)
        if job.training and not job.training.master_weights and job.dtype in NARROW_FORMATS:
            reason = "its optimizers always keep master weights. Remove `training.master_weights`"
            yield Refusal("training.master_weights", reason)
        uses_sgd = job.training and job.training.optimizer == "sgd"
        if uses_sgd and job.parallel.zero and job.weight_replicas > 1:
            reason = "its distributed optimizer takes Adam, not SGD"
            yield Refusal("parallel.zero", f"{reason}. Use adamw, or `parallel.zero: 0`")
        has_experts = job.training and graph and graph.expert_weights
        if has_experts and job.parallel.tensor > 1 and not job.parallel.sequence:
            reason = "it trains experts on tensor ranks only with `parallel.sequence`. Turn that on"
            yield Refusal("parallel.sequence", reason)
        yield from super().parallelism_limits(job, graph)

    def split_limits(self, job: Job, partition: Partition) -> Iterator[Refusal]:
        yield from super().split_limits(job, partition)
        last_layers = [layer.name for layer in partition.stages[-1].layers]
        if partition.graph and partition.graph.transformer and "norm" not in last_layers:
            reason = "it keeps the final norm with the head. Put `norm` in the last stage"
            yield Refusal("pipeline.stages", reason)

    def overlaps(self, job: Job) -> Overlaps:
        # Two ranks can tell their transfers apart only if they overlap.
        interleaved = EITHER if job.pipeline_ranks > 2 else ALWAYS
        return {
            "tensor": EITHER if job.parallel.sequence else NEVER,
            "pipeline": interleaved if job.interleaves else NEVER,
            "expert": EITHER if job.interleaves or job.pipeline_ranks == 1 else NEVER,
        }

    def inexpressible(self, job: Job, graph: Graph | None) -> Iterator[Refusal]:
        sizes, model = graph and graph.transformer, job.model
        if not sizes or FAMILIES[sizes.family].is_encoder or job.training is None:
            key = "model.transformer.family" if model.transformer else f"model.{model.source}"
            reason = "Megatron's arguments describe the training of a GPT or a Llama."
            yield Refusal(key if job.training else "training", reason)
            return
        for key, what in arguments.without_argument(sizes, job).items():
            if what:
                yield Refusal(key, f"Megatron has no argument for {what}.")

    def launch(self, job: Job, partition: Partition) -> Launch:
        groups = arguments.spelled(flags.write(self.flags, job, partition))
        environment = _environment(job)
        exports = [f"# Before launching: export {name}={to}\n" for name, to in environment.items()]
        settings = {
            "world_size": job.world_size,
            "layout": arguments.layout(partition),
            "arguments": [word for group in groups for word in group],
            "environment": environment,
        }
        notes = []
        if flags.SplitJob(job, partition).sizes.padding_index is not None:
            notes = ["Megatron's embedding has no padding row: that token trains as the others do."]
        text = " \\\n".join(map(shlex.join, groups)) + "\n" + "".join(exports)
        return Launch(text, settings, notes)


def _environment(job: Job) -> dict[str, str]:
    """Megatron asserts both: one connection for tensor parallelism, and more than one for FSDP."""
    if job.parallel.zero > 1 and job.replicas > 1:
        return {"CUDA_DEVICE_MAX_CONNECTIONS": "8"}  # CUDA's default
    is_blackwell = all(each.compute_capability >= _BLACKWELL for each in devices_of(job.hardware))
    if job.parallel.tensor > 1 and not is_blackwell:
        return {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    return {}


FRAMEWORK = Megatron()
