"""What ends a rank's step: reducing gradients, the optimizer, and gathering weights."""

from math import ceil, sqrt

from pipesim.cost.layers import LayerCosts
from pipesim.cost.state import ParameterState
from pipesim.hardware.kernels import kernel_s
from pipesim.ops.base import Kernel


def update_s(costs: LayerCosts, pp_rank: int, held: ParameterState) -> float:
    device = costs.cluster.devices[pp_rank]
    total_s = sum(kernel_s(kernel, device) for kernel in costs.state.update_kernels(held))
    if costs.profile.frees_gradients and costs.cluster.mesh.size("dp_cp") == 1:
        # Stage times include adding to earlier gradients, which a step's first pass skips.
        # Replicas spend as much on copying their gradients for the collective.
        total_s -= kernel_s(Kernel("accumulate", 0, 3 * held.gradient_bytes, "fp32"), device)
    return max(0.0, total_s) + device.tuning.step_s


def reduction_s(costs: LayerCosts, pp_rank: int, held: ParameterState) -> float:
    """Between replicas, before any of it is hidden."""
    state, rings, total_s = costs.state, costs.ranks[pp_rank].rings, 0.0
    for shards, own in state.parts(held):
        group, across = rings[shards.axes.shard], rings[shards.axes.replicate]
        if shards.gradients == 1:  # otherwise every backward pass has scattered its own
            total_s += group.time_s(state.reduction, own.gradient_bytes)
        # Under HSDP, each rank then sums its shard with its counterparts in the other groups.
        total_s += across.time_s("all_reduce", own.gradient_bytes / group.members)
    return total_s


def gathering_s(costs: LayerCosts, pp_rank: int, held: ParameterState) -> float:
    """Of the updated weights under ZeRO 1 and 2, before any of it is hidden."""
    rings = costs.ranks[pp_rank].rings
    return sum(
        rings[shards.axes.shard].time_s(
            "all_gather", own.trained_bytes * costs.state.gathered_share
        )
        for shards, own in costs.state.parts(held)
        if shards.optimizer > shards.weights
    )


def straggling_s(costs: LayerCosts, pp_rank: int, busy_s: float) -> float:
    """Replicas wait for the job's slowest node. Delays have a heavy tail, so the longest of n
    grows as the root of n."""
    cluster = costs.cluster
    nodes = ceil(cluster.mesh.world_size / cluster.devices_per_node)
    return busy_s * cluster.devices[pp_rank].tuning.straggle * (sqrt(nodes) - 1)
