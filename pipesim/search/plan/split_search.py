"""The search among one candidate's splits.

    few splits    all are bounded, and simulated in that order until none can win
    many splits   units move between stages while the bounds fall, and the best are simulated

Each simulation tightens the bounds on the rest: its critical path is a path in every split, and a
rank that overflowed does so in every split that gives it as much.
"""

from math import inf

import numpy as np

from pipesim.ops.tensors import Array
from pipesim.search.plan import splits
from pipesim.search.plan.bounds.all_splits import AllSplits
from pipesim.search.plan.bounds.splits import ROUNDING
from pipesim.search.plan.candidates import Candidate
from pipesim.search.plan.space import Space
from pipesim.search.plan.trials import Expansion, Split

_MOST_LISTED = 3000
"""A candidate with at most this many splits in the running has them all bounded."""
_SMALL_STEP = 500
"""A step of at most this many forward passes is simulated as often as it takes to be sure."""
_PATIENCE = 3
"""Otherwise the search ends after this many simulations in a row without a gain."""
_PATIENCE_WITHOUT_BOUND = 200
"""The same for a small step that has no tight bound."""


class SplitSearch:
    def __init__(self, space: Space, candidate: Candidate, lines: AllSplits, cutoff_s: float):
        self._space, self._candidate, self._lines = space, candidate, lines
        self._bounds = bounds = lines.bounds
        self._cutoff_s, self._found = cutoff_s, Expansion()
        self._guesses, self.has_one_split = splits.first_guesses(
            lines, space.scenario.pipeline.split, space.graph
        )
        self._is_small = bounds.slots.stages * candidate.config.micro_batches <= _SMALL_STEP
        self._tried: set[Split] = set()
        self._unseen_bytes = np.zeros(bounds.slots.devices)
        """How far each device's last overflow was past its bound."""
        self._overflows: list[tuple[Array, Array]] = []
        """Splits that overflowed, each with [stage, rank]: what the ranks that did so held."""

    def probe(self) -> Expansion:
        """Only the first guesses, which is enough for a cutoff that prunes the others."""
        bounds_s = self._bounds.longest_path_s(self._guesses)
        self._found.heuristic_s = self._bounds.heuristic_s(bounds_s, self._bounds.of(self._guesses))
        self._work_through(self._guesses, bounds_s, inf)
        return self._found

    def search(self, bound_s: float, may_pass_over: bool) -> Expansion:
        """`bound_s` bounds all splits. Where they are too many to list, it searches locally."""
        bounds, listed = self._bounds, self._guesses
        if not self.has_one_split:
            room = self._lines.room(self._cutoff_s)
            if (count := splits.count(bounds, room)) > _MOST_LISTED:
                self._found.open_s = bound_s
                return self._found if may_pass_over else self._search_locally()
            listed = splits.every_split(bounds, room) if count else listed[:0]
        listed = self._hopeful(listed)
        patience = inf if bounds.table.outline.has_tight_bounds else _PATIENCE_WITHOUT_BOUND
        if self._candidate.choice.entry.is_searched or not self._is_small:
            patience = _PATIENCE
        self._found.open_s = self._work_through(listed, bounds.longest_path_s(listed), patience)
        return self._found

    def balanced(self, bound_s: float, may_pass_over: bool) -> Expansion:
        """`split: balanced` is the one split that `estimate` would find. Finding it is slow, so
        that is done only if some split might win."""
        bounds, room = self._bounds, self._lines.room(self._cutoff_s)
        if (count := splits.count(bounds, room)) <= _MOST_LISTED:
            listed = self._hopeful(splits.every_split(bounds, room) if count else self._guesses[:0])
            bound_s = float(bounds.longest_path_s(listed).min(initial=inf))
        if bound_s >= self._cutoff_s * (1 - ROUNDING):
            return self._found
        if count > _MOST_LISTED:  # it is unlikely to beat what a local search on the bounds finds
            if may_pass_over:
                return Expansion(open_s=bound_s)
            pool, bounds_s = splits.descended(bounds, self._best_guess, 0)
            if not (bounds_s[bounds.of(pool).may_fit] < self._cutoff_s * (1 - ROUNDING)).any():
                return Expansion(open_s=bound_s)
        self._found.simulate(self._space, self._candidate, None, bounds.machine)
        return self._found

    @property
    def _best_guess(self) -> Array:
        guess: Array = self._guesses[splits.scores(self._bounds, self._guesses, 0).argmin()]
        return guess

    def _search_locally(self) -> Expansion:
        """A split that overflows where its bound did not sends the search further."""
        here = self._best_guess
        for _ in range(_PATIENCE):
            unseen_bytes = self._unseen_bytes
            pool, bounds_s = splits.descended(self._bounds, here, unseen_bytes)
            self._work_through(pool, bounds_s, 1)
            if self._unseen_bytes is unseen_bytes:
                break
            here = pool[0]
        return self._found

    def _work_through(self, pool: Array, bounds_s: Array, patience: float) -> float:
        """Simulate the split with the lowest bound until none can beat the best. Gives the lowest
        bound of those that are left when patience runs out."""
        fruitless = 0
        while len(pool):
            lower = self._bounds.of(pool)
            bounds_s = np.maximum(bounds_s, lower.step_s)
            is_hopeful = lower.may_fit & (bounds_s < self._cutoff_s * (1 - ROUNDING))
            is_hopeful &= ~self._must_overflow(pool)
            queue = np.argsort(bounds_s.astype(np.float32), kind="stable")
            queue = queue[is_hopeful[queue]]
            if not len(queue) or fruitless >= patience:
                return float(bounds_s[queue].min(initial=inf))
            fruitless = 0 if self._simulate(pool[queue[0]]) else fruitless + 1
            pool, bounds_s = pool[queue[1:]], bounds_s[queue[1:]]
        return inf

    def _hopeful(self, pool: Array) -> Array:
        if not len(pool):
            return pool
        lower = self._bounds.of(pool)
        hopeful: Array = pool[lower.may_fit & (lower.step_s < self._cutoff_s * (1 - ROUNDING))]
        return hopeful

    def _simulate(self, counts: Array) -> bool:
        """Whether it beats the cutoff."""
        if (split := tuple(counts.tolist())) in self._tried:
            return False
        self._tried.add(split)
        run = self._found.simulate(self._space, self._candidate, split, self._bounds.machine)
        if run is None:
            return False
        self._bounds.learn(counts, run.program, run.timeline)
        if run.excess_bytes.max() > 0:
            self._note_overflow(counts, run.excess_bytes)
        elif run.timeline.makespan_s < self._cutoff_s:
            self._cutoff_s = run.timeline.makespan_s
            return True
        return False

    def _note_overflow(self, counts: Array, excess_bytes: Array) -> None:
        bounds, slots = self._bounds, self._bounds.slots
        self._unseen_bytes = excess_bytes - bounds.of(counts[None]).excess_bytes[0]
        if bounds.table.outline.crossing and bounds.analysis.is_known and slots.copies == 1:
            self._overflows.append((counts, slots.holds[:, excess_bytes > 0]))

    def _must_overflow(self, pool: Array) -> Array:
        """A rank that has overflowed does so in every split that gives it as much."""
        must = np.zeros(len(pool), bool)
        for counts, holds in self._overflows:
            lacks = ~self._bounds.table.outline.covers(pool, counts)
            must |= (lacks @ holds == 0).any(axis=1)
        return must
