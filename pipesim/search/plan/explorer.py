"""The planner's two kinds of task: bounding a spread's candidates, and searching one's splits.

Both are pure functions of their arguments, so it does not matter which process runs them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from math import inf
from typing import Any, NamedTuple, Self
from uuid import uuid4

from pipesim.cost.layers import Memo
from pipesim.cost.state import ModelState, ParameterState
from pipesim.errors import ScenarioError
from pipesim.hardware.cluster import Cluster
from pipesim.model.graph import Graph
from pipesim.model.sources import build_graph
from pipesim.scenario import Scenario
from pipesim.schedule.catalogue import entry_for
from pipesim.search.plan import splits
from pipesim.search.plan.bounds import ROUNDING, Bounds
from pipesim.search.plan.cost_table import Outline, Prices, held_bytes, holding
from pipesim.search.plan.space import Candidate, Order, Space, Spread
from pipesim.search.plan.split_search import Findings, Refinement
from pipesim.search.shape import Shape
from pipesim.simulation.layout import cost_layers

_MARGIN = 1.03
"""A candidate with too many splits to list is searched if its first guess is this near the best."""


class Outlook(NamedTuple):
    """For all of a spread's candidates."""

    guess_s: float
    """Only for the order in which spreads are surveyed."""
    floor_s: float
    """Infinite if none can fit."""


class Lead(NamedTuple):
    """A candidate that may yet be the best."""

    promise_s: float
    """What its first guesses suggest."""
    floor_s: float
    """The bound on all its splits."""
    candidate: Candidate
    has_fitting_guess: bool = True
    is_probed: bool = False


class Explorer:
    def __init__(self, scenario: Scenario):
        self.space, self._token = Space(scenario), uuid4()
        self._outline = Outline(self.space.graph) if self.space.graph else None
        self._graph = cache(self._build_graph)
        self._prices = lru_cache(512)(self._build_prices)
        self._shape = lru_cache(1024)(self._build_shape)
        self._rings: dict[object, frozenset[object]] = {}
        self._like: dict[object, Prices] = {}
        self._memo = Memo()
        self._holdings: dict[int, ParameterState] = {}
        self._too_large: dict[Spread, int] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _explorer_here, (self._token, _Unhashed(self.space.scenario))

    def with_scenario(self, scenario: Scenario) -> Self:
        """For another space of layouts of the same model, sharing all that has been worked out."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), space=Space(scenario, self.space.graph), _token=uuid4())
        return other

    def outlook(self, spread: Spread) -> Outlook:
        """It is cheap because it leaves out ZeRO's traffic, so that many spreads share one costing
        of the layers."""
        if self._outline is None:
            return Outlook(0.0, 0.0)
        # What overflows with one micro-batch size overflows with every larger one.
        sizeless = spread._replace(micro_batch_size=0, micro_batches=0)
        if spread.micro_batch_size >= self._too_large.get(sizeless, inf):
            return Outlook(inf, inf)
        rings = self._tensor_rings(spread)
        key = (self._batch_of(spread), spread.tensor, spread.sequence, spread.recompute, rings)
        try:
            if key not in self._like:
                self._like[key] = self._prices(spread._replace(zero=0))
        except ScenarioError:  # such as a micro-batch size that the model cannot take
            return Outlook(inf, inf)
        outlook = self._outlook(spread, self._like[key])
        if outlook.floor_s == inf and self._outline.is_stack:
            self._too_large[sizeless] = spread.micro_batch_size
        return outlook

    def _outlook(self, spread: Spread, prices: Prices) -> Outlook:
        job = self.space.job_of(spread)
        costs, whole = prices.costs, prices.whole
        if spread.tensor not in self._holdings or not costs.graph.transformer:
            self._holdings[spread.tensor] = holding(costs.state, costs.graph.layers)
        state = ModelState(job, costs.shard, costs.profile)
        state_bytes, gradient_bytes, widened_bytes = held_bytes(
            state, self._holdings[spread.tensor]
        )
        devices, batches = spread.pipeline, spread.micro_batches
        free_bytes = devices * prices.capacity_bytes.max() - state_bytes
        spare_bytes = free_bytes - gradient_bytes
        if not costs.profile.frees_gradients:
            free_bytes = spare_bytes
        if (
            spare_bytes < widened_bytes * entry_for(job.pipeline.schedule).flushes
            or free_bytes < whole.kept_bytes
        ):
            return Outlook(inf, inf)
        # By Little's law, the free memory limits how fast micro-batches can pass.
        paced_s = batches * whole.byte_seconds / max(1, free_bytes)
        floor_s = max(batches * whole.work_s / devices, whole.latency_s, paced_s)
        floor_s *= min([1.0, *job.variation.slow_devices.values()])
        # The guess holds back spreads that 1F1B would overflow, deep pipelines and ZeRO's traffic.
        crowding = max(1, min(devices, batches) * whole.kept_bytes / max(1, free_bytes))
        penalty = (devices - 1) / (8 * batches) + 0.01 * spread.zero * (spread.zero > 1)
        return Outlook(float(floor_s * crowding * (1 + penalty)), float(floor_s))

    def survey(self, spread: Spread, cutoffs_s: Sequence[tuple[Order, float]]) -> list[Lead]:
        """Those of the orders that may beat their cutoff."""
        floor_s = self._outlook(spread, self._prices(spread)).floor_s if self._outline else 0.0
        leads = (
            self._lead(Candidate(spread, order), floor_s, cutoff_s * (1 - ROUNDING))
            for order, cutoff_s in cutoffs_s
            if floor_s < cutoff_s * (1 - ROUNDING)
        )
        return list(filter(None, leads))

    def _lead(self, candidate: Candidate, floor_s: float, cutoff_s: float) -> Lead | None:
        if (bounds := self.bounds(candidate)) is None:
            return Lead(floor_s, floor_s, candidate)
        if (floor_s := max(floor_s, bounds.floor_s(cutoff_s))) >= cutoff_s:
            return None
        guesses, are_all = splits.first_guesses(bounds, self.space.scenario.pipeline.split)
        floors = bounds.of(guesses)
        if are_all:
            floor_s = float(floors.step_s[floors.fits].min(initial=inf))
            return Lead(floor_s, floor_s, candidate) if floor_s < cutoff_s else None
        return Lead(
            bounds.promise_s(floors.step_s, floors), floor_s, candidate, bool(floors.fits.any())
        )

    def pursue(self, lead: Lead, cutoff_s: float) -> Findings:
        """A likely lead is first probed, and searched when its turn comes again."""
        if (bounds := self.bounds(lead.candidate)) is None:
            return self._only_layout(lead.candidate)
        refinement = Refinement(self.space, lead.candidate, bounds, cutoff_s)
        is_likely = lead.promise_s <= _MARGIN * cutoff_s
        if is_likely and not (lead.is_probed or refinement.has_one_split):
            return refinement.probe()
        return refinement.search(lead.floor_s, may_pass_over=not is_likely)

    def first_excess_bytes(self, candidate: Candidate) -> float:
        """The bound on how far the candidate's first guess overflows."""
        if (bounds := self.bounds(candidate)) is None:
            return 0.0
        guesses, _ = splits.first_guesses(bounds, self.space.scenario.pipeline.split)
        return float(bounds.of(guesses).excess_bytes.max(axis=1).min(initial=inf))

    def leanest(self, candidate: Candidate) -> Findings:
        if bounds := self.bounds(candidate):
            return Refinement(self.space, candidate, bounds, inf).leanest()
        return self._only_layout(candidate)

    def _only_layout(self, candidate: Candidate) -> Findings:
        found = Findings()
        found.simulate(self.space, candidate, None)
        return found

    def bounds(self, candidate: Candidate) -> Bounds | None:
        """None where the stages are not runs of blocks, so that there is only one layout."""
        if self._outline is None or self.space.scenario.pipeline.stages:
            return None
        spread, order = candidate
        return Bounds(self._prices(spread), self._shape(order, spread.micro_batches))

    def _batch_of(self, spread: Spread) -> tuple[int, int]:
        """What a graph depends on. The number of micro-batches matters only to sparse inputs."""
        is_dense = self.space.graph and self.space.graph.transformer
        return spread.micro_batch_size, 1 if is_dense else spread.micro_batches

    def _build_graph(self, size: int, micro_batches: int) -> Graph:
        batch = {"micro_batch_size": size, "batches_per_step": micro_batches}
        return build_graph(self.space.scenario.updated(batch=batch))

    def _build_prices(self, spread: Spread) -> Prices:
        assert self._outline
        graph = self._graph(*self._batch_of(spread))
        memo = self._memo if graph.transformer else None  # only its few kinds of layer recur
        return Prices(cost_layers(self.space.job_of(spread), graph, memo), self._outline)

    def _build_shape(self, order: Order, micro_batches: int) -> Shape:
        assert self._outline
        return Shape(order, micro_batches, self.space.scenario.trains, self._outline.is_chain)

    def _tensor_rings(self, spread: Spread) -> frozenset[object]:
        if (degrees := spread[:3]) not in self._rings:
            cluster = Cluster.of(self.space.job_of(spread))
            self._rings[degrees] = frozenset(cluster.ring("tp", r) for r in range(spread.pipeline))
        return self._rings[degrees]


@dataclass(frozen=True)
class _Unhashed:
    scenario: Scenario = field(compare=False)


@lru_cache(1)
def _explorer_here(token: object, given: _Unhashed) -> Explorer:
    """A worker keeps one explorer, with all that it has worked out, for a plan's many tasks."""
    return Explorer(given.scenario)
