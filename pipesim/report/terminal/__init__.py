"""Results as text. Names from a user's file are never read as markup or as terminal commands."""

import io
import os
import sys
from collections.abc import Iterable, Sequence
from textwrap import wrap
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pipesim.outcome import Expectation, Run
from pipesim.parity.result import Parity
from pipesim.report import summary, tables
from pipesim.report.spans import Spans, served_in
from pipesim.report.summary import Fact
from pipesim.report.terminal.strip import strip
from pipesim.report.text import one_line, printable
from pipesim.simulation.estimate import Estimate

_STYLES = {"plain": "", "good": "bold green", "doubtful": "bold yellow", "bad": "bold red"}
_WARNING = "warning: "
_LABEL_WIDTH = 12
_WIDEST_PROSE = 100
_MOST_STAGES = 8


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)

    def on_broken_pipe(self) -> None:
        """The reader has seen enough. Go on unheard, so that the exit status stays true."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def make_console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    return _Console(markup=False, highlight=False, emoji=False)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """The first column names each row, and the rest are figures."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    return laid_out(tables.Table(list(headings), cells, [i > 0 for i in range(len(headings))]))


def laid_out(content: tables.Table) -> Table:
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading, is_numeric in zip(content.headings, content.is_numeric, strict=True):
        result.add_column(heading, justify="right" if is_numeric else "left", overflow="fold")
    for row in content.rows:
        result.add_row(*row)
    return result


def show_facts(console: Console, facts: Iterable[Fact]) -> None:
    """Each beside its label, wrapped under itself."""
    facts = list(facts)
    indent = max([_LABEL_WIDTH, *(len(fact.label) + 1 for fact in facts)])
    for fact in facts:
        text = Text(fact.label.ljust(indent) + _hanging(console, fact.text, indent))
        text.stylize("bold", 0, len(fact.label))
        text.stylize(_STYLES[fact.tone], indent, indent + len(fact.value))
        console.print(text, soft_wrap=True)


def _hanging(console: Console, prose: str, indent: int) -> str:
    """Names stay whole, so that they can be copied and searched for."""
    width = max(min(console.width, _WIDEST_PROSE) - indent, 20)
    lines = wrap(printable(prose), width, break_on_hyphens=False, break_long_words=False)
    return ("\n" + " " * indent).join(lines)


def show_run(console: Console, run: Run) -> None:
    verdict = summary.outcome(run)
    show_facts(console, [verdict._replace(value=f"{verdict.value} for {one_line(run.name)}")])
    if (parity := run.parity) is not None:
        show_facts(console, [summary.parity_verdict(parity), *summary.diagnosis(parity)])
    show_estimate(console, run.estimate)
    if parity is not None:
        show_facts(console, [*summary.notes(parity), *summary.unexercised(parity)])


def show_parity(console: Console, parity: Parity) -> None:
    show_facts(console, [summary.parity_verdict(parity), *summary.diagnosis(parity)])
    show_facts(
        console, [*summary.losses(parity), *summary.notes(parity), *summary.unexercised(parity)]
    )
    if parity.checks:
        console.print("", laid_out(tables.checks(parity)))


def show_estimate(console: Console, estimate: Estimate) -> None:
    if served := served_in(estimate):
        from pipesim.report.terminal.serving import show_served

        show_served(console, served)
        return
    show_facts(console, summary.headline(estimate))
    console.print()
    for line in strip(Spans.of(estimate), console.width):
        console.print(line)
    console.print()
    show_facts(console, [*summary.advice(estimate), *summary.particulars(estimate)])
    if estimate.setup.graph and len(estimate.stages) <= _MOST_STAGES:
        console.print("", laid_out(tables.stages(estimate)), "")
    show_facts(console, summary.notes(estimate))


def show_remarks(
    console: Console, warnings: Iterable[str], expectations: Iterable[Expectation] = ()
) -> None:
    for warning in warnings:
        text = _WARNING + _hanging(console, warning, len(_WARNING))
        console.print(text, style="yellow", soft_wrap=True)
    for each in expectations:
        if not each.holds:
            console.print(summary.unmet(each), style="red")
