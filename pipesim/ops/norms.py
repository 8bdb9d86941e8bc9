"""Normalisation over the last axis. Operands: the input, a scale and, optionally, a shift."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipesim.formats import ITEM_BYTES
from pipesim.ops.base import Context, Gradients, Kernel, Op, Saved, Wanted, require, streaming
from pipesim.ops.matmul import as_matrix
from pipesim.ops.tensors import Array, Spec


def _row_mean_of_product(a: Array, b: Array) -> Array:
    result: Array = np.vecdot(a, b)[..., None] / a.shape[-1]
    return result


@dataclass(frozen=True)
class RmsNorm(Op):
    epsilon: float = 1e-5
    centres: ClassVar[bool] = False

    def output(self, *operands: Spec) -> Spec:
        x, scale = operands[:2]
        require(
            x.is_float and len(x.shape) > 1 and scale.shape == x.shape[-1:],
            f"its input is {x}, but its weight has shape {list(scale.shape)}",
        )
        return x

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        x, scale, *shift = operands
        if self.centres:
            x = x - x.mean(axis=-1, keepdims=True)
        inverse_deviation = 1 / np.sqrt(_row_mean_of_product(x, x) + self.epsilon)
        unit = x * inverse_deviation
        result = unit * scale
        if shift:
            result += shift[0]
        return result, (unit, inverse_deviation, scale)

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        unit, inverse_deviation, scale = saved
        of_x = None
        if wanted[0]:
            of_x = gradient * scale
            if self.centres:
                of_x -= of_x.mean(axis=-1, keepdims=True)
            of_x -= unit * _row_mean_of_product(of_x, unit)
            of_x *= inverse_deviation
        rows = as_matrix(gradient)
        return [
            of_x,
            np.einsum("ij,ij->j", rows, as_matrix(unit)) if wanted[1] else None,
            *(rows.sum(axis=0) if shift_wanted else None for shift_wanted in wanted[2:]),
        ]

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
        return Saved(operands=(0,), extra_bytes=statistics * output.rows * ITEM_BYTES["fp32"])


class LayerNorm(RmsNorm):
    centres: ClassVar[bool] = True
