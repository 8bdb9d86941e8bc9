"""From a scenario to its job: filling in what it leaves open, and checking what it states."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from pipesim import limits
from pipesim.errors import ScenarioError
from pipesim.hardware.cluster import devices_of
from pipesim.job import Job, count_micro_batches, count_replicas
from pipesim.model.graph import Graph
from pipesim.model.sources import build_graph
from pipesim.partition.stages import Placement
from pipesim.scenario import Scenario
from pipesim.schedule.catalogue import entry_for
from pipesim.schedule.csv_format import WrittenSchedule
from pipesim.simulation.unused_keys import (
    refuse_unused_expert_keys,
    refuse_unused_keys,
    refuse_unused_loss_scale,
)


class Resolved(NamedTuple):
    job: Job
    placement: Placement
    graph: Graph | None
    """None for profiled costs."""


def resolve(scenario: Scenario, written: WrittenSchedule | None = None) -> Resolved:
    refuse_unused_keys(scenario, lambda bare: _resolve(bare, written).job)
    return _resolve(scenario, written)


def _resolve(scenario: Scenario, written: WrittenSchedule | None) -> Resolved:
    scenario, placement = complete(scenario, written)
    interleaves = _interleaves(placement)
    if scenario.model.costs:
        if scenario.hardware.device is not None:
            devices_of(scenario.hardware)  # unused, but a mistake in it is still refused
        job = Job(scenario, interleaves, None)
        if job.has_short_micro_batch:
            message = "leaves a shorter last micro-batch, for which `model.costs` has no time."
            raise ScenarioError(f"{message} Use whole micro-batches.", "batch.global_size")
        return Resolved(job, placement, None)
    graph = build_graph(scenario)
    kind = devices_of(scenario.hardware)[0].kind
    job = Job(_with_model_defaults(scenario, graph), interleaves, kind)
    if scenario.pipeline.split is None and not scenario.pipeline.stages:
        job = _with_own_split(job, graph, len(placement))
    refuse_unused_loss_scale(job)
    if graph.traced and job.has_short_micro_batch:
        message = "leaves a short last micro-batch, but a model is traced at one size."
        raise ScenarioError(f"{message} Make the micro-batches divide it.", "batch.global_size")
    refuse_unused_expert_keys(job, graph)
    return Resolved(job, placement, _with_short_micro_batch(graph, job))


def _with_own_split(job: Job, graph: Graph, stages: int) -> Job:
    """The framework's, if that is not the even one. It stays unstated, as its other defaults do."""
    blocks = sum(layer.is_block for layer in graph.layers)
    if not (split := blocks >= stages and job.framework.own_split(blocks, stages)):
        return job
    unsplit = filled(job.stated, pipeline={"split": None})
    pipeline = unsplit.pipeline.with_defaults({"split": split})
    return replace(job, stated=unsplit.model_copy(update={"pipeline": pipeline}))


def _with_short_micro_batch(graph: Graph, job: Job) -> Graph:
    """The graph with the shapes of each micro-batch, if the last has fewer samples."""
    if not job.has_short_micro_batch:
        return graph
    size = job.last_micro_batch_size
    if not (graph.transformer or graph.uneven_inputs):
        try:  # a batch norm, or a file with a fixed batch, cannot take every size
            build_graph(job.stated.updated(batch={"micro_batch_size": size, "global_size": None}))
        except ScenarioError as error:
            message = f"leaves a last micro-batch of {size}, which the model cannot take ({error})"
            raise ScenarioError(message, "batch.global_size") from None
    usual = {name: each.spec for name, each in graph.inputs.items()}
    *full, last = graph.uneven_inputs or [usual] * job.step_micro_batches
    short = {
        name: replace(spec, shape=(size, *spec.shape[1:]))
        for name, spec in {**usual, **last}.items()
    }
    return replace(graph, uneven_inputs=(*full, short))


def _with_model_defaults(scenario: Scenario, graph: Graph) -> Scenario:
    model, pipeline = scenario.model, scenario.pipeline
    if (
        model.recsys or graph.traced
    ) and scenario.training:  # its default loss is not the usual one
        op = graph.losses[0].body.nodes[-1].op.name
        scenario = scenario.updated(training={"loss": scenario.training.loss.given() | {"op": op}})
    return filled(
        scenario,
        model={
            "dtype": graph.dtype,
            "weights": model.weights or ("pretrained" if graph.stored else "random"),
            "transformer": model.transformer
            and model.transformer.with_defaults(dict(graph.transformer or {})),
        },
        pipeline={"split": pipeline.split or (None if pipeline.stages else "even")},
    )


def filled(scenario: Scenario, **sections: dict[str, Any]) -> Scenario:
    """As `Scenario.updated`, for values that were derived from a valid scenario and so need no
    second validation."""
    changed = {name: getattr(scenario, name).model_copy(update=sections[name]) for name in sections}
    return scenario.model_copy(update=changed)


def complete(scenario: Scenario, written: WrittenSchedule | None) -> tuple[Scenario, Placement]:
    """The scenario with every degree and count stated, and the devices of each stage."""
    placement = _placement(scenario, written)
    devices = 1 + max(map(max, placement))
    replicas = count_replicas(scenario, devices)
    micro_batches = count_micro_batches(
        scenario, replicas, written.micro_batches if written else None
    )
    _check_size(scenario, placement, devices, micro_batches * scenario.batch.rounds)
    pipeline = {}
    if sum(map(len, placement)) % devices == 0:
        pipeline["chunks"] = sum(map(len, placement)) // devices
    completed = filled(
        scenario,
        parallel={"pipeline": devices, "data": replicas},
        batch={"batches_per_step": micro_batches},
        pipeline=pipeline,
    )
    return completed, placement


def _check_size(scenario: Scenario, placement: Placement, devices: int, micro_batches: int) -> None:
    stages, chunks = len(placement), _most_chunks(placement)
    schedule = entry_for(scenario.pipeline.schedule)
    actions = 3 * stages * micro_batches
    if schedule.has_barriers:  # its copies are actions too, as are two barriers in each cycle
        actions = 2 * actions + 2 * devices * (micro_batches + 2 * stages)
    elif scenario.runtime.sends == "blocking":  # each rendezvous takes as much room as an action
        actions *= 2
    sizes = [
        (actions, "actions", limits.ACTIONS),
        (3 * chunks * micro_batches, "actions on one device", limits.DEVICE_ACTIONS),
        (actions * chunks * schedule.is_searched, "choices for `auto`", limits.AUTO_CHOICES),
    ]
    for count, what, limit in sizes:
        if count > limit:
            message = f"makes about {count:,} {what}, past the limit of {limit:,}."
            advice = "Use fewer micro-batches or stages."
            raise ScenarioError(f"{message} {advice}", "batch.batches_per_step")


def _most_chunks(placement: Placement) -> int:
    return max(Counter(chain.from_iterable(placement)).values())


def _placement(scenario: Scenario, written: WrittenSchedule | None) -> Placement:
    pipeline = scenario.pipeline
    placement = _stated_placement(scenario)
    if written:
        if placement and list(placement) != list(written.placement):
            rows = [devices[0] for devices in written.placement]
            message = f"the schedule puts the stages on the devices {rows}. Leave the devices out."
            raise ScenarioError(
                message, "pipeline.stages" if pipeline.stages else "pipeline.placement"
            )
        placement = written.placement
    is_placed = bool(placement)
    placement = placement or _default_placement(scenario)
    devices = 1 + max(map(max, placement))
    if len(placement) > limits.STAGES or devices > limits.PIPELINE_RANKS:
        message = f"the limits are {limits.STAGES} stages and {limits.PIPELINE_RANKS} ranks."
        raise ScenarioError(message, "pipeline")
    if unused := set(range(devices)).difference(*placement):
        message = f"no stage is on device {min(unused)}. Number the devices from 0, with no gap."
        raise ScenarioError(message, "pipeline.stages" if pipeline.stages else "pipeline.placement")
    for key, count in _stage_counts(scenario):
        if count != len(placement):
            message = (
                f"gives {count} stages, but the devices and the schedule make {len(placement)}."
            )
            advice = "Make them agree" + ("" if is_placed else ", or set `pipeline.chunks`")
            raise ScenarioError(f"{message} {advice}.", key)
    for key, count in _device_counts(scenario):
        if count != devices:
            message = f"gives {count} pipeline ranks, but the stages are on {devices}."
            raise ScenarioError(f"{message} Make them agree.", key)
    if pipeline.chunks and pipeline.chunks != (most := _most_chunks(placement)):
        message = f"is {pipeline.chunks}, but this layout has {most} on a device. Remove it."
        raise ScenarioError(message, "pipeline.chunks")
    return placement


def _stated_placement(scenario: Scenario) -> Placement | None:
    pipeline = scenario.pipeline
    named = [*(pipeline.placement or (stage.device for stage in pipeline.stages or ()))]
    placement = [(device,) for device in named if device is not None]
    if placement and len(placement) < len(named):
        key = f"pipeline.stages.{named.index(None)}"
        raise ScenarioError("has no `device`. Give one to every stage, or to none.", key)
    entry = entry_for(pipeline.schedule)
    if placement and entry.copies > 1:  # the second copy is the first's mirror image
        if sorted(placement) != [(device,) for device in range(len(placement))]:
            message = (
                f"{entry.name} needs one stage on each device, and adds their mirror images itself."
            )
            raise ScenarioError(f"{message} Leave the devices out.", "pipeline.schedule")
        return [(device, len(named) - 1 - device) for (device,) in placement]
    return placement or None


def _default_placement(scenario: Scenario) -> Placement:
    pipeline = scenario.pipeline
    entry = entry_for(pipeline.schedule)
    stages = next((count for _, count in _stage_counts(scenario)), None)
    devices = next((count for _, count in _device_counts(scenario)), None)
    chunks = entry.chunks if entry.fixed_chunks else pipeline.chunks
    stages_each = len(entry.place(2, chunks or entry.chunks)) // 2
    hardware, parallel = scenario.hardware, scenario.parallel
    if devices is None and stages:
        devices = max(1, stages // stages_each)
    elif devices is None and hardware.count and parallel.data:
        devices = max(1, hardware.count // (parallel.ranks_per_layer * parallel.data))
    devices = min(devices or 1, limits.PIPELINE_RANKS + 1)
    if chunks is None and stages and stages % devices == 0:
        chunks = stages // devices
    # Just enough to be past the limit, if it is, since building them all would take long.
    return entry.place(devices, min(chunks or entry.chunks, limits.STAGES // devices + 1))


def _stage_counts(scenario: Scenario) -> Iterator[tuple[str, int]]:
    """Each key that says how many stages there are."""
    lists = {"pipeline.stages": scenario.pipeline.stages, "pipeline.split": scenario.pipeline.split}
    lists |= {f"model.costs.{name}": times for name, times in scenario.model.costs or ()}
    return ((key, len(value)) for key, value in lists.items() if isinstance(value, list))


def _device_counts(scenario: Scenario) -> Iterator[tuple[str, int]]:
    if scenario.parallel.pipeline:
        yield "parallel.pipeline", scenario.parallel.pipeline
    if isinstance(scenario.hardware.device, list):
        yield "hardware.device", len(scenario.hardware.device)


def _interleaves(placement: Placement) -> bool:
    return len(placement) > 1 + max(map(max, placement))
