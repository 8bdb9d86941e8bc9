"""The same layout under the framework that an export is for, or the reason why it cannot be."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from pipesim.errors import ScenarioError
from pipesim.frameworks import exportable
from pipesim.frameworks.base import Framework, Refusal, Ties, tie_remedy
from pipesim.frameworks.exportable import Switches, spelled
from pipesim.job import Job
from pipesim.scenario.loading import load
from pipesim.scenario.units import format_bytes
from pipesim.schedule.catalogue import entry_for
from pipesim.schedule.csv_format import to_csv
from pipesim.search.prepare import prepare
from pipesim.simulation.estimate import estimate
from pipesim.simulation.setup import Setup

_ONLY_WHERE_TIES_NEED_THEM = ("tie_gradient", "tie_group", "scale_grads")


class Retargeted(NamedTuple):
    setup: Setup
    notes: list[str]


def retargeted(source: Setup, framework: Framework, extra: Switches | None = None) -> Retargeted:
    """Each switch keeps its value where the target can run that. Elsewhere a stated value is an
    error, and a default is replaced. `extra` adds to what the framework lists."""
    switches = {**exportable.switches_of(framework), **(extra or {})}
    for limit in exportable.objections(framework, source.job, source.graph, switches):
        raise ScenarioError(limit.reason, limit.key)
    job = source.job
    remedy, _ = tie_remedy(job, Ties.of(source.partition))
    values, notes = {}, []
    for key, value in exportable.values(job, switches).items():
        choices = switches[key]
        values[key] = value if value in choices else choices[0]
        name = key.partition(".")[2]
        if values[key] != value and (name in remedy or name not in _ONLY_WHERE_TIES_NEED_THEM):
            notes.append(f"The export runs `{key}: {spelled(values[key])}`, not {spelled(value)}.")
    setup = under_framework(source, framework, values)
    return Retargeted(setup, notes + list(_left_to_the_user(job)))


def under_framework(source: Setup, framework: Framework, values: Mapping[str, Any]) -> Setup:
    """`values` are the switches to keep. Only those that are not the framework's own are stated."""
    job = source.job
    bare = load(job.scenario, {"runtime": {"framework": framework.name}} | _settled_layout(source))
    own = replace(job, stated=bare)
    changes = {key: value for key, value in values.items() if value != exportable.value(own, key)}
    overlaps = {}
    for traffic, choices in framework.overlap_choices(own).items():
        asked = job.runtime.overlaps(traffic)
        is_kept = asked in choices or exportable.is_chosen(job, "runtime.overlap")
        overlaps[traffic] = asked if is_kept else choices[0]
    if any(own.runtime.overlaps(traffic) != overlaps[traffic] for traffic in overlaps):
        changes["runtime.overlap"] = [traffic for traffic in overlaps if overlaps[traffic]]
    return prepare(load(bare, changes))


def as_asked(job: Job, source: Job) -> Job:
    """With the stated switches that the target lacks, so that it can write the nearest setting."""
    asked = {
        key: exportable.value(source, key)
        for key in job.framework.unsettable_switches
        if exportable.is_chosen(source, key)
    }
    return replace(job, stated=load(job.stated, asked))


def refuse_limits(framework: Framework, broken: Iterable[Refusal]) -> None:
    if found := list(broken):
        raise ScenarioError(" ".join(map(framework.sentence, found)), found[0].key)


def refuse_overflow(setup: Setup) -> None:
    """Also raises a deadlock, which would be a hang in the framework."""
    if overflow := estimate(setup).overflow:
        framework, training = setup.job.framework, setup.job.training
        has_masters = training and training.states("master_weights") and training.master_weights
        kept_masters = ", with the scenario's master weights," if has_masters else ""
        raise ScenarioError(
            f"under {framework.title}{kept_masters} this layout does not fit: "
            f"device {overflow.device} needs {format_bytes(overflow.peak_bytes)} and has "
            f"{format_bytes(overflow.capacity_bytes)}. "
            f"Plan with `runtime.framework: {framework.name}`.",
            "hardware.device",
        )


def _settled_layout(source: Setup) -> dict[str, Any]:
    """Keys that fix what a search chose, since other costs would make it choose anew."""
    pipeline, stages = source.job.pipeline, source.partition.stages
    keys: dict[str, Any] = {}
    if entry_for(pipeline.schedule).is_searched:
        rows = [row.split(",") for row in to_csv(source.schedule).splitlines()]
        keys |= {"pipeline.schedule": rows, "pipeline.max_in_flight": None}
    if pipeline.split in ("balanced", "memory"):
        named = [{"layers": [layer.name for layer in stage.layers]} for stage in stages]
        keys |= {"pipeline.split": None, "pipeline.stages": named}
    elif isinstance(pipeline.split, list):  # which may be its framework's own, and so unstated
        keys["pipeline.split"] = pipeline.split
    return keys


def _left_to_the_user(job: Job) -> Iterator[str]:
    if job.training and not job.training.states("lr"):
        yield "The scenario has no `training.lr`, so give the learning rate yourself."
