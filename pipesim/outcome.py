"""Judging results against a scenario's `expect` block."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pipesim.parity.result import Parity
from pipesim.results import Result
from pipesim.scenario import Scenario
from pipesim.scenario.expect import SERVING_BOUNDS, Expect, parse_bounds
from pipesim.simulation.estimate import Estimate

_NOT_BOUNDS = ("parity", "cause", "fits", "deadlock", "ties")


@dataclass(frozen=True)
class Expectation:
    key: str
    expected: Any
    found: Any
    holds: bool


@dataclass(kw_only=True)
class Run(Result):
    name: str
    estimate: Estimate
    parity: Parity | None
    """None for profiled costs."""
    expectations: list[Expectation]
    scenario: Scenario = field(repr=False)

    derived: ClassVar[tuple[str, ...]] = ("ok",)

    @property
    def ok(self) -> bool:
        """Whether every expectation holds, a failure that `expect` foretells included."""
        return all(expectation.holds for expectation in self.expectations)

    def __bool__(self) -> bool:
        """Whether the job is right, fits and meets its bounds. A foretold failure is false too."""
        is_right = self.parity is None or bool(self.parity)
        return self.ok and is_right and self.estimate.fits is not False


def judge(
    expect: Expect, estimate: Estimate | None = None, parity: Parity | None = None
) -> list[Expectation]:
    """Each expectation that these results can decide, the implied ones included."""
    return [
        *(_on_parity(expect, parity) if parity is not None else ()),
        *(_on_estimate(expect, estimate) if estimate else ()),
    ]


def _equal(key: str, expected: Any, found: Any) -> Expectation:
    return Expectation(key, expected, found, expected == found)


def _on_parity(expect: Expect, parity: Parity) -> Iterator[Expectation]:
    if expect.parity or parity.verdict:
        yield _equal("parity", expect.parity or "pass", parity.verdict)
    if expect.cause:
        yield _equal("cause", expect.cause, parity.cause)


def _on_estimate(expect: Expect, estimate: Estimate) -> Iterator[Expectation]:
    if expect.fits is not None or estimate.fits is not None:
        yield _equal("fits", expect.fits is not False, estimate.fits)
    if expect.deadlock is not None:
        yield _equal("deadlock", expect.deadlock, False)
    graph = estimate.setup.graph
    for weight, uses in (expect.ties or {}).items():
        yield _equal(f"ties.{weight}", uses, len(graph.users.get(weight, ())) if graph else 0)
    for key, text in expect:
        if key not in _NOT_BOUNDS and text is not None:
            found = getattr(estimate.serving if key in SERVING_BOUNDS else estimate, key)
            holds = found is not None and all(b.holds(found) for b in parse_bounds(key, text))
            yield Expectation(key, text, found, holds)
