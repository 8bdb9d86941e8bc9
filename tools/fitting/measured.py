"""The project's measurements of stages, steps and collectives, each beside its prediction."""

import csv
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pipesim.calibration.fitting import Constants
from pipesim.cost.layers import LayerCosts
from pipesim.cost.stages import StageCosts
from pipesim.hardware.cluster import Cluster
from pipesim.hardware.device import Device, find_device
from pipesim.parallel.mesh import Mesh
from pipesim.scenario import Scenario
from pipesim.scenario.loading import load
from pipesim.scenario.units import SIZE
from pipesim.search.prepare import prepare
from pipesim.simulation.setup import Setup

Table = Mapping[str, Constants]
"""Constants by owner: a preset, a kernel profile, or `device` and `framework` for the defaults."""


def tuned(preset: str, table: Table) -> Device:
    return find_device(preset, "").tuned(table["device"] | table.get(preset, {}))


@dataclass(frozen=True, eq=False)
class Simulated:
    """A measurement that is predicted from a scenario."""

    source: str
    name: str
    scenario: Scenario

    @cached_property
    def setup(self) -> Setup:
        return prepare(self.scenario)

    @property
    def model(self) -> str:
        return re.sub(r"-b\d+-s\d+.*", "", self.name)

    @property
    def device(self) -> str:
        return str(self.scenario.hardware.device)

    @cached_property
    def layers(self) -> LayerCosts:
        costs = self.setup.layout.costs
        assert isinstance(costs, StageCosts)
        return costs.layers

    def costs_with(self, table: Table) -> StageCosts:
        layers, profile = self.layers, self.layers.profile
        devices = (tuned(self.device, table),) * len(layers.cluster.devices)
        overheads = profile.overheads._replace(**table["framework"] | table.get(profile.name, {}))
        retuned = LayerCosts(
            layers.job,
            layers.graph,
            replace(layers.cluster, devices=devices),
            replace(profile, overheads=overheads),
        )
        return StageCosts(retuned, self.setup.partition)


@dataclass(frozen=True, eq=False)
class MeasuredRun(Simulated):
    """A whole training step."""

    fits: bool
    step_time_s: float | None
    peak_memory_bytes: int | None
    parameters: int | None
    passes_s: list[float]
    """Where profiled: a middle stage's forward, input gradient and weight gradient."""
    _known_s: dict[tuple[float, ...], float] = field(default_factory=dict)
    """A fit mostly varies constants that this run does not depend on."""

    def predicted_s(self, table: Table) -> float:
        owners = ("device", self.device, "framework", self.layers.profile.name)
        key = tuple(value for owner in owners for value in table.get(owner, {}).values())
        if key not in self._known_s:
            layout = replace(self.setup.layout, costs=self.costs_with(table))
            self._known_s[key] = layout.program_for(self.setup.schedule).run().makespan_s
        return self._known_s[key]


@dataclass(frozen=True, eq=False)
class StagePasses(Simulated):
    stage: int
    times_s: tuple[float, ...]
    """Forward, input gradient and whole backward."""
    activation_bytes: int

    def predicted_s(self, table: Table) -> tuple[float, ...]:
        total = self.costs_with(table).total(self.stage, 0)
        return total.forward_s, total.input_grad_s, total.input_grad_s + total.weight_grad_s


@dataclass(frozen=True)
class Collective:
    device: str
    kind: str
    members: int
    size_bytes: float
    time_s: float

    def predicted_s(self, table: Table) -> float:
        cluster = Cluster((tuned(self.device, table),), self.members, Mesh(tp=self.members))
        return cluster.ring("tp", 0).time_s(self.kind, self.size_bytes)


def read_runs(folder: Path) -> list[MeasuredRun]:
    """Each column with a dot in its name is a key of the run's scenario."""
    return [
        MeasuredRun(
            row["source"],
            str(row["run"]),
            load({}, {key: value for key, value in row.items() if "." in key}),
            row["fits"],
            row.get("step_time_s"),
            row.get("peak_memory_bytes"),
            row.get("parameters"),
            [time_ms / 1e3 for time_ms in row.get("stage_passes_ms", ())],
        )
        for row in _rows(folder / "runs.csv")
    ]


def read_stages(folder: Path) -> list[StagePasses]:
    stages = []
    for row in _rows(folder / "h100_stages.csv"):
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
        stages.append(
            StagePasses("h100", name, load(scenario), stage, times_s, row["activation_bytes"])
        )
    return stages


def read_collectives(folder: Path) -> list[Collective]:
    return [
        Collective(
            row["device"], row["collective"], row["devices"], SIZE.parse(size), time_us / 1e6
        )
        for row in _rows(folder / "nccl.csv")
        for size, time_us in row.items()
        if size.endswith("B")
    ]


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            yield {key: _value(text) for key, text in row.items() if text}


def _value(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text)
    return text
