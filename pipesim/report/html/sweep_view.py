"""The view of a sweep."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

from pipesim.report import plots, tables
from pipesim.report.html import charts
from pipesim.report.html.common import remarks, scenario_section
from pipesim.report.html.view import PageSection, ResultView, marked
from pipesim.report.plots import setting, settings
from pipesim.report.summary import Fact
from pipesim.report.text import count, heading, quantity
from pipesim.scenario.units import format_seconds
from pipesim.search.results import Row, Sweep

_MOST_ROWS = 1000
_MOST_MARKS = 5000
_RATES = ("output_tokens_per_s", "tokens_per_s", "samples_per_s")
"""Points are ranked by the first that they have: a sample is no unit where lengths differ."""


def sweep_view(sweep: Sweep) -> ResultView:
    metrics = plots.metrics_of(sweep)
    rate = next((key for key in _RATES if key in metrics), None)
    ranked = sorted(sweep.rows, key=lambda row: (not _works(row), not row.ok, -_rate(row, rate)))
    sections = [_points_section(sweep, ranked, metrics), scenario_section(sweep.scenario)]
    if metrics:
        sections.insert(0, _curves_section(sweep, sorted(metrics, key=lambda key: key != rate)))
    return ResultView(
        title=sweep.scenario.name,
        subtitle=sweep.scenario.description or "",
        tiles=[*_best_tiles(ranked, rate), _count_tile(sweep)],
        expect=_expect_line(sweep),
        facts=remarks(sweep),
        sections=sections,
        picture=sweep.figure if metrics else None,
    )


def _rate(row: Row, key: str | None) -> float:
    return (key and getattr(row, key)) or 0.0


def _works(row: Row) -> bool:
    """Whatever `expect` says, since that may foretell a failure."""
    return row.error is None and row.fits is not False and row.parity != "fail"


def _outcome(row: Row) -> str:
    if row.error is not None:
        return "error"
    if not _works(row):
        return "DOES NOT FIT" if row.fits is False else "parity FAIL"
    return "ok" if row.ok else "not as expected"


def _best_tiles(ranked: Sequence[Row], rate: str | None) -> Iterator[Fact]:
    """Of the points that work, and if any of those meet `expect`, of them."""
    rivals = [row for row in ranked if _works(row) and row.ok == ranked[0].ok]
    if not rivals:
        yield Fact("Best point", "NONE", "no point runs, fits and is right", "bad")
        return
    if rate:
        best = f"{quantity(_rate(rivals[0], rate))} {heading(rate)}"
        yield Fact("Highest throughput", best, settings(rivals[0]), "good")
    if rate != "output_tokens_per_s":
        quickest = min(rivals, key=lambda row: row.step_time_s or 0)
        yield Fact("Shortest step", format_seconds(quickest.step_time_s or 0), settings(quickest))


def _count_tile(sweep: Sweep) -> Fact:
    troubles = {
        "out of memory": sum(row.fits is False for row in sweep.rows),
        "with other results than on one device": sum(row.parity == "fail" for row in sweep.rows),
        "with an error": sweep.failed,
    }
    detail = ", ".join(f"{number:,} {what}" for what, number in troubles.items() if number)
    return Fact(
        "Points that work", f"{sum(map(_works, sweep.rows)):,} of {len(sweep.rows):,}", detail
    )


def _expect_line(sweep: Sweep) -> list[Fact]:
    if not sweep.scenario.expect.given():
        return []
    points = count(len(sweep.rows), "point")
    if missed := sum(not row.ok for row in sweep.rows):
        return [Fact("Expect", "NOT MET", f"at {missed:,} of {points}", "bad")]
    return [Fact("Expect", "met", "at every point")]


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
        row.point | {"result": _outcome(row)} | {key: getattr(row, key) for key in figures}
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
        tables=[marked(table, [not _works(row) for row in rows], ranks)],
        in_notebook=True,
    )


def _ranks(values: Sequence[Any]) -> list[int | None]:
    """Numbers by size, and then the rest as text. A range counts as its low end."""

    def order(value: Any) -> tuple[bool, float, str]:
        first = value[0] if isinstance(value, list) and value else value
        return (False, first, "") if isinstance(first, int | float) else (True, 0, setting(value))

    places = {each: place for place, each in enumerate(sorted(set(map(order, values))))}
    return [None if value is None else places[order(value)] for value in values]
