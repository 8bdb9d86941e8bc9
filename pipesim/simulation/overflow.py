"""A step that does not fit: where, when, what holds the memory, and what would fit."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar

from pipesim.cost.memory import memory_curve
from pipesim.cost.stages import StageCosts
from pipesim.engine.workload import Timeline
from pipesim.errors import ScenarioError
from pipesim.job import Job
from pipesim.results import PYTHON_ONLY
from pipesim.scenario.loading import load
from pipesim.scenario.units import format_bytes, format_seconds
from pipesim.schedule.catalogue import entry_for
from pipesim.simulation.setup import Setup, prepare

Changes = dict[str, Any]
_MOST_REMEDIES = 3
_SEARCH_TASKS = 500_000
_FACTORS = (2, 4, 8, 16)


@dataclass(frozen=True)
class Remedy:
    """A change that has been simulated, and fits."""

    changes: Changes
    """By dotted key, as `--set` takes them."""
    peak_memory_bytes: int
    step_time_s: float

    def __str__(self) -> str:
        keys = " and ".join(f"{key}={str(value).lower()}" for key, value in self.changes.items())
        return (
            f"{keys} ({format_bytes(self.peak_memory_bytes)}, {format_seconds(self.step_time_s)})"
        )


@dataclass
class Overflow:
    """Of the device that is furthest past its capacity."""

    device: int
    time_s: float
    action: str
    """When, and in what, it first runs out."""
    peak_bytes: int
    capacity_bytes: int
    holders_bytes: dict[str, int]
    """What the peak is made of, largest first."""
    job: Job = field(metadata=PYTHON_ONLY, repr=False)
    refusals: list[str] = field(metadata=PYTHON_ONLY, repr=False)
    """What the framework objects to already. A remedy may add nothing to that."""
    tries: int = field(metadata=PYTHON_ONLY, repr=False)
    """How many changes may be simulated."""

    derived: ClassVar[tuple[str, ...]] = ("remedies", "message")

    @cached_property
    def remedies(self) -> list[Remedy]:
        """Those that need no more devices come first."""
        remedies: list[Remedy] = []
        tries = self.tries
        for idea in _ideas(self.job):
            for changes in idea[: tries if len(remedies) < _MOST_REMEDIES else 0]:
                tries -= 1
                if remedy := self._tried(changes):
                    remedies.append(remedy)
                    break
        return remedies

    @property
    def message(self) -> str:
        largest = islice(self.holders_bytes.items(), 3)
        holders = ", ".join(f"{kind.replace('_', ' ')} {format_bytes(n)}" for kind, n in largest)
        advice = "Try more devices or larger ones; `pipesim plan` searches the layouts."
        if self.remedies:
            advice = f"It would fit with {'; or '.join(map(str, self.remedies))}."
        return (
            f"Device {self.device} runs out of memory at {format_seconds(self.time_s)}, in "
            f"{self.action}. It needs {format_bytes(self.peak_bytes)} and has "
            f"{format_bytes(self.capacity_bytes)}: {holders}. {advice}"
        )

    def _tried(self, changes: Changes) -> Remedy | None:
        with suppress(ScenarioError):  # this model or schedule does not allow the change
            setup = prepare(load(self.job.scenario, changes))
            if not set(setup.layout.refusals) <= set(self.refusals):
                return None
            costs, program, timeline = setup.layout.costs, setup.program, setup.program.run()
            assert isinstance(costs, StageCosts)
            peak_bytes = 0
            for rank in range(program.devices):
                curve = memory_curve(costs, program, timeline, rank)
                if curve.excess_bytes > 0:
                    return None
                peak_bytes = max(peak_bytes, curve.peak_bytes)
            return Remedy(changes, peak_bytes, timeline.makespan_s)
        return None


def overflow_on(setup: Setup, timeline: Timeline, device: int) -> Overflow:
    costs, program = setup.layout.costs, setup.program
    assert isinstance(costs, StageCosts)
    curve = memory_curve(costs, program, timeline, device)
    first = int((curve.total_bytes > curve.capacity_bytes).argmax())
    holders = curve.at(int(curve.total_bytes.argmax()))
    task = program.device_tasks[device].start + first // 2
    return Overflow(
        device,
        float(curve.times_s[first]),
        program.label(task) if first else "loading the model",
        sum(holders.values()),
        curve.capacity_bytes,
        {kind: size for kind, size in sorted(holders.items(), key=lambda kv: -kv[1]) if size},
        setup.job,
        setup.layout.refusals,
        tries=max(1, _SEARCH_TASKS // len(program.tasks)),
    )


def _ideas(job: Job) -> Iterator[list[Changes]]:
    """Each list goes from the mildest change of one kind to the strongest."""
    parallel, training, batch = job.parallel, job.training, job.batch
    if job.runtime.attention == "unfused":
        yield [{"runtime.attention": "flash"}]
    if parallel.tensor > 1 and not parallel.sequence:
        yield [{"parallel.sequence": True}]
    if training and (leaner := entry_for(job.pipeline.schedule).leaner):
        yield [{"pipeline.schedule": leaner}]
    if training and job.replicas > 1:
        yield [{"parallel.zero": stage} for stage in range(parallel.zero + 1, 4)]
    size, batches = batch.micro_batch_size, job.micro_batches
    yield [
        {"batch.micro_batch_size": size // factor, "batch.batches_per_step": batches * factor}
        for factor in _FACTORS
        if size % factor == 0
    ]
    recomputing = (
        [{"training.recompute": "full"}] if training and training.recompute != "full" else []
    )
    yield recomputing
    for key, degree in (("pipeline", job.pipeline_ranks), ("tensor", parallel.tensor)):
        grown = [_grown(job, f"parallel.{key}", degree, factor) for factor in _FACTORS]
        yield grown + [grown[-1] | each for each in recomputing]


def _grown(job: Job, key: str, degree: int, factor: int) -> Changes:
    count = job.hardware.count
    return {key: degree * factor} | ({"hardware.count": count * factor} if count else {})
