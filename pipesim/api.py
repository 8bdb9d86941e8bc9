"""The public functions for one scenario. Each takes whatever `load` takes."""

from typing import TYPE_CHECKING, Any

from pipesim.arguments import type_checked
from pipesim.outcome import Run, judge
from pipesim.progress import Progress, silent
from pipesim.scenario import Scenario
from pipesim.scenario.loading import Source
from pipesim.scenario.loading import load as load
from pipesim.search.prepare import estimated, prepare
from pipesim.search.remedies import remedies
from pipesim.simulation.estimate import Estimate

if TYPE_CHECKING:
    from pipesim.parity.result import Parity


@type_checked
def estimate(source: Source) -> Estimate:
    """How fast is a step, and does it fit? Allocates no tensor."""
    scenario = load(source)
    with scenario.locating_errors():
        return estimated(prepare(scenario), remedies)


@type_checked
def verify(source: Source, *, strength: bool = False, progress: Progress = silent) -> "Parity":
    """Does the pipeline compute what one device computes?

    With `strength`, also plant each fault that applies, to list those that would be missed.
    """
    from pipesim.parity.simulated import verification

    scenario = load(source)
    with scenario.locating_errors():
        return verification.verify(prepare(scenario), progress, strength=strength)


@type_checked
def run(source: Source, *, progress: Progress = silent) -> Run:
    """The estimate, the parity check and the `expect` block, from one program."""
    from pipesim.parity.simulated import verification

    scenario = load(source)
    with scenario.locating_errors():
        setup = prepare(scenario)
        figures = estimated(setup, remedies)
        parity = verification.verify(setup, progress)
    return Run(
        name=scenario.name,
        estimate=figures,
        parity=parity if setup.graph else None,
        expectations=judge(scenario.expect, figures, parity),
        scenario=setup.scenario,
        warnings=list(dict.fromkeys(figures.warnings + parity.warnings)),
    )


def schema() -> dict[str, Any]:
    """The JSON Schema of a scenario file, for editors."""
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect} | Scenario.model_json_schema()
