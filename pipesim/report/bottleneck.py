"""What holds a step back most, and what to try against it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from pipesim.cost.profiled import ProfiledCosts
from pipesim.frameworks.base import Ties
from pipesim.ops.tensors import Array
from pipesim.report.palette import Activity
from pipesim.report.spans import Spans
from pipesim.report.text import one_line
from pipesim.scenario.runtime import Traffic
from pipesim.scenario.units import format_seconds
from pipesim.schedule.catalogue import SCHEDULES, Entry, entry_for, folded
from pipesim.simulation.estimate import Estimate
from pipesim.simulation.resolve import framework_allows

_NEGLIGIBLE_SHARE = 0.05


def bottleneck(spans: Spans) -> str:
    """The step is the mean device's passes plus several losses. This names the largest.

    Losses are read off the critical path, since only what lies on it can shorten the step.
    """
    estimate = spans.estimate
    duration_s, path = spans.end_s - spans.start_s, spans.critical
    on_path_s = np.bincount(spans.activity[path], duration_s[path], len(Activity))
    is_pass = spans.activity < Activity.OPTIMIZER
    passes_s = np.bincount(spans.device[is_pass], duration_s[is_pass], spans.devices)
    fetches_s = _fetches_s(spans)
    passes_s = passes_s - np.bincount(spans.device, fetches_s, spans.devices)
    fetching_s = fetches_s[path].sum()
    losses: list[tuple[float, Callable[[Estimate, str], str]]] = [
        (on_path_s[: Activity.OPTIMIZER].sum() - fetching_s - passes_s.max(), _bubble),
        (passes_s.max() - passes_s.mean(), partial(_imbalance, int(passes_s.argmax()))),
        (estimate.step_time_s - on_path_s.sum(), _transfers),
        (on_path_s[Activity.OPTIMIZER], _optimizer),
        (on_path_s[Activity.TIE_REDUCTION], _tie_reduction),
        (on_path_s[Activity.GRADIENT_REDUCTION : Activity.LOADING].sum(), _gradient_reduction),
        (on_path_s[Activity.LOADING] + fetching_s, _loading),
    ]
    lost_s, describe = max(losses, key=lambda loss: loss[0])
    if lost_s <= _NEGLIGIBLE_SHARE * estimate.step_time_s:
        return _compute(estimate)
    share = lost_s / estimate.step_time_s
    return describe(estimate, f"{format_seconds(lost_s)}, {share:.0%} of the step")


def _fetches_s(spans: Spans) -> Array:
    """The part of each span that loads a micro-batch."""
    costs = spans.estimate.setup.layout.costs
    if not isinstance(costs, ProfiledCosts):
        return np.zeros(len(spans))
    return np.where(spans.activity == Activity.FORWARD, np.take(costs.load_each_s, spans.stage), 0)


def _loading(estimate: Estimate, cost: str) -> str:
    advice = "Try more workers, or prefetching."
    return f"The pipeline waits for the data loader, or other work on the host: {cost}. {advice}"


def _allows(estimate: Estimate, **changes: Any) -> bool:
    setup = estimate.setup
    return framework_allows(setup.job, setup.graph, Ties.of(setup.partition), **changes)


def _runnable(estimate: Estimate, is_wanted: Callable[[Entry], bool]) -> list[str]:
    """Of the named schedules, those that the job's framework could run on its devices."""
    unsplit = {"chunks": None, "placement": None, "stages": None, "split": None}
    names = [name for name, each in SCHEDULES.items() if each.generate and is_wanted(each)]
    return [name for name in names if _allows(estimate, pipeline=unsplit | {"schedule": name})]


def _could_overlap(estimate: Estimate, traffic: Traffic) -> bool:
    job = estimate.job
    choices = job.framework.overlap_choices(job).get(traffic, ())
    return True in choices and not job.runtime.overlaps(traffic)


def _bubble(estimate: Estimate, cost: str) -> str:
    job = estimate.job
    advice = f"Try more micro-batches than {job.micro_batches:,}"
    schedule = entry_for(job.pipeline.schedule)
    if schedule.has_barriers:
        advice += ", or stages of more equal length, since each cycle waits for its longest"
    elif job.trains and not schedule.splits_backward:
        filling = _runnable(estimate, lambda each: each.splits_backward)
        if names := " or ".join(filling[:2]):
            advice += f", or a schedule that fills the gaps with weight gradients, such as {names}"
    return f"Devices wait for each other as the pipeline fills and drains: {cost}. {advice}."


def _imbalance(device: int, estimate: Estimate, cost: str) -> str:
    job = estimate.job
    costs = job.model.costs
    slowdown = job.variation.slow_devices.get(device, 1.0)
    slowdown *= costs.slow_devices.get(device, 1.0) if costs else 1.0
    if slowdown > 1:
        return (
            f"Device {device} is a slow rank: the same operators take {slowdown:.2g} times as long "
            f"there, and the others wait for it: {cost}. Try replacing it, or moving work off it."
        )
    if costs:
        own = estimate.setup.partition.stages_on[device]
        times_s = [s.forward_s + s.input_grad_s + s.weight_grad_s for s in estimate.stages]
        heaviest = max(own, key=times_s.__getitem__)
        advice = f"Try moving work off device {device}'s heavy stage {heaviest}."
    elif job.pipeline.stages:
        advice = f"Try moving work off device {device}."
    elif job.pipeline.split == "balanced":
        advice = "No split of whole blocks is more even, so try fewer stages."
    else:
        advice = "Try `pipeline.split: balanced`."
    return f"Device {device} has the most work, and the others wait for it: {cost}. {advice}"


def _transfers(estimate: Estimate, cost: str) -> str:
    job = estimate.job
    if job.runtime.sends == "blocking":
        advice = "`runtime.sends: async`"
    elif job.model.costs:
        advice = "fewer stages or a faster link"
    elif _could_overlap(estimate, "pipeline"):
        advice = "running them beside compute (`runtime.overlap`), fewer stages or a faster link"
    else:
        advice = "fewer stages, cuts where tensors are smaller, or a faster link"
    return f"Transfers between stages hold the pipeline up: {cost}. Try {advice}."


def _optimizer(estimate: Estimate, cost: str) -> str:
    job = estimate.job
    shards = (
        job.weight_replicas > 1 and not job.zero_stage and _allows(estimate, parallel={"zero": 1})
    )
    advice = "sharding it with `parallel.zero: 1`" if shards else "more samples in a step"
    return f"The optimizer takes {cost}. Try {advice}."


def _tie_reduction(estimate: Estimate, cost: str) -> str:
    advice, schedule = "more samples in a step", entry_for(estimate.job.pipeline.schedule)
    if schedule.copies > 1:
        advice = f"{schedule.leaner}, which holds each stage once"
    elif in_a_v := _runnable(estimate, lambda each: each.place is folded):
        advice = f"a placement that keeps a tie's uses on one device, as {in_a_v[0]} does"
    return f"Summing the gradients of tied copies takes {cost}. Try {advice}."


def _gradient_reduction(estimate: Estimate, cost: str) -> str:
    job = estimate.job
    advice = "more samples in a step"
    if job.weight_replicas == 1:
        return f"Working out the gradient norm takes {cost}. Try {advice}."
    if _could_overlap(estimate, "data"):
        advice = f"running it beside compute (`runtime.overlap`), or {advice}"
    replicas = f"{job.weight_replicas:,} replicas"
    return f"Reducing gradients and gathering weights over {replicas} takes {cost}. Try {advice}."


def _compute(estimate: Estimate) -> str:
    training = estimate.job.training
    finding = (
        f"The passes themselves: devices are busy {1 - estimate.bubble_fraction:.0%} of the time"
    )
    advice = "more or faster devices"
    if training and training.recompute != "none":
        advice = f"less `training.recompute` if memory allows, or {advice}"
    for longest in estimate.by_op[:1]:
        finding += f", and {longest.share:.0%} of their work is {one_line(longest.name)}"
        if longest.op == "host":
            advice = "a larger `batch.micro_batch_size`"
    return f"{finding}. Try {advice}."
