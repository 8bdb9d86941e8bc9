"""The options for the `pipeline` section: schedules, chunks and placements."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from pipesim import limits
from pipesim.errors import ScenarioError
from pipesim.frameworks.base import Ties
from pipesim.job import Job
from pipesim.model.graph import Graph
from pipesim.partition.split import unit_positions
from pipesim.scenario import Scenario
from pipesim.schedule.catalogue import SCHEDULES, Entry, entry_for, folded
from pipesim.schedule.csv_format import WrittenSchedule, written_schedule
from pipesim.search.plan.candidates import (
    Degrees,
    ParallelConfig,
    RecomputeChoice,
    ScheduleChoice,
    ScheduleStyle,
)
from pipesim.search.plan.space.jobs import Jobs
from pipesim.simulation.resolve import complete, filled

_MOST_UNEVEN_CHUNKS = 8
"""Past this, only chunk counts that divide the blocks evenly are tried."""


class ScheduleOptions:
    def __init__(
        self,
        scenario: Scenario,
        graph: Graph | None,
        jobs: Jobs,
        objection: Callable[[ScenarioError], None],
    ):
        self._scenario, self._graph, self._jobs, self._object = scenario, graph, jobs, objection
        self._possible: dict[int, list[ScheduleChoice]] = {}
        self._styles: dict[int, dict[ScheduleChoice, ScheduleStyle]] = {}
        self._hides: dict[object, bool] = {}
        self._allowed: dict[object, list[ScheduleChoice]] = {}

    @cached_property
    def written(self) -> WrittenSchedule | None:
        return written_schedule(self._scenario.pipeline)

    @cached_property
    def entries(self) -> list[Entry]:
        """One that does not flush trains to other weights than one device does, and one that is
        searched is a search of its own, so those run only where they are named."""
        pipeline, framework = self._scenario.pipeline, self._jobs.framework
        if pipeline.states("schedule"):
            return [entry_for(pipeline.schedule)]
        usual = (each for each in SCHEDULES.values() if each.flushes and not each.is_searched)
        usual = (each for each in usual if self._scenario.trains or each.differs_in_inference)
        return [each for each in usual if framework.is_ideal or framework.runs(each)]

    @cached_property
    def most_stages(self) -> int:
        """What comes before the blocks, and what comes after, can each have a stage."""
        layers = self._graph.layers if self._graph else ()
        if self._scenario.pipeline.stages or self._units == len(layers):
            return len(layers)
        return self._units + sum(not layer.is_block for layer in (layers[0], layers[-1]))

    @cached_property
    def as_it_stands(self) -> tuple[tuple[int, ...], ...]:
        """The placement that `estimate` would use."""
        return tuple(complete(self._one_replica(None), self.written)[1])

    def possible(self, ranks: int) -> list[ScheduleChoice]:
        """The choices that agree with what the scenario states, simplest first."""
        if ranks not in self._possible:
            base = self._one_replica(ranks)
            choices = [self._choice(filled(base, pipeline=keys)) for keys in self._keys(ranks)]
            unique = {(each.schedule, each.placement): each for each in choices[::-1] if each}
            self._possible[ranks] = sorted(unique.values(), key=ScheduleChoice.complexity)
        return self._possible[ranks]

    def styles(self, ranks: int) -> dict[ScheduleChoice, ScheduleStyle]:
        if ranks not in self._styles:
            self._styles[ranks] = {each: self._jobs.style(each) for each in self.possible(ranks)}
        return self._styles[ranks]

    def may_hide_dispatch(self, degrees: Degrees, recompute: RecomputeChoice) -> bool:
        """Whether any of them hides the experts' traffic."""
        sharding, ranks, _ = degrees
        if sharding.expert_ranks == 1:
            return False
        if (key := (ranks, sharding.expert > 1, recompute)) not in self._hides:
            config, styles = ParallelConfig(degrees, recompute=recompute), self.styles(ranks)
            jobs = (self._jobs.of(config, style) for style in set(styles.values()))
            self._hides[key] = any(job.hides_dispatch for job in jobs)
        return self._hides[key]

    def allowed(self, config: ParallelConfig) -> list[ScheduleChoice]:
        """Those of them that the framework can run with the config."""
        if not self._jobs.runs(config):
            return []
        sharding, ranks, data = config.degrees
        axes = tuple(degree > 1 for degree in (*sharding, data))
        key = (ranks, config.micro_batches, config.zero.stage, config.recompute, axes)
        if key not in self._allowed:
            styles = self.styles(ranks)
            jobs = {style: self._jobs.of(config, style) for style in set(styles.values())}
            found = [each for each, style in styles.items() if self._allows(jobs[style], each)]
            # On one device, every schedule takes as long as the first, which holds the least.
            self._allowed[key] = found[:1] if ranks == 1 else found
        return self._allowed[key]

    @cached_property
    def _units(self) -> int:
        return len(unit_positions(self._graph)) if self._graph else 0

    @cached_property
    def _has_ties(self) -> bool:
        return bool(self._graph and any(len(users) > 1 for users in self._graph.users.values()))

    def _one_replica(self, ranks: int | None) -> Scenario:
        """The scenario without the keys that do not bear on where its stages are."""
        return filled(
            self._scenario,
            parallel={"pipeline": ranks or self._scenario.parallel.pipeline, "data": 1},
            batch={"global_size": None, "batches_per_step": 1},
            hardware={"count": None},
        )

    def _keys(self, ranks: int) -> Iterator[dict[str, Any]]:
        pipeline = self._scenario.pipeline
        for entry in self.entries:
            named = {} if pipeline.states("schedule") else {"schedule": entry.name}
            yield named
            if pipeline.is_placed or self.written:
                continue
            if not (pipeline.chunks or entry.fixed_chunks):
                yield from (named | {"chunks": count} for count in self._chunks(entry, ranks))
            # Both bring the last stage back to the first device, so that a tie needs no copy.
            if entry.chunks == 1 and ranks > 1 and (self._has_ties or entry.is_searched):
                yield named | {"placement": [*range(ranks), 0]}
                yield named | {"placement": [each for (each,) in folded(ranks, 2)]}

    def _chunks(self, entry: Entry, ranks: int) -> list[int]:
        if self._graph is None:
            return [len(self.as_it_stands) // ranks]
        if entry.chunks == 1:
            # Whoever names a schedule of one stage on each device means that.
            is_named = self._scenario.pipeline.states("schedule")
            return [] if is_named and not entry.is_searched else [2]
        # Only where a schedule is data is one chunk a way to run it.
        first = 1 if self._jobs.framework.loads_schedules else 2
        return [
            count
            for count in range(first, (self._units + 2) // ranks + 1)
            if count <= _MOST_UNEVEN_CHUNKS or self._units % (ranks * count) == 0
        ]

    def _choice(self, scenario: Scenario) -> ScheduleChoice | None:
        pipeline, entry = scenario.pipeline, entry_for(scenario.pipeline.schedule)
        try:
            _, placement = complete(scenario, self.written)
            if entry.generate and (pipeline.placement or pipeline.stages):
                entry.generate(placement, 1, scenario.trains)  # it may need another
        except ScenarioError as error:
            self._object(error)
            return None
        if self._graph is None and len(placement) != len(self.as_it_stands):
            return None  # the times are for each stage, so more stages would be another model
        if self._graph and len(placement) > self.most_stages:
            message = f"{len(placement)} stages are more than the model's layers can fill."
            self._object(ScenarioError(message, "parallel.pipeline"))
            return None
        # Left to itself, `auto` might place the stages otherwise than the bounds assume.
        is_pinned = entry.is_searched and not pipeline.stages
        is_own = pipeline.placement != self._scenario.pipeline.placement
        return ScheduleChoice(entry.name, tuple(placement), is_pinned or is_own)

    def _allows(self, job: Job, choice: ScheduleChoice) -> bool:
        if 3 * len(choice.placement) * job.micro_batches > limits.ACTIONS:
            message = f"makes more than {limits.ACTIONS:,} actions. Use fewer micro-batches."
            self._object(ScenarioError(message, "batch"))
            return False
        if max(job.variation.slow_devices, default=0) >= job.pipeline_ranks:
            message = f"names a device that a pipeline of {job.pipeline_ranks} does not have."
            self._object(ScenarioError(message, "variation.slow_devices"))
            return False
        if job.framework.is_ideal:
            return True
        broken = chain(
            job.framework.schedule_limits(job, choice.entry, choice.placement),
            job.framework.placement_limits(job, choice.placement, self._ties(choice.placement)),
        )
        return self._jobs.keeps_to(broken)

    def _ties(self, placement: Sequence[tuple[int, ...]]) -> Ties:
        """Those of a transformer's two ends. A trial checks others, which follow the split."""
        sizes = self._graph and self._graph.transformer
        if not (sizes and sizes.tied and len(placement) > 1):
            return Ties()
        meet = placement[0] == placement[-1]
        return Ties(most_holders=1 if meet else 2, share_a_device=meet)
