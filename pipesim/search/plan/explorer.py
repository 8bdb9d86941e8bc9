"""The planner's two kinds of task: branching on a config, and expanding a candidate.

Both are pure functions of their arguments, so it does not matter which process runs them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from math import inf
from typing import Any, NamedTuple, Self
from uuid import uuid4

from pipesim.cost.layers import LayerCosts, Memo
from pipesim.cost.memory import HeldState, held_state
from pipesim.cost.profiles import profile_for
from pipesim.cost.state import ModelState, ParameterState
from pipesim.errors import ScenarioError
from pipesim.hardware.cluster import Cluster
from pipesim.model.graph import Graph
from pipesim.model.sources import build_graph
from pipesim.partition.split import layer_factors
from pipesim.scenario import Scenario
from pipesim.schedule.catalogue import entry_for
from pipesim.search.plan import splits
from pipesim.search.plan.bounds import ROUNDING, Bounds
from pipesim.search.plan.candidates import Candidate, Degrees, ParallelConfig, ScheduleChoice
from pipesim.search.plan.cost_table import CostTable, parameter_state
from pipesim.search.plan.longest_path import ScheduleAnalysis
from pipesim.search.plan.outline import Outline
from pipesim.search.plan.space import Space
from pipesim.search.plan.split_search import Expansion, SplitSearch
from pipesim.simulation.layout import cost_layers

_MARGIN = 1.03
"""A candidate with too many splits to list is searched if its first guess is this near the best."""


class ConfigBound(NamedTuple):
    """For all of a config's candidates."""

    guess_s: float
    """Only for the order in which configs are taken up."""
    bound_s: float
    """Infinite if none can fit."""


class SearchNode(NamedTuple):
    """A candidate that may yet be the best."""

    heuristic_s: float
    """An estimate of its best step, from its first guesses."""
    bound_s: float
    """The bound on all its splits."""
    candidate: Candidate
    has_fitting_guess: bool = True
    is_probed: bool = False


class Explorer:
    def __init__(self, scenario: Scenario):
        self.space, self._token = Space(scenario), uuid4()
        factors = layer_factors(scenario.variation)
        self._outline = Outline(self.space.graph, factors) if self.space.graph else None
        self._graph = cache(self._build_graph)
        self._table = lru_cache(512)(self._build_table)
        self._analysis = lru_cache(1024)(self._build_analysis)
        self._rings: dict[object, frozenset[object]] = {}
        self._like: dict[object, CostTable] = {}
        self._memo = Memo()
        self._parameters: dict[Degrees, ParameterState] = {}
        self._held: dict[object, HeldState] = {}
        self._too_large: dict[ParallelConfig, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _explorer_here, (self._token, _Unhashed(self.space.scenario))

    def with_scenario(self, scenario: Scenario) -> Self:
        """For another space of layouts of the same model, sharing all that has been worked out."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), space=Space(scenario, self.space.graph), _token=uuid4())
        return other

    def config_bound(self, config: ParallelConfig) -> ConfigBound:
        """It is quick because it leaves out ZeRO's traffic, so that many configs share one costing
        of the layers."""
        if self._outline is None:
            return ConfigBound(0.0, 0.0)
        # What overflows with one micro-batch size overflows with every larger one.
        sizeless = config._replace(micro_batch_size=0, micro_batches=0)
        if config.micro_batch_size >= self._too_large.get(sizeless, inf):
            return ConfigBound(inf, inf)
        rings = self._tensor_rings(config)
        key = (
            self._batch_of(config),
            config.model_degrees,
            config.expert,
            config.sequence,
            config.recompute,
            rings,
        )
        try:
            if key not in self._like:
                self._like[key] = self._table(config._replace(zero=0))
        except ScenarioError:  # such as a micro-batch size that the model cannot take
            return ConfigBound(inf, inf)
        config_bound = self._config_bound(config, self._like[key])
        if config_bound.bound_s == inf and self._is_dense:
            self._too_large[sizeless] = config.micro_batch_size
        return config_bound

    def _config_bound(self, config: ParallelConfig, table: CostTable) -> ConfigBound:
        job, held = table.costs.job, self._held_state(config, table.costs)
        devices, batches = config.pipeline, config.micro_batches * job.batch.rounds
        free_bytes = devices * table.capacity_bytes.max() - held.lasting_bytes
        spare_bytes = free_bytes - held.gradients
        if not table.costs.profile.frees_gradients:
            free_bytes = spare_bytes
        flushes = entry_for(self.space.scenario.pipeline.schedule).flushes
        # The state comes first, since it needs no costing of the layers.
        if spare_bytes < held.update_rise * flushes:
            return ConfigBound(inf, inf)
        if free_bytes < (trip := table.round_trip).activation_bytes:
            return ConfigBound(inf, inf)
        # By Little's law, the free memory limits how fast micro-batches can pass.
        paced_s = batches * trip.byte_seconds / max(1, free_bytes)
        bound_s = max(batches * trip.work_s / devices, trip.latency_s, paced_s)
        bound_s *= min([1.0, *job.variation.slow_devices.values()])
        # The guess holds back configs that 1F1B would overflow, deep pipelines and ZeRO's traffic.
        crowding = max(1, min(devices, batches) * trip.activation_bytes / max(1, free_bytes))
        penalty = (devices - 1) / (8 * batches) + 0.01 * config.zero * (config.zero > 1)
        return ConfigBound(float(bound_s * crowding * (1 + penalty)), float(bound_s))

    def _held_state(self, config: ParallelConfig, costs: LayerCosts) -> HeldState:
        """Of the whole model. `costs` may be those of another ZeRO stage."""
        key = (config.degrees, config.expert, config.zero) if self._is_dense else config
        if key not in self._held:
            sharding = (*config.model_degrees, config.expert)
            if sharding not in self._parameters or not self._is_dense:
                whole = parameter_state(costs.state, costs.graph.layers)
                self._parameters[sharding] = whole
            job = self.space.job_of(config)
            profile = profile_for(job, costs.graph, costs.cluster.devices[0])
            state = ModelState(job, costs.shard, profile)
            self._held[key] = held_state(state, self._parameters[sharding])
        return self._held[key]

    def branch(
        self, config: ParallelConfig, cutoffs_s: Sequence[tuple[ScheduleChoice, float]]
    ) -> list[SearchNode]:
        """A node for each of the schedule choices that may beat its cutoff."""
        bound_s = self._config_bound(config, self._table(config)).bound_s if self._outline else 0.0
        nodes = (
            self._node(Candidate(config, choice), bound_s, cutoff_s * (1 - ROUNDING))
            for choice, cutoff_s in cutoffs_s
            if bound_s < cutoff_s * (1 - ROUNDING)
        )
        return list(filter(None, nodes))

    def _node(self, candidate: Candidate, bound_s: float, cutoff_s: float) -> SearchNode | None:
        if (bounds := self.bounds(candidate)) is None:
            return SearchNode(bound_s, bound_s, candidate)
        if (bound_s := max(bound_s, bounds.over_all_splits_s(cutoff_s))) >= cutoff_s:
            return None
        guesses, are_all = splits.first_guesses(bounds, self.space.scenario.pipeline.split)
        lower = bounds.of(guesses)
        if are_all:
            bound_s = float(lower.step_s[lower.may_fit].min(initial=inf))
            return SearchNode(bound_s, bound_s, candidate) if bound_s < cutoff_s else None
        return SearchNode(
            bounds.heuristic_s(lower.step_s, lower), bound_s, candidate, bool(lower.may_fit.any())
        )

    def expand(self, node: SearchNode, cutoff_s: float) -> Expansion:
        """A likely node first has only its guesses simulated. It then goes back in the queue, and
        its other splits are searched when it comes up again."""
        if (bounds := self.bounds(node.candidate)) is None:
            return self._only_layout(node.candidate)
        search = SplitSearch(self.space, node.candidate, bounds, cutoff_s)
        is_likely = node.heuristic_s <= _MARGIN * cutoff_s
        if self._is_balanced:
            return search.balanced(node.bound_s, may_pass_over=not is_likely)
        if is_likely and not (node.is_probed or search.has_one_split):
            return search.probe()
        return search.search(node.bound_s, may_pass_over=not is_likely)

    def first_excess_bytes(self, candidate: Candidate) -> float:
        """The bound on how far the candidate's first guess overflows."""
        if (bounds := self.bounds(candidate)) is None:
            return 0.0
        guesses, _ = splits.first_guesses(bounds, self.space.scenario.pipeline.split)
        return float(bounds.of(guesses).excess_bytes.max(axis=1).min(initial=inf))

    def leanest(self, candidate: Candidate) -> Expansion:
        if not self._is_balanced and (bounds := self.bounds(candidate)):
            return SplitSearch(self.space, candidate, bounds, inf).leanest()
        return self._only_layout(candidate)

    def _only_layout(self, candidate: Candidate) -> Expansion:
        found = Expansion()
        found.simulate(self.space, candidate, None)
        return found

    def bounds(self, candidate: Candidate) -> Bounds | None:
        """None where the stages are not runs of blocks, so that there is only one layout."""
        if self._outline is None or self.space.scenario.pipeline.stages:
            return None
        config, choice = candidate
        table = self._table(config).for_schedule(choice.entry)
        return Bounds(table, self._analysis(choice, config.micro_batches))

    @property
    def has_tight_bounds(self) -> bool:
        return self._outline is None or self._outline.has_tight_bounds

    @property
    def _is_balanced(self) -> bool:
        return self.space.scenario.pipeline.split == "balanced"

    @property
    def _is_dense(self) -> bool:
        """Whether its graph is known to depend on nothing but the micro-batch size, and to grow."""
        graph = self.space.graph
        return bool(graph and (graph.transformer or graph.traced))

    def _batch_of(self, config: ParallelConfig) -> tuple[int, int]:
        """What a graph depends on. The number of micro-batches matters only to sparse inputs."""
        return config.micro_batch_size, 1 if self._is_dense else config.micro_batches

    def _build_graph(self, size: int, micro_batches: int) -> Graph:
        batch = {"micro_batch_size": size, "batches_per_step": micro_batches}
        return build_graph(self.space.scenario.updated(batch=batch))

    def _build_table(self, config: ParallelConfig) -> CostTable:
        assert self._outline
        graph = self._graph(*self._batch_of(config))
        memo = self._memo if self._is_dense else None  # only its few kinds of layer recur
        return CostTable(cost_layers(self.space.job_of(config), graph, memo), self._outline)

    def _build_analysis(self, choice: ScheduleChoice, micro_batches: int) -> ScheduleAnalysis:
        assert self._outline
        scenario = self.space.scenario
        return ScheduleAnalysis(
            choice, micro_batches, scenario.trains, self._outline.is_chain, scenario.batch.rounds
        )

    def _tensor_rings(self, config: ParallelConfig) -> frozenset[object]:
        if (degrees := (*config.degrees, config.expert)) not in self._rings:
            cluster = Cluster.of(self.space.job_of(config))
            self._rings[degrees] = frozenset(
                tuple(cluster.ring(axis, rank) for axis in cluster.mesh.layer_axes)
                for rank in range(config.pipeline)
            )
        return self._rings[degrees]


@dataclass(frozen=True)
class _Unhashed:
    scenario: Scenario = field(compare=False)


@lru_cache(1)
def _explorer_here(token: object, given: _Unhashed) -> Explorer:
    """A worker keeps one explorer, with all that it has worked out, for a plan's many tasks."""
    return Explorer(given.scenario)
