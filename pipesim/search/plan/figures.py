"""From a layout's scenario to the `Plan` that a user sees."""

from pipesim.partition.split import counts_of
from pipesim.scenario import Scenario
from pipesim.schedule.catalogue import entry_for
from pipesim.search.plan.space.jobs import overlapped
from pipesim.search.plan.trials import runnable
from pipesim.search.remedies import remedies
from pipesim.search.results import Plan
from pipesim.simulation.estimate import estimate
from pipesim.simulation.setup import Setup


def plan_of(layout: Scenario, asked: Scenario) -> Plan:
    """With whatever its framework needs added. `asked` is the scenario that was planned."""
    setup, requires = runnable(layout)
    return described(setup, requires, asked)


def described(setup: Setup, requires: list[str], asked: Scenario) -> Plan:
    result, job, partition = estimate(setup, remedies), setup.job, setup.partition
    parallel, training = job.parallel, job.training
    headrooms = [
        device.capacity_bytes - device.peak_memory_bytes
        for device in result.devices
        if device.capacity_bytes is not None and device.peak_memory_bytes is not None
    ]
    is_selective = training and training.recompute == "selective"
    return Plan(
        step_time_s=result.step_time_s,
        mfu=result.mfu,
        fits=result.fits,
        peak_memory_bytes=result.peak_memory_bytes,
        headroom_bytes=min(headrooms, default=None),
        devices=job.world_size,
        idle_devices=(asked.hardware.count or job.world_size) - job.world_size,
        pipeline=job.pipeline_ranks,
        tensor=parallel.tensor,
        context=parallel.context,
        data=job.replicas,
        expert=parallel.expert,
        expert_tensor=parallel.expert_tensor,
        zero=parallel.zero,
        shard=parallel.shard if parallel.zero else None,
        sequence=parallel.sequence,
        micro_batch_size=job.batch.micro_batch_size,
        batches_per_step=job.micro_batches,
        recompute=training.recompute if training else "none",
        recompute_modules=list(training.recompute_modules) if training and is_selective else [],
        overlap=list(overlapped(job)) if setup.graph else [],
        schedule=entry_for(job.pipeline.schedule).name,
        chunks=max(map(len, partition.stages_on)),
        split=list(counts_of(partition)) if setup.graph and not job.pipeline.stages else None,
        placement=[devices[0] for devices in partition.placement],
        requires=requires,
        scenario=_without_what_follows(result.scenario, asked),
        estimate=result,
    )


def _without_what_follows(scenario: Scenario, asked: Scenario) -> Scenario:
    """A key that follows from the others can be read, but stays unstated unless it was asked for.
    Stated, it would contradict a later change to one of those."""
    pipeline, has_list = scenario.pipeline, isinstance(scenario.pipeline.split, list)
    has_one_stage = has_list and len(pipeline.split or ()) == 1
    follows = {
        ("parallel", "data"): scenario.hardware.count,
        ("batch", "batches_per_step"): scenario.batch.global_size,
        ("pipeline", "chunks"): has_list or pipeline.stages or pipeline.placement,
        ("pipeline", "split"): has_one_stage,
        ("model", "weights"): True,
    }
    for (name, key), is_implied in follows.items():
        if is_implied and not getattr(asked, name).states(key):
            section = getattr(scenario, name).model_copy()
            section.model_fields_set.discard(key)
            scenario = scenario.model_copy(update={name: section})
    return scenario
