"""A step that does not fit: where, when, what holds the memory, and what would fit."""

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


@dataclass(frozen=True)
class Remedy:
    """A change that has been simulated, and fits."""

    changes: Changes
    """By dotted key, as `--set` takes them."""
    peak_memory_bytes: int
    step_time_s: float

    def __str__(self) -> str:
        keys = " and ".join(f"{key}={str(value).lower()}" for key, value in self.changes.items())
        return (
            f"{keys} ({format_bytes(self.peak_memory_bytes)}, {format_seconds(self.step_time_s)})"
        )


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

    derived: ClassVar[tuple[str, ...]] = ("remedies", "message")

    @cached_property
    def remedies(self) -> list[Remedy]:
        """Those that need no more devices come first."""
        return self.find_remedies()

    @property
    def message(self) -> str:
        largest = islice(self.holders_bytes.items(), 3)
        holders = ", ".join(f"{kind.replace('_', ' ')} {format_bytes(n)}" for kind, n in largest)
        advice = "Try more devices or larger ones; `pipesim plan` searches the layouts."
        if self.remedies:
            advice = f"It would fit with {'; or '.join(map(str, self.remedies))}."
        return (
            f"Device {self.device} runs out of memory at {format_seconds(self.time_s)}, in "
            f"{self.action}. It needs {format_bytes(self.peak_bytes)} and has "
            f"{format_bytes(self.capacity_bytes)}: {holders}. {advice}"
        )


def overflow_of(
    curve: MemoryCurve, program: Program, device: int, find_remedies: Callable[[], list[Remedy]]
) -> Overflow:
    first = int((curve.total_bytes > curve.capacity_bytes).argmax())
    holders = curve.at(int(curve.total_bytes.argmax()))
    task = program.device_tasks[device].start + first // 2
    return Overflow(
        device,
        float(curve.times_s[first]),
        program.label(task) if first else "loading the model",
        sum(holders.values()),
        curve.capacity_bytes,
        {kind: size for kind, size in sorted(holders.items(), key=lambda kv: -kv[1]) if size},
        find_remedies,
    )
