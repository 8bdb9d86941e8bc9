"""torch.distributed.pipelining 2.13, with Hugging Face's code for a transformer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from pipesim.cost.kernel_rules import eager
from pipesim.cost.kernel_rules.work import Rule
from pipesim.cost.profiles import Profile
from pipesim.frameworks.base import (
    ALWAYS,
    EITHER,
    NEVER,
    Framework,
    Overlaps,
    Refusal,
    Ties,
    has_master_weights,
    key_head_limits,
)
from pipesim.frameworks.exportable import loss_objections
from pipesim.hardware.device import Device
from pipesim.job import Job
from pipesim.model.families.base import Family
from pipesim.model.graph import Graph
from pipesim.ops.activations import GeluTanh
from pipesim.ops.attention import Attention
from pipesim.ops.base import Op
from pipesim.ops.embeddings import Embedding
from pipesim.ops.losses import CrossEntropy
from pipesim.ops.norms import RmsNorm
from pipesim.ops.rotary import Rotary
from pipesim.partition.stages import Partition, Placement
from pipesim.schedule.actions import Kind, Schedule

KERNELS = Profile(
    "pytorch",
    {Embedding: eager.embedding, CrossEntropy: eager.cross_entropy},
    softmax="stepwise",
    fuses_accumulation=False,
    frees_gradients=True,
    buckets_gradients=True,
    copies_gathered_weights=True,
    uses_stock_kernels=True,
    non_reentrant_checkpoint=True,
    holds_sent_outputs=True,
    buffers_every_micro_batch=True,
)


class PyTorch(Framework):
    title = "PyTorch"
    switches: ClassVar = {
        "tie_gradient": "none",
        "loss_scaling": "mean-of-means",
        "scale_grads": True,
        "clip_norm": "per-stage",
        "return_outputs": True,
        "context_exchange": "all-gather",
    }
    schedules = (
        "gpipe",
        "1f1b",
        "interleaved-1f1b",
        "looped-bfs",
        "interleaved-zb",
        "zb-v",
        "dualpipe-v",
    )
    loads_schedules = has_export = takes_short_micro_batch = True
    exported_switches: ClassVar = {
        "runtime.return_outputs": (False, True),
        "training.master_weights": (False, True),
    }
    fixes: ClassVar = {
        "tie-init-differs": "After initialising or loading, call dist.broadcast(weight, "
        "src=first_holder, group=holders) on every holder.",
        "tie-gradient-not-reduced": "After schedule.step() and before optimizer.step(), call "
        "dist.all_reduce(weight.grad, group=holders) on every holder (`tie_gradient: sum`).",
        "tie-gradient-averaged": "Use ReduceOp.SUM in dist.all_reduce, and do not divide "
        "afterwards.",
        "tie-gradient-scaled-twice": "Build the schedule with scale_grads=False, and divide the "
        "loss by n_microbatches in loss_fn (`scale_grads: false`).",
        "mean-of-means": 'Use reduction="sum" in loss_fn, divide by the target count of the whole '
        "batch, and pass scale_grads=False (`loss_scaling: per-token`).",
        "loss-not-scaled": "Keep scale_grads=True, with a REDUCE_GRAD for each stage in a "
        "schedule file that lists its transfers; or divide the loss by n_microbatches.",
        "clip-norm-per-stage": "clip_grad_norm_ sees one rank. All-reduce the square of "
        "get_total_norm, counting a tie once, then call clip_grads_with_norm_ (`clip_norm: "
        "global`).",
        "samples-reweighted": "With scale_grads=True, schedule.step() divides all that has "
        "accumulated. For several calls before one update, pass scale_grads=False and divide the "
        "loss by the number of micro-batches in all calls.",
        "recompute-rng-differs": "Keep preserve_rng_state=True in torch.utils.checkpoint.",
    }

    def training_defaults(self, job: Job) -> dict[str, Any]:
        """It updates the weights in the format that they are stored in."""
        return {"master_weights": False}

    def kernels(self, job: Job, graph: Graph, device: Device) -> Profile:
        kernels = _hugging_face(graph.family) if graph.family else KERNELS
        if graph.traced and graph.traced.widens_logits:
            kernels = replace(kernels, rules={CrossEntropy: eager.widened_cross_entropy})
        if job.framework is not self or _uses_fsdp(job):
            return kernels
        # Short of FSDP, replicas all-reduce, and master weights need an fp32 copy of the gradients.
        has_masters = has_master_weights(job)
        return replace(kernels, scatters_gradients=False, copies_to_main_grad=has_masters)

    def requirements(self, job: Job, partition: Partition, schedule: Schedule) -> Iterator[str]:
        """Its split backward drops the weight gradients of a stage whose input needs none."""
        if partition.graph is None or not schedule.has(Kind.I):
            return
        sends_gradient = {edge.target for edge in partition.edges if edge.has_gradient}
        for stage, weights in enumerate(partition.weights_of):
            trains = not partition.graph.needs_gradient.isdisjoint(weights)
            if stage and trains and stage not in sends_gradient:
                yield (
                    f"Nothing before stage {stage} trains, so your training loop must run that "
                    "stage's backward whole: give its PipelineStage a dw_builder that does nothing."
                )

    def inexpressible(self, job: Job, graph: Graph | None) -> Iterator[Refusal]:
        return loss_objections(job, graph, "torch")

    def micro_batch_rules(self, job: Job, schedule: str, stages: int) -> Iterator[tuple[bool, str]]:
        ranks, count = job.pipeline_ranks, job.micro_batches
        match schedule:
            case "1f1b":
                yield count >= ranks, f"at least {ranks} micro-batches for 1f1b"
            case "interleaved-1f1b" | "interleaved-zb":
                rounds = max(1, count // ranks)
                yield count % rounds == 0, f"micro-batches that divide into its {rounds} rounds"
            case "dualpipe-v":
                yield count >= stages, f"at least {stages} micro-batches for dualpipe-v"

    def placement_limits(self, job: Job, placement: Placement, ties: Ties) -> Iterator[Refusal]:
        if _uses_fsdp(job) and ties.share_a_device and job.pipeline_ranks > 1:
            reason = "FSDP cannot shard a weight that two stages of a rank share. Use ZeRO-1"
            yield Refusal("parallel.zero", reason)
        yield from super().placement_limits(job, placement, ties)

    def parallelism_limits(self, job: Job, graph: Graph | None) -> Iterator[Refusal]:
        yield from key_head_limits(job, graph)
        yield from super().parallelism_limits(job, graph)

    def overlaps(self, job: Job) -> Overlaps:
        data = ALWAYS if job.parallel.zero > 1 else EITHER
        return {"tensor": NEVER, "data": data, "pipeline": ALWAYS}


def _uses_fsdp(job: Job) -> bool:
    return job.parallel.zero > 1 and job.weight_replicas > 1


def _hugging_face(family: Family) -> Profile:
    rules: dict[type[Op], Rule] = {
        **KERNELS.rules,
        RmsNorm: eager.rms_norm,
        GeluTanh: eager.gelu_tanh,
        Rotary: eager.rotary,
        Attention: eager.packed_attention,
        CrossEntropy: eager.cross_entropy if family.is_encoder else eager.widened_cross_entropy,
    }
    # The rotary families follow Llama's code.
    return replace(
        KERNELS,
        rules=rules,
        softmax="widened" if family.rotary else "stepwise",
        merges_projections=family.fuses_projections,
    )


FRAMEWORK = PyTorch()
