"""The views that make up a page: that of each result, and all side by side."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pipesim.outcome import Run
from pipesim.parity.result import Parity
from pipesim.report import palette, serving, summary, tables
from pipesim.report.html import charts
from pipesim.report.html.search_views import plans_view, sweep_view
from pipesim.report.html.view import PageSection, ResultView
from pipesim.report.html.views import (
    estimate_view,
    parity_view,
    plain_view,
    run_view,
    timeline_section,
)
from pipesim.report.plots import METRICS
from pipesim.report.spans import Spans, estimate_in
from pipesim.report.text import count
from pipesim.results import Result
from pipesim.search.results import Plans, Sweep
from pipesim.serving.results import Served
from pipesim.simulation.estimate import Estimate

_VIEWS: dict[type[Result], Callable[[Any], ResultView]] = {
    Estimate: estimate_view,
    Served: estimate_view,
    Parity: parity_view,
    Run: run_view,
    Plans: plans_view,
    Sweep: sweep_view,
}


class _Entry(NamedTuple):
    result: Result
    estimate: Estimate
    view: ResultView


def view_of(result: Result) -> ResultView:
    return _VIEWS.get(type(result), plain_view)(result)


def side_by_side(results: Sequence[Result]) -> list[ResultView]:
    """First all in one table and on one time axis, then each in full."""
    views = [view_of(result) for result in results]
    titles = [view.title for view in views]
    for number, view in enumerate(views, 1):
        if titles.count(view.title) > 1:
            view.title += f" ({number})"
    entries = [
        _Entry(result, estimate, view)
        for result, view in zip(results, views, strict=True)
        if (estimate := estimate_in(result))
    ]
    if len(entries) < 2:
        return views
    if any(entry.estimate.serving for entry in entries):  # their runs share no time axis
        rows = ({"scenario": e.view.title} | serving.figures(e.estimate.serving) for e in entries)
        section = PageSection("Serving", tables=[tables.tabulate(rows)])
        return [ResultView(title="Side by side", sections=[section]), *views]
    until_s = max(entry.estimate.step_time_s for entry in entries)
    sections = [_step_times(entries)]
    for _, estimate, view in entries:
        sections.append(timeline_section(Spans.of(estimate), f"Timeline of {view.title}", until_s))
        view.sections = [section for section in view.sections if section.title != "Timeline"]
    subtitle = count(len(entries), "scenario")
    return [ResultView(title="Side by side", subtitle=subtitle, sections=sections), *views]


def _step_times(entries: Sequence[_Entry]) -> PageSection:
    steps = [(each.estimate.step_time_s, each.estimate.bubble_fraction) for each in entries]
    parts = {
        ("busy", palette.BLUE): [step_s * (1 - bubble) for step_s, bubble in steps],
        ("idle", palette.GREY): [step_s * bubble for step_s, bubble in steps],
    }
    return PageSection(
        "Step time",
        "Busy and idle time are means over the devices.",
        charts=lambda: [charts.ranked_times([entry.view.title for entry in entries], parts)],
        tables=[tables.tabulate(map(_row, entries))],
    )


def _row(entry: _Entry) -> dict[str, Any]:
    result, estimate, view = entry
    row: dict[str, Any] = {"scenario": view.title}
    if isinstance(result, Run):
        row["verdict"] = summary.outcome(result).value
        row["parity"] = None if result.parity is None else result.parity.verdict
    row["schedule"] = summary.schedule_name(estimate)
    return row | {key: getattr(estimate, key) for key in (*METRICS, "peak_in_flight", "fits")}
