"""What ends a rank's step: reducing gradients, the optimizer, and gathering weights."""

from math import log, sqrt

from pipesim.cost.layers import LayerCosts
from pipesim.cost.state import ParameterState
from pipesim.hardware.kernels import kernel_s
from pipesim.ops.base import Kernel


def update_s(costs: LayerCosts, pp_rank: int, held: ParameterState) -> float:
    device = costs.cluster.devices[pp_rank]
    total_s = sum(kernel_s(kernel, device) for kernel in costs.state.update_kernels(held))
    if costs.profile.frees_gradients and costs.cluster.mesh.size("dp") == 1:
        # Stage times include adding to earlier gradients, which a step's first pass skips.
        # Replicas spend as much on copying their gradients for the collective.
        total_s -= kernel_s(Kernel("accumulate", 0, 3 * held.gradient_bytes, "fp32"), device)
    return max(0.0, total_s)


def reduction_s(costs: LayerCosts, pp_rank: int, held: ParameterState) -> float:
    """Between replicas, before any of it is hidden."""
    if costs.state.gradient_shards > 1:  # every backward pass has scattered its own
        return 0.0
    return costs.ranks[pp_rank].rings["dp"].time_s(costs.state.reduction, held.gradient_bytes)


def gathering_s(costs: LayerCosts, pp_rank: int, held: ParameterState) -> float:
    """Of the updated weights under ZeRO 1 and 2, before any of it is hidden."""
    if costs.state.optimizer_shards == costs.state.weight_shards:
        return 0.0
    return costs.ranks[pp_rank].rings["dp"].time_s("all_gather", held.trained_bytes)


def straggling_s(costs: LayerCosts, pp_rank: int, busy_s: float) -> float:
    """Replicas wait for the slowest of n nodes, which lags by about sqrt(2 ln n) deviations."""
    deviations = sqrt(2 * log(costs.ranks[pp_rank].rings["dp"].nodes))
    return busy_s * costs.profile.overheads.straggle * deviations
