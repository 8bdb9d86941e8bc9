"""Plans and sweeps as text."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from pipesim.report import summary, sweeps, tables
from pipesim.report.plots import setting, settings
from pipesim.report.summary import Fact
from pipesim.report.terminal import laid_out, show_facts, show_warnings, table, width_of
from pipesim.report.text import count, heading, quantity, value_of
from pipesim.scenario.units import format_bytes, format_seconds
from pipesim.search.results import SERVING_FIGURES, Plan, Plans, Row, Sweep

_MOST_ROWS = 20
"""Shown of a sweep whose rows are in a file."""
_MOST_WARNINGS = 10
_LABELS = {"your layout": "Yours"}

_SWEEP_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "step_time_s": ("step time", format_seconds),
    "step_time_range_s": ("likely", partial(value_of, "step_time_range_s")),
    "tokens_per_s": ("tokens/s", quantity),
    "samples_per_s": ("samples/s", "{:,.1f}".format),
    "mfu": ("MFU", "{:.1%}".format),
    "bubble_fraction": ("bubble", "{:.1%}".format),
    "peak_memory_bytes": ("memory", format_bytes),
}
_FIRST_TO_GO = (
    "step_time_range_s",
    "bubble_fraction",
    "mfu",
    "preemptions",
    "tpot_p99_s",
    "ttft_p99_s",
)
"""Where the terminal is too narrow for a row on one line."""
_SERVING_COLUMNS = {key: (heading(key), partial(value_of, key)) for key in SERVING_FIGURES}

_PLAN_ROWS: dict[str, Callable[[Plan], object]] = {
    "step time": lambda plan: format_seconds(plan.step_time_s),
    "likely from": lambda plan: format_seconds(plan.step_time_range_s[0]),
    "likely up to": lambda plan: format_seconds(plan.step_time_range_s[1]),
    "speedup": lambda plan: plan.speedup and f"{plan.speedup:.3f}x",
    "MFU": lambda plan: plan.mfu and f"{plan.mfu:.1%}",
    "headroom": lambda plan: plan.headroom_bytes and format_bytes(plan.headroom_bytes),
    "PP x TP x DP": lambda plan: f"{plan.pipeline} x {plan.tensor} x {plan.data}",
    "context": lambda plan: plan.context if plan.context > 1 else None,
    "expert": lambda plan: plan.expert if plan.expert > 1 else None,
    "expert tensor": lambda plan: plan.expert_tensor if plan.expert_tensor > 1 else None,
    "idle devices": lambda plan: plan.idle_devices or None,
    "micro-batches": lambda plan: f"{plan.batches_per_step} of {plan.micro_batch_size}",
    "schedule": lambda plan: plan.schedule,
    "chunks": lambda plan: plan.chunks,
    "ZeRO": lambda plan: plan.zero,
    "HSDP group": lambda plan: plan.shard,
    "sequence": lambda plan: value_of("sequence", plan.sequence),
    "recompute": lambda plan: plan.recompute,
}


def show_plans(console: Console, result: Plans, verbose: bool = False) -> None:
    show_facts(console, [*summary.answers(result), *summary.expect_line(result)])
    columns = {f"plan {number}": plan for number, plan in enumerate(result.plans, 1)}
    if result.baseline:
        columns[result.baseline_name] = result.baseline
    if result.shortfall:
        columns["leanest"] = result.shortfall.closest
    console.print("", _plans_table(columns), "")
    for name, plan in columns.items():
        if plan is not result.baseline or result.improves:
            show_facts(console, _plan_facts(_LABELS.get(name, name.capitalize()), plan))
    console.print()
    show_facts(console, _search_facts(result, verbose))
    show_warnings(console, result.warnings)


def _plans_table(columns: dict[str, Plan]) -> Table:
    if any(plan.serving for plan in columns.values()):
        from pipesim.report.serving import plan_row

        records = ({"": name} | plan_row(plan) for name, plan in columns.items())
        return laid_out(tables.transposed(tables.tabulate(records)))
    cells = {name: [show(plan) for plan in columns.values()] for name, show in _PLAN_ROWS.items()}
    rows = (
        [name, *("" if cell is None else cell for cell in row)]
        for name, row in cells.items()
        if any(cell is not None for cell in row)
    )
    return table(["", *columns], rows)


def _plan_facts(name: str, plan: Plan) -> Iterator[Fact]:
    stages = len(plan.placement)
    layout = f"split {plan.split}" if plan.split and stages > 1 else count(stages, "stage")
    if plan.placement != [*range(plan.pipeline)] * (len(plan.placement) // plan.pipeline):
        layout += f", on devices {plan.placement}"
    yield Fact(name, layout)
    if plan.serving and plan.estimate.overflow:
        yield Fact("", plan.estimate.overflow.message)
    if plan.recompute_modules:
        yield Fact("", f"recompute_modules [{', '.join(plan.recompute_modules)}]")
    if plan.overlap:
        yield Fact("", f"overlap [{', '.join(plan.overlap)}]")
    for gain in plan.gains:
        verb = "saved" if gain.saved_s >= 0 else "lost"
        yield Fact("", f"{format_seconds(abs(gain.saved_s))} {verb} by {gain.change}")
    for requirement in plan.requires:
        yield Fact("", requirement, tone="doubtful")


def _search_facts(result: Plans, verbose: bool) -> Iterator[Fact]:
    if result.parity is not None and not result.parity:
        yield from summary.diagnosis(result.parity)
    if verbose:
        yield summary.search_effort(result)
    if verbose and result.memory_margin:
        yield Fact("Margin", f"{result.memory_margin:.0%}", "more memory than estimated would fit")
    yield from summary.notes(result)


def show_sweep(console: Console, sweep: Sweep, output: Path | None = None) -> None:
    show_facts(console, [*sweeps.answers(sweep), *sweeps.expect_line(sweep)])
    rows = sweep.rows[:_MOST_ROWS] if output else sweep.rows
    columns = {
        name: column
        for name, column in (_SERVING_COLUMNS if sweep.scenario.serving else _SWEEP_COLUMNS).items()
        if any(getattr(row, name) is not None for row in rows)
    }
    if "tokens_per_s" in columns:  # by which the points are ranked
        del columns["samples_per_s"]
    names = _short_names(list(sweep.grid))

    def cells(row: Row) -> list[str]:
        figures = ((getattr(row, name), show) for name, (_, show) in columns.items())
        never_ran = sweep.scenario.serving and not row.fits
        shown = ["" if value is None or never_ran else show(value) for value, show in figures]
        return [*map(setting, row.point.values()), *shown, _outcome(row)]

    def text() -> list[list[str]]:
        return [[*names, *(title for title, _ in columns.values()), ""], *map(cells, rows)]

    for name in _FIRST_TO_GO:
        if name in columns and width_of(text()) > console.width:
            del columns[name]
    headings, *body = text()
    console.print("", table(headings, body))
    for row in rows:
        if row.error:
            console.print(f"{settings(row)} failed: {row.error}", style="red")
    if output:
        resumed = f", {sweep.resumed:,} resumed" * bool(sweep.resumed)
        console.print(f"{count(len(sweep.rows), 'point')}{resumed}. Every row is in {output}.")
    show_warnings(console, sweep.warnings[:_MOST_WARNINGS])
    if (more := len(sweep.warnings) - _MOST_WARNINGS) > 0:
        console.print(f"--json lists {more:,} more warnings.")


def _short_names(keys: list[str]) -> list[str]:
    names = [key.rpartition(".")[2] for key in keys]
    return names if len(set(names)) == len(names) else keys


def _outcome(row: Row) -> str:
    return sweeps.outcome(row) + (f": {row.cause}" if row.cause and row.fits is not False else "")
