"""Megatron-LM and Megatron-Core."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, get_args

from pipesim.cost.kernel_rules import eager, fused, megatron_experts
from pipesim.cost.profiles import Profile
from pipesim.frameworks.base import (
    ALWAYS,
    EITHER,
    NEVER,
    Framework,
    Launch,
    Overlaps,
    Refusal,
    broken,
    pipelined_zero_limits,
)
from pipesim.frameworks.megatron import arguments, launch, limits
from pipesim.hardware.device import Device
from pipesim.job import Job
from pipesim.model.graph import Graph
from pipesim.ops.attention import Attention
from pipesim.ops.embeddings import Embedding
from pipesim.ops.losses import CrossEntropy
from pipesim.ops.rotary import Rotary
from pipesim.partition.stages import Partition, Placement
from pipesim.scenario.runtime import Runtime, Traffic
from pipesim.schedule.catalogue import Entry

_LOSS_SCALE = 2.0**32

_KERNELS = Profile(
    "megatron",
    {
        **fused.POINTWISE,
        **megatron_experts.PLAIN,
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
_WITH_DEEPEP = replace(
    _TRANSFORMER_ENGINE, rules={**_TRANSFORMER_ENGINE.rules, **megatron_experts.FUSED}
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
    optional_axes = ("sequence", "context", "expert", "shard")
    recomputes_modules = True
    exported_switches: ClassVar = launch.SWITCHES
    unsettable_switches = ("runtime.cross_entropy",)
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
        """It turns `overlap_p2p_comm` off unless it interleaves, and its FSDP always overlaps."""
        asked = [each for each in get_args(Traffic) if runtime.overlaps(each)]
        kept = [each for each in asked if each != "pipeline" or job.interleaves]
        kept += ["data"] * (_uses_fsdp(job) and "data" not in kept)
        return {} if kept == asked else {"overlap": kept or False}

    def kernels(self, job: Job, graph: Graph, device: Device) -> Profile:
        if not device.transformer_engine:
            return _KERNELS
        return _WITH_DEEPEP if job.runtime.expert_dispatch == "deepep" else _TRANSFORMER_ENGINE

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
        yield from self.recompute_limits(job)
        yield from broken(limits.rules(job, graph))
        yield from super().parallelism_limits(job, graph)

    def split_limits(self, job: Job, partition: Partition) -> Iterator[Refusal]:
        yield from super().split_limits(job, partition)
        if not partition.graph or not partition.graph.transformer:
            return
        stage_of = {x.name: n for n, stage in enumerate(partition.stages) for x in stage.layers}
        predictors = {n for name, n in stage_of.items() if re.fullmatch(r"mtp\.\d+", name)}
        last = len(partition.stages) - 1
        if stage_of["norm"] not in (last, *predictors):
            reason = "it keeps the final norm with the head. Put `norm` in the last stage"
            yield Refusal("pipeline.stages", reason)
        is_early = min(predictors, default=last) <= last - job.pipeline_ranks
        if len(predictors) > 1 or is_early or stage_of["head"] != last:
            reason = "its heads are in the last stage, and its `mtp` layers in one rank's last"
            yield Refusal("pipeline.stages", reason)

    def overlaps(self, job: Job) -> Overlaps:
        # Two ranks can tell their transfers apart only if they overlap.
        interleaved = EITHER if job.pipeline_ranks > 2 else ALWAYS
        return {
            "tensor": EITHER if job.parallel.sequence else NEVER,
            "pipeline": interleaved if job.interleaves else NEVER,
            "data": ALWAYS if _uses_fsdp(job) else EITHER,
            "expert": EITHER if limits.can_hide_dispatch(job) else NEVER,
        }

    def inexpressible(self, job: Job, graph: Graph | None) -> Iterator[Refusal]:
        return launch.inexpressible(job, graph)

    def launch(self, job: Job, partition: Partition) -> Launch:
        return launch.launch(job, partition)


def _uses_fsdp(job: Job) -> bool:
    return job.trains and arguments.zero_stage(job) > 1


FRAMEWORK = Megatron()
