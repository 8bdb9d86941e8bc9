"""The layout that runs the steps before `training.resume`."""

from dataclasses import replace

from pipesim.cost.stages import StageCosts
from pipesim.errors import ScenarioError
from pipesim.model.divisors import IndivisibleError, require_divisor
from pipesim.partition import split
from pipesim.partition.stages import cut
from pipesim.scenario.layout import Parallel, Pipeline
from pipesim.schedule.catalogue import entry_for
from pipesim.simulation.layout import ModelLayout, cost_layers
from pipesim.simulation.setup import Setup

_KEY = "training.resume"


def before_resume(setup: Setup) -> Setup | None:
    """The same model, samples and switches with the degrees of the first steps, if it resumes.

    A checkpoint does not depend on the order of work, so they run 1F1B on an even split.
    """
    training = setup.job.training
    if not (setup.graph and training and training.resume):
        return None
    parallel = training.resume.parallel
    try:
        return _with_degrees(setup, parallel)
    except ScenarioError as error:
        if not error.key.startswith("parallel"):
            raise ScenarioError(f"with these degrees, {error}", f"{_KEY}.parallel") from None
        message, name = error.message, error.key.removeprefix("parallel.")
        if isinstance(error, IndivisibleError):
            message = error.among_working(
                lambda degree: _with_degrees(setup, parallel.model_copy(update={name: degree}))
            ).message
        raise ScenarioError(message, f"{_KEY}.{error.key}") from None


def _with_degrees(setup: Setup, parallel: Parallel) -> Setup:
    job, graph = setup.job, setup.graph
    assert graph
    ranks, replicas = parallel.pipeline or 1, parallel.data or 1
    require_divisor(replicas, job.global_batch_size, "the samples of a step", "parallel.data")
    count = -(-job.global_batch_size // (replicas * job.batch.micro_batch_size))
    rounds = 1 if count % job.batch.rounds else job.batch.rounds
    device = job.hardware.device
    earlier = replace(job, interleaves=False).changed(
        parallel=parallel.model_validate(parallel.given() | {"pipeline": ranks, "data": replicas}),
        batch={
            "global_size": job.global_batch_size,
            "batches_per_step": count // rounds,
            "rounds": rounds,
        },
        # It is never timed, so what bears only on its time must not rule it out.
        hardware={"count": None, "device": device[0] if isinstance(device, list) else device},
        runtime={"context_exchange": "ring"},
        pipeline=Pipeline.model_validate({}),
        variation={"slow_devices": None},
    )
    graph, entry = replace(graph, uneven_inputs=()), entry_for(earlier.pipeline.schedule)
    groups = split.by_counts(graph, split.even_counts(graph, ranks))
    partition = cut(graph, groups, entry.place(ranks, 1))
    layout = ModelLayout(earlier, partition, StageCosts(cost_layers(earlier, graph), partition))
    return Setup.of(layout, entry.schedule(partition.placement, earlier.micro_batches, True))
