"""How much of the experts' traffic stays in the open where passes run in pairs.

A pass's own time counts all its traffic as hidden, which always bounds it. Along a path more
is known, and is added: a pass without a partner hides nothing, and a pair hides no more than its
compute or its forward pass lasts. Any one of those limits is linear in the layers, so the one that
binds for the whole model is used throughout.
"""

from collections.abc import Callable

import numpy as np

from pipesim.ops.tensors import Array
from pipesim.program.pairing import pairs
from pipesim.schedule.actions import Kind, Schedule

ROLES = 4
"""A forward and a backward pass alone, and then each in a pair."""


def unhidden_s(
    compute_s: tuple[Array, Array],
    traffic_s: tuple[Array, Array],
    overlap_cost: Array | float,
    whole: Callable[[Array], Array],
) -> list[Array]:
    """For each role. The arguments are for forward and backward, and `whole` sums one of them
    over the model."""
    (forward_s, backward_s), (out_s, back_s) = compute_s, traffic_s
    limits_s = (out_s + back_s, forward_s + out_s, forward_s + backward_s)
    binding = np.argmin([whole(each) for each in limits_s], axis=0)
    in_pair_s = (
        (binding == 2) * out_s - (binding > 0) * forward_s,
        (binding > 0) * back_s - (binding == 2) * backward_s,
    )
    return [(1 - overlap_cost) * each for each in (out_s, back_s, *in_pair_s)]


def roles_along(passes: Schedule, starts: Array, ends: Array) -> tuple[Array, Array, Array]:
    """Each pass's role, or -1 for a weight gradient, and those runs cut down to whole pairs."""
    first, second = pairs(passes)
    role = np.where(passes.kind == Kind.W.value, -1, passes.kind != Kind.F.value)
    role[first] += 2
    role[second] += 2
    starts = starts + np.isin(starts, second)
    return role, starts, np.maximum(starts, ends - np.isin(ends, second))
