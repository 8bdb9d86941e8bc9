"""The search among one candidate's splits."""

from dataclasses import dataclass, field
from math import inf

import numpy as np

from pipesim.errors import DeadlockError, ScenarioError
from pipesim.ops.tensors import Array
from pipesim.search.plan import splits
from pipesim.search.plan.bounds import ROUNDING, Bounds
from pipesim.search.plan.space import Candidate, Space
from pipesim.search.trial import Split, Trial, estimate_layout
from pipesim.simulation.estimate import Estimate

_MOST_LISTED = 3000
"""A candidate with at most this many splits in the running has them all bounded."""
_SMALL_STEP = 500
"""A step of at most this many forward passes is simulated as often as it takes to be sure."""
_PATIENCE = 3
"""Otherwise the search ends after this many simulations in a row without a gain."""


@dataclass
class Findings:
    best: Trial | None = None
    """The fastest that fits or, failing that, the one that overflows least."""
    promise_s: float = inf
    """After a probe, what the first guesses suggest under the tight bound."""
    open_s: float = inf
    """The bound on the splits that were neither simulated nor ruled out."""
    simulations: int = 0
    errors: list[ScenarioError] = field(default_factory=list)

    def simulate(self, space: Space, candidate: Candidate, split: Split | None) -> Estimate | None:
        """None if the layout cannot be run."""
        self.simulations += 1
        try:
            estimate, _ = estimate_layout(space, candidate, split)
        except (ScenarioError, DeadlockError) as error:
            self.errors.append(
                error if isinstance(error, ScenarioError) else ScenarioError(str(error))
            )
            return None
        trial = Trial(max(0, *_excess_bytes(estimate)), estimate.step_time_s, candidate, split)
        if self.best is None or trial.beats(self.best):
            self.best = trial
        return estimate


class Refinement:
    def __init__(self, space: Space, candidate: Candidate, bounds: Bounds, cutoff_s: float):
        self._space, self._candidate, self._bounds = space, candidate, bounds
        self._cutoff_s, self._found = cutoff_s, Findings()
        self._guesses, self.has_one_split = splits.first_guesses(
            bounds, space.scenario.pipeline.split
        )
        self._tried: set[Split] = set()
        self._unseen_bytes = np.zeros(bounds.slots.devices)
        """How far each device's last overflow was past its bound."""
        self._too_many = np.zeros((0, bounds.slots.stages), int)
        """For each device that has overflowed, the counts in its stages, and 0 in the others."""

    def probe(self) -> Findings:
        """Only the first guesses, which is enough for a cutoff that prunes the others."""
        floors_s = self._bounds.tight_s(self._guesses)
        self._found.promise_s = self._bounds.promise_s(floors_s, self._bounds.of(self._guesses))
        self._work_through(self._guesses, floors_s, inf)
        return self._found

    def search(self, floor_s: float, may_pass_over: bool) -> Findings:
        """`floor_s` bounds all splits. Where they are too many to list, it searches locally."""
        bounds, listed = self._bounds, self._guesses
        if not self.has_one_split:
            room = bounds.room(self._cutoff_s)
            if (count := splits.count(bounds, room)) > _MOST_LISTED:
                self._found.open_s = floor_s
                return self._found if may_pass_over else self._search_locally()
            listed = splits.every_split(bounds, room) if count else listed[:0]
        listed = self._hopeful(listed)
        is_small = bounds.slots.stages * self._candidate.spread.micro_batches <= _SMALL_STEP
        patience = inf if is_small and not self._candidate.order.entry.is_searched else _PATIENCE
        self._found.open_s = self._work_through(listed, bounds.tight_s(listed), patience)
        return self._found

    def leanest(self) -> Findings:
        if len(pool := self._guesses):
            pool = pool if self.has_one_split else splits.descended(self._bounds, pool[-1], 0)[0]
            self._simulate(pool[self._bounds.of(pool).excess_bytes.max(axis=1).argmin()])
        return self._found

    def _search_locally(self) -> Findings:
        """A split that overflows where its bound did not sends the search further."""
        here = self._guesses[splits.scores(self._bounds, self._guesses, 0).argmin()]
        for _ in range(_PATIENCE):
            unseen_bytes = self._unseen_bytes
            pool, floors_s = splits.descended(self._bounds, here, unseen_bytes)
            self._work_through(pool, floors_s, 1)
            if self._unseen_bytes is unseen_bytes:
                break
            here = pool[0]
        return self._found

    def _work_through(self, pool: Array, floors_s: Array, patience: float) -> float:
        """Simulate the split with the lowest bound until none can beat the best. Gives the lowest
        bound of those that are left when patience runs out."""
        fruitless = 0
        while len(pool):
            floors = self._bounds.of(pool)
            floors_s = np.maximum(floors_s, floors.step_s)
            is_hopeful = floors.fits & (floors_s < self._cutoff_s * (1 - ROUNDING))
            is_hopeful &= ~np.any(np.all(pool[:, None] >= self._too_many, axis=2), axis=1)
            order = np.argsort(floors_s.astype(np.float32), kind="stable")
            order = order[is_hopeful[order]]
            if not len(order) or fruitless >= patience:
                return float(floors_s[order].min(initial=inf))
            fruitless = 0 if self._simulate(pool[order[0]]) else fruitless + 1
            pool, floors_s = pool[order[1:]], floors_s[order[1:]]
        return inf

    def _hopeful(self, pool: Array) -> Array:
        if not len(pool):
            return pool
        floors = self._bounds.of(pool)
        hopeful: Array = pool[floors.fits & (floors.step_s < self._cutoff_s * (1 - ROUNDING))]
        return hopeful

    def _simulate(self, counts: Array) -> bool:
        """Whether it beats the cutoff."""
        if (split := tuple(counts.tolist())) in self._tried:
            return False
        self._tried.add(split)
        if (estimate := self._found.simulate(self._space, self._candidate, split)) is None:
            return False
        self._bounds.learn(estimate.setup.program, estimate.timeline)
        if not estimate.fits:
            self._note_overflow(counts, np.array(_excess_bytes(estimate)))
        elif estimate.step_time_s < self._cutoff_s:
            self._cutoff_s = estimate.step_time_s
            return True
        return False

    def _note_overflow(self, counts: Array, excess_bytes: Array) -> None:
        """In a stack, a device that overflows does so in every split that gives it as much."""
        bounds = self._bounds
        self._unseen_bytes = excess_bytes - bounds.of(counts[None]).excess_bytes[0]
        if bounds.prices.outline.is_stack and bounds.shape.is_known and bounds.slots.copies == 1:
            own_counts = counts * bounds.slots.holds.T[excess_bytes > 0]
            self._too_many = np.vstack([self._too_many, own_counts])


def _excess_bytes(estimate: Estimate) -> list[int]:
    return [(each.peak_memory_bytes or 0) - (each.capacity_bytes or 0) for each in estimate.devices]
