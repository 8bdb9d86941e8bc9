"""The points of plans and sweeps, ready for either Plotly or Matplotlib to draw."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from pipesim.arguments import type_checked
from pipesim.errors import ScenarioError, suggest
from pipesim.report.summary import capacity_is_in_view, fullest_device, layout
from pipesim.report.text import heading, one_line, size_unit, time_unit
from pipesim.search.results import SERVING_FIGURES, Plan, Plans, Row, Sweep

METRICS = (
    "step_time_s",
    "tokens_per_s",
    "samples_per_s",
    "latency_s",
    "mfu",
    "bubble_fraction",
    "peak_memory_bytes",
)
_MOST_CURVES = 18
_ALL = "all points"


class Point(NamedTuple):
    x: float
    y: float
    fits: bool
    about: str
    label: str = ""


class Plot(NamedTuple):
    x_title: str
    y_title: str
    series: dict[str, list[Point]]
    is_joined: bool = False
    x_ticks: list[str] | None = None
    """Where x is a place in a list of values, those values."""
    capacity: float | None = None
    """On the x axis."""


def named_plans(result: Plans) -> dict[str, Plan]:
    named = {str(rank): plan for rank, plan in enumerate(result.plans, 1)}
    if result.shortfall:
        named["leanest"] = result.shortfall.closest
    return named | ({result.baseline_name: result.baseline} if result.baseline else {})


def plans_plot(result: Plans) -> Plot:
    """Step time against memory or, for profiled costs, against what is in flight."""
    named = named_plans(result)
    first = next(iter(named.values()))
    if first.serving:
        return _serving_plans_plot(named)
    time_name, unit_s = time_unit(min(plan.step_time_s for plan in named.values()))
    size_name, unit_bytes = size_unit(first.peak_memory_bytes or 0)
    series: defaultdict[str, list[Point]] = defaultdict(list)
    for name, plan in named.items():
        size_bytes = plan.peak_memory_bytes
        held = plan.estimate.peak_in_flight if size_bytes is None else size_bytes / unit_bytes
        fits, about = plan.fits is not False, layout(plan.estimate)
        group, label = ("plans, by rank", name) if name.isdigit() else (name, "")
        series[group].append(Point(held, plan.step_time_s / unit_s, fits, about, label))
    x_title, capacity = "most activations in flight", None
    if first.peak_memory_bytes is not None:
        x_title = f"peak memory ({size_name})"
        capacity_bytes = fullest_device(first.estimate).capacity_bytes or 0
        if capacity_is_in_view(first.peak_memory_bytes, capacity_bytes):
            capacity = capacity_bytes / unit_bytes
    return Plot(x_title, f"step time ({time_name})", series, capacity=capacity)


def _serving_plans_plot(named: dict[str, Plan]) -> Plot:
    """Throughput against the time for each token."""
    points = [
        Point(
            1e3 * (s.tpot_s or 0),
            s.output_tokens_per_s or 0,
            bool(plan.fits),
            layout(plan.estimate),
            name,
        )
        for name, plan in named.items()
        if (s := plan.serving)
    ]
    return Plot("TPOT (ms)", "output tokens/s", {"plans, by rank": points})


def metrics_of(sweep: Sweep) -> list[str]:
    keys = SERVING_FIGURES if sweep.scenario.serving else METRICS
    return [key for key in keys if any(getattr(row, key) is not None for row in sweep.rows)]


@type_checked
def sweep_plot(sweep: Sweep, metric: str | None = None, across: str | None = None) -> Plot:
    """Across one key, with a curve for each choice of the others."""
    grid, metrics = sweep.grid, metrics_of(sweep)
    across = across or keys_of(sweep)[0]
    if not metrics:
        raise ScenarioError("no point of this sweep has figures. Its rows give the reasons.")
    metric = metric or metrics[0]
    for name, choices in ((metric, metrics), (across, list(grid))):
        if name not in choices:
            raise ScenarioError(f"this sweep has no {name!r}. {suggest(name, choices)}")
    rows = [row for row in sweep.rows if getattr(row, metric) is not None]
    y_title, unit = scale_of(metric, max(getattr(row, metric) for row in rows))
    heights = [getattr(row, metric) / unit for row in rows]
    return curves_across(across, grid[across], rows, heights)._replace(y_title=y_title)


def keys_of(sweep: Sweep) -> list[str]:
    """Those that make the best axis come first: numbers, and then those with many values."""
    grid = sweep.grid
    return sorted(grid, key=lambda key: (not _are_numbers(grid[key]), -len(grid[key])))


def curves_across(
    key: str, values: list[Any], rows: Sequence[Row], heights: Sequence[float]
) -> Plot:
    ticks = None if _are_numbers(values) else [setting(each) for each in values]
    series: defaultdict[str, list[Point]] = defaultdict(list)
    for row, y in zip(rows, heights, strict=True):
        x = ticks.index(setting(row.point[key])) if ticks else row.point[key]
        point = Point(x, y, row.fits is not False, settings(row))
        series[settings(row, but=key) or _ALL].append(point)
    if len(series) > _MOST_CURVES:
        points = [point for curve in series.values() for point in curve]
        return Plot(key, "", {_ALL: points}, x_ticks=ticks)
    return Plot(key, "", {name: sorted(each) for name, each in series.items()}, True, ticks)


def setting(value: Any) -> str:
    return one_line(value if isinstance(value, str) else json.dumps(value, default=str))


def settings(row: Row, but: str = "") -> str:
    return ", ".join(f"{key}={setting(value)}" for key, value in row.point.items() if key != but)


def _are_numbers(values: list[Any]) -> bool:
    return len(values) > 1 and all(type(value) in (int, float) for value in values)


def scale_of(metric: str, largest: float) -> tuple[str, float]:
    if metric.endswith(("_per_s", "preemptions")):
        return heading(metric), 1
    if metric.endswith("_s"):
        name, unit = time_unit(largest)
    else:
        name, unit = size_unit(largest) if metric.endswith("_bytes") else ("%", 0.01)
    return f"{heading(metric)} ({name})", unit
