"""What a page shows of one result, before it is laid out."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from pipesim.report.html.charts import Chart
from pipesim.report.summary import Fact, Tone
from pipesim.report.tables import Table

if TYPE_CHECKING:
    from pipesim.report.figures import Picture


class MarkedTable(NamedTuple):
    """A table with rows that stand out, or that its reader can sort."""

    headings: list[str]
    rows: list[list[str]]
    is_numeric: list[bool]
    bad_rows: Collection[int] = ()
    ranks: Sequence[Sequence[int | None]] = ()
    """For each column, each row's place in its order, or None where it has no value."""


def marked(
    table: Table, are_bad: Sequence[bool], ranks: Sequence[Sequence[int | None]] = ()
) -> MarkedTable:
    bad_rows = {row for row, is_bad in enumerate(are_bad) if is_bad}
    return MarkedTable(table.headings, table.rows, table.is_numeric, bad_rows, ranks)


class Card(NamedTuple):
    """One plan."""

    title: str
    split: Sequence[int]
    facts: Sequence[Fact]
    code: str
    tone: Tone


@dataclass(frozen=True)
class PageSection:
    title: str
    caption: str = ""
    facts: Sequence[Fact] = ()
    charts: Callable[[], Sequence[Chart]] = tuple
    """Called only for the report. A notebook shows a still picture instead."""
    cards: Callable[[], Sequence[Card]] | None = None
    cycle: Sequence[str] = ()
    """Waits, of which the last leads back to the first."""
    tables: Sequence[Table | MarkedTable] = ()
    code: str = ""
    in_notebook: bool = False


@dataclass(kw_only=True)
class ResultView:
    title: str
    subtitle: str = ""
    tiles: list[Fact] = field(default_factory=list)
    """The answers, set large."""
    expect: list[Fact] = field(default_factory=list)
    """Whether they are the answers that were expected, which is another matter."""
    facts: list[Fact] = field(default_factory=list)
    sections: list[PageSection] = field(default_factory=list)
    picture: "Callable[[], Picture] | None" = None

    @property
    def opening(self) -> list[Fact]:
        return self.tiles + self.expect + self.facts
