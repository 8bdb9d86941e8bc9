"""Which splits of a candidate to look at: all of them where they are few, else a local search."""

from contextlib import suppress
from heapq import heapify, heappop, heapreplace

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.ops.tensors import Array
from pipesim.partition.split import even_counts
from pipesim.schedule.actions import Kind
from pipesim.search.plan.bounds import Bounds

_NEARLY_ALIKE = 0.5
"""Up to this `unevenness`, the first guess takes all units to cost the same."""
_MOST_MOVES = 256
_MOST_JUDGED = 64
"""Of a split's neighbours, those that the cheap bound likes best get the tight one."""
_MOST_WAVES = 100_000
"""What one descent may spend on the tight bound."""
_SOFTNESS = 0.002
"""Paths within about this share of the longest count too, since shortening one of several equally
long paths is progress that their maximum does not show."""


def first_guesses(bounds: Bounds, stated: str | list[int] | None) -> tuple[Array, bool]:
    """Splits to start from, and whether there are no others. One is the even split."""
    if isinstance(stated, list):
        return np.array([stated]), True
    table, stages = bounds.table, bounds.slots.stages
    guesses: list[Array | list[int]] = []
    with suppress(ScenarioError):  # there are more stages than blocks
        guesses.append(even_counts(table.costs.graph, stages))
    if stated != "even":
        guesses.append(_dealt(bounds))
        if table.unevenness > _NEARLY_ALIKE:
            guesses.append(table.balanced(bounds.slots.rank[:stages]))
    are_all = stated == "even" or stages == 1 or bounds.spare_units == 0
    return np.array(guesses, int).reshape(-1, stages), are_all


def every_split(bounds: Bounds, room: Array) -> Array:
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


def count(bounds: Bounds, room: Array) -> float:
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


def _dealt(bounds: Bounds) -> Array:
    """A first guess: each unit goes to the idlest device with room for it, and there to the
    shortest stage."""
    stages, owner = bounds.slots.stages, bounds.slots.owner.tolist()
    least_s, unit_s = (each[:stages, : Kind.I].sum(axis=1) for each in bounds.least_and_unit)
    stage_s, step_s = least_s.tolist(), unit_s.tolist()
    free_bytes, unit_bytes, _ = (each.tolist() for each in bounds.memory_lines)
    stages_on: dict[int, list[int]] = {}
    for stage, device in enumerate(owner):
        stages_on.setdefault(device, []).append(stage)
    loads = [(sum(stage_s[s] for s in own) + step_s[own[0]], d) for d, own in stages_on.items()]
    heapify(loads)
    split, left = bounds.least_counts.copy(), bounds.spare_units
    while left and loads:
        load_s, device = loads[0]
        fitting = [stage for stage in stages_on[device] if unit_bytes[stage] <= free_bytes[device]]
        if not fitting:
            heappop(loads)
            continue
        stage = min(fitting, key=lambda each: (stage_s[each], unit_bytes[each]))
        split[stage] += 1
        left -= 1
        stage_s[stage] += step_s[stage]
        free_bytes[device] -= unit_bytes[stage]
        heapreplace(loads, (load_s + step_s[stage], device))
    np.add.at(split, stages - 1 - np.arange(left) % stages, 1)  # where the fewest are in flight
    return split


def descended(bounds: Bounds, split: Array, unseen_bytes: Array | int) -> tuple[Array, Array]:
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


def scores(bounds: Bounds, pool: Array, unseen_bytes: Array | int) -> Array:
    """A smooth stand-in for the step time, in which any overflow outweighs all else.

    `unseen_bytes` is what each device is thought to need beyond its bound.
    """
    lower = bounds.of(pool)
    step_s = lower.step_s
    scale_s = _SOFTNESS * step_s[0] or 1.0
    near = np.exp((lower.paths_s - step_s[:, None]) / scale_s).sum(axis=1)
    overflow = (lower.excess_bytes + unseen_bytes).clip(min=0) / bounds.table.capacity_bytes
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
