"""What `plan` chooses among: every way to fill in the keys that a scenario leaves open.

The space is too large to list, so each part gives the options for one key, given those before it:

    degrees     shardings -> pipeline and data degrees -> micro-batch sizes, ZeRO stages and groups
    schedules   pipeline degree -> schedules and placements
    jobs        a choice of all those -> its job and scenario, and whether the framework runs it
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain

from pipesim.errors import ScenarioError
from pipesim.model.graph import Graph
from pipesim.model.sources import build_graph
from pipesim.scenario import Scenario
from pipesim.search.plan.candidates import Candidate, Degrees, ParallelConfig
from pipesim.search.plan.space.degrees import DegreeOptions
from pipesim.search.plan.space.jobs import Jobs
from pipesim.search.plan.space.schedules import ScheduleOptions


class Space:
    def __init__(self, scenario: Scenario, graph: Graph | None = None):
        if graph is None and not scenario.model.costs:
            graph = build_graph(scenario.updated(batch={"batches_per_step": 1}))
        self.graph = graph
        """For its structure. None for profiled costs."""
        self.scenario = scenario.model_copy(update={"sweep": None, "measured": None})
        self.objections: dict[str, ScenarioError] = {}
        """By key, the first reason why a choice was left out: for when none remains."""
        self.jobs = Jobs(self.scenario, graph, self._object)
        self.schedules = ScheduleOptions(self.scenario, graph, self.jobs, self._object)
        framework = self.jobs.framework
        self.degrees = DegreeOptions(self.scenario, graph, framework, self.schedules, self._object)

    def all_degrees(self) -> Iterator[Degrees]:
        shardings = filter(self.jobs.has_sharding, self.degrees.shardings)
        for sharding in filter(self.degrees.can_shard, shardings):
            yield from filter(self.has, self.degrees.around(sharding))

    def has(self, degrees: Degrees) -> bool:
        """Of those that `DegreeOptions.around` gives."""
        return self.jobs.can_export(degrees) and bool(self.schedules.possible(degrees.pipeline))

    def candidates(self, degrees: Degrees) -> Iterator[Candidate]:
        """With the first recompute policy only."""
        for size, count in self.degrees.batches(degrees):
            for zero in chain(*self.degrees.zeros_by_stage(degrees).values()):
                config = ParallelConfig(degrees, size, count, self.jobs.policies[0], zero)
                yield from (Candidate(config, each) for each in self.schedules.allowed(config))

    @cached_property
    def first(self) -> Candidate | None:
        """None if the space is empty."""
        return next((each for d in self.all_degrees() for each in self.candidates(d)), None)

    def _object(self, error: ScenarioError) -> None:
        self.objections.setdefault(error.key, error)
