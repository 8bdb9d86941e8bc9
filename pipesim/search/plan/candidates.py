"""The choices that make up a layout, from the degrees down to the schedule."""

from typing import Any, NamedTuple

from pipesim.schedule.catalogue import SCHEDULES, WRITTEN, Entry, entry_for


class LayerSharding(NamedTuple):
    """How the ranks of one stage share a layer. The fields are keys of `parallel`."""

    tensor: int = 1
    sequence: bool = False
    context: int = 1
    expert: int = 1
    expert_tensor: int = 1

    @property
    def ranks(self) -> int:
        """Those that work on one micro-batch together."""
        return self.tensor * self.context

    @property
    def expert_ranks(self) -> int:
        return self.expert * self.expert_tensor


class Degrees(NamedTuple):
    sharding: LayerSharding
    pipeline: int
    data: int

    @property
    def devices(self) -> int:
        return self.pipeline * self.sharding.ranks * self.data


class Zero(NamedTuple):
    stage: int = 0
    shard: int | None = None
    """Replicas in one ZeRO group, under HSDP."""


class RecomputeChoice(NamedTuple):
    policy: str = "none"
    modules: tuple[str, ...] = ()
    """Empty for those that the scenario has anyway."""

    @property
    def keys(self) -> dict[str, Any]:
        """Of the `training` section."""
        modules = {"recompute_modules": list(self.modules)} if self.modules else {}
        return {"recompute": self.policy} | modules


class ParallelConfig(NamedTuple):
    """The choices that set what a layer costs."""

    degrees: Degrees
    micro_batch_size: int = 1
    micro_batches: int = 1
    recompute: RecomputeChoice = RecomputeChoice()
    zero: Zero = Zero()

    @property
    def parallel(self) -> dict[str, Any]:
        """As the keys of that section."""
        sharding, pipeline, data = self.degrees
        zero = {"zero": self.zero.stage, "shard": self.zero.shard}
        return {"pipeline": pipeline, "data": data, **sharding._asdict(), **zero}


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


class ScheduleStyle(NamedTuple):
    """All that a layer's cost depends on in a schedule, so that many share one costing."""

    interleaves: bool = True
    pairing: str | None = None
    """The schedule's name, if the framework runs its passes in pairs."""


class Candidate(NamedTuple):
    """A layout but for its split."""

    config: ParallelConfig
    choice: ScheduleChoice
