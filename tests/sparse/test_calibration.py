"""Sparse kernel times, and the benchmark of sparse products."""

from statistics import fmean

import pytest

from pipesim import ScenarioError
from pipesim.calibration.sparse import ProductTiming, benchmark_sparse, break_even
from pipesim.hardware.device import find_device
from pipesim.hardware.kernels import kernel_s
from pipesim.hardware.sparse import SPARSE_KINDS
from pipesim.ops import sparse_algebra
from pipesim.report.terminal import make_console
from pipesim.report.terminal.calibration import show_sparse_benchmark
from tools.fitting import sparse_fit

TINY = {"shapes": [(8, 50, 4)], "densities": [0.1, 0.5]}


@pytest.mark.parametrize("kind", SPARSE_KINDS)
def test_kernel_times_are_within_a_fifth_of_the_h100s(kind):
    device = find_device("h100-sxm", "")
    timings = [each for each in sparse_fit.read_timings() if each.kernel.kind == kind]
    assert fmean(abs(kernel_s(each.kernel, device) / each.time_s - 1) for each in timings) < 0.2


@pytest.mark.slow
def test_the_fit_carries_over_to_shapes_that_it_has_not_seen():
    assert fmean(sparse_fit.held_out_errors(list(sparse_fit.read_timings())).values()) < 0.2


def test_the_benchmark_covers_each_product_at_each_density(capsys):
    result = benchmark_sparse(threads=1, **TINY)
    assert (result.threads, len(result.casts), len(result.products)) == (1, 2, 8)
    show_sparse_benchmark(make_console(), result)
    assert capsys.readouterr().out.count("break-even density") == 4


def test_a_wrong_product_is_not_timed(monkeypatch):
    monkeypatch.setattr(sparse_algebra, "dense_dot_csr", lambda a, b: 1.001 * (a @ b))
    with pytest.raises(ScenarioError, match="dense x csr differs"):
        benchmark_sparse(**TINY)


@pytest.mark.parametrize(
    ("speedups", "density", "always_faster"),
    [((4, 0.25), pytest.approx(0.1), False), ((4, 2), None, True), ((0.5, 0.1), None, False)],
)
def test_break_even_lies_where_the_speed_up_crosses_one(speedups, density, always_faster):
    pairs = zip((0.01, 1), speedups, strict=True)
    found = break_even([ProductTiming("", (1, 1, 1), at, 1, ratio, ratio) for at, ratio in pairs])
    assert (found.density, found.always_faster) == (density, always_faster)
