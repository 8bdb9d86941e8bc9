"""Operators that join several tensors into one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from pipesim.ops.base import (
    Context,
    Gradients,
    Kernel,
    Op,
    Saved,
    ShapeError,
    Wanted,
    require,
    streaming,
)
from pipesim.ops.tensors import Array, Spec


def _listed(operands: Sequence[Spec]) -> str:
    return " and ".join(map(str, operands))


def broadcast_shape(operands: Sequence[Spec]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*{operand.shape for operand in operands})
    except ValueError:
        raise ShapeError(f"the shapes of {_listed(operands)} do not match") from None


def broadcast(operands: Sequence[Spec]) -> Spec:
    if len({operand.is_float for operand in operands}) > 1:
        raise ShapeError(f"it cannot mix {_listed(operands)}")
    return operands[0].reshaped(*broadcast_shape(operands))


def sum_to(gradient: Array, shape: tuple[int, ...]) -> Array:
    """Undo broadcasting."""
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != gradient.shape[axis])
    return (gradient.sum(axis=axes) if axes else gradient).reshape(shape)


class Add(Op):
    def output(self, *operands: Spec) -> Spec:
        return broadcast(operands)

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        return reduce(np.add, operands), [operand.shape for operand in operands]

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        pairs = zip(saved, wanted, strict=True)
        return [sum_to(gradient, shape) if is_wanted else None for shape, is_wanted in pairs]

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        """The gradient passes through untouched, unless an operand was broadcast."""
        return [
            streaming("reduction", output.elements, output, operand)
            for operand, is_wanted in zip(operands, wanted, strict=True)
            if is_wanted and operand.elements != output.elements
        ]


class Multiply(Op):
    def output(self, *operands: Spec) -> Spec:
        return broadcast(operands)

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        a, b = operands
        return a * b, operands

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        a, b = saved
        return [
            sum_to(gradient * b, a.shape) if wanted[0] else None,
            sum_to(gradient * a, b.shape) if wanted[1] else None,
        ]

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        return [
            streaming("elementwise", output.elements, output, *operands)
            for is_wanted in wanted
            if is_wanted
        ]

    def saved_for_backward(self, operands: Sequence[Spec], output: Spec) -> Saved:
        return Saved(operands=(0, 1))


@dataclass(frozen=True)
class Concatenate(Op):
    axis: int = -1

    def output(self, *operands: Spec) -> Spec:
        first = operands[0]
        axis = self.axis % len(first.shape)
        others = {(each.shape[:axis], each.shape[axis + 1 :], each.is_float) for each in operands}
        require(len(others) == 1, f"{_listed(operands)} may differ only on axis {axis}")
        size = sum(operand.shape[axis] for operand in operands)
        return first.reshaped(*first.shape[:axis], size, *first.shape[axis + 1 :])

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        ends = np.cumsum([operand.shape[self.axis] for operand in operands])
        return np.concatenate(operands, self.axis), ends[:-1]

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        parts = zip(np.split(gradient, saved, self.axis), wanted, strict=True)
        return [part if is_wanted else None for part, is_wanted in parts]

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return [streaming("elementwise", 0, output, *operands)]

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        return []  # the parts are views


@dataclass(frozen=True)
class AppendToHeads(Op):
    """Ends each head of the first operand with the whole of the second."""

    head_width: int

    def output(self, *operands: Spec) -> Spec:
        x, shared = operands
        heads = x.shape[-1] // self.head_width
        return x.reshaped(*x.shape[:-1], x.shape[-1] + heads * shared.shape[-1])

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        x, shared = operands
        heads = x.reshape(*x.shape[:-1], -1, self.head_width)
        copies = np.broadcast_to(shared[..., None, :], (*heads.shape[:-1], shared.shape[-1]))
        joined = np.concatenate([heads, copies], axis=-1)
        return joined.reshape(*x.shape[:-1], -1), joined.shape

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        own, shared = np.split(gradient.reshape(saved), [self.head_width], axis=-1)
        return [
            own.reshape(*saved[:-2], -1) if wanted[0] else None,
            shared.sum(axis=-2) if wanted[1] else None,
        ]

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        return [streaming("elementwise", output.elements, output, *operands)]
