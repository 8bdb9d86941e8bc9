"""Weights, gradients and optimizer state: their size on one device, and the optimizer's kernels."""

from collections import Counter
from operator import sub
from typing import NamedTuple

from pipesim.cost.kernel_rules.fp8 import gathered_share
from pipesim.cost.profiles import Profile
from pipesim.formats import ITEM_BYTES
from pipesim.job import Job
from pipesim.model.graph import Graph
from pipesim.model.sparse.gradients import touched_rows
from pipesim.ops.base import Kernel
from pipesim.ops.tensors import Spec
from pipesim.parallel.mesh import DENSE_REPLICAS, EXPERT_REPLICAS, Mesh, ReplicaAxes

_FP32_BYTES = ITEM_BYTES["fp32"]


class ParameterState(NamedTuple):
    """The state of some parameters on one tensor rank, before ZeRO shards it. These add up."""

    weight_bytes: int = 0
    trained_bytes: int = 0
    gradient_bytes: int = 0
    optimizer_bytes: int = 0
    main_grad_bytes: int = 0
    """The fp32 `main_grad` to which the optimizer copies 16-bit gradients during its step."""
    parameters: int = 0
    """Those that train."""
    untouched_bytes: int = 0
    """Rows that SGD skips, since a row-sparse gradient lacks them."""
    expert_weight_bytes: int = 0
    expert_trained_bytes: int = 0
    expert_gradient_bytes: int = 0
    expert_optimizer_bytes: int = 0
    expert_main_grad_bytes: int = 0
    expert_parameters: int = 0
    """The routed experts' share of the first six."""

    def as_experts(self) -> "ParameterState":
        """The same state, with all of it counted as the routed experts'."""
        return ParameterState(*self[:7], *self[:6])

    def split(self) -> tuple["ParameterState", "ParameterState"]:
        """The dense weights, and the experts."""
        experts = ParameterState(*self[7:])
        return ParameterState(*map(sub, self[:7], experts)), experts


class Sharding(NamedTuple):
    """How the replicas of one kind of weight share its state."""

    axes: ReplicaAxes
    optimizer: int
    gradients: int
    weights: int
    """Into how many shards ZeRO cuts each."""
    extra_weight_share: float
    """Of the weights' bytes, what stays as a shard beside the gathered weights."""
    bucket_share: float
    """Of the gradients' bytes, what the reduction holds beside them."""


class StaticMemory(NamedTuple):
    """What one device holds whatever the schedule, in bytes."""

    weights: int
    gradients: int
    optimizer_state: int


class ModelState:
    """Sizes the state of any set of a model's weights, under the job's optimizer and ZeRO stage."""

    def __init__(self, job: Job, graph: Graph, profile: Profile):
        self._graph, self._profile, self._training = graph, profile, job.training
        self._has_master = bool(self._training and self._training.master_weights)
        self._moments = 2 if self._training and self._training.optimizer == "adamw" else 0
        zero, mesh = job.zero_stage, Mesh.of(job.parallel)
        under_fsdp = job.zero_ranks > 1 and job.keeps_weights_gathered
        # With master weights, FSDP sums micro-batches in their format, as torchtitan sets it to.
        sums_in_fp32 = profile.fp32_gradients or (under_fsdp and self._has_master)
        self.gradient_formats = {"bf16": "fp32"} if sums_in_fp32 else {}
        if job.runtime.gradient_dtype:
            self.gradient_formats[job.dtype] = job.runtime.gradient_dtype
        self._moment_dtype = job.runtime.moment_dtype
        self._dense = self._sharding(job, mesh, DENSE_REPLICAS)
        self._experts = self._sharding(job, mesh, EXPERT_REPLICAS)
        scatters = zero == 3 or (zero > 0 and profile.scatters_gradients)
        self.reduction = "reduce_scatter" if scatters else "all_reduce"
        """The collective that sums the replicas' gradients."""
        self.gathered_share = gathered_share(job, graph)
        """Of the weights' bytes, what ZeRO has to move to gather them."""
        self._touched = touched_rows(graph, job)
        self._kinds: dict[object, ParameterState] = {}
        self._known: dict[tuple[str, ...], ParameterState] = {}

    def _sharding(self, job: Job, mesh: Mesh, axes: ReplicaAxes) -> Sharding:
        zero = job.zero_stage
        ranks = mesh.size(axes.shard)
        optimizer, gradients, weights = (ranks if zero >= stage else 1 for stage in (1, 2, 3))
        under_fsdp = ranks > 1 and job.keeps_weights_gathered
        # Without master weights, FSDP's shard of the weights stays beside the gathered ones.
        extra_share = 1 / ranks if under_fsdp and not self._has_master else 0
        # DDP all-reduces a copy of the gradients, and FSDP scatters them into a shard of its own.
        has_buckets = self._profile.buckets_gradients and mesh.size(axes.whole) > 1 and zero < 2
        bucket_share = 1 / ranks if under_fsdp else has_buckets
        return Sharding(axes, optimizer, gradients, weights, extra_share, bucket_share)

    def of(self, weights: tuple[str, ...]) -> ParameterState:
        if (known := self._known.get(weights)) is None:
            graph, touched = self._graph, self._touched
            specs, trained, routed = graph.weights, graph.needs_gradient, graph.expert_weights
            counts = Counter(
                [(specs[x].spec, x in trained, touched.get(x), x in routed) for x in weights]
            )
            parts = (
                [count * size for size in self._of_kind(*kind)] for kind, count in counts.items()
            )
            known = self._known[weights] = ParameterState(*map(sum, zip(*parts, strict=True)))
        return known

    def _of_kind(
        self, spec: Spec, trains: bool, rows: int | None, is_expert: bool
    ) -> ParameterState:
        if (key := (spec, trains, rows, is_expert)) not in self._kinds:
            state = self._of_weight(spec, trains, rows)
            self._kinds[key] = state.as_experts() if is_expert else state
        return self._kinds[key]

    def parts(self, held: ParameterState) -> list[tuple[Sharding, ParameterState]]:
        """The dense weights and, if there are any, the experts', which have other replicas."""
        if not held.expert_weight_bytes:
            return [(self._dense, held)]
        return list(zip((self._dense, self._experts), held.split(), strict=True))

    def static(self, held: ParameterState) -> StaticMemory:
        weights = gradients = optimizer = 0
        for shards, own in self.parts(held):
            weights += int(own.weight_bytes * (1 + shards.extra_weight_share)) // shards.weights
            gradients += own.gradient_bytes // shards.gradients
            optimizer += own.optimizer_bytes // shards.optimizer
        return StaticMemory(weights, gradients, optimizer)

    def bucket_bytes(self, held: ParameterState) -> int:
        """What the reduction between replicas needs beside the gradients."""
        return sum(int(own.gradient_bytes * each.bucket_share) for each, own in self.parts(held))

    def update_kernels(self, held: ParameterState) -> list[Kernel]:
        """The optimizer's step over this device's share, and clearing the gradients."""
        return [kernel for part in self.parts(held) for kernel in self._update_kernels(*part)]

    def _update_kernels(self, sharding: Sharding, held: ParameterState) -> list[Kernel]:
        profile, shards = self._profile, sharding.optimizer
        if not held.parameters:
            return []
        rewritten = held.optimizer_bytes + held.trained_bytes - held.untouched_bytes
        step_bytes = held.gradient_bytes + 2 * rewritten
        other_bytes = 0
        if profile.copies_to_main_grad:  # copy, unscale and take the norm; afterwards copy back
            other_bytes += 3 * held.main_grad_bytes + 2 * _FP32_BYTES * held.parameters
        elif self._training and self._training.clip_grad_norm:
            other_bytes += 3 * held.gradient_bytes
        clearing = 0 if profile.frees_gradients else held.gradient_bytes / sharding.gradients
        return [
            Kernel("optimizer", held.parameters / shards, step_bytes / shards, "fp32"),
            Kernel("elementwise", 0, other_bytes / shards + clearing, "fp32"),
        ]

    def _of_weight(self, spec: Spec, trains: bool, rows: int | None) -> ParameterState:
        """`rows` are those of a row-sparse gradient."""
        if not trains:
            return ParameterState(spec.size_bytes)
        own = ITEM_BYTES[spec.dtype]
        gradient = ITEM_BYTES[self.gradient_formats.get(spec.dtype, spec.dtype)]
        has_master = self._has_master and own < _FP32_BYTES
        moment = ITEM_BYTES[self._moment_dtype or ("fp32" if has_master else spec.dtype)]
        optimizer = _FP32_BYTES * has_master + moment * self._moments
        has_main_grad = has_master and gradient < _FP32_BYTES and self._profile.copies_to_main_grad
        sizes = (own, own, gradient, optimizer, _FP32_BYTES * has_main_grad, 1)
        whole = ParameterState(*(spec.elements * size for size in sizes))
        if rows is None:
            return whole
        share = rows / spec.shape[0]
        skipped_bytes = 0 if self._moments else whole.trained_bytes + whole.optimizer_bytes
        return whole._replace(
            gradient_bytes=round(share * whole.gradient_bytes) + rows * ITEM_BYTES["int32"],
            main_grad_bytes=round(share * whole.main_grad_bytes),
            parameters=whole.parameters if self._moments else round(share * whole.parameters),
            untouched_bytes=round((1 - share) * skipped_bytes),
        )
