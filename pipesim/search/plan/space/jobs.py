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
    Zero,
)
from pipesim.simulation.resolve import filled

_POLICIES = ("none", "selective", "selective-op", "full")


class Jobs:
    def __init__(
        self, scenario: Scenario, graph: Graph | None, objection: Callable[[ScenarioError], None]
    ):
        self._scenario, self._graph, self._object = scenario, graph, objection
        self._shard = scenario.parallel.shard
        self._zeros: dict[object, bool] = {}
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
        job = self._plain(
            ParallelConfig(Degrees(LayerSharding(), 1, 1), recompute=recompute), False
        )
        return not any(each.key.startswith("training.recompute") for each in self._limits(job))

    def of(self, config: ParallelConfig, interleaves: bool = True) -> Job:
        """Enough of a job to cost layers with. Its batch may be any size."""
        job = self._plain(config, interleaves)
        if (overlap := self._most_overlap(job)) in (None, overlapped(job)):
            return job
        return replace(job, stated=filled(job.stated, runtime={"overlap": overlap}))

    def scenario_of(self, candidate: Candidate, split: Sequence[int] | None) -> Scenario:
        config, choice = candidate
        keys = choice.keys | ({"split": list(split)} if split else {})
        count = self._scenario.hardware.count and config.degrees.devices
        scenario = filled(self._with(config, self._scenario), hardware={"count": count})
        scenario = filled(scenario, pipeline=keys)
        job = self._plain(config, candidate.interleaves)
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
            job = self._plain(sizeless, True)
            has_choice = config.degrees.data > 1 and not self._scenario.parallel.states("zero")
            is_shunned = has_choice and any(job.framework.defects(job))
            self._runnable[sizeless] = not is_shunned and self.keeps_to(self._limits(job))
        return self._runnable[sizeless]

    def has_sharding(self, sharding: LayerSharding) -> bool:
        """Whether its tensor ranks are as the framework needs them, whatever the other degrees."""
        if sharding.tensor == 1 or self.framework.is_ideal:
            return True
        job = self._plain(
            ParallelConfig(Degrees(sharding, 1, 1), recompute=self.policies[0]), False
        )
        keys = ("parallel.tensor", "parallel.sequence")
        return self.keeps_to(each for each in self._limits(job) if each.key in keys)

    def has_zero(self, degrees: Degrees, stage: int) -> bool:
        """Whether the framework has that ZeRO stage for such degrees, and under a pipeline runs
        it otherwise than the stage below."""
        key = (degrees.sharding, degrees.pipeline > 1, degrees.data > 1, stage)
        if key not in self._zeros:
            config = ParallelConfig(degrees, recompute=self.policies[0])
            job = self._plain(config._replace(zero=Zero(stage, self._shard)), True)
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

    def _plain(self, config: ParallelConfig, interleaves: bool) -> Job:
        return Job(self._with(config, self._for_costing), interleaves, self._device_kind)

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
