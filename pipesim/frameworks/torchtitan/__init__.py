"""torchtitan v0.2.2 to 0.5.0: PyTorch's schedules and FSDP, in a training loop of its own."""

from collections.abc import Iterator
from typing import Any, ClassVar

from pipesim.cost.profiles import Profile
from pipesim.frameworks.base import (
    ALWAYS,
    EITHER,
    NEVER,
    Framework,
    Launch,
    Overlaps,
    Refusal,
    Rule,
    Ties,
    broken,
    consecutive_layer_limits,
    key_head_limits,
)
from pipesim.frameworks.pytorch import FRAMEWORK as PYTORCH
from pipesim.frameworks.torchtitan import config, launch
from pipesim.frameworks.torchtitan.kernels import kernels
from pipesim.frameworks.torchtitan.split import blocks_by_stage
from pipesim.hardware.device import Device
from pipesim.job import Job
from pipesim.model.graph import Graph
from pipesim.partition.stages import Partition, Placement
from pipesim.schedule.catalogue import Entry, entry_for


class Torchtitan(Framework):
    title = "torchtitan"
    # Its loop divides by the step's targets, and clips by the norm over all stages. It has no code
    # for a weight that two stages hold.
    switches: ClassVar = {
        "tie_gradient": "none",
        "attention": "fused",
        "context_exchange": "all-gather",
    }
    schedules = PYTORCH.schedules
    recompute_policies = ("none", "selective-op", "full")
    device_kinds = ("gpu", "cpu")
    optional_axes = ("sequence", "context", "expert", "shard")
    has_export = True
    flags = config.CONFIG
    exported_switches: ClassVar = launch.SWITCHES
    unsettable_switches = launch.UNSETTABLE_SWITCHES
    fixes: ClassVar = {
        "tie-gradient-not-reduced": "torchtitan cannot tie weights across stages. Set "
        "enable_weight_tying = False in the flavor, or pipeline_parallel_degree = 1.",
        "mean-of-means": "Update to v0.2.2 or later, whose loop divides the summed loss by the "
        "step's valid tokens (`loss_scaling: per-token`).",
        "samples-reweighted": "Build the schedule with scale_grads=False, as v0.2.2 and later do.",
        "clip-norm-per-stage": "Clip with torchtitan.distributed.utils.clip_grad_norm_, and give "
        "it pp_mesh (`clip_norm: global`).",
        "recompute-rng-differs": "Keep activation_checkpoint.preserve_rng_state = true.",
    }

    def pairs_passes(self, schedule: Entry) -> bool:
        """`pipeline_parallel_expert_parallel_overlap` is on by default."""
        return schedule.name == "dualpipe-v"

    def own_split(self, blocks: int, stages: int) -> list[int] | None:
        return blocks_by_stage(blocks, stages)

    def kernels(self, job: Job, graph: Graph, device: Device) -> Profile:
        return kernels(job, graph, device)

    def runtime_defaults(self, job: Job) -> dict[str, Any]:
        defaults = super().runtime_defaults(job)
        if _recomputes(job):  # which it refuses beside paired passes
            defaults.pop("overlap", None)
        return defaults

    def micro_batch_rules(self, job: Job, schedule: str, stages: int) -> Iterator[tuple[bool, str]]:
        return PYTORCH.micro_batch_rules(job, schedule, stages)

    def schedule_limits(self, job: Job, schedule: Entry, placement: Placement) -> Iterator[Refusal]:
        yield from super().schedule_limits(job, schedule, placement)
        if job.pipeline_ranks == 1 and len(placement) > 1:
            reason = "it has stages only on 2 ranks or more. Use 1f1b"
            yield Refusal("pipeline.schedule", reason)

    def placement_limits(self, job: Job, placement: Placement, ties: Ties) -> Iterator[Refusal]:
        ranks, schedule = job.pipeline_ranks, entry_for(job.pipeline.schedule)
        chunks = len(placement) // ranks
        if self.runs(schedule) and [*placement] != [*schedule.place(ranks, chunks)]:
            reason = "its schedule decides the stages' ranks. Leave the devices out"
            yield Refusal("pipeline.placement", reason)
        if ranks > 1 and (ties.most_holders > 1 or ties.share_a_device):
            reason = "it does not combine tied weights with a pipeline. Untie them, or use 1 rank"
            yield Refusal("parallel.pipeline", reason)
        yield from super().placement_limits(job, placement, ties)

    def parallelism_limits(self, job: Job, graph: Graph | None) -> Iterator[Refusal]:
        yield from key_head_limits(job, graph)
        yield from self.recompute_limits(job)
        yield from broken(_rules(job, graph))
        yield from super().parallelism_limits(job, graph)

    def split_limits(self, job: Job, partition: Partition) -> Iterator[Refusal]:
        return consecutive_layer_limits(partition)

    def overlaps(self, job: Job) -> Overlaps:
        pairs = self.pairs_passes(entry_for(job.pipeline.schedule)) and not _recomputes(job)
        return {
            "tensor": EITHER if job.parallel.sequence and job.runtime.compile else NEVER,
            "data": ALWAYS,
            "pipeline": ALWAYS,
            "expert": EITHER if pairs else NEVER,
        }

    def defects(self, job: Job) -> Iterator[str]:
        has_masters = job.training and job.training.master_weights and job.dtype == "bf16"
        if has_masters and job.weight_replicas == 1 and job.world_size > 1:
            yield (
                "With one replica there is no FSDP, and torchtitan v0.2.2 then computes in fp32. "
                "The figures are for later releases, which keep bf16."
            )

    def inexpressible(self, job: Job, graph: Graph | None) -> Iterator[Refusal]:
        return launch.inexpressible(job, graph)

    def launch(self, job: Job, partition: Partition) -> Launch:
        return launch.launch(job, partition)


def _recomputes(job: Job) -> bool:
    return bool(job.stated.training and job.stated.training.recompute != "none")


def _rules(job: Job, graph: Graph | None) -> Iterator[Rule]:
    parallel, training = job.parallel, job.training
    yield "model.dtype", job.dtype not in ("bf16", "fp32"), "it computes in bf16 or fp32"
    yield (
        "training.optimizer",
        training and training.optimizer == "sgd",
        "its optimizers are Adam's kinds. Use adamw",
    )
    yield (
        "parallel.zero",
        parallel.zero == 1 and job.weight_replicas > 1,
        "it shards with FSDP, which has no ZeRO-1. Use `parallel.zero: 3`",
    )
    yield (
        "parallel.zero",
        not parallel.zero and job.trains and (parallel.context > 1 or parallel.expert > 1),
        "it has context and expert ranks only under FSDP. Use `parallel.zero: 3`",
    )
    is_replicated = job.trains and job.replicas > 1 and (not parallel.zero or job.zero_ranks == 1)
    yield (
        "parallel.zero",
        is_replicated and job.world_size > job.replicas,
        "in v0.2.2, its DDP combines with no other parallelism. Use `parallel.zero: 3`",
    )
    yield (
        "parallel.sequence",
        job.trains and parallel.tensor > 1 and not parallel.sequence,
        "in v0.2.2, tensor ranks always split the sequence. Turn `parallel.sequence` on",
    )
    yield (
        "runtime.fp8_recipe",
        job.runtime.fp8_recipe == "blockwise",
        "it has no blockwise fp8_recipe. Use tensorwise, rowwise or mxfp8",
    )
    if graph and graph.expert_weights:
        yield (
            "runtime.expert_dispatch",
            job.runtime.expert_dispatch == "deepep"
            and (parallel.expert == 1 or parallel.expert_tensor > 1),
            "its deepep needs whole experts on several ranks. Use all-to-all",
        )
        yield (
            "parallel.expert_tensor",
            parallel.expert_tensor not in (1, parallel.tensor),
            "it splits an expert over all tensor ranks or none. Use 1 or the tensor degree",
        )
        yield (
            "parallel.expert",
            parallel.expert * parallel.expert_tensor % parallel.tensor,
            "it spreads experts over all tensor ranks. Use a multiple of the tensor degree",
        )


FRAMEWORK = Torchtitan()
