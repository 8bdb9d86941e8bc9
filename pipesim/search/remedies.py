"""What would fit: the one test of that, and the changes that are tried when a step does not."""

from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any, NamedTuple

from pipesim.errors import DeadlockError, ScenarioError
from pipesim.frameworks.base import Ties, tie_remedy
from pipesim.job import Job
from pipesim.schedule.catalogue import entry_for
from pipesim.search.prepare import estimated, with_changes
from pipesim.simulation.overflow import Changes, Remedy
from pipesim.simulation.setup import Setup

_MOST_REMEDIES = 3
_SEARCH_TASKS = 500_000
"""Changes are simulated until their steps add up to about this many tasks."""
_GROWTH_FACTORS = (2, 4, 8, 16)
_MOST_CUTS = 64
"""Of one micro-batch into smaller ones. Each makes the step longer to simulate."""


class _Idea(NamedTuple):
    changes: list[Changes]
    """Of one kind, from the mildest to the strongest."""
    is_last_resort: bool = False
    """Several changes at once, which are tried only if nothing before them fits."""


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
        if len(found) >= (1 if idea.is_last_resort else _MOST_REMEDIES):
            continue
        for changes in idea.changes[:tries]:
            tries -= 1
            if remedy := tried(setup, changes):
                found.append(remedy)
                break
    return found


def tried(setup: Setup, changes: Changes) -> Remedy | None:
    """If it fits. Switches are added where the new layout would compute the wrong thing."""
    try:
        changed = with_changes(setup, changes)
        if switches := dict(tie_switches(changed).items() - tie_switches(setup).items()):
            changes = changes | {f"runtime.{key}": switches[key] for key in sorted(switches)}
            changed = with_changes(setup, changes)
        return _if_it_fits(changed, setup, changes)
    except (ScenarioError, DeadlockError):  # the other keys rule it out
        return None


def tie_switches(setup: Setup) -> dict[str, Any]:
    return tie_remedy(setup.job, Ties.of(setup.partition))[0]


def _if_it_fits(changed: Setup, setup: Setup, changes: Changes) -> Remedy | None:
    refusals, size = setup.layout.refusals, changed.job.world_size
    devices = None if size == setup.job.world_size else size
    if not setup.job.serving:
        figures = fit(changed, refusals)
        return figures and Remedy(changes, *figures, devices=devices)
    served = estimated(changed)
    if not served.fits or set(changed.layout.refusals) - set(refusals):
        return None
    peak_bytes = served.peak_memory_bytes or 0
    return Remedy(changes, peak_bytes, served.step_time_s, served.tokens_per_s, devices)


def _serving_ideas(job: Job) -> Iterator[_Idea]:
    yield _Idea([{"serving.memory_share": 0.95}])
    yield _Idea([{"serving.kv_dtype": "fp8"}])
    yield _Idea([{"model.matmul_dtype": "fp8"}])
    yield _Idea(_grown(job, "parallel.tensor", job.parallel.tensor))
    yield _Idea(_grown(job, "parallel.pipeline", job.pipeline_ranks))


def _ideas(job: Job) -> Iterator[_Idea]:
    parallel, training = job.parallel, job.training
    if job.runtime.attention == "unfused":
        yield _Idea([{"runtime.attention": "flash"}])
    dropping: list[Changes] = []
    if training and job.runtime.return_outputs:
        dropping = [{"runtime.return_outputs": False}]
    yield _Idea(dropping)
    if parallel.tensor > 1 and not parallel.sequence and job.framework.has_axis("sequence"):
        yield _Idea([{"parallel.sequence": True}])
    if training and (leaner := entry_for(job.pipeline.schedule).leaner):
        yield _Idea([{"pipeline.schedule": leaner}])
    stages = range(parallel.zero + 1, 4) if training and job.weight_replicas > 1 else ()
    sharded: list[Changes] = [{"parallel.zero": stage} for stage in stages]
    smaller = _smaller_micro_batches(job)
    can_recompute = training and training.recompute != "full"
    recomputing: list[Changes] = [{"training.recompute": "full"}] if can_recompute else []
    yield from map(_Idea, (sharded, smaller, recomputing))
    strongest = dropping + smaller[-1:] + recomputing
    leanest = {key: value for each in strongest for key, value in each.items()}
    if leanest:
        together = [*(kept | each for kept in dropping for each in smaller), leanest]
        yield _Idea(together + [leanest | each for each in sharded], is_last_resort=True)
    deeper = _grown(job, "parallel.pipeline", job.pipeline_ranks)
    wider = _grown(job, "parallel.tensor", parallel.tensor)
    yield from map(_Idea, (deeper, wider))
    if leanest:
        larger = chain.from_iterable(zip(deeper, wider, strict=True))
        yield _Idea([each | leanest for each in larger], is_last_resort=True)


def _smaller_micro_batches(job: Job) -> list[Changes]:
    """With as many more of them as keep the global batch."""
    size, batches = job.batch.micro_batch_size, job.micro_batches
    return [
        {"batch.micro_batch_size": size // factor, "batch.batches_per_step": batches * factor}
        for factor in range(2, _MOST_CUTS + 1)
        if size % factor == 0 and not job.has_short_micro_batch
    ]


def _grown(job: Job, key: str, degree: int) -> list[Changes]:
    count = job.hardware.count
    return [
        {key: degree * factor} | ({"hardware.count": count * factor} if count else {})
        for factor in _GROWTH_FACTORS
    ]
