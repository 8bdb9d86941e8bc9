"""Each device's memory over a step, worked out from the finished timeline."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pipesim.cost.stages import StageCosts
from pipesim.cost.state import ModelState, ParameterState
from pipesim.engine.workload import Timeline
from pipesim.ops.tensors import Array, Spec
from pipesim.program.program import Program
from pipesim.schedule.actions import Kind
from pipesim.schedule.catalogue import entry_for

MEMORY_KINDS = (
    "weights",
    "tied_copies",
    "gradients",
    "optimizer_state",
    "activations",
    "temporaries",
    "transfer_buffers",
)


@dataclass(frozen=True)
class MemoryCurve:
    """A step function: from `times_s[i]` on, the device holds `bytes_by_kind[kind][i]`.

    Each of the device's tasks has two points: its start, at the most that it holds, and its end.
    """

    times_s: Array
    bytes_by_kind: dict[str, Array]
    capacity_bytes: int
    """What tensors may take: the device's memory less what the runtime reserves."""

    @cached_property
    def total_bytes(self) -> Array:
        total: Array = sum(self.bytes_by_kind.values(), np.zeros(len(self.times_s), np.int64))
        return total

    @property
    def peak_bytes(self) -> int:
        return int(self.total_bytes.max())

    @property
    def excess_bytes(self) -> int:
        """Positive if the device overflows."""
        return self.peak_bytes - self.capacity_bytes

    def at(self, point: int) -> dict[str, int]:
        return {kind: int(held[point]) for kind, held in self.bytes_by_kind.items()}


class HeldState(NamedTuple):
    """What a device holds for its weights, in bytes. The planner's bounds start from this too."""

    weights: int
    gradients: int
    optimizer_state: int
    buckets: int
    update_rise: int
    """What the optimizer's step allocates for a while."""

    @property
    def lasting_bytes(self) -> int:
        """What is there throughout the step, which gradients may not be."""
        return self.weights + self.optimizer_state + self.buckets


def held_state(
    state: ModelState, held: ParameterState, placeholders: Iterable[Spec] = ()
) -> HeldState:
    weights, gradients, optimizer_state = state.static(held)
    gradients += sum(each.size_bytes for each in placeholders)
    rise_bytes = sum(own.main_grad_bytes // shards.optimizer for shards, own in state.parts(held))
    return HeldState(weights, gradients, optimizer_state, state.bucket_bytes(held), rise_bytes)


def memory_curve(
    costs: StageCosts, program: Program, timeline: Timeline, device: int
) -> MemoryCurve:
    tasks, state, job = _DeviceTasks(costs, program, device), costs.layers.state, costs.job
    placeholders = {spec for total in tasks.totals for spec in total.placeholders}
    static = held_state(state, tasks.held, placeholders)
    copied = (tie.weight for tie in costs.partition.ties if device in tie.devices[1:])
    copies_bytes = costs.size_bytes(tuple(copied))
    by_kind: dict[str, Array | int] = {
        "weights": static.weights - copies_bytes,
        "tied_copies": copies_bytes,
        "gradients": static.gradients,
        "optimizer_state": static.optimizer_state,
        "activations": tasks.in_flight([total.saved_bytes for total in tasks.totals]),
        "transfer_buffers": costs.buffers_bytes[device] + static.buckets,
    }
    rise = tasks.rises(static.update_rise)
    if not job.trains:
        arena_bytes = max(costs.arenas[stage].size_bytes for stage in tasks.stages)
        by_kind["activations"] = arena_bytes
        rise = np.maximum(0, rise - arena_bytes)  # inputs, and the scratch of unfused kernels
    elif not entry_for(job.pipeline.schedule).flushes:
        # Each micro-batch in flight but the newest has a version of the weights to itself.
        sizes = [
            sum(own.trained_bytes // shards.weights for shards, own in state.parts(each))
            for each in tasks.stage_states()
        ]
        by_kind["weights"] += np.maximum(0, tasks.in_flight(sizes) - sum(sizes))
    elif costs.layers.profile.frees_gradients:
        created = np.zeros(len(rise))
        for task, total, held in zip(
            tasks.first_weight_grads(), tasks.totals, tasks.stage_states(), strict=True
        ):
            created[task] = state.static(held).gradients
            rise[task] = total.first_backward_rise_bytes
        by_kind["gradients"] = np.minimum(static.gradients, np.cumsum(_interleaved(0, created)))

    if costs.partition.devices > 1:
        if costs.layers.profile.buffers_every_micro_batch:
            _add_receive_buffers(by_kind, costs, tasks)
        if job.runtime.return_outputs:
            outputs_bytes, merged_bytes = tasks.returned_outputs()
            by_kind["activations"] += outputs_bytes
            rise = np.maximum(rise, merged_bytes)

    # PyTorch gives cuBLAS a workspace for each thread: the forward's and autograd's.
    threads = (1 + job.trains) * costs.layers.profile.is_eager
    hardware = costs.cluster.devices[device]
    resident_bytes = int(threads * hardware.workspace + hardware.tuning.resident_bytes)
    by_kind["temporaries"] = _interleaved(rise, 0) + resident_bytes
    times_s = _interleaved(timeline.start_s[tasks.span], timeline.end_s[tasks.span])
    curves = {name: np.broadcast_to(by_kind[name], len(times_s)) for name in MEMORY_KINDS}
    return MemoryCurve(times_s, curves, hardware.capacity_bytes)


def _add_receive_buffers(
    by_kind: dict[str, Array | int], costs: StageCosts, tasks: "_DeviceTasks"
) -> None:
    """A stage's input stays in the buffer that received it, so it is no further activation."""
    inputs, gradients = zip(
        *(costs.preallocated_bytes[stage] for stage in tasks.stages), strict=True
    )
    # Under DualPipe, each copy of a stage takes half of the micro-batches.
    copies = len(costs.partition.stages[0].devices)
    count = -(-costs.job.micro_batches // copies)
    by_kind["transfer_buffers"] += count * (sum(inputs) + sum(gradients))
    if costs.job.trains:
        by_kind["activations"] -= tasks.in_flight(list(inputs))


class _DeviceTasks:
    """One device's tasks. Lists have an entry for each of its stages."""

    def __init__(self, costs: StageCosts, program: Program, device: int):
        self._costs, self._phases = costs, program.phases
        self.span = slice(*program.workload.lane_starts[device : device + 2])
        self.stages = costs.partition.stages_on[device]
        self.totals = [costs.total(stage, device) for stage in self.stages]
        self.held = costs.layers.state.of(costs.partition.weights_on[device])
        self._kind = kind = program.tasks.kind[self.span]
        chunk = np.searchsorted(self.stages, program.tasks.stage[self.span])
        self._chunk = chunk.clip(max=len(self.stages) - 1)
        self._is_forward = kind == Kind.F.value
        self._frees_activations = (kind == Kind.B.value) | (kind == Kind.W.value)

    def stage_states(self) -> list[ParameterState]:
        weights = self._costs.partition.weights_of
        return [self._costs.layers.state.of(weights[stage]) for stage in self.stages]

    def first_weight_grads(self) -> list[Array]:
        """For each stage, the task that first computes its weights' gradients."""
        chunks = range(len(self.stages))
        return [
            np.flatnonzero(self._frees_activations & (self._chunk == each))[:1] for each in chunks
        ]

    def in_flight(self, sizes_bytes: list[int]) -> Array:
        """What is held from the start of each forward pass to the end of its weight gradient."""
        sizes = np.array(sizes_bytes, float)[self._chunk]
        return np.cumsum(_interleaved(sizes * self._is_forward, -sizes * self._frees_activations))

    def returned_outputs(self) -> tuple[Array, Array]:
        """PyTorch's last stage keeps every micro-batch's output, and after a call's last pass joins
        them into one more tensor. This gives the first as a curve, the second by task."""
        layers, stages = self._costs.layers, self._costs.partition.stages
        results = ({x for each in stages[n].layers for x in each.outputs} for n in self.stages)
        outputs = [names.intersection(layers.graph.outputs) for names in results]
        made = np.array([*map(layers.size_bytes, outputs)], float)[self._chunk] * self._is_forward
        rounds = self._costs.job.batch.rounds
        last_passes = np.flatnonzero(self._is_forward | self._frees_activations).reshape(
            rounds, -1
        )[:, -1]
        merged = np.zeros(len(made))
        merged[last_passes] = made.sum() / rounds
        return np.cumsum(_interleaved(-np.roll(merged, 1), made)), merged

    def rises(self, update_bytes: int) -> Array:
        """For each task, its temporaries at their highest."""
        table = np.zeros((len(Kind), len(self.stages)))
        table[Kind.F] = [total.forward_rise_bytes for total in self.totals]
        table[Kind.B] = table[Kind.I] = [total.backward_rise_bytes for total in self.totals]
        rise: Array = table[self._kind, self._chunk]
        for task in np.flatnonzero(self._kind == Kind.PHASE.value):
            if self._phases[self.span.start + task].kind == "update":
                rise[task] = update_bytes
        return rise


def _interleaved(at_start: Array | int, at_end: Array | int) -> Array:
    """A curve's points: for each task, one at its start and one at its end."""
    points = np.empty(2 * np.size(at_end if isinstance(at_start, int) else at_start))
    points[0::2], points[1::2] = at_start, at_end
    return points
