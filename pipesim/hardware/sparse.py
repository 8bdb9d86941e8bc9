"""How long a device takes over a sparse kernel.

Work is counted in bytes at the device's memory bandwidth and set-up in launches, so the constants
that were fitted on an H100 scale to other devices.
"""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pipesim.hardware.device import Device
from pipesim.ops.base import Kernel

FITTED_FILE = Path(__file__).with_name("sparse.json")
SPARSE_KINDS = ("csr_dot", "csr_transpose_dot", "dense_to_csr", "embedding_bag")

_FEWEST_ROWS = 512
"""Transposing speeds up with the rows that share the work. Nothing smaller was measured."""


class Constants(NamedTuple):
    call_launches: float
    """What the host spends on any call. It hides a shorter kernel."""
    gather_launches: float
    """Setting up a product or a lookup."""
    dot_cached: float
    dot_uncached: float
    """What a byte that a product gathers costs, in bytes of a sweep at peak bandwidth."""
    dot_index_bytes: float
    """For each non-zero, whatever the width."""
    bag_cached: float
    bag_uncached: float
    transpose_launches: float
    transpose_index_bytes: float
    transpose_row_bytes: float
    """For each non-zero: sorting it by column, and finding its row."""
    cast_launches: float
    cast_sweeps: float
    """Over the dense matrix."""
    cast_index_bytes: float


@cache
def fitted() -> Constants:
    """What `python -m tools.fitting.sparse_fit` wrote."""
    return Constants(**json.loads(FITTED_FILE.read_bytes()))


def sparse_s(kernel: Kernel, device: Device, constants: Constants | None = None) -> float:
    """Beyond what any kernel takes. The kernel's shape is rows, non-zeros and table bytes."""
    constants, tuning = constants or fitted(), device.tuning
    launches, cost_bytes = _work(kernel, device, constants)
    return max(
        launches * (tuning.launch_s + tuning.kernel_s) + cost_bytes / device.memory_bandwidth,
        kernel.flops / device.peak_flops("fp32"),
        constants.call_launches * tuning.launch_s - tuning.kernel_s,
    )


def _work(kernel: Kernel, device: Device, fit: Constants) -> tuple[float, float]:
    """Launches and bytes."""
    rows, nonzeros, table_bytes = kernel.shape
    if kernel.kind == "dense_to_csr":
        return (
            fit.cast_launches,
            fit.cast_sweeps * kernel.moved_bytes + fit.cast_index_bytes * nonzeros,
        )
    # Rows are gathered at random, so they hit as often as the table is in the cache. A GPU's cache
    # has two halves, and each keeps its own copy.
    hits = min(1.0, device.cache / 2 / table_bytes)
    if kernel.kind == "embedding_bag":
        slowness = hits * fit.bag_cached + (1 - hits) * fit.bag_uncached
        return fit.gather_launches, slowness * kernel.moved_bytes
    slowness = hits * fit.dot_cached + (1 - hits) * fit.dot_uncached
    dot_bytes = slowness * kernel.moved_bytes + fit.dot_index_bytes * nonzeros
    if kernel.kind == "csr_dot":
        return fit.gather_launches, dot_bytes
    each_bytes = fit.transpose_index_bytes + fit.transpose_row_bytes * min(1, _FEWEST_ROWS / rows)
    return fit.transpose_launches, dot_bytes + each_bytes * nonzeros
