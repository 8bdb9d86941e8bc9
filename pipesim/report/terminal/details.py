"""The tables that options ask for: time by operator, and the faults of `verify --strength`."""

from collections.abc import Sequence

from rich.console import Console

from pipesim.parity.result import Planted
from pipesim.report import tables
from pipesim.report.summary import Fact
from pipesim.report.terminal import laid_out, show_facts, width_of
from pipesim.scenario.units import format_seconds
from pipesim.simulation.estimate import Estimate


def show_by_op(console: Console, estimate: Estimate) -> None:
    if not estimate.by_op:
        reason = "No request decodes, so there are" if estimate.serving else "`model.costs` has"
        console.print(f"{reason} no operators to list.")
        return
    total = format_seconds(sum(each.time_s for each in estimate.by_op))
    batch = "The mean batch of decodes" if estimate.serving else "One micro-batch"
    console.print(f"\n{batch} through all stages takes {total}. On each tensor rank:")
    table = tables.operators(estimate)
    if width_of([table.headings, *table.rows]) > console.width:
        table = tables.without(table, "operator")
    console.print(laid_out(table))


def show_strength(console: Console, planted: Sequence[Planted]) -> None:
    caught = [each for each in planted if each.caught]
    missed = [each for each in planted if not each.caught]
    console.print()
    summary = f"catches {len(caught)} of {len(planted)} planted faults"
    show_facts(console, [Fact("Strength", summary)])
    for heading, rows in (
        (["caught", "named as"], [[each.switch, each.named or ""] for each in caught]),
        (["missed", "it would take"], [[each.switch, each.to_catch or ""] for each in missed]),
    ):
        if rows:
            console.print("", laid_out(tables.Table(heading, rows, [False, False])))
