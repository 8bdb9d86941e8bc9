"""What a program needs to be told about time. The `cost` package supplies it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from pipesim.ops.tensors import Array

Seconds = float | Array
"""One time for all micro-batches, or an array with one for each."""


class StageTimes(NamedTuple):
    """How long each kind of action takes, in the order of `Kind`."""

    forward_s: Seconds
    backward_s: Seconds
    input_grad_s: Seconds
    weight_grad_s: Seconds
    update_s: Seconds = 0.0


class Route(NamedTuple):
    """One direction of an edge between two stages on different devices."""

    source: int
    target: int
    """Stages. A gradient goes from the later stage to the earlier."""
    source_device: int
    target_device: int
    tensors: tuple[str, ...]
    is_gradient: bool


class Transfer(NamedTuple):
    wire_s: Seconds = 0.0
    """How long it holds its link. Transfers that share a link queue."""
    latency_s: float = 0.0
    link: int = 0
    """Which of the sending device's links it takes."""
    sender_stall_s: Seconds = 0.0
    """How long the sender cannot compute, where transfers do not run beside compute."""


PhaseKind = Literal[
    "broadcast", "load", "reduce_data", "reduce_tie", "norm", "update", "gather_weights"
]
_PHASE_WORDS: dict[PhaseKind, str] = {
    "broadcast": "the broadcast of tied weights",
    "load": "the loading of data",
    "reduce_data": "the replicas' gradient reduction",
    "reduce_tie": "the gradient sum of tied weights",
    "norm": "the gradient norm",
    "update": "the optimizer's update",
    "gather_weights": "the gathering of sharded weights",
}


@dataclass(frozen=True, eq=False)
class Phase:
    """A part of the step outside the schedule. With several devices, each waits for the others."""

    kind: PhaseKind
    devices: tuple[int, ...]
    weights: tuple[str, ...] = ()

    def __str__(self) -> str:
        named = self.kind == "reduce_tie" and len(self.weights) == 1
        return f"{self.kind}({self.weights[0]})" if named else self.kind

    @property
    def in_words(self) -> str:
        if self.kind == "reduce_tie" and len(self.weights) == 1:
            return f"the gradient sum of tied weight {self.weights[0]}"
        return _PHASE_WORDS[self.kind]


class Costs(Protocol):
    def stage_times(self, stage: int, device: int) -> StageTimes: ...

    def hideable_times(self, stage: int, device: int) -> StageTimes:
        """The part of those that is traffic, which another pass's compute can hide."""

    @property
    def overlap_cost(self) -> float:
        """The share of hidden traffic's time that compute loses all the same."""

    def transfer(self, route: Route) -> Transfer: ...

    def phase_s(self, phase: Phase) -> float:
        """What the phase adds to its devices' step, less whatever runs beside earlier compute."""
