"""The page's charts, as Plotly figures in plain JSON. Plotly reads tags in text, so names are
escaped."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from html import escape
from typing import Any

import numpy as np

from pipesim.ops.tensors import Array
from pipesim.report import palette
from pipesim.report.palette import LOOKS, Activity
from pipesim.report.plots import Plot
from pipesim.report.spans import NONE, Spans, memory_steps
from pipesim.report.summary import capacity_is_in_view, fullest_device
from pipesim.report.text import heading, one_line, shortened, size_unit, time_unit
from pipesim.scenario.units import format_bytes
from pipesim.simulation.estimate import DeviceEstimate, Estimate

Chart = dict[str, Any]
"""`data` and `layout`, or a `choice` of several, or a `timeline` that the page draws as needed."""

_MEMORY_POINTS = 10_000
"""Over all devices."""
_MOST_OPERATORS = 12
_CAPACITY_LINE = {"color": palette.INK, "dash": "dash", "width": 1.5}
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


def device_axis(devices: int) -> dict[str, Any]:
    return axis("device", tick0=0, dtick=-(-devices // 16), showgrid=False, zeroline=False)


def _rounded(values: Array, unit: float, digits: int = 5) -> list[float]:
    scaled: list[float] = np.round(values / unit, digits).tolist()
    return scaled


def timeline(spans: Spans, until_s: float | None = None) -> Chart:
    """Columns of numbers. The page draws only those in view, so a large step stays quick."""
    estimate, transfers = spans.estimate, spans.transfers
    until_s = until_s or estimate.step_time_s or 1
    unit, unit_s = time_unit(until_s)
    label = estimate.setup.program.label
    others = np.flatnonzero(spans.micro_batch == NONE).tolist()
    return {
        "timeline": {
            "unit": unit,
            "until": until_s / unit_s,
            "devices": spans.devices,
            "microBatches": estimate.job.step_micro_batches,
            "yaxis": device_axis(spans.devices),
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
    }


def _packed(values: Array, number_type: str) -> dict[str, str]:
    return {
        "type": number_type,
        "base64": b64encode(values.astype(f"<{number_type}").data).decode(),
    }


def memory_over_time(estimate: Estimate) -> Chart:
    figures = {f"device {each.rank}": _memory_of(each, estimate) for each in estimate.devices}
    return {"choice": figures, "chosen": f"device {fullest_device(estimate).rank}"}


def _memory_of(device: DeviceEstimate, estimate: Estimate) -> Chart:
    curve = device.memory
    assert curve  # every device of a model has one
    most = min(1000, max(50, _MEMORY_POINTS // len(estimate.devices)))
    times_s, by_kind = memory_steps(curve, estimate.step_time_s, most)
    peak, capacity = device.peak_memory_bytes or 0, curve.capacity_bytes
    (time_name, unit_s), (size_name, unit_bytes) = time_unit(times_s[-1]), size_unit(peak)
    times = _rounded(times_s, unit_s)
    data = [
        {
            "name": heading(kind),
            "x": times,
            "y": _rounded(held, unit_bytes, 4),
            "stackgroup": "held",
            "mode": "lines",
            "line": {"shape": "hv", "width": 0, "color": palette.memory_colour(kind)},
            "fillcolor": palette.memory_colour(kind),
            "hovertemplate": f"%{{y:.4~g}} {size_name}",
        }
        for kind, held in by_kind.items()
    ]
    if capacity_is_in_view(peak, capacity):
        data.append(_capacity([0, times[-1]], [capacity / unit_bytes] * 2, size_name))
    title = f"Peak {format_bytes(peak)} of {format_bytes(capacity)}"
    layout = {
        "title": {"text": title},
        "xaxis": axis(f"time ({time_name})", range=[0, times[-1]]),
        "yaxis": axis(f"memory ({size_name})", rangemode="tozero"),
        "hovermode": "x unified",
    }
    return {"data": data, "layout": layout}


def _capacity(x: Sequence[float], y: Sequence[float], unit: str) -> dict[str, Any]:
    return {
        "name": "capacity",
        "x": x,
        "y": y,
        "mode": "lines",
        "line": _CAPACITY_LINE,
        "hovertemplate": f"%{{y:.4~g}} {unit}",
    }


def memory_peaks(estimate: Estimate) -> Chart:
    devices, fullest = estimate.devices, fullest_device(estimate)
    unit, unit_bytes = size_unit(estimate.peak_memory_bytes or 0)
    parts = {
        (heading(kind), palette.memory_colour(kind)): [
            (each.peak_by_kind_bytes or {}).get(kind, 0) / unit_bytes for each in devices
        ]
        for kind in fullest.peak_by_kind_bytes or ()
    }
    chart = _stacked_by_device(parts, f"peak memory ({unit})", unit)
    if capacity_is_in_view(fullest.peak_memory_bytes or 0, fullest.capacity_bytes or 0):
        edges = [each.rank + side for each in devices for side in (-0.5, 0.5)]
        capacities = [(each.capacity_bytes or 0) / unit_bytes for each in devices for _ in "lr"]
        chart["data"].append(_capacity(edges, capacities, unit) | {"hoverinfo": "skip"})
    return chart


def idle_time(estimate: Estimate) -> Chart:
    accounts = [asdict(device.idle) for device in estimate.devices]
    unit, unit_s = time_unit(max(sum(account.values()) for account in accounts))
    parts = {
        _IDLE_CAUSES.get(key, (heading(key), palette.GREY)): [
            each[key] / unit_s for each in accounts
        ]
        for key in accounts[0]
    }
    return _stacked_by_device(parts, f"idle time ({unit})", unit)


def _stacked_by_device(
    parts: Mapping[tuple[str, str], list[float]], title: str, unit: str
) -> Chart:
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
    layout = {"xaxis": device_axis(devices), "yaxis": axis(title), "hovermode": "x unified"}
    return {"data": data, "layout": layout | {"barmode": "stack", "showlegend": True}}


def operators(estimate: Estimate) -> Chart:
    longest = estimate.by_op[:_MOST_OPERATORS]
    passes = {
        Activity.FORWARD: [each.forward_s for each in longest],
        Activity.INPUT_GRADIENT: [each.input_grad_s for each in longest],
        Activity.WEIGHT_GRADIENT: [each.weight_grad_s for each in longest],
    }
    parts = {(each.label, LOOKS[each].colour): times_s for each, times_s in passes.items()}
    return ranked_times([shortened(each.name, 40) for each in longest], parts)


def ranked_times(names: Sequence[str], parts: Mapping[tuple[str, str], Sequence[float]]) -> Chart:
    """A bar of seconds for each name, from the top down. `parts` is by name and colour."""
    unit, unit_s = time_unit(max(map(sum, zip(*parts.values(), strict=True))))
    data = [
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
    layout = {
        "barmode": "stack",
        "height": 120 + 24 * len(names),
        "xaxis": axis(f"time ({unit})"),
        "yaxis": _ticks(names) | {"autorange": "reversed", "showgrid": False, "zeroline": False},
    }
    return {"data": data, "layout": layout}


def points(plot: Plot) -> Chart:
    """Marks differ in shape as well as in colour. An open one does not fit in memory."""
    data = [
        {
            "name": as_text(name),
            "x": [point.x for point in series],
            "y": [point.y for point in series],
            "text": [point.label for point in series],
            "textposition": "top center",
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
        "height": 440,
        "xaxis": axis(plot.x_title),
        "yaxis": axis(plot.y_title, rangemode="tozero" if plot.is_joined else "normal"),
        "legend": {"orientation": "v", "yref": "paper", "y": 1, "yanchor": "top"},
    }
    if plot.x_ticks:
        layout["xaxis"] |= _ticks(plot.x_ticks)
    if plot.capacity:
        line = {"type": "line", "x0": plot.capacity, "x1": plot.capacity, "line": _CAPACITY_LINE}
        whole_height = {"yref": "paper", "y0": 0, "y1": 1}
        layout["shapes"] = [line | whole_height | {"name": "capacity", "showlegend": True}]
    return {"data": data, "layout": layout}


def _ticks(names: Sequence[str]) -> dict[str, Any]:
    return {"tickvals": list(range(len(names))), "ticktext": [as_text(each) for each in names]}
