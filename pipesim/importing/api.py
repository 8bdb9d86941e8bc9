"""`import_job`: tells what each file is, and hands it to its reader."""

import io
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from ruamel.yaml import YAML

from pipesim import limits
from pipesim.api import load
from pipesim.errors import ScenarioError
from pipesim.files import write_text
from pipesim.importing.traces.fitting import StageComparison, as_traced, compared, fitted
from pipesim.importing.traces.replay import Replay, replay
from pipesim.importing.traces.stream import is_trace
from pipesim.progress import Progress, silent
from pipesim.results import Result
from pipesim.scenario import Scenario
from pipesim.scenario.document import Document
from pipesim.scenario.units import format_seconds
from pipesim.simulation.estimate import Estimate

File = str | os.PathLike[str]

_DEVICE = "h100-sxm"
_TRUSTED_ERROR = 0.05
_SCENARIO_SUFFIXES = (".yaml", ".yml", ".json")


@dataclass(kw_only=True)
class ImportedJob(Result):
    scenario: dict[str, Any]
    """As `load` takes it."""
    steps_s: list[float]
    """The traced steps that were used."""
    measured_step_time_s: float
    replayed_step_time_s: float
    predicted_step_time_s: float | None
    """By the job alone, if one was given."""
    stages: list[StageComparison]
    ranks: list[int]
    """The global rank of each device."""
    notes: list[str]

    def save(self, path: File) -> None:
        text = io.StringIO()
        text.writelines(f"# {note}\n" for note in self.notes)
        writer = YAML(typ="safe", pure=True)
        writer.representer.sort_base_mapping_type_on_output, writer.width = False, 100
        writer.dump(self.scenario, text)
        write_text(Path(path), text.getvalue())


def import_job(
    files: File | Iterable[File],
    *,
    devices: int | None = None,
    device: str | None = None,
    progress: Progress = silent,
) -> ImportedJob:
    """The scenario of torch.profiler traces, or of folders of them.

    With a scenario among the files, that job with the measured times. `devices` and `device`
    then replace its `hardware.count` and `hardware.device`.
    """
    traces, jobs = list[Path](), list[Path]()
    for path in _files([files] if isinstance(files, str | os.PathLike) else files):
        (traces if is_trace(path) else jobs).append(path)
    scenarios = [_job(path) for path in jobs]
    if len(jobs) > 1:
        raise ScenarioError(f"{jobs[0]} and {jobs[1]} are both scenarios. Give one.")
    if not 0 < len(traces) <= limits.TRACE_FILES:
        message = f"found {len(traces):,} traces, but this takes 1 to {limits.TRACE_FILES:,}."
        raise ScenarioError(f"{message} Give torch.profiler's trace of each rank.")
    replayed = replay(traces, progress)
    if not scenarios:
        result = _result(replayed, replayed.estimate, replayed.keys)
        if devices or device:
            result.warnings.append("Traces need no device or count of devices, so none is used.")
        return result
    with scenarios[0].locating_errors():
        hardware = {"count": devices, "device": device or scenarios[0].hardware.device or _DEVICE}
        stated = {key: value for key, value in hardware.items() if value is not None}
        predicted = as_traced(scenarios[0].updated(hardware=stated), replayed)
        estimate = fitted(predicted, replayed)
        job = scenarios[0].updated(hardware=stated, variation=estimate.scenario.variation.given())
    return _result(replayed, estimate, _as_far_as_needed(job, estimate).stated(), predicted)


def _as_far_as_needed(job: Scenario, estimate: Estimate) -> Scenario:
    """The job with the traced layout, except that a split which is the default stays open."""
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


def _job(path: Path) -> Scenario:
    """Any file that is no trace."""
    if path.suffix.lower() in _SCENARIO_SUFFIXES and path.stat().st_size <= limits.FILE_BYTES:
        content = Document.read(path).parse()
        if isinstance(content, dict) and "model" in content:
            return load(path)
    raise ScenarioError(
        f"{path} is neither a torch.profiler trace nor a scenario. Launch scripts, logs and "
        "frameworks' configs cannot be imported; `pipesim init` writes a scenario to start from."
    )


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
