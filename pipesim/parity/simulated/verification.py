"""Does the pipeline compute what one device computes?"""

from typing import Any

import numpy as np

from pipesim.formats import FORMATS, NARROW_FORMATS
from pipesim.job import Job
from pipesim.ops.tensors import Array
from pipesim.parity.diagnosis.causes import Cause
from pipesim.parity.result import Parity, Planted
from pipesim.parity.simulated import drift, faults, miniature, overflow, small_steps, traced
from pipesim.parity.simulated.batch_norm import inherent_difference
from pipesim.parity.simulated.footprint import SMALL_PARAMETERS, footprint, has_room
from pipesim.parity.simulated.side_by_side import SideBySide
from pipesim.progress import Progress, silent
from pipesim.simulation.setup import Setup

_FP32, _FP64 = np.dtype(np.float32), np.dtype(np.float64)
_SMALL_FLOPS = 1e9
"""Up to these, fp64 costs next to nothing."""
_LONG_CALLS, _ONE_IN = 200_000, 32
"""Past that many calls, a miniature runs only one in so many micro-batches in 16 bits."""


def verify(
    setup: Setup, progress: Progress = silent, *, shrink: bool = False, strength: bool = False
) -> Parity:
    """`shrink` asks for a miniature even where the model itself could be run."""
    job, graph = setup.job, setup.graph
    if graph is None:
        message = "Profiled costs have no tensors to compare."
        return Parity(verdict=None, message=message, scenario=job.scenario)
    # A run that goes wrong may well overflow. That is a finding, and NumPy need not warn of it.
    with np.errstate(all="ignore"):
        if job.serving:
            from pipesim.parity.generation.verification import verify_generation

            result = verify_generation(setup, progress, shrink, strength)
        else:
            result = _verify_steps(setup, progress, shrink, strength)
    if result.verdict == "pass":
        faults.doubt_pass(result, setup)
    result.scenario = job.scenario
    result.warnings[:0] = setup.layout.warnings
    if job.model.quantized:
        result.notes.append(
            f"`model.matmul_dtype: {job.model.quantized}` changes only time and memory. This check "
            "runs every matmul unquantized, so it says nothing of that format's rounding or scales."
        )
    return result


def _verify_steps(setup: Setup, progress: Progress, shrink: bool, strength: bool) -> Parity:
    job, subject = setup.job, miniature.runnable(setup, shrink)
    assert setup.graph
    result = _verify(subject, progress)
    result.miniature = subject is not setup
    if result.verdict == "pass" and setup.graph.dtype in NARROW_FORMATS:
        _add_drift(result, subject, result.miniature, progress)
    result.strength = _strength(subject, progress) if strength else None
    if subject.graph and subject.graph.traced:
        traced.in_own_names(result, subject.graph)
    if job.model.recsys and result.outputs and not result.miniature:
        _add_error_against_fp32(result, job)
    if result.miniature:
        result.notes.insert(0, miniature.describe(setup, subject))
    return result


def _verify(setup: Setup, progress: Progress, *, with_inherent: bool = True) -> Parity:
    """`with_inherent` also looks for what micro-batching itself changes, as under batch norm."""
    job, graph = setup.job, setup.graph
    assert graph
    precision = _precision(setup)
    runs = SideBySide(setup, precision)
    runs.go(progress)
    if precision == _FP32 and _may_be_rounding(setup, runs):
        del runs
        runs = SideBySide(setup, precision := _FP64)
        runs.go(progress)
    finding = runs.finding
    if with_inherent and not finding:
        inherent = traced.mixed_samples if graph.traced else inherent_difference
        finding = inherent(setup, precision, runs.table)
    result = Parity(
        verdict="inconclusive" if runs.doubt else "pass",
        message=runs.doubt or "It computes what one device does.",
        checks=runs.table.checks,
        losses=runs.losses,
        basis="ideal" if job.framework.is_ideal else "framework",
        unexercised=faults.unexercised(setup, runs.feed),
        notes=[_describe_limits(precision, runs)],
        outputs=_in_own_width(runs.outputs, graph.dtype, precision),
        weights=_in_own_width(runs.run.weights, graph.dtype, precision),
    )
    del runs
    if FORMATS[graph.dtype].needs_loss_scale and job.trains and not finding:
        finding = overflow.split_decision(setup, result.weights)
    if finding:
        finding.write_to(result, job.framework.name)
    return result


def _add_drift(result: Parity, setup: Setup, is_miniature: bool, progress: Progress) -> None:
    """Runs it again in the model's own 16-bit format.

    A miniature's drift says little of the model's, so it is not worth a long wait.
    """
    job, wide_weights = setup.job, None
    steps = job.training.steps if job.training and not is_miniature else 1
    if is_miniature and footprint(setup).operator_calls > _LONG_CALLS:
        setup = small_steps.first_micro_batches(setup, -(-job.micro_batches // _ONE_IN))
    elif steps == len(result.losses):
        wide_weights = result.weights
    result.drift = drift.measure_drift(setup, steps, wide_weights, progress)
    is_fine = result.drift.outputs_within_tolerance or job.dtype == "bf16"
    (result.notes if is_fine else result.warnings).append(drift.describe(result.drift))


def _precision(setup: Setup) -> np.dtype[Any]:
    graph = setup.graph
    assert graph
    is_small = graph.parameters <= SMALL_PARAMETERS and footprint(setup).flops <= _SMALL_FLOPS
    # An imported graph runs in the format that its own runtime would use.
    can_widen = not (setup.job.model.onnx or graph.traced)
    return _FP64 if graph.dtype == "fp64" or (is_small and can_widen) else _FP32


def _in_own_width(arrays: dict[str, Array], dtype: str, used: np.dtype[Any]) -> dict[str, Array]:
    if used == _FP32 or dtype == "fp64":
        return arrays
    return {name: x.astype(_FP32) if x.dtype == _FP64 else x for name, x in arrays.items()}


def _may_be_rounding(setup: Setup, runs: SideBySide) -> bool:
    """Rounding can put a value on the other side of a ReLU's kink or of a Sign's step."""
    is_unexplained = runs.finding is not None and runs.finding.diagnosis.cause is Cause.UNKNOWN
    return is_unexplained and has_room(2 * footprint(setup).memory_bytes)


def _describe_limits(precision: np.dtype[Any], runs: SideBySide) -> str:
    bits, tolerance = 8 * precision.itemsize, runs.table.tolerance
    closeness = " Every output is within rtol 1e-5, atol 1e-6." if runs.outputs_are_close else ""
    return f"Compared in fp{bits}, to a relative error of {tolerance:g}.{closeness}"


def _add_error_against_fp32(result: Parity, job: Job) -> None:
    from pipesim.parity.simulated.full_precision import error_against_fp32

    result.error_against_fp32 = error = error_against_fp32(job, result.outputs)
    if error is not None:
        result.notes.append(
            f"Against the same model in fp32 the outputs differ by {error:.2g} (relative). "
            "That is the price of the format, not of the split."
        )


def _strength(setup: Setup, progress: Progress) -> list[Planted]:
    """Each fault is really planted and run."""
    outcomes, applicable = [], faults.applicable(setup)
    for index, fault in enumerate(applicable):
        progress("planting faults", index, len(applicable))
        # What fails without the fault too must not count as catching it.
        result = _verify(faults.planted(setup, fault), silent, with_inherent=False)
        caught = result.verdict == "fail" and result.cause != Cause.STALE_WEIGHTS
        to_catch = None if caught else fault.needs
        outcomes.append(Planted(fault.cause.value, fault.setting, caught, result.cause, to_catch))
    return outcomes
