"""What holds a step back most, and what to try against it."""

from collections.abc import Callable
from functools import partial

import numpy as np

from pipesim.report.palette import Activity
from pipesim.report.spans import Spans
from pipesim.report.text import one_line
from pipesim.scenario.units import format_seconds
from pipesim.simulation.estimate import Estimate

_NEGLIGIBLE_SHARE = 0.05
_SPLIT_BACKWARD = ("zb-h1", "interleaved-zb", "zb-v", "dualpipe", "dualpipe-v", "auto")


def bottleneck(spans: Spans) -> str:
    """The step is the mean device's passes plus several losses. This names the largest.

    Losses are read off the critical path, since only what lies on it can shorten the step.
    """
    estimate = spans.estimate
    duration_s, path = spans.end_s - spans.start_s, spans.critical
    on_path_s = np.bincount(spans.activity[path], duration_s[path], len(Activity))
    is_pass = spans.activity < Activity.OPTIMIZER
    passes_s = np.bincount(spans.device[is_pass], duration_s[is_pass], spans.devices)
    losses: list[tuple[float, Callable[[Estimate, str], str]]] = [
        (on_path_s[: Activity.OPTIMIZER].sum() - passes_s.max(), _bubble),
        (passes_s.max() - passes_s.mean(), partial(_imbalance, int(passes_s.argmax()))),
        (estimate.step_time_s - on_path_s.sum(), _transfers),
        (on_path_s[Activity.OPTIMIZER], _optimizer),
        (on_path_s[Activity.TIE_REDUCTION], _tie_reduction),
        (on_path_s[Activity.GRADIENT_REDUCTION :].sum(), _gradient_reduction),
    ]
    lost_s, describe = max(losses, key=lambda loss: loss[0])
    if lost_s <= _NEGLIGIBLE_SHARE * estimate.step_time_s:
        return _compute(estimate)
    share = lost_s / estimate.step_time_s
    return describe(estimate, f"{format_seconds(lost_s)}, {share:.0%} of the step")


def _bubble(estimate: Estimate, cost: str) -> str:
    job = estimate.job
    advice = f"Try more micro-batches than {job.micro_batches:,}"
    if job.pipeline.schedule == "lockstep":
        advice += ", or stages of more equal length, since each cycle waits for its longest"
    elif job.trains and job.pipeline.schedule not in _SPLIT_BACKWARD:
        advice += ", or a schedule that fills the gaps with weight gradients, such as zb-h1 or zb-v"
    return f"Devices wait for each other as the pipeline fills and drains: {cost}. {advice}."


def _imbalance(device: int, estimate: Estimate, cost: str) -> str:
    job = estimate.job
    if job.model.costs or job.pipeline.stages:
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
    elif not job.runtime.overlaps("pipeline"):
        advice = "running them beside compute (`runtime.overlap`), fewer stages or a faster link"
    else:
        advice = "fewer stages, cuts where tensors are smaller, or a faster link"
    return f"Transfers between stages hold the pipeline up: {cost}. Try {advice}."


def _optimizer(estimate: Estimate, cost: str) -> str:
    job = estimate.job
    shards = job.replicas > 1 and not job.parallel.zero
    advice = "sharding it with `parallel.zero: 1`" if shards else "more samples in a step"
    return f"The optimizer takes {cost}. Try {advice}."


def _tie_reduction(estimate: Estimate, cost: str) -> str:
    advice = "a placement that keeps a tie's uses on one device, as zb-v does"
    if estimate.job.pipeline.schedule == "dualpipe":
        advice = "dualpipe-v, which holds each stage once"
    return f"Summing the gradients of tied copies takes {cost}. Try {advice}."


def _gradient_reduction(estimate: Estimate, cost: str) -> str:
    job = estimate.job
    advice = "more samples in a step"
    if job.replicas == 1:
        return f"Working out the gradient norm takes {cost}. Try {advice}."
    if not job.runtime.overlaps("data"):
        advice = f"running it beside compute (`runtime.overlap`), or {advice}"
    replicas = f"{job.replicas:,} replicas"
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
