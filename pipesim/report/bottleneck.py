"""What holds a step back most, and which changes might help against it."""

from typing import NamedTuple

import numpy as np

from pipesim.cost.profiled import ProfiledCosts
from pipesim.ops.tensors import Array
from pipesim.report.palette import Activity
from pipesim.report.spans import Spans
from pipesim.report.text import one_line
from pipesim.scenario.units import format_seconds
from pipesim.search import advice
from pipesim.simulation.estimate import Estimate

_NEGLIGIBLE_SHARE = 0.05
_LOW_MFU = 0.15
"""Below this the kernels may be too small to fill a device, whatever else is lost."""


class Bottleneck(NamedTuple):
    finding: str
    ideas: tuple[advice.Ideas, ...]


_BUBBLE = Bottleneck(
    "Devices wait for each other as the pipeline fills and drains",
    (advice.fuller_schedules, advice.smaller_micro_batches),
)
_TRANSFERS = Bottleneck("Transfers between stages hold the pipeline up", (advice.hidden_transfers,))
_OPTIMIZER = Bottleneck("The optimizer's update", (advice.sharded_optimizer,))
_TIE_REDUCTION = Bottleneck(
    "Summing the gradients of tied copies", (advice.schedules_with_fewer_copies,)
)
_LOADING = Bottleneck("The pipeline waits for the data loader, or other work on the host", ())


def bottleneck(spans: Spans) -> Bottleneck:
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
    losses: list[tuple[float, Bottleneck]] = [
        (on_path_s[: Activity.OPTIMIZER].sum() - fetching_s - passes_s.max(), _BUBBLE),
        (passes_s.max() - passes_s.mean(), _imbalance(estimate, int(passes_s.argmax()))),
        (estimate.step_time_s - on_path_s.sum(), _TRANSFERS),
        (on_path_s[Activity.OPTIMIZER], _OPTIMIZER),
        (on_path_s[Activity.TIE_REDUCTION], _TIE_REDUCTION),
        (on_path_s[Activity.GRADIENT_REDUCTION : Activity.LOADING].sum(), _reduction(estimate)),
        (on_path_s[Activity.LOADING] + fetching_s, _LOADING),
    ]
    lost_s, (finding, ideas) = max(losses, key=lambda loss: loss[0])
    if lost_s <= _NEGLIGIBLE_SHARE * estimate.step_time_s:
        return _compute(estimate)
    if estimate.mfu is not None and estimate.mfu < _LOW_MFU:
        ideas += (advice.larger_micro_batches,)
    share = lost_s / estimate.step_time_s
    return Bottleneck(f"{finding}: {format_seconds(lost_s)}, {share:.0%} of the step.", ideas)


def _fetches_s(spans: Spans) -> Array:
    """The part of each span that loads a micro-batch."""
    costs = spans.estimate.setup.layout.costs
    if not isinstance(costs, ProfiledCosts):
        return np.zeros(len(spans))
    return np.where(spans.activity == Activity.FORWARD, np.take(costs.load_each_s, spans.stage), 0)


def _imbalance(estimate: Estimate, device: int) -> Bottleneck:
    job = estimate.job
    costs = job.model.costs
    slowdown = job.variation.slow_devices.get(device, 1.0)
    slowdown *= costs.slow_devices.get(device, 1.0) if costs else 1.0
    finding = f"Device {device} has the most work, and the others wait for it"
    if slowdown > 1:
        finding = (
            f"Device {device} is a slow rank: the same operators take {slowdown:.2g} times as long "
            "there, and the others wait for it"
        )
    elif costs:
        own = estimate.setup.partition.stages_on[device]
        times_s = [s.forward_s + s.input_grad_s + s.weight_grad_s for s in estimate.stages]
        heaviest = max(own, key=times_s.__getitem__)
        finding = f"The others wait for device {device}'s heavy stage {heaviest}"
    return Bottleneck(finding, (advice.balanced_split, advice.fuller_schedules))


def _reduction(estimate: Estimate) -> Bottleneck:
    replicas = estimate.job.weight_replicas
    if replicas == 1:
        return Bottleneck("Working out the gradient norm", ())
    finding = f"Reducing gradients and gathering weights over {replicas:,} replicas"
    return Bottleneck(finding, (advice.hidden_reductions, advice.sharded_optimizer))


def _compute(estimate: Estimate) -> Bottleneck:
    finding = (
        f"The passes themselves: devices are busy {1 - estimate.bubble_fraction:.0%} of the time"
    )
    for longest in estimate.by_op[:1]:
        finding += f", and {longest.share:.0%} of their work is {one_line(longest.name)}"
    return Bottleneck(f"{finding}.", (advice.less_work, advice.larger_micro_batches))
