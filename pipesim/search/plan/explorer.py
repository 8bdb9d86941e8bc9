"""All that has been worked out for one model, and the search among one candidate's splits.

That search is a pure function of its arguments, so it does not matter which process runs it.
"""

from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple, Self
from uuid import uuid4

import numpy as np

from pipesim.cost.layers import Memo
from pipesim.hardware.cluster import devices_of
from pipesim.model.graph import Graph
from pipesim.model.sources import build_graph
from pipesim.ops.tensors import Array
from pipesim.partition.split import layer_factors
from pipesim.scenario import Scenario
from pipesim.search.plan.bounds.all_splits import AllSplits
from pipesim.search.plan.bounds.any_schedule import Machine
from pipesim.search.plan.bounds.cost_table import CostTable
from pipesim.search.plan.bounds.digest import WHOLE, Digest
from pipesim.search.plan.bounds.floors import Floors, StateFloors
from pipesim.search.plan.bounds.links import Links
from pipesim.search.plan.bounds.longest_path import ScheduleAnalysis
from pipesim.search.plan.bounds.outline import Outline
from pipesim.search.plan.bounds.splits import SplitBounds
from pipesim.search.plan.bounds.tables import FloorTable
from pipesim.search.plan.candidates import (
    Candidate,
    ParallelConfig,
    RecomputeChoice,
    ScheduleChoice,
    ScheduleStyle,
    Zero,
)
from pipesim.search.plan.recomputes import recomputes
from pipesim.search.plan.space import Space
from pipesim.search.plan.split_search import SplitSearch
from pipesim.search.plan.trials import Expansion
from pipesim.simulation.layout import cost_layers
from pipesim.simulation.resolve import filled

_NEAR = 1.03
"""A candidate with too many splits to list is searched if its first guess is this near the best."""


class Leaf(NamedTuple):
    """A candidate that may yet be the best."""

    candidate: Candidate
    bound_s: float
    """On all its splits."""
    heuristic_s: float
    """An estimate of its best step, from its first guesses."""
    is_probed: bool = False


class Explorer:
    def __init__(self, scenario: Scenario, margin: float = 0.0):
        """`margin` is how much larger than estimated a peak may turn out, and still fit."""
        self.space, self.margin, self._token = Space(scenario), margin, uuid4()
        self._graph = cache(self._build_graph)
        self._links = cache(self._build_links)
        self._table = lru_cache(128)(self._build_table)
        self.analysis = lru_cache(1024)(self._build_analysis)
        self._memo = Memo()
        if graph := self.space.graph:
            factors = layer_factors(scenario.variation)
            self.digest = Digest(graph, Outline(graph, factors), factors)
            self.floors = Floors(self.space, self.digest, self._graph)

    def __reduce__(self) -> tuple[Any, ...]:
        return _explorer_here, (self._token, _Unhashed(self.space.scenario), self.margin)

    def changed(self, scenario: Scenario | None = None, margin: float | None = None) -> Self:
        """For another margin, or other layouts of the same model. It shares all costings."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _token=uuid4())
        if scenario:
            other.space = Space(scenario, self.space.graph)
            vars(other).pop("recomputes", None)
        other.margin = self.margin if margin is None else margin
        return other

    @cached_property
    def recomputes(self) -> list[RecomputeChoice]:
        first = self.space.first

        def whole_model(recompute: RecomputeChoice) -> Array | None:
            assert first
            sharding = first.config.degrees.sharding
            passes = self.floors.passes(sharding, recompute, first.config.micro_batch_size)
            return None if passes is None else self.digest.parts(passes[:, 0])[:, WHOLE]

        return recomputes(self.space, whole_model) if first else self.space.jobs.policies

    def machine(self, ranks: int) -> Machine:
        scenario = self.space.scenario
        capacities = [each.capacity_bytes for each in devices_of(scenario.hardware, ranks)]
        slowdown = [scenario.variation.slow_devices.get(rank, 1.0) for rank in range(ranks)]
        return Machine(np.array(capacities) / (1 + self.margin), np.array(slowdown))

    def passes(self, config: ParallelConfig) -> Array | None:
        """As `Floors.passes`. The number of micro-batches matters only to sparse inputs."""
        sharding, size = config.degrees.sharding, config.micro_batch_size
        return self.floors.passes(sharding, config.recompute, size, self._batches(config))

    def floor_table(
        self, config: ParallelConfig, state: StateFloors, style: ScheduleStyle
    ) -> FloorTable:
        passes, job = self.passes(config), self.space.jobs.of(config, style)
        assert passes is not None
        sending = config._replace(recompute=self.space.jobs.policies[0], zero=Zero())
        links = self._links(sending, style)
        buffers = self.floors.buffers[config.degrees.sharding, config.micro_batch_size]
        return FloorTable(self.digest, passes, state, buffers, links, job)

    def lines(self, candidate: Candidate, floors: FloorTable | None = None) -> AllSplits:
        """Its bounds: from those floors alone, or else with the exact table."""
        config, choice = candidate
        style = self.space.jobs.style(choice)
        table = floors or self._table(config, style)
        if floors is None:
            state = self.floors.state(config.degrees, config.zero)
            floors = self.floor_table(config, state, style)
        analysis = self.analysis(choice, config.micro_batches, table.hides_dispatch)
        return AllSplits(
            SplitBounds(table, analysis, self.machine(config.degrees.pipeline)), floors
        )

    def expand(self, leaf: Leaf, cutoff_s: float) -> Expansion:
        """A likely leaf first has only its guesses simulated. It then goes back in the queue, and
        its other splits are searched when it comes up again."""
        space, candidate = self.space, leaf.candidate
        if not self.has_splits:
            found, ranks = Expansion(), candidate.config.degrees.pipeline
            found.simulate(space, candidate, None, self.machine(ranks) if space.graph else None)
            return found
        lines = self.lines(candidate)
        search = SplitSearch(space, candidate, lines, cutoff_s)
        is_likely = leaf.heuristic_s <= _NEAR * cutoff_s
        if space.scenario.pipeline.split == "balanced":
            found = search.balanced(leaf.bound_s, may_pass_over=not is_likely)
        elif is_likely and not (leaf.is_probed or search.has_one_split):
            found = search.probe()
        else:
            found = search.search(leaf.bound_s, may_pass_over=not is_likely)
        found.work += 2 + lines.bounds.work
        return found

    @property
    def has_splits(self) -> bool:
        """Whether stages are runs of blocks. Otherwise a candidate has only one layout."""
        return bool(self.space.graph) and not self.space.scenario.pipeline.stages

    @property
    def is_dense(self) -> bool:
        """Whether its graph is known to depend on nothing but the micro-batch size, and to grow."""
        graph = self.space.graph
        return bool(graph and (graph.transformer or graph.traced))

    def _batches(self, config: ParallelConfig) -> int:
        return 1 if self.is_dense else config.micro_batches

    def _build_graph(self, size: int, micro_batches: int) -> Graph:
        batch = {"micro_batch_size": size, "batches_per_step": micro_batches}
        return build_graph(filled(self.space.scenario, batch=batch))

    def _build_links(self, config: ParallelConfig, style: ScheduleStyle) -> Links:
        job = self.space.jobs.of(config, style)
        return self.floors.links(job, config.micro_batch_size, self._batches(config))

    def _build_table(self, config: ParallelConfig, style: ScheduleStyle) -> CostTable:
        graph = self._graph(config.micro_batch_size, self._batches(config))
        memo = self._memo if self.is_dense else None  # only its few kinds of layer recur
        costs = cost_layers(self.space.jobs.of(config, style), graph, memo)
        return CostTable(costs, self.digest.outline)

    def _build_analysis(
        self, choice: ScheduleChoice, micro_batches: int, pairs: bool
    ) -> ScheduleAnalysis:
        scenario, is_chain = self.space.scenario, self.digest.outline.is_chain
        trains, rounds = scenario.trains, scenario.batch.rounds
        return ScheduleAnalysis(choice, micro_batches, trains, is_chain, rounds, pairs)


@dataclass(frozen=True)
class _Unhashed:
    scenario: Scenario = field(compare=False)


@lru_cache(1)
def _explorer_here(token: object, given: _Unhashed, margin: float) -> Explorer:
    """A worker keeps one explorer, with all that it has worked out, for a plan's many tasks."""
    return Explorer(given.scenario, margin)
