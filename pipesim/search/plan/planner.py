"""Best-first branch and bound over the tree, within a budget.

    phase     order   until
    improve   guess   some layout fits, and no guess beats the best plan
    prove     bound   the lower bound is near the best plan
    list      guess   no guess beats the last of the plans that are shown

Guesses high in the tree are hopeful, so best-first alone might never reach a layout. A share of the
work therefore goes to dives, straight down from the best node.

A small tree is used up on the way, and the plan is then optimal. Work is counted, never timed, and
cutoffs depend only on earlier rounds, so the result is the same on any number of workers.
"""

from collections.abc import Callable, Hashable
from functools import partial
from heapq import heapify, heappop, heappush, heapreplace
from itertools import count
from math import inf
from operator import call
from typing import NamedTuple

from pipesim.errors import ScenarioError
from pipesim.progress import Progress, silent
from pipesim.search.plan.bounds.splits import ROUNDING
from pipesim.search.plan.candidates import Candidate
from pipesim.search.plan.explorer import Explorer, Leaf
from pipesim.search.plan.space import Space
from pipesim.search.plan.tree import Branch, Tree
from pipesim.search.plan.trials import Expansion, Trial
from pipesim.search.results import Effort
from pipesim.search.workers import Workers

_WITH_ONE_CHUNK = {"interleaved-1f1b": "1f1b", "interleaved-zb": "zb-h1", "looped-bfs": "gpipe"}
_BEATEN = 1.1
"""See `_by_guess`."""
_DIVING_SHARE = 0.2
_LEAF_WORK = 100
"""What a dive is charged for the simulation at its end."""
_WIDEST_ROUND = 8
_LEAVES_PER_WIDTH = 24
"""Rounds widen as cutoffs settle, since the leaves of one round cannot rule each other out."""


class Budget(NamedTuple):
    """In units of about a millisecond of one core."""

    proving: float = 2000
    """Until this is spent, every node that might win is taken up."""
    hoping: float = 2000
    """For searching splits and simulating, while some guess beats the best plan."""
    listing: float = 1000
    """For the last phase."""
    plenty: float = 5000
    """Once this is spent, a full list of plans is not refined."""
    most: float = 10_000
    """For all."""
    gap: float = 0.095
    """Proving ends when no layout can beat the best by more than this share."""


class Planner:
    """Finds the best layout of each of the `top` best groups. See `_grouping`."""

    def __init__(
        self, explorer: Explorer, top: int, budget: Budget | None = None, to_beat_s: float = inf
    ):
        self._explorer, self._top, self._to_beat_s = explorer, top, to_beat_s
        self._budget = budget or Budget()
        self._tree, self._group = Tree(explorer), _grouping(explorer.space)
        self._best: dict[Hashable, Trial] = {}
        self._queue: list[tuple[float, int, Branch]] = []
        self._order: Callable[[Branch], float] = self._by_guess
        self._arrivals = count()
        self._families: dict[Hashable, tuple[float, Trial]] = {}
        """The last trial of each that fitted, and its candidate's bound."""
        self._open: dict[Candidate, float] = {}
        self._simulated: set[Candidate] = set()
        self._simulations = self._leaves = self._pruned = 0
        self._leaf_work = self._dived = 0.0
        self.best: list[Trial] = []
        self.errors: list[ScenarioError] = []

    @property
    def open_s(self) -> float:
        """The bound on all layouts that were neither simulated nor ruled out."""
        waiting = (node.bound_s for *_, node in self._queue)
        return float(min([inf, *self._open.values(), *waiting]))

    @property
    def found(self) -> list[Trial]:
        """The best of every group that has one, fastest first."""
        return sorted(self._best.values(), key=_rank)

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

        def is_ahead(node: Branch) -> bool:
            may_lead = self._priority(node) < self._best_s and self._leaf_work < budget.hoping
            return may_lead or self.spent < budget.proving

        def is_far_below(node: Branch) -> bool:
            return node.bound_s * (1 + budget.gap) < self._best_s

        def may_be_listed(node: Branch) -> bool:
            is_full = len(self.best) == self._top
            until = proved + budget.listing * (1 if is_full else 3)
            until = min(until, budget.plenty) if is_full else until
            return self._priority(node) < self._bar_s and self.spent < until

        work_through = partial(self._work_through, workers, progress)
        work_through(self._by_guess, lambda _: self._best_s == inf)
        if not until_one_fits:
            work_through(self._by_guess, is_ahead)
            work_through(lambda node: node.bound_s, is_far_below)
            proved = self.spent
            work_through(self._by_guess, may_be_listed)

    def _work_through(
        self,
        workers: Workers,
        progress: Progress,
        order: Callable[[Branch], float],
        is_wanted: Callable[[Branch], bool],
    ) -> None:
        self._order = order
        self._queue = [(self._priority(node), n, node) for _, n, node in self._queue]
        heapify(self._queue)
        while self.spent < self._budget.most and (node := self._pop(is_wanted)):
            if not (node := self._descend(node)):
                continue
            leaves = [self._leaf(node)]
            width = min(_WIDEST_ROUND, 1 + self._leaves // _LEAVES_PER_WIDTH)
            while len(leaves) < width and (
                node := self._pop(lambda each: isinstance(each.below, Leaf) and is_wanted(each))
            ):
                leaves.append(self._leaf(node))
            tasks = [
                partial(Explorer.expand, self._explorer, each, self._cutoff_s(each.candidate))
                for each in leaves
            ]
            for leaf, found in zip(leaves, workers.map(call, tasks), strict=True):
                self._record(leaf, found)
            total = int(self._budget.proving + self._budget.hoping)
            progress("planning", min(int(self.spent), total - 1), total)

    def _leaf(self, node: Branch) -> Leaf:
        assert isinstance(node.below, Leaf)
        return node.below._replace(heuristic_s=self._guess_s(node))

    def _priority(self, node: Branch) -> float:
        return _rounded(self._order(node))

    def _by_guess(self, node: Branch) -> float:
        """A node whose group has a plan as good as its guess waits behind the other groups."""
        own = node.candidate and self._best.get(self._group(node.candidate))
        guess_s = self._guess_s(node)
        return guess_s * (_BEATEN if own and own.step_s <= guess_s else 1)

    def _guess_s(self, node: Branch) -> float:
        """No better than a candidate that differs only in ZeRO or recompute, and has been run."""
        if node.candidate and (known := self._families.get(_family(node.candidate))):
            bound_s, trial = known
            if trial.candidate != node.candidate:
                return max(node.guess_s, trial.step_s * min(1.0, node.bound_s / bound_s))
        return node.guess_s

    def _descend(self, node: Branch) -> Branch | None:
        """Queues its children. On a dive, the likeliest is followed at once, for as long as it
        promises a plan. Gives the leaf, if it reaches one."""
        if isinstance(node.below, Leaf):
            return node
        started = self.spent
        dives = self._best_s == inf or self._dived <= _DIVING_SHARE * started
        while not isinstance(node.below, Leaf):
            children = list(node.below(node.bound_s, self._cutoff_s(node.candidate)))
            likeliest = min(children, key=self._by_guess, default=None) if dives else None
            if likeliest and self._by_guess(likeliest) >= self._bar_s:
                likeliest = None
            for child in children:
                if child is not likeliest:
                    self._push(child)
            if likeliest is None:
                break
            node = likeliest
        is_leaf = isinstance(node.below, Leaf)
        self._dived += (self.spent - started + _LEAF_WORK * is_leaf) * dives
        return node if is_leaf else None

    def _push(self, node: Branch) -> None:
        if self._may_win(node.bound_s, node.candidate):
            heappush(self._queue, (self._priority(node), next(self._arrivals), node))
        else:
            self._pruned += node.candidate not in self._simulated

    def _pop(self, is_wanted: Callable[[Branch], bool]) -> Branch | None:
        """The first that may still win, unless it is not wanted."""
        while self._queue:
            priority, arrival, node = self._queue[0]
            if not self._may_win(node.bound_s, node.candidate):
                heappop(self._queue)
                self._pruned += node.candidate not in self._simulated
            elif priority < (now := self._priority(node)):
                heapreplace(self._queue, (now, arrival, node))
            else:
                return heappop(self._queue)[-1] if is_wanted(node) else None
        return None

    def _record(self, leaf: Leaf, found: Expansion) -> None:
        self._leaves, self._leaf_work = self._leaves + 1, self._leaf_work + found.work
        self._simulations += found.simulations
        self.errors += found.errors
        if found.simulations:
            self._simulated.add(leaf.candidate)
        if (trial := found.best) and trial.fits and leaf.bound_s:
            self._families[_family(trial.candidate)] = leaf.bound_s, trial
        if trial and trial.fits and trial.step_s < self._to_beat_s * (1 - ROUNDING):
            group = self._group(trial.candidate)
            self._best[group] = min(self._best.get(group, trial), trial, key=_rank)
            self.best = self.found[: self._top]
        if found.heuristic_s < inf:
            self._push(Branch.of(leaf._replace(heuristic_s=found.heuristic_s, is_probed=True)))
        elif found.open_s < inf:
            self._open[leaf.candidate] = found.open_s
        else:
            self._pruned += leaf.candidate not in self._simulated

    @property
    def spent(self) -> float:
        """In the units of `Budget`."""
        return self._leaf_work + self._tree.work

    @property
    def _best_s(self) -> float:
        return self.best[0].step_s if self.best else self._to_beat_s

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
        schedule, placement, _ = candidate.choice
        if len(placement) == pipeline:
            schedule = _WITH_ONE_CHUNK.get(schedule, schedule)
        return pipeline, sharding.tensor, sharding.context, data, schedule

    every = (each for degrees in space.all_degrees() for each in space.candidates(degrees))
    groups = map(by_degrees_and_schedule, every)
    first = next(groups, None)
    return by_degrees_and_schedule if any(each != first for each in groups) else lambda each: each


def _family(candidate: Candidate) -> Hashable:
    return candidate.config.degrees, candidate.config.micro_batch_size, candidate.choice


def _rank(trial: Trial) -> tuple[float, tuple[int, int, bool]]:
    return _rounded(trial.step_s), trial.candidate.choice.complexity()


def _rounded(time_s: float) -> float:
    """So that among equals the first, which is the simplest, stays first."""
    return float(f"{time_s:.10g}")
