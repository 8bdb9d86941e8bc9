"""A step that does not fit: where, when, what holds the memory, and what would fit."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar

from pipesim.cost.memory import MemoryCurve
from pipesim.program.program import Program
from pipesim.results import PYTHON_ONLY
from pipesim.scenario.units import format_bytes, format_seconds

Changes = dict[str, Any]


def as_options(changes: Changes) -> str:
    """As a shell takes them: `--set parallel.zero=1 --set 'runtime.overlap=[data]'`."""
    return " ".join(
        f"--set {shlex.quote(f'{key}={_as_yaml(value)}')}" for key, value in changes.items()
    )


def _as_yaml(value: Any) -> str:
    return f"[{', '.join(value)}]" if isinstance(value, list) else str(value).lower()


@dataclass(frozen=True)
class Remedy:
    """A change that has been simulated, and fits."""

    changes: Changes
    """By dotted key, as `--set` takes them."""
    peak_memory_bytes: int
    step_time_s: float
    output_tokens_per_s: float | None = None
    """With `serving`."""
    devices: int | None = None
    """If it takes more than the scenario has."""

    @property
    def speed(self) -> str:
        where = f" on {self.devices:,} devices" if self.devices else ""
        if self.output_tokens_per_s is None:
            return f"{format_seconds(self.step_time_s)} a step{where}"
        return f"{self.output_tokens_per_s:,.0f} output tokens/s{where}"

    def __str__(self) -> str:
        return f"{as_options(self.changes)} ({format_bytes(self.peak_memory_bytes)}, {self.speed})"


@dataclass
class Overflow:
    """Of the device that is furthest past its capacity."""

    device: int
    time_s: float
    action: str
    """When, and in what, it first runs out."""
    peak_bytes: int
    capacity_bytes: int
    holders_bytes: dict[str, int]
    """What the peak is made of, largest first."""
    find_remedies: Callable[[], list[Remedy]] = field(metadata=PYTHON_ONLY, repr=False)
    finding: str = field(metadata=PYTHON_ONLY, repr=False)
    """The same in words."""

    derived: ClassVar[tuple[str, ...]] = ("remedies", "message")

    @cached_property
    def remedies(self) -> list[Remedy]:
        """Those that need no more devices come first."""
        return self.find_remedies()

    @property
    def message(self) -> str:
        sizes = f"{format_bytes(self.peak_bytes)} and has {format_bytes(self.capacity_bytes)}"
        fixes = "; or ".join(map(str, self.remedies))
        return f"{self.finding} It needs {sizes}." + f" It would fit with {fixes}." * bool(fixes)


def overflow_of(
    curve: MemoryCurve, program: Program, device: int, find_remedies: Callable[[], list[Remedy]]
) -> Overflow:
    first = int((curve.total_bytes > curve.capacity_bytes).argmax())
    holders = curve.at(int(curve.total_bytes.argmax()))
    task = program.device_tasks[device].start + first // 2
    holders = {kind: size for kind, size in sorted(holders.items(), key=lambda kv: -kv[1]) if size}
    time_s, loading = float(curve.times_s[first]), "loading the model"
    when = f"at {format_seconds(time_s)}, in {program.describe(task)}" if first else f"on {loading}"
    largest = islice(holders.items(), 3)
    held = ", ".join(f"{kind.replace('_', ' ')} {format_bytes(size)}" for kind, size in largest)
    return Overflow(
        device,
        time_s,
        program.label(task) if first else loading,
        sum(holders.values()),
        curve.capacity_bytes,
        holders,
        find_remedies,
        f"Device {device} runs out of memory {when}. Largest at its peak: {held}.",
    )
