"""Where a plan's lead comes from: the baseline becomes the plan one change at a time.

The engine times each layout on the way. Where the old split or schedule cannot take a change, it
gives way at once. A layout that still cannot run is skipped, so that its change counts with the
next. One that overflows is timed all the same.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import filterfalse
from typing import Any, NamedTuple

from pipesim.errors import DeadlockError, ScenarioError
from pipesim.job import Job
from pipesim.partition.split import counts_of
from pipesim.scenario import Scenario
from pipesim.schedule.catalogue import entry_for
from pipesim.search.plan.space.jobs import overlapped
from pipesim.search.plan.trials import runnable
from pipesim.search.results import Gain, Plan
from pipesim.simulation.resolve import filled
from pipesim.simulation.setup import Setup

_DEGREES = ("pipeline", "tensor", "context", "data", "expert", "expert_tensor")
_SCHEDULE: dict[str, tuple[str, ...]] = {
    "pipeline": ("schedule", "chunks", "placement", "max_in_flight")
}
_STEPS: tuple[dict[str, tuple[str, ...]], ...] = (
    {"parallel": (*_DEGREES, "sequence")},
    {"parallel": ("zero", "shard")},
    {"batch": ("micro_batch_size", "rounds")},
    {"training": ("recompute", "recompute_modules")},
    _SCHEDULE,
    {"runtime": ("overlap",)},
)
"""The keys of each change, by section. The split comes last."""


class _Stop(NamedTuple):
    setup: Setup
    step_s: float


def compare(plan: Plan, baseline: Plan) -> None:
    """Sets the plan's `speedup` and `gains`."""
    plan.speedup = baseline.step_time_s / plan.step_time_s if plan.step_time_s else None
    before, last = (_Stop(each.estimate.setup, each.step_time_s) for each in (baseline, plan))
    for stop in (*_stops(before.setup.job, last.setup.job.stated), last):
        saved_s = before.step_s - stop.step_s
        changes = [*_changes(before.setup, stop.setup)]
        if stop is last and (split := _new_split(before.setup, last.setup)):
            changes.append(split)
        if saved_s and (changes or stop is last):
            plan.gains.append(Gain(", ".join(changes) or "what the plan requires", saved_s))
        before = stop if changes else before


def _stops(job: Job, goal: Scenario) -> Iterator[_Stop]:
    batch = {"global_size": job.global_batch_size, "batches_per_step": None}
    here = filled(job.stated, batch=batch, hardware={"count": None}).updated(measured=None)
    pending: dict[str, dict[str, Any]] = {}
    for step in _STEPS:
        if not (changes := dict(_differences(here, goal, step))):
            continue
        pending = pending | {name: pending.get(name, {}) | changes[name] for name in changes}
        even = pending.get("pipeline", {}) | {"split": "even", "stages": None}
        rescheduled = even | dict(_differences(here, goal, _SCHEDULE)).get("pipeline", {})
        for keys in (pending, pending | {"pipeline": even}, pending | {"pipeline": rescheduled}):
            with suppress(ScenarioError, DeadlockError):
                setup, _ = runnable(layout := here.updated(**keys))
                yield _Stop(setup, setup.program.run().makespan_s)
                here, pending = layout, {}
                break


def _differences(
    here: Scenario, goal: Scenario, step: dict[str, tuple[str, ...]]
) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, keys in step.items():
        own, wanted = getattr(here, name), getattr(goal, name)
        if own and any(getattr(own, key) != getattr(wanted, key) for key in keys):
            yield name, {key: wanted.given().get(key) for key in keys}


def _changes(before: Setup, after: Setup) -> Iterator[str]:
    words = zip(_settings(before), _settings(after), strict=True)
    yield from (new for old, new in words if old != new)
    if gained := [*filterfalse(before.job.runtime.overlaps, overlapped(after.job))]:
        yield f"overlapping {_listed(gained)} traffic"
    if _has_local_tie(after) and not _has_local_tie(before) and after.partition.devices > 1:
        yield "the tie on one device"


def _settings(setup: Setup) -> Iterator[str]:
    job, chunks = setup.job, max(map(len, setup.partition.stages_on))
    parallel, batch, training = job.parallel, job.batch, job.training
    yield from (f"{key.replace('_', ' ')} {getattr(parallel, key)}" for key in _DEGREES)
    yield f"sequence parallelism {'on' if parallel.sequence else 'off'}"
    yield f"ZeRO {parallel.zero}" + (f" in groups of {parallel.shard}" if parallel.shard else "")
    yield f"micro-batch size {batch.micro_batch_size}"
    yield "one call of the schedule" if batch.rounds == 1 else f"{batch.rounds} rounds"
    if training:
        modules = f" of {_listed(training.recompute_modules)}"
        yield f"recompute {training.recompute}" + modules * (training.recompute == "selective")
    yield entry_for(job.pipeline.schedule).name + (f" with {chunks} chunks" if chunks > 1 else "")


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def _new_split(before: Setup, after: Setup) -> str | None:
    if after.graph is None or _stages(before) == _stages(after):
        return None
    if after.job.pipeline.stages:
        return "the stated stages"
    return "the uneven split" if len(set(counts_of(after.partition))) > 1 else "the even split"


def _stages(setup: Setup) -> list[tuple[int, tuple[int, ...]]]:
    return [(len(stage.layers), stage.devices) for stage in setup.partition.stages]


def _has_local_tie(setup: Setup) -> bool:
    return any(len(tie.devices) == 1 for tie in setup.partition.ties)
