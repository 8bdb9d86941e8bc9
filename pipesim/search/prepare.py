"""From a scenario to its program, through whichever searches it asks for.

Those are imported only then, which keeps the start short.
"""

from dataclasses import replace

from pipesim.scenario import Scenario
from pipesim.scenario.loading import load
from pipesim.schedule.catalogue import entry_for
from pipesim.schedule.csv_format import written_schedule
from pipesim.schedule.validate import validated
from pipesim.simulation.estimate import Estimate, FindRemedies, estimate, no_remedies
from pipesim.simulation.layout import lay_out
from pipesim.simulation.overflow import Changes
from pipesim.simulation.resume import before_resume
from pipesim.simulation.setup import Setup


def prepare(scenario: Scenario) -> Setup:
    return replace(_set_up(scenario), asked=scenario)


def with_changes(setup: Setup, changes: Changes) -> Setup:
    """What the user would get by adding these to the command with `--set`."""
    return prepare(load(setup.asked or setup.scenario, changes))


def _set_up(scenario: Scenario) -> Setup:
    if scenario.serving:
        from pipesim.search.serving import prepared

        return prepared(scenario)
    if scenario.pipeline.split == "memory" and not scenario.model.costs:
        from pipesim.search.auto.memory import packed

        setup = packed(scenario, _scheduled)
    else:
        setup = _scheduled(scenario)
    before_resume(setup)  # so that every command refuses degrees that could not have run
    return setup


def estimated(setup: Setup, find_remedies: FindRemedies = no_remedies) -> Estimate:
    """Of one step or, with `serving`, of all the requests."""
    if setup.job.serving:
        from pipesim.serving.estimate import estimate as of_requests

        return of_requests(setup, find_remedies=find_remedies)
    return estimate(setup, find_remedies)


def _scheduled(scenario: Scenario) -> Setup:
    """For a scenario that settles its number of devices."""
    written, entry = written_schedule(scenario.pipeline), entry_for(scenario.pipeline.schedule)
    layout = lay_out(scenario, written)
    if entry.is_searched:
        from pipesim.search.auto.schedule import automatic

        return Setup.of(*automatic(scenario, layout))
    partition, micro_batches = layout.partition, layout.job.micro_batches
    if written:
        schedule = validated(written, partition, micro_batches, scenario.trains)
    else:
        schedule = entry.schedule(partition.placement, micro_batches, scenario.trains)
    if scenario.pipeline.split == "balanced":
        from pipesim.search.auto.balanced import rebalanced

        layout = rebalanced(layout, schedule)
    return Setup.of(layout, schedule)
