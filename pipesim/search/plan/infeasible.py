"""When nothing fits: how near the leanest layout comes, and how many devices would do."""

from math import prod

from pipesim import limits
from pipesim.errors import ScenarioError
from pipesim.progress import silent
from pipesim.scenario import Scenario
from pipesim.scenario.layout import Parallel
from pipesim.schedule.catalogue import PLAIN
from pipesim.search.plan.candidates import Candidate
from pipesim.search.plan.explorer import Explorer
from pipesim.search.plan.planner import Planner
from pipesim.search.plan.split_search import Trial
from pipesim.search.workers import Workers

_FINALISTS = 6


def leanest(explorer: Explorer, known: Trial | None) -> Trial | None:
    """The layout that overflows least."""
    explorer = explorer.with_scenario(_lean(explorer))
    space = explorer.space
    candidates = [
        Candidate(each, choice) for each in space.configs for choice in space.choices(each)
    ]
    finalists = sorted(candidates, key=explorer.first_excess_bytes)[:_FINALISTS]
    trials = filter(None, [known, *(explorer.leanest(each).best for each in finalists)])
    return min(trials, key=lambda trial: (trial.excess_bytes, trial.step_s), default=None)


def fewest_devices(explorer: Explorer) -> tuple[int | None, bool]:
    """The count, and whether the stated degrees and split had to give way for it."""
    scenario, config = _lean(explorer), explorer.space.configs[0]
    present = prod(config.degrees)
    if count := _fewest(explorer, scenario, present):
        return count, False
    freed = scenario.model_copy(update={"parallel": Parallel.model_validate({})}).updated(
        pipeline={"split": None, "stages": None, "placement": None}
    )
    count = _fewest(explorer, freed, present) if freed != scenario else None
    return count, count is not None


def _fewest(explorer: Explorer, scenario: Scenario, present: int) -> int | None:
    def fits(count: int) -> bool:
        try:
            planner = Planner(
                explorer.with_scenario(scenario.updated(hardware={"count": count})), 1
            )
            planner.run(Workers(1), silent, until_one_fits=True)
        except ScenarioError:
            return False
        return bool(planner.best)

    # Not every count divides into degrees, so doubling only finds where to stop looking, and even
    # fewer devices than at present may do.
    doubled = {first << power for first in (1, present) for power in range(21)}
    enough = next((n for n in sorted(doubled) if present < n <= limits.DEVICES and fits(n)), None)
    return next(filter(fits, range(1, enough or present)), enough)


def _lean(explorer: Explorer) -> Scenario:
    """The scenario with each open choice that trades time for memory made in memory's favour."""
    space = explorer.space
    scenario = space.scenario
    if not scenario.batch.batches_per_step and not space.written:
        scenario = scenario.updated(batch={"micro_batch_size": scenario.batch.micro_batch_size})
    if scenario.training and not scenario.training.states("recompute"):
        scenario = scenario.updated(training={"recompute": "full"})
    pipelined = (config for config in space.configs if config.pipeline > 1)
    if any(choice.entry is PLAIN for config in pipelined for choice in space.choices(config)):
        scenario = scenario.updated(pipeline={"schedule": PLAIN.name})
    return scenario
