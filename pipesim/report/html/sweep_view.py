"""The view of a sweep."""

import random
from collections.abc import Sequence
from typing import Any

from pipesim.report import plots, sweeps, tables
from pipesim.report.html import charts
from pipesim.report.html.common import remarks, scenario_section
from pipesim.report.html.view import PageSection, ResultView, marked
from pipesim.report.plots import setting, settings
from pipesim.report.text import heading
from pipesim.search.results import Row, Sweep

_MOST_ROWS = 1000
_MOST_MARKS = 5000


def sweep_view(sweep: Sweep) -> ResultView:
    metrics = plots.metrics_of(sweep)
    rate, ranked = sweeps.rate_of(sweep), sweeps.best_first(sweep)
    sections = [_points_section(sweep, ranked, metrics), scenario_section(sweep.scenario)]
    if metrics:
        sections.insert(0, _curves_section(sweep, sorted(metrics, key=lambda key: key != rate)))
    return ResultView(
        title=sweep.scenario.name,
        subtitle=sweep.scenario.description or "",
        tiles=sweeps.answers(sweep),
        expect=sweeps.expect_line(sweep),
        facts=remarks(sweep),
        sections=sections,
        picture=sweep.figure if metrics else None,
    )


def _curves_section(sweep: Sweep, metrics: Sequence[str]) -> PageSection:
    rows = [row for row in sweep.rows if row.error is None]
    caption = charts.OPEN_MARKS if any(row.fits is False for row in rows) else ""
    if len(rows) > _MOST_MARKS:
        caption += f" A random {_MOST_MARKS:,} of the {len(rows):,} points are drawn."
        rows = random.Random(0).sample(rows, _MOST_MARKS)
    return PageSection("Curves", caption, charts=lambda: [_curves(sweep, rows, metrics)])


def _curves(sweep: Sweep, rows: Sequence[Row], metrics: Sequence[str]) -> charts.Chart:
    """Each figure and each key is sent once, and the page pairs those that are chosen."""
    figures = []
    for metric in metrics:
        values = [getattr(row, metric) for row in rows]
        title, unit = plots.scale_of(metric, max(value or 0 for value in values))
        scaled = [value and float(f"{value / unit:.6g}") for value in values]
        figures.append({"name": heading(metric), "title": title, "values": scaled})
    row_numbers = list(range(len(rows)))
    curves = [
        (key, charts.points(plots.curves_across(key, sweep.grid[key], rows, row_numbers)))
        for key in plots.keys_of(sweep)
    ]
    for _, chart in curves:
        for curve in chart["data"]:
            del curve["hovertext"]
    about = [charts.as_text(settings(row)) for row in rows]
    return {"figures": figures, "curves": curves, "about": about}


def _points_section(sweep: Sweep, ranked: Sequence[Row], metrics: Sequence[str]) -> PageSection:
    rows = ranked[:_MOST_ROWS]
    figures = [*metrics, "parity", "cause", "error"]
    if "step_time_s" in figures:
        figures.insert(figures.index("step_time_s") + 1, "step_time_range_s")
    records = [
        row.point | {"result": sweeps.outcome(row)} | {key: getattr(row, key) for key in figures}
        for row in rows
    ]
    known = [key for key in figures if any(each[key] is not None for each in records)]
    keys = [*sweep.grid, "result", *known]
    table = tables.tabulate(
        {key: setting(each[key]) if key in sweep.grid else each[key] for key in keys}
        for each in records
    )
    ranks = [_ranks([each[key] for each in records]) for key in keys]
    caption = (
        f"The best {_MOST_ROWS:,} of {len(ranked):,}." if ranked[_MOST_ROWS:] else "Best first."
    )
    return PageSection(
        "Points",
        f"{caption} A heading sorts by its column.",
        tables=[marked(table, [not sweeps.works(row) for row in rows], ranks)],
        in_notebook=True,
    )


def _ranks(values: Sequence[Any]) -> list[int | None]:
    """Numbers by size, and then the rest as text. A range counts as its low end."""

    def order(value: Any) -> tuple[bool, float, str]:
        first = value[0] if isinstance(value, list) and value else value
        return (False, first, "") if isinstance(first, int | float) else (True, 0, setting(value))

    places = {each: place for place, each in enumerate(sorted(set(map(order, values))))}
    return [None if value is None else places[order(value)] for value in values]
