"""The scenario that replays a set of traces."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from pipesim import api
from pipesim.errors import DeadlockError, ScenarioError
from pipesim.importing.traces.passes import TracedRank, read_rank
from pipesim.importing.traces.pipelines import (
    TracedOrder,
    candidate_orders,
    find_pipelines,
    steady_steps,
)
from pipesim.importing.traces.timing import measured_costs, slowdowns
from pipesim.progress import Progress
from pipesim.simulation.estimate import Estimate

_EQUALLY_NEAR = 0.02
"""A share of the step. Of orders whose replays differ by less, the simplest is taken."""


@dataclass(frozen=True)
class Replay:
    estimate: Estimate
    keys: dict[str, Any]
    """The scenario."""
    steps_s: list[float]
    ranks: list[int]
    """Of the pipeline that is replayed."""
    pipelines: int

    @property
    def error_s(self) -> float:
        return abs(self.estimate.step_time_s - median(self.steps_s))


def replay(paths: Sequence[Path], progress: Progress) -> Replay:
    ranks = []
    for done, path in enumerate(paths):
        progress("reading traces", done, len(paths))
        ranks.append(read_rank(path))
    numbers = steady_steps(ranks)
    pipelines, slow = find_pipelines(ranks, numbers[0]), slowdowns(ranks)
    pipeline = _slowest(pipelines, numbers, slow)
    steps = [[rank.steps[number] for rank in pipeline] for number in numbers]
    slow_devices = {
        i: round(slow[each.rank], 2) for i, each in enumerate(pipeline) if each.rank in slow
    }
    steps_s = [first.end_s - first.start_s for first, *_ in steps]
    replays = []
    for order in candidate_orders(pipeline, numbers[0]):
        costs = _tidy(measured_costs(steps, order))
        keys = _scenario(order, costs | ({"slow_devices": slow_devices} if slow_devices else {}))
        try:
            estimate = api.estimate(keys)
        except (DeadlockError, ScenarioError) as error:
            raise ScenarioError(f"the traced passes cannot be replayed: {error}") from None
        replays.append(
            Replay(estimate, keys, steps_s, [each.rank for each in pipeline], len(pipelines))
        )
    near_s = min(each.error_s for each in replays) + _EQUALLY_NEAR * median(steps_s)
    return next(each for each in replays if each.error_s <= near_s)


def _slowest(
    pipelines: list[list[TracedRank]], numbers: list[int], slow: dict[int, float]
) -> list[TracedRank]:
    """The others wait for it. Tensor ranks wait inside their passes, so those take equally long,
    and the slow rank is told by its operators."""

    def busy_s(rank: TracedRank) -> float:
        return median(sum(each.duration_s for each in rank.steps[n].passes) for n in numbers)

    longest_s = [max(map(busy_s, each)) for each in pipelines]
    least_s = max(longest_s) * (1 - _EQUALLY_NEAR)
    slowest = [each for each, time_s in zip(pipelines, longest_s, strict=True) if time_s >= least_s]
    return max(slowest, key=lambda ranks: sum(slow.get(each.rank, 1.0) for each in ranks))


def _tidy(costs: dict[str, Any]) -> dict[str, Any]:
    """To the microsecond, and without the keys that are then nothing."""
    tidy = {
        key: [round(each, 6) for each in value] if isinstance(value, list) else round(value, 6)
        for key, value in costs.items()
    }
    return {
        key: value
        for key, value in tidy.items()
        if key == "forward" or (any(value) if isinstance(value, list) else value)
    }


def _scenario(order: TracedOrder, costs: dict[str, Any]) -> dict[str, Any]:
    rounds = {"rounds": order.rounds} if order.rounds > 1 else {}
    return {
        "model": {"costs": costs},
        "batch": {"batches_per_step": order.micro_batches, **rounds},
        "parallel": {"pipeline": len(order.rows)},
        "pipeline": {"schedule": order.schedule},
    }
