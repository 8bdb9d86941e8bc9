"""The searches of serving."""

from pipesim.scenario import Scenario
from pipesim.schedule.catalogue import entry_for
from pipesim.serving.resolve import lay_out_serving
from pipesim.simulation.setup import Setup


def prepared(scenario: Scenario) -> Setup:
    layout = lay_out_serving(scenario)
    schedule = entry_for("1f1b").schedule(layout.partition.placement, 1, False)
    return Setup.of(layout, schedule)
