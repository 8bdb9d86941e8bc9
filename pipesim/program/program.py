"""A workload together with what each of its tasks and messages means."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from pipesim.engine.simulate import Stuck, Work, simulate
from pipesim.engine.workload import Timeline, Workload
from pipesim.errors import DeadlockError
from pipesim.ops.tensors import Array
from pipesim.program.costs import Phase, Route
from pipesim.schedule.actions import Kind, Schedule

SIGNAL = -1
"""The route of a message that only orders two tasks, or that belongs to a phase."""
READY = -2
"""The route of a message by which a receiver tells a blocked sender that it has come."""


@dataclass(frozen=True, eq=False)
class Program:
    """Lanes 0 to `devices` - 1 are the devices. Each later lane is a place where several meet."""

    workload: Workload
    tasks: Schedule
    """What each task does. Its `device` column is the lane."""
    devices: int
    phases: Mapping[int, Phase]
    """For each ENTER, PHASE and LEAVE task."""
    routes: Sequence[Route]
    route: Array
    """For each message, its index in `routes`, or SIGNAL or READY."""

    @cached_property
    def device_tasks(self) -> list[slice]:
        starts = self.workload.lane_starts[: self.devices + 1].tolist()
        return [slice(*bounds) for bounds in pairwise(starts)]

    def label(self, task: int) -> str:
        return str(self.phases.get(task) or self.tasks[task])

    def describe(self, task: int) -> str:
        """In words, for those who do not read schedule files."""
        return (self.phases.get(task) or self.tasks[task]).in_words

    def _in_full(self, task: int) -> str:
        """A schedule file's name for an action stays, so that its cell can be found."""
        words = self.describe(task)
        return words if task in self.phases else f"{self.label(task)} ({words})"

    def run(self, work: Work | None = None) -> Timeline:
        try:
            return simulate(self.workload, work)
        except Stuck as stuck:
            raise DeadlockError([self._describe_wait(each) for each in stuck.cycle]) from None

    def _describe_wait(self, message: int) -> str:
        waiter, awaited = int(self.workload.receiver[message]), int(self.workload.sender[message])
        awaited += int(self.route[message] == READY)
        lanes = self.tasks.device
        if lanes[awaited] >= self.devices:
            return f"device {lanes[waiter]} waits in {self._in_full(waiter)}"
        who = f"device {lanes[waiter]} waits at " if lanes[waiter] < self.devices else ""
        at = self._in_full(waiter) if who else f"{self._in_full(waiter)} waits"
        verb = "enter" if self.tasks[awaited].kind is Kind.ENTER else "run"
        what = "it" if self.label(awaited) == self.label(waiter) else self._in_full(awaited)
        return f"{who}{at} for device {lanes[awaited]} to {verb} {what}"
