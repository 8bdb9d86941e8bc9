"""Running one layout through the engine, exactly as `estimate` would run its scenario."""

from typing import NamedTuple

from pipesim.errors import ScenarioError
from pipesim.program.frameworks import Ties, framework_warnings, tie_remedy
from pipesim.search.space import Candidate, Space
from pipesim.simulation.estimate import Estimate, estimate
from pipesim.simulation.setup import prepare

Split = tuple[int, ...]


class Trial(NamedTuple):
    excess_bytes: int
    """By how much its fullest device overflows."""
    step_s: float
    candidate: Candidate
    split: Split | None

    @property
    def fits(self) -> bool:
        return self.excess_bytes == 0

    def beats(self, other: "Trial") -> bool:
        return (self.excess_bytes, self.step_s) < (other.excess_bytes, other.step_s)


def estimate_layout(
    space: Space, candidate: Candidate, split: Split | None
) -> tuple[Estimate, list[str]]:
    """Also gives what the user must add to the framework. The estimate includes the cost of it."""
    scenario = space.scenario_of(candidate, split)
    setup = prepare(scenario)
    if reasons := framework_warnings(setup.job, setup.partition):
        raise ScenarioError(reasons[0], "runtime.framework")
    switches, advice = tie_remedy(setup.job, Ties.of(setup.partition))
    requires = [advice] if advice else []
    for key in filter(scenario.runtime.states, list(switches)):
        del switches[key]
        requires.append(f"The plan keeps the scenario's `runtime.{key}`, which gets this wrong.")
    if switches:
        # A failure that the scenario expects belongs to the framework as it was.
        setup = prepare(scenario.updated(runtime=switches, expect={"parity": None, "cause": None}))
    return estimate(setup), requires
