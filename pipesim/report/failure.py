"""A scenario that gave no result, so that the terminal and the report can say so in its place."""

from dataclasses import dataclass, field

from pipesim.errors import DeadlockError, ScenarioError
from pipesim.report.summary import Fact
from pipesim.results import PYTHON_ONLY, Result
from pipesim.scenario import Scenario
from pipesim.search.advice import unblocking
from pipesim.simulation.overflow import as_options


@dataclass(kw_only=True)
class Failure(Result):
    name: str
    error: DeadlockError | ScenarioError = field(metadata=PYTHON_ONLY)
    scenario: Scenario | None = field(default=None, repr=False)
    """None if it could not be loaded."""

    def answer(self) -> Fact:
        if isinstance(self.error, DeadlockError):
            return Fact("Schedule", "DEADLOCKS", "devices wait for each other for ever", "bad")
        return Fact("Scenario", "DID NOT RUN", str(self.error), "bad")

    def expect_line(self) -> list[Fact]:
        if not (self._deadlocked and self._deadlocked.expect.given()):
            return []
        if self._deadlocked.expect.deadlock:
            return [Fact("Expect", "met", "the scenario expects deadlock true")]
        return [Fact("Expect", "NOT MET", "the step never ends", "bad")]

    def advice(self) -> list[Fact]:
        if self._deadlocked and (changes := unblocking(self._deadlocked)):
            return [Fact("Try", "the step runs to its end", paste=as_options(changes))]
        return []

    @property
    def _deadlocked(self) -> Scenario | None:
        return self.scenario if isinstance(self.error, DeadlockError) else None
