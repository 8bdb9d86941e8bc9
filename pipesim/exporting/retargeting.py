"""The same layout under the framework that an export is for, or the reason why it cannot be."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from pipesim.errors import ScenarioError
from pipesim.frameworks.base import Framework, Limit, Ties, tie_remedy
from pipesim.job import Job
from pipesim.scenario.loading import load
from pipesim.scenario.units import format_bytes
from pipesim.schedule.catalogue import entry_for
from pipesim.schedule.csv_format import to_csv
from pipesim.search.prepare import prepare
from pipesim.simulation.estimate import estimate
from pipesim.simulation.setup import Setup

Switches = Mapping[str, tuple[Any, ...]]
"""By dotted key, the values that an export can run. The first stands in for another's default."""

_SOUND_SWITCHES: Switches = {
    "runtime.tie_init": ("broadcast",),
    "runtime.tie_gradient": ("sum",),
    "runtime.tie_group": ("all",),
    "runtime.tie_order": ("agreed",),
    "runtime.tie_optimizer": ("same",),
    "runtime.tie_norm": ("once",),
    "runtime.replica_gradient": ("sum",),
    "runtime.loss_scaling": ("mean-of-means", "per-token"),
    "runtime.scale_grads": (False,),
    "runtime.clip_norm": ("global",),
    "runtime.decayed_weights": ("all", "matrices"),
    "runtime.recompute_rng": ("replay",),
    "runtime.overflow_check": ("global",),
    "runtime.weight_refresh": ("each-step",),
    "runtime.send_buffer": ("held",),
    "runtime.message_matching": ("tag",),
    "runtime.skip_tensors": ("sent",),
    "runtime.attention": ("flash", "unfused"),
    "runtime.cross_entropy": ("unfused",),
    "runtime.return_outputs": (False,),
    "runtime.sends": ("async",),
    "training.master_weights": (True,),
}
"""What every target can run. Each adds its `exported_switches`."""

_ONLY_WHERE_TIES_NEED_THEM = ("tie_gradient", "tie_group", "scale_grads")


class Retargeted(NamedTuple):
    setup: Setup
    notes: list[str]


def retargeted(source: Setup, framework: Framework, besides: Switches | None = None) -> Retargeted:
    """Each switch keeps its value where the target can run that. Elsewhere a stated value is an
    error, and a default gives way. `besides` adds to what the framework lists."""
    switches = {**_SOUND_SWITCHES, **framework.exported_switches, **(besides or {})}
    for limit in framework.inexpressible(source.job, source.graph):
        raise ScenarioError(limit.reason, limit.key)
    job, title = source.job, framework.title
    remedy, _ = tie_remedy(job, Ties.of(source.partition))
    values, notes = {}, []
    for key, value in _bearing(source, switches).items():
        choices = switches[key]
        if value not in choices and _is_chosen(job, key):
            usable = " or ".join(map(_spelled, choices))
            message = f"is {_spelled(value)}, which an export to {title} cannot run. Use {usable}."
            raise ScenarioError(message, key)
        values[key] = value if value in choices else choices[0]
        name = key.partition(".")[2]
        if values[key] != value and (name in remedy or name not in _ONLY_WHERE_TIES_NEED_THEM):
            notes.append(
                f"The export runs `{key}: {_spelled(values[key])}`, not {_spelled(value)}."
            )
    setup = under(source, framework, values)
    return Retargeted(setup, notes + list(_unsupplied(job)))


def chosen(source: Setup) -> dict[str, Any]:
    """The values that the user gave to the switches."""
    values = _bearing(source, _SOUND_SWITCHES)
    return {key: value for key, value in values.items() if _is_chosen(source.job, key)}


def _bearing(source: Setup, switches: Switches) -> dict[str, Any]:
    """The scenario's value for each of these switches that can change its job."""
    job, training = source.job, source.job.training
    bears = {
        "training.master_weights": training and job.model.dtype in ("fp16", "bf16"),
        "runtime.clip_norm": training and training.clip_grad_norm and job.pipeline_ranks > 1,
        "runtime.decayed_weights": training and training.decay_rate,
        "runtime.loss_scaling": training,
        "runtime.cross_entropy": training,
    }
    return {key: _value(job, key) for key in switches if bears.get(key, True)}


def under(source: Setup, framework: Framework, values: Mapping[str, Any]) -> Setup:
    """`values` are the switches to keep. Only those that are not the framework's own are stated."""
    job = source.job
    bare = load(job.scenario, {"runtime": {"framework": framework.name}} | _settled_layout(source))
    own = replace(job, stated=bare)
    changes = {key: value for key, value in values.items() if value != _value(own, key)}
    overlaps = {
        traffic: job.runtime.overlaps(traffic)
        if job.runtime.overlaps(traffic) in choices or _is_chosen(job, "runtime.overlap")
        else choices[0]
        for traffic, choices in framework.overlap_choices(own).items()
    }
    if any(own.runtime.overlaps(traffic) != overlaps[traffic] for traffic in overlaps):
        changes["runtime.overlap"] = [traffic for traffic in overlaps if overlaps[traffic]]
    return prepare(load(bare, changes))


def refuse_limits(framework: Framework, broken: Iterable[Limit]) -> None:
    if found := list(broken):
        raise ScenarioError(" ".join(map(framework.refusal, found)), found[0].key)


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


def refuse_first(faults: Mapping[str, Any], message: str) -> None:
    """`faults` has, by dotted key, what cannot be exported or else something false."""
    for key, what in faults.items():
        if what:
            raise ScenarioError(message.format(what), key)


def _value(job: Job, key: str) -> Any:
    section, name = key.split(".")
    return getattr(getattr(job, section), name)


def _is_chosen(job: Job, key: str) -> bool:
    """To state what the scenario's own framework does anyway is to choose nothing."""
    section, name = key.split(".")
    preset = job.framework.switches
    is_stated: bool = getattr(job.stated, section).states(name)
    return is_stated and _value(job, key) != preset.get(name)


def _spelled(value: Any) -> str:
    return str(value).lower()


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
    return keys


def _unsupplied(job: Job) -> Iterator[str]:
    if job.training and not job.training.states("lr"):
        yield "The scenario has no `training.lr`, so give the learning rate yourself."
