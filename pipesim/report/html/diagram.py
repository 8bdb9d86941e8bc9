"""Stages on their devices, with the tensors and the ties between them."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise, repeat
from typing import Any

import numpy as np

from pipesim.partition.stages import Partition
from pipesim.report import palette
from pipesim.report.html.charts import Chart, as_text, numbered_axis
from pipesim.report.text import count, layer_ranges, listing, shortened
from pipesim.scenario.units import format_seconds
from pipesim.simulation.estimate import Estimate

_MOST_BOXES = 8
"""Past so many stages, a stage is a dot, and its layers show on hover."""
_MOST_KEYS = 4
_SKIP_BEND = 0.35
_LONGEST_NAME = 20
Point = tuple[int, int]
"""A stage and a device that holds it."""


def stages_and_ties(estimate: Estimate) -> Chart:
    partition = estimate.setup.partition
    stages, devices = len(partition.stages), partition.devices
    has_boxes = stages <= _MOST_BOXES
    points = [(stage, device) for stage, held in enumerate(partition.placement) for device in held]
    top = 0.15 + _tie_bend(partition)
    layout = {
        "height": 80 + min((64 if has_boxes else 30) * devices, 600),
        "xaxis": numbered_axis("stage", stages) | {"range": [-0.6, stages - 0.4]},
        "yaxis": numbered_axis("device", devices)
        | {"range": [devices - 0.4, -top], "showgrid": True},
        "annotations": [_box(estimate, point) for point in points] if has_boxes else [],
    }
    dots = {
        "x": [stage for stage, _ in points],
        "y": [device for _, device in points],
        "mode": "markers",
        "marker": {
            "symbol": "square",
            "size": min(16, max(5, 500 // stages)),
            "color": palette.BLUE,
        },
        "text": [_describe(estimate, point) for point in points],
        "hoverinfo": "text",
        "showlegend": False,
    }
    return {"data": [_edges(partition), *_ties(partition), dots], "layout": layout}


def _box(estimate: Estimate, point: Point) -> dict[str, Any]:
    names = layer_ranges(estimate.stages[point[0]].layers) or [f"stage {point[0]}"]
    return {
        "x": point[0],
        "y": point[1],
        "text": "<br>".join(as_text(shortened(name, _LONGEST_NAME)) for name in names),
        "hovertext": _describe(estimate, point),
        "showarrow": False,
        "bgcolor": "var(--wash)",
        "bordercolor": palette.BLUE,
        "borderpad": 6,
    }


def _describe(estimate: Estimate, point: Point) -> str:
    stage = estimate.stages[point[0]]
    times_s = {"forward": stage.forward_s, "backward": stage.input_grad_s + stage.weight_grad_s}
    lines = [
        f"stage {point[0]} on device {point[1]}",
        listing(layer_ranges(stage.layers)),
        ", ".join(f"{name} {format_seconds(time_s)}" for name, time_s in times_s.items() if time_s),
    ]
    return "<br>".join(as_text(line) for line in lines if line)


def _edges(partition: Partition) -> dict[str, Any]:
    placement = partition.placement
    pairs = [
        ((edge.source, here), (edge.target, there))
        for edge in partition.edges
        for here, there in zip(placement[edge.source], placement[edge.target], strict=True)
    ]
    line = {"color": palette.GREY, "width": 2}
    # A straight line past a stage would seem to end there.
    bends = [0 if abs(end[0] - start[0]) == 1 else -_SKIP_BEND for start, end in pairs]
    return {"name": "activations", "hoverinfo": "skip", "line": line, **_arcs(pairs, bends)}


def _ties(partition: Partition) -> list[dict[str, Any]]:
    """Weights that the same stages share are drawn as one."""
    stage_of = {each.name: i for i, stage in enumerate(partition.stages) for each in stage.layers}
    weights_at: defaultdict[tuple[Point, ...], list[str]] = defaultdict(list)
    for tie in partition.ties:
        stages = sorted({stage_of[layer] for layer in tie.layers})
        points = [(stage, device) for stage in stages for device in partition.placement[stage]]
        if len(points) > 1:
            weights_at[tuple(points)].append(tie.weight)
    traces = []
    for index, (holders, weights) in enumerate(weights_at.items()):
        is_copied = len({device for _, device in holders}) > 1
        name = weights[0] if len(weights) == 1 else count(len(weights), "weight")
        kind = "copies" if is_copied else "one tensor"
        colour = palette.PURPLE if is_copied else palette.GREEN
        traces.append(
            {
                "name": as_text(f"tie: {name} ({kind})"),
                "showlegend": index < _MOST_KEYS,
                "text": as_text(f"{listing(weights)} ({kind})"),
                "hoverinfo": "text",
                "line": {"color": colour, "width": 2.5, "dash": "dash" if is_copied else "solid"},
                **_arcs(pairwise(holders), repeat(_tie_bend(partition))),
            }
        )
    return traces


def _tie_bend(partition: Partition) -> float:
    return max(0.55, partition.devices / 10)


def _arcs(pairs: Iterable[tuple[Point, Point]], bends: Iterable[float]) -> dict[str, Any]:
    """Lines that each bow by a share of a row or a column, to pass clear of the stages between."""
    x: list[float | None] = []
    y: list[float | None] = []
    for pair, bend in zip(pairs, bends, strict=False):
        start, end = np.array(pair)
        along = np.linspace(0, 1, 21 if bend else 2)[:, None]
        sideways = np.array([np.sign(end[1] - start[1]), -1]) * bend
        curve = (start + (end - start) * along + 4 * along * (1 - along) * sideways).round(3)
        x += [*curve[:, 0].tolist(), None]
        y += [*curve[:, 1].tolist(), None]
    return {"x": x, "y": y, "mode": "lines"}
