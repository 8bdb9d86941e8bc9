"""DeepSpeed 0.20.4."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import log2
from typing import Any, ClassVar

from pipesim.cost.profiles import Profile
from pipesim.frameworks import megatron
from pipesim.frameworks.base import (
    EITHER,
    NEVER,
    Framework,
    Overlaps,
    Refusal,
    Rule,
    broken,
    key_head_limits,
    pipelined_zero_limits,
)
from pipesim.frameworks.exportable import loss_objections
from pipesim.frameworks.flags import (
    Flag,
    Keys,
    SplitJob,
    choice,
    constant,
    count,
    switch,
    value,
)
from pipesim.frameworks.settings import JobSettings
from pipesim.hardware.device import Device
from pipesim.job import Job
from pipesim.model.graph import Graph

_KERNELS = replace(megatron.PORTED_KERNELS, name="deepspeed", scatters_gradients=False)


def _trains(source: SplitJob) -> bool:
    return source.job.training is not None


def _trains_in(dtype: str) -> Callable[[SplitJob], bool]:
    return lambda source: _trains(source) and source.job.dtype == dtype


def _loss_scale_power(job: Job) -> float:
    return log2(job.training.first_loss_scale) if job.training and job.dtype == "fp16" else 0


def _read_clipping(norm: float | None, config: JobSettings) -> Keys:
    """Left out, it is 1. Zero turns it off."""
    norm = 1.0 if norm is None else norm
    return {"training.clip_grad_norm": norm} if norm and "optimizer.type" in config else {}


def _read_loss_scale(power: Any, config: JobSettings) -> Keys:
    if power is None:
        return {}
    return {"training.loss_scale": 2.0 ** min(config.number("fp16.initial_scale_power"), 127)}


# The keys of its JSON config, dotted.
_CONFIG: tuple[Flag[SplitJob], ...] = (
    count("train_batch_size", "batch.global_size", write=lambda s: s.job.global_batch_size),
    count("train_micro_batch_size_per_gpu", "batch.micro_batch_size"),
    count("gradient_accumulation_steps", "batch.batches_per_step"),
    value("zero_optimization.stage", "parallel.zero", kind=partial(JobSettings.count, least=0)),
    value(
        "zero_optimization.overlap_comm",
        "runtime.overlap.data",
        when=lambda s: s.job.parallel.zero > 1,
        write=lambda s: s.job.runtime.overlaps("data"),
    ),
    # The reentrant checkpoint fails on a layer that reads token ids.
    Flag("pipeline.use_reentrant", lambda s: False if s.job.parallel.zero < 2 else None),
    switch("fp16.enabled", {"model.dtype": "fp16"}, off={"model.dtype": "fp32"}),
    Flag(
        "fp16.initial_scale_power",
        lambda s: int(_loss_scale_power(s.job)) if _trains_in("fp16")(s) else None,
        _read_loss_scale,
    ),
    Flag("fp16.hysteresis", lambda s: 1 if _trains_in("fp16")(s) else None),
    switch("bf16.enabled", {"model.dtype": "bf16"}),
    # Or else each gradient is held twice.
    switch("bf16.immediate_grad_update", {}, when=_trains_in("bf16")),
    switch(
        "zero_allow_untested_optimizer",
        {},
        when=lambda s: s.job.parallel.zero and s.get("training.optimizer") == "sgd",
    ),
    Flag(
        "gradient_clipping",
        lambda s: s.get("training.clip_grad_norm") or 0.0 if _trains(s) else None,
        _read_clipping,
    ),
    choice("optimizer.type", "training.optimizer", {"SGD": "sgd", "AdamW": "adamw"})._replace(
        is_vital=False
    ),
    constant("optimizer.params.lr", "training.lr", when=lambda s: s.states("training.lr")),
    constant(
        "optimizer.params.weight_decay",
        "training.weight_decay",
        write=lambda s: s.get("training.decay_rate"),
    ),
)


class DeepSpeed(Framework):
    title = "DeepSpeed"
    switches: ClassVar = {
        "loss_scaling": "mean-of-means",
        "overlap": False,
        "context_exchange": "all-to-all",
    }
    schedules = ("1f1b",)
    device_kinds = ("gpu", "cpu")
    optional_axes = ("expert",)  # sequence parallelism is up to the layers, as Megatron's have it
    deals_stages_in_order = reduces_ties_first = has_export = True
    flags = _CONFIG
    fixes: ClassVar = {
        "tie-gradient-not-reduced": "Declare every use as a TiedLayerSpec with one key, and list "
        "the weight in tied_weight_attr.",
        "clip-norm-per-stage": "In fp32 under ZeRO 0, gradient_clipping counts only the first "
        "stage's parameters. Train in bf16 or fp16, use ZeRO stage 1, or set model_parallel = "
        "True on every parameter not flagged ds_pipe_replicated (`clip_norm: global`).",
        "tie-counted-twice-in-norm": "Leave parameters flagged ds_pipe_replicated out of the norm.",
        "loss-scaled-per-stage": "Update DeepSpeed: since its pull request 8154, the hook that "
        "divides by the accumulation steps is on the last stage only.",
    }

    def runtime_defaults(self, job: Job) -> dict[str, Any]:
        # Its plain clip_grad_norm_ counts only the parameters of model-parallel rank 0.
        is_plain = job.model.dtype in ("fp32", "fp64") and job.parallel.zero == 0
        return super().runtime_defaults(job) | ({"clip_norm": "first-stage"} if is_plain else {})

    def kernels(self, job: Job, graph: Graph, device: Device) -> Profile:
        return _KERNELS

    def zero_stage(self, job: Job) -> int:
        return 1 if _has_bf16_optimizer(job) else super().zero_stage(job)

    def notes(self, job: Job) -> Iterator[str]:
        if _has_bf16_optimizer(job):
            yield (
                "Memory is for `bf16.immediate_grad_update: true`, which `export` sets. Without "
                "it, DeepSpeed holds each gradient twice."
            )

    def defects(self, job: Job) -> Iterator[str]:
        if job.training and job.dtype == "fp16" and job.parallel.zero == 0:
            yield (
                "In fp16 under ZeRO 0, DeepSpeed 0.20.4 divides the gradients by a loss scale that "
                "it never applied. Use `parallel.zero: 1`, as `export` does."
            )

    def parallelism_limits(self, job: Job, graph: Graph | None) -> Iterator[Refusal]:
        yield from pipelined_zero_limits(job)
        yield from broken(_rules(job))
        yield from self.recompute_limits(job)
        yield from key_head_limits(job, graph)
        yield from super().parallelism_limits(job, graph)

    def overlaps(self, job: Job) -> Overlaps:
        data = EITHER if job.parallel.zero > 1 else NEVER
        return {"tensor": NEVER, "data": data, "pipeline": NEVER}

    def inexpressible(self, job: Job, graph: Graph | None) -> Iterator[Refusal]:
        yield from loss_objections(job, graph, self.name)
        if job.dtype == "fp64":
            yield Refusal("model.dtype", "DeepSpeed has no setting for fp64.")
        if _loss_scale_power(job) % 1:
            reason = "DeepSpeed has no setting for a scale that is no power of 2."
            yield Refusal("training.loss_scale", reason)


def _rules(job: Job) -> Iterator[Rule]:
    parallel = job.parallel
    yield (
        "parallel.context",
        parallel.context > 1 and parallel.tensor * job.pipeline_ranks > 1,
        "its Ulysses combines with neither tensor ranks nor a pipeline. Remove one of them",
    )
    yield (
        "parallel.expert",
        parallel.expert > 1 and parallel.zero == 3,
        "it does not spread experts under ZeRO-3. Use `parallel.zero: 2`",
    )
    yield (
        "parallel.shard",
        job.zero_ranks < job.weight_replicas and parallel.zero < 3,
        "it has several ZeRO groups only under ZeRO-3, as MiCS. Remove `parallel.shard`",
    )


def _has_bf16_optimizer(job: Job) -> bool:
    """Under ZeRO 0, a pipeline in bf16 gets a BF16_Optimizer, which shards its state."""
    return job.dtype == "bf16" and job.trains and job.parallel.zero == 0


FRAMEWORK = DeepSpeed()
