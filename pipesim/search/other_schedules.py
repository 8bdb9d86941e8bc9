"""What profiled stages would take under other schedules."""

from contextlib import suppress

from pipesim.errors import DeadlockError, ScenarioError
from pipesim.schedule.catalogue import SCHEDULES
from pipesim.search.prepare import prepare
from pipesim.simulation.estimate import Estimate

_MOST_ACTIONS = 20_000
"""Past this they would hold up the estimate, and `plan` is the way to compare them."""


def other_schedules(estimate: Estimate) -> dict[str, float]:
    """Step times, fastest first, of those that keep each stage on its device."""
    job, placement = estimate.job, estimate.setup.partition.placement
    if not (job.model.costs and job.trains and job.pipeline_ranks > 1):
        return {}
    if len(estimate.setup.schedule) > _MOST_ACTIONS:
        return {}
    times_s = {}
    for name, entry in SCHEDULES.items():
        is_looped = len(placement) > job.pipeline_ranks
        is_rival = entry.generate and entry.is_portable and (entry.chunks > 1) == is_looped
        if is_rival and name != job.pipeline.schedule:
            with suppress(ScenarioError, DeadlockError):
                setup = prepare(
                    job.scenario.updated(pipeline={"schedule": name, "max_in_flight": None})
                )
                if setup.partition.placement == placement and not setup.layout.refusals:
                    times_s[name] = setup.program.run().makespan_s
    return dict(sorted(times_s.items(), key=lambda entry: entry[1]))
