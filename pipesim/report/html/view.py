"""What a page shows of one result, before it is laid out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pipesim.report.html.charts import Chart
from pipesim.report.summary import Fact
from pipesim.report.tables import Table

if TYPE_CHECKING:
    from pipesim.report.figures import Picture


@dataclass(frozen=True)
class PageSection:
    title: str
    caption: str = ""
    facts: Sequence[Fact] = ()
    charts: Callable[[], Sequence[Chart]] = tuple
    """Called only for the report. A notebook shows a still picture instead."""
    tables: Sequence[Table] = ()
    code: str = ""
    in_notebook: bool = False


@dataclass(kw_only=True)
class ResultView:
    title: str
    subtitle: str = ""
    tiles: list[Fact] = field(default_factory=list)
    """The answers, set large."""
    facts: list[Fact] = field(default_factory=list)
    sections: list[PageSection] = field(default_factory=list)
    picture: "Callable[[], Picture] | None" = None
