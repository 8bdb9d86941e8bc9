"""What is believed of each bundled constant before the fit, and which measurements decide it.

An owner is a preset, a kernel profile, or `device` and `framework` for the defaults. A prior is a
physical guess with the deviation of its logarithm, and never an earlier fit's result: a source
that is left out falls back on it.
"""

from pipesim.calibration.fitting import Prior

Priors = dict[str, dict[str, Prior]]


def share(value: float, spread: float = 0.15) -> Prior:
    return Prior(value, spread, ceiling=1)


KERNELS = {
    "kernel_s": 3e-6,
    "launch_s": 7e-6,
    "matmul_efficiency": 0.8,
    "matmul_depth": 100,
    "wave_loss": 0.2,
    "unaligned_load": 0.3,
    "unaligned_store": 0.8,
    "flash_efficiency": 0.9,
    "attention_backward": 0.8,
    "softmax_s": 5e-11,
    "attention_edge": 512,
    "memory_efficiency": 0.9,
    "reduction_efficiency": 0.6,
    "optimizer_bytes": 4,
    "strided_bytes": 8,
    "cache_speedup": 1.5,
}
"""Where the fit to the H100's single kernels starts. Its results are the defaults."""

COLLECTIVES: Priors = {
    "device": {
        "link_efficiency": share(0.8),
        "link_pair_loss": share(0.2, 0.7),
        "link_ramp_s": Prior(1e-5, 1),
    },
}
"""Fitted to NCCL's times."""

STEPS: Priors = {
    "device": {
        "sustained_clock": share(0.85, 0.1),
        "throttle_onset": Prior(0.4, 0.3, ceiling=0.9),
        # Power grows with the clock and the voltage's square, until the voltage is at its floor.
        "power_exponent": share(0.6, 0.3),
        "flash_2_speed": share(0.8, 0.1),
        "flash_1_speed": share(0.6, 0.2),  # FlashAttention 2 about doubled the speed
        # The best fp8 products in stas00/ml-engineering reach 1.8 to 2 times those in bf16.
        "fp8_efficiency": Prior(0.93, 0.1),
        "expert_s": Prior(5e-6, 0.4),  # an empty kernel, and a part of a last wave
        "straggle": Prior(0.002, 0.7),
        "scores_efficiency": share(0.6),
    },
    "framework": {
        "forward_dispatch": Prior(2.0),
        "backward_dispatch": Prior(1.5),
        "hooked_dispatch": Prior(3.0),
        "opening_launches": Prior(80, 0.5),
        "collective_launches": Prior(20, 0.5),
        "expert_launches": Prior(1.5, 0.5),  # a call into cuBLAS, without Python's
        "sync_launches": Prior(70, 0.3),  # a copy, a wake-up, and two modules' Python
        "exchange_s": Prior(3e-4, 0.7),
        "loss_s": Prior(2e-3, 0.7),
        "tensor_overlap_cost": share(0.5, 0.4),
        "data_overlap_cost": share(0.2, 0.5),
        "zero_overlap_cost": share(0.4, 0.4),
    },
    # Its pipeline engine has its own transfers, and keeps the loss on the device.
    "deepspeed": {"exchange_s": Prior(3e-4, 0.7), "loss_s": Prior(1e-3, 0.7)},
    "a100-80gb": {
        "sustained_clock": share(0.9, 0.1),
        # A tile takes as long to fill as on an H100, whose tensor cores are 2.6 times as fast.
        "matmul_depth": Prior(50, 0.5),
        "wave_loss": share(0.6, 0.4),  # its libraries do not split the last wave's tiles
        "flash_1_speed": share(0.55, 0.2),
    },
    "xla": {"tensor_overlap_cost": share(0.5, 0.4), "zero_overlap_cost": share(0.2, 0.5)},
    "tpu-v5p": {"matmul_efficiency": share(0.9, 0.05)},
    "tpu-v5e": {"matmul_efficiency": share(0.9, 0.05)},
    "mi300x": {"blas_speed": share(0.8, 0.2)},
    "mi325x": {"sustained_clock": share(0.9, 0.1)},
    # Blackwell has fewer watts for each FLOP/s than Hopper, and the B200 has the fewest.
    "b200": {"sustained_clock": share(0.79, 0.1)},
    "b300": {"sustained_clock": share(0.84, 0.1)},
    # Their host is part of the product: a Grace, whose single thread is slower than a Xeon's.
    "gb200": {"sustained_clock": share(0.82, 0.1), "launch_s": Prior(9e-6, 0.3)},
    "gb300": {"sustained_clock": share(0.87, 0.1), "launch_s": Prior(9e-6, 0.3)},
}
"""Fitted together, to whole steps and to stages."""

_BLACKWELL = {"strided_bytes": 16.0, "optimizer_bytes": 10.0, "fp32_efficiency": 1.2}
"""Two state arithmetic as traffic: each multiprocessor has 2.1 times an H100's bandwidth, and
computes no faster. Only its tensor cores fall further short of their peak than an H100's."""

HELD = {
    # Few runs show it, and it is bounded by the protocol's headers and acknowledgements.
    "device": {
        "network_efficiency": 0.9,
        # aiconfigurator's timings on the H100: NCCL's all-to-all, and products with block scales.
        "all_to_all_efficiency": 0.8,
        "scaled_fp8_efficiency": 0.93,
    },
    # The median large product in aiconfigurator's timings, without the ends of its tiles.
    "b200": {"matmul_efficiency": 0.69, **_BLACKWELL},
    "gb200": {"matmul_efficiency": 0.67, **_BLACKWELL},
    # These take twice as many exponentials a cycle, which its attention timings show.
    "b300": {"matmul_efficiency": 0.71, "softmax_s": 2.9e-11, **_BLACKWELL},
    "gb300": {"matmul_efficiency": 0.76, "softmax_s": 2.9e-11, **_BLACKWELL},
    # The best matmul that stas00/ml-engineering measured.
    "a100-80gb": {"matmul_efficiency": round(271.2 / 312, 3)},
    # On ROCm, PyTorch's attention is written in Triton. Assumed: half of Composable Kernel's speed.
    **{name: {"sdpa_speed": 0.5} for name in ("mi300x", "mi325x", "mi355x")},
}
"""Taken from elsewhere, and not fitted."""

REASONS = {
    "wave_loss": "The A100's kernels give each multiprocessor whole tiles, so a last wave's idle "
    "share is lost. From Hopper on, persistent kernels share the last tiles out.",
}
"""By name, why a constant may sit on its bound or differ tenfold between chips."""
