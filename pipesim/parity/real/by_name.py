"""Placing what values cannot: constants such as norms and biases, and blocks that are clones.

Their neighbours say which layer they belong to, and their gradients which slice of it.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import takewhile

import numpy as np

from pipesim.ops.tensors import Array
from pipesim.parity.diagnosis import names
from pipesim.parity.real.placements import Placement, at_positions
from pipesim.parity.real.reference import Reference, unwrapped
from pipesim.parity.real.runs import HeldWeight


def shared_parts(a: str, b: str, from_end: bool = False) -> int:
    step = -1 if from_end else 1
    pairs = zip(a.split(".")[::step], b.split(".")[::step], strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def targets_beside(
    weight: HeldWeight, placed: Sequence[Placement], reference: Reference
) -> list[HeldWeight]:
    """By the nearest of the rank's `placed` weights in the same layer, if there is one."""
    name = unwrapped(weight.name)
    block = names.block_of(name) if names.numbers_in(name) else None
    near = [p for p in placed if block and names.block_of(unwrapped(p.weight.name)) == block]
    if not near:
        return []
    nearest = max(near, key=lambda each: shared_parts(name, unwrapped(each.weight.name)))
    count = shared_parts(name, other := unwrapped(nearest.weight.name))
    own_end, other_end = (".".join(each.split(".")[count:]) for each in (name, other))
    aliases = reference.names[nearest.target]
    for alias in (each for each in aliases if f".{each}".endswith(f".{other_end}")):
        if target := reference.named(alias.removesuffix(other_end) + own_end):
            return [target]
    blocks = set(map(names.block_of, aliases))
    return [each for each in reference.weights if names.block_of(each.name) in blocks]


def beside_its_matrix(
    bias: HeldWeight, placed: Sequence[Placement], reference: Reference
) -> list[Placement]:
    """A bias is cut as the rows of its layer's matrix are, or as the columns of a Conv1D's."""
    found = []
    for matrix in placed if bias.name.endswith("bias") and len(bias.shape) == 1 else ():
        if matrix.weight.name != bias.name.removesuffix("bias") + "weight" or matrix.own is None:
            continue
        aliases = reference.names[matrix.target]
        targets = (reference.named(name.removesuffix("weight") + "bias") for name in aliases)
        target = next(filter(None, targets), None)
        if target and target.shape != bias.shape and len(matrix.weight.shape) > 1:
            for own_axis, axis in ((0, 0), (-1, -1), (0, -1), (-1, 0)):
                sizes = matrix.weight.shape[own_axis], matrix.target.shape[axis]
                if sizes == (bias.size, target.size):
                    found.append(_along(bias, target, matrix, own_axis, axis))
                    break
    return found


def _along(
    bias: HeldWeight, target: HeldWeight, matrix: Placement, own_axis: int, axis: int
) -> Placement:
    def coordinates(weight: HeldWeight, indices: Array | None, along: int) -> Array:
        return np.unravel_index(weight.positions_at(indices), weight.shape)[along]

    positions = np.full(bias.size, -1)
    own = coordinates(matrix.weight, matrix.own, own_axis)
    positions[own] = coordinates(matrix.target, matrix.wanted, axis)
    # A sample misses some rows. Those between two that are shifted alike are shifted so too.
    known, every = np.flatnonzero(positions >= 0), np.arange(bias.size)
    after = np.searchsorted(known, every)
    shifts = [(positions - every)[known[np.clip(i, 0, len(known) - 1)]] for i in (after - 1, after)]
    is_between = (shifts[0] == shifts[1]) & (after > 0) & (after < len(known))
    positions = np.where(is_between, every + shifts[0], positions)
    found = at_positions(bias, target, positions[bias.positions_at(None)])
    return Placement(bias, target, found.own, found.wanted, matrix.is_sampled)


def slices_of(weight: HeldWeight, target: HeldWeight) -> Iterator[Placement]:
    """Each way in which it could be the target, or one of its chunks along an axis."""
    if weight.shape == target.shape or (
        weight.size == target.size and 1 in (*weight.shape, len(weight.shape))
    ):
        yield at_positions(weight, target, None)
        return
    shape = (target.size,) if len(weight.shape) == 1 else target.shape
    axes = [
        i for i, pair in enumerate(zip(weight.shape, shape, strict=False)) if len(set(pair)) > 1
    ]
    if len(weight.shape) != len(shape) or len(axes) != 1 or not weight.size:
        return
    (axis,), coordinates = axes, np.unravel_index(weight.positions_at(None), weight.shape)
    own, whole = weight.shape[axis], shape[axis]
    # FSDP's last chunk is shorter, as several of `tensor_split`'s are, and Megatron's padded.
    for offset in dict.fromkeys([*range(0, whole, own), *range(whole - own, 0, -own)]):
        moved = [each + offset * (i == axis) for i, each in enumerate(coordinates)]
        strides = [math.prod(shape[i + 1 :]) for i in range(len(shape))]
        positions = sum(each * stride for each, stride in zip(moved, strides, strict=True))
        yield at_positions(weight, target, np.where(moved[axis] < whole, positions, -1))
