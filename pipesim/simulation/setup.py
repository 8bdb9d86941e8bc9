"""From a scenario to a program that is ready to run, with or without tensors."""

from dataclasses import dataclass

from pipesim.job import Job
from pipesim.model.graph import Graph
from pipesim.partition.stages import Partition
from pipesim.program.program import Program
from pipesim.scenario import Scenario
from pipesim.schedule.actions import Schedule
from pipesim.schedule.catalogue import entry_for
from pipesim.schedule.validate import validated
from pipesim.schedule.written import written_schedule
from pipesim.simulation.layout import Layout, lay_out
from pipesim.simulation.variation import varied


@dataclass(frozen=True, eq=False)
class Setup:
    layout: Layout
    schedule: Schedule
    program: Program

    @property
    def job(self) -> Job:
        return self.layout.job

    @property
    def scenario(self) -> Scenario:
        return self.job.scenario

    @property
    def partition(self) -> Partition:
        return self.layout.partition

    @property
    def graph(self) -> Graph | None:
        return self.layout.partition.graph


def prepare(scenario: Scenario) -> Setup:
    """The searches are imported only where they are asked for, which keeps the start short."""
    if scenario.pipeline.split == "memory" and not scenario.model.costs:
        from pipesim.simulation.packing import packed

        return packed(scenario, prepare)
    written = written_schedule(scenario.pipeline)
    layout = lay_out(scenario, written)
    partition, micro_batches = layout.partition, layout.job.micro_batches
    entry = entry_for(scenario.pipeline.schedule)
    if written:
        schedule = validated(written, partition, micro_batches, scenario.trains)
    elif entry.is_searched:
        from pipesim.simulation.auto import automatic

        layout, schedule = automatic(scenario, layout)
    else:
        schedule = entry.schedule(partition.placement, micro_batches, scenario.trains)
    if scenario.pipeline.split == "balanced" and not entry.is_searched:
        from pipesim.simulation.balancing import rebalanced

        layout = rebalanced(layout, schedule)
    return Setup(layout, schedule, varied(layout.program_for(schedule), layout.job))
