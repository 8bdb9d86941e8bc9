"""Memory against capacity: over a step, and at each device's peak."""

from collections.abc import Sequence
from typing import Any

from pipesim.ops.tensors import Array
from pipesim.report import palette
from pipesim.report.html.charts import CAPACITY_LINE, Chart, axis, overflow_marks, stacked_by_device
from pipesim.report.spans import memory_steps
from pipesim.report.summary import capacity_is_in_view, fullest_device
from pipesim.report.text import heading, size_unit, time_unit
from pipesim.scenario.units import format_bytes, format_seconds
from pipesim.simulation.estimate import DeviceEstimate, Estimate
from pipesim.simulation.overflow import Overflow

_MEMORY_POINTS = 10_000
"""Over all devices."""


def _rounded(values: Array, unit: float, digits: int = 5) -> list[float]:
    scaled: list[float] = (values / unit).round(digits).tolist()
    return scaled


def over_time(estimate: Estimate, overflows: Sequence[Overflow]) -> Chart:
    by_device = {each.device: each for each in overflows}
    choice = [
        (
            f"device {each.rank}" + " (overflows)" * (each.rank in by_device),
            _memory_of(each, estimate, by_device.get(each.rank)),
        )
        for each in estimate.devices
    ]
    return {"choice": choice, "chosen": choice[fullest_device(estimate).rank][0]}


def _memory_of(device: DeviceEstimate, estimate: Estimate, overflow: Overflow | None) -> Chart:
    curve = device.memory
    assert curve  # every device of a model has one
    most = min(1000, max(50, _MEMORY_POINTS // len(estimate.devices)))
    times_s, by_kind = memory_steps(curve, estimate.step_time_s, most)
    peak, capacity = device.peak_memory_bytes or 0, curve.capacity_bytes
    (time_name, unit_s), (size_name, unit_bytes) = time_unit(times_s[-1]), size_unit(peak)
    times = _rounded(times_s, unit_s)
    data: list[dict[str, Any]] = [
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
    if overflow:
        data += overflow_marks([overflow.time_s / unit_s], [capacity / unit_bytes])
        title += f", full at {format_seconds(overflow.time_s)}"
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
        "line": CAPACITY_LINE,
        "hovertemplate": f"%{{y:.4~g}} {unit}",
    }


def peaks(estimate: Estimate) -> Chart:
    devices, fullest = estimate.devices, fullest_device(estimate)
    unit, unit_bytes = size_unit(estimate.peak_memory_bytes or 0)
    parts = {
        (heading(kind), palette.memory_colour(kind)): [
            (each.peak_by_kind_bytes or {}).get(kind, 0) / unit_bytes for each in devices
        ]
        for kind in fullest.peak_by_kind_bytes or ()
    }
    chart = stacked_by_device(parts, f"peak memory ({unit})", unit)
    if capacity_is_in_view(fullest.peak_memory_bytes or 0, fullest.capacity_bytes or 0):
        edges = [each.rank + side for each in devices for side in (-0.5, 0.5)]
        capacities = [(each.capacity_bytes or 0) / unit_bytes for each in devices for _ in "lr"]
        chart["data"].append(_capacity(edges, capacities, unit) | {"hoverinfo": "skip"})
    over = [each for each in devices if each.overflows]
    heights = [(each.peak_memory_bytes or 0) / unit_bytes for each in over]
    chart["data"] += overflow_marks([each.rank for each in over], heights)
    chart["layout"]["title"] = {"text": "Each device's peak"}
    return chart
