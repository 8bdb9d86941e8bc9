"""Best-first branch and bound over the tree, within a budget.

    1. by guess   finds good plans early, so that their times rule most nodes out
    2. by bound   raises the lower bound until it is near the best plan
    3. by guess   tries what is left for as long as some guess beats the plans

A small tree is used up in the first phase, and the plan is then optimal. Work is counted, never
timed, and cutoffs depend only on earlier rounds, so the result is the same on any machine and on
any number of workers.
"""

from collections.abc import Callable, Hashable
from functools import partial
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf
from operator import attrgetter
from typing import Any, NamedTuple

from pipesim.errors import ScenarioError
from pipesim.progress import Progress, silent
from pipesim.search.plan.bounds.splits import ROUNDING
from pipesim.search.plan.candidates import Candidate
from pipesim.search.plan.explorer import Explorer, Leaf
from pipesim.search.plan.space import Space
from pipesim.search.plan.tree import Node, Tree
from pipesim.search.plan.trials import Expansion, Trial
from pipesim.search.results import Effort
from pipesim.search.workers import Workers

_WIDEST_ROUND = 8
_LEAVES_PER_WIDTH = 24
"""Rounds widen as cutoffs settle, since the leaves of one round cannot rule each other out."""


class Budget(NamedTuple):
    """In units of about a millisecond of one core."""

    proving: float = 2000
    """For the first phase, which goes on past this until some layout fits."""
    hoping: float = 2000
    """For the third."""
    most: float = 30_000
    """For all."""
    gap: float = 0.09
    """The second phase ends when no layout can beat the best by more than this share."""


class Planner:
    """Finds the best layout of each of the `top` best groups. See `_grouping`."""

    def __init__(
        self, explorer: Explorer, top: int, budget: Budget | None = None, to_beat_s: float = inf
    ):
        self._explorer, self._top, self._to_beat_s = explorer, top, to_beat_s
        self._budget = budget or Budget()
        self._tree, self._group = Tree(explorer), _grouping(explorer.space)
        self._best: dict[Hashable, Trial] = {}
        self._queue: list[tuple[float, int, Node]] = []
        self._priority: Callable[[Node], float] = attrgetter("guess_s")
        self._arrivals = count()
        self._open: dict[Candidate, float] = {}
        self._simulated: set[Candidate] = set()
        self._simulations = self._leaves = self._pruned = 0
        self._work = 0.0
        self.best: list[Trial] = []
        self.errors: list[ScenarioError] = []

    @property
    def open_s(self) -> float:
        """The bound on all layouts that were neither simulated nor ruled out."""
        waiting = (node.bound_s for *_, node in self._queue)
        return float(min([inf, *self._open.values(), *waiting]))

    @property
    def effort(self) -> Effort:
        left = [node for *_, node in self._queue if node.candidate not in self._simulated]
        left_open = [
            (bound_s, each) for each, bound_s in self._open.items() if each not in self._simulated
        ]
        unsettled = [(node.bound_s, node.candidate) for node in left] + left_open
        passed_over = sum(self._may_win(*each) for each in unsettled)
        pruned, simulated = self._pruned + len(unsettled) - passed_over, len(self._simulated)
        candidates = pruned + simulated + passed_over
        return Effort(candidates, pruned, simulated, passed_over, self._simulations)

    def run(
        self, workers: Workers, progress: Progress = silent, until_one_fits: bool = False
    ) -> None:
        for node in self._tree.roots():
            self._push(node)
        budget = self._budget

        def is_early(node: Node) -> bool:
            if not self.best and self._to_beat_s == inf:
                return True
            return not until_one_fits and self._spent < budget.proving

        def is_far_below(node: Node) -> bool:
            best_s = self.best[0].step_s if self.best else self._to_beat_s
            return node.bound_s * (1 + budget.gap) < best_s

        def is_hopeful(node: Node) -> bool:
            return self._spent < last and node.guess_s < self._bar_s

        self._work_through("guess_s", is_early, workers, progress)
        if not until_one_fits:
            self._work_through("bound_s", is_far_below, workers, progress)
            last = self._spent + budget.hoping
            self._work_through("guess_s", is_hopeful, workers, progress)

    def _work_through(
        self, order: str, is_wanted: Callable[[Node], bool], workers: Workers, progress: Progress
    ) -> None:
        self._priority = attrgetter(order)
        self._queue = [(_rounded(self._priority(node)), n, node) for _, n, node in self._queue]
        heapify(self._queue)
        while self._spent < self._budget.most and (node := self._pop(is_wanted)):
            if not isinstance(node.below, Leaf):
                for child in node.below(node.bound_s, self._cutoff_s(node.candidate)):
                    self._push(child)
                continue
            leaves = [node.below]
            width = min(_WIDEST_ROUND, 1 + self._leaves // _LEAVES_PER_WIDTH)
            while len(leaves) < width and (
                node := self._pop(lambda each: isinstance(each.below, Leaf) and is_wanted(each))
            ):
                assert isinstance(node.below, Leaf)
                leaves.append(node.below)
            tasks = [
                partial(Explorer.expand, self._explorer, each, self._cutoff_s(each.candidate))
                for each in leaves
            ]
            for leaf, found in zip(leaves, workers.map(_call, tasks), strict=True):
                self._record(leaf, found)
            total = int(self._budget.proving + self._budget.hoping)
            progress("planning", min(int(self._spent), total - 1), total)

    def _push(self, node: Node) -> None:
        if self._may_win(node.bound_s, node.candidate):
            heappush(self._queue, (_rounded(self._priority(node)), next(self._arrivals), node))
        else:
            self._pruned += node.candidate not in self._simulated

    def _pop(self, is_wanted: Callable[[Node], bool]) -> Node | None:
        """The first that may still win, unless it is not wanted."""
        while self._queue:
            node = self._queue[0][-1]
            if self._may_win(node.bound_s, node.candidate):
                return heappop(self._queue)[-1] if is_wanted(node) else None
            heappop(self._queue)
            self._pruned += node.candidate not in self._simulated
        return None

    def _record(self, leaf: Leaf, found: Expansion) -> None:
        self._leaves, self._work = self._leaves + 1, self._work + found.work
        self._simulations += found.simulations
        self.errors += found.errors
        if found.simulations:
            self._simulated.add(leaf.candidate)
        if (trial := found.best) and trial.fits and trial.step_s < self._to_beat_s * (1 - ROUNDING):
            group = self._group(trial.candidate)
            self._best[group] = min(self._best.get(group, trial), trial, key=_rank)
            self.best = sorted(self._best.values(), key=_rank)[: self._top]
        if found.heuristic_s < inf:
            self._push(Node.of(leaf._replace(heuristic_s=found.heuristic_s, is_probed=True)))
        elif found.open_s < inf:
            self._open[leaf.candidate] = found.open_s
        else:
            self._pruned += leaf.candidate not in self._simulated

    @property
    def _spent(self) -> float:
        return self._work + self._tree.work

    @property
    def _bar_s(self) -> float:
        """What a new group has to beat."""
        last_s = self.best[-1].step_s if len(self.best) == self._top else inf
        return min(last_s, self._to_beat_s)

    def _cutoff_s(self, candidate: Candidate | None) -> float:
        own = candidate and self._best.get(self._group(candidate))
        return min(self._bar_s, own.step_s if own else inf)

    def _may_win(self, bound_s: float, candidate: Candidate | None) -> bool:
        return bool(bound_s < self._cutoff_s(candidate) * (1 - ROUNDING))


def _grouping(space: Space) -> Callable[[Candidate], Hashable]:
    """Plans really differ if their degrees or schedules do. Where the scenario fixes all of those,
    any difference but the split will do."""

    def by_degrees_and_schedule(candidate: Candidate) -> Hashable:
        sharding, pipeline, data = candidate.config.degrees
        return pipeline, sharding.tensor, sharding.context, data, candidate.choice.schedule

    every = (each for degrees in space.all_degrees() for each in space.candidates(degrees))
    groups = map(by_degrees_and_schedule, every)
    first = next(groups, None)
    return by_degrees_and_schedule if any(each != first for each in groups) else lambda each: each


def _rank(trial: Trial) -> tuple[float, tuple[int, int, bool]]:
    return _rounded(trial.step_s), trial.candidate.choice.complexity()


def _rounded(time_s: float) -> float:
    """So that among equals the first, which is the simplest, stays first."""
    return float(f"{time_s:.10g}")


def _call(task: Callable[[], Any]) -> Any:
    return task()
