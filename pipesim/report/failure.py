"""A scenario that gave no result, so that a report can say so in its place."""

from dataclasses import dataclass, field

from pipesim.errors import DeadlockError, ScenarioError
from pipesim.results import PYTHON_ONLY, Result
from pipesim.scenario import Scenario


@dataclass(kw_only=True)
class Failure(Result):
    name: str
    error: DeadlockError | ScenarioError = field(metadata=PYTHON_ONLY)
    scenario: Scenario | None = field(default=None, repr=False)
    """None if it could not be loaded."""
