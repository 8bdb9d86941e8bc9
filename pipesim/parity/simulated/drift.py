"""The pipeline in the model's own 16-bit format, against the same model in fp32."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pipesim.formats import FORMATS
from pipesim.job import Job
from pipesim.numerics.arithmetic import Arithmetic, Rounding
from pipesim.numerics.data import Feed, initial_weights
from pipesim.numerics.gradients import norm, scaled
from pipesim.numerics.hooks import Hooks, Place
from pipesim.numerics.pipelined import PipelinedRun
from pipesim.numerics.rank import PipelineRank
from pipesim.numerics.reference import run_reference
from pipesim.ops.base import Context
from pipesim.ops.tensors import Array, Gradient, stored_values
from pipesim.parity.diagnosis.measures import distance, ratio
from pipesim.parity.result import Drift
from pipesim.parity.simulated.batch_norm import by_micro_batch
from pipesim.parity.simulated.observer import part_of
from pipesim.progress import Progress
from pipesim.simulation.setup import Setup

# rtol and atol for outputs. bf16 has three bits fewer than fp16.
_OUTPUT_LIMITS = {"fp16": (1e-3, 1e-2), "bf16": (8e-3, 8e-2)}
_FP32 = np.dtype(np.float32)
_FP16_EXPONENT = 15
"""Every value under 2^15 is finite in fp16."""
_LEAST_LOSS_SCALE = 1.0
"""Megatron's and DeepSpeed's. What overflows there is not the scale's doing."""


class _OutputDrift(Hooks):
    def __init__(self, run: PipelinedRun, wanted: Mapping[str, Array], format_name: str):
        self._run, self._wanted, self._limits = run, wanted, _OUTPUT_LIMITS[format_name]
        self._square = self._wanted_square = 0.0
        self.is_within_limits = True

    def computed(
        self, place: Place, weights: Mapping[str, Any], leaving: Mapping[str, Any]
    ) -> None:
        for name in self._wanted.keys() & leaving.keys():
            wanted = part_of(self._wanted[name], name, self._run, place)
            self._square += distance(leaving[name], wanted) ** 2
            self._wanted_square += norm(wanted) ** 2
            self.is_within_limits &= np.allclose(leaving[name], wanted, *self._limits)

    @property
    def error(self) -> float:
        return ratio(math.sqrt(self._square), math.sqrt(self._wanted_square))


def measure_drift(
    setup: Setup, steps: int, wide_weights: Mapping[str, Array] | None, progress: Progress
) -> Drift:
    """`wide_weights` are the fp32 run's after as many steps.

    A loss scale starts high and falls: Megatron's skips a dozen steps or more. Skipped steps show
    nothing of gradients and updates, so those are then measured at a scale that has settled.
    """
    narrow = _NarrowRuns(setup, steps, wide_weights, progress)
    first = settled = narrow.drift(setup.job)
    scale = None
    while lower := _scale_to_try(settled):
        scale = min(lower, narrow.safe_loss_scale)
        settled = narrow.drift(setup.job.changed(training={"loss_scale": scale}))
    if settled is first or settled.skipped_steps:
        return first
    return replace(
        first,
        gradient_error=settled.gradient_error,
        update_error=settled.update_error,
        settled_loss_scale=scale,
    )


def _scale_to_try(drift: Drift) -> float | None:
    """None if no step was skipped, or if no scale would help, as when the forward overflows."""
    can_fall = (drift.loss_scale or 0) >= _LEAST_LOSS_SCALE and np.isfinite(drift.losses).all()
    return drift.loss_scale if drift.skipped_steps and can_fall else None


class _NarrowRuns:
    """Runs in the 16-bit format, all against one pass of the reference."""

    def __init__(
        self, setup: Setup, steps: int, wide_weights: Mapping[str, Array] | None, progress: Progress
    ):
        job, graph = setup.job, setup.graph
        assert graph
        self._setup, self._graph, self._steps = setup, graph, steps
        self._wide_weights, self._progress = wide_weights, progress
        self._rounding, self._feed = Rounding(graph.dtype), Feed(job, graph, _FP32)
        self._initial = initial_weights(graph, job.seed, _FP32)
        context = Context(job.trains, job.seed)
        self._reference = run_reference(
            by_micro_batch(graph, job), self._initial, self._feed.batch(0), context
        )

    @property
    def safe_loss_scale(self) -> float:
        """The largest power of two under which the first step's weight gradients fit in fp16."""
        gradients = self._reference.gradients.values()
        largest = max(float(np.abs(stored_values(each)).max(initial=0)) for each in gradients)
        return math.ldexp(1, _FP16_EXPONENT - math.frexp(largest)[1])

    def drift(self, job: Job) -> Drift:
        setup = replace(self._setup, layout=replace(self._setup.layout, job=job))
        rounding, dtype = self._rounding, self._graph.dtype
        run = PipelinedRun(setup, self._initial, Arithmetic(_FP32, rounding))
        outputs = _OutputDrift(run, self._reference.outputs, dtype)
        holders = {name: rank for rank in reversed(run.ranks) for name in rank.names}
        losses, skipped, gradient_error = [], 0, None
        run.report_progress(self._progress, f"running in {dtype}", self._steps)
        for step in range(self._steps):
            batch = {name: rounding(rows) for name, rows in self._feed.batch(step).items()}
            run.step(step, batch, Hooks() if step else outputs)
            losses += [run.loss] if run.ranks else []
            skipped += any(rank.overflowed for rank in run.ranks)
            if run.ranks and not step and not skipped:
                gradient_error = self._gradient_error(holders)
        scales = (rank.loss_scale for rank in run.ranks)
        return Drift(
            format=dtype,
            output_error=outputs.error,
            outputs_within_tolerance=outputs.is_within_limits,
            gradient_error=gradient_error,
            update_error=self._update_error(holders) if run.ranks and not skipped else None,
            losses=losses,
            loss_scale=min(scales, default=None) if FORMATS[dtype].needs_loss_scale else None,
            skipped_steps=skipped,
        )

    def _gradient_error(self, holders: Mapping[str, PipelineRank]) -> float:
        return _overall_error(
            (scaled(found, 1 / holders[name].loss_scale), wanted)
            for name, wanted in self._reference.gradients.items()
            for found in holders[name].reduced(name)[:1]
        )

    def _update_error(self, holders: Mapping[str, PipelineRank]) -> float | None:
        initial, wide = self._initial, self._wide_weights
        if wide is None:
            return None
        return _overall_error(
            (rank.final_weight(name) - self._rounding(initial[name]), wide[name] - initial[name])
            for name, rank in holders.items()
            if name in self._graph.needs_gradient
        )


def _overall_error(pairs: Iterable[tuple[Gradient, Gradient]]) -> float:
    gaps, sizes = np.reshape([(distance(*pair), norm(pair[1])) for pair in pairs], (-1, 2)).T
    return ratio(math.hypot(*gaps), math.hypot(*sizes))


def describe(drift: Drift) -> str:
    rtol, atol = _OUTPUT_LIMITS[drift.format]
    side = "within" if drift.outputs_within_tolerance else "not all within"
    parts = [f"outputs by {drift.output_error:.1e} ({side} rtol {rtol:g}, atol {atol:g})"]
    errors = {"gradients": drift.gradient_error, "the weights' change": drift.update_error}
    parts += [f"{what} by {error:.1e}" for what, error in errors.items() if error is not None]
    text = f"The logic was judged without 16-bit rounding. {drift.format} moves {', '.join(parts)}."
    if drift.skipped_steps:
        text += (
            f" Gradients overflowed in {drift.skipped_steps} of {len(drift.losses)} steps, and the "
            f"loss scale fell to {drift.loss_scale:g}."
        )
    if drift.settled_loss_scale:
        text += f" The gradients' drift was measured at a scale of {drift.settled_loss_scale:g}."
    return text
