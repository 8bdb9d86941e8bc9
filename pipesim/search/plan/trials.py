"""Running one layout on the engine."""

from dataclasses import dataclass, field, replace
from math import inf
from typing import NamedTuple

import numpy as np

from pipesim.engine.workload import Timeline
from pipesim.errors import DeadlockError, ScenarioError
from pipesim.frameworks.base import Ties, tie_remedy
from pipesim.ops.tensors import Array
from pipesim.partition.split import counts_of
from pipesim.program.program import Program
from pipesim.scenario import Scenario
from pipesim.schedule.catalogue import entry_for
from pipesim.search.plan.bounds.any_schedule import Machine
from pipesim.search.plan.candidates import Candidate
from pipesim.search.plan.space import Space
from pipesim.search.prepare import prepare
from pipesim.simulation.setup import Setup

Split = tuple[int, ...]

_NESTED_SEARCH = 40
"""Under `schedule: auto` or `split: balanced`, a trial is a search of about this many steps."""


class Trial(NamedTuple):
    excess_bytes: float
    """By how much its fullest device overflows what a plan may use."""
    step_s: float
    candidate: Candidate
    split: Split | None

    @property
    def fits(self) -> bool:
        return self.excess_bytes == 0


class TrialRun(NamedTuple):
    program: Program
    timeline: Timeline
    excess_bytes: Array
    """For each rank."""


@dataclass
class Expansion:
    """What came of looking at one candidate."""

    best: Trial | None = None
    """The fastest that fits or, failing that, the one that overflows least."""
    heuristic_s: float = inf
    """After a probe, what the first guesses suggest under the tight bound."""
    open_s: float = inf
    """The bound on the splits that were neither simulated nor ruled out."""
    simulations: int = 0
    work: float = 0.0
    """In the units of `Budget`."""
    errors: list[ScenarioError] = field(default_factory=list)

    def simulate(
        self, space: Space, candidate: Candidate, split: Split | None, machine: Machine | None
    ) -> TrialRun | None:
        """None if the layout cannot be run."""
        self.simulations += 1
        scenario = space.jobs.scenario_of(candidate, split)
        try:
            setup, _ = runnable(scenario)
            timeline = setup.program.run()
        except (ScenarioError, DeadlockError) as error:
            reason = error if isinstance(error, ScenarioError) else ScenarioError(str(error))
            self.errors.append(reason)
            self.work += 5
            return None
        peaks = [each.peak_bytes for each in setup.layout.memory_curves(setup.program, timeline)]
        excess_bytes = np.array(peaks) - machine.capacity_bytes if machine else np.zeros(1)
        is_balanced = scenario.pipeline.split == "balanced"
        split = counts_of(setup.partition) if is_balanced else split
        trial = Trial(max(0.0, float(excess_bytes.max())), timeline.makespan_s, candidate, split)
        self.best = min(self.best or trial, trial, key=lambda each: each[:2])

        steps = _NESTED_SEARCH if is_balanced or candidate.choice.entry.is_searched else 1
        layers = len(setup.graph.layers) if setup.graph else 0
        self.work += steps * (2 + layers / 6 + len(setup.program.tasks) / 1200)
        return TrialRun(setup.program, timeline, excess_bytes)


def runnable(scenario: Scenario) -> tuple[Setup, list[str]]:
    """As `estimate` would set it up, and what the user must add to the framework for it to be
    right. The setup includes the cost of that. Refuses what the framework would."""
    setup = prepare(scenario)
    if reasons := setup.layout.refusals:
        raise ScenarioError(reasons[0], "runtime.framework")
    # What the scenario remedies already is required all the same.
    runtime = scenario.runtime
    unaided = setup.job.changed(runtime={"remedies": None}) if runtime.remedies else setup.job
    switches, advice = tie_remedy(unaided, Ties.of(setup.partition))
    requires = [advice] if advice else []
    requires += setup.job.framework.requirements(setup.job, setup.partition, setup.schedule)
    for key in filter(runtime.states, list(switches)):
        del switches[key]
        requires.append(f"The plan keeps the scenario's `runtime.{key}`, which gets this wrong.")
    if not switches:
        return setup, requires
    added = {"remedies": {**runtime.remedies, runtime.framework: switches}}
    # A failure that the scenario expects belongs to the framework as it was.
    changes = {"runtime": added, "expect": {"parity": None, "cause": None}}
    pipeline = scenario.pipeline
    if entry_for(pipeline.schedule).is_searched or pipeline.split == "balanced":
        return prepare(scenario.updated(**changes)), requires  # a search may now choose otherwise
    # These switches change only the step's end, so the stages' costs stand.
    layout = replace(setup.layout, job=setup.job.changed(**changes))
    return Setup.of(layout, setup.schedule), requires
