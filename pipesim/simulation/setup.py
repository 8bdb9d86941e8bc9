"""A program that is ready to run, with or without tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from pipesim.cost.memory import MemoryCurve
from pipesim.job import Job
from pipesim.model.graph import Graph
from pipesim.partition.stages import Partition
from pipesim.program.program import Program
from pipesim.scenario import Scenario
from pipesim.schedule.actions import Schedule
from pipesim.simulation.layout import Layout
from pipesim.simulation.variation import varied


@dataclass(frozen=True, eq=False)
class Setup:
    layout: Layout
    schedule: Schedule
    program: Program
    asked: Scenario | None = None
    """Before its open keys were filled in. A `--set` applies to this one."""

    @classmethod
    def of(cls, layout: Layout, schedule: Schedule) -> Self:
        return cls(layout, schedule, varied(layout.program_for(schedule), layout.job))

    def memory_curves(self) -> Iterator[MemoryCurve]:
        """Runs the step."""
        return self.layout.memory_curves(self.program, self.program.run())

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
