"""Which splits of a candidate to look at: all of them where they are few, else a local search."""

from heapq import heapify, heappop, heapreplace

import numpy as np

from pipesim.model.graph import Graph
from pipesim.ops.tensors import Array
from pipesim.partition.split import balanced_counts, dealt_evenly
from pipesim.schedule.actions import Kind
from pipesim.search.plan.bounds.all_splits import AllSplits
from pipesim.search.plan.bounds.splits import SplitBounds

_NEARLY_ALIKE = 0.5
"""Units whose times differ from the usual by less than this many units in all count as alike."""
_MOST_MOVES = 256
_MOST_JUDGED = 64
"""Of a split's neighbours, those that the cheap bound likes best get the tight one."""
_MOST_WAVES = 100_000
"""What one descent may spend on the tight bound."""
_SOFTNESS = 0.002
"""Paths within about this share of the longest count too, since shortening one of several equally
long paths is progress that their maximum does not show."""


def first_guesses(
    lines: AllSplits, stated: str | list[int] | None, graph: Graph | None = None
) -> tuple[Array, bool]:
    """Splits to start from, and whether there are no others. One is the even split.

    With the graph, unlike units also get the split whose slowest stage is fastest.
    """
    if isinstance(stated, list):
        return np.array([stated]), True
    floors, slots, units = lines.floors, lines.slots, lines.floors.outline.units
    guesses: list[Array | list[int]] = [dealt_evenly(units, slots.stages)] * (slots.stages <= units)
    are_all = stated == "even" or slots.stages == 1 or lines.bounds.spare_units == 0
    if stated != "even":
        guesses.append(_dealt(lines))
        unusual_s = np.abs(_passes_s(floors.beyond_usual)).sum()
        if graph and not are_all and unusual_s > _NEARLY_ALIKE * _passes_s(lines.unit[0]):
            ranks = slots.rank[: slots.stages]
            layers_s = np.diff(_passes_s(floors.sums), axis=1)[floors.rows(ranks)]
            layers_s *= lines.bounds.machine.slowdown[ranks, None]
            guesses.append(balanced_counts(graph, layers_s.tolist()))
    return np.array(guesses, int).reshape(-1, slots.stages), are_all


def every_split(bounds: SplitBounds, room: Array) -> Array:
    """All that give no device more spare units than its room."""
    owner, spare = bounds.slots.owner, bounds.spare_units
    added, rooms = np.zeros((1, 0), int), room[None]
    for stage, device in enumerate(owner):
        left, later = spare - added.sum(axis=1), np.unique(owner[stage + 1 :])
        amounts = np.arange(room[device] + 1)
        own_room = rooms[:, device, None] - amounts
        later_room = rooms[:, later[later != device]].sum(axis=1)[:, None]
        rest = left[:, None] - amounts
        can_finish = (rest >= 0) & (rest <= later_room + own_room * (device in later))
        parent, amount = np.nonzero((own_room >= 0) & can_finish)
        added, rooms = np.column_stack([added[parent], amount]), rooms[parent]
        rooms[:, device] -= amount
    splits: Array = added + bounds.least_counts
    return splits


def count(bounds: SplitBounds, room: Array) -> float:
    """How many `every_split` would give."""
    if room.min() < 0:
        return 0.0
    stages, spare = bounds.slots.owned, bounds.spare_units
    ways = np.ones(1)  # to deal n units to the devices so far
    for own_stages, own_room in zip(stages, room, strict=True):
        amounts = np.arange(1, own_room + 1)
        own_ways = np.cumprod([1, *((amounts + own_stages - 1) / amounts)]).clip(max=1e12)
        ways = np.convolve(ways, own_ways)[: spare + 1].clip(max=1e12)
    return float(ways[spare]) if len(ways) > spare else 0.0


def _dealt(lines: AllSplits) -> Array:
    """A first guess: each unit goes to the idlest device with room for it, and there to the
    shortest stage. Units count as usual ones, with each odd one's difference charged to the stage
    that an even split would give it."""
    bounds, slots, beyond = lines.bounds, lines.slots, lines.floors.beyond_usual
    stages, split, left = slots.stages, bounds.least_counts.copy(), bounds.spare_units
    least, differences = lines.costs_of(split), np.zeros((stages, beyond.shape[1]))
    np.add.at(differences, np.arange(len(beyond)) * stages // len(beyond), beyond)
    least += differences[slots.stage]
    stage_s, step_s = (_passes_s(each[:stages]).tolist() for each in (least, lines.unit))
    fullest = bounds.analysis.fullest
    free_bytes = (lines.free_bytes - lines.bytes_at_peaks(least).sum(axis=1))[fullest].tolist()
    by_rank = lines.bytes_at_peaks(lines.unit)[fullest].reshape(slots.devices, slots.copies, -1)
    unit_bytes = by_rank.sum(axis=1)[slots.owner, np.arange(stages)].tolist()

    stages_on: dict[int, list[int]] = {}
    for stage, device in enumerate(slots.owner.tolist()):
        stages_on.setdefault(device, []).append(stage)
    # Of equally busy devices, a later one holds less and so goes first.
    loads = [(sum(stage_s[s] for s in own) + step_s[own[0]], -d) for d, own in stages_on.items()]
    heapify(loads)
    while left and loads:
        load_s, device = loads[0][0], -loads[0][1]
        fitting = [stage for stage in stages_on[device] if unit_bytes[stage] <= free_bytes[device]]
        if not fitting:
            heappop(loads)
            continue
        stage = min(fitting, key=lambda each: (stage_s[each], unit_bytes[each]))
        split[stage] += 1
        left -= 1
        stage_s[stage] += step_s[stage]
        free_bytes[device] -= unit_bytes[stage]
        heapreplace(loads, (load_s + step_s[stage], -device))
    np.add.at(split, stages - 1 - np.arange(left) % stages, 1)  # where the fewest are in flight
    return split


def _passes_s(costs: Array) -> Array:
    total_s: Array = costs[..., Kind.F] + costs[..., Kind.B]
    return total_s


def descended(bounds: SplitBounds, split: Array, unseen_bytes: Array | int) -> tuple[Array, Array]:
    """Move units between stages for as long as that lowers the bounds. Gives the split that it ends
    at, then some of its neighbours, and their tight bounds."""
    generator = np.random.default_rng(0)
    steps_left = max(3, _MOST_WAVES // max(500, len(bounds.analysis.longest_path or ())))
    while True:
        pool = _with_neighbours(split, bounds.least_counts, generator)
        scores_s = scores(bounds, pool, unseen_bytes)
        judged = np.append(0, 1 + np.argsort(scores_s[1:], kind="stable")[:_MOST_JUDGED])
        pool, bounds_s = pool[judged], bounds.longest_path_s(pool[judged])
        scores_s = bounds_s + 0.1 * scores_s[judged]
        if scores_s.min() >= scores_s[0] - 1e-6 * bounds_s[0] or not steps_left:
            return pool, bounds_s
        split, steps_left = pool[scores_s.argmin()], steps_left - 1


def scores(bounds: SplitBounds, pool: Array, unseen_bytes: Array | int) -> Array:
    """A smooth stand-in for the step time, in which any overflow outweighs all else.

    `unseen_bytes` is what each device is thought to need beyond its bound.
    """
    lower = bounds.of(pool)
    step_s = lower.step_s
    scale_s = _SOFTNESS * step_s[0] or 1.0
    near = np.exp((lower.paths_s - step_s[:, None]) / scale_s).sum(axis=1)
    overflow = (lower.excess_bytes + unseen_bytes).clip(min=0) / bounds.machine.capacity_bytes
    overflow = np.linalg.norm(overflow, 8, axis=1)  # nearly the most, but each device counts
    scores_s: Array = step_s + scale_s * (np.log(near) + 1e6 * (overflow + (overflow > 0)))
    return scores_s


def _with_neighbours(split: Array, least: Array, generator: np.random.Generator) -> Array:
    stages = len(split)
    amounts = 4 ** np.arange(1 + int(np.log2(max(1, split.max() // 4))) // 2)
    movable = (split - least)[:, None, None] >= amounts
    moves = np.argwhere(movable & ~np.eye(stages, dtype=bool)[:, :, None])
    if len(moves) > _MOST_MOVES:
        moves = moves[generator.permutation(len(moves))[:_MOST_MOVES]]
    source, target, amount = moves.T
    splits, rows = np.tile(split, (len(moves) + 1, 1)), np.arange(1, len(moves) + 1)
    splits[rows, source] -= amounts[amount]
    splits[rows, target] += amounts[amount]
    return splits
