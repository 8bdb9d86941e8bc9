"""What would fit: the one test of that, and the changes that are tried when a step does not."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from pipesim.errors import ScenarioError
from pipesim.job import Job
from pipesim.schedule.catalogue import entry_for
from pipesim.search.prepare import estimated, with_changes
from pipesim.simulation.overflow import Changes, Remedy
from pipesim.simulation.setup import Setup

_MOST_REMEDIES = 3
_SEARCH_TASKS = 500_000
"""Changes are simulated until their steps add up to about this many tasks."""
_FACTORS = (2, 4, 8, 16)


def fit(setup: Setup, known_refusals: Collection[str] = ()) -> tuple[int, float] | None:
    """The peak and the step time, if it fits and its framework has nothing new against it."""
    if any(each not in known_refusals for each in setup.layout.refusals):
        return None
    timeline, peak_bytes = setup.program.run(), 0
    for curve in setup.layout.memory_curves(setup.program, timeline):
        if curve.excess_bytes > 0:
            return None
        peak_bytes = max(peak_bytes, curve.peak_bytes)
    return peak_bytes, timeline.makespan_s


def remedies(setup: Setup) -> list[Remedy]:
    """The mildest change of each kind that fits. Those that need no more devices come first."""
    found: list[Remedy] = []
    tries = max(1, _SEARCH_TASKS // len(setup.program.tasks))
    for idea in (_serving_ideas if setup.job.serving else _ideas)(setup.job):
        for changes in idea[: tries if len(found) < _MOST_REMEDIES else 0]:
            tries -= 1
            with suppress(ScenarioError):  # this model or schedule does not allow the change
                if remedy := _tried(setup, changes):
                    found.append(remedy)
                    break
    return found


def _tried(setup: Setup, changes: Changes) -> Remedy | None:
    changed, refusals = with_changes(setup, changes), setup.layout.refusals
    if not setup.job.serving:
        figures = fit(changed, refusals)
        return figures and Remedy(changes, *figures)
    served = estimated(changed)
    if not served.fits or set(changed.layout.refusals) - set(refusals):
        return None
    return Remedy(changes, served.peak_memory_bytes or 0, served.step_time_s, served.tokens_per_s)


def _serving_ideas(job: Job) -> Iterator[list[Changes]]:
    yield [{"serving.memory_share": 0.95}]
    yield [{"serving.kv_dtype": "fp8"}]
    yield [{"model.matmul_dtype": "fp8"}]
    for key, degree in (("tensor", job.parallel.tensor), ("pipeline", job.pipeline_ranks)):
        yield [_grown(job, f"parallel.{key}", degree, factor) for factor in _FACTORS]


def _ideas(job: Job) -> Iterator[list[Changes]]:
    """Each list goes from the mildest change of one kind to the strongest."""
    parallel, training, batch = job.parallel, job.training, job.batch
    if job.runtime.attention == "unfused":
        yield [{"runtime.attention": "flash"}]
    if parallel.tensor > 1 and not parallel.sequence and job.framework.has_axis("sequence"):
        yield [{"parallel.sequence": True}]
    if training and (leaner := entry_for(job.pipeline.schedule).leaner):
        yield [{"pipeline.schedule": leaner}]
    if training and job.weight_replicas > 1:
        yield [{"parallel.zero": stage} for stage in range(parallel.zero + 1, 4)]
    size, batches = batch.micro_batch_size, job.micro_batches
    yield [
        {"batch.micro_batch_size": size // factor, "batch.batches_per_step": batches * factor}
        for factor in _FACTORS
        if size % factor == 0 and not job.has_short_micro_batch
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
