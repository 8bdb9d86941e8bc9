"""Fits the sparse kernels' constants: `python -m tools.fitting.sparse_fit`, in a clone."""

import csv
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from pipesim import files
from pipesim.hardware.device import find_device
from pipesim.hardware.sparse import FITTED_FILE, SPARSE_KINDS, Constants, sparse_s
from pipesim.ops.base import Kernel
from pipesim.ops.sparse import cast_kernel, sparse_matmul_kernel
from pipesim.ops.tensors import Array, Spec
from tools.fitting.measured import FOLDER

MEASUREMENTS = FOLDER / "h100_sparse.csv"

_START = Constants(
    *(100.0 if name.endswith("_bytes") else 1.0 for name in Constants._fields)
)._replace(call_launches=4.0)  # a floor that is below every prediction would never move
_PULL = 0.01
"""Towards the start. It decides only a constant that the timings do not show."""


class SparseTiming(NamedTuple):
    kernel: Kernel
    time_s: float
    table: tuple[int, int]
    """The dense operand's shape. Timings that share it are held out together."""

    def predicted_s(self, constants: Constants) -> float:
        device = find_device("h100-sxm", "")
        return device.tuning.kernel_s + sparse_s(self.kernel, device, constants)

    def error(self, constants: Constants) -> float:
        return abs(self.predicted_s(constants) / self.time_s - 1)


def read_timings(path: Path = MEASUREMENTS) -> Iterator[SparseTiming]:
    for row in csv.DictReader(path.read_text().splitlines()):
        sizes = {pair.split("=")[0]: float(pair.split("=")[1]) for pair in row["shape"].split()}
        kind = row["op"].removeprefix("weighted_")
        if kind == "embedding_bag":
            m, k, n = (int(sizes[name]) for name in ("bags", "rows", "width"))
            nonzeros = round(m * sizes["length"])
        else:
            m, k, n = (int(sizes[name]) for name in "mkn")
            nonzeros = round(m * k * sizes["density"])
        sparse = Spec((m, k), "fp32", nonzeros)
        kernel = sparse_matmul_kernel(kind, sparse, Spec((k, n), "fp32"), "fp32")
        if kind == "dense_to_csr":
            kernel = cast_kernel(sparse.reshaped(m, k), sparse)
        if kind in SPARSE_KINDS:
            yield SparseTiming(kernel, float(row["eager_us"]) / 1e6, (k, n))


def fit(timings: Sequence[SparseTiming]) -> Constants:
    """Least squares on the logarithm of time, so that short kernels count as much as long ones."""

    def residuals(logarithms: Array) -> Array:
        constants = Constants(*np.exp(logarithms))
        ratios = [each.predicted_s(constants) / each.time_s for each in timings]
        return np.concatenate([np.log(ratios), _PULL * (logarithms - np.log(_START))])

    values = np.exp(least_squares(residuals, np.log(_START)).x)
    return Constants(*(round(float(value), 3) for value in values))


def held_out_errors(timings: Sequence[SparseTiming]) -> dict[SparseTiming, float]:
    """Each timing's error under constants that were fitted without its shape."""
    errors: dict[SparseTiming, float] = {}
    for table in {each.table for each in timings}:
        constants = fit([each for each in timings if each.table != table])
        errors |= {each: each.error(constants) for each in timings if each.table == table}
    return errors


def main() -> None:
    timings = list(read_timings())
    constants, held_out = fit(timings), held_out_errors(timings)
    files.write_text(FITTED_FILE, json.dumps(constants._asdict(), indent=1) + "\n")
    for kind in (*SPARSE_KINDS, "all"):
        own = [each for each in timings if kind in (each.kernel.kind, "all")]
        print(
            f"{kind:18} {len(own):3} timings, mean error "
            f"{fmean(each.error(constants) for each in own):5.1%}, "
            f"held out {fmean(held_out[each] for each in own):5.1%}"
        )


if __name__ == "__main__":
    main()
