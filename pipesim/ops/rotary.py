"""Operators that mark queries and keys with their position, and the rules for long contexts."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from pipesim.ops.base import Context, Gradients, Op, Wanted, require
from pipesim.ops.tensors import Array, Spec
from pipesim.scenario.transformer import RopeScaling


class Rope(NamedTuple):
    """Which values of a head are rotated, and how fast."""

    theta: float = 10_000.0
    scaling: RopeScaling | None = None
    width: int | None = None
    """How many values of each head turn. By default, all."""
    start: int = 0
    """The first of them."""
    interleaved: bool = False
    """Whether neighbours turn together. Otherwise value i turns with value i + width / 2."""
    seq: int = 0
    """Of the whole sample, by which `dynamic` and `longrope` choose their frequencies."""

    def frequencies(self, width: int) -> Array:
        """For each pair of values, in radians for each position."""
        exponents = np.arange(0, width, 2) / width
        plain: Array = self.theta**-exponents
        if (scaling := self.scaling) is None:
            return plain
        stretch = max(1, self.seq / scaling.original_positions)
        speed: Array | float = 1 / scaling.factor
        match scaling.kind:
            case "dynamic":
                growth = 1 + scaling.factor * (stretch - 1)
                speed = growth ** -(exponents * width / max(1, width - 2))
            case "longrope":
                speed = 1 / np.array(scaling.long_factors if stretch > 1 else scaling.short_factors)
            case "llama3":
                turns = scaling.original_positions * plain / math.tau
                band = (scaling.low_frequency_factor, scaling.high_frequency_factor)
                speed = np.interp(turns, band, (1 / scaling.factor, 1))
            case "yarn":
                speed = np.interp(self._yarn_ramp(scaling, width), (0, 1), (1, 1 / scaling.factor))
        scaled: Array = plain * speed
        return scaled

    def _yarn_ramp(self, scaling: RopeScaling, width: int) -> Array:
        """From 0, for pairs that turn often in the original context, to 1 (Peng et al., 2023)."""

        def pair_with(turns: float) -> float:
            return width / 2 * math.log(scaling.original_positions / math.tau / turns, self.theta)

        first, last = pair_with(scaling.beta_fast), pair_with(scaling.beta_slow)
        if scaling.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, width - 1)
        return np.clip((np.arange(0, width, 2) / 2 - first) / (last - first or 1e-3), 0, 1)

    @property
    def amplitude(self) -> float:
        """What the rotated values are multiplied by."""
        scaling = self.scaling
        if scaling is None or scaling.kind not in ("yarn", "longrope"):
            return 1.0
        if scaling.attention_factor:
            return scaling.attention_factor
        if scaling.kind == "yarn":
            return yarn_amplitude(scaling.factor)
        return math.sqrt(1 + math.log(max(1, scaling.factor), max(2, scaling.original_positions)))


def yarn_amplitude(factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * math.log(max(1, factor))


@dataclass(frozen=True, kw_only=True)
class Positional(Op):
    """An operator on [batch, seq, width] that depends on where each token is in its sample."""

    cache_position: int = 0
    """Of the first token."""

    def positions(self, context: Context, seq: int) -> Array:
        return self.cache_position + context.positions(seq)


@dataclass(frozen=True)
class Rotary(Positional):
    """Rotates pairs of values in each head by an angle that grows with the position."""

    heads: int
    rope: Rope = Rope()  # noqa: RUF009 - a tuple

    def output(self, *operands: Spec) -> Spec:
        (x,) = operands
        needs = f"it needs [seq, width] values with {self.heads} heads of even width, but has {x}"
        require(x.is_float and len(x.shape) == 3 and x.shape[2] % self.heads == 0, needs)
        head_width = x.shape[2] // self.heads
        width = self.rope.width or head_width
        require(self.rope.start + width + width % 2 <= head_width, needs)
        return x

    def turned(self, x: Spec) -> Spec:
        """The part of the input that is rotated."""
        return x.reshaped(*x.shape[:2], self.heads * self.rope.width) if self.rope.width else x

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        (x,) = operands
        positions = tuple(self.positions(context, x.shape[1]).tolist())
        width = self.rope.width or x.shape[2] // self.heads
        cos, sin = _rotation(self.rope, positions, width, x.dtype.name)
        return self._rotate(x, cos, sin), (cos, sin)

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        cos, sin = saved
        return [self._rotate(gradient, cos, -sin)]

    def _rotate(self, x: Array, cos: Array, sin: Array) -> Array:
        heads = x.reshape(*x.shape[:2], self.heads, -1)
        span = slice(self.rope.start, self.rope.start + sin[0].size)
        pairs = heads[..., span].reshape(*heads.shape[:3], *sin.shape[2:])
        partners = pairs[..., ::-1] if self.rope.interleaved else pairs[..., ::-1, :]
        rotated: Array = pairs * cos + partners * sin
        if rotated.size == x.size:
            return rotated.reshape(x.shape)
        result = heads.copy()
        result[..., span] = rotated.reshape(*heads.shape[:3], -1)
        return result.reshape(x.shape)


@lru_cache(maxsize=32)
def _rotation(
    rope: Rope, positions: tuple[int, ...], width: int, dtype: str
) -> tuple[Array, Array]:
    """Cosines and signed sines, as [seq, 1, 2, pairs] or, if interleaved, [seq, 1, pairs, 2]."""
    angles = np.outer(positions, rope.frequencies(width))[:, None, None, :]
    cos, sin = np.cos(angles), np.sin(angles) * np.array([[-1], [1]])
    if rope.interleaved:
        cos, sin = cos.mT, sin.mT
    return (rope.amplitude * cos).astype(dtype), (rope.amplitude * sin).astype(dtype)


@dataclass(frozen=True)
class TemperatureTuning(Positional):
    """Llama 4's: later queries grow, so that attention stays sharp in a long context."""

    interval: int
    """The factor changes once in this many positions."""
    scale: float

    def output(self, *operands: Spec) -> Spec:
        return operands[0]

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        (x,) = operands
        intervals = (self.positions(context, x.shape[1]) + 1) // self.interval
        factors = (1 + self.scale * np.log1p(intervals)).astype(x.dtype)[:, None]
        return x * factors, factors

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        return [gradient * saved]
