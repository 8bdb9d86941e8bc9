"""How long a device takes over one kernel."""

from collections.abc import Callable
from math import ceil, gcd, log2

from pipesim.formats import NARROW_FORMATS, QUANTIZED_BYTES, SCALED_FP8
from pipesim.hardware.device import Device
from pipesim.hardware.sparse import SPARSE_KINDS, sparse_s
from pipesim.ops.base import Kernel

TENSOR_KINDS = frozenset(("matmul", "matmul_transposed", "attention", "attention_backward"))

_TILE = (128, 256)
"""The share of a matmul's result that one multiprocessor takes on at a time."""
_FRAGMENT = 32
"""Tensor cores round every size up to about this."""
_VECTOR_BYTES = 16
"""Fast kernels need each row to start at a multiple of this."""


def kernel_s(kernel: Kernel, device: Device) -> float:
    """In a short burst, before the power limit lowers the clock."""
    return device.tuning.kernel_s + _MODELS[kernel.kind](kernel, device)


def throttled(tensor_share: float, device: Device) -> float:
    """How many times longer matmuls take in a long run that spends this share of its time on them.

    They alone draw more than the power limit, and the limit holds on average.
    """
    tuning = device.tuning
    excess = max(0.0, tensor_share - tuning.throttle_onset) / (1 - tuning.throttle_onset)
    return 1 + excess * (1 / tuning.sustained_clock - 1)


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


def _attention_s(kernel: Kernel, device: Device) -> float:
    tuning, (batch, heads, seq, width) = device.tuning, kernel.shape
    efficiency = tuning.attention_efficiency
    if kernel.kind == "attention_backward":
        efficiency *= tuning.attention_backward
    flops = kernel.flops * (_padded(width) + tuning.attention_softmax) / width
    flops *= 1 + tuning.attention_edge / seq
    if device.multiprocessors:  # on average, the kernel ends with one tile of queries running alone
        flops *= 1 + device.multiprocessors / (batch * heads * ceil(seq / _TILE[0]))
    compute_s = _compute_s(flops, kernel.dtype, efficiency, device)
    memory_s = _memory_s(kernel.moved_bytes, tuning.memory_efficiency, device)
    # The backward has memory-bound kernels before and after its matmuls.
    return max(compute_s, memory_s) if kernel.kind == "attention" else compute_s + memory_s


_MODELS: dict[str, Callable[[Kernel, Device], float]] = {
    "matmul": _matmul_s,
    "matmul_transposed": _matmul_s,
    "attention": _attention_s,
    "attention_backward": _attention_s,
    **dict.fromkeys(("elementwise", "gather", "accumulate"), _roofline_s),
    "strided": _strided_s,
    **dict.fromkeys(SPARSE_KINDS, sparse_s),
    "scores": _memory_bound("scores_efficiency"),
    "optimizer": _optimizer_s,
    **dict.fromkeys(
        ("norm", "softmax", "reduction", "scatter"), _memory_bound("reduction_efficiency")
    ),
}
