"""What `plan` and `sweep` answer."""

import json
import os
from dataclasses import dataclass, field
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from ruamel.yaml import YAML

from pipesim.arguments import type_checked
from pipesim.files import write_text
from pipesim.outcome import Expectation, judge
from pipesim.parity.result import Parity
from pipesim.results import PYTHON_ONLY, Result
from pipesim.scenario import Scenario
from pipesim.scenario.runtime import Traffic
from pipesim.scenario.units import format_seconds
from pipesim.simulation.estimate import Estimate

if TYPE_CHECKING:
    from pipesim.serving.results import ServingEstimate

SERVING_FIGURES = (
    "output_tokens_per_s",
    "ttft_s",
    "ttft_p99_s",
    "tpot_s",
    "tpot_p99_s",
    "preemptions",
)
"""Those that a row of a sweep has."""

_PATH_KEYS = {"onnx", "huggingface", "weights", "file", "data", "schedule", "device", "preset"}


@dataclass(frozen=True)
class Gain:
    """One change on the way from the baseline to a plan. A plan's gains add up to its lead."""

    change: str
    saved_s: float


@dataclass(kw_only=True)
class Plan:
    serving: "ServingEstimate | None" = None
    step_time_s: float
    mfu: float | None
    fits: bool | None
    peak_memory_bytes: int | None
    headroom_bytes: int | None
    """What is left on the fullest device."""
    devices: int
    idle_devices: int
    """Of `hardware.count`."""
    pipeline: int
    tensor: int
    context: int
    data: int
    expert: int
    expert_tensor: int
    zero: int
    shard: int | None
    sequence: bool
    micro_batch_size: int
    batches_per_step: int
    recompute: str
    recompute_modules: list[str]
    """Empty unless `recompute` is selective."""
    overlap: list[Traffic]
    """The kinds of its traffic that run beside compute."""
    schedule: str
    chunks: int
    split: list[int] | None
    """None where the scenario lists its stages or has only profiled costs."""
    placement: list[int]
    speedup: float | None = None
    """The baseline's step time over this one."""
    gains: list[Gain] = field(default_factory=list)
    requires: list[str] = field(default_factory=list)
    """What the user must add to the framework for this plan to compute the right thing."""
    scenario: Scenario = field(repr=False)
    estimate: Estimate = field(metadata=PYTHON_ONLY, repr=False)

    derived: ClassVar[tuple[str, ...]] = ("step_time_range_s",)

    @property
    def step_time_range_s(self) -> list[float]:
        return self.estimate.step_time_range_s

    def __repr__(self) -> str:
        degrees = (f"{key} {getattr(self, key)}" for key in ("pipeline", "tensor", "data", "zero"))
        batches = f"{self.batches_per_step} micro-batches of {self.micro_batch_size}"
        layout = ", ".join([*degrees, self.schedule, batches, f"recompute {self.recompute}"])
        return f"<Plan: step time {format_seconds(self.step_time_s)}, {layout}>"

    @type_checked
    def save(self, path: str | Path) -> None:
        """As a scenario file whose paths start from its own folder. JSON if the name ends so."""
        is_json = Path(path).suffix.lower() == ".json"
        data, text = _relative(self.scenario.stated(), Path(path).parent.resolve()), StringIO()
        if (module := data["model"].pop("module", None)) is not None and not is_json:
            text.write(f"# Run it with --module, or give `load` a {type(module).__name__}.\n")
        if is_json:
            json.dump(data, text, indent=2)
        else:
            text.writelines(f"# {requirement}\n" for requirement in self.requires)
            writer = YAML(typ="safe", pure=True)
            writer.representer.sort_base_mapping_type_on_output, writer.width = False, 100
            writer.dump(data, text)
        write_text(path, text.getvalue())


def _relative(node: Any, folder: Path, key: str = "") -> Any:
    if isinstance(node, dict):
        return {name: _relative(value, folder, name) for name, value in node.items()}
    if isinstance(node, list):
        return [_relative(each, folder, key) for each in node]
    if key in _PATH_KEYS and isinstance(node, str) and (path := Path(node)).is_absolute():
        return Path(os.path.relpath(path.parent.resolve() / path.name, folder)).as_posix()
    return node


@dataclass(frozen=True)
class Effort:
    """A candidate is every choice but the split, and a layout is a candidate with one split. A
    whole branch of candidates that was never opened counts as one."""

    candidates: int
    pruned: int
    """Candidates that a bound ruled out, with all their splits, before any simulation."""
    simulated: int
    """Candidates of which the engine ran at least one split."""
    passed_over: int
    """Candidates that no bound ruled out, but that promised too little to be simulated."""
    simulations: int
    """Layouts that the engine ran."""


@dataclass(frozen=True)
class Shortfall:
    """Why there is no plan."""

    excess_bytes: int
    """By how much the leanest layout overflows its fullest device."""
    closest: Plan
    fewest_devices: int | None
    """None if more devices do not help while the stated keys stay as they are."""


@dataclass(kw_only=True)
class Plans(Result):
    plans: list[Plan]
    """Best first. Empty if nothing fits."""
    baseline: Plan | None
    """The scenario's own layout if it `improves` that, else the best even 1F1B one."""
    improves: bool = False
    optimal: bool
    """Whether every other layout was simulated or ruled out by a bound."""
    lower_bound_s: float | None
    """No layout in the space is faster than this."""
    memory_margin: float = 0.0
    """How much larger than estimated each plan's peak may be, and still fit."""
    effort: Effort
    shortfall: Shortfall | None = None
    parity: Parity | None = None
    """Of the best plan, where that was asked for."""
    notes: list[str] = field(default_factory=list)
    scenario: Scenario = field(repr=False)
    """What was asked."""

    @property
    def baseline_name(self) -> str:
        return "your layout" if self.improves else "even 1F1B"

    @property
    def best_or_closest(self) -> Plan:
        return self.shortfall.closest if self.shortfall else self.plans[0]

    @property
    def expectations(self) -> list[Expectation]:
        best = self.best_or_closest
        return judge(best.scenario.expect, best.estimate, self.parity)


@dataclass(frozen=True, kw_only=True)
class Row:
    """One point of a sweep. If it failed, `error` says why and the figures are None."""

    index: int
    """Its place in the grid, in which the last key varies fastest."""
    point: dict[str, Any]
    step_time_s: float | None = None
    step_time_low_s: float | None = None
    step_time_high_s: float | None = None
    """The ends of its range, apart so that a spreadsheet reads them as numbers."""
    latency_s: float | None = None
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    mfu: float | None = None
    bubble_fraction: float | None = None
    peak_memory_bytes: int | None = None
    fits: bool | None = None
    output_tokens_per_s: float | None = None
    ttft_s: float | None = None
    ttft_p99_s: float | None = None
    tpot_s: float | None = None
    tpot_p99_s: float | None = None
    preemptions: int | None = None
    parity: str | None = None
    cause: str | None = None
    ok: bool = False
    """Whether the point ran and met the scenario's expectations."""
    error: str | None = None

    derived: ClassVar[tuple[str, ...]] = ("step_time_range_s",)

    @property
    def step_time_range_s(self) -> list[float] | None:
        low_s, high_s = self.step_time_low_s, self.step_time_high_s
        return None if low_s is None or high_s is None else [low_s, high_s]


@dataclass(kw_only=True)
class Sweep(Result):
    grid: dict[str, list[Any]]
    rows: list[Row]
    """In the grid's order."""
    resumed: int = 0
    """How many of the rows the output file had already."""
    scenario: Scenario = field(repr=False)

    derived: ClassVar[tuple[str, ...]] = ("failed",)

    @property
    def failed(self) -> int:
        return sum(row.error is not None for row in self.rows)
