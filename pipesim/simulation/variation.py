"""Slow devices and jitter: each stretches the times of a device's passes."""

from dataclasses import dataclass, replace

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.job import Job
from pipesim.program.program import Program
from pipesim.schedule.actions import Kind


@dataclass(frozen=True)
class Spread:
    """Step times over seeded trials. The first trial is the step that the estimate describes."""

    trials: int
    mean_s: float
    deviation_s: float
    min_s: float
    median_s: float
    p95_s: float
    max_s: float


def varied(program: Program, job: Job, trial: int = 0) -> Program:
    variation = job.variation
    if not (variation.slow_devices or variation.jitter):
        return program
    duration_s = program.workload.duration_s.copy()
    is_pass = program.tasks.kind <= Kind.UPDATE.value
    for device, factor in variation.slow_devices.items():
        if device >= program.devices:
            message = f"there is no device {device}; they are numbered 0..{program.devices - 1}."
            raise ScenarioError(message, "variation.slow_devices")
        duration_s[is_pass & (program.tasks.device == device)] *= factor
    if variation.jitter:
        # Log-normal, so that no time turns negative, with a mean of 1.
        sigma = np.sqrt(np.log1p(variation.jitter**2))
        generator = np.random.default_rng([job.seed, trial])
        duration_s[is_pass] *= generator.lognormal(-(sigma**2) / 2, sigma, is_pass.sum())
    return replace(program, workload=replace(program.workload, duration_s=duration_s))


def spread(steady: Program, job: Job) -> Spread:
    trials = job.variation.trials
    times_s = [varied(steady, job, trial).run().makespan_s for trial in range(trials)]
    quantiles = np.quantile(times_s, [0, 0.5, 0.95, 1]).tolist()
    return Spread(trials, float(np.mean(times_s)), float(np.std(times_s)), *quantiles)
