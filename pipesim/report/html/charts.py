"""The page's charts, as Plotly figures in plain JSON. Plotly reads tags in text, so names are
escaped."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from html import escape
from itertools import pairwise
from typing import Any

import numpy as np

from pipesim.ops.tensors import Array
from pipesim.report import palette
from pipesim.report.palette import LOOKS, Activity
from pipesim.report.plots import Plot
from pipesim.report.spans import NONE, Spans
from pipesim.report.text import heading, one_line, shortened, time_unit
from pipesim.scenario.units import format_seconds
from pipesim.simulation.estimate import Estimate
from pipesim.simulation.overflow import Overflow

Chart = dict[str, Any]
"""`data` and `layout`, with what changes on a `narrow` page. Or it is a `choice` of several, a
sweep's `curves` or a timeline's `spans`, from which the page makes figures as it needs them."""

INK, PAPER, BAD = "var(--ink)", "var(--paper)", "var(--bad)"
"""The page gives these the colours of its theme."""
CAPACITY_LINE = {"color": INK, "dash": "dash", "width": 1.5}
OPEN_MARKS = "An open mark does not fit in memory."

_MOST_TICKS = 16
_LONGEST_NAME = 40
_MOST_OPERATORS = 12
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down")
_IDLE_CAUSES = {
    "warm_up_s": ("warm-up", palette.SKY),
    "cool_down_s": ("cool-down", palette.GREEN),
    "slower_stage_s": ("slower stage", palette.ORANGE),
    "transfer_s": ("transfers", palette.YELLOW),
    "tie_reduction_s": ("tie reduction", palette.PURPLE),
    "gradient_reduction_s": ("gradient reduction", palette.BLUE),
}


def as_text(name: object) -> str:
    return escape(one_line(name), quote=False)


def axis(title: str, **options: Any) -> dict[str, Any]:
    return {"title": {"text": as_text(title)}, **options}


def numbered_axis(title: str, count: int) -> dict[str, Any]:
    """Of devices or stages. It shows only numbers that exist, however far one zooms or pans."""
    numbers = list(range(0, count, -(-count // _MOST_TICKS)))
    return axis(title, tickvals=numbers, showgrid=False, zeroline=False)


def ticks(names: Sequence[str]) -> dict[str, Any]:
    return {"tickvals": list(range(len(names))), "ticktext": [as_text(each) for each in names]}


def with_short_names(names: Sequence[str]) -> dict[str, Any]:
    """For a narrow page, where the names of rows would leave no room for the data."""
    return {"yaxis": ticks([shortened(name, 17) for name in names])}


def key(name: str, colour: str) -> dict[str, Any]:
    """An entry in the legend, with nothing drawn."""
    marker = {"color": colour, "symbol": "square", "size": 12}
    return {"name": name, "mode": "markers", "x": [None], "y": [None], "marker": marker}


def overflow_marks(x: Sequence[float], y: Sequence[float]) -> list[dict[str, Any]]:
    marker = {"symbol": "x", "size": 14, "color": BAD, "line": {"color": PAPER, "width": 1.5}}
    marks = {"name": "out of memory", "x": x, "y": y, "mode": "markers", "marker": marker}
    return [marks | {"hoverinfo": "skip", "cliponaxis": False}] if x else []


def timeline(spans: Spans, overflows: Sequence[Overflow], until_s: float | None = None) -> Chart:
    """Columns of numbers. The page draws only those in view, so a large step stays quick."""
    estimate, transfers = spans.estimate, spans.transfers
    until_s = until_s or estimate.step_time_s or 1
    unit, unit_s = time_unit(until_s)
    label = estimate.setup.program.label
    others = np.flatnonzero(spans.micro_batch == NONE).tolist()
    moments = [each.time_s / unit_s for each in overflows]
    return {
        "overflows": overflow_marks(moments, [each.device for each in overflows]),
        "unit": unit,
        "until": until_s / unit_s,
        "devices": spans.devices,
        "microBatches": estimate.job.step_micro_batches,
        "yaxis": numbered_axis("device", spans.devices),
        "looks": [{"label": each.label, **look._asdict()} for each, look in LOOKS.items()],
        "activities": spans.activities,
        "rowStarts": np.searchsorted(spans.device, np.arange(spans.devices + 1)).tolist(),
        "names": {span: one_line(label(spans.task[span])) for span in others},
        "critical": spans.critical.tolist(),
        "spans": {
            "start": _packed(spans.start_s / unit_s, "f8"),
            "end": _packed(spans.end_s / unit_s, "f8"),
            "device": _packed(spans.device, "i2"),
            "activity": _packed(spans.activity, "i1"),
            "stage": _packed(spans.stage, "i2"),
            "batch": _packed(spans.micro_batch, "i4"),
            "opacity": _packed(spans.opacity, "f4"),
        },
        "transfers": {
            "start": _packed(transfers.start_s / unit_s, "f8"),
            "end": _packed(transfers.end_s / unit_s, "f8"),
            "source": _packed(transfers.source_device, "i2"),
            "target": _packed(transfers.target_device, "i2"),
            "batch": _packed(transfers.micro_batch, "i4"),
            "isGradient": _packed(transfers.is_gradient, "i1"),
        },
    }


def _packed(values: Array, number_type: str) -> dict[str, str]:
    return {
        "type": number_type,
        "base64": b64encode(values.astype(f"<{number_type}").data).decode(),
    }


def idle_time(estimate: Estimate) -> Chart:
    accounts = [asdict(device.idle) for device in estimate.devices]
    unit, unit_s = time_unit(max(sum(account.values()) for account in accounts))
    parts = {
        _IDLE_CAUSES.get(key, (heading(key), palette.GREY)): [
            each[key] / unit_s for each in accounts
        ]
        for key in accounts[0]
    }
    return stacked_by_device(parts, f"idle time ({unit})", unit)


def stacked_by_device(parts: Mapping[tuple[str, str], list[float]], title: str, unit: str) -> Chart:
    """`parts` has each device's value, by name and colour."""
    data = [
        {
            "type": "bar",
            "name": name,
            "y": values,
            "marker": {"color": colour},
            "hovertemplate": f"%{{y:.4~g}} {unit}",
        }
        for (name, colour), values in parts.items()
        if max(values) > 1e-9
    ]
    devices = max(map(len, parts.values()))
    layout = {
        "xaxis": numbered_axis("device", devices),
        "yaxis": axis(title),
        "hovermode": "x unified",
    }
    return {"data": data, "layout": layout | {"barmode": "stack"}}


def operators(estimate: Estimate) -> Chart:
    longest = estimate.by_op[:_MOST_OPERATORS]
    passes = {
        Activity.FORWARD: [each.forward_s for each in longest],
        Activity.INPUT_GRADIENT: [each.input_grad_s for each in longest],
        Activity.WEIGHT_GRADIENT: [each.weight_grad_s for each in longest],
    }
    parts = {(each.label, LOOKS[each].colour): times_s for each, times_s in passes.items()}
    names = [each.name for each in longest]
    narrow = with_short_names([name.removeprefix("block.") for name in names])
    return ranked_times(names, parts) | {"narrow": narrow}


def ranked_times(names: Sequence[str], parts: Mapping[tuple[str, str], Sequence[float]]) -> Chart:
    """A bar of seconds for each name, from the top down. `parts` is by name and colour."""
    totals_s = [sum(each) for each in zip(*parts.values(), strict=True)]
    unit, unit_s = time_unit(max(totals_s))
    data: list[dict[str, Any]] = [
        {
            "type": "bar",
            "orientation": "h",
            "name": part,
            "x": [time_s / unit_s for time_s in times_s],
            "marker": {"color": colour},
            "hovertemplate": f"%{{x:.4~g}} {unit}",
        }
        for (part, colour), times_s in parts.items()
        if any(times_s)
    ]
    totals = {
        "mode": "text",
        "x": [each / unit_s for each in totals_s],
        "y": list(range(len(names))),
        "text": [f" {format_seconds(each)}" for each in totals_s],
        "textposition": "middle right",
        "cliponaxis": False,
        "hoverinfo": "skip",
        "showlegend": False,
    }
    rows = ticks([shortened(name, _LONGEST_NAME) for name in names])
    layout = {
        "barmode": "stack",
        "height": 64 + 26 * len(names),
        "margin": {"r": 64},
        "xaxis": axis(f"time ({unit})", range=[0, max(totals_s) / unit_s or 1]),
        "yaxis": rows | {"range": [len(names) - 0.5, -0.5], "showgrid": False},
    }
    return {"data": [*data, totals], "layout": layout, "narrow": with_short_names(names)}


def points(plot: Plot) -> Chart:
    """Marks differ in shape as well as in colour. An open one does not fit in memory."""
    data: list[dict[str, Any]] = [
        {
            "name": as_text(name),
            "x": [point.x for point in series],
            "y": [point.y for point in series],
            "text": [point.label for point in series],
            "textposition": "top center",
            "cliponaxis": False,
            "hovertext": [as_text(point.about) for point in series],
            "hovertemplate": "%{hovertext}<br>%{y:,.4~r}<extra></extra>",
            "mode": "lines+markers" if plot.is_joined else "markers+text",
            "marker": {
                "size": 10,
                "color": palette.series_colour(index),
                "symbol": [
                    _SYMBOLS[index % len(_SYMBOLS)] + ("" if point.fits else "-open")
                    for point in series
                ],
            },
        }
        for index, (name, series) in enumerate(plot.series.items())
    ]
    layout: dict[str, Any] = {
        "height": 380,
        "xaxis": axis(plot.x_title),
        "yaxis": axis(plot.y_title, rangemode="tozero" if plot.is_joined else "normal"),
    }
    if plot.x_ticks:
        layout["xaxis"] |= ticks(plot.x_ticks)
    elif plot.is_joined:
        layout["xaxis"] |= _at_values(sorted({p.x for each in plot.series.values() for p in each}))
    if plot.capacity:
        line = {"type": "line", "x0": plot.capacity, "x1": plot.capacity, "line": CAPACITY_LINE}
        whole_height = {"yref": "paper", "y0": 0, "y1": 1}
        layout["shapes"] = [line | whole_height]
        at_capacity = {"x": [plot.capacity], "y": [None], "mode": "lines", "line": CAPACITY_LINE}
        data.append({"name": "capacity", **at_capacity})
    return {"data": data, "layout": layout}


def _at_values(values: Sequence[float]) -> dict[str, Any]:
    """Values that grow by factors get a logarithmic axis. Ticks lie at them, if they have room."""
    grows = all(0 < 1.3 * low <= high for low, high in pairwise(values))
    is_logarithmic = grows and values[-1] >= 8 * values[0] > 0
    gaps = np.diff(np.log(values) if is_logarithmic else values)
    scale = {"type": "log" if is_logarithmic else "linear"}
    if gaps.size and _MOST_TICKS * gaps.min() < gaps.sum():
        return scale
    return scale | {"tickvals": values, "ticktext": [f"{each:,}" for each in values]}
