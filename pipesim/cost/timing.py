"""How long one layer's kernels and collectives take on one rank."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from pipesim.cost.kernel_rules.experts import dispatch_time_s
from pipesim.cost.kernel_rules.work import HOST_SYNC, PER_EXPERT
from pipesim.cost.lowering import Lowered
from pipesim.cost.profiles import Profile
from pipesim.cost.recomputation import Repeats
from pipesim.cost.state import ModelState, ParameterState
from pipesim.formats import TENSOR_CORE_FORMATS
from pipesim.hardware.cluster import Ring
from pipesim.hardware.device import Device
from pipesim.hardware.kernels import (
    ATTENTION_KINDS,
    TENSOR_KINDS,
    kernel_s,
    tensor_core_share,
    throttled,
)
from pipesim.ops.base import Kernel
from pipesim.ops.collectives import RegionInput
from pipesim.ops.expert_parallel import EXPERT_AXES
from pipesim.scenario.runtime import Runtime, Traffic

Passes = tuple[float, float, float]
"""For the forward pass, the input gradient and the weight gradient."""

_CALL_LAUNCHES = 2
"""The call of an operator itself, apart from its kernels."""


class OpCost(NamedTuple):
    name: str
    op: str
    times_s: Passes
    host_s: Passes = (0.0, 0.0, 0.0)
    flops: float = 0.0
    moved_bytes: float = 0.0
    dispatch_s: Passes = (0.0, 0.0, 0.0)
    """The part of `times_s` in which tokens travel to their experts or back."""

    def repeated(self, times: int) -> "OpCost":
        times_s, host_s = (summed([each] * times) for each in (self.times_s, self.host_s))
        return OpCost(*self[:2], times_s, host_s, times * self.flops, times * self.moved_bytes)


class _Load(NamedTuple):
    """The sum over some kernels, before power throttling and before anything overlaps."""

    tensor_s: float = 0.0
    """On the tensor cores."""
    other_s: float = 0.0
    traffic_s: float = 0.0
    launches: float = 0
    flops: float = 0.0
    moved_bytes: float = 0.0
    dispatch_s: float = 0.0
    steady_s: float = 0.0
    """The part of `tensor_s` that throttling leaves as it is."""


_IDLE = _Load()


@dataclass(frozen=True, eq=False)
class RankTimer:
    """Times kernels on one pipeline rank. Ranks with equal devices and links share one."""

    device: Device
    rings: Mapping[str, Ring]
    """By axis of the mesh."""
    profile: Profile
    runtime: Runtime

    @property
    def launch_s(self) -> float:
        """The host's time for a bare launch. A CUDA graph replays its kernels without the host."""
        return 0.0 if self.runtime.cuda_graphs else self.device.tuning.launch_s

    def kernel_s(self, kernel: Kernel) -> float:
        time_s, tuning = kernel_s(kernel, self.device, self._attention), self.device.tuning
        if self.profile.uses_stock_kernels and kernel.kind in TENSOR_KINDS:
            time_s /= tuning.sdpa_speed if kernel.kind in ATTENTION_KINDS else tuning.blas_speed
        return time_s

    @cached_property
    def _attention(self) -> str:
        """The generation of the fused kernel."""
        asked = self.runtime.attention
        return {"flash": self.profile.flash, "fused": "flash"}.get(asked, asked)

    def exposed_s(self, traffic_s: float, beside_s: float, traffic: Traffic = "data") -> float:
        """The part of a communication time that is not hidden by overlapping that much compute."""
        overheads = self.profile.overheads
        cost = overheads.tensor_overlap_cost if traffic == "tensor" else overheads.data_overlap_cost
        return traffic_s - min(traffic_s, beside_s) * (1 - cost)

    def op_costs(self, lowered: Lowered, again: Repeats, non_matmul_s: float) -> list[OpCost]:
        """`non_matmul_s` is other kernels' time beside this layer, which eases power throttling."""
        loads = {
            name: [self._load(each, op.is_module_call) for each in lowered.work[name][:3]]
            for name, op, _ in lowered.body.nodes
        }
        totals = [_total(each) for each in zip(*loads.values(), strict=True)]
        slowdown = self._slowdown(_total(totals), non_matmul_s)
        in_forward, in_backward, in_column_backward = self._exposed_shares(totals)
        forward_launch_s, backward_launch_s = self._launch_costs_s(again.is_hooked)

        def time_s(load: _Load, exposed: float = 1.0) -> float:
            compute_s = (load.tensor_s - load.steady_s) * slowdown + load.steady_s + load.other_s
            return compute_s + load.traffic_s * exposed + load.dispatch_s

        costs = []
        for name, op, _ in lowered.body.nodes:
            forward, of_inputs, of_weights = loads[name]
            repeat = forward if name in again.nodes else _IDLE
            exposed = in_column_backward if isinstance(op, RegionInput) else in_backward
            input_s = time_s(repeat, in_forward) + time_s(of_inputs, exposed)
            times_s = (time_s(forward, in_forward), input_s, time_s(of_weights))
            host_s = (
                forward_launch_s * forward.launches,
                forward_launch_s * repeat.launches + backward_launch_s * of_inputs.launches,
                backward_launch_s * of_weights.launches,
            )
            every = _total([*loads[name], repeat])
            dispatch_s = (forward.dispatch_s, repeat.dispatch_s + of_inputs.dispatch_s, 0.0)
            costs.append(
                OpCost(name, op.name, times_s, host_s, every.flops, every.moved_bytes, dispatch_s)
            )
        return costs

    def zero_costs(
        self, state: ModelState, held: ParameterState, beside_s: Passes
    ) -> Iterator[OpCost]:
        """A sharded weight is gathered for each pass, and a sharded gradient is scattered."""
        gather_s = scatter_s = gathered_bytes = scattered_bytes = 0.0
        for shards, own in state.parts(held):
            ring = self.rings[shards.axes.shard]
            if shards.weights > 1:
                size_bytes = own.weight_bytes * state.gathered_share
                gathered_bytes += size_bytes
                gather_s += ring.time_s("all_gather", size_bytes)
            if shards.gradients > 1:
                scattered_bytes += own.gradient_bytes
                scatter_s += ring.time_s(state.reduction, own.gradient_bytes)
        if not (gathered_bytes or scattered_bytes):
            return
        regathers = any(beside_s[1:])
        forward_s, input_s, weight_s = beside_s if self.runtime.overlaps("data") else (0, 0, 0)
        regather_s = gather_s * regathers
        backward_bytes = gathered_bytes * regathers + scattered_bytes
        exposed = self._exposed_zero_share(
            regather_s + scatter_s, backward_bytes, input_s + weight_s
        )
        gather_s *= self._exposed_zero_share(gather_s, gathered_bytes, forward_s)
        times_s = (gather_s, exposed * regather_s, exposed * scatter_s)
        if gathered_bytes and self.profile.copies_gathered_weights:
            copy_s = self.kernel_s(Kernel("elementwise", 0, 2 * gathered_bytes, "fp32"))
            times_s = summed([times_s, (copy_s, copy_s * regathers, 0.0)])
        yield OpCost("zero", "collective", times_s, moved_bytes=gathered_bytes + backward_bytes)

    def _exposed_zero_share(self, traffic_s: float, moved_bytes: float, beside_s: float) -> float:
        """What prefetching does not hide of ZeRO's traffic. Its kernels slow the compute beside
        them for each byte that they move, but not while they wait on a slow network."""
        if not traffic_s:
            return 0.0
        busy = min(1.0, moved_bytes / self.device.link.bandwidth / traffic_s)
        hidden = min(1.0, beside_s / traffic_s)
        return 1 - hidden * (1 - busy * self.profile.overheads.zero_overlap_cost)

    def _load(self, kernels: Sequence[Kernel], is_module_call: bool = True) -> _Load:
        if not kernels:
            return _IDLE
        tensor_s = traffic_s = flops = moved_bytes = dispatch_s = steady_s = 0.0
        other_s = self._context_s(kernels) if self.rings["cp"].members > 1 else 0.0
        overheads = self.profile.overheads
        is_called = is_module_call and not self.profile.is_torch_compiled
        calls: float = launches(kernels) + _CALL_LAUNCHES * is_called
        for kernel in kernels:
            flops, moved_bytes = flops + kernel.flops, moved_bytes + kernel.moved_bytes
            if kernel.axis:
                if kernel.axis in EXPERT_AXES:
                    dispatch_s += dispatch_time_s(kernel, self.rings[kernel.axis])
                elif kernel.axis != "cp":
                    traffic_s += self.rings[kernel.axis].time_s(kernel.kind, kernel.moved_bytes)
                # An overlapped tensor collective is launched within its matmul's own call.
                if not (kernel.axis == "tp" and self.runtime.overlaps("tensor")):
                    calls += overheads.collective_launches
            elif kernel.kind in TENSOR_KINDS and kernel.dtype in TENSOR_CORE_FORMATS:
                time_s = self.kernel_s(kernel)
                tensor_s += time_s
                steady_s += time_s * (1 - tensor_core_share(kernel, self.device, self._attention))
            elif kernel.kind == PER_EXPERT:
                other_s += kernel.shape[0] * self.device.tuning.expert_s
                calls += kernel.shape[0] * overheads.expert_launches
            elif kernel.kind == HOST_SYNC:
                idle = overheads.sync_launches + kernel.shape[0] * overheads.expert_launches
                other_s += idle * self.device.tuning.launch_s
            else:
                other_s += self.kernel_s(kernel)
        return _Load(tensor_s, other_s, traffic_s, calls, flops, moved_bytes, dispatch_s, steady_s)

    def _context_s(self, kernels: Sequence[Kernel]) -> float:
        """What an operator waits for its context ranks. Keys on their way around the ring travel
        while the block before them is in use, so only the last block has nothing to hide."""
        ring, traffic = self.rings["cp"], [each for each in kernels if each.axis == "cp"]
        traffic_s = sum(ring.time_s(each.kind, each.moved_bytes) for each in traffic)
        if not any(each.kind == "ring_pass" for each in traffic):
            return traffic_s
        compute_s = sum(self.kernel_s(each) for each in kernels if not each.axis)
        return self.exposed_s(traffic_s, compute_s * (ring.members - 1) / ring.members)

    def _slowdown(self, load: _Load, non_matmul_s: float) -> float:
        """How many times longer the power limit makes this layer's matmuls."""
        whole_s = load.tensor_s + load.other_s + non_matmul_s
        return throttled(whole_s and load.tensor_s / whole_s, self.device)

    def _exposed_shares(self, totals: Sequence[_Load]) -> Passes:
        """The share of tensor-parallel traffic that compute does not hide: in forward, in
        backward, and in a column-parallel layer's backward."""
        forward, backward = (
            load.traffic_s
            and self.exposed_s(load.traffic_s, load.tensor_s, "tensor") / load.traffic_s
            for load in (totals[0], _total(totals[1:]))
        )
        if self.runtime.overlaps("tensor"):
            return forward, backward, backward
        return 1.0, 1.0, backward if self.profile.hides_backward_collectives else 1.0

    def _launch_costs_s(self, is_hooked: bool) -> tuple[float, float]:
        overheads, launch_s = self.profile.overheads, self.launch_s
        forward = overheads.hooked_dispatch if is_hooked else overheads.forward_dispatch
        return launch_s * forward, launch_s * overheads.backward_dispatch


def summed(passes: Iterable[Passes]) -> Passes:
    forward, input_grad, weight_grad = map(sum, zip((0.0, 0.0, 0.0), *passes, strict=True))
    return forward, input_grad, weight_grad


def launches(kernels: Iterable[Kernel]) -> int:
    """A call into cuBLAS, cuDNN or NCCL takes the host as long as two plain launches."""
    return sum([1 + (each.kind in TENSOR_KINDS or each.axis is not None) for each in kernels])


def _total(loads: Iterable[_Load]) -> _Load:
    return _Load(*map(sum, zip(*loads, strict=True)))
