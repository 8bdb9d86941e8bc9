"""Results as text. Names from a user's file are never read as markup or as terminal commands."""

import io
import os
import re
import sys
from collections.abc import Iterable, Sequence
from math import ceil
from textwrap import wrap
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pipesim.outcome import Run
from pipesim.parity.result import Parity
from pipesim.report import summary, tables
from pipesim.report.spans import Spans, served_in
from pipesim.report.summary import Fact
from pipesim.report.terminal.strip import strip
from pipesim.report.text import count, one_line, printable
from pipesim.results import Result
from pipesim.simulation.estimate import Estimate

if TYPE_CHECKING:
    from pipesim.report.failure import Failure

_STYLES = {"plain": "", "good": "bold green", "doubtful": "bold yellow", "bad": "bold red"}
_WARNING = "warning: "
_LABEL_WIDTH = 12
_WIDEST_PROSE = 100
_MOST_LINES = 24
"""A terminal's usual height. The timeline gives up rows so that a result takes no more."""
_BEFORE_A_UNIT = re.compile(r"(?<=\d) (?=(?:[mun]?s|[KMGT]iB)\b)")
_GLUE = "\0"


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


def width_of(rows: Sequence[Sequence[str]]) -> int:
    """Of these as a table, with no cell folded."""
    return sum(max(map(len, column)) + 2 for column in zip(*rows, strict=True)) - 2


def show_facts(console: Console, facts: Iterable[Fact]) -> None:
    _show(console, _lines_of(console, facts))


def _show(console: Console, lines: Iterable[Text]) -> None:
    for line in lines:
        console.print(line, soft_wrap=True)


def _lines_of(console: Console, facts: Iterable[Fact]) -> list[Text]:
    """Each beside its label, wrapped under itself."""
    facts, lines = list(facts), list[Text]()
    indent = max([_LABEL_WIDTH, *(len(fact.label) + 1 for fact in facts)])
    for fact in facts:
        text = Text(fact.label.ljust(indent) + _hanging(console, fact.text, indent, fact.paste))
        text.stylize("bold", 0, len(fact.label))
        text.stylize(_STYLES[fact.tone], indent, indent + len(fact.value))
        lines += text.split()
    return lines


def _hanging(console: Console, prose: str, indent: int, paste: str = "") -> str:
    """Names, quantities and `paste` stay whole, so that they can be copied and searched for."""
    width = max(min(console.width, _WIDEST_PROSE) - indent, 20)
    glued = _BEFORE_A_UNIT.sub(_GLUE, printable(prose.removesuffix(paste)))
    glued += paste.replace(" ", _GLUE)
    lines = wrap(glued, width, break_on_hyphens=False, break_long_words=False)
    return ("\n" + " " * indent).join(lines).replace(_GLUE, " ")


def _warning_lines(console: Console, warnings: Iterable[str]) -> list[Text]:
    texts = (_WARNING + _hanging(console, warning, len(_WARNING)) for warning in warnings)
    return [line for text in texts for line in Text(text, style="yellow").split()]


def show_warnings(console: Console, warnings: Iterable[str]) -> None:
    _show(console, _warning_lines(console, warnings))


def show_title(console: Console, name: str, is_first: bool) -> None:
    """Above each of several results."""
    console.print("\n" * (not is_first) + f"== {one_line(name)}", style="bold", soft_wrap=True)


def show_run(console: Console, run: Run, verbose: bool = False) -> None:
    _show_job(console, run, run.estimate, run.parity, verbose)


def show_estimate(console: Console, estimate: Estimate, verbose: bool = False) -> None:
    _show_job(console, estimate, estimate, None, verbose)


def show_deadlock(console: Console, failure: "Failure", cycle: Sequence[str]) -> None:
    show_facts(console, [failure.answer(), *failure.expect_line()])
    console.print()
    waits = (Fact("" if index else "Wait cycle", wait) for index, wait in enumerate(cycle))
    show_facts(console, [*waits, *failure.advice()])


def _show_job(
    console: Console, result: Result, estimate: Estimate, parity: Parity | None, verbose: bool
) -> None:
    """The answers, and then what matters most: why it is wrong, or else where its time goes."""
    head = _lines_of(console, [*summary.answers(result), *summary.expect_line(result)])
    head.append(Text())
    is_wrong = parity is not None and not parity
    if parity is not None and is_wrong:
        head += [*_lines_of(console, summary.diagnosis(parity)), Text()]
    head += _lines_of(console, [Fact("Layout", summary.layout(estimate)), *summary.rates(estimate)])
    has_advice = verbose or not is_wrong or estimate.overflow
    tail = _lines_of(console, summary.advice(estimate) if has_advice else ())
    warnings = _warning_lines(console, result.warnings)
    strip_lines = _timeline(console, estimate) if verbose or not is_wrong else []
    if verbose:
        _show(console, [*head, *strip_lines, *tail])
        _show_the_rest(console, estimate, parity)
        _show(console, warnings)
        return
    room = _MOST_LINES - 1 - sum(_height(console, line) for line in head + tail + warnings)
    kept, closing = _thinned(strip_lines, estimate, room), "--verbose shows the rest."
    if kept and (hidden := len(strip_lines) - len(kept)):
        closing = f"--verbose shows the rest, with {count(hidden, 'more device')} in the timeline."
    _show(console, [*head, *kept, *tail, *warnings, Text(closing, style="dim")])


def _height(console: Console, line: Text) -> int:
    return max(1, ceil(line.cell_len / console.width))


def _timeline(console: Console, estimate: Estimate) -> list[Text]:
    """A blank line, a ruler, a row for each device, a legend and a blank line."""
    if served := served_in(estimate):
        from pipesim.report.terminal.serving import served_strip

        lines = list(served_strip(served, console.width))
    else:
        lines = list(strip(Spans.of(estimate), console.width))
    return [Text(), *lines, Text()] if lines else []


def _thinned(timeline: list[Text], estimate: Estimate, most_lines: int) -> list[Text]:
    """Without room for every device, keep the fullest, those that overflow and the busiest."""
    devices = estimate.devices
    if not timeline or len(timeline) <= most_lines:
        return timeline
    if (rows := most_lines - len(timeline) + len(devices)) < 2:
        return []
    busiest = max(devices, key=lambda each: each.busy_s)
    spaced = (round(index * (len(devices) - 1) / (rows - 1)) for index in range(rows))
    overflowing = (each.rank for each in devices if each.overflows)
    wanted = [summary.fullest_device(estimate).rank, *overflowing, busiest.rank]
    wanted += [len(devices) - 1, *spaced]
    ranks = sorted(list(dict.fromkeys(wanted))[:rows])
    return [*timeline[:2], *(timeline[2 + rank] for rank in ranks), *timeline[2 + len(devices) :]]


def _show_the_rest(console: Console, estimate: Estimate, parity: Parity | None) -> None:
    show_facts(console, summary.details(estimate))
    if served := served_in(estimate):
        from pipesim.report import serving

        console.print("", laid_out(serving.stages(served)), "")
    elif estimate.setup.graph:
        console.print("", laid_out(tables.stages(estimate)), "")
    show_facts(console, summary.notes(estimate))
    if parity is not None:
        _show_grounds(console, parity, verbose=True)


def show_parity(console: Console, parity: Parity, verbose: bool = False) -> None:
    show_facts(console, [*summary.answers(parity), *summary.expect_line(parity)])
    if not parity or parity.basis == "tensors":
        show_facts(console, summary.diagnosis(parity))
    _show_grounds(console, parity, verbose)
    show_warnings(console, parity.warnings)


def _show_grounds(console: Console, parity: Parity, verbose: bool) -> None:
    """What the verdict rests on, and what it leaves open."""
    show_facts(console, [*summary.notes(parity), *summary.unexercised(parity)])
    if verbose:
        show_facts(console, summary.losses(parity))
    if verbose and parity.checks:
        console.print("", laid_out(tables.checks(parity)))
