"""The tables and the plot of docs/accuracy.md, written from what the fit recorded."""

import ast
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from pipesim import files
from pipesim.cost.profiles import Overheads
from pipesim.hardware.tuning import Tuning
from tools.fitting.accuracy import Figures, Score
from tools.fitting.measured import grouped, origin_of
from tools.fitting.tables import Table

PAGE = Path(__file__).parents[2] / "docs" / "accuracy.md"

ERRORS = {
    "runs": "Runs",
    "left_out": "Time, left out",
    "in_range": "In range",
    "range_width": "Its width",
    "fitted": "Time, fitted",
    "memory": "Peak memory",
    "wrong_on_fit": "Wrong on fit",
}
TRIALS = {"one_run": "One run", "three_runs": "Three runs", "one_factor": "One factor, from three"}


def by_source(figures: Mapping[str, Figures], columns: Mapping[str, str]) -> str:
    def cell(value: float | None) -> str:
        return "-" if value is None else str(value) if isinstance(value, int) else f"{value:.1%}"

    rows = (
        ["**All**" if source == "all" else f"`{source}`", *(cell(own.get(key)) for key in columns)]
        for source, own in figures.items()
    )
    return _markdown(["Source", *columns.values()], rows)


def with_tables(page: str, record: Mapping[str, Any], table: Table) -> str:
    """Each table replaces the one that has its heading."""
    tuning = {name: field.description or "" for name, field in Tuning.model_fields.items()}
    for text in (
        by_source(record["sources"], ERRORS),
        by_source(record["trials"], TRIALS),
        _constants("A device's `tuning`", dict(Tuning(**table["device"])), tuning, table),
        _constants(
            "A kernel profile's", Overheads(**table["framework"])._asdict(), _overheads(), table
        ),
    ):
        heading = re.escape(text.partition("\n")[0])
        before, after = re.split(rf"{heading}(?:\n\|.*)*", page)
        page = before + text + after
    return re.sub(r"(?<=off by \*\*)[^*]+", f"{record['sources']['all']['left_out']:.1%}", page)


def _constants(
    title: str, defaults: Mapping[str, float], meanings: Mapping[str, str], table: Table
) -> str:
    def rows() -> Iterator[list[str]]:
        for name, default in defaults.items():
            owners = (each for each in table if each not in ("device", "framework"))
            others = (f"{each} {table[each][name]:g}" for each in owners if name in table[each])
            yield [f"`{name}`", f"{default:g}", ", ".join(others), meanings.get(name, "")]

    return _markdown([title, "Default", "Differs on", "Meaning"], rows())


def _overheads() -> dict[str, str]:
    """The docstring under each field, which Python itself does not keep."""
    (definition,) = ast.parse(inspect.getsource(Overheads)).body
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(text.value).split())
        for field, text in pairwise(ast.iter_child_nodes(definition))
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def _markdown(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *others = (f"| {' | '.join(row)} |" for row in (headings, *rows))
    return "\n".join([first, "|---" * len(headings) + "|", *others])


def plot(scores: Sequence[Score]) -> None:
    from matplotlib import colormaps, rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.4), layout="constrained")
    times, errors = figure.subplots(1, 2, sharex=True)
    timed = (each for each in scores if each.run.fits)
    origins = grouped(timed, lambda score: origin_of(score.run.source))
    for index, (origin, own) in enumerate(origins.items()):
        color, measured_s = colormaps["tab20"](index), [each.run.times_s[0] for each in own]
        ratios = [1 + (each.left_out or 0) for each in own]
        predicted_s = [time_s * ratio for time_s, ratio in zip(measured_s, ratios, strict=True)]
        times.loglog(measured_s, predicted_s, ".", color=color, label=origin)
        errors.plot(measured_s, [100 * (ratio - 1) for ratio in ratios], ".", color=color)
    times.plot(*[times.get_xlim()] * 2, color="gray", linewidth=0.5, zorder=0)
    times.set(xlabel="measured step (s)", ylabel="step predicted when left out (s)")
    errors.axhspan(-10, 10, color="0.92", zorder=0)
    errors.set(xlabel="measured step (s)", ylabel="error (%); the band is 10%")
    figure.legend(frameon=False, loc="outside right center")
    with (
        rc_context({"svg.hashsalt": "0", "svg.fonttype": "none"}),
        files.replacing(PAGE.parent / "images" / "accuracy.svg") as scratch,
    ):
        figure.savefig(scratch, format="svg", metadata={"Date": None, "Creator": None})
