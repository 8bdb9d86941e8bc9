"""Fits the bundled constants: `python -m pipesim.calibration.bundled`, in a clone.

Each step fits a few constants to the measurements that show them most directly, and holds the rest:
kernels, then collectives, then one GPU's stages and steps, then clusters.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipesim import files
from pipesim.calibration.fitting import Constants, fit, fit_kernels
from pipesim.calibration.timings import read_timings
from pipesim.hardware.tuning import FITTED_FILE
from pipesim.ops.tensors import Array
from tools.fitting import accuracy, measured
from tools.fitting.measured import MeasuredRun, StagePasses, Table

Owned = dict[str, Constants]
_ROUNDS = 4
NEVER_FITTED = ("vtrain_rest", "megatron_readme", "llama3_paper")
"""These sources only tell how far the estimates can be trusted."""

# Where each fit starts, and where a constant stays that its measurements do not show.
_KERNELS: Constants = {
    "kernel_s": 3e-6,
    "launch_s": 7e-6,
    "matmul_efficiency": 0.8,
    "matmul_depth": 100,
    "wave_loss": 0.2,
    "unaligned_load": 0.3,
    "unaligned_store": 0.8,
    "attention_efficiency": 0.9,
    "attention_backward": 0.8,
    "attention_softmax": 64,
    "attention_edge": 512,
    "memory_efficiency": 0.9,
    "reduction_efficiency": 0.6,
    "optimizer_bytes": 4,
    "strided_bytes": 8,
    "cache_speedup": 1.5,
}
_LINKS: Owned = {
    "device": {"link_efficiency": 0.8, "link_pair_loss": 0.2, "link_ramp_s": 1e-5},
}
_ONE_GPU: Owned = {
    "device": {"sustained_clock": 0.85, "throttle_onset": 0.4},
    "framework": {
        "forward_dispatch": 2.0,
        "backward_dispatch": 1.5,
        "hooked_dispatch": 3.0,
        "opening_launches": 80,
    },
}
_CLUSTERS: Owned = {
    "device": {"scores_efficiency": 0.6},
    "framework": {
        "exchange_s": 3e-4,
        "loss_s": 2e-3,
        "tensor_overlap_cost": 0.5,
        "data_overlap_cost": 0.2,
        "straggle": 0.01,
    },
    "a100-80gb": {
        "sustained_clock": 0.9,
        "matmul_depth": 200,
        "wave_loss": 0.5,
    },
    "b200": {"sustained_clock": 0.7},
    # The host's costs belong to the software, so they are the same beside every chip.
    "megatron": {"collective_launches": 20},
}
_HELD: Owned = {
    # Few runs show it, and it is bounded by the protocol's headers and acknowledgements.
    "device": {"network_efficiency": 0.9},
    # The best matmuls that stas00/ml-engineering measured.
    "b200": {"matmul_efficiency": round(1745 / 2250, 3)},
    "a100-80gb": {"matmul_efficiency": round(271.2 / 312, 3)},
}


def merged(*tables: Table) -> Owned:
    result: Owned = {}
    for table in tables:
        for owner, constants in table.items():
            result[owner] = result.get(owner, {}) | constants
    return result


@dataclass(frozen=True)
class FitStep:
    """Some constants, and the errors that they are to make small."""

    start: Owned
    log_errors: Callable[[Table], Array]

    def fitted(self, table: Table) -> Owned:
        start = {
            f"{owner}/{name}": value
            for owner, constants in self.start.items()
            for name, value in constants.items()
        }

        def table_at(values: Constants) -> Owned:
            found = {o: {name: values[f"{o}/{name}"] for name in self.start[o]} for o in self.start}
            return merged(table, found)

        return table_at(fit(start, lambda values: self.log_errors(table_at(values)), _ROUNDS))


def step_errors(runs: Sequence[MeasuredRun], table: Table) -> Array:
    return np.log([run.predicted_s(table) / (run.step_time_s or 0) for run in runs])


def one_gpu_step(runs: Sequence[MeasuredRun], stages: Sequence[StagePasses]) -> FitStep:
    """The stages' many figures together weigh as much as the steps."""

    def log_errors(table: Table) -> Array:
        ratios = np.divide([s.predicted_s(table) for s in stages], [s.times_s for s in stages])
        weight = 0.5 * (len(runs) / ratios.size) ** 0.5
        return np.concatenate([step_errors(runs, table), weight * np.log(ratios).ravel()])

    return FitStep(_ONE_GPU, log_errors)


def cluster_step(runs: Sequence[MeasuredRun]) -> FitStep:
    """A source's runs share their quirks, so many of them say less than their number."""
    sources = [run.source for run in runs]
    weights = np.array([min(1, 12 / sources.count(source)) ** 0.5 for source in sources])

    def log_errors(table: Table) -> Array:
        profiled = (run for run in runs if run.passes_s)
        ratios = [np.divide(r.costs_with(table).total(1, 1).times_s, r.passes_s) for r in profiled]
        return np.concatenate([weights * step_errors(runs, table), 0.5 * np.log(ratios).ravel()])

    return FitStep(_CLUSTERS, log_errors)


def fit_parts(folder: Path) -> Owned:
    """Kernels and collectives."""
    table = merged({"device": _KERNELS}, _LINKS, _ONE_GPU, _CLUSTERS, _HELD)
    timings = read_timings(folder / "h100_kernels.csv")
    kernels = fit_kernels(timings, measured.tuned("h100-sxm", table))
    # For odd rows cuBLAS falls back on kernels for older chips, which lose less on those.
    own = {"h100-sxm": {"unaligned_load": kernels.pop("unaligned_load")}}
    collectives = measured.read_collectives(folder)

    def log_errors(table: Table) -> Array:
        return np.log([each.predicted_s(table) / each.time_s for each in collectives])

    return FitStep(_LINKS, log_errors).fitted(merged(table, {"device": kernels}, own))


def by_size(runs: Sequence[MeasuredRun]) -> tuple[list[MeasuredRun], list[MeasuredRun]]:
    """Of the runs to fit: those on one GPU, and those on several."""
    timed = [run for run in runs if run.step_time_s and run.source not in NEVER_FITTED]
    alone = [run for run in timed if run.layers.cluster.mesh.world_size == 1]
    return alone, [run for run in timed if run not in alone]


def fit_all(folder: Path, runs: Sequence[MeasuredRun]) -> tuple[Owned, dict[MeasuredRun, float]]:
    """The constants, and each run's time as predicted with its model or its source left out."""
    alone, clusters = by_size(runs)
    stages, parts = measured.read_stages(folder), fit_parts(folder)
    one_gpu = one_gpu_step(alone, stages).fitted(parts)
    left_out_s: dict[MeasuredRun, float] = {}
    for model in dict.fromkeys(run.model for run in alone):
        others = [run for run in alone if run.model != model]
        table = one_gpu_step(others, [each for each in stages if each.model != model]).fitted(parts)
        left_out_s |= {run: run.predicted_s(table) for run in alone if run not in others}
    for source in dict.fromkeys(run.source for run in clusters):
        others = [run for run in clusters if run.source != source]
        table = cluster_step(others).fitted(one_gpu)
        left_out_s |= {run: run.predicted_s(table) for run in clusters if run not in others}
    table = cluster_step(clusters).fitted(one_gpu)
    left_out_s |= {run: run.predicted_s(table) for run in runs if run.source in NEVER_FITTED}
    return table, left_out_s


def main(root: Path) -> None:
    folder = root / "benchmarks" / "measurements"
    runs = measured.read_runs(folder)
    table, left_out_s = fit_all(folder, runs)
    scores = [accuracy.score(run, table, left_out_s.get(run)) for run in runs]
    by_source = accuracy.by_source(scores)
    record = {"constants": table, "errors": accuracy.by_device(scores), "sources": by_source}
    files.write_text(FITTED_FILE, json.dumps(record, indent=1) + "\n")
    accuracy.plot(scores, root / "docs" / "images" / "accuracy.svg")
    print(*accuracy.table_rows(by_source), sep="\n")


if __name__ == "__main__":
    main(Path(__file__).parents[2])
