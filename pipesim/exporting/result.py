"""What `export` gives."""

from dataclasses import dataclass, field
from typing import Any

from pipesim.results import Result
from pipesim.scenario import Scenario


@dataclass(kw_only=True)
class Export(Result):
    to: str
    text: str
    """The file: shell arguments, Python, or CSV."""
    settings: dict[str, Any]
    """The same facts as data."""
    notes: list[str] = field(default_factory=list)
    """What the user must still supply, and each default that the target's own replaced."""
    scenario: Scenario = field(repr=False)
    """What the export runs: the same layout, under the target framework."""

    def __str__(self) -> str:
        return self.text
