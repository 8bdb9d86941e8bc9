"""What `calibrate` found, as text."""

import shlex

from rich.console import Console

from pipesim.calibration.api import Calibration
from pipesim.calibration.runs import SiteCalibration
from pipesim.calibration.sparse import BreakEven, Shape, SparseBenchmark
from pipesim.report.summary import Fact
from pipesim.report.terminal import show_facts, table
from pipesim.report.text import one_line, value_of
from pipesim.scenario.units import format_seconds


def show_calibration(console: Console, result: Calibration) -> None:
    _show_error(console, result.mean_error, "timings")
    rows = ((op.op, op.timings, f"{op.before:.1%}", f"{op.after:.1%}") for op in result.errors)
    console.print(table(("operator", "timings", "error before", "error after"), rows))
    _show_path(console, result)


def show_site(console: Console, result: SiteCalibration) -> None:
    if result.mean_error is not None:
        _show_error(console, result.mean_error, "runs")
    rows = []
    for run in result.runs:
        figures = {
            "step_time_s": (run.measured_s, run.before_s, run.after_s),
            "peak_memory_bytes": (run.measured_bytes, run.before_bytes, run.after_bytes),
        }
        for key, (measured, *estimates) in figures.items():
            if measured:
                errors = (f"{(each or 0) / measured - 1:+.1%}" for each in estimates)
                rows.append((one_line(run.name), value_of(key, measured), *errors))
    console.print(table(("run", "measured", "error before", "error after"), rows), "")
    changes = [
        (each.constant, *(value_of(each.constant, value) for value in (each.before, each.after)))
        for each in result.changes
    ]
    if changes:
        console.print(table(("constant", "before", "after"), changes), "")
    _show_path(console, result)


def _show_error(console: Console, error: float, evidence: str) -> None:
    detail = f"in time, on the {evidence} that the device was fitted to"
    show_facts(console, [Fact("Mean error", f"{error:.1%}", detail)])
    console.print()


def _show_path(console: Console, result: Calibration | SiteCalibration) -> None:
    if result.path:
        option = shlex.quote(f"hardware.device={result.path.absolute()}")
        text = f"Wrote {result.path}. Use it with: --set {option}"
        console.print(one_line(text), soft_wrap=True)


def show_sparse_benchmark(console: Console, result: SparseBenchmark) -> None:
    console.print(
        "Every cast and product matches the dense one. The sparse matrix is m x k, in fp32."
    )
    console.print(f"Threads: {result.threads} for dense products; SciPy's sparse ones use 1.\n")
    casts = (
        (
            _sizes(each.shape),
            f"{each.density:g}",
            *map(format_seconds, (each.to_csr_s, each.to_row_sparse_s)),
        )
        for each in result.casts
    )
    console.print(table(("m, k, n", "density", "to CSR", "to row-sparse"), casts))
    for series in result.break_even:
        console.print(f"\n{series.product}, m, k, n = {_sizes(series.shape)}", style="bold")
        rows = (
            (
                f"{each.density:g}",
                *map(format_seconds, (each.sparse_s, each.dense_s)),
                f"{each.speedup:.2f}x",
            )
            for each in result.products
            if (each.product, each.shape) == (series.product, series.shape)
        )
        console.print(table(("density", "sparse", "dense", "speed-up"), rows))
        console.print(f"break-even density: {_break_even(series)}")


def _sizes(shape: Shape) -> str:
    return ", ".join(map(str, shape))


def _break_even(series: BreakEven) -> str:
    if series.density is not None:
        return f"{series.density:.2g}"
    return f"{'above' if series.always_faster else 'below'} those tried"
