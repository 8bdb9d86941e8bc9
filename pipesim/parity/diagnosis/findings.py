"""The record of a comparison: the worst error of each phase, and the first thing found wrong."""

import math
from typing import NamedTuple

from pipesim.parity.diagnosis.causes import ADVICE, Diagnosis, fix_for
from pipesim.parity.diagnosis.precision import Precision
from pipesim.parity.result import Check, Divergence, Parity, TensorError

PHASES = (
    "initial weights",
    "weights",
    "weights in use",
    "activations",
    "outputs",
    "tokens",
    "loss",
    "activation gradients",
    "raw gradients",
    "reduced gradients",
    "gradients",
    "norm",
    "updated weights",
    "optimizer state",
)
"""In the order that things happen. A real run shows only some."""


class Finding(NamedTuple):
    divergence: Divergence
    diagnosis: Diagnosis

    def write_to(self, result: Parity, framework: str) -> None:
        cause, result.evidence = self.diagnosis
        result.verdict, result.first_divergence = "fail", self.divergence
        result.cause, result.message = cause.value, ADVICE[cause].message
        result.fix = fix_for(cause, framework)


class ErrorTable:
    def __init__(self, precision: Precision):
        self.precision, self.tolerance = precision, precision.tolerance
        self.step = 0
        self._tensors: dict[str, set[str]] = {}
        self._worst: dict[str, tuple[float, str]] = {}
        self._failed: set[str] = set()
        self._located: dict[tuple[str, str, str, int], float] = {}

    def note(self, phase: str, tensor: str, error: float) -> None:
        """Puts an error into the table, and leaves it to the caller to judge."""
        error = _ordered(error)
        self._tensors.setdefault(phase, set()).add(tensor)
        self._worst[phase] = max(self._worst.get(phase, (error, tensor)), (error, tensor))

    def locate(self, phase: str, tensor: str, name_on_rank: str, rank: int, error: float) -> None:
        """Keep where in the model, and on which rank, an error lies."""
        place = phase, tensor, name_on_rank, rank
        error = _ordered(error)
        self._located[place] = max(self._located.get(place, error), error)

    @property
    def errors(self) -> list[TensorError]:
        return [TensorError(*place, error) for place, error in self._located.items()]

    def record(
        self, phase: str, tensor: str, device: int | None, error: float
    ) -> Divergence | None:
        """Gives the divergence, if rounding cannot explain the error."""
        self.note(phase, tensor, error)
        return None if error <= self.tolerance else self.reject(phase, tensor, device, error)

    def reject(self, phase: str, tensor: str, device: int | None, error: float) -> Divergence:
        """Fails the phase, however small the error is."""
        self.note(phase, tensor, error)
        self._failed.add(phase)
        return Divergence(self.step, phase, tensor, device, _ordered(error))

    @property
    def checks(self) -> list[Check]:
        checks = []
        for phase in (each for each in PHASES if each in self._worst):
            error, worst = self._worst[phase]
            holds = phase not in self._failed
            checks.append(Check(phase, len(self._tensors[phase]), worst, error, holds))
        return checks


def _ordered(error: float) -> float:
    """A NaN is the worst of errors, but `max` would pass over it."""
    return math.inf if math.isnan(error) else error
