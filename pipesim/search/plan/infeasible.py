"""When nothing fits: how near the leanest layout comes, and how many devices would do.

Both ask the planner whether anything fits, on larger devices or on more of them, and close in
on the answer for as long as a budget lasts. What they give has always been simulated.
"""

from pipesim import limits
from pipesim.errors import ScenarioError
from pipesim.scenario import Scenario
from pipesim.scenario.layout import Parallel
from pipesim.schedule.catalogue import PLAIN
from pipesim.search.plan.explorer import Explorer
from pipesim.search.plan.figures import plan_of
from pipesim.search.plan.planner import Budget, Planner
from pipesim.search.plan.trials import Trial
from pipesim.search.results import Plan
from pipesim.search.workers import Workers

_BUDGET = Budget(most=1500)
"""For one question, and for all of those that only make an answer more exact."""
_MOST_GROWTH = 2**24
_CLOSE_ENOUGH = 1.01


def leanest(explorer: Explorer) -> Plan | None:
    """The layout that overflows least. None if no layout runs at all."""
    asked, explorer = explorer.space.scenario, explorer.changed(_lean(explorer))
    finder = _FitFinder()

    def fitting(growth: float) -> Plan | None:
        if (trial := finder.any_that_fits(explorer.changed(margin=1 / growth - 1))) is None:
            return None
        return plan_of(explorer.space.jobs.scenario_of(trial.candidate, trial.split), asked)

    too_small, growth = 1.0, 2.0
    while not (best := fitting(growth)):
        too_small, growth = growth, 4 * growth
        if growth > _MOST_GROWTH:
            return None
    finder.start_budget()
    while (enough := _fullness(best)) > _CLOSE_ENOUGH * too_small and finder.has_budget:
        growth = (too_small + enough) / 2
        if leaner := fitting(growth):
            best = leaner
        else:
            too_small = growth
    return best


def fewest_devices(explorer: Explorer, present: int) -> tuple[int | None, bool]:
    """The count, and whether the stated degrees and split had to give way for it."""
    scenario = _lean(explorer)
    if count := _fewest(explorer, scenario, present):
        return count, False
    freed = scenario.model_copy(update={"parallel": Parallel.model_validate({})}).updated(
        pipeline={"split": None, "stages": None, "placement": None}
    )
    count = _fewest(explorer, freed, present) if freed != scenario else None
    return count, count is not None


def _fewest(explorer: Explorer, scenario: Scenario, present: int) -> int | None:
    """A plan may leave devices idle, so whatever fits on some fits on more."""
    finder = _FitFinder()

    def used_of(count: int) -> int | None:
        counted = scenario.updated(hardware={"count": count})
        trial = finder.any_that_fits(explorer.changed(counted, margin=0.0))
        return trial and trial.candidate.config.degrees.devices

    too_few, count = 0, present
    while not (enough := used_of(count)):
        if count == limits.DEVICES:
            return None
        too_few, count = count, min(4 * count, limits.DEVICES)
    finder.start_budget()
    while enough > too_few + 1 and finder.has_budget:
        count = (too_few + enough) // 2
        if fewer := used_of(count):
            enough = fewer
        else:
            too_few = count
    return enough


class _FitFinder:
    _spent = 0.0

    @property
    def has_budget(self) -> bool:
        return self._spent < _BUDGET.most

    def start_budget(self) -> None:
        self._spent = 0.0

    def any_that_fits(self, explorer: Explorer) -> Trial | None:
        try:
            planner = Planner(explorer, 1, _BUDGET)
            planner.run(Workers(1), until_one_fits=True)
        except ScenarioError:
            return None
        self._spent += planner.spent
        return planner.best[0] if planner.best else None


def _fullness(plan: Plan) -> float:
    devices = plan.estimate.devices
    return max((each.peak_memory_bytes or 0) / (each.capacity_bytes or 1) for each in devices)


def _lean(explorer: Explorer) -> Scenario:
    """The scenario with each open choice that trades time for memory made in memory's favour."""
    space = explorer.space
    scenario = space.scenario
    if not scenario.batch.batches_per_step and not space.schedules.written:
        scenario = scenario.updated(batch={"micro_batch_size": scenario.batch.micro_batch_size})
    if scenario.training and not scenario.training.states("recompute"):
        scenario = scenario.updated(training={"recompute": space.jobs.policies[-1].policy})
    if not (scenario.pipeline.states("schedule") or scenario.pipeline.chunks):
        plain = scenario.updated(pipeline={"schedule": PLAIN.name})
        scenario = plain if explorer.changed(plain).space.first else scenario
    return scenario
