"""Normalisation over the last axis. Operands: the input and, optionally, a scale and a shift."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipesim.formats import ITEM_BYTES
from pipesim.ops.base import Context, Gradients, Kernel, Op, Saved, Wanted, require, streaming
from pipesim.ops.matmul import as_matrix
from pipesim.ops.tensors import Array, Spec


def row_mean_of_product(a: Array, b: Array) -> Array:
    result: Array = np.vecdot(a, b)[..., None] / a.shape[-1]
    return result


@dataclass(frozen=True)
class RmsNorm(Op):
    epsilon: float = 1e-5
    zero_centered: bool = False
    """Whether it multiplies by 1 + the scale."""
    head_width: int = 0
    """Unless 0, each run of this many values is normalised alone, with the same weights."""
    centres: ClassVar[bool] = False

    def output(self, *operands: Spec) -> Spec:
        x = operands[0]
        width = (self.head_width,) if self.head_width else x.shape[-1:]
        for scale in operands[1:2]:
            require(
                x.is_float and len(x.shape) > 1 and scale.shape == width,
                f"its input is {x}, but its weight has shape {list(scale.shape)}",
            )
        return x

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        x = self._by_head(operands[0])
        if self.centres:
            x = x - x.mean(axis=-1, keepdims=True)
        result, saved = self.normalised(x, row_mean_of_product(x, x), operands[1:])
        return result.reshape(operands[0].shape), saved

    def normalised(self, x: Array, variance: Array, weights: Sequence[Array]) -> tuple[Array, Any]:
        inverse_deviation = 1 / np.sqrt(variance + self.epsilon)
        unit = x * inverse_deviation
        scale = weights[0] if weights else 1
        scale = scale + 1 if self.zero_centered else scale
        result = unit * scale
        for shift in weights[1:]:
            result += shift
        return result, (unit, inverse_deviation, scale)

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        unit, inverse_deviation, scale = saved
        shape, gradient, of_x = gradient.shape, self._by_head(gradient), None
        if wanted[0]:
            of_x = gradient * scale
            if self.centres:
                of_x -= of_x.mean(axis=-1, keepdims=True)
            of_x -= unit * row_mean_of_product(of_x, unit)
            of_x *= inverse_deviation
            of_x = of_x.reshape(shape)
        rows = as_matrix(gradient)
        return [
            of_x,
            *(np.einsum("ij,ij->j", rows, as_matrix(unit)) if x else None for x in wanted[1:2]),
            *(rows.sum(axis=0) if shift_wanted else None for shift_wanted in wanted[2:]),
        ]

    def _by_head(self, x: Array) -> Array:
        return x.reshape(*x.shape[:-1], -1, self.head_width) if self.head_width else x

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return [streaming("norm", 5 * output.elements, output, *operands)]

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        of_x = streaming("norm", 8 * output.elements, output, output, output)
        of_weights = streaming("reduction", 3 * output.elements, output, output)
        return [of_x] * wanted[0] + [of_weights] * any(wanted[1:])

    def saved_for_backward(self, operands: Sequence[Spec], output: Spec) -> Saved:
        statistics = 2 if self.centres else 1
        statistics *= output.shape[-1] // self.head_width if self.head_width else 1
        return Saved(operands=(0,), extra_bytes=statistics * output.rows * ITEM_BYTES["fp32"])


class LayerNorm(RmsNorm):
    centres: ClassVar[bool] = True
