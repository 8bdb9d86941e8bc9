"""The project's measurements of stages, steps and collectives, each beside its prediction."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from pipesim.calibration.site import costs_on, step_time_s
from pipesim.cost.profiles import profile_for
from pipesim.cost.stages import StageCosts
from pipesim.hardware.cluster import Cluster, devices_of
from pipesim.hardware.device import Device, find_device
from pipesim.parallel.mesh import Mesh
from pipesim.scenario import Scenario
from pipesim.scenario.loading import load
from pipesim.scenario.units import SIZE
from pipesim.search.prepare import prepare
from pipesim.simulation.setup import Setup

FOLDER = Path(__file__).parents[2] / "benchmarks" / "measurements"

_Item = TypeVar("_Item")
_Key = TypeVar("_Key")
_ORIGINS = {
    "vtrain": ("vtrain_multi", "vtrain_rest"),
    "simumax": ("simumax", "simumax_modern"),
    "foundry": ("foundry_a100", "foundry_h100"),
    "nemo": ("nvidia_dgxc", "dgxc_nemotron", "dgxc_modern", "megatron_bridge"),
}
"""Sources that share a team, its machines or its recipes, and so are left out together."""


def origin_of(source: str) -> str:
    return next((origin for origin, sources in _ORIGINS.items() if source in sources), source)


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups: dict[_Key, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


@dataclass(frozen=True, eq=False)
class Measurement:
    """Times that are predicted from a scenario, which is laid out only once."""

    source: str
    name: str
    stated: dict[str, Any]
    """The scenario, by section or by dotted key."""
    times_s: tuple[float, ...]
    _known_s: dict[object, tuple[float, ...]] = field(default_factory=dict, init=False)

    @cached_property
    def scenario(self) -> Scenario:
        return load({}, self.stated)

    @cached_property
    def setup(self) -> Setup:
        return prepare(self.scenario)

    @property
    def device(self) -> Device:
        """With the constants that are in force, as are its costs."""
        return devices_of(self.scenario.hardware)[0]

    def costs(self) -> StageCosts:
        return costs_on(self.setup)

    def predicted_s(self) -> tuple[float, ...]:
        """A fit mostly moves constants of other chips and frameworks, which costs nothing here."""
        job, graph = self.setup.job, self.setup.graph
        assert graph
        device = self.device
        key = (*vars(device.tuning).values(), profile_for(job, graph, device).overheads)
        if key not in self._known_s:
            self._known_s[key] = self._timed_s(self.costs())
        return self._known_s[key]

    def _timed_s(self, costs: StageCosts) -> tuple[float, ...]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class StagePasses(Measurement):
    """A stage's forward, input gradient and whole backward."""

    stage: int
    activation_bytes: int | None = None

    def _timed_s(self, costs: StageCosts) -> tuple[float, ...]:
        total = costs.total(self.stage, costs.partition.stages[self.stage].devices[0])
        return total.forward_s, total.input_grad_s, total.input_grad_s + total.weight_grad_s


@dataclass(frozen=True, eq=False)
class MeasuredRun(Measurement):
    """A whole training step. One that ran out of memory has no time."""

    fits: bool
    parameters: int | None
    middle_stage: StagePasses | None
    """Where its passes were profiled."""

    def _timed_s(self, costs: StageCosts) -> tuple[float, ...]:
        return (step_time_s(self.setup, costs),)


@dataclass(frozen=True)
class Collective:
    device: str
    kind: str
    members: int
    size_bytes: float
    time_s: float

    def predicted_s(self) -> float:
        cluster = Cluster((find_device(self.device, ""),), self.members, Mesh(tp=self.members))
        return cluster.ring("tp", 0).time_s(self.kind, self.size_bytes)


def read_runs(folder: Path) -> list[MeasuredRun]:
    paths = sorted((folder / "runs").glob("*.csv"))
    return [_run(path.stem, row) for path in paths for row in read_csv(path)]


def _run(source: str, row: dict[str, Any]) -> MeasuredRun:
    """Each column with a dot in its name is a key of the run's scenario."""
    name, stated = str(row["run"]), {key: value for key, value in row.items() if "." in key}
    passes = None
    if "stage_passes_ms" in row:
        forward_s, input_s, weight_s = (time_ms / 1e3 for time_ms in row["stage_passes_ms"])
        passes = StagePasses(source, name, stated, (forward_s, input_s, input_s + weight_s), 1)
    times_s = (row["measured.step_time_s"],) if row["fits"] else ()
    return MeasuredRun(source, name, stated, times_s, row["fits"], row.get("parameters"), passes)


def read_stages(folder: Path) -> list[StagePasses]:
    stages = []
    for row in read_csv(folder / "h100_stages.csv"):
        blocks = row["blocks"] or 1
        sizes = {name: row[name] for name in ("hidden", "heads", "kv_heads", "ffn", "vocab")}
        sizes |= {"family": row["model_type"], "layers": blocks, "tied": False}
        parts = (["embed"], [f"block.0..{blocks - 1}", "norm"], ["head"])
        scenario = {
            "model": {"transformer": sizes, "dtype": "bf16"},
            "batch": {
                "micro_batch_size": row["micro_batch"],
                "batches_per_step": 1,
                "seq": row["seq"],
            },
            "hardware": {"device": "h100-sxm"},
            "pipeline": {"stages": [{"layers": names, "device": 0} for names in parts]},
            "training": {"optimizer": "adamw"},
            "runtime": {"framework": "pytorch"},
        }
        name = f"{row['model']}-b{row['micro_batch']}-s{row['seq']}-{row['part']}"
        times_s = tuple(row[f"{each}_ms"] / 1e3 for each in ("forward", "input_grad", "backward"))
        stage = 1 if row["blocks"] else 2
        stages.append(StagePasses("h100", name, scenario, times_s, stage, row["activation_bytes"]))
    return stages


def read_collectives(folder: Path) -> list[Collective]:
    return [
        Collective(
            row["device"], row["collective"], row["devices"], SIZE.parse(size), time_us / 1e6
        )
        for row in read_csv(folder / "nccl.csv")
        for size, time_us in row.items()
        if size.endswith("B")
    ]


def read_csv(path: Path) -> Iterator[dict[str, Any]]:
    """Empty cells are left out, and a cell that is JSON becomes its value."""
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            yield {key: _value(text) for key, text in row.items() if text}


def _value(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text
