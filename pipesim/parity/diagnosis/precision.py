"""How much of a difference rounding can explain."""

import math
from dataclasses import dataclass

from pipesim.formats import FLOAT_FORMATS, NARROW_FORMATS

TOLERANCES = {name: each.tolerance for name, each in FLOAT_FORMATS.items()}
"""A relative L2 error that is several times what right runs show. It is the whole test in fp32
and fp64. In 16 bits it only sets the scale: see `agreement`."""

EPSILONS = {name: each.epsilon for name, each in FLOAT_FORMATS.items()}
"""The gap between 1 and the next value."""

_ONE_PASS_ERROR = 0.008
"""Of a weight matrix's gradient, after one forward and backward pass in bf16."""
_ERROR_OF_EACH_SUM = 0.0017
"""Each addition into a bf16 gradient rounds it again, and these errors add up in squares."""
_FP16_SHARE = 0.25


@dataclass(frozen=True)
class Precision:
    format: str
    """The narrowest that either run computed in."""
    narrow_sums: int = 0
    """How many micro-batches' gradients were accumulated in 16 bits."""
    slack: float = 0.0
    """A further relative error, for runs whose weights rounding has already moved apart."""
    rounds_alike: bool = True
    """Whether both runs round their forward passes at the same places."""

    @property
    def is_narrow(self) -> bool:
        return self.format in NARROW_FORMATS

    @property
    def tolerance(self) -> float:
        return TOLERANCES[self.format] + self.slack

    @property
    def copy_tolerance(self) -> float:
        """For values that are copied or all-reduced, and not computed twice."""
        return TOLERANCES[self.format] / 10

    @property
    def scale_tolerance(self) -> float:
        """A fitted scale is an average over many values, so it is held to a closer limit."""
        return 0.3 * TOLERANCES[self.format] + self.slack

    @property
    def expected_error(self) -> float:
        """What 16-bit rounding typically leaves in a weight matrix's gradient."""
        error = math.hypot(_ONE_PASS_ERROR, _ERROR_OF_EACH_SUM * math.sqrt(self.narrow_sums))
        return error * (_FP16_SHARE if self.format == "fp16" else 1) + self.slack
