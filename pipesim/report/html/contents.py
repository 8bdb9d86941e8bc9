"""The views that make up a page: that of each result, and all side by side."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pipesim.importing.api import ImportedJob
from pipesim.outcome import Run
from pipesim.parity.result import Parity
from pipesim.report import palette, serving, summary, tables
from pipesim.report.failure import Failure
from pipesim.report.html import charts, views
from pipesim.report.html.parity_view import parity_view
from pipesim.report.html.plans_view import plans_view
from pipesim.report.html.sweep_view import sweep_view
from pipesim.report.html.view import MarkedTable, PageSection, ResultView, marked
from pipesim.report.plots import METRICS
from pipesim.report.spans import Spans, estimate_in
from pipesim.report.text import count
from pipesim.results import Result
from pipesim.search.results import Plans, Sweep
from pipesim.serving.results import Served
from pipesim.simulation.estimate import Estimate

_VIEWS: dict[type[Result], Callable[[Any], ResultView]] = {
    Estimate: views.estimate_view,
    Served: views.estimate_view,
    Parity: parity_view,
    Run: views.run_view,
    Plans: plans_view,
    Sweep: sweep_view,
    Failure: views.failure_view,
    ImportedJob: views.imported_view,
}
_LEAST_SHARE_OF_AXIS = 0.25
"""A step that is shorter still could not be read on the longest one's time axis."""
_MOST_SPANS_TWICE = 200_000
"""Each scenario has a timeline of its own too, so the page holds these twice."""


class _Entry(NamedTuple):
    estimate: Estimate | None
    """None for a failure."""
    view: ResultView


def view_of(result: Result) -> ResultView:
    return _VIEWS.get(type(result), views.plain_view)(result)


def side_by_side(results: Sequence[Result]) -> list[ResultView]:
    """First all in one table, then each in full."""
    own = [view_of(result) for result in results]
    titles = [view.title for view in own]
    for number, view in enumerate(own, 1):
        if titles.count(view.title) > 1:
            view.title += f" ({number})"
    entries = [
        _Entry(estimate, view)
        for result, view in zip(results, own, strict=True)
        if (estimate := estimate_in(result)) or isinstance(result, Failure)
    ]
    if len(entries) < 2:
        return own
    steps = {view.title: each for each, view in entries if each and not each.serving}
    sections = [PageSection("Answers", tables=[_answers(entries)])]
    if len(steps) > 1:
        sections += [_step_times(steps), *_on_one_axis(steps)]
    subtitle = count(len(entries), "scenario")
    return [ResultView(title="Side by side", subtitle=subtitle, sections=sections), *own]


def _answers(entries: Sequence[_Entry]) -> MarkedTable:
    rows = []
    for estimate, view in entries:
        row: dict[str, Any] = {"scenario": view.title}
        if estimate is None:
            row["step time"] = view.tiles[0].value
        else:
            row |= {tile.label.lower(): tile.value for tile in view.tiles}
        row["expect"] = view.expect[0].value if view.expect else None
        if estimate and estimate.serving:
            row |= serving.figures(estimate.serving) | {"output_tokens_per_s": None}
        rows.append(row)
    leading = dict.fromkeys(("scenario", "parity", "step time", "throughput", "memory"))
    are_bad = [any(each.tone == "bad" for each in view.tiles + view.expect) for _, view in entries]
    return marked(tables.tabulate(leading | row for row in rows), are_bad)


def _step_times(steps: dict[str, Estimate]) -> PageSection:
    idle_s = [each.step_time_s * each.bubble_fraction for each in steps.values()]
    busy_s = [each.step_time_s * (1 - each.bubble_fraction) for each in steps.values()]
    parts = {("busy", palette.BLUE): busy_s, ("idle", palette.GREY): idle_s}
    rows = (
        {"scenario": name, "schedule": summary.schedule_name(estimate)}
        | {key: getattr(estimate, key) for key in (*METRICS, "peak_in_flight")}
        for name, estimate in steps.items()
    )
    return PageSection(
        "Step time",
        "Busy and idle time are means over the devices.",
        charts=lambda: [charts.ranked_times(list(steps), parts)],
        tables=[tables.tabulate(rows)],
    )


def _on_one_axis(steps: dict[str, Estimate]) -> Iterator[PageSection]:
    until_s = max(each.step_time_s for each in steps.values())
    alike = {
        name: Spans.of(each)
        for name, each in steps.items()
        if each.step_time_s >= _LEAST_SHARE_OF_AXIS * until_s
    }
    if len(alike) > 1 and sum(map(len, alike.values())) <= _MOST_SPANS_TWICE:
        for name, spans in alike.items():
            title = f"Timeline of {name}, on a common time axis"
            yield views.timeline_section(spans, title=title, until_s=until_s)
