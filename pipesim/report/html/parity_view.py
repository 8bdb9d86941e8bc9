"""The view of a parity check, and for a real run, its errors by layer and rank."""

import math
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import pairwise
from typing import Any

import numpy as np

from pipesim.parity.diagnosis import names
from pipesim.parity.result import Divergence, Parity, TensorError
from pipesim.report import palette, summary, tables
from pipesim.report.html import charts
from pipesim.report.html.charts import Chart, as_text
from pipesim.report.html.common import scenario_section, warnings
from pipesim.report.html.view import PageSection, ResultView, marked
from pipesim.report.text import shortened

_GROSS_ERROR = 0.3
_BITWISE_TOLERANCE = 1e-9
"""Where copies are compared with each other, and so should be equal."""
_MOST_RANKS_WITH_TEXT = 16
_MOST_TENSORS = 200


class _ModelPart(IntEnum):
    """In the model's order."""

    INPUT, BLOCK, OTHER, HEAD = range(4)


def parity_view(parity: Parity) -> ResultView:
    scenario = parity.scenario
    return ResultView(
        title=scenario.name if scenario else "Tensors of a real run",
        subtitle=(scenario and scenario.description) or "",
        tiles=summary.answers(parity),
        expect=summary.expect_line(parity),
        facts=[*summary.diagnosis(parity), *warnings(parity)],
        sections=[
            *_error_sections(parity),
            checks_section(parity),
            *([scenario_section(scenario)] if scenario else []),
        ],
    )


def checks_section(parity: Parity) -> PageSection:
    checks = marked(tables.checks(parity), [not check.holds for check in parity.checks])
    return PageSection(
        "Parity",
        "Each phase's largest relative error against the reference, in the order of events.",
        facts=[*summary.losses(parity), *summary.unexercised(parity), *summary.notes(parity)],
        tables=[checks, tables.strength(parity)],
        in_notebook=True,
    )


def _error_sections(parity: Parity) -> Iterator[PageSection]:
    if not parity.errors:
        return
    by_phase: defaultdict[str, list[TensorError]] = defaultdict(list)
    for each in parity.errors:
        by_phase[each.phase].append(each)
    first, tolerance = parity.first_divergence, _least_marked_error(parity)
    phases = [first.phase if first else "", "gradients", *by_phase]
    chosen = next(phase for phase in phases if phase in by_phase)
    layers = _layers_in_order(parity.errors, parity.ties or ())
    ranks = sorted({each.rank for each in parity.errors})

    def maps() -> list[Chart]:
        choice = [
            (phase, _error_map(errors, layers, ranks, tolerance, first))
            for phase, errors in by_phase.items()
        ]
        return [{"choice": choice, "chosen": chosen}]

    against = "the reference" if parity.tolerance else "another rank's copy"
    caption = (
        f"Each cell is the largest relative error among a layer's weights, against {against}. "
        "It is empty where that rank has none to compare."
    )
    if parity.tolerance:
        caption += f" Rounding alone can leave up to about {parity.tolerance:.2g}."
    if first and first.phase not in by_phase:
        caption += f" The first divergence is in the {first.phase}, which no cell shows."
    yield PageSection("Error by layer and rank", caption, charts=maps)
    worst = sorted(by_phase[chosen], key=lambda each: -each.relative_error)[:_MOST_TENSORS]
    wrong = [each for each in worst if each.relative_error > tolerance]
    if wrong and parity.verdict != "pass":
        table = tables.tabulate(map(_tensor_row, wrong))
        yield PageSection(f"The {chosen} that differ most", tables=[table])


def _least_marked_error(parity: Parity) -> float:
    """In 16 bits a fault can be smaller than the tolerance, and it must still stand out."""
    tolerance, first = parity.tolerance or _BITWISE_TOLERANCE, parity.first_divergence
    if first and 0 < first.relative_error < 2 * tolerance:
        return float(f"{first.relative_error / 2:.1g}")
    return tolerance


def _tensor_row(each: TensorError) -> dict[str, Any]:
    return {
        "tensor": each.tensor,
        "rank": each.rank,
        "name_there": None if each.name_on_rank == each.tensor else each.name_on_rank,
        "error": float(f"{each.relative_error:.2g}"),
    }


def _layer_of(tensor: str) -> str:
    return names.block_of(tensor) or tensor


def _layers_in_order(errors: Sequence[TensorError], ties: Sequence[list[str]]) -> dict[str, str]:
    """Each with its label, which for a tied one has the other layers' names too.

    Files sort their tensors by name, so the model's order is rebuilt from ranks and names.
    """
    tied = [
        list(dict.fromkeys(map(_layer_of, tie)))
        for tie in ties
        if not any(map(names.is_in_a_block, tie))
    ]
    labels = {layer: " = ".join(tie) for tie in tied for layer in tie}
    first_rank: dict[str, int] = {}
    for each in errors:
        layer = _layer_of(each.tensor)
        first_rank[layer] = min(first_rank.get(layer, each.rank), each.rank)
    stack_of = {layer: re.sub(r"\d+$", "", layer) for layer in first_rank}
    stack_rank = {
        stack_of[layer]: rank
        for layer, rank in sorted(first_rank.items(), key=lambda entry: -entry[1])
    }

    def place(layer: str) -> tuple[int, int, str, int]:
        stack, is_block = stack_of[layer], stack_of[layer] != layer
        if is_block:
            return stack_rank[stack], _ModelPart.BLOCK, stack, int(layer[len(stack) :])
        part = _ModelPart.HEAD if "head" in layer else _ModelPart.OTHER
        if names.is_embedding(labels.get(layer, layer)) or layer.endswith("wpe"):
            part = _ModelPart.INPUT
        return first_rank[layer], part, layer, 0

    return {layer: labels.get(layer, layer) for layer in sorted(first_rank, key=place)}


def _bounds(tolerance: float) -> list[float]:
    """Between the colours: from what rounding explains, in equal ratios, to a gross error."""
    steps = np.geomspace(tolerance, max(_GROSS_ERROR, 10 * tolerance), len(palette.ERRORS) - 1)
    return [tolerance, *(float(f"{each:.1g}") for each in steps[1:])]


def _error_map(
    errors: Sequence[TensorError],
    layers: dict[str, str],
    ranks: list[int],
    tolerance: float,
    first: Divergence | None,
) -> Chart:
    row_of = {layer: row for row, layer in enumerate(layers)}
    column_of = {rank: column for column, rank in enumerate(ranks)}

    def cell_of(each: TensorError) -> tuple[int, int]:
        return row_of[_layer_of(each.tensor)], column_of[each.rank]

    bounds = _bounds(tolerance)
    levels: list[list[int | None]] = [[None] * len(ranks) for _ in layers]
    texts, abouts = ([[""] * len(ranks) for _ in layers] for _ in range(2))
    for each in sorted(errors, key=lambda each: each.relative_error):
        (row, column), error = cell_of(each), each.relative_error
        levels[row][column] = bisect_left(bounds, error)
        texts[row][column] = text = f"{error:.2g}" if math.isfinite(error) else "not finite"
        abouts[row][column] = f"{as_text(each.name_on_rank)} on rank {each.rank}: {text}"
    has_text = len(ranks) <= _MOST_RANKS_WITH_TEXT
    cells = {
        "type": "heatmap",
        "z": levels,
        "zmin": 0,
        "zmax": len(bounds),
        "colorscale": [[level / len(bounds), each] for level, each in enumerate(palette.ERRORS)],
        "showscale": False,
        "xgap": 3 if has_text else 0,
        "ygap": 2,
        "hovertext": abouts,
        "hoverinfo": "text",
        "hoverongaps": False,
    }
    if has_text:
        cells |= {"text": texts, "texttemplate": "%{text}", "textfont": {"color": palette.INK}}
    diverging = [cell_of(each) for each in errors if first and _is_at(each, first)]
    outlines = [_outline(*cell) for cell in diverging[:1]]
    stride = -(-len(ranks) // _MOST_RANKS_WITH_TEXT)
    columns = {
        "tickvals": [*range(0, len(ranks), stride)],
        "ticktext": [*map(str, ranks[::stride])],
    }
    plain = {"showgrid": False, "zeroline": False}
    layout = {
        "height": 64 + (28 if len(layers) <= 24 else 18) * len(layers),
        "margin": {"t": 52, "b": 8},
        "xaxis": charts.axis("rank", side="top", range=[-0.52, len(ranks) - 0.48])
        | columns
        | plain,
        "yaxis": charts.ticks([shortened(each, 48) for each in layers.values()])
        | {"range": [len(layers) - 0.4, -0.6], "fixedrange": True}
        | plain,
    }
    data = [cells, *_keys(bounds), *outlines]
    return {"data": data, "layout": layout, "narrow": charts.with_short_names([*layers.values()])}


def _is_at(each: TensorError, first: Divergence) -> bool:
    is_there = (each.phase, each.rank) == (first.phase, first.device)
    return is_there and each.name_on_rank == first.tensor


def _keys(bounds: Sequence[float]) -> list[dict[str, Any]]:
    between = (f"{low:.2g} to {high:.2g}" for low, high in pairwise(bounds))
    labels = [f"up to {bounds[0]:.2g}", *between, f"over {bounds[-1]:.2g}"]
    return [charts.key(*entry) for entry in zip(labels, palette.ERRORS, strict=True)]


def _outline(row: int, column: int) -> dict[str, Any]:
    return {
        "name": "first divergence",
        "x": [column + 0.5 * side for side in (-1, 1, 1, -1, -1)],
        "y": [row + 0.5 * side for side in (-1, -1, 1, 1, -1)],
        "mode": "lines",
        "line": {"color": charts.INK, "width": 2.5},
        "hoverinfo": "skip",
    }
