"""How long a device takes over one kernel."""

from collections.abc import Callable
from math import ceil, gcd, hypot, log2

from pipesim.formats import NARROW_FORMATS, QUANTIZED_BYTES, SCALED_FP8
from pipesim.hardware.device import MMA_FLOPS, Device
from pipesim.hardware.sparse import SPARSE_KINDS, sparse_s
from pipesim.ops.base import Kernel

ATTENTION_KINDS = frozenset(("attention", "attention_backward"))
TENSOR_KINDS = ATTENTION_KINDS | {"matmul", "matmul_transposed"}

_TILE = (128, 256)
"""The share of a matmul's result that one multiprocessor takes on at a time."""
_FRAGMENT = 32
"""Tensor cores round every size up to about this."""
_VECTOR_BYTES = 16
"""Fast kernels need each row to start at a multiple of this."""


def kernel_s(kernel: Kernel, device: Device, attention: str = "flash") -> float:
    """In a short burst, before the power limit lowers the clock. `attention` is `runtime`'s."""
    if kernel.kind in ATTENTION_KINDS:
        return device.tuning.kernel_s + _attention_s(kernel, device, attention)
    return device.tuning.kernel_s + _MODELS[kernel.kind](kernel, device)


def throttled(tensor_share: float, device: Device) -> float:
    """How many times longer matmuls take in a long run that spends this share of its time on them.

    They alone draw more than the power limit. The limit holds on average, so they may spend what
    the other kernels leave. TPUs and IPUs keep one clock.
    """
    tuning = device.tuning
    if device.kind in ("tpu", "ipu") or not tensor_share:
        return 1.0
    onset, excess = tuning.throttle_onset, 1 / tuning.sustained_clock - 1
    # No kernel leaves more than all of its power, or a slower memory would shorten the step.
    spare = min(1.0, excess * onset / (1 - onset))
    clock: float = tuning.sustained_clock * device.power_share**tuning.power_exponent
    return max(1.0, 1 / clock - spare * (1 - tensor_share) / tensor_share)


def _memory_s(moved_bytes: float, efficiency: float, device: Device) -> float:
    """The cache's help fades out between half its size and all of it."""
    cached = min(1.0, max(0.0, 2 - 2 * moved_bytes / device.cache)) if device.cache else 0.0
    slowness = 1 - cached + cached / device.tuning.cache_speedup
    return slowness * moved_bytes / (device.memory_bandwidth * efficiency)


def _compute_s(flops: float, dtype: str, efficiency: float, device: Device) -> float:
    return flops / (device.peak_flops(dtype) * efficiency)


def _overlapped_s(compute_s: float, memory_s: float) -> float:
    """A roofline with a rounded ridge, since neither hides the other fully when they are close."""
    return float((compute_s**3 + memory_s**3) ** (1 / 3))


def _roofline_s(kernel: Kernel, device: Device) -> float:
    tuning = device.tuning
    return max(
        _compute_s(kernel.flops, kernel.dtype, tuning.matmul_efficiency, device),
        _memory_s(kernel.moved_bytes, tuning.memory_efficiency, device),
    )


def _memory_bound(efficiency: str) -> Callable[[Kernel, Device], float]:
    return lambda kernel, device: _memory_s(
        kernel.moved_bytes, getattr(device.tuning, efficiency), device
    )


def _strided_s(kernel: Kernel, device: Device) -> float:
    """Broadcasts, casts and transposed copies work out an address for each value."""
    tuning = device.tuning
    addressing_bytes = kernel.flops * tuning.strided_bytes
    return max(
        addressing_bytes / (device.memory_bandwidth * tuning.memory_efficiency),
        _memory_s(kernel.moved_bytes, tuning.memory_efficiency, device),
    )


def _optimizer_s(kernel: Kernel, device: Device) -> float:
    """`flops` counts the parameters."""
    moved_bytes = kernel.moved_bytes + kernel.flops * device.tuning.optimizer_bytes
    return _memory_s(moved_bytes, device.tuning.memory_efficiency, device)


def _matmul_s(kernel: Kernel, device: Device) -> float:
    if len(kernel.shape) != 4 or not all(kernel.shape):
        return _roofline_s(kernel, device)
    tuning, (batch, m, n, k) = device.tuning, kernel.shape
    # Without a GPU's threads to hide it behind, laying out each operand takes time too.
    edges = 1 / k if device.multiprocessors else 1 / m + 1 / n + 1 / k
    efficiency = tuning.matmul_efficiency
    if kernel.dtype == "fp32":
        efficiency = min(1.0, efficiency * tuning.fp32_efficiency)
    if kernel.dtype in QUANTIZED_BYTES:  # only the inner loop is faster, and not a tile's ends
        edges *= device.peak_flops(kernel.dtype) / device.peak_flops("bf16")
        efficiency *= tuning.fp8_efficiency
        efficiency *= tuning.scaled_fp8_efficiency if kernel.dtype == SCALED_FP8 else 1
    flops = kernel.flops * (1 + tuning.matmul_depth * edges)
    if device.multiprocessors:
        flops *= _padded(m) / m * _padded(n) / n
        waves = batch * ceil(m / _TILE[0]) * ceil(n / _TILE[1]) / device.multiprocessors
        # Below one wave, libraries turn to smaller tiles and split the inner size.
        flops *= 1 + tuning.wave_loss * (ceil(waves) - waves) / max(waves, 0.5)
        if kernel.dtype in NARROW_FORMATS:
            stored = _misalignment(n)
            loaded = max(stored, _misalignment(m if kernel.kind == "matmul_transposed" else k))
            efficiency *= tuning.unaligned_load**loaded * tuning.unaligned_store**stored
    return _overlapped_s(
        _compute_s(flops, kernel.dtype, efficiency, device),
        _memory_s(kernel.moved_bytes, tuning.memory_efficiency, device),
    )


def _padded(size: int) -> int:
    return ceil(size / _FRAGMENT) * _FRAGMENT


def _misalignment(row_length: int) -> float:
    """For 16-bit values: 0 where rows suit whole vectors, and 1 where they are odd."""
    vector = _VECTOR_BYTES // 2
    return 1 - log2(gcd(row_length, vector)) / log2(vector)


def _attention_s(kernel: Kernel, device: Device, generation: str) -> float:
    """Tensor cores multiply while other units take the softmax, each hiding much of the other."""
    tuning, (batch, heads, seq, width) = device.tuning, kernel.shape
    memory_s = _memory_s(kernel.moved_bytes, tuning.memory_efficiency, device)
    is_odd = _has_odd_heads(kernel, device)
    generation = _generation_run(generation, device, is_odd)
    busy_s = kernel.flops / (4 * width) * hypot(*_score_s(kernel, device, generation))
    busy_s *= (1 + tuning.attention_edge / seq) / tuning.flash_efficiency
    if generation == "flash-1":
        busy_s /= tuning.flash_1_speed
    if device.multiprocessors:  # on average, the kernel ends with one tile of queries running alone
        busy_s *= 1 + device.multiprocessors / (batch * heads * ceil(seq / _TILE[0]))
    padding_s = 2 * memory_s * is_odd  # copies to the next width that the kernel takes, and back
    if kernel.kind == "attention":
        return max(busy_s, memory_s) + padding_s
    # The backward has memory-bound kernels before and after its matmuls.
    return busy_s / tuning.attention_backward + memory_s + padding_s


def tensor_core_share(kernel: Kernel, device: Device, attention: str) -> float:
    """How much of a tensor kernel's time grows when the tensor cores are throttled: little, where
    attention waits for its softmax, as on Blackwell."""
    if kernel.kind not in ATTENTION_KINDS:
        return 1.0
    generation = _generation_run(attention, device, _has_odd_heads(kernel, device))
    matmuls_s, softmax_s = _score_s(kernel, device, generation)
    return (matmuls_s / hypot(matmuls_s, softmax_s)) ** 2


def _score_s(kernel: Kernel, device: Device, generation: str) -> tuple[float, float]:
    """For one attention score: its share of the two matmuls, and of the softmax."""
    tuning, peak = device.tuning, device.peak_flops(kernel.dtype)
    if generation != "flash":
        is_nvidias = bool(device.compute_capability)
        most = device.softmax_units * MMA_FLOPS if is_nvidias else peak
        peak = min(peak, most) * tuning.flash_2_speed
    return 4 * _padded(kernel.shape[3]) / peak, tuning.softmax_s / device.softmax_units


def _has_odd_heads(kernel: Kernel, device: Device) -> bool:
    return bool(device.multiprocessors) and kernel.shape[3] % (_VECTOR_BYTES // 2) != 0


def _generation_run(asked: str, device: Device, has_odd_heads: bool) -> str:
    """The oldest of what is asked for, what the device has, and what takes such heads."""
    generations = asked, device.best_attention, "flash-2" if has_odd_heads else "flash"
    return next((each for each in ("flash-1", "flash-2") if each in generations), "flash")


_MODELS: dict[str, Callable[[Kernel, Device], float]] = {
    "matmul": _matmul_s,
    "matmul_transposed": _matmul_s,
    **dict.fromkeys(("elementwise", "gather", "accumulate"), _roofline_s),
    "strided": _strided_s,
    **dict.fromkeys(SPARSE_KINDS, sparse_s),
    "scores": _memory_bound("scores_efficiency"),
    "optimizer": _optimizer_s,
    **dict.fromkeys(
        ("norm", "softmax", "reduction", "scatter"), _memory_bound("reduction_efficiency")
    ),
}
