"""`pipesim calibrate --sparse`: from which density on sparse products lose, on this machine."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from math import log
from timeit import repeat
from typing import Any

import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

from pipesim.errors import ScenarioError
from pipesim.model.sparse.sparsity import Uniform
from pipesim.ops import sparse_algebra as algebra
from pipesim.ops.tensors import Array, dense
from pipesim.progress import Progress, silent
from pipesim.results import Result

Shape = tuple[int, int, int]
"""The sparse matrix is m x k, and the other operand's free side is n."""

SHAPES: tuple[Shape, ...] = ((128, 20_000, 32), (512, 5_000, 256))
DENSITIES = (0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)

_REPEATS = 5
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class ProductTiming:
    product: str
    shape: Shape
    density: float
    sparse_s: float
    dense_s: float
    speedup: float


@dataclass(frozen=True)
class CastTiming:
    shape: Shape
    density: float
    to_csr_s: float
    """Of the m x k matrix."""
    to_row_sparse_s: float
    """Of a k x n matrix in which that share of the rows is not zero."""


@dataclass(frozen=True)
class BreakEven:
    product: str
    shape: Shape
    density: float | None
    """Where the sparse product stops being the faster. None if that is outside those tried."""
    always_faster: bool


@dataclass(kw_only=True)
class SparseBenchmark(Result):
    threads: int
    """Of the dense products. SciPy's sparse ones always use one."""
    casts: list[CastTiming]
    products: list[ProductTiming]
    break_even: list[BreakEven]


def benchmark_sparse(
    threads: int | None = None,
    shapes: Sequence[Shape] = SHAPES,
    densities: Sequence[float] = DENSITIES,
    progress: Progress = silent,
) -> SparseBenchmark:
    """Each time is the least of several, after a first call that is checked and warms up."""
    if threads is not None and threads < 1:
        raise ScenarioError(f"is {threads}. Give 1 or more.", "threads")
    casts, products = [], list[ProductTiming]()
    cases = list(product(shapes, sorted(densities)))
    with threadpool_limits(threads):
        in_use = max((pool["num_threads"] for pool in threadpool_info()), default=1)
        for done, (shape, density) in enumerate(cases):
            progress("timing sparse products", done, len(cases))
            case = _Case(shape, density)
            products += case.products()
            casts.append(case.casts())
    series: dict[tuple[str, Shape], list[ProductTiming]] = {}
    for each in products:
        series.setdefault((each.product, each.shape), []).append(each)
    return SparseBenchmark(
        threads=in_use,
        casts=casts,
        products=[each for timings in series.values() for each in timings],
        break_even=list(map(break_even, series.values())),
    )


def break_even(series: Sequence[ProductTiming]) -> BreakEven:
    """Interpolates between the two densities around the first crossing, on logarithmic axes."""
    density = None
    for below, above in pairwise(series):
        if density is None and below.speedup >= 1 > above.speedup:
            share = log(below.speedup) / log(below.speedup / above.speedup)
            density = below.density * (above.density / below.density) ** share
    always_faster = all(each.speedup >= 1 for each in series)
    return BreakEven(series[0].product, series[0].shape, density, always_faster)


class _Case:
    def __init__(self, shape: Shape, density: float):
        self._shape, self._density = shape, density
        (m, k, n), generator, pattern = shape, np.random.default_rng(0), Uniform(density)
        self._csr = pattern.matrix(generator, pattern.lengths(generator, m, k), k)
        self._full = dense(self._csr)
        self._table, self._tall, self._wide = (
            generator.standard_normal(each, np.float32) for each in ((k, n), (m, n), (n, m))
        )
        self._few_rows: Array = self._table * (generator.random((k, 1)) < density)

    def casts(self) -> CastTiming:
        times_s = []
        for cast, source in ((algebra.to_csr, self._full), (algebra.to_row_sparse, self._few_rows)):
            self._check(cast.__name__, cast(source), source)
            times_s.append(_least_s(cast, source))
        return CastTiming(self._shape, self._density, *times_s)

    def products(self) -> Iterator[ProductTiming]:
        csr, full, stored = self._csr, self._full, algebra.to_row_sparse(self._few_rows)
        yield self._timed(
            "csr x dense", algebra.csr_dot_dense, (csr, self._table), (full, self._table)
        )
        yield self._timed(
            "csr^T x dense",
            algebra.csr_transpose_dot_dense,
            (csr, self._tall),
            (full.T, self._tall),
        )
        yield self._timed(
            "csr x row-sparse", algebra.csr_dot_row_sparse, (csr, stored), (full, self._few_rows)
        )
        yield self._timed(
            "dense x csr", algebra.dense_dot_csr, (self._wide, csr), (self._wide, full)
        )

    def _timed(
        self, name: str, multiply: Callable[..., Any], sparse: Sequence[Any], full: Sequence[Array]
    ) -> ProductTiming:
        self._check(name, multiply(*sparse), np.matmul(*full))
        sparse_s, dense_s = _least_s(multiply, *sparse), _least_s(np.matmul, *full)
        return ProductTiming(
            name, self._shape, self._density, sparse_s, dense_s, dense_s / sparse_s
        )

    def _check(self, name: str, found: Any, wanted: Array) -> None:
        if not np.linalg.norm(dense(found) - wanted) <= _TOLERANCE * np.linalg.norm(wanted):
            raise ScenarioError(
                f"{name} differs from the dense result at density {self._density:g}, so its time "
                "would mean nothing. Check this installation of SciPy and NumPy."
            )


def _least_s(function: Callable[..., Any], *operands: Any) -> float:
    return min(repeat(lambda: function(*operands), number=1, repeat=_REPEATS))
