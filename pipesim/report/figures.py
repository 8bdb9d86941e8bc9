"""Still pictures, drawn with Matplotlib: for files, notebooks and papers."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from pipesim.arguments import type_checked
from pipesim.errors import ScenarioError, suggest
from pipesim.files import replacing
from pipesim.ops.tensors import Array
from pipesim.report import palette
from pipesim.report.palette import LOOKS
from pipesim.report.plots import Plot, plans_plot, sweep_plot
from pipesim.report.spans import (
    NONE,
    Spans,
    estimate_in,
    memory_steps,
    overflows_of,
    rows,
    served_in,
)
from pipesim.report.summary import capacity_is_in_view, fullest_device
from pipesim.report.text import heading, one_line, size_unit, time_unit
from pipesim.results import Result
from pipesim.scenario.units import format_bytes, format_seconds
from pipesim.search.results import Plans, Sweep
from pipesim.simulation.estimate import Estimate

_FORMATS = ("png", "svg", "pdf")
_WIDTH_INCHES = 10
_MOST_SHAPES = 4000
"""Past so many spans, most are under a pixel wide, and the timeline becomes an image."""
_IMAGE_COLUMNS = 600
_MOST_ARROWS = 200
_BAR_HEIGHT = 0.72
_MARKERS = "osD^v"
_STYLE: dict[Any, Any] = {
    "axes.edgecolor": palette.GREY,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 10,
    "font.size": 9,
    "legend.frameon": False,
    "svg.hashsalt": "pipesim",  # the same picture gives the same file
    "text.parse_math": False,  # a name with dollar signs stays text
    "text.usetex": False,
}


class Picture(Figure):
    """A figure that shows itself in a notebook, whether or not pyplot is in use."""

    def encoded(self, file_format: str) -> bytes:
        buffer = BytesIO()
        undated = {"Date": None} if file_format == "svg" else None
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            self.savefig(buffer, format=file_format, dpi=130, metadata=undated)
        return buffer.getvalue()

    def _repr_png_(self) -> bytes:
        return self.encoded("png")

    def save(self, path: str | Path) -> None:
        file_format = Path(path).suffix.lower().lstrip(".")
        if file_format not in _FORMATS:
            raise ScenarioError(f"cannot save a figure as {path}. End it in .png, .svg or .pdf.")
        with replacing(path) as scratch:
            scratch.write_bytes(self.encoded(file_format))


@contextmanager
def canvas(title: str, height_inches: float) -> Iterator[tuple[Picture, Axes]]:
    with matplotlib.rc_context(_STYLE):
        picture = Picture(figsize=(_WIDTH_INCHES, height_inches), layout="constrained")
        axes = picture.add_subplot()
        axes.set_title(one_line(title))
        yield picture, axes


def figure(result: Result, kind: str | None = None, **options: Any) -> Picture:
    """By default, the first kind that the result has."""
    kinds: dict[str, Callable[..., Picture]]
    if served := served_in(result):
        from pipesim.report.serving_figures import kinds_of

        kinds = kinds_of(served)
    elif estimate := estimate_in(result):
        kinds = {"timeline": partial(timeline, estimate), "memory": partial(memory, estimate)}
    elif isinstance(result, Plans):
        kinds = {"plans": lambda: points(result.scenario.name, plans_plot(result))}
    elif isinstance(result, Sweep):
        kinds = {"curves": lambda **how: points(result.scenario.name, sweep_plot(result, **how))}
    else:
        raise ScenarioError("this result has no figure. Use that of run, estimate, plan or sweep.")
    if kind not in (None, *kinds):
        raise ScenarioError(f"this result has no figure {kind!r}. {suggest(kind, kinds)}")
    return kinds[kind or next(iter(kinds))](**options)


@type_checked
def timeline(
    estimate: Estimate,
    *,
    micro_batch: int | None = None,
    critical_path: bool = False,
    until_s: float | None = None,
) -> Picture:
    spans, scenario = Spans.of(estimate), estimate.scenario
    if micro_batch is not None and micro_batch not in range(estimate.job.step_micro_batches):
        last = estimate.job.step_micro_batches - 1
        raise ScenarioError(f"there is no micro-batch {micro_batch}. They are numbered 0..{last}.")
    until_s = until_s or estimate.step_time_s or 1
    unit, unit_s = time_unit(until_s)
    colours = to_rgba_array([look.colour for look in LOOKS.values()])[spans.activity]
    colours[:, 3] = spans.opacity
    if micro_batch is not None:
        colours[:, 3] = np.where(spans.micro_batch == micro_batch, 1, 0.18)
    step, bubble = format_seconds(estimate.step_time_s), estimate.bubble_fraction
    title = f"{scenario.name}: step time {step}, bubble {bubble:.1%}"
    with canvas(title, 1.2 + min(0.36 * spans.devices, 7)) as (picture, axes):
        if len(spans) > _MOST_SHAPES:
            image = _blended(spans, colours)
            extent = (0, estimate.step_time_s / unit_s, spans.devices - 0.5, -0.5)
            axes.imshow(image, aspect="auto", extent=extent, interpolation="nearest")
        else:
            _bars(axes, spans, colours, unit_s)
            _numbers(axes, spans, unit_s, until_s)
        keys: list[Any] = [Patch(color=LOOKS[a].colour, label=a.label) for a in spans.activities]
        keys += _transfer_lines(axes, spans, micro_batch, unit_s)
        if critical_path:
            path = spans.critical
            times = np.column_stack([spans.start_s[path], spans.end_s[path]]).ravel() / unit_s
            heights = np.repeat(spans.device[path], 2) + _BAR_HEIGHT / 2
            keys += axes.plot(times, heights, color=palette.INK, lw=1.4, label="critical path")
        moments = [(each.time_s / unit_s, each.device) for each in overflows_of(estimate)]
        keys += _overflow_marks(axes, moments)
        axes.set(xlim=(0, until_s / unit_s), ylim=(spans.devices - 0.5, -0.5))
        axes.set(xlabel=f"time ({unit})", ylabel="device")
        axes.yaxis.set_major_locator(MaxNLocator(17, integer=True, min_n_ticks=1))
        picture.legend(handles=keys, loc="outside lower center", ncols=7, handlelength=1.2)
    return picture


def _overflow_marks(axes: Axes, points: Sequence[tuple[float, float]]) -> list[Line2D]:
    look: dict[str, Any] = {"color": palette.VERMILION, "mec": "white", "ms": 10, "clip_on": False}
    return (
        axes.plot(*zip(*points, strict=True), "X", label="out of memory", **look) if points else []
    )


def _blended(spans: Spans, colours: Array) -> Array:
    """Each pixel is the mean of several samples, so that no false pattern appears."""
    on_white = 1 - colours[:, 3:] * (1 - colours[:, :3])
    shades = np.vstack([on_white, np.ones(3)]).astype(np.float32)  # NONE picks the last
    samples = spans.sampled(_IMAGE_COLUMNS * 11).reshape(spans.devices, _IMAGE_COLUMNS, -1)
    return np.array([shades[row].mean(axis=1) for row in samples]).clip(0, 1)


def _bars(axes: Axes, spans: Spans, colours: Array, unit_s: float) -> None:
    times = np.column_stack([spans.start_s, spans.end_s, spans.end_s, spans.start_s]) / unit_s
    heights = spans.device[:, None] + np.array([-1, -1, 1, 1]) * _BAR_HEIGHT / 2
    edge = 0.6 if len(spans) < 150 * spans.devices else 0
    corners = list(np.stack([times, heights], axis=-1))
    axes.add_collection(PolyCollection(corners, facecolors=colours, edgecolors="white", lw=edge))


def _numbers(axes: Axes, spans: Spans, unit_s: float, until_s: float) -> None:
    """Each pass shows its micro-batch, where the number fits."""
    if spans.devices > 32:
        return
    for start_s, end_s, device, batch in rows(
        spans.start_s, spans.end_s, spans.device, spans.micro_batch
    ):
        fits = (end_s - start_s) / until_s > 0.0075 * len(str(batch)) and end_s <= until_s
        if batch != NONE and fits:
            middle = (start_s + end_s) / 2 / unit_s
            axes.text(middle, device, str(batch), ha="center", va="center_baseline", size=7)


def _transfer_lines(axes: Axes, spans: Spans, batch: int | None, unit_s: float) -> list[Line2D]:
    transfers = spans.transfers
    chosen = np.flatnonzero((transfers.micro_batch == batch) | (batch is None))
    if not 0 < len(chosen) <= _MOST_ARROWS:
        return []
    source, target, start_s, end_s = (column[chosen] for column in transfers[:4])
    to_edge = np.sign(target - source) * _BAR_HEIGHT / 2
    ends = [(start_s / unit_s, source + to_edge), (end_s / unit_s, target - to_edge)]
    segments = list(np.transpose(ends, (2, 0, 1)))
    axes.add_collection(LineCollection(segments, colors=palette.SLATE, lw=0.7))
    return [Line2D([], [], color=palette.SLATE, lw=0.7, label="transfer")]


@type_checked
def memory(estimate: Estimate, *, device: int | None = None) -> Picture:
    """Of one device: by default, the fullest."""
    if device is not None and device not in range(len(estimate.devices)):
        last = len(estimate.devices) - 1
        raise ScenarioError(f"there is no device {device}. They are numbered 0..{last}.")
    chosen = fullest_device(estimate) if device is None else estimate.devices[device]
    if (curve := chosen.memory) is None:
        raise ScenarioError("profiled costs have no memory to draw. Give the scenario a model.")
    peak, capacity = chosen.peak_memory_bytes or 0, curve.capacity_bytes
    times_s, by_kind = memory_steps(curve, estimate.step_time_s, most=2000)
    (time_name, unit_s), (size_name, unit_bytes) = time_unit(times_s[-1]), size_unit(peak)
    title = (
        f"{estimate.scenario.name}: device {chosen.rank} peaks at {format_bytes(peak)} "
        f"of {format_bytes(capacity)}"
    )
    with canvas(title, 3.4) as (picture, axes):
        axes.stackplot(
            times_s / unit_s,
            [held / unit_bytes for held in by_kind.values()],
            labels=map(heading, by_kind),
            colors=[palette.memory_colour(kind) for kind in by_kind],
            step="post",
            lw=0,
        )
        if capacity_is_in_view(peak, capacity):
            axes.axhline(capacity / unit_bytes, color=palette.INK, ls="--", lw=1, label="capacity")
        own = [each for each in overflows_of(estimate) if each.device == chosen.rank]
        _overflow_marks(axes, [(each.time_s / unit_s, capacity / unit_bytes) for each in own])
        axes.set(xlabel=f"time ({time_name})", ylabel=f"memory ({size_name})")
        axes.margins(x=0)
        picture.legend(loc="outside lower center", ncols=8, handlelength=1.2, columnspacing=1.2)
    return picture


def points(title: str, plot: Plot) -> Picture:
    """Marks differ in shape as well as in colour. An open one does not fit in memory."""
    with canvas(title, 4) as (picture, axes):
        for index, (name, series) in enumerate(plot.series.items()):
            colour, marker = palette.series_colour(index), _MARKERS[index % len(_MARKERS)]
            x, y, *_ = zip(*series, strict=True)
            line = "-" if plot.is_joined else ""
            axes.plot(x, y, color=colour, marker=marker, ls=line, label=one_line(name))
            overflows = [point[:2] for point in series if not point.fits]
            axes.plot(*zip(*overflows, strict=True), color=colour, marker=marker, ls="", mfc="w")
            for point in series:
                if point.label:
                    axes.annotate(point.label, point[:2], (5, 4), textcoords="offset points")
        if plot.capacity:
            axes.axvline(plot.capacity, color=palette.INK, ls="--", lw=1, label="capacity")
        if plot.x_ticks:
            axes.set_xticks(range(len(plot.x_ticks)), plot.x_ticks)
        if plot.is_joined:
            axes.set_ylim(bottom=0)
        axes.set(xlabel=one_line(plot.x_title), ylabel=plot.y_title)
        axes.grid(color=palette.MIST)
        picture.legend(loc="outside right upper")
    return picture
