"""Operators that serve any batch size, made from ones that were traced for one.

The pipeline gives a graph micro-batches and the reference gives it the whole batch. Each operator
here takes a last operand, its gauge, only to learn from its size how many samples there are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipesim.ops.base import Context, Kernel, Op
from pipesim.ops.forward_only.rearranging import Copy
from pipesim.ops.tensors import Array, Spec
from pipesim.ops.views import View


@dataclass(frozen=True)
class Gauged(Op):
    traced: Op
    gauge_unit: int
    """The gauge's elements for one sample or, in a file with a fixed batch, for one run."""

    @property
    def name(self) -> str:
        return self.traced.name

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return self.traced.kernels(operands[:-1], output)


@dataclass(frozen=True)
class Retraced(Gauged):
    """One whose settings came from the batch size, as a Reshape's do by way of a Shape node."""

    for_samples: Callable[[int], Op]

    def output(self, *operands: Spec) -> Spec:
        return self.for_samples(operands[-1].elements // self.gauge_unit).output(*operands[:-1])

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        op = self.for_samples(operands[-1].size // self.gauge_unit)
        return op.forward(context, *operands[:-1])


@dataclass(frozen=True)
class Repeated(Gauged):
    """One from a file with a fixed batch. The file runs several times, end to end on axis 0."""

    shapes: tuple[tuple[int, ...] | None, ...]
    """In one run, of each operand that varies with the samples."""
    result: Spec

    def _stacked(self, runs: int) -> Spec:
        first, *others = self.result.shape or (1,)
        return self.result.reshaped(runs * first, *others)

    def output(self, *operands: Spec) -> Spec:
        return self._stacked(operands[-1].elements // self.gauge_unit)

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        runs = operands[-1].size // self.gauge_unit
        by_run = [
            [x] * runs if shape is None else x.reshape(runs, *shape)
            for x, shape in zip(operands[:-1], self.shapes, strict=True)
        ]
        parts = [self.traced.forward(context, *each)[0] for each in zip(*by_run, strict=True)]
        return np.stack(parts).reshape(self._stacked(runs).shape), None


@dataclass(frozen=True)
class RetracedView(Retraced, View):
    """Takes no slot in the arena."""


@dataclass(frozen=True)
class RepeatedView(Repeated, View):
    """Takes no slot in the arena."""


@dataclass(frozen=True)
class SamplesFirst(Copy):
    """Brings an output's batch axis to the front. One with none is repeated for each sample."""

    batch_axis: int | None

    def output(self, *operands: Spec) -> Spec:
        x, gauge = operands
        shape = list(x.shape)
        first = gauge.shape[0] if self.batch_axis is None else shape.pop(self.batch_axis)
        return x.reshaped(first, *shape)

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        x, gauge = operands
        if self.batch_axis is None:
            return np.broadcast_to(x, (len(gauge), *x.shape)), None
        return np.moveaxis(x, self.batch_axis, 0), None
