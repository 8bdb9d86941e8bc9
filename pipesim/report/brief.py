"""A result in Python: `repr` is one line, and `str` a few."""

from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

from pipesim.parity.result import Parity
from pipesim.report import summary, sweeps
from pipesim.report.summary import Fact
from pipesim.report.text import count, heading, one_line, shortened, value_of
from pipesim.results import Result
from pipesim.search.results import Sweep

_LONGEST_VALUE = 60


def as_repr(result: Result) -> str:
    name = getattr(getattr(result, "scenario", None), "name", "")
    title = f"{type(result).__name__} {shortened(one_line(name), _LONGEST_VALUE)}".strip()
    facts = (f"{fact.label.lower()} {fact.value}" for fact in _facts(result))
    return f"<{title}: {', '.join(facts)}>"


def as_str(result: Result) -> str:
    facts = _facts(result)
    facts += [Fact("Warning", warning) for warning in result.warnings[:3]]
    width = max(len(fact.label) for fact in facts) + 2
    return "\n".join(fact.label.ljust(width) + one_line(fact.text) for fact in facts)


def _facts(result: Result) -> list[Fact]:
    if isinstance(result, Sweep):
        return [*sweeps.answers(result), *sweeps.expect_line(result)]
    facts = [*summary.answers(result), *summary.expect_line(result)] or list(_contents(result))
    parity = getattr(result, "parity", result)
    if isinstance(parity, Parity) and parity.cause:
        facts.append(Fact("Cause", parity.cause))
    return facts


def _contents(result: Result) -> Iterator[Fact]:
    """Of a result that answers none of the three questions: its values, and its lists' lengths."""
    for field in fields(result):
        value, label = getattr(result, field.name), heading(field.name).capitalize()
        if isinstance(value, str) and "\n" in value:
            yield Fact(label, count(len(value.splitlines()), "line"))
        elif isinstance(value, str | int | float | Path) and field.name != "pipesim_version":
            yield Fact(label, shortened(value_of(field.name, value), _LONGEST_VALUE))
        elif isinstance(value, list | dict) and value and field.name != "warnings":
            yield Fact(label, f"({count(len(value), 'entry', 'entries')})")
