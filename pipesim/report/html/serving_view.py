"""The sections of a serving run's view."""

from collections.abc import Iterator

import numpy as np

from pipesim.report import palette, serving
from pipesim.report.html import charts, memory_charts
from pipesim.report.html.charts import Chart, axis, numbered_axis
from pipesim.report.html.common import operators_section
from pipesim.report.html.view import PageSection, marked
from pipesim.report.text import time_unit
from pipesim.serving import timeline
from pipesim.serving.history import History
from pipesim.serving.results import Served

_MOST_BARS = 1600
_MOST_POINTS = 1000


def served_sections(result: Served) -> list[PageSection]:
    stages = PageSection(
        "Stages",
        "Sizes are for each device. The engine allocates the whole cache at the start.",
        charts=lambda: [memory_charts.peaks(result)],
        tables=[marked(serving.stages(result), [each.overflows for each in result.devices])],
        in_notebook=True,
    )
    timed = list(_timed_sections(result, result.history)) if result.history else []
    return [*timed[:1], stages, *timed[1:]]


def _timed_sections(result: Served, history: History) -> Iterator[PageSection]:
    yield PageSection(
        "Timeline",
        "Each bar is a batch on a stage. Drag with a mouse or press + to zoom.",
        charts=lambda: [_batches(result)],
    )
    yield PageSection("Requests and KV cache", "Over the whole run.", charts=lambda: _load(history))
    yield PageSection("Latency", "Over all requests.", charts=lambda: list(_latencies(history)))
    if result.by_op:
        yield operators_section(result, "the mean batch of decodes")


def _batches(result: Served) -> Chart:
    stages = len(result.stages)
    spans = serving.spans_of(result, max(min(_MOST_BARS // stages, 50 * stages), 1))
    unit, unit_s = time_unit(spans[-1].end_s)
    data = [
        {
            "type": "bar",
            "orientation": "h",
            "name": kind,
            "y": [each.stage for each in own],
            "base": [each.start_s / unit_s for each in own],
            "x": [(each.end_s - each.start_s) / unit_s for each in own],
            "marker": {"color": colour, "line": {"color": charts.PAPER, "width": 0.5}},
            "hovertext": [
                f"slot {each.slot}: {each.prompt_tokens:,} prompt tokens, {each.decodes:,} decodes"
                for each in own
            ],
            "hovertemplate": "%{hovertext}",
        }
        for kind, colour in palette.BATCH_COLOURS.items()
        if (own := [each for each in spans if each.kind == kind])
    ]
    extent = [spans[0].start_s / unit_s, spans[-1].end_s / unit_s]
    layout = {
        "title": {"text": serving.shown_part(result, spans).capitalize()},
        "barmode": "overlay",
        "height": 64 + min(44 * stages, 480),
        "xaxis": axis(f"time ({unit})", range=extent),
        "yaxis": numbered_axis("stage", stages)
        | {"range": [stages - 0.5, -0.5], "fixedrange": True},
    }
    return {"data": data, "layout": layout}


def _lines(x_title: str, y_title: str, x: list[float], series: dict[str, list[float]]) -> Chart:
    data = [
        {
            "name": name,
            "x": x,
            "y": y,
            "mode": "lines",
            "line": {"color": palette.series_colour(n), "shape": "hv"},
        }
        for n, (name, y) in enumerate(series.items())
    ]
    axes = {"xaxis": axis(x_title), "yaxis": axis(y_title, rangemode="tozero")}
    return {"data": data, "layout": {**axes, "hovermode": "x unified"}}


def _load(history: History) -> list[Chart]:
    load, (unit, unit_s) = timeline.load(history, _MOST_POINTS), time_unit(history.duration_s)
    title, times = f"time ({unit})", (load.time_s / unit_s).tolist()
    requests = {"running": load.running.tolist(), "waiting": load.waiting.tolist()}
    cache = {"in use": (100 * load.cache_share).round(2).tolist()}
    return [_lines(title, "requests", times, requests), _lines(title, "KV cache (%)", times, cache)]


def _latencies(history: History) -> Iterator[Chart]:
    ranks = [float(rank) for rank in range(101)]
    for name, times_s in (("first token", history.ttft_s), ("each later token", history.tpot_s)):
        if times_s.size:
            unit, unit_s = time_unit(times_s.max())
            curve = {name: (np.percentile(times_s, ranks) / unit_s).tolist()}
            yield _lines("percentile", f"{name} ({unit})", ranks, curve)
