"""The two ways in which a scenario gives no result."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec

EXTRAS = {
    "onnx": ["onnx>=1.17"],
    "dask": ["dask[distributed]>=2025.1"],
    "torch": ["torch>=2.6", "transformers>=5"],
}
"""As in pyproject.toml. Whoever installed a wheel or a git URL has no clone to take them from."""


class ScenarioError(ValueError):
    """Bad input. Raise it with the dotted `key` at fault; the API adds the file and the line."""

    def __init__(self, message: str, key: str = "", file: str = "", line: int | None = None):
        super().__init__(message, key, file, line)
        self.message, self.key, self.file, self.line = message, key, file, line

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file and self.line else self.file
        return ": ".join(part for part in (place, self.key, self.message) if part)


class DeadlockError(RuntimeError):
    """Devices wait for each other for ever. `cycle` says who waits for whom, one link a line."""

    def __init__(self, cycle: list[str]):
        super().__init__(cycle)
        self.cycle = cycle
        self.expected = False
        """Whether the scenario's `expect` block foretold it."""

    def __str__(self) -> str:
        return "\n  ".join(["the schedule deadlocks in this wait cycle:", *self.cycle])


def suggest(found: object, choices: Iterable[str], most: int = 30) -> str:
    """A sentence with the nearest valid choice, or with the choices if none is near."""
    names = list(choices)
    listed = ", ".join(names[:most]) + (", ..." if len(names) > most else "")
    if near := get_close_matches(str(found)[:100].lower(), names, n=1):
        return f"Did you mean {near[0]!r}?"
    return f"Choose from: {listed}."


def require_extra(module: str, extra: str, purpose: str) -> None:
    """Refuse, with the way to install it, a feature whose optional dependency is absent."""
    if find_spec(module) is None:
        packages = " ".join(f'"{each}"' for each in EXTRAS[extra])
        raise ScenarioError(
            f"{purpose} needs the {module} package. Install it with: pip install {packages} "
            f'(in a clone of pipesim: pip install ".[{extra}]")'
        )
