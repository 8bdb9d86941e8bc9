"""Does the pipeline, with its caches and its batches, generate what one device does?"""

from dataclasses import replace
from typing import Any

import numpy as np

from pipesim.formats import NARROW_FORMATS
from pipesim.parity.diagnosis.causes import Cause
from pipesim.parity.generation.coverage import unexercised
from pipesim.parity.generation.side_by_side import GenerationSideBySide
from pipesim.parity.generation.trial import GenerationTrial, trial_for
from pipesim.parity.result import Parity, Planted
from pipesim.parity.simulated import faults
from pipesim.parity.simulated.footprint import SMALL_PARAMETERS, footprint, has_room
from pipesim.progress import Progress, silent
from pipesim.serving.deployment import Deployment
from pipesim.simulation.setup import Setup

_FP32, _FP64 = np.dtype(np.float32), np.dtype(np.float64)


def verify_generation(setup: Setup, progress: Progress, shrink: bool, strength: bool) -> Parity:
    trial, job = trial_for(setup, shrink), setup.job
    assert job.serving
    result = _verify(trial, progress)
    result.strength = _strength(trial, progress) if strength else None
    if trial.shrinking:
        result.miniature = True
        result.notes.insert(0, trial.shrinking)
    if not Deployment.of(setup.layout).fits:
        result.warnings.append(
            "The longest request can never fit in the KV cache, so the check was run with a larger "
            "one. `pipesim estimate` says what is missing."
        )
    if job.serving.kv_dtype in ("fp8", *NARROW_FORMATS) or job.dtype in NARROW_FORMATS:
        result.notes.append(
            f"The model is in {job.dtype} and its cache in {job.serving.kv_dtype}, but this check "
            "rounds neither. A real run's tokens may differ where two logits are close."
        )
    return result


def _verify(trial: GenerationTrial, progress: Progress) -> Parity:
    job, graph = trial.setup.job, trial.setup.graph
    assert graph

    def compared_in(precision: np.dtype[Any]) -> GenerationSideBySide:
        runs = GenerationSideBySide(trial.setup, trial.prompts, trial.batches, precision)
        runs.go(progress)
        return runs

    is_wide = graph.dtype == "fp64" or graph.parameters <= SMALL_PARAMETERS
    runs = compared_in(_FP64 if is_wide else _FP32)
    may_be_rounding = runs.finding and runs.finding.diagnosis.cause is Cause.UNKNOWN and not is_wide
    if may_be_rounding and has_room(2 * footprint(trial.setup).memory_bytes):
        del runs
        runs = compared_in(_FP64)
    result = Parity(
        verdict="inconclusive" if runs.doubt else "pass",
        message=runs.doubt or "It generates what one device with no cache does.",
        checks=runs.table.checks,
        basis="ideal" if job.framework.is_ideal else "framework",
        unexercised=unexercised(trial),
        notes=[_describe(trial, runs)],
        outputs={"tokens": runs.tokens},
    )
    if runs.finding:
        runs.finding.write_to(result, job.engine.name)
    return result


def _describe(trial: GenerationTrial, runs: GenerationSideBySide) -> str:
    table, tokens = runs.table, sum(map(len, runs.continuations))
    text = (
        f"Generated {tokens:,} tokens for {len(trial.prompts):,} requests in "
        f"{len(trial.batches):,} batches. Compared in {table.precision.format}, to a relative "
        f"error of {table.tolerance:g} for each token."
    )
    if runs.near_ties:
        text += f" For {runs.near_ties:,} of them the two best logits are equal within rounding."
    return text


def _strength(trial: GenerationTrial, progress: Progress) -> list[Planted]:
    """Each fault is really planted and run."""
    outcomes, applicable = [], faults.applicable(trial.setup)
    for index, fault in enumerate(applicable):
        progress("planting faults", index, len(applicable))
        job = faults.with_only(trial.setup.job, fault)
        setup = replace(trial.setup, layout=replace(trial.setup.layout, job=job))
        result = _verify(trial._replace(setup=setup), silent)
        caught = result.verdict == "fail"
        to_catch = None if caught else faults.needed_in(job, fault)
        outcomes.append(Planted(fault.cause.value, fault.setting, caught, result.cause, to_catch))
    return outcomes
