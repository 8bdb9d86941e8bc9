"""`split: balanced`: from the split with the fastest slowest stage, on to the shortest step.

The two differ where a device holds several stages, and where warm-up and cool-down count.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product

from pipesim.errors import ScenarioError
from pipesim.partition import split
from pipesim.partition.stages import cut
from pipesim.schedule.actions import Schedule
from pipesim.simulation.idle import busy_s
from pipesim.simulation.layout import Layout
from pipesim.simulation.setup import Setup

_SEARCH_ACTIONS = 500_000
"""Splits are tried until their steps add up to about this many actions."""
_ACTIONS_PER_STAGE, _ACTIONS_PER_LAYER = 30, 3
"""Costing a split takes about as long as simulating these."""
_MOST_SPLITS = 200

Counts = tuple[int, ...]


def rebalanced(layout: Layout, schedule: Schedule) -> Layout:
    """Move one block at a time while that shortens the step. Never slower than the even split."""
    graph, placement = layout.partition.graph, layout.partition.placement
    assert graph
    tried: dict[Counts, tuple[float, list[float], Layout]] = {}

    def attempt(counts: Counts) -> None:
        with suppress(ScenarioError):  # it would leave a stage empty
            partition = cut(graph, split.by_counts(graph, counts), placement)
            other = layout.with_partition(partition)
            program = Setup.of(other, schedule).program
            device_s = busy_s(program)
            tried[counts] = program.run().makespan_s, [device_s[d[0]] for d in placement], other

    stages = layout.partition.stages
    attempt(split.counts_of(layout.partition))
    if len(stages) <= len(split.unit_positions(graph)):
        attempt(tuple(split.even_counts(graph, len(stages))))
    best = min(tried, key=lambda counts: tried[counts][0])
    moves = _moves(best, tried[best][1])
    costing = _ACTIONS_PER_STAGE * len(stages) + _ACTIONS_PER_LAYER * len(graph.layers)
    for _ in range(min(_MOST_SPLITS, _SEARCH_ACTIONS // (len(schedule) + costing))):
        if (counts := next((each for each in moves if each not in tried), None)) is None:
            break
        attempt(counts)
        if counts in tried and tried[counts][0] < tried[best][0] * (1 - 1e-9):
            best, moves = counts, _moves(counts, tried[counts][1])
    return tried[best][2]


def _moves(counts: Counts, loads_s: list[float]) -> Iterator[Counts]:
    """One block from one stage to another, first from the busiest device to the idlest."""
    by_load = sorted(range(len(counts)), key=loads_s.__getitem__)
    pairs = product(sorted(by_load[-_MOST_SPLITS:]), sorted(by_load[:_MOST_SPLITS]))
    for giver, taker in sorted(pairs, key=lambda pair: loads_s[pair[1]] - loads_s[pair[0]]):
        if giver != taker and counts[giver] > (0 < giver < len(counts) - 1):
            yield tuple(n - (stage == giver) + (stage == taker) for stage, n in enumerate(counts))
