"""Where the values of a rank's tensor lie in one of the reference's."""

from dataclasses import dataclass

import numpy as np

from pipesim.formats import NARROW_FORMATS
from pipesim.numerics.gradients import norm
from pipesim.ops.tensors import Array
from pipesim.parity.diagnosis.measures import fit, ratio, relative_error
from pipesim.parity.diagnosis.precision import EPSILONS, Precision
from pipesim.parity.real.runs import HeldWeight


@dataclass(frozen=True, eq=False)
class Placement:
    """A fused tensor has one for each of its parts, and padding has none."""

    weight: HeldWeight
    target: HeldWeight
    own: Array | None = None
    wanted: Array | None = None
    """Indices into the stored values of the two. None if they are stored alike."""
    is_sampled: bool = False

    @property
    def place(self) -> tuple[str, str, int]:
        """Its name in the reference, its name on its rank, and that rank."""
        return self.target.name, self.weight.name, self.weight.device

    def indices(self, kind: str, step: int) -> tuple[Array | None, Array | None]:
        """`own` and `wanted` for another kind of tensor, of which ZeRO leaves a rank a part."""
        span = self.weight.optimized(step)
        if kind == "weight" or len(span) == self.weight.stored_count:
            return self.own, self.wanted
        if self.own is None or self.wanted is None:
            return np.arange(len(span)), np.arange(span.start, span.stop)
        inside = (self.own >= span.start) & (self.own < span.stop)
        return self.own[inside] - span.start, self.wanted[inside]

    def pair(self, kind: str, step: int = 0, like: str | None = None) -> tuple[Array, Array]:
        """The run's values and the reference's. `like` narrows weights to another kind's part."""
        own, wanted = self.indices(like or kind, step)
        values = self.weight.read(kind, step)
        if like:
            span = self.weight.optimized(step)
            values = values[span.start : span.stop]
        return taken(values, own), taken(self.target.read(kind, step), wanted)

    def both_have(self, kind: str, step: int = 0) -> bool:
        return self.weight.has(kind, step) and self.target.has(kind, step)

    def weight_error(self, step: int = 0) -> float:
        return relative_error(*self.pair("weight", step)) if self.both_have("weight", step) else 0.0

    @property
    def has_same_values(self) -> bool:
        return self.weight_error() <= weight_tolerance(self.weight, self.target)

    @property
    def has_all_of_the_gradient(self) -> bool:
        """Padding, which has no place, has no gradient either."""
        if not self.weight.has("grad"):
            return True
        gradient, own = self.weight.read("grad"), self.indices("grad", 0)[0]
        return bool(np.count_nonzero(taken(gradient, own)) == np.count_nonzero(gradient))

    def gradient_size_ratio(self) -> float:
        """The run's over the reference's, each relative to the other gradients on its rank."""
        if not self.both_have("grad"):
            return 0.0
        found, wanted = map(norm, self.pair("grad"))
        return ratio(found * self.target.rank.noise_level, wanted * self.weight.rank.noise_level)

    def gradient_likeness(self) -> float:
        """The cosine of the two gradients, whatever its sign."""
        if not self.both_have("grad"):
            return 0.0
        found = fit(*self.pair("grad"), 0)
        likeness = abs(found.scale) * found.size / found.found_size if found.found_size else 0.0
        return likeness if np.isfinite(likeness) else 0.0


def taken(values: Array, indices: Array | None) -> Array:
    return values if indices is None else values[indices]


def weight_tolerance(*weights: HeldWeight) -> float:
    """Initial weights are not computed, so they differ by a cast at most."""
    formats = (weight.facts().format for weight in weights)
    return max(
        EPSILONS[name] if name in NARROW_FORMATS else Precision(name).copy_tolerance
        for name in formats
    )


def at_positions(weight: HeldWeight, target: HeldWeight, positions: Array | None) -> Placement:
    """`positions` has the flat one in the target for each stored value, or -1. None: the same."""
    if positions is None:
        if np.array_equal(weight.positions, target.positions):  # type: ignore[arg-type]
            return Placement(weight, target, is_sampled=weight.positions is not None)
        positions = weight.positions_at(None)
    own = np.flatnonzero((positions >= 0) & (positions < target.size))
    wanted = positions[own]
    if target.positions is not None:
        _, kept, wanted = np.intersect1d(wanted, target.positions, return_indices=True)
        own = own[kept]
    is_sampled = weight.positions is not None or target.positions is not None
    return Placement(weight, target, own, wanted, is_sampled)
