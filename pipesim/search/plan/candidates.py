"""The choices that make up a layout, from the degrees down to the schedule."""

from typing import Any, NamedTuple

from pipesim.parallel.mesh import AXES, Mesh
from pipesim.schedule.catalogue import SCHEDULES, WRITTEN, Entry, entry_for

MODEL_AXES = [axis for axis in AXES if axis.name in Mesh().model_axes]
DEGREE_KEYS = ("pipeline", *(axis.key for axis in MODEL_AXES), "data")
Degrees = tuple[int, ...]
"""One for each of DEGREE_KEYS."""


class ParallelConfig(NamedTuple):
    """The choices that set what a layer costs."""

    degrees: Degrees
    micro_batch_size: int
    micro_batches: int
    zero: int
    sequence: bool
    recompute: str
    expert: int

    @property
    def pipeline(self) -> int:
        return self.degrees[0]

    @property
    def data(self) -> int:
        return self.degrees[-1]

    @property
    def model_degrees(self) -> Degrees:
        return self.degrees[1:-1]

    @property
    def parallel(self) -> dict[str, Any]:
        """As the keys of that section."""
        degrees = dict(zip(DEGREE_KEYS, self.degrees, strict=True))
        return degrees | {"expert": self.expert, "zero": self.zero, "sequence": self.sequence}


class ScheduleChoice(NamedTuple):
    """A schedule, and where its stages are."""

    schedule: str
    """A name, or `written` for the scenario's own rows."""
    placement: tuple[tuple[int, ...], ...]
    is_custom: bool = False
    """The schedule would not place them so by itself."""

    @property
    def entry(self) -> Entry:
        return entry_for(self.schedule)

    @property
    def keys(self) -> dict[str, Any]:
        """Of the `pipeline` section."""
        if self.entry is WRITTEN:
            return {}
        ranks = [devices[0] for devices in self.placement]
        if self.is_custom:
            return {"schedule": self.schedule, "placement": ranks}
        chunks = sum(0 in devices for devices in self.placement)
        is_regular = sum(map(len, self.placement)) == chunks * (1 + max(ranks))
        return {"schedule": self.schedule} | ({"chunks": chunks} if is_regular else {})

    def complexity(self) -> tuple[int, int, bool]:
        """Of equally fast plans, the one with the least of this wins."""
        position = 0 if self.entry is WRITTEN else list(SCHEDULES).index(self.schedule)
        return position, len(self.placement), self.is_custom


class Candidate(NamedTuple):
    """A layout but for its split."""

    config: ParallelConfig
    choice: ScheduleChoice
