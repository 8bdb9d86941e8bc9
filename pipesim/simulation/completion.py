"""Filling in what a scenario leaves open, and checking that what it states agrees."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain

from pipesim import limits
from pipesim.errors import ScenarioError
from pipesim.partition.stages import Placement
from pipesim.scenario import Scenario
from pipesim.schedule.catalogue import SCHEDULES, Entry
from pipesim.schedule.written import WrittenSchedule
from pipesim.simulation.unused_keys import refuse_unused_keys


def complete(scenario: Scenario, written: WrittenSchedule | None) -> tuple[Scenario, Placement]:
    """The scenario with every degree and count stated, and the devices of each stage."""
    refuse_unused_keys(scenario)
    placement = _placement(scenario, written)
    devices = 1 + max(map(max, placement))
    replicas = _replicas(scenario, devices)
    micro_batches = _micro_batches(scenario, replicas, written)
    _check_size(scenario, placement, devices, micro_batches)
    pipeline = {}
    if sum(map(len, placement)) % devices == 0:
        pipeline["chunks"] = sum(map(len, placement)) // devices
    completed = scenario.updated(
        parallel={"pipeline": devices, "data": replicas},
        batch={"batches_per_step": micro_batches},
        pipeline=pipeline,
    )
    return completed, placement


def _check_size(scenario: Scenario, placement: Placement, devices: int, micro_batches: int) -> None:
    stages, chunks, schedule = len(placement), _most_chunks(placement), scenario.pipeline.schedule
    actions = 3 * stages * micro_batches
    if schedule == "lockstep":  # its copies are actions too, as are two barriers in each cycle
        actions = 2 * actions + 2 * devices * (micro_batches + 2 * stages)
    elif scenario.runtime.sends == "blocking":  # each rendezvous takes as much room as an action
        actions *= 2
    sizes = [
        (actions, "actions", limits.ACTIONS),
        (3 * chunks * micro_batches, "actions on one device", limits.DEVICE_ACTIONS),
        (actions * chunks if schedule == "auto" else 0, "choices for `auto`", limits.AUTO_CHOICES),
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
    if placement and pipeline.schedule == "dualpipe":  # the second copy is the first's mirror image
        if sorted(placement) != [(device,) for device in range(len(placement))]:
            message = (
                "dualpipe needs one stage for each device, and adds the mirrored copies itself."
            )
            raise ScenarioError(f"{message} Leave the devices out.", "pipeline.schedule")
        return [(device, len(named) - 1 - device) for (device,) in placement]
    return placement or None


def _default_placement(scenario: Scenario) -> Placement:
    pipeline = scenario.pipeline
    entry: Entry = SCHEDULES.get(str(pipeline.schedule), SCHEDULES["1f1b"])
    stages = next((count for _, count in _stage_counts(scenario)), None)
    devices = next((count for _, count in _device_counts(scenario)), None)
    chunks = entry.chunks if entry.fixed_chunks else pipeline.chunks
    stages_each = len(entry.place(2, chunks or entry.chunks)) // 2
    hardware, parallel = scenario.hardware, scenario.parallel
    if devices is None and stages:
        devices = max(1, stages // stages_each)
    elif devices is None and hardware.count and parallel.data:
        devices = max(1, hardware.count // (parallel.tensor * parallel.data))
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


def _replicas(scenario: Scenario, devices: int) -> int:
    count, tensor, data = scenario.hardware.count, scenario.parallel.tensor, scenario.parallel.data
    replica = devices * tensor
    replicas = data or max(1, (count or 0) // replica)
    if replicas * replica > limits.DEVICES:
        message = f"makes {replicas * replica:,} devices, past the limit of {limits.DEVICES:,}."
        raise ScenarioError(f"{message} Use smaller degrees.", "parallel")
    if count and count != replicas * replica:
        fitting = sorted({max(1, count // replica) * replica, -(-count // replica) * replica})
        advice = f"Set parallel.data to {count // replica}"
        if count % replica:
            advice = f"The nearest counts that fit: {' or '.join(map(str, fitting))}"
        raise ScenarioError(
            f"is {count}, but pipeline {devices} x tensor {tensor} x data {replicas} makes "
            f"{replicas * replica}. {advice}.",
            "hardware.count",
        )
    return replicas


def _micro_batches(scenario: Scenario, replicas: int, written: WrittenSchedule | None) -> int:
    batch = scenario.batch
    if batch.global_size is None:
        if count := batch.batches_per_step or (written and written.micro_batches):
            return count
        raise ScenarioError("needs `batches_per_step` or `global_size`. Add one.", "batch")
    each = batch.micro_batch_size * replicas
    count = batch.batches_per_step or max(1, round(batch.global_size / each))
    if count * each != batch.global_size:
        raise ScenarioError(
            f"is {batch.global_size}, but {count} micro-batches of {batch.micro_batch_size} on "
            f"{replicas} replicas make {count * each}. Make them agree.",
            "batch.global_size",
        )
    return count
