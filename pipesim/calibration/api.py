"""`pipesim.calibrate`: from measured runs or timed kernels to a device file."""

import io
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
import psutil
from ruamel.yaml import YAML
from threadpoolctl import threadpool_limits

from pipesim import files
from pipesim.arguments import type_checked
from pipesim.calibration.kernel_fit import burst_times_s, fit_kernels
from pipesim.calibration.measuring import NumpyBackend, measure
from pipesim.calibration.runs import SiteCalibration, calibrate_site
from pipesim.calibration.sparse import SparseBenchmark, benchmark_sparse
from pipesim.calibration.timings import Timing, read_timings
from pipesim.errors import ScenarioError, require_extra, suggest
from pipesim.hardware.device import PRESETS, Device, find_device
from pipesim.progress import Progress, silent
from pipesim.results import Result
from pipesim.scenario import Scenario
from pipesim.scenario.loading import Source, load

BACKENDS = ("auto", "numpy", "torch")
_POOR_FIT = 0.3
_BEST_SHARE = 0.9
"""Without a datasheet, the best rate that was seen is taken for this share of the peak."""


@dataclass(frozen=True)
class OpError:
    op: str
    timings: int
    before: float
    after: float
    """Mean absolute relative errors, with the preset's constants and with the fitted ones."""


@dataclass(kw_only=True)
class Calibration(Result):
    device: dict[str, Any]
    """What the file holds. `hardware.device` takes it as it is."""
    path: Path | None
    mean_error: float
    errors: list[OpError]


_Fitted = TypeVar("_Fitted", Calibration, SiteCalibration)


@type_checked
def calibrate(
    timings: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    *,
    runs: Sequence[Source] | Source | None = None,
    preset: str | None = None,
    backend: str = "auto",
    threads: int | None = None,
    sparse: bool = False,
    progress: Progress = silent,
) -> Calibration | SiteCalibration | SparseBenchmark:
    """Fit a device to `runs`, which are scenarios with `measured`, or to a CSV of kernel timings
    or, with neither, to kernels timed on this machine.

    `preset` gives what timings cannot, such as links. With `sparse`, time sparse products instead.
    """
    _check_choices(timings, output, preset, backend, threads, sparse)
    path = Path(output) if output else None
    if runs is not None:
        if timings or preset or threads or sparse or backend != "auto":
            raise ScenarioError(
                "name their own device, and nothing is timed. Give only an output.", "runs"
            )
        return _written(calibrate_site(_loaded(runs, path), path))
    if sparse:
        return benchmark_sparse(threads, progress=progress)
    if preset:
        find_device(preset, "preset")
    if timings is None:
        rows, stated, source = _measured_here(backend, threads, progress)
    else:
        rows, stated = read_timings(Path(timings)), {}
        source = f"the timings in {Path(timings).name}"
    warnings = []
    if not (preset := preset or stated.get("preset")):
        preset = min(PRESETS, key=lambda name: _errors(rows, find_device(name, "")).mean())
        warnings.append(f"Links and capacity are those of {preset}, the nearest preset in speed.")
    name = path.stem if path else f"calibrated {preset}"
    stated = {"name": name, "source": f"Fitted to {source}."} | stated | {"preset": preset}
    return _written(_fitted(rows, stated, path, warnings))


def _loaded(runs: Sequence[Source] | Source, output: Path | None) -> list[Scenario]:
    sources = [runs] if isinstance(runs, str | os.PathLike | Mapping | Scenario) else list(runs)
    paths = (Path(each).resolve() for each in sources if isinstance(each, str | os.PathLike))
    if output and output.resolve() in paths:
        raise ScenarioError(f"{output} is one of the runs. Name another file.", "output")
    return [load(each) for each in sources]


def _written(result: _Fitted) -> _Fitted:
    if result.path:
        YAML().dump(result.device, text := io.StringIO())
        files.write_text(result.path, text.getvalue())
    return result


def _check_choices(
    timings: Any, output: Any, preset: str | None, backend: str, threads: int | None, sparse: bool
) -> None:
    if backend not in BACKENDS:
        raise ScenarioError(f"found {backend!r}. {suggest(backend, BACKENDS)}", "backend")
    if threads is not None and threads < 1:
        raise ScenarioError(f"is {threads}. Give 1 or more.", "threads")
    if sparse and (timings or output or preset or backend != "auto"):
        raise ScenarioError("times SciPy here and writes no device. Give only threads.", "sparse")
    if timings and (threads or backend != "auto"):
        raise ScenarioError("with a CSV nothing is timed. Remove backend and threads.", "timings")
    if output and Path(output).suffix.lower() not in (".yaml", ".yml"):
        raise ScenarioError("a device file's name ends in .yaml.", "output")


def _measured_here(
    backend: str, threads: int | None, progress: Progress
) -> tuple[list[Timing], dict[str, Any], str]:
    """The timings, what else is known of the device, and how to describe the timings."""
    if backend == "torch":
        require_extra("torch", "torch", "Timing PyTorch's kernels")
    eager = None
    if backend != "numpy" and find_spec("torch"):
        from pipesim.calibration.torch_backend import TorchBackend

        eager = TorchBackend()
    if eager and eager.is_gpu:
        return measure(eager, progress), eager.datasheet(), "PyTorch's kernels on this GPU"
    with threadpool_limits(threads):
        rows = measure(eager if eager and backend == "torch" else NumpyBackend(), progress)
    stated = {"preset": "cpu", "memory": psutil.virtual_memory().total}
    return rows, stated, f"{'PyTorch' if backend == 'torch' else 'NumPy'}'s kernels on this CPU"


def _fitted(
    rows: Sequence[Timing], stated: dict[str, Any], path: Path | None, warnings: list[str]
) -> Calibration:
    before = _errors(rows, find_device(stated, ""))
    stated |= _peaks(rows, find_device(stated, ""), is_nominal=stated["preset"] == "cpu")
    stated["tuning"] = fit_kernels(rows, find_device(stated, ""))
    after = _errors(rows, find_device(stated, ""))
    mean_error = round(float(after.mean()), 4)
    if mean_error > _POOR_FIT:
        warnings.append("The fit is poor. Was the machine busy, or is the preset far from it?")
    against = f"the {len(rows)} kernel timings that it was fitted to, and no whole step"
    stated["checked"] = {"against": against, "time_error": mean_error}
    ops = np.array([row.op for row in rows])
    errors = [
        OpError(op, int(sum(ops == op)), fmean(before[ops == op]), fmean(after[ops == op]))
        for op in dict.fromkeys(ops.tolist())
    ]
    return Calibration(
        device=stated, path=path, mean_error=mean_error, errors=errors, warnings=warnings
    )


def _peaks(rows: Sequence[Timing], base: Device, is_nominal: bool) -> dict[str, Any]:
    """Rates for a device that has no real datasheet, or that beats the one that it was given."""
    flops: dict[str, float] = {}
    bandwidth = 0.0
    for row in rows:
        moved_bytes = sum(kernel.moved_bytes for kernel in row.kernels)
        if row.op.startswith("linear"):
            flops[row.dtype] = max(flops.get(row.dtype, 0), row.kernels[0].flops / row.device_s)
        elif row.op in ("mul", "copy_on_device") and moved_bytes > base.cache:
            bandwidth = max(bandwidth, moved_bytes / row.device_s)
    peaks: dict[str, Any] = {}
    for dtype, rate in flops.items():
        if is_nominal or rate > base.peak_flops(dtype):
            peaks.setdefault("flops", {})[dtype] = f"{rate / _BEST_SHARE / 1e9:.4g} GFLOP/s"
    if bandwidth and (is_nominal or bandwidth > base.memory_bandwidth):
        peaks["memory_bandwidth"] = f"{bandwidth / _BEST_SHARE / 1e9:.4g} GB/s"
    return peaks


def _errors(rows: Sequence[Timing], device: Device) -> np.ndarray:
    errors: np.ndarray = np.abs(burst_times_s(rows, device) / [row.device_s for row in rows] - 1)
    return errors
