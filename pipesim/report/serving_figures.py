"""Still pictures of a serving run."""

from collections.abc import Callable
from functools import partial

from matplotlib.ticker import MaxNLocator

from pipesim.arguments import type_checked
from pipesim.errors import ScenarioError
from pipesim.report import palette, serving
from pipesim.report.figures import Picture, canvas
from pipesim.report.text import time_unit
from pipesim.serving import timeline
from pipesim.serving.history import History
from pipesim.serving.results import Served


def kinds_of(result: Served) -> dict[str, Callable[..., Picture]]:
    if result.history is None:
        raise ScenarioError("this scenario does not fit, so nothing ran that could be drawn.")
    return {
        "timeline": partial(_timeline, result),
        "memory": partial(_memory, result, result.history),
    }


@type_checked
def _timeline(result: Served, *, batches: int = 100) -> Picture:
    spans, stages = serving.spans_of(result, max(batches, 1)), len(result.stages)
    unit, unit_s = time_unit(spans[-1].end_s)
    title = f"{result.scenario.name}: {serving.shown_part(result, spans)}"
    with canvas(title, 1.2 + min(0.36 * stages, 7)) as (picture, axes):
        for kind, colour in palette.BATCH_COLOURS.items():
            if own := [each for each in spans if each.kind == kind]:
                axes.barh(
                    [each.stage for each in own],
                    [(each.end_s - each.start_s) / unit_s for each in own],
                    left=[each.start_s / unit_s for each in own],
                    color=colour,
                    edgecolor="white",
                    linewidth=0.4,
                    label=kind,
                )
        axes.set(xlabel=f"time ({unit})", ylabel="stage", ylim=(stages - 0.5, -0.5))
        axes.yaxis.set_major_locator(MaxNLocator(17, integer=True, min_n_ticks=1))
        picture.legend(loc="outside lower center", ncols=3, handlelength=1.2)
    return picture


def _memory(result: Served, history: History) -> Picture:
    load, (unit, unit_s) = timeline.load(history, 2000), time_unit(history.duration_s)
    with canvas(f"{result.scenario.name}: KV cache in use", 3) as (picture, axes):
        axes.fill_between(load.time_s / unit_s, 100 * load.cache_share, color=palette.ORANGE)
        axes.set(xlabel=f"time ({unit})", ylabel="share of the pool (%)", ylim=(0, None))
    return picture
