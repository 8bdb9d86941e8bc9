"""Changes that speed a job up, mend its parity or end its deadlock. Each is simulated first.

They keep the model, the devices and the global batch. `plan` searches all that these leave out.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from pipesim.errors import DeadlockError, ScenarioError
from pipesim.job import Job
from pipesim.parity.result import Parity
from pipesim.progress import silent
from pipesim.scenario import Scenario
from pipesim.scenario.loading import load
from pipesim.scenario.runtime import Runtime, Traffic
from pipesim.schedule.catalogue import SCHEDULES, entry_for, folded
from pipesim.search.prepare import prepare, with_changes
from pipesim.search.remedies import fit, tie_switches, tried
from pipesim.simulation.estimate import Estimate
from pipesim.simulation.overflow import Changes, Remedy
from pipesim.simulation.setup import Setup

Ideas = Callable[[Job], Iterable[Changes]]
"""What might help against one kind of bottleneck."""

_LEAST_GAIN = 0.02
_SEARCH_TASKS = 100_000
"""Changes are simulated until their steps add up to this many tasks. More would be slow."""


def speedups(estimate: Estimate, ideas: Iterable[Ideas]) -> list[Remedy]:
    """Those that fit and are faster, with the fastest first."""
    setup, found = estimate.setup, []
    candidates = [changes for each in ideas for changes in each(setup.job)]
    for changes in candidates[: _SEARCH_TASKS // len(setup.program.tasks)]:
        with suppress(ScenarioError, DeadlockError):  # the other keys rule it out
            changed = with_changes(setup, changes)
            if _does_the_same(changed, setup) and (figures := fit(changed, setup.layout.refusals)):
                found.append(Remedy(changes, *figures))
    # Of changes that come to the same, the first is the mildest.
    by_time = {each.step_time_s: each for each in reversed(found)}
    most_s = (1 - _LEAST_GAIN) * estimate.step_time_s
    return [by_time[time_s] for time_s in sorted(by_time) if time_s < most_s]


def serving_speedups(estimate: Estimate) -> list[Remedy]:
    """Other degrees on the same devices that answer more, with the fastest first."""
    job = estimate.job
    tensor, pipeline = job.parallel.tensor, job.pipeline_ranks
    degrees = [(2 * tensor, pipeline // 2), (tensor // 2, 2 * pipeline)]
    remedies = (
        tried(estimate.setup, {"parallel.tensor": wide, "parallel.pipeline": deep})
        for wide, deep in degrees
        if wide * deep == tensor * pipeline
    )
    least = (1 + _LEAST_GAIN) * (estimate.tokens_per_s or 0)
    faster = (each for each in remedies if each and (each.output_tokens_per_s or 0) > least)
    return sorted(faster, key=lambda each: each.step_time_s)


def _does_the_same(changed: Setup, setup: Setup) -> bool:
    return (
        changed.job.world_size == setup.job.world_size
        and changed.job.global_batch_size == setup.job.global_batch_size
        and _needs(changed) <= _needs(setup)
    )


def _needs(setup: Setup) -> set[str]:
    """What the user must add to the framework for this layout to compute the right thing."""
    return {
        *tie_switches(setup),
        *setup.job.framework.requirements(setup.job, setup.partition, setup.schedule),
    }


def fuller_schedules(job: Job) -> Iterator[Changes]:
    """Those that fill the bubble with weight gradients, and the first that interleaves."""
    named = [each for each in SCHEDULES.values() if each.generate and each.is_portable]
    fuller = [each for each in named if each.splits_backward and job.trains]
    fuller = [each for each in fuller if not each.pairs_passes]
    fuller.append(next(each for each in named if each.chunks > 1))
    for each in fuller:
        # Profiled times are those of the stages as they are.
        if not job.model.costs or (each.chunks > 1) == job.interleaves:
            yield from _schedule(job, each.name)


def schedules_with_fewer_copies(job: Job) -> Iterator[Changes]:
    """A V puts the first and the last stage, and so the two uses of a tie, on one device."""
    entry = entry_for(job.pipeline.schedule)
    in_a_v = next(name for name, each in SCHEDULES.items() if each.place is folded)
    return _schedule(job, entry.leaner if entry.copies > 1 and entry.leaner else in_a_v)


def _schedule(job: Job, name: str) -> Iterator[Changes]:
    if name != job.pipeline.schedule:
        yield {"pipeline.schedule": name}


def smaller_micro_batches(job: Job) -> Iterator[Changes]:
    size = job.batch.micro_batch_size
    return _micro_batches(job, size // 2 if size % 2 == 0 else 1)


def larger_micro_batches(job: Job) -> Iterator[Changes]:
    return _micro_batches(job, 2 * job.batch.micro_batch_size)


def _micro_batches(job: Job, size: int) -> Iterator[Changes]:
    """Not where their size could change the numbers, or where the times are for one size alone."""
    batch = job.batch
    batches, rest = divmod(job.micro_batches * batch.micro_batch_size, size)
    is_uneven = batch.padding or batch.data or job.has_short_micro_batch
    is_transformer = job.model.transformer or job.model.huggingface
    if is_transformer and not is_uneven and not rest and size != batch.micro_batch_size:
        yield {"batch.micro_batch_size": size, "batch.batches_per_step": batches}


def balanced_split(job: Job) -> Iterator[Changes]:
    if not job.model.costs and job.pipeline.split != "balanced":
        yield {"pipeline.split": "balanced"}


def hidden_transfers(job: Job) -> Iterator[Changes]:
    if job.runtime.sends == "blocking":
        yield {"runtime.sends": "async"}
    yield from _overlapped(job, "pipeline")


def hidden_reductions(job: Job) -> Iterator[Changes]:
    return _overlapped(job, "data")


def _overlapped(job: Job, traffic: Traffic) -> Iterator[Changes]:
    choices = job.framework.overlap_choices(job)
    if True in choices.get(traffic, ()) and not job.runtime.overlaps(traffic):
        yield {"runtime.overlap": [*filter(job.runtime.overlaps, choices), traffic]}


def sharded_optimizer(job: Job) -> Iterator[Changes]:
    if job.weight_replicas > 1 and not job.zero_stage:
        yield {"parallel.zero": 1}


def less_work(job: Job) -> Iterator[Changes]:
    if job.training and job.training.recompute != "none":
        yield {"training.recompute": "none"}
    if job.training and job.training.recompute == "full":
        yield {"training.recompute": "selective"}
    if job.runtime.attention == "unfused":
        yield {"runtime.attention": "flash"}


def repair(parity: Parity) -> Changes | None:
    """The right values of the switches behind a failure's cause, if the check passes with them."""
    if parity.verdict != "fail" or parity.scenario is None:
        return None
    from pipesim.parity.simulated.faults import FAULTS
    from pipesim.parity.simulated.verification import verify

    changes = {
        f"runtime.{fault.switch}": Runtime.model_fields[fault.switch].default
        for fault in FAULTS
        if fault.cause == parity.cause
        and getattr(parity.scenario.runtime, fault.switch) == fault.value
    }
    with suppress(ScenarioError, DeadlockError):
        if changes and verify(prepare(load(parity.scenario, changes)), silent):
            return changes
    return None


def unblocking(scenario: Scenario) -> Changes | None:
    """A `runtime` switch whose default would let a deadlocked step run to its end."""
    for switch, value in scenario.stated().get("runtime", {}).items():
        default = Runtime.model_fields[switch].default
        if switch != "framework" and isinstance(default, str | bool) and value != default:
            changes = {f"runtime.{switch}": default}
            with suppress(ScenarioError, DeadlockError):
                prepare(load(scenario, changes)).program.run()
                return changes
    return None
