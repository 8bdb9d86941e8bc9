"""The `expect` section: assertions on the result."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationInfo

from pipesim.scenario import units
from pipesim.scenario.fields import Choice, Count, Section

_COMPARISONS: dict[str, Callable[[float, float], bool]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
    "==": lambda found, wanted: abs(found - wanted) <= 1e-9 * abs(wanted),
}
_BOUND = re.compile(r"\s*(<=|>=|<|>|==?|)(.*)", re.DOTALL)


@dataclass(frozen=True)
class Bound:
    comparison: str
    limit: float

    def holds(self, value: float) -> bool:
        return _COMPARISONS[self.comparison](value, self.limit)


def dimension_of(field: str) -> units.Dimension:
    """Result fields carry their unit in their name."""
    if field.endswith("_s") and not field.endswith("_per_s"):
        return units.TIME
    return units.SIZE if field.endswith("_bytes") else units.NUMBER


def parse_bounds(field: str, text: str) -> list[Bound]:
    """Read `< 2 s`, `>= 1 s, < 2 s` or a bare value, which must be met exactly."""
    bounds = []
    for part in re.split(r",(?=\s*[<>=])", text):
        match = _BOUND.fullmatch(part)
        assert match  # every string does
        comparison = match[1] if match[1] in _COMPARISONS else "=="
        bounds.append(Bound(comparison, dimension_of(field).parse(match[2])))
    return bounds


def _checked(text: Any, info: ValidationInfo) -> Any:
    if text is not None:
        parse_bounds(info.field_name or "", str(text))
    return text


Bounds = Annotated[str | None, AfterValidator(_checked)]


class Expect(Section):
    """Assertions. They add to the implied `parity: pass` and `fits: true`."""

    parity: Choice[Literal["pass", "fail", "inconclusive"]] | None = Field(
        None, description="The verdict."
    )
    cause: Choice[str] | None = Field(None, description="The code of the diagnosed cause.")
    fits: bool | None = Field(None, description="Whether every device has enough memory.")
    deadlock: bool | None = Field(None, description="Whether the devices wait for ever.")
    ties: dict[str, Count] | None = Field(None, description="Uses, by weight name.")
    step_time_s: Bounds = Field(None, description='A bound, such as `"< 2 s"`.')
    latency_s: Bounds = Field(None, description="A bound.")
    samples_per_s: Bounds = Field(None, description="A bound.")
    tokens_per_s: Bounds = Field(None, description="A bound.")
    mfu: Bounds = Field(None, description='A bound, such as `"> 40%"`.')
    bubble_fraction: Bounds = Field(None, description="A bound.")
    parameters: Bounds = Field(None, description="A bound, or the exact count.")
    peak_memory_bytes: Bounds = Field(None, description="A bound on the fullest device.")
    peak_in_flight: Bounds = Field(None, description="A bound on the fullest device.")
    output_tokens_per_s: Bounds = Field(None, description="With `serving`: a bound.")
    requests_per_s: Bounds = Field(None, description="With `serving`: a bound.")
    ttft_s: Bounds = Field(None, description="With `serving`: a bound on the mean.")
    ttft_p50_s: Bounds = Field(None, description="The same on that percentile.")
    ttft_p90_s: Bounds = Field(None, description="The same on that percentile.")
    ttft_p99_s: Bounds = Field(None, description="The same on that percentile.")
    tpot_s: Bounds = Field(None, description="With `serving`: a bound on the mean.")
    tpot_p50_s: Bounds = Field(None, description="The same on that percentile.")
    tpot_p90_s: Bounds = Field(None, description="The same on that percentile.")
    tpot_p99_s: Bounds = Field(None, description="The same on that percentile.")
    preemptions: Bounds = Field(None, description="With `serving`: a bound, or the exact count.")


SERVING_BOUNDS = tuple(
    key
    for key in Expect.model_fields
    if key.startswith(("output_tokens", "requests", "ttft", "tpot", "preemptions"))
)
"""Those that are read from `estimate.serving`."""
