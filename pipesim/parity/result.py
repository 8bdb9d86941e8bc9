"""The answer to "is it right?"."""

from dataclasses import dataclass, field
from typing import Literal

from pipesim.ops.tensors import Array
from pipesim.results import PYTHON_ONLY, Result
from pipesim.scenario import Scenario

Verdict = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True)
class Divergence:
    step: int
    phase: str
    tensor: str
    device: int | None
    relative_error: float


@dataclass(frozen=True)
class Check:
    """One row of the parity table: the worst tensor of one phase, over all steps."""

    phase: str
    tensors: int
    worst_tensor: str
    relative_error: float
    holds: bool


@dataclass(frozen=True)
class TensorError:
    """Of one weight on one rank of a real run, in one phase: the worst over all steps."""

    phase: str
    tensor: str
    """Its name in the reference, since stages may number their own layers from 0."""
    name_on_rank: str
    rank: int
    relative_error: float


@dataclass(frozen=True)
class Drift:
    """How far the pipeline in a 16-bit format is from the same model in fp32. It is no fault."""

    format: str
    output_error: float
    """Relative, in the first step."""
    outputs_within_tolerance: bool
    """Element by element: rtol 1e-3 and atol 1e-2 for fp16, and eight times those for bf16."""
    gradient_error: float | None
    update_error: float | None
    """Of the weights' total change. It is large where small updates are rounded away."""
    losses: list[float]
    loss_scale: float | None
    """At the end."""
    skipped_steps: int
    """Because a gradient overflowed."""
    settled_loss_scale: float | None = None
    """If steps were skipped, the lower scale at which the gradients and updates were measured."""


@dataclass(frozen=True)
class Planted:
    """What became of one fault that was planted in the scenario."""

    fault: str
    """The cause that it should lead to."""
    switch: str
    caught: bool
    named: str | None
    """The cause that it did lead to."""
    to_catch: str | None
    """If it was missed, what the scenario lacks."""


@dataclass(kw_only=True)
class Parity(Result):
    verdict: Verdict | None
    """None where there are no tensors to compare."""
    message: str
    """One or two sentences on why."""
    cause: str | None = None
    evidence: str | None = None
    fix: str | None = None
    first_divergence: Divergence | None = None
    checks: list[Check] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    miniature: bool = False
    basis: Literal["ideal", "framework", "tensors"] = "ideal"
    unexercised: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    drift: Drift | None = None
    error_against_fp32: float | None = None
    """Of a quantized or 16-bit recommendation model's outputs."""
    strength: list[Planted] | None = None
    ties: list[list[str]] | None = None
    """From `compare`: the names that were taken to be one weight."""
    tolerance: float | None = field(default=None, metadata=PYTHON_ONLY, repr=False)
    """From `compare`: the relative error that rounding in the run's format stays under."""
    errors: list[TensorError] = field(default_factory=list, metadata=PYTHON_ONLY, repr=False)
    scenario: Scenario | None = field(default=None, repr=False)
    outputs: dict[str, Array] = field(default_factory=dict, metadata=PYTHON_ONLY, repr=False)
    weights: dict[str, Array] = field(default_factory=dict, metadata=PYTHON_ONLY, repr=False)

    def __bool__(self) -> bool:
        """True only on a pass, so that `assert pipesim.verify(...)` can fail."""
        return self.verdict == "pass"
