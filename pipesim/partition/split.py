"""Which layers go in which stage."""

import re
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from math import isqrt

import numpy as np

from pipesim import limits
from pipesim.errors import ScenarioError, suggest
from pipesim.model.graph import Graph, Layer
from pipesim.ops.tensors import Array
from pipesim.partition.stages import Partition
from pipesim.scenario import layout

Groups = list[tuple[Layer, ...]]

_WIDEST_WINDOW = 1024
_MOST_PAIRS = 2**27
"""Of a start and an end, over all stages, that the search for a balanced split weighs."""


def unit_positions(graph: Graph) -> list[int]:
    """Where the layers that a split counts stand: the blocks or, if there are none, all."""
    blocks = [index for index, layer in enumerate(graph.layers) if layer.is_block]
    return blocks or list(range(len(graph.layers)))


def even_counts(graph: Graph, stages: int) -> list[int]:
    units = len(unit_positions(graph))
    _check_enough(graph, stages, units)
    return dealt_evenly(units, stages)


def dealt_evenly(units: int, stages: int) -> list[int]:
    share, remainder = divmod(units, stages)
    return [share + (stage < remainder) for stage in range(stages)]


def balanced_counts(graph: Graph, layer_costs: Sequence[Sequence[float]]) -> list[int]:
    """The split whose slowest stage is fastest, and of those the most even.

    `layer_costs[stage][layer]` is what a layer would cost in that stage, on that stage's device.
    """
    positions = unit_positions(graph)
    bounds = np.array(sorted({0, *positions, positions[-1] + 1, len(graph.layers)}))
    _check_enough(graph, len(layer_costs), len(bounds) - 1)
    totals = [np.cumsum([0, *costs])[bounds] for costs in layer_costs]
    windows = _windows(totals)
    slowest, _ = _best_cuts(totals, windows, np.maximum)
    limit = slowest * (1 + 1e-9)
    _, cuts = _best_cuts(
        totals, windows, lambda past, cost: np.where(cost > limit, np.inf, past + cost**2)
    )
    return [int(count) for count in np.diff(np.searchsorted(positions, bounds[cuts]))]


def _windows(totals: Sequence[Array]) -> list[Array]:
    """The bounds at which each stage may start, and then the last one's end.

    That is anywhere, unless the model is so deep that only those near a guess can be weighed.
    """
    stages, last = len(totals), len(totals[0]) - 1
    width = min(_WIDEST_WINDOW, isqrt(_MOST_PAIRS // stages))
    inner = [np.arange(last)] * (stages - 1)
    if last > width:
        shares = np.cumsum([1 / (total[-1] or 1) for total in totals])
        guesses = np.searchsorted(totals[0], totals[0][-1] * shares[:-1] / shares[-1])
        earliest = np.arange(1, stages)
        guesses = earliest + np.maximum.accumulate(np.clip(guesses - earliest, 0, last - stages))
        firsts = np.clip(guesses - width // 2, 0, last - width)
        inner = [first + np.arange(width) for first in firsts]
    return [np.array([0]), *inner, np.array([last])]


def _best_cuts(
    totals: Sequence[Array], windows: Sequence[Array], combine: Callable[[Array, Array], Array]
) -> tuple[float, list[int]]:
    """Dynamic programming: `best[j]` is the least score of the stages up to `ends[j]`."""
    best, choices = np.zeros(1), []
    for total, (starts, ends) in zip(totals, pairwise(windows), strict=True):
        scores = combine(best[:, None], total[ends] - total[starts, None])
        scores[starts[:, None] >= ends] = np.inf
        choices.append(scores.argmin(axis=0))
        best = scores.min(axis=0)
    places = [0]
    for choice in reversed(choices):
        places.append(choice[places[-1]])
    cuts = [int(window[place]) for window, place in zip(windows, places[::-1], strict=True)]
    return float(best[0]), cuts


def counts_of(partition: Partition) -> tuple[int, ...]:
    """The reverse of `by_counts`."""
    graph = partition.graph
    assert graph
    units = {graph.layers[position].name for position in unit_positions(graph)}
    return tuple(sum(layer.name in units for layer in stage.layers) for stage in partition.stages)


def by_counts(graph: Graph, counts: Sequence[int]) -> Groups:
    """What precedes the first block joins the first stage, and what follows the last, the last."""
    positions = unit_positions(graph)
    if sum(counts) != len(positions):
        raise ScenarioError(
            f"adds up to {sum(counts)}, but the model has {len(positions)} {_unit_name(graph)}. "
            "Give each one a stage.",
            "pipeline.split",
        )
    starts = [*positions, positions[-1] + 1]
    cuts = [0, *(starts[count] for count in accumulate(counts[:-1])), len(graph.layers)]
    groups = [graph.layers[first:last] for first, last in pairwise(cuts)]
    for index, group in enumerate(groups):
        if not group:
            raise ScenarioError(
                f"stage {index} would be empty. Only the stages with the embedding and the head "
                "may have 0 blocks.",
                f"pipeline.split.{index}",
            )
    return groups


def by_names(graph: Graph, stages: Sequence[layout.StageEntry]) -> Groups:
    order = {layer.name: index for index, layer in enumerate(graph.layers)}
    stage_of: dict[str, int] = {}
    for index, stage in enumerate(stages):
        key = f"pipeline.stages.{index}.layers"
        for entry in stage.layers:
            for name in [entry] if entry in order else _expand(entry, key):
                if name not in order:
                    raise ScenarioError(f"{name!r} is no layer. {suggest(name, order, 8)}", key)
                if name in stage_of:
                    message = f"{name!r} is in stage {stage_of[name]} already. List it only once."
                    raise ScenarioError(message, key)
                stage_of[name] = index
    if missing := [name for name in order if name not in stage_of]:
        listed = ", ".join(missing[:8]) + (", ..." if len(missing) > 8 else "")
        message = f"no stage holds {listed}. Put every layer in exactly one stage."
        raise ScenarioError(message, "pipeline.stages")
    groups: list[list[Layer]] = [[] for _ in stages]
    for layer in graph.layers:
        groups[stage_of[layer.name]].append(layer)
    return [tuple(group) for group in groups]


def layer_factors(variation: layout.Variation) -> dict[str, tuple[float, float]]:
    """`slow_layers`, with its ranges written out."""
    return {
        name: factors
        for entry, factors in variation.slow_layers.items()
        for name in _expand(entry, "variation.slow_layers")
    }


def _expand(entry: str, key: str) -> list[str]:
    if not (match := re.fullmatch(r"(.*?)(\d{1,9})\.\.(\d{1,9})", entry)):
        return [entry]
    numbers = range(int(match[2]), int(match[3]) + 1)
    if not 0 < len(numbers) <= limits.LAYERS:
        raise ScenarioError(f"{entry!r} is no range of layers. Write it like block.3..9.", key)
    return [f"{match[1]}{number}" for number in numbers]


def _unit_name(graph: Graph) -> str:
    return "blocks" if any(layer.is_block for layer in graph.layers) else "layers"


def _check_enough(graph: Graph, stages: int, most_stages: int) -> None:
    if stages > most_stages:
        raise ScenarioError(
            f"there are more stages ({stages}) than layers to fill them: the model has "
            f"{len(unit_positions(graph))} {_unit_name(graph)}. Use fewer devices or chunks.",
            "parallel.pipeline",
        )
