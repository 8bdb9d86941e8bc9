"""Weights, gradients and optimizer state: their size on one device, and the optimizer's kernels."""

from collections import Counter
from typing import NamedTuple

from pipesim.cost.profiles import Profile
from pipesim.formats import ITEM_BYTES
from pipesim.job import Job
from pipesim.model.graph import Graph
from pipesim.model.sparse.gradients import touched_rows
from pipesim.ops.base import Kernel
from pipesim.ops.tensors import Spec

_WIDE = ITEM_BYTES["fp32"]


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


class StaticMemory(NamedTuple):
    """What one device holds whatever the schedule, in bytes."""

    weights: int
    gradients: int
    optimizer_state: int


class ModelState:
    def __init__(self, job: Job, graph: Graph, profile: Profile):
        self._graph, self._profile, self._training = graph, profile, job.training
        self._has_master = bool(self._training and self._training.master_weights)
        self._moments = 2 if self._training and self._training.optimizer == "adamw" else 0
        zero, replicas = job.zero_stage, job.zero_ranks
        self.optimizer_shards, self.gradient_shards, self.weight_shards = (
            replicas if zero >= stage else 1 for stage in (1, 2, 3)
        )
        under_fsdp = replicas > 1 and job.keeps_weights_gathered
        # Without master weights, FSDP's shard of the weights stays beside the gathered ones.
        self._extra_weight_share = 1 / replicas if under_fsdp and not self._has_master else 0
        # With them, it sums micro-batches in the master's format, as torchtitan sets it to.
        sums_in_fp32 = profile.fp32_gradients or (under_fsdp and self._has_master)
        self.gradient_formats = {"bf16": "fp32"} if sums_in_fp32 else {}
        # DDP all-reduces a copy of the gradients, and FSDP scatters them into a shard of its own.
        has_buckets = profile.buckets_gradients and job.weight_replicas > 1 and zero < 2
        self._bucket_share = 1 / replicas if under_fsdp else has_buckets
        scatters = zero == 3 or (zero > 0 and profile.scatters_gradients)
        self.reduction = "reduce_scatter" if scatters else "all_reduce"
        """The collective that sums the replicas' gradients."""
        self._touched = touched_rows(graph, job)
        self._known: dict[tuple[str, ...], ParameterState] = {}

    def of(self, weights: tuple[str, ...]) -> ParameterState:
        if (known := self._known.get(weights)) is None:
            specs, trained = self._graph.weights, self._graph.needs_gradient
            counts = Counter(
                [(specs[name].spec, name in trained, self._touched.get(name)) for name in weights]
            )
            parts = ([count * size for size in self._one(*kind)] for kind, count in counts.items())
            known = self._known[weights] = ParameterState(*map(sum, zip(*parts, strict=True)))
        return known

    def static(self, held: ParameterState) -> StaticMemory:
        return StaticMemory(
            int(held.weight_bytes * (1 + self._extra_weight_share)) // self.weight_shards,
            held.gradient_bytes // self.gradient_shards,
            held.optimizer_bytes // self.optimizer_shards,
        )

    def bucket_bytes(self, held: ParameterState) -> int:
        """What the reduction between replicas needs beside the gradients."""
        return int(held.gradient_bytes * self._bucket_share)

    def update_kernels(self, held: ParameterState) -> list[Kernel]:
        """The optimizer's step over this device's share, and clearing the gradients."""
        profile, shards = self._profile, self.optimizer_shards
        if not held.parameters:
            return []
        rewritten = held.optimizer_bytes + held.trained_bytes - held.untouched_bytes
        step_bytes = held.gradient_bytes + 2 * rewritten
        other_bytes = 0
        if profile.copies_to_main_grad:  # copy, unscale and take the norm; afterwards copy back
            other_bytes += 3 * held.main_grad_bytes + 2 * _WIDE * held.parameters
        elif self._training and self._training.clip_grad_norm:
            other_bytes += 3 * held.gradient_bytes
        clearing = 0 if profile.frees_gradients else held.gradient_bytes / self.gradient_shards
        return [
            Kernel("optimizer", held.parameters / shards, step_bytes / shards, "fp32"),
            Kernel("elementwise", 0, other_bytes / shards + clearing, "fp32"),
        ]

    def _one(self, spec: Spec, trains: bool, rows: int | None) -> ParameterState:
        """`rows` are those of a row-sparse gradient."""
        if not trains:
            return ParameterState(spec.size_bytes)
        own = ITEM_BYTES[spec.dtype]
        gradient = ITEM_BYTES[self.gradient_formats.get(spec.dtype, spec.dtype)]
        has_master = self._has_master and own < _WIDE
        optimizer = _WIDE * (1 + self._moments) if has_master else own * self._moments
        has_main_grad = has_master and gradient < _WIDE and self._profile.copies_to_main_grad
        sizes = (own, own, gradient, optimizer, _WIDE * has_main_grad, 1)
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
