"""The layout that runs the steps before `training.resume`."""

from dataclasses import replace

from pipesim.cost.stages import StageCosts
from pipesim.errors import ScenarioError
from pipesim.partition import split
from pipesim.partition.stages import cut
from pipesim.scenario.layout import Pipeline
from pipesim.schedule.catalogue import entry_for
from pipesim.simulation.layout import ModelLayout, cost_layers
from pipesim.simulation.setup import Setup

_KEY = "training.resume"


def before_resume(setup: Setup) -> Setup | None:
    """The same model, samples and switches with the degrees of the first steps, if it resumes.

    A checkpoint does not depend on the order of work, so they run 1F1B on an even split.
    """
    job, graph = setup.job, setup.graph
    if not (graph and job.training and (resume := job.training.resume)):
        return None
    ranks, replicas = resume.parallel.pipeline or 1, resume.parallel.data or 1
    count = -(-job.global_batch_size // (replicas * job.batch.micro_batch_size))
    rounds = 1 if count % job.batch.rounds else job.batch.rounds
    device = job.hardware.device
    try:
        earlier = replace(job, interleaves=False).changed(
            parallel=resume.parallel.model_validate(
                resume.parallel.given() | {"pipeline": ranks, "data": replicas}
            ),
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
    except ScenarioError as error:
        if error.key.startswith("parallel"):
            raise ScenarioError(error.message, f"{_KEY}.{error.key}") from None
        raise ScenarioError(f"with these degrees, {error}", f"{_KEY}.parallel") from None
