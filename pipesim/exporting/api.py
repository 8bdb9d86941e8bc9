"""`pipesim.export`."""

from pathlib import Path

from pipesim.errors import ScenarioError, suggest
from pipesim.exporting import deepspeed, megatron, pytorch
from pipesim.exporting.result import Export
from pipesim.files import write_text
from pipesim.scenario.loading import Source, load
from pipesim.simulation.setup import prepare

TARGETS = {
    "megatron": megatron.export,
    "deepspeed": deepspeed.export,
    "torch": pytorch.export,
    "torch-csv": pytorch.export_csv,
}


def export(source: Source, to: str, output: str | Path | None = None) -> Export:
    """The scenario in a framework's own terms. What cannot run there as planned is an error."""
    if to.lower() not in TARGETS:
        raise ScenarioError(f"cannot export to {to!r}. {suggest(to, TARGETS)}")
    scenario = load(source)
    with scenario.locating_errors():
        result = TARGETS[to.lower()](prepare(scenario))
    if output:
        write_text(output, result.text)
    return result
