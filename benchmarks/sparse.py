"""Sparse operators against direct SciPy calls (goal: 1.2x), and whole scenarios (goal: 3 s)."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from time import perf_counter

import numpy as np

from pipesim.model.sparse.sparsity import Bags, Pattern, Uniform
from pipesim.ops import sparse_algebra as algebra
from pipesim.ops.base import Context
from pipesim.ops.lookups import EmbeddingBag, QuantizedEmbeddingBag
from pipesim.ops.quantized import FusedRows
from pipesim.ops.sparse import CsrTimesDense

SCENARIOS = ("recsys", "recsys_quantized", "recsys_dead_output", "sparse_wide_deep")
CASES = (
    ("bags 16 x 12,000", Bags(90, 110), 16, 12_000, 64),
    ("bags 2,048 x 100,000", Bags(90, 110), 2048, 100_000, 64),
    ("512 x 50,000 at 0.01", Uniform(0.01), 512, 50_000, 64),
    ("128 x 1,000,000 at 0.001", Uniform(0.001), 128, 1_000_000, 32),
)
REPEATS = 15

Call = Callable[[], object]


def least_s(*calls: Call, repeats: int = REPEATS) -> list[float]:
    """The calls take turns, so that a change in the machine's load meets them all."""
    times_s = np.empty((repeats, len(calls)))
    for turn, index in np.ndindex(times_s.shape):
        started_s = perf_counter()
        calls[index]()
        times_s[turn, index] = perf_counter() - started_s
    return list(times_s.min(axis=0))


def pairs(pattern: Pattern, m: int, k: int, n: int) -> Iterator[tuple[str, Call, Call]]:
    generator, context = np.random.default_rng(0), Context()
    a = pattern.matrix(generator, pattern.lengths(generator, m, k), k)
    table, tall = (generator.random((rows, n), np.float32) for rows in (k, m))
    if isinstance(pattern, Bags):
        bag, fused_bag = EmbeddingBag(), QuantizedEmbeddingBag(FusedRows())
        fused = FusedRows().pack(table)
        codes, scale, offset = FusedRows().parts(fused)
        yield "pooled lookup", lambda: bag.forward(context, a, table), lambda: a @ table
        yield (
            "8-bit pooled lookup",
            lambda: fused_bag.forward(context, a, fused),
            lambda: a @ (codes * scale[:, None] + offset[:, None]),
        )
        return
    product, wide = CsrTimesDense(), tall.T.copy()
    stored = algebra.to_row_sparse(table * (generator.random((k, 1)) < 0.1))
    yield "csr x dense", lambda: product.forward(context, a, table), lambda: a @ table
    yield "csr^T x dense", lambda: algebra.csr_transpose_dot_dense(a, tall), lambda: a.T @ tall
    yield (
        "csr x row-sparse",
        lambda: algebra.csr_dot_row_sparse(a, stored),
        lambda: a[:, stored.rows] @ stored.values,
    )
    yield "dense x csr", lambda: algebra.dense_dot_csr(wide, a), lambda: wide @ a


def main() -> None:
    for title, *case in CASES:
        for name, ours, direct in pairs(*case):
            ours_s, direct_s = least_s(ours, direct)
            print(f"{name:20} {title:26} {1e3 * ours_s:8.3f} ms {ours_s / direct_s:5.2f}x SciPy")
    for name in SCENARIOS:
        command = [sys.executable, "-m", "pipesim", "run", name]
        (run_s,) = least_s(lambda command=command: subprocess.check_output(command), repeats=3)
        print(f"pipesim run {name:20} {run_s:5.2f} s")


if __name__ == "__main__":
    main()
