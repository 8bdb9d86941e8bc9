"""The options for the `parallel` section and the micro-batch size."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import product
from math import gcd, lcm

from pipesim import limits
from pipesim.errors import ScenarioError
from pipesim.frameworks.base import Framework
from pipesim.hardware.cluster import devices_of
from pipesim.model.divisors import divisors
from pipesim.model.graph import Graph
from pipesim.parallel.context import check_exchange
from pipesim.parallel.mesh import Mesh
from pipesim.parallel.shard import shard
from pipesim.scenario import Scenario
from pipesim.search.plan.candidates import Degrees, LayerSharding, Zero
from pipesim.search.plan.space.schedules import ScheduleOptions

_EVENLY_LOADED = 8
"""Experts on one rank: with so many, a router's favourites even out."""


class DegreeOptions:
    """Degrees may make fewer devices than `hardware.count`. Without one, they stay as stated."""

    def __init__(
        self,
        scenario: Scenario,
        graph: Graph | None,
        framework: Framework,
        schedules: ScheduleOptions,
        objection: Callable[[ScenarioError], None],
    ):
        self._scenario, self._parallel, self._graph = scenario, scenario.parallel, graph
        self._framework, self._schedules, self._object = framework, schedules, objection
        self._count = scenario.hardware.count
        self._shardable: dict[LayerSharding, bool] = {}
        self._batches: dict[int, list[tuple[int, int]]] = {}

    @cached_property
    def shardings(self) -> list[LayerSharding]:
        """Simplest first. Not all of them pass `can_shard`, which is slower."""
        graph, count = self._graph, self._count or 1
        sizes = graph.transformer if graph and graph.is_shardable else None
        seq = self._scenario.batch.seq or 1
        experts = sizes.experts if sizes and graph and graph.expert_weights else None
        experts = experts if self._framework.has_axis("expert") else None
        shares_tokens = sizes and self._framework.has_axis("context")
        tensors = self._open("tensor", divisors(sizes.heads) if sizes else [1])
        contexts = self._open("context", divisors(max(1, seq // 2)) if shares_tokens else [1])
        spreads = self._open("expert", divisors(experts or 1))
        widths = self._open("expert_tensor", self._expert_widths() if experts else [1])
        pairs = [
            each
            for each in product(spreads, widths)
            if not self._spreads_better(experts or 1, *each)
        ]
        shardings = [
            LayerSharding(tensor, sequence, context, expert, width)
            for tensor, context, (expert, width) in product(tensors, contexts, pairs)
            for sequence in self._sequences(tensor)
            if self._count is None or lcm(tensor * context, expert * width) <= count
        ]
        if not shardings:
            self._object_to_count()
        return shardings

    def can_shard(self, sharding: LayerSharding) -> bool:
        dense = sharding._replace(expert=1, expert_tensor=1)
        parts = (
            dense._replace(context=1),
            LayerSharding(expert=sharding.expert, expert_tensor=sharding.expert_tensor),
            dense,
        )
        return all(map(self._divides_the_model, parts))

    def around(self, sharding: LayerSharding) -> list[Degrees]:
        """The pipeline and data degrees that go with it. Some pipelines may have no schedule."""
        room = self._count // sharding.ranks if self._count else limits.DEVICES
        replicas = [each for each in self._replicas if self._has_groups(sharding, each)]
        found = [
            Degrees(sharding, pipeline, data)
            for data in replicas
            for pipeline in self._pipelines
            if pipeline * data <= room
        ]
        if replicas and not found:
            self._object_to_count()
        return found

    def batches(self, degrees: Degrees) -> list[tuple[int, int]]:
        """Micro-batch sizes, ascending, with their counts. All make a step of the same samples."""
        context = self._avoidable_context(degrees.sharding)
        return [each for each in self._batches_on(degrees.data) if gcd(each[0], context) == 1]

    @cached_property
    def samples_per_device(self) -> float:
        """In a step, if all devices work. 0 without a count of them."""
        if not (self._count and self._replicas):
            return 0.0
        size, count = self._batches_on(data := self._replicas[0])[0]
        return size * count * self._scenario.batch.rounds * data / self._count

    def common_size(self, sharding: LayerSharding) -> int:
        """A multiple of every micro-batch size that the sharding is tried with."""
        batch, context = self._scenario.batch, self._avoidable_context(sharding)
        if batch.global_size is None or batch.states("micro_batch_size"):
            return batch.micro_batch_size
        return max(each for each in divisors(batch.global_size) if gcd(each, context) == 1)

    def zeros_by_stage(self, degrees: Degrees) -> dict[int, list[Zero]]:
        """Each list has the largest group first."""
        parallel, (sharding, _, data) = self._parallel, degrees
        stages: Sequence[int] = (0, 1, 2, 3) if self._scenario.trains else (0, 3)
        has_replicas = data * sharding.context > 1 or 1 < sharding.expert_ranks < sharding.ranks
        if parallel.states("zero") or not has_replicas or self._graph is None:
            stages = [parallel.zero]
        elif parallel.shard:  # a group's size asks for ZeRO
            stages = stages[1:]
        is_open = any(stages) and not parallel.shard and self._framework.has_axis("shard")
        groups = [parallel.shard, *(self._hybrid_groups(sharding, data) if is_open else ())]
        return {n: [Zero(n, size) for size in (groups if n else groups[:1])] for n in stages}

    def _expert_widths(self) -> Iterator[int]:
        wider = range(2, self._node + 1)
        yield 1
        yield from (n for n in wider if self._divides_the_model(LayerSharding(expert_tensor=n)))

    def _spreads_better(self, experts: int, spread: int, width: int) -> bool:
        """Splitting an expert only adds traffic while the same ranks could take whole ones."""
        if width == 1 or any(map(self._parallel.states, ("expert", "expert_tensor"))):
            return False
        each, rest = divmod(experts, spread * width)
        return not rest and each >= _EVENLY_LOADED

    def _hybrid_groups(self, sharding: LayerSharding, data: int) -> Iterator[int]:
        """HSDP exists to spare the network, so its groups are whole nodes."""
        for size in divisors(data)[-2::-1]:
            devices = size * sharding.ranks
            if devices % lcm(self._node, sharding.expert_ranks) == 0 and devices > sharding.tensor:
                yield size

    def _avoidable_context(self, sharding: LayerSharding) -> int:
        """Two context ranks with two samples do what two replicas with one each do, and talk more.
        So where the replicas are free, the micro-batch shares no factor with this."""
        parallel, batch = self._parallel, self._scenario.batch
        is_pinned = any(map(parallel.states, ("context", "data", "shard")))
        is_pinned |= batch.global_size is None or batch.states("micro_batch_size")
        return 1 if is_pinned else sharding.context

    def _open(self, key: str, options: Iterable[int]) -> list[int]:
        if self._count is None or self._parallel.states(key):
            return [getattr(self._parallel, key)]
        return [each for each in options if each <= self._count]

    def _sequences(self, tensor: int) -> Sequence[bool]:
        is_open = self._framework.has_axis("sequence") and not self._parallel.states("sequence")
        return [False, True] if is_open and tensor > 1 else [self._parallel.sequence]

    @cached_property
    def _node(self) -> int:
        hardware = self._scenario.hardware
        return hardware.devices_per_node or devices_of(hardware)[0].devices_per_node

    @cached_property
    def _pipelines(self) -> Sequence[int]:
        if self._count is None or self._graph is None:
            return [1 + max(map(max, self._schedules.as_it_stands))]
        if self._parallel.pipeline:
            return [self._parallel.pipeline]
        return range(1, min(self._count, self._schedules.most_stages, limits.PIPELINE_RANKS) + 1)

    @cached_property
    def _replicas(self) -> list[int]:
        """Most first."""
        parallel, size = self._parallel, self._scenario.batch.global_size
        if parallel.data or self._count is None:
            options = [parallel.data or 1]
        elif size is None:
            options = [self._fewest_replicas(self._count)]
        else:
            options = [each for each in divisors(size)[::-1] if each <= self._count]
        return [each for each in options if self._batches_on(each)]

    def _fewest_replicas(self, count: int) -> int:
        """That fill the devices. Without a global size, more would make a larger step."""
        context = self._parallel.context
        filling = (
            count // (sharding.ranks * pipeline)
            for sharding in self.shardings
            if sharding.context == context
            for pipeline in self._pipelines
            if count % (sharding.ranks * pipeline) == 0
            and self._has_groups(sharding, count // (sharding.ranks * pipeline))
            and self._schedules.possible(pipeline)
            and self.can_shard(sharding)
        )
        return min(filling, default=self._parallel.shard or 1)

    def _has_groups(self, sharding: LayerSharding, data: int) -> bool:
        """Whether the ZeRO groups and the expert groups can be made of these replicas."""
        group = self._parallel.shard or data
        if data % group == 0 and sharding.ranks * group % sharding.expert_ranks == 0:
            return True
        stated = ("shard", "expert", "expert_tensor")
        if any(map(self._parallel.states, stated)):
            try:
                Mesh.of(self._parallel.model_copy(update=sharding._asdict() | {"data": data}))
            except ScenarioError as error:
                self._object_if_stated(error)
        return False

    def _divides_the_model(self, sharding: LayerSharding) -> bool:
        if sharding not in self._shardable:
            tp, sequence, cp, ep, etp = sharding
            self._shardable[sharding] = True
            try:
                if self._graph:
                    mesh = Mesh(sequence_parallel=sequence, tp=tp, cp=cp, ep=ep, etp=etp)
                    local = shard(self._graph, mesh).local
                    check_exchange(local, self._scenario.runtime.context_exchange)
            except ScenarioError as error:
                self._shardable[sharding] = False
                self._object_if_stated(error, "sequence" if sequence else None)
        return self._shardable[sharding]

    def _batches_on(self, data: int) -> list[tuple[int, int]]:
        if data not in self._batches:
            self._batches[data] = self._list_batches(data)
        return self._batches[data]

    def _list_batches(self, data: int) -> list[tuple[int, int]]:
        batch, written = self._scenario.batch, self._schedules.written
        count = batch.batches_per_step or (written and written.micro_batches)
        if batch.global_size is None:
            if not count:
                raise ScenarioError("needs `global_size` or `batches_per_step`. Add one.", "batch")
            return [(batch.micro_batch_size, count)]
        share, rest = divmod(batch.global_size, data * batch.rounds)
        is_fixed = batch.states("micro_batch_size") or self._graph is None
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
            self._object(ScenarioError(message, "batch.global_size"))
        return batches

    def _object_if_stated(self, error: ScenarioError, key: str | None = None) -> None:
        keys = filter(None, (key, error.key.removeprefix("parallel.")))
        if any(map(self._parallel.states, keys)):
            self._object(error)

    def _object_to_count(self) -> None:
        message = f"is {self._count}, fewer than the stated degrees take. Raise it, or lower them."
        self._object(ScenarioError(message, "hardware.count"))
