"""Whether a plan would be faster on fewer devices, as when their count divides badly."""

from collections.abc import Iterator
from math import ceil, inf

from pipesim.errors import ScenarioError
from pipesim.progress import silent
from pipesim.scenario.units import format_seconds
from pipesim.search.plan.bounds import ROUNDING
from pipesim.search.plan.explorer import Explorer
from pipesim.search.plan.planner import Planner
from pipesim.search.results import Plan
from pipesim.search.workers import Workers

_BEST_MFU = 0.75
"""More than any measured step reaches. Too few devices for even this are not tried."""


def idle_device_notes(explorer: Explorer, best: Plan) -> Iterator[str]:
    scenario = explorer.space.scenario
    count = scenario.hardware.count
    if count is None or best.mfu is None:
        return
    best_s, best_count = best.step_time_s, count
    for fewer in _round_counts(count, ceil(count * best.mfu / _BEST_MFU)):
        if (step_s := _fastest_s(explorer, fewer, best, best_s)) < best_s * (1 - ROUNDING):
            best_s, best_count = step_s, fewer
    if idle := count - best_count:
        yield (
            f"Leaving {'one device' if idle == 1 else f'{idle} devices'} idle is faster: a step "
            f"takes {format_seconds(best_s)} with `--set hardware.count={best_count}`."
        )


def _round_counts(count: int, least: int) -> list[int]:
    """For each power of two, its largest multiple below the count."""
    multiples = {count >> power << power for power in range(count.bit_length())}
    multiples.add(1 << (count - 1).bit_length() >> 1)
    return sorted((each for each in multiples if max(1, least) <= each < count), reverse=True)


def _fastest_s(explorer: Explorer, count: int, best: Plan, to_beat_s: float) -> float:
    """Of the layouts that take the same samples in a step."""
    scenario = explorer.space.scenario.updated(hardware={"count": count})
    if scenario.batch.global_size is None:
        scenario = scenario.updated(parallel={"data": best.data})
    try:
        planner = Planner(explorer.with_scenario(scenario), 1, to_beat_s)
        planner.run(Workers(1), silent)
    except ScenarioError:
        return inf
    return planner.best[0].step_s if planner.best else inf
