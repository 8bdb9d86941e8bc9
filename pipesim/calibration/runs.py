"""From scenarios with `measured` to a device file for the cluster that ran them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np

from pipesim.calibration.kernel_fit import Constants
from pipesim.calibration.site import SiteFit, costs_on
from pipesim.errors import ScenarioError
from pipesim.hardware.cluster import devices_of
from pipesim.hardware.device import Device, stated_keys
from pipesim.results import Result
from pipesim.scenario import Scenario
from pipesim.scenario.measured import Measured
from pipesim.scenario.units import format_bytes, format_seconds
from pipesim.search.prepare import prepare
from pipesim.simulation.estimate import Estimate, estimate
from pipesim.simulation.traits import JobTraits

_ABSURD = 10
"""No site is this many times slower or faster than its preset, or needs as much more memory."""
_POOR_FIT = 0.1
"""A relative error that is still this large after the fit gets a warning."""
_MOST_RESIDENT = 0.1
"""Of a device's memory. More than that is no site's buffer, but a job unlike its scenario."""


@dataclass(frozen=True)
class CalibratedRun:
    name: str
    measured_s: float | None
    before_s: float
    after_s: float
    measured_bytes: float | None
    before_bytes: int | None
    after_bytes: int | None
    """Estimates on the run's own device, and on the calibrated one."""


@dataclass(frozen=True)
class Change:
    constant: str
    before: float
    after: float


@dataclass(kw_only=True)
class SiteCalibration(Result):
    device: dict[str, Any]
    """What the file holds. `hardware.device` takes it as it is."""
    path: Path | None
    mean_error: float | None
    """In time, on the runs that it was fitted to."""
    runs: list[CalibratedRun]
    changes: list[Change]


def calibrate_site(scenarios: Sequence[Scenario], path: Path | None) -> SiteCalibration:
    if not scenarios:
        raise ScenarioError("is empty. Give one or more scenarios with `measured`.", "runs")
    before = [_estimated(each, scenarios[0]) for each in scenarios]
    hardware = scenarios[0].hardware
    base, timed = devices_of(hardware)[0], [each for each in before if _measured(each).step_time_s]
    tuning = _resident_bytes(base, before)
    if timed:
        measured_s = np.array([_measured(each).step_time_s for each in timed])
        tuning |= SiteFit(base, [each.setup for each in timed], measured_s).fit()
    assert hardware.device
    # With a file's keys and not its path, since the output may replace that file.
    choice = hardware.device[0] if isinstance(hardware.device, list) else hardware.device
    device = stated_keys(choice)
    device |= {
        "name": path.stem if path else f"calibrated {base.name}",
        "source": f"Fitted to measured runs: {', '.join(each.name for each in scenarios)}.",
        "tuning": device.get("tuning", {}) | tuning,
    }
    after = [estimate(prepare(each.updated(hardware={"device": device}))) for each in scenarios]
    runs = list(map(_compared, before, after))
    errors = [abs(run.after_s / run.measured_s - 1) for run in runs if run.measured_s]
    mean_error = round(fmean(errors), 4) if errors else None
    if timed:
        features = (JobTraits.of(costs_on(each.setup).layers).features for each in timed)
        device["checked"] = {
            "against": f"{len(timed)} measured step{'s' * (len(timed) > 1)}",
            "time_error": mean_error,
            "steps": len(timed),
            "features": sorted(frozenset().union(*features)),
        }
    elif base.checked:  # its speeds are as they were
        device["checked"] = base.checked.model_dump(exclude_defaults=True)
    return SiteCalibration(
        device=device,
        path=path,
        mean_error=mean_error,
        runs=runs,
        changes=[Change(name, getattr(base.tuning, name), new) for name, new in tuning.items()],
        warnings=list(_poor_fit_warnings(runs)),
    )


def _measured(found: Estimate) -> Measured:
    assert found.scenario.measured
    return found.scenario.measured


def _estimated(scenario: Scenario, first: Scenario) -> Estimate:
    """Refuses a run that no fit could use."""
    with scenario.locating_errors():
        if scenario.measured is None:
            message = f"{scenario.name} has none. Add `measured: {{step_time_s: ...}}`."
            raise ScenarioError(message, "measured")
        if scenario.model.costs:
            raise ScenarioError("has times of its own, which no device changes.", "model.costs")
        if scenario.serving:
            raise ScenarioError("has no one step time. Calibrate on runs without it.", "serving")
        device = devices_of(first.hardware)[0]
        if other := next((each for each in devices_of(scenario.hardware) if each != device), None):
            which = f"{other.name} and" if other.name != device.name else "two variants of"
            message = f"the runs are on {which} {device.name}. Calibrate each device by itself."
            raise ScenarioError(message, "hardware.device")
        found = estimate(prepare(scenario))
        _refuse_absurd(found, device)
        return found


def _refuse_absurd(found: Estimate, device: Device) -> None:
    time_s, peak_bytes = _measured(found).step_time_s, _measured(found).peak_memory_bytes
    advice = "Check its unit, and that the scenario's batch and devices are the run's."
    if time_s:
        # A CPU's peak is only nominal, and fp8 may pass the peak that MFU is a share of.
        dtype = found.job.dtype
        headroom = device.peak_flops(found.job.model.quantized or dtype) / device.peak_flops(dtype)
        mfu = (found.mfu or 0) * found.step_time_s / time_s
        is_possible = mfu <= headroom or device.kind == "cpu"
        if not (is_possible and 1 / _ABSURD < time_s / found.step_time_s < _ABSURD):
            times = f"{format_seconds(time_s)} against {format_seconds(found.step_time_s)}"
            message = f"no {device.name} is that far from the estimate: {times}. {advice}"
            raise ScenarioError(message, "measured.step_time_s")
    if peak_bytes and not (found.peak_memory_bytes or 0) / _ABSURD < peak_bytes <= device.memory:
        message = (
            f"is {format_bytes(peak_bytes)}, but the estimate is "
            f"{format_bytes(found.peak_memory_bytes or 0)} and {device.name} has "
            f"{format_bytes(device.memory)}. {advice}"
        )
        raise ScenarioError(message, "measured.peak_memory_bytes")


def _resident_bytes(device: Device, estimates: Sequence[Estimate]) -> Constants:
    """Tensors are counted, and not fitted. A site can only add what its software holds besides."""
    excess_bytes = [
        peak_bytes - (each.peak_memory_bytes or 0)
        for each in estimates
        if (peak_bytes := _measured(each).peak_memory_bytes)
    ]
    held_bytes = device.tuning.resident_bytes
    found_bytes = max(0, round(held_bytes + median(excess_bytes or [0])))
    is_kept = found_bytes != held_bytes and found_bytes <= _MOST_RESIDENT * device.memory
    return {"resident_bytes": found_bytes} if is_kept else {}


def _compared(before: Estimate, after: Estimate) -> CalibratedRun:
    measured = _measured(before)
    return CalibratedRun(
        before.scenario.name,
        measured_s=measured.step_time_s,
        before_s=before.step_time_s,
        after_s=after.step_time_s,
        measured_bytes=measured.peak_memory_bytes,
        before_bytes=before.peak_memory_bytes,
        after_bytes=after.peak_memory_bytes,
    )


def _poor_fit_warnings(runs: Sequence[CalibratedRun]) -> Iterator[str]:
    for run in runs:
        if run.measured_s and abs(error := run.after_s / run.measured_s - 1) > _POOR_FIT:
            yield (
                f"{run.name} is still {error:+.0%} off in time. "
                "Was the run disturbed, or does its scenario leave something out?"
            )
        if run.measured_bytes and run.after_bytes:
            error = run.after_bytes / run.measured_bytes - 1
            if abs(error) > _POOR_FIT:
                yield (
                    f"{run.name} is still {error:+.0%} off in memory. Is the figure "
                    "`max_memory_allocated`, and are recompute and ZeRO those of the run?"
                )
