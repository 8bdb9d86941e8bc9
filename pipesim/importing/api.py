"""`import_job`: tells what each file is, and hands it to its reader."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

from pipesim import limits
from pipesim.api import load
from pipesim.arguments import type_checked
from pipesim.errors import ScenarioError
from pipesim.files import write_text
from pipesim.importing import jobs
from pipesim.importing.sources import Sources, sort_files
from pipesim.importing.traces.fitting import StageComparison, as_traced, compared, fitted
from pipesim.importing.traces.replay import Replay, replay
from pipesim.importing.traces.stream import is_trace
from pipesim.importing.writing import scenario_text
from pipesim.progress import Progress, silent
from pipesim.results import Result
from pipesim.scenario import Scenario
from pipesim.scenario.units import format_seconds
from pipesim.simulation.estimate import Estimate

File = str | os.PathLike[str]

_TRUSTED_ERROR = 0.05
"""A replay that is further than this from the traced step gets a warning."""


@dataclass(kw_only=True)
class ImportedJob(Result):
    scenario: dict[str, Any]
    """As `load` takes it."""
    notes: list[str]
    left_out: dict[str, str] = field(default_factory=dict)
    """The job's flags that matter and that pipesim cannot express, each with the reason."""
    steps_s: list[float] = field(default_factory=list)
    """The traced steps that were used. This and what follows come from traces alone."""
    measured_step_time_s: float | None = None
    replayed_step_time_s: float | None = None
    predicted_step_time_s: float | None = None
    """By the job alone, if one was given."""
    stages: list[StageComparison] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)
    """The global rank of each device."""

    @type_checked
    def save(self, path: File) -> None:
        notes = [*self.notes, *self.warnings]
        write_text(Path(path), scenario_text(self.scenario, notes, self.left_out))


@type_checked
def import_job(
    files: File | Iterable[File],
    *,
    devices: int | None = None,
    device: str | None = None,
    vocab: int | None = None,
    variables: Mapping[Any, object] | None = None,
    progress: Progress = silent,
) -> ImportedJob:
    """The scenario of a job's launch scripts, log or config, or of its torch.profiler traces.

    Nothing is executed. `devices`, `device` and `vocab` supply or replace what the files say, and
    `variables` fixes those of a script. Traces beside a job or a scenario give it their times.
    """
    traces, others = list[Path](), list[Path]()
    for path in _files([files] if isinstance(files, str | os.PathLike) else files):
        (traces if is_trace(path) else others).append(path)
    sources = sort_files(others)
    pinned = {str(name): str(value) for name, value in (variables or {}).items()}
    job = _job(sources, jobs.Options(devices, device, vocab, pinned))
    if job and not traces:
        return job
    if not 0 < len(traces) <= limits.TRACE_FILES:
        message = f"found {len(traces):,} traces, but this takes 1 to {limits.TRACE_FILES:,}."
        raise ScenarioError(f"{message} Give torch.profiler's trace of each rank.")
    replayed = replay(traces, progress)
    if job:
        result = _with_traced_times(load(job.scenario), replayed, devices, device)
        notes, warnings = job.notes + result.notes, job.warnings + result.warnings
        return replace(result, notes=notes, warnings=warnings, left_out=job.left_out)
    if sources.scenarios:
        return _with_traced_times(load(sources.scenarios[0]), replayed, devices, device)
    result = _result(replayed, replayed.estimate, replayed.keys)
    if devices or device:
        result.warnings.append("Traces need no device or count of devices, so none is used.")
    return result


def _job(sources: Sources, options: jobs.Options) -> ImportedJob | None:
    """Of the files that are neither traces nor a scenario, if there are any."""
    has_job = sources != Sources(sources.scenarios)
    if len(sources.scenarios) + has_job > 1:
        message = f"{sources.scenarios[0]} is a scenario, and another file is a job too."
        raise ScenarioError(f"{message} Give one.")
    return ImportedJob(**jobs.read(sources, options)._asdict()) if has_job else None


def _with_traced_times(
    scenario: Scenario, replayed: Replay, devices: int | None, device: str | None
) -> ImportedJob:
    with scenario.locating_errors():
        hardware: dict[str, Any] = {"count": devices} if devices else {}
        hardware["device"] = device or scenario.hardware.device or jobs.DEFAULT_DEVICE
        predicted = as_traced(scenario.updated(hardware=hardware), replayed)
        estimate = fitted(predicted, replayed)
        job = scenario.updated(hardware=hardware, variation=estimate.scenario.variation.given())
    return _result(replayed, estimate, _with_traced_layout(job, estimate).stated(), predicted)


def _with_traced_layout(job: Scenario, estimate: Estimate) -> Scenario:
    """A split that the job does not state stays open, so that `plan` may change it."""
    traced = estimate.scenario
    pipeline = {key: getattr(traced.pipeline, key) for key in ("schedule", "chunks")}
    return job.updated(
        parallel={"pipeline": traced.parallel.pipeline},
        batch={key: getattr(traced.batch, key) for key in ("batches_per_step", "rounds")},
        pipeline=pipeline | ({"split": traced.pipeline.split} if job.pipeline.split else {}),
    )


def _files(files: Iterable[File]) -> Iterator[Path]:
    """Each once. A folder stands for the traces in it."""
    paths = []
    for path in map(Path, files):
        inside = sorted(path.glob("*.json*")) if os.path.isdir(path) else [path]  # noqa: PTH112
        paths += [each for each in inside if each is path or (each.is_file() and is_trace(each))]
    return iter({path.absolute(): path for path in paths}.values())


def _result(
    replayed: Replay, estimate: Estimate, keys: dict[str, Any], predicted: Estimate | None = None
) -> ImportedJob:
    measured_s, warnings = median(replayed.steps_s), []
    if abs(estimate.step_time_s - measured_s) > _TRUSTED_ERROR * measured_s:
        warnings.append(
            f"The replay takes {format_seconds(estimate.step_time_s)}, but the traced step "
            f"{format_seconds(measured_s)}. Passes that vary between micro-batches, or ranks "
            "that wait for a processor, lose time that mean times do not show."
        )
    return ImportedJob(
        scenario=keys,
        steps_s=replayed.steps_s,
        measured_step_time_s=measured_s,
        replayed_step_time_s=estimate.step_time_s,
        predicted_step_time_s=predicted.step_time_s if predicted else None,
        stages=compared(replayed.estimate, predicted),
        ranks=replayed.ranks,
        notes=list(_notes(replayed, has_job=predicted is not None)),
        warnings=warnings,
    )


def _notes(replayed: Replay, has_job: bool) -> Iterator[str]:
    steps_s = replayed.steps_s
    steps = f"{len(steps_s)} steps, whose median is" if steps_s[1:] else "one step, which took"
    yield f"From torch.profiler traces of {steps} {format_seconds(median(steps_s))}."
    if replayed.pipelines > 1:
        ranks = ", ".join(map(str, replayed.ranks))
        yield f"Of {replayed.pipelines} pipelines side by side, this is the slowest: ranks {ranks}."
    costs = replayed.estimate.job.model.costs
    if costs and costs.input_grad and costs.input_grad == costs.weight_grad and not has_job:
        yield "No traced backward is split, so its input and weight gradients count half each."
