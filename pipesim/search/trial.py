"""Running one layout through the engine, exactly as `estimate` would run its scenario."""

from typing import NamedTuple

from pipesim.errors import ScenarioError
from pipesim.frameworks.base import Ties, tie_remedy
from pipesim.search.plan.space import Candidate, Space
from pipesim.search.prepare import prepare
from pipesim.search.remedies import remedies
from pipesim.simulation.estimate import Estimate, estimate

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
    if reasons := setup.layout.refusals:
        raise ScenarioError(reasons[0], "runtime.framework")
    # What the scenario remedies already is required all the same.
    runtime = scenario.runtime
    unaided = setup.job.changed(runtime={"remedies": None}) if runtime.remedies else setup.job
    switches, advice = tie_remedy(unaided, Ties.of(setup.partition))
    requires = [advice] if advice else []
    for key in filter(runtime.states, list(switches)):
        del switches[key]
        requires.append(f"The plan keeps the scenario's `runtime.{key}`, which gets this wrong.")
    if switches:
        added = {"remedies": {**runtime.remedies, runtime.framework: switches}}
        # A failure that the scenario expects belongs to the framework as it was.
        setup = prepare(scenario.updated(runtime=added, expect={"parity": None, "cause": None}))
    return estimate(setup, remedies), requires
