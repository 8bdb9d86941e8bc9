"""What `plan` chooses among: every way to fill in the keys that a scenario leaves open."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, product
from math import gcd, prod
from typing import Any

from pipesim import limits
from pipesim.errors import ScenarioError
from pipesim.frameworks import FRAMEWORKS
from pipesim.frameworks.base import Framework, Refusal, Ties
from pipesim.hardware.cluster import devices_of
from pipesim.job import Job
from pipesim.model.divisors import divisors, require_divisor
from pipesim.model.graph import Graph
from pipesim.model.sources import build_graph
from pipesim.parallel.context import check_exchange
from pipesim.parallel.expert import check_experts
from pipesim.parallel.mesh import Mesh
from pipesim.parallel.shard import shard
from pipesim.partition.split import even_counts, unit_positions
from pipesim.scenario import Scenario
from pipesim.schedule.catalogue import SCHEDULES, Entry, entry_for, folded
from pipesim.schedule.csv_format import WrittenSchedule, written_schedule
from pipesim.search.plan.candidates import (
    DEGREE_KEYS,
    MODEL_AXES,
    Candidate,
    Degrees,
    ParallelConfig,
    ScheduleChoice,
)
from pipesim.simulation.resolve import complete

_MOST_UNEVEN_CHUNKS = 8
"""Past this, only chunk counts that divide the blocks evenly are tried."""


class Space:
    def __init__(self, scenario: Scenario, graph: Graph | None = None):
        if graph is None and not scenario.model.costs:
            graph = build_graph(scenario.updated(batch={"batches_per_step": 1}))
        self.graph = graph
        """For its structure. None for profiled costs."""
        self.scenario = scenario.model_copy(update={"sweep": None})
        self.objections: list[ScenarioError] = []
        """Why choices were left out, for when none remains."""
        self._choices: dict[object, list[ScheduleChoice]] = {}
        self._shardable: dict[object, bool] = {}
        self._runnable: dict[object, bool] = {}
        self._possible_choices: dict[int, list[ScheduleChoice]] = {}

    @cached_property
    def written(self) -> WrittenSchedule | None:
        return written_schedule(self.scenario.pipeline)

    @cached_property
    def configs(self) -> list[ParallelConfig]:
        return [
            ParallelConfig(degrees, size, count, *options)
            for degrees in self._degrees()
            for size, count in self._batches(degrees[-1])
            for options in product(
                self._zeros(degrees[-1]),
                self._sequences(degrees[1:-1]),
                self._recomputes(),
                self._experts(degrees),
            )
        ]

    def choices(self, config: ParallelConfig) -> list[ScheduleChoice]:
        """Those that the scenario allows and its framework can run."""
        if not self._runs(config):
            return []
        key = (config.pipeline, config.micro_batches, config.zero, config.data > 1)
        if key not in self._choices:
            job, possible = self.job_of(config), self._possible(config.pipeline)
            jobs = (replace(job, interleaves=False), job)
            allowed = [
                each
                for each in possible
                if self._allows(jobs[len(each.placement) > config.pipeline], each)
            ]
            # On one device, every schedule takes as long as the first, which holds the least.
            self._choices[key] = allowed[:1] if config.pipeline == 1 else allowed
        return self._choices[key]

    def job_of(self, config: ParallelConfig) -> Job:
        """Enough of a job to cost layers with. No schedule has cheaper transfers."""
        return Job(self._configured(config, self._for_costing), True, self._device_kind)

    @cached_property
    def _for_costing(self) -> Scenario:
        """Without the count of devices, since spaces with other counts share their costings."""
        dtype = self.graph and self.graph.dtype
        return self.scenario.updated(model={"dtype": dtype}, hardware={"count": None})

    @cached_property
    def _device_kind(self) -> str | None:
        return devices_of(self.scenario.hardware)[0].kind if self.graph else None

    def scenario_of(self, candidate: Candidate, split: Sequence[int] | None) -> Scenario:
        keys = candidate.choice.keys | ({"split": list(split)} if split else {})
        return self._configured(candidate.config, self.scenario).updated(pipeline=keys)

    def even_split(self, choice: ScheduleChoice) -> tuple[int, ...] | None:
        return tuple(even_counts(self.graph, len(choice.placement))) if self.graph else None

    def _configured(self, config: ParallelConfig, scenario: Scenario) -> Scenario:
        return scenario.updated(
            parallel=config.parallel,
            batch={
                "micro_batch_size": config.micro_batch_size,
                "batches_per_step": config.micro_batches,
            },
            **({"training": {"recompute": config.recompute}} if scenario.training else {}),
        )

    @cached_property
    def _units(self) -> int:
        return len(unit_positions(self.graph)) if self.graph else 0

    @cached_property
    def _most_stages(self) -> int:
        """What comes before the blocks, and what comes after, can each have a stage."""
        layers = self.graph.layers if self.graph else ()
        if self.scenario.pipeline.stages or self._units == len(layers):
            return len(layers)
        return self._units + sum(not layer.is_block for layer in (layers[0], layers[-1]))

    @cached_property
    def _as_it_stands(self) -> tuple[tuple[int, ...], ...]:
        """The placement that `estimate` would use."""
        return tuple(complete(self._one_replica(None), self.written)[1])

    def _one_replica(self, pipeline: int | None) -> Scenario:
        """The scenario without the keys that do not bear on where its stages are."""
        return self.scenario.updated(
            parallel={"pipeline": pipeline or self.scenario.parallel.pipeline, "data": 1},
            batch={"global_size": None, "batches_per_step": 1},
            hardware={"count": None},
        )

    def _degrees(self) -> list[Degrees]:
        """Without a count of devices, there is nothing to share out."""
        parallel, count = self.scenario.parallel, self.scenario.hardware.count
        stated = [getattr(parallel, axis.key) for axis in MODEL_AXES]
        if count is None:
            return [(1 + max(map(max, self._as_it_stands)), *stated, parallel.data or 1)]
        pipelines = [parallel.pipeline] if parallel.pipeline else divisors(count)
        if self.graph is None:
            pipelines = [1 + max(map(max, self._as_it_stands))]
        is_open = self.graph and self.graph.is_shardable
        options = [
            divisors(count)
            if is_open and axis.key == "tensor" and not parallel.states(axis.key)
            else [degree]
            for axis, degree in zip(MODEL_AXES, stated, strict=True)
        ]
        degrees = [
            (*replica, count // prod(replica))
            for replica in product(pipelines, *options)
            if count % prod(replica) == 0
            and parallel.data in (None, count // prod(replica))
            and self._possible(replica[0])
            and self._has_groups(replica, count // prod(replica))
            and self._can_shard(replica[1:])
        ]
        if not degrees:
            try:
                require_divisor(parallel.context, count, "hardware.count", "parallel.context")
            except ScenarioError as error:
                self.objections.append(error)
            message = f"no {' x '.join(DEGREE_KEYS)} that the other keys allow makes {count}."
            self.objections.append(ScenarioError(message, "hardware.count"))
        if self.scenario.batch.global_size is None:  # more replicas would make a larger step
            fewest = min((each[-1] for each in degrees), default=0)
            return [each for each in degrees if each[-1] == fewest]
        return degrees

    def _has_groups(self, replica: Degrees, data: int) -> bool:
        """Whether the stated ZeRO groups and expert groups can be made of these devices."""
        parallel = self.scenario.parallel
        degrees = dict(zip(DEGREE_KEYS, (*replica, data), strict=True))
        try:
            mesh = Mesh.of(parallel.model_copy(update=degrees))
            if self.graph:
                check_experts(self.graph, mesh)
        except ScenarioError as error:
            self.objections.append(error)
            return False
        return True

    def _experts(self, degrees: Degrees) -> list[int]:
        """Each degree that divides the experts and the devices that can share them."""
        parallel, hardware, graph = self.scenario.parallel, self.scenario.hardware, self.graph
        experts = graph and graph.expert_weights and graph.transformer and graph.transformer.experts
        if parallel.states("expert") or not (experts and hardware.count):
            return [parallel.expert]
        # Tensor ranks across nodes are seldom fast, and each choice has to be costed.
        if not parallel.states("tensor") and degrees[1] > self._devices_per_node:
            return [1]
        devices = prod(degrees[1:-1]) * (parallel.shard or degrees[-1]) // parallel.expert_tensor
        return divisors(gcd(experts, devices))

    @cached_property
    def _devices_per_node(self) -> int:
        hardware = self.scenario.hardware
        return hardware.devices_per_node or devices_of(hardware)[0].devices_per_node

    def _can_shard(self, model_degrees: Degrees, sequence: bool = False) -> bool:
        if (key := (model_degrees, sequence)) not in self._shardable:
            sizes = {axis.name: n for axis, n in zip(MODEL_AXES, model_degrees, strict=True)}
            self._shardable[key] = True
            try:
                if self.graph and self.graph.is_shardable:
                    local = shard(self.graph, Mesh(sequence_parallel=sequence, **sizes)).local
                    check_exchange(local, self.scenario.runtime.context_exchange)
            except ScenarioError as error:
                self._shardable[key] = False
                asked = "sequence" if sequence else error.key.removeprefix("parallel.")
                if self.scenario.parallel.states(asked):
                    self.objections.append(error)
        return self._shardable[key]

    def _batches(self, data: int) -> list[tuple[int, int]]:
        """Micro-batch sizes and counts. All make a step of the same samples."""
        batch = self.scenario.batch
        count = batch.batches_per_step or (self.written and self.written.micro_batches)
        if batch.global_size is None:
            if not count:
                raise ScenarioError("needs `global_size` or `batches_per_step`. Add one.", "batch")
            return [(batch.micro_batch_size, count)]
        share, rest = divmod(batch.global_size, data * batch.rounds)
        is_fixed = batch.states("micro_batch_size") or self.graph is None
        batches = [
            (size, share // size)
            for size in ([batch.micro_batch_size] if is_fixed else divisors(share))
            if not (rest or share % size) and count in (None, share // size)
        ]
        if not batches:
            rounds = f", in {batch.rounds} rounds" * (batch.rounds > 1)
            unit = data * batch.rounds * (count or 1) * (batch.micro_batch_size if is_fixed else 1)
            fitting = unit if count and is_fixed else -(-batch.global_size // unit) * unit
            message = (
                f"does not divide into whole micro-batches on {data} replicas{rounds}, "
                f"as {fitting} would."
            )
            self.objections.append(ScenarioError(message, "batch.global_size"))
        return batches

    def _zeros(self, data: int) -> Sequence[int]:
        parallel = self.scenario.parallel
        if parallel.states("zero") or data * parallel.context == 1 or self.graph is None:
            return [parallel.zero]
        stages = (0, 1, 2, 3) if self.scenario.trains else (0, 3)
        return stages[1:] if parallel.shard else stages  # a group's size asks for ZeRO

    def _sequences(self, model_degrees: Degrees) -> Sequence[bool]:
        parallel = self.scenario.parallel
        is_fixed = (
            parallel.states("sequence") or model_degrees[DEGREE_KEYS.index("tensor") - 1] == 1
        )
        options = [parallel.sequence] if is_fixed else [False, True]
        return [each for each in options if not each or self._can_shard(model_degrees, each)]

    def _recomputes(self) -> Sequence[str]:
        training = self.scenario.training
        if training is None or self.graph is None:
            return ["none"]
        if training.states("recompute"):
            return [training.recompute]
        return ("none", "selective", "full")

    def _possible(self, devices: int) -> list[ScheduleChoice]:
        """The schedule choices that agree with what the scenario states."""
        if devices not in self._possible_choices:
            choices = (self._choice(devices, keys) for keys in self._pipeline_keys(devices))
            unique = {
                (choice.schedule, choice.placement): choice for choice in [*choices][::-1] if choice
            }
            self._possible_choices[devices] = sorted(unique.values(), key=ScheduleChoice.complexity)
        return self._possible_choices[devices]

    def _pipeline_keys(self, devices: int) -> Iterator[dict[str, Any]]:
        """Keys for the `pipeline` section."""
        pipeline, trains = self.scenario.pipeline, self.scenario.trains
        names: Sequence[Any] = [pipeline.schedule]
        if not pipeline.states("schedule"):
            # One that does not flush trains to other weights than one device does, and one that
            # is searched is a search of its own, so those run only where they are named.
            usual = (each for each in SCHEDULES.values() if each.flushes and not each.is_searched)
            names = [each.name for each in usual if trains or each.differs_in_inference]
        for name in names:
            yield {"schedule": name}
            if pipeline.is_placed or self.written:
                continue
            entry = SCHEDULES[name]
            if not (pipeline.chunks or entry.fixed_chunks):
                yield from ({"schedule": name, "chunks": n} for n in self._chunks(entry, devices))
            # Both bring the last stage back to the first device, so that a tie needs no copy.
            if entry.chunks == 1 and devices > 1 and (self._has_ties or entry.is_searched):
                yield {"schedule": name, "placement": [*range(devices), 0]}
                yield {"schedule": name, "placement": [each for (each,) in folded(devices, 2)]}

    def _chunks(self, entry: Entry, devices: int) -> list[int]:
        if self.graph is None:
            return [len(self._as_it_stands) // devices]
        if entry.chunks == 1:
            # Whoever names a schedule of one stage on each device means that.
            is_named = self.scenario.pipeline.states("schedule")
            return [] if is_named and not entry.is_searched else [2]
        # Only where a schedule is data is one chunk a way to run it.
        first = 1 if self._framework.loads_schedules else 2
        return [
            count
            for count in range(first, (self._units + 2) // devices + 1)
            if count <= _MOST_UNEVEN_CHUNKS or self._units % (devices * count) == 0
        ]

    @cached_property
    def _framework(self) -> Framework:
        return FRAMEWORKS[self.scenario.runtime.framework].on(self._device_kind)

    @cached_property
    def _has_ties(self) -> bool:
        return bool(self.graph and any(len(users) > 1 for users in self.graph.users.values()))

    def _choice(self, devices: int, keys: dict[str, Any]) -> ScheduleChoice | None:
        entry = entry_for(keys["schedule"])
        try:
            if devices > limits.PIPELINE_RANKS:
                return None
            scenario = self._one_replica(devices).updated(pipeline=keys)
            _, placement = complete(scenario, self.written)
            if entry.generate and (scenario.pipeline.placement or scenario.pipeline.stages):
                entry.generate(placement, 1, scenario.trains)  # it may need another
        except ScenarioError as error:
            self.objections.append(error)
            return None
        if self.graph is None and len(placement) != len(self._as_it_stands):
            return None  # the times are for each stage, so more stages would be another model
        if self.graph and len(placement) > self._most_stages:
            message = f"{len(placement)} stages are more than the model's layers can fill."
            self.objections.append(ScenarioError(message, "parallel.pipeline"))
            return None
        # Left to itself, `auto` might place the stages otherwise than the bounds assume.
        is_pinned = entry.is_searched and not scenario.pipeline.stages
        return ScheduleChoice(entry.name, tuple(placement), is_pinned or "placement" in keys)

    def _allows(self, job: Job, choice: ScheduleChoice) -> bool:
        if 3 * len(choice.placement) * job.micro_batches > limits.ACTIONS:
            message = f"makes more than {limits.ACTIONS:,} actions. Use fewer micro-batches."
            self.objections.append(ScenarioError(message, "batch"))
            return False
        if max(job.variation.slow_devices, default=0) >= job.pipeline_ranks:
            message = f"names a device that a pipeline of {job.pipeline_ranks} does not have."
            self.objections.append(ScenarioError(message, "variation.slow_devices"))
            return False
        if job.framework.is_ideal:
            return True
        sizes, placement = self.graph and self.graph.transformer, choice.placement
        ties = Ties()  # other models' ties depend on the split, and a trial checks them
        if sizes and sizes.tied and len(placement) > 1:
            meet = placement[0] == placement[-1]
            ties = Ties(most_holders=1 if meet else 2, share_a_device=meet)
        broken = chain(
            job.framework.schedule_limits(job, choice.entry, placement),
            job.framework.placement_limits(job, placement, ties),
        )
        return self._keeps_to(broken, job)

    def _runs(self, config: ParallelConfig) -> bool:
        sizeless = (config.degrees, config.expert, config.zero, config.sequence, config.recompute)
        if sizeless not in self._runnable:
            job = self.job_of(config)
            broken = job.framework.parallelism_limits(job, self.graph)
            has_choice = config.data > 1 and not self.scenario.parallel.states("zero")
            is_shunned = has_choice and any(job.framework.defects(job))
            self._runnable[sizeless] = not is_shunned and self._keeps_to(broken, job)
        return self._runnable[sizeless]

    def _keeps_to(self, broken: Iterable[Refusal], job: Job) -> bool:
        if limit := next(iter(broken), None):
            message = job.framework.sentence(limit)
            self.objections.append(ScenarioError(message, "runtime.framework"))
        return limit is None
