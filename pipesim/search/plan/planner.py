"""Branch and bound over a space of layouts, the most promising first.

Work goes out in rounds whose size and cutoffs depend only on the rounds before, so the result is
the same on any number of workers.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from heapq import heappop, heappush
from itertools import chain, count
from math import inf
from typing import Any

from pipesim.errors import ScenarioError
from pipesim.progress import Progress
from pipesim.schedule.catalogue import entry_for
from pipesim.search.plan.bounds import ROUNDING
from pipesim.search.plan.candidates import Candidate, ParallelConfig, ScheduleChoice
from pipesim.search.plan.explorer import Explorer, SearchNode
from pipesim.search.plan.split_search import Expansion, Trial
from pipesim.search.results import Effort
from pipesim.search.workers import Workers

_WIDEST_ROUND = 32
_MOST_SIMULATIONS = 20_000
_MOST_UNBOUNDED_SIMULATIONS = 2000
"""Where the bounds are loose: the stages are no chain, or blocks share weights."""
_MOST_NESTED_SEARCHES = 50
"""Under `schedule: auto` or `split: balanced`, each simulation is a search of its own."""


class Planner:
    """Finds the best layout of each of the `top` best groups. See `_grouping`."""

    def __init__(self, explorer: Explorer, top: int, to_beat_s: float = inf):
        self._explorer, self._top, self._to_beat_s = explorer, top, to_beat_s
        space = explorer.space
        self._configs = [config for config in space.configs if space.choices(config)]
        self._candidates = sum(len(space.choices(config)) for config in self._configs)
        self._group = _grouping(self._configs, space.choices)
        self._best: dict[Hashable, Trial] = {}
        self._nodes: list[tuple[float, int, SearchNode]] = []
        self._arrivals = count()
        self._open: dict[Candidate, float] = {}
        self._simulated: set[Candidate] = set()
        self._simulations = 0
        pipeline = space.scenario.pipeline
        is_nested = entry_for(pipeline.schedule).is_searched or pipeline.split == "balanced"
        most = _MOST_SIMULATIONS if explorer.has_tight_bounds else _MOST_UNBOUNDED_SIMULATIONS
        self._most_simulations = _MOST_NESTED_SEARCHES if is_nested else most
        self.best: list[Trial] = []
        self.closest: Trial | None = None
        """Of the simulated layouts that do not fit."""
        self.errors: list[ScenarioError] = []

    @property
    def open_s(self) -> float:
        """The bound on all layouts that were neither simulated nor ruled out."""
        return min(self._open.values(), default=inf)

    @property
    def effort(self) -> Effort:
        unsettled = {each for each, bound_s in self._open.items() if self._may_win(each, bound_s)}
        simulated, passed_over = len(self._simulated), len(unsettled - self._simulated)
        pruned = self._candidates - simulated - passed_over
        return Effort(self._candidates, pruned, simulated, passed_over, self._simulations)

    def run(self, workers: Workers, progress: Progress, until_one_fits: bool = False) -> None:
        config_bounds = zip(
            map(self._explorer.config_bound, self._configs), self._configs, strict=True
        )
        waiting = sorted(config_bounds)
        for index in count(1):
            width = min(index, _WIDEST_ROUND)
            waiting = [entry for entry in waiting if entry[0].bound_s < self._bar_s]
            configs, waiting = [config for _, config in waiting[:width]], waiting[width:]
            nodes = self._next_nodes(width, only_probes=bool(configs))
            if not (nodes or configs) or (until_one_fits and self._best):
                return
            answers = workers.map(
                _call, [*map(self._expansion, nodes), *map(self._branch, configs)]
            )
            for node, found in zip(nodes, answers, strict=False):
                self._record(node, found)
            for node in chain.from_iterable(answers[len(nodes) :]):
                self._queue(node)
            left = len(self._nodes) + sum(len(self._explorer.space.choices(s)) for _, s in waiting)
            progress("planning", max(0, self._candidates - left), self._candidates)

    def _next_nodes(self, width: int, only_probes: bool) -> list[SearchNode]:
        """While configs remain, only a few that are likely to lower the cutoff for those."""
        nodes: list[SearchNode] = []
        rivals, put_back = set(), []
        while self._nodes and len(nodes) < (self._top if only_probes else width):
            entry = heappop(self._nodes)
            node, group = entry[-1], self._group(entry[-1].candidate)
            is_ahead = node.heuristic_s < self._cutoff_s(node.candidate)
            if not self._may_win(node.candidate, node.bound_s):
                continue
            if self._best and self._simulations > self._most_simulations:
                self._open[node.candidate] = node.bound_s
            elif only_probes and node.heuristic_s >= self._bar_s:
                put_back.append(entry)
                break
            elif only_probes and (node.is_probed or not (is_ahead and node.has_fitting_guess)):
                put_back.append(entry)
            elif is_ahead and group in rivals:
                put_back.append(entry)  # a rival that goes first may settle it
            else:
                nodes.append(node)
                rivals.add(group)
        for entry in put_back:
            heappush(self._nodes, entry)
        return nodes

    def _queue(self, node: SearchNode) -> None:
        heappush(self._nodes, (_rounded(node.heuristic_s), next(self._arrivals), node))

    def _branch(self, config: ParallelConfig) -> Callable[[], list[SearchNode]]:
        choices = self._explorer.space.choices(config)
        cutoffs_s = [(choice, self._cutoff_s(Candidate(config, choice))) for choice in choices]
        return partial(Explorer.branch, self._explorer, config, cutoffs_s)

    def _expansion(self, node: SearchNode) -> Callable[[], Expansion]:
        return partial(Explorer.expand, self._explorer, node, self._cutoff_s(node.candidate))

    def _record(self, node: SearchNode, found: Expansion) -> None:
        self._simulations += found.simulations
        self.errors += found.errors
        if found.simulations:
            self._simulated.add(node.candidate)
        if found.open_s < inf:
            self._open[node.candidate] = found.open_s
        if found.heuristic_s < inf:
            self._queue(node._replace(heuristic_s=found.heuristic_s, is_probed=True))
        if (trial := found.best) is None:
            return
        group = self._group(trial.candidate)
        if not trial.fits:
            self.closest = min(self.closest or trial, trial, key=_rank)
        else:
            self._best[group] = min(self._best.get(group, trial), trial, key=_rank)
            self.best = sorted(self._best.values(), key=_rank)[: self._top]

    @property
    def _bar_s(self) -> float:
        """What a new group has to beat."""
        last_s = self.best[-1].step_s if len(self.best) == self._top else inf
        return min(last_s, self._to_beat_s)

    def _cutoff_s(self, candidate: Candidate) -> float:
        own = self._best.get(self._group(candidate))
        return min(self._bar_s, own.step_s if own else inf)

    def _may_win(self, candidate: Candidate, bound_s: float) -> bool:
        return bound_s < self._cutoff_s(candidate) * (1 - ROUNDING)


def _grouping(
    configs: Sequence[ParallelConfig], choices: Callable[[ParallelConfig], list[ScheduleChoice]]
) -> Callable[[Candidate], Hashable]:
    """Plans really differ if their degrees or schedules do. Where the scenario fixes all of those,
    any difference but the split will do."""

    def by_degrees_and_schedule(candidate: Candidate) -> Hashable:
        return candidate.config.degrees, candidate.choice.schedule

    candidates = (Candidate(config, choice) for config in configs for choice in choices(config))
    groups = map(by_degrees_and_schedule, candidates)
    first = next(groups, None)
    return by_degrees_and_schedule if any(each != first for each in groups) else lambda each: each


def _rank(trial: Trial) -> tuple[int, float]:
    return trial.excess_bytes, _rounded(trial.step_s)


def _rounded(time_s: float) -> float:
    """So that among equals the first, which is the simplest, stays first."""
    return float(f"{time_s:.10g}")


def _call(task: Callable[[], Any]) -> Any:
    return task()
