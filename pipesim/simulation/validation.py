"""How far an estimate can be trusted: its range, and the left-out errors that it comes from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import exp, hypot
from statistics import fmean

from pipesim.cost.layers import LayerCosts
from pipesim.cost.profiles import profile_for
from pipesim.hardware.cluster import devices_of
from pipesim.hardware.device import Checked, Device
from pipesim.hardware.tuning import fitted
from pipesim.job import Job
from pipesim.model.graph import Graph
from pipesim.simulation.evidence import LeftOutErrors, bundled_evidence
from pipesim.simulation.traits import INFERENCE, NO_TRANSFORMER, JobTraits

# What was never measured has no errors to go by. So these are judgements, of what each unknown
# adds to a range's reach. They add in squares, as independent errors do.
_NEW_SOURCE = 0.07
"""The model's form was chosen with every measured source in view, so their errors flatter it."""
_NEW_TO_DEVICE = 0.03
_NEW_FEATURE = 0.06
_NEW_KINDS_OF_JOB = {INFERENCE: 0.2, NO_TRANSFORMER: 0.3}
_NEW_DEVICE = {"gpu": 0.12, "tpu": 0.12, "ipu": 0.4, "cpu": 0.7}

_LEAST_MEMORY_MARGIN = 0.02
"""Each framework's peaks were measured on one machine, and a site's own buffers add to them."""
_UNMEASURED_MEMORY_MARGIN = 0.05


@dataclass(frozen=True)
class Validation:
    """For one kind of device."""

    device: str
    validated: bool
    """Whether runs with this scenario's features and sizes were measured on it."""
    time_error: float | None
    """If so, the mean absolute relative error on like runs, with each left out of the fit."""
    memory_error: float | None
    """The same for the peak, where it was measured. No constant is fitted to memory."""
    time_factor: float
    """Four real steps of five are at most this many times longer or shorter than the estimate."""
    statement: str


def step_time_range_s(step_s: float, validations: Sequence[Validation]) -> list[float]:
    """Profiled costs have no device, and so no validation."""
    profiled = exp(bundled_evidence().profiled.reach)
    factor = max((each.time_factor for each in validations), default=profiled)
    return [step_s / factor, step_s * factor]


def validation(
    costs: LayerCosts, device: Device, evidence: LeftOutErrors | None = None
) -> Validation:
    evidence, traits = evidence or bundled_evidence(), JobTraits.of(costs)
    name, checked = device.name, device.checked
    if checked and checked.steps:
        return _calibrated(name, checked, traits, evidence)
    preset = _measured_preset(checked) if checked else None
    like, unknown = (
        evidence.errors_like(preset or name, traits.features),
        evidence.unmeasured(traits),
    )
    sources = evidence.sources_on(preset) if preset else 0
    # With few sources on a chip, its constants may hold what belongs to their sites.
    unseen = hypot(_NEW_SOURCE, _NEW_DEVICE[device.kind] / (1 + sources))
    unlike = hypot(max(like.reach, evidence.usual.reach), unseen)
    if not sources:
        basis = checked.against if checked and not preset else "its datasheet only"
        reach = hypot(unlike, *_reaches(unknown, unknown))
        return _widened(name, reach, f"rests on {basis}")
    if new := evidence.unmeasured(traits, preset):
        reach = hypot(unlike, *_reaches(new, unknown))
        return _widened(name, reach, f"has no measured run like this one ({', '.join(new)})")
    memory_errors = evidence.memory_errors(traits.features)
    memory_error = fmean(memory_errors) if memory_errors else None
    statement = f"{name}: {like.mean:.1%} mean error on like runs that were left out of the fit."
    return Validation(
        name, True, like.mean, memory_error, exp(hypot(like.reach, unseen)), statement
    )


def memory_margin(job: Job, graph: Graph) -> float:
    """How far a real peak may be from the estimated one, as a share of it."""
    kernels = profile_for(job, graph, devices_of(job.hardware)[0]).name
    errors = bundled_evidence().memory_errors([f"{kernels} kernels"])
    if errors and graph.family and job.trains:
        return max(_LEAST_MEMORY_MARGIN, 2 * fmean(errors))
    return _UNMEASURED_MEMORY_MARGIN


def _measured_preset(checked: Checked) -> str | None:
    """A device keeps its preset's `checked` under any name, unless it changes the speed."""
    presets, stated = fitted()["errors"].items(), checked.model_dump(exclude_defaults=True)
    return next((name for name, own in presets if own == stated), None)


def _calibrated(
    name: str, checked: Checked, traits: JobTraits, evidence: LeftOutErrors
) -> Validation:
    """How well its own runs were fitted can only widen the range."""
    on_one, on_three = evidence.calibrated
    usual = on_three if checked.steps >= 3 else on_one
    new = sorted(traits.features.difference(checked.features))
    reach = hypot(usual.reach, checked.time_error, *_reaches(new, evidence.unmeasured(traits)))
    if new:
        return _widened(name, reach, f"was calibrated on no run like this one ({', '.join(new)})")
    statement = (
        f"{name} was calibrated on {checked.against}. "
        f"On other clusters that left {usual.mean:.1%} mean error."
    )
    return Validation(name, True, usual.mean, None, exp(reach), statement)


def _reaches(new_to_device: Iterable[str], unknown: Sequence[str]) -> list[float]:
    return [
        _NEW_KINDS_OF_JOB.get(each, _NEW_FEATURE) if each in unknown else _NEW_TO_DEVICE
        for each in new_to_device
    ]


def _widened(device: str, reach: float, reason: str) -> Validation:
    statement = f"{device} {reason}, so the range is wider."
    return Validation(device, False, None, None, exp(reach), statement)
