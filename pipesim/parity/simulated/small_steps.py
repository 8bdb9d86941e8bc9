"""What a miniature keeps of the original's steps: uneven targets, a short micro-batch, a resume."""

import math
from dataclasses import replace

import numpy as np

from pipesim.job import Job
from pipesim.model.graph import Graph
from pipesim.numerics.data import Feed
from pipesim.ops.losses import IGNORED_TARGET
from pipesim.partition.split import unit_positions
from pipesim.simulation.setup import Setup

_PADDING, _PADDING_DRAWS = 0.5, 64
"""Even with one target in each of two micro-batches, half of all draws are uneven."""
_ALL = math.nextafter(1, 0)
"""The largest share of padding."""
_FP32 = np.dtype(np.float32)


def shortened_like(original: Job, small: Job) -> Job:
    """The small job, with a short last micro-batch if the original has one."""
    if not original.has_short_micro_batch:
        return small
    size = max(2, small.batch.micro_batch_size)
    samples = size * (small.step_micro_batches - 1) + min(original.last_micro_batch_size, size - 1)
    return small.changed(batch={"micro_batch_size": size, "global_size": samples * small.replicas})


def masked_like(original: Feed, job: Job, graph: Graph) -> tuple[Job, Graph]:
    """Its micro-batches, or else its context shards, are unevenly masked if the original's are.

    The original's share of padding would not do that: 1% of a few tokens is mostly none.
    """
    uneven_shards = original.ever_has_uneven_shards
    if original.is_all_masked or not original.is_ever_masked_unevenly:
        job = job.changed(batch={"padding": _ALL if original.is_all_masked else 0.0})
        return job, _without_first_targets(job, graph) if uneven_shards else graph
    for seed in range(job.seed, job.seed + _PADDING_DRAWS):
        padded = job.changed(batch={"padding": _PADDING}, seed=seed)
        feed = Feed(padded, graph, _FP32)
        batch = feed.batch(0)
        if feed.is_uneven(batch) and feed.has_uneven_shards(batch) == uneven_shards:
            break
    return padded, graph


def _without_first_targets(job: Job, graph: Graph) -> Graph:
    """Masks each sample's first target. Micro-batches stay even, but context shards do not."""
    feed, inputs = Feed(job, graph, _FP32), {}
    for name in graph.targets:
        rows = feed.draw(name, 0)
        rows[:, 0] = IGNORED_TARGET
        inputs[name] = replace(graph.inputs[name], given=rows)
    return graph.with_inputs(inputs)


def with_small_resume(job: Job, graph: Graph) -> Job:
    """The steps before a resume also have at most two ranks along each axis but the pipeline's."""
    if not (job.training and (resume := job.training.resume)):
        return job
    stated = resume.parallel
    tensor, context = min(stated.tensor, 2), min(stated.context, 2)
    data = math.gcd(min(stated.data or 1, 2), job.global_batch_size)
    expert_tensor = min(stated.expert_tensor, 2, devices := tensor * context * data)
    degrees = {
        "pipeline": min(stated.pipeline or 1, len(unit_positions(graph))),
        "tensor": tensor,
        "context": context,
        "data": data,
        "shard": None,
        "expert_tensor": expert_tensor,
        "expert": min(stated.expert, 2, devices // expert_tensor),
    }
    return job.changed(
        training={"resume": {"step": resume.step, "parallel": stated.given() | degrees}}
    )


def first_micro_batches(setup: Setup, count: int) -> Setup:
    """The same layout and order of work, on only that many micro-batches."""
    job = setup.job.changed(batch={"batches_per_step": count, "rounds": 1, "global_size": None})
    schedule = setup.schedule.select(setup.schedule.micro_batch < count)
    return Setup.of(replace(setup.layout, job=job), schedule)
