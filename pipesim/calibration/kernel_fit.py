"""Fitting a device's constants to the times of single kernels."""

from collections.abc import Sequence
from math import inf

import numpy as np

from pipesim.calibration.fitting import FitProblem, Prior, rounded
from pipesim.calibration.timings import Timing
from pipesim.cost.timing import launches
from pipesim.hardware.device import Device
from pipesim.hardware.kernels import kernel_s
from pipesim.ops.tensors import Array

Constants = dict[str, float]

KERNEL_CONSTANTS = (
    *("kernel_s", "matmul_efficiency", "matmul_depth", "wave_loss"),
    *("unaligned_load", "unaligned_store"),
    *("flash_efficiency", "attention_backward", "softmax_s", "attention_edge"),
    *("memory_efficiency", "reduction_efficiency", "optimizer_bytes"),
    *("strided_bytes", "cache_speedup"),
)
_SHARES = ("efficiency", "unaligned", "loss")
"""A constant with one of these in its name cannot pass 1."""
_SPREAD = 1.0
"""Wide, since the timings are many and the device may be far from its preset."""
_TIMING_ERROR = 0.02
_ROUNDS = 8


def burst_times_s(timings: Sequence[Timing], device: Device) -> Array:
    return np.array([sum(kernel_s(each, device) for each in timing.kernels) for timing in timings])


def fit_kernels(timings: Sequence[Timing], device: Device) -> Constants:
    """Only the constants that these timings depend on."""
    measured_s = np.array([timing.device_s for timing in timings])
    start_s = burst_times_s(timings, device)
    priors = {
        name: Prior(value, _SPREAD, 1 if any(word in name for word in _SHARES) else inf)
        for name in KERNEL_CONSTANTS
        if (value := getattr(device.tuning, name))
        and (burst_times_s(timings, device.tuned({name: value / 2})) != start_s).any()
    }

    def predict(values: Array) -> Array:
        return burst_times_s(timings, device.tuned(dict(zip(priors, values.tolist(), strict=True))))

    # A kernel that is over almost at once is noisy, and adds little to any step.
    weights = measured_s / (measured_s + 10 * measured_s.min()) / _TIMING_ERROR
    values = FitProblem(list(priors.values()), measured_s, weights).solve(predict, _ROUNDS)
    constants = dict(zip(priors, map(rounded, values), strict=True))
    launches_s = [
        each.eager_s / launches(each.kernels)
        for each in timings
        if each.eager_s and each.eager_s > 1.5 * each.device_s and "backward" not in each.op
    ]
    return constants | ({"launch_s": rounded(float(np.median(launches_s)))} if launches_s else {})
