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
from pipesim.search.plan.explorer import Explorer, Lead
from pipesim.search.plan.space import Candidate, Order, Spread
from pipesim.search.plan.split_search import Findings
from pipesim.search.results import Effort
from pipesim.search.trial import Trial
from pipesim.search.workers import Workers

_WIDEST_ROUND = 32
_MOST_SIMULATIONS = 20_000
_MOST_AUTO_SIMULATIONS = 50
"""Each is a search through dozens of schedules."""


class Planner:
    """Finds the best layout of each of the `top` best families."""

    def __init__(self, explorer: Explorer, top: int, to_beat_s: float = inf):
        self._explorer, self._top, self._to_beat_s = explorer, top, to_beat_s
        space = explorer.space
        self._spreads = [spread for spread in space.spreads if space.orders(spread)]
        self._candidates = sum(len(space.orders(spread)) for spread in self._spreads)
        self._family = _family_rule(self._spreads, space.orders)
        self._best: dict[Hashable, Trial] = {}
        self._leads: list[tuple[float, int, Lead]] = []
        self._arrivals = count()
        self._open: dict[Candidate, float] = {}
        self._simulated: set[Candidate] = set()
        self._simulations = 0
        is_auto = entry_for(space.scenario.pipeline.schedule).is_searched
        self._most_simulations = _MOST_AUTO_SIMULATIONS if is_auto else _MOST_SIMULATIONS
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
        unsettled = {each for each, floor_s in self._open.items() if self._may_win(each, floor_s)}
        simulated, passed_over = len(self._simulated), len(unsettled - self._simulated)
        pruned = self._candidates - simulated - passed_over
        return Effort(self._candidates, pruned, simulated, passed_over, self._simulations)

    def run(self, workers: Workers, progress: Progress, until_one_fits: bool = False) -> None:
        outlooks = zip(map(self._explorer.outlook, self._spreads), self._spreads, strict=True)
        waiting = sorted(outlooks)
        for index in count(1):
            width = min(index, _WIDEST_ROUND)
            waiting = [entry for entry in waiting if entry[0].floor_s < self._bar_s]
            spreads, waiting = [spread for _, spread in waiting[:width]], waiting[width:]
            leads = self._next_leads(width, only_probes=bool(spreads))
            if not (leads or spreads) or (until_one_fits and self._best):
                return
            answers = workers.map(_call, [*map(self._pursuit, leads), *map(self._survey, spreads)])
            for lead, found in zip(leads, answers, strict=False):
                self._record(lead, found)
            for lead in chain.from_iterable(answers[len(leads) :]):
                self._queue(lead)
            left = len(self._leads) + sum(len(self._explorer.space.orders(s)) for _, s in waiting)
            progress("planning", max(0, self._candidates - left), self._candidates)

    def _next_leads(self, width: int, only_probes: bool) -> list[Lead]:
        """While spreads remain, only a few that promise a better cutoff to survey them with."""
        leads: list[Lead] = []
        rivals, put_back = set(), []
        while self._leads and len(leads) < (self._top if only_probes else width):
            entry = heappop(self._leads)
            lead, family = entry[-1], self._family(entry[-1].candidate)
            is_ahead = lead.promise_s < self._cutoff_s(lead.candidate)
            if not self._may_win(lead.candidate, lead.floor_s):
                continue
            if self._simulations > self._most_simulations:
                self._open[lead.candidate] = lead.floor_s
            elif only_probes and lead.promise_s >= self._bar_s:
                put_back.append(entry)
                break
            elif only_probes and (lead.is_probed or not (is_ahead and lead.has_fitting_guess)):
                put_back.append(entry)
            elif is_ahead and family in rivals:
                put_back.append(entry)  # a rival that goes first may settle it
            else:
                leads.append(lead)
                rivals.add(family)
        for entry in put_back:
            heappush(self._leads, entry)
        return leads

    def _queue(self, lead: Lead) -> None:
        heappush(self._leads, (_rounded(lead.promise_s), next(self._arrivals), lead))

    def _survey(self, spread: Spread) -> Callable[[], list[Lead]]:
        orders = self._explorer.space.orders(spread)
        cutoffs_s = [(order, self._cutoff_s(Candidate(spread, order))) for order in orders]
        return partial(Explorer.survey, self._explorer, spread, cutoffs_s)

    def _pursuit(self, lead: Lead) -> Callable[[], Findings]:
        return partial(Explorer.pursue, self._explorer, lead, self._cutoff_s(lead.candidate))

    def _record(self, lead: Lead, found: Findings) -> None:
        self._simulations += found.simulations
        self.errors += found.errors
        if found.simulations:
            self._simulated.add(lead.candidate)
        if found.open_s < inf:
            self._open[lead.candidate] = found.open_s
        if found.promise_s < inf:
            self._queue(lead._replace(promise_s=found.promise_s, is_probed=True))
        if (trial := found.best) is None:
            return
        family = self._family(trial.candidate)
        if not trial.fits:
            self.closest = min(self.closest or trial, trial, key=_rank)
        else:
            self._best[family] = min(self._best.get(family, trial), trial, key=_rank)
            self.best = sorted(self._best.values(), key=_rank)[: self._top]

    @property
    def _bar_s(self) -> float:
        """What a new family has to beat."""
        last_s = self.best[-1].step_s if len(self.best) == self._top else inf
        return min(last_s, self._to_beat_s)

    def _cutoff_s(self, candidate: Candidate) -> float:
        own = self._best.get(self._family(candidate))
        return min(self._bar_s, own.step_s if own else inf)

    def _may_win(self, candidate: Candidate, floor_s: float) -> bool:
        return floor_s < self._cutoff_s(candidate) * (1 - ROUNDING)


def _family_rule(
    spreads: Sequence[Spread], orders: Callable[[Spread], list[Order]]
) -> Callable[[Candidate], Hashable]:
    """Plans really differ if their degrees or schedules do. Where the scenario fixes all of those,
    any difference but the split will do."""

    def by_degrees_and_schedule(candidate: Candidate) -> Hashable:
        return candidate.spread[:3], candidate.order.schedule

    candidates = (Candidate(spread, order) for spread in spreads for order in orders(spread))
    families = map(by_degrees_and_schedule, candidates)
    first = next(families, None)
    return by_degrees_and_schedule if any(each != first for each in families) else lambda each: each


def _rank(trial: Trial) -> tuple[int, float]:
    return trial.excess_bytes, _rounded(trial.step_s)


def _rounded(time_s: float) -> float:
    """So that among equals the first, which is the simplest, stays first."""
    return float(f"{time_s:.10g}")


def _call(task: Callable[[], Any]) -> Any:
    return task()
