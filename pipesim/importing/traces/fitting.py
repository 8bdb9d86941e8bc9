"""A job whose layers take as long as its traces say, so that any split of them can be timed."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from pipesim import api
from pipesim.cost.profiled import ProfiledCosts
from pipesim.errors import ScenarioError
from pipesim.importing.traces.replay import Replay
from pipesim.ops.tensors import Array
from pipesim.partition.split import counts_of, unit_positions
from pipesim.scenario import Scenario
from pipesim.simulation.estimate import Estimate
from pipesim.simulation.layout import ModelLayout

_LEAST_SHARE = 0.001
"""Of its stage's time, for an embedding or a head that the blocks' times leave no room for."""
_NOISE = 0.01
"""Blocks whose factors differ by less are alike, and so are costed once."""
_CORRECTIONS = 3


@dataclass(frozen=True)
class StageComparison:
    """For one micro-batch."""

    device: int
    measured_forward_s: float
    measured_backward_s: float
    predicted_forward_s: float | None = None
    predicted_backward_s: float | None = None
    """By the job, if one was given."""


def compared(measured: Estimate, predicted: Estimate | None) -> list[StageComparison]:
    costs = measured.setup.layout.costs
    assert isinstance(costs, ProfiledCosts)
    times_s = np.hstack([_passes_s(each) for each in (measured, predicted) if each])
    times_s[:, 0] -= costs.load_each_s
    pairs = zip(measured.stages, times_s.tolist(), strict=True)
    return [StageComparison(stage.device, *own_s) for stage, own_s in pairs]


def _passes_s(estimate: Estimate) -> Array:
    """[stage, forward or backward]."""
    return np.array([(s.forward_s, s.input_grad_s + s.weight_grad_s) for s in estimate.stages])


def as_traced(job: Scenario, replay: Replay) -> Estimate:
    """The job's own prediction. What it leaves open is as in the traces."""
    if job.model.costs:
        raise ScenarioError("has times already. Give a job with a model, or none.", "model.costs")
    traced, keys = replay.estimate.job, replay.keys
    filled: dict[str, Any] = {
        section: keys[section] | getattr(job, section).given()
        for section in ("parallel", "pipeline", "batch")
    }
    filled["pipeline"] = {"chunks": traced.pipeline.chunks} | filled["pipeline"]
    if job.batch.global_size and not job.batch.batches_per_step:
        del filled["batch"]["batches_per_step"]
    unfitted = dict.fromkeys(("slow_devices", "slow_layers", "stall"))
    predicted = api.estimate(job.updated(variation=unfitted, **filled))
    for what, own, seen in zip(
        ("the stages on the devices", "micro-batches in a step:", "backward passes:"),
        *map(_outline, (predicted, replay.estimate)),
        strict=True,
    ):
        if own != seen:
            message = f"the job has {what} {own}, but the traces {seen}."
            raise ScenarioError(f"{message} Give the job that was traced.")
    return predicted


def _outline(estimate: Estimate) -> tuple[object, ...]:
    devices = [stage.device for stage in estimate.stages]
    return devices, estimate.job.step_micro_batches, "yes" if estimate.job.trains else "none"


def fitted(predicted: Estimate, replay: Replay) -> Estimate:
    job, costs = predicted.job.stated, replay.estimate.job.model.costs
    assert costs
    # Devices of several kinds are expected to differ.
    slow = {} if isinstance(job.hardware.device, list) else costs.slow_devices
    target_s = _passes_s(replay.estimate) / [[slow.get(s.device, 1.0)] for s in predicted.stages]
    # The times belong to the stages as they were traced, so no search may move the cuts.
    split = {"split": list(counts_of(predicted.setup.partition))}
    base = predicted.scenario.updated(
        pipeline=({} if job.pipeline.stages else split) | replay.keys["pipeline"],
        variation={"slow_devices": slow or None},
    )
    asked_s = target_s
    for _ in range(_CORRECTIONS):  # a stage is not quite the sum of its layers
        factors = dict(_ranges(_factors(predicted, asked_s)))
        estimate = api.estimate(base.updated(variation={"slow_layers": factors}))
        asked_s = asked_s * _ratio(target_s, _passes_s(estimate))
    stall_s = round(replay.estimate.step_time_s - estimate.step_time_s, 6)
    if stall_s > _NOISE * estimate.step_time_s:
        return api.estimate(estimate.scenario.updated(variation={"stall": stall_s}))
    return estimate


def _ratio(measured_s: Array, predicted_s: Array) -> Array:
    is_known = (predicted_s > 0) & (measured_s > 0)
    ratio: Array = np.divide(measured_s, predicted_s, out=np.ones_like(measured_s), where=is_known)
    return ratio


def _factors(predicted: Estimate, stages_s: Array) -> Iterator[tuple[str, Array]]:
    """Stages of blocks alone tell what a block takes. The rest of any other stage's time is that
    of its embedding or head."""
    layout = predicted.setup.layout
    assert isinstance(layout, ModelLayout)
    costs, stages = layout.costs.layers, layout.partition.stages
    units = {costs.graph.layers[index].name for index in unit_positions(costs.graph)}
    blocks_s, others_s = np.zeros((2, *stages_s.shape))
    for index, stage in enumerate(stages):
        for layer in stage.layers:
            for part in (layer, *costs.graph.losses_on(layer)):
                sums_s = blocks_s if layer.name in units else others_s
                sums_s[index] += costs.alone_s(part, stage.devices[0])
    whole = _ratio(stages_s, blocks_s + others_s)
    has_blocks, has_others = blocks_s.any(axis=1), others_s.any(axis=1)
    plain = has_blocks & ~has_others
    usual = np.median(whole[plain], axis=0) if plain.any() else whole[has_blocks].min(axis=0)
    rest_s = np.maximum(stages_s - usual * blocks_s, _LEAST_SHARE * stages_s) * (others_s > 0)
    of_blocks, of_others = _ratio(stages_s - rest_s, blocks_s), _ratio(rest_s, others_s)
    of_blocks = np.where(np.isclose(of_blocks, usual, rtol=_NOISE), usual, of_blocks)
    for index, stage in enumerate(stages):
        for layer in stage.layers:
            yield layer.name, (of_blocks if layer.name in units else of_others)[index]


def _ranges(factors: Iterator[tuple[str, Array]]) -> Iterator[tuple[str, list[float]]]:
    """Neighbours with the same factors, as in `block.3..9`."""

    def run_of(entry: tuple[int, tuple[str, Array]]) -> tuple[str, int, list[float]]:
        index, (name, pair) = entry
        stem, _, number = name.rpartition(".")
        is_numbered = stem and number.isdecimal() and number == str(int(number))
        place = (stem, int(number) - index) if is_numbered else (name, index)
        return *place, [float(f"{each:.4g}") for each in pair]

    for (*_, pair), run in groupby(enumerate(factors), run_of):
        first, *later = (name for _, (name, _) in run)
        yield (f"{first}..{later[-1].rpartition('.')[2]}" if later else first), pair
