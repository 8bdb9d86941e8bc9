"""`pipesim.export`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from pipesim.arguments import type_checked
from pipesim.errors import ScenarioError, suggest
from pipesim.exporting import deepspeed, pytorch, retargeting
from pipesim.exporting.result import Export
from pipesim.files import write_text
from pipesim.frameworks import FRAMEWORKS
from pipesim.frameworks.base import Framework
from pipesim.scenario.loading import Source, load
from pipesim.search.prepare import prepare
from pipesim.simulation.setup import Setup

_MODULES = {"deepspeed": deepspeed.export, "torch": pytorch.export, "torch-csv": pytorch.export_csv}
"""For the frameworks that have no launcher, and so get code."""


def targets() -> dict[str, Callable[[Setup], Export]]:
    launchers = (each for each in FRAMEWORKS.values() if type(each).launch is not Framework.launch)
    return {**{each.name: partial(_launch, each) for each in launchers}, **_MODULES}


@type_checked
def export(source: Source, to: str, output: str | Path | None = None) -> Export:
    """The scenario in a framework's own terms. What cannot run there as planned is an error."""
    if to.lower() not in targets():
        raise ScenarioError(f"cannot export to {to!r}. {suggest(to, targets())}")
    scenario = load(source)
    with scenario.locating_errors():
        if scenario.serving:
            raise ScenarioError(
                "cannot be exported: every target runs steps of fixed work.", "serving"
            )
        result = targets()[to.lower()](prepare(scenario))
    if output:
        write_text(output, result.text)
    return result


def _launch(framework: Framework, source: Setup) -> Export:
    setup, notes = retargeting.retargeted(source, framework)
    retargeting.refuse_limits(framework, framework.limits(setup.job, setup.partition))
    retargeting.refuse_overflow(setup)
    launch = framework.launch(retargeting.as_asked(setup.job, source.job), setup.partition)
    # The file itself says where it is not what the user stated.
    changes = (note for note in notes if any(key in note for key in framework.unsettable_switches))
    return Export(
        to=framework.name,
        text=launch.text + "".join(f"# {note}\n" for note in changes),
        settings=launch.settings,
        notes=[*notes, *launch.notes],
        scenario=setup.scenario,
    )
