"""From the planner's choices to a job or a scenario, and what the framework says of them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import get_args

from pipesim.errors import ScenarioError
from pipesim.frameworks import FRAMEWORKS
from pipesim.frameworks.base import EITHER, Framework, Refusal
from pipesim.hardware.cluster import devices_of
from pipesim.job import Job
from pipesim.model.graph import Graph
from pipesim.scenario import Scenario
from pipesim.scenario.runtime import Traffic
from pipesim.search.plan.candidates import (
    Candidate,
    Degrees,
    LayerSharding,
    ParallelConfig,
    RecomputeChoice,
    ScheduleChoice,
    ScheduleStyle,
    Zero,
)
from pipesim.simulation.resolve import filled

_POLICIES = ("none", "selective", "selective-op", "full")
_ONE_DEVICE = Degrees(LayerSharding(), 1, 1)
_INTERLEAVED, _ONE_CHUNK = ScheduleStyle(True), ScheduleStyle(False)


class Jobs:
    def __init__(
        self, scenario: Scenario, graph: Graph | None, objection: Callable[[ScenarioError], None]
    ):
        self._scenario, self._graph, self._object = scenario, graph, objection
        self._shard = scenario.parallel.shard
        self._zeros: dict[object, bool] = {}
        self._shardings: dict[tuple[int, bool], bool] = {}
        self._unwritten: dict[Degrees, set[str]] = {}
        self._runnable: dict[ParallelConfig, bool] = {}

    @cached_property
    def framework(self) -> Framework:
        return FRAMEWORKS[self._scenario.runtime.framework].on(self._device_kind)

    @cached_property
    def policies(self) -> list[RecomputeChoice]:
        """Quickest first."""
        training, framework = self._scenario.training, self.framework
        if training is None or self._graph is None:
            return [RecomputeChoice()]
        if training.states("recompute"):
            return [RecomputeChoice(training.recompute)]
        return [
            *map(RecomputeChoice, _POLICIES if framework.is_ideal else framework.recompute_policies)
        ]

    def has(self, recompute: RecomputeChoice) -> bool:
        """Whether the framework has a setting for it."""
        job = self._plain(ParallelConfig(_ONE_DEVICE, recompute=recompute), _ONE_CHUNK)
        return not any(each.key.startswith("training.recompute") for each in self._limits(job))

    def style(self, choice: ScheduleChoice) -> ScheduleStyle:
        interleaves = len(choice.placement) > 1 + max(map(max, choice.placement))
        is_paired = not self.framework.is_ideal and self.framework.pairs_passes(choice.entry)
        return ScheduleStyle(interleaves, choice.keys.get("schedule") if is_paired else None)

    def of(self, config: ParallelConfig, style: ScheduleStyle = _INTERLEAVED) -> Job:
        """Enough of a job to cost layers with. Its batch may be any size."""
        job = self._plain(config, style)
        if (overlap := self._most_overlap(job)) in (None, overlapped(job)):
            return job
        return replace(job, stated=filled(job.stated, runtime={"overlap": overlap}))

    def scenario_of(self, candidate: Candidate, split: Sequence[int] | None) -> Scenario:
        config, choice = candidate
        keys = choice.keys | ({"split": list(split)} if split else {})
        count = self._scenario.hardware.count and config.degrees.devices
        scenario = filled(self._with(config, self._scenario), hardware={"count": count})
        scenario = filled(scenario, pipeline=keys)
        job = self._plain(config, self.style(choice))
        job = replace(job, stated=filled(job.stated, pipeline=choice.keys))
        if (overlap := self._most_overlap(job)) not in (None, overlapped(job)):
            return filled(scenario, runtime={"overlap": overlap or False})
        return scenario

    def runs(self, config: ParallelConfig) -> bool:
        """Whatever the schedule and the micro-batches."""
        if self.framework.is_ideal:
            return True
        sizeless = config._replace(micro_batch_size=1, micro_batches=1)
        if sizeless not in self._runnable:
            job = self._plain(sizeless)
            has_choice = config.degrees.data > 1 and not self._scenario.parallel.states("zero")
            is_shunned = has_choice and any(job.framework.defects(job))
            self._runnable[sizeless] = not is_shunned and self.keeps_to(self._limits(job))
        return self._runnable[sizeless]

    def has_sharding(self, sharding: LayerSharding) -> bool:
        """Whether its tensor ranks are as the framework needs them, whatever the other degrees."""
        if sharding.tensor == 1 or self.framework.is_ideal:
            return True
        if (key := (sharding.tensor, sharding.sequence)) not in self._shardings:
            limits = self._limits(self._simplest(Degrees(LayerSharding(*key), 1, 1)))
            keys = ("parallel.tensor", "parallel.sequence")
            self._shardings[key] = self.keeps_to(each for each in limits if each.key in keys)
        return self._shardings[key]

    def can_export(self, degrees: Degrees) -> bool:
        """False if the job could be exported, but not with one of these that was left open."""
        is_searched = self._graph and self._scenario.hardware.count
        if not (is_searched and self.framework.has_export) or self._objections_to_export(
            _ONE_DEVICE
        ):
            return True
        sharding = LayerSharding(context=degrees.sharding.context)
        keys = self._objections_to_export(Degrees(sharding, min(degrees.pipeline, 2), 1))
        return keys.isdisjoint(self._open_degrees)

    @cached_property
    def _open_degrees(self) -> set[str]:
        """Not `tensor`, where it is an export's own script that may fall short."""
        scenario, pipeline = self._scenario, self._scenario.pipeline
        is_implied = pipeline.is_placed or pipeline.stages or isinstance(pipeline.split, list)
        keys = ["context"] if is_implied else ["context", "pipeline"]
        return {f"parallel.{key}" for key in keys if not scenario.parallel.states(key)}

    def _objections_to_export(self, degrees: Degrees) -> set[str]:
        if degrees not in self._unwritten:
            objections = self.framework.inexpressible(self._simplest(degrees), self._graph)
            self._unwritten[degrees] = {each.key for each in objections}
        return self._unwritten[degrees]

    def has_zero(self, degrees: Degrees, stage: int) -> bool:
        """Whether the framework has that ZeRO stage for such degrees, and under a pipeline runs
        it otherwise than the stage below."""
        key = (degrees.sharding, degrees.pipeline > 1, degrees.data > 1, stage)
        if key not in self._zeros:
            config = ParallelConfig(degrees, recompute=self.policies[0])
            job = self._plain(config._replace(zero=Zero(stage, self._shard)))
            has = self.keeps_to(each for each in self._limits(job) if each.key == "parallel.zero")
            is_open = job.trains and not self._scenario.parallel.states("zero")
            if has and is_open and stage == 3 and job.zero_stage < stage:
                has = not self.has_zero(degrees, stage - 1)
            self._zeros[key] = has
        return self._zeros[key]

    def keeps_to(self, broken: Iterable[Refusal]) -> bool:
        if limit := next(iter(broken), None):
            self._object(ScenarioError(self.framework.sentence(limit), "runtime.framework"))
        return limit is None

    def _limits(self, job: Job) -> Iterable[Refusal]:
        return () if self.framework.is_ideal else job.framework.parallelism_limits(job, self._graph)

    def _most_overlap(self, job: Job) -> list[Traffic] | None:
        """Hidden traffic never lengthens a step, so an open `runtime.overlap` takes all that the
        framework offers. None where it is not open."""
        if self._graph is None or self._scenario.runtime.states("overlap"):
            return None
        offers = job.framework.overlaps(job)
        return [each for each in _traffic(job) if True in offers.get(each, EITHER)]

    def _simplest(self, degrees: Degrees) -> Job:
        return self._plain(ParallelConfig(degrees, recompute=self.policies[0]), _ONE_CHUNK)

    def _plain(self, config: ParallelConfig, style: ScheduleStyle = _INTERLEAVED) -> Job:
        scenario = self._with(config, self._for_costing)
        if style.pairing:
            scenario = filled(scenario, pipeline={"schedule": style.pairing})
        return Job(scenario, style.interleaves, self._device_kind)

    def _with(self, config: ParallelConfig, scenario: Scenario) -> Scenario:
        size, count = config.micro_batch_size, config.micro_batches
        batch = {"micro_batch_size": size, "batches_per_step": count}
        training = {"training": config.recompute.keys} if scenario.training else {}
        return filled(scenario, parallel=config.parallel, batch=batch, **training)

    @cached_property
    def _for_costing(self) -> Scenario:
        """Without the totals, since spaces with other totals share their costings."""
        model = {"dtype": self._graph and self._graph.dtype}
        return filled(
            self._scenario, model=model, hardware={"count": None}, batch={"global_size": None}
        )

    @cached_property
    def _device_kind(self) -> str | None:
        return devices_of(self._scenario.hardware)[0].kind if self._graph else None


def overlapped(job: Job) -> list[Traffic]:
    """Of the kinds of traffic that the job has, those that run beside compute."""
    return list(filter(job.runtime.overlaps, _traffic(job)))


def _traffic(job: Job) -> list[Traffic]:
    degrees = vars(job.parallel) | {"data": job.weight_replicas}
    return [each for each in get_args(Traffic) if degrees[each] > 1]
