"""Matrices of 8-bit rows in the fused layout: a row's bytes, then its scale, then its offset.

A value is byte x scale + offset, where the offset is the row's minimum and the scale is its range
over 255. Caffe2 and Glow store their embedding tables in this way.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.formats import ITEM_BYTES
from pipesim.ops.base import Context, Gradients, Kernel, Op, Wanted, require
from pipesim.ops.matmul import matmul_kernel
from pipesim.ops.tensors import Array, Spec

_FLAT_RANGE = 1e-10


@dataclass(frozen=True)
class FusedRows:
    scale_dtype: str = "fp32"
    """Of the scale and the offset: fp32 or fp16."""

    @property
    def trailer_bytes(self) -> int:
        return 2 * ITEM_BYTES[self.scale_dtype]

    def spec(self, rows: int, width: int) -> Spec:
        return Spec((rows, width + self.trailer_bytes), "uint8")

    def width(self, fused: Spec) -> int:
        return fused.shape[1] - self.trailer_bytes

    def pack(self, matrix: Array) -> Array:
        low = matrix.min(axis=1, keepdims=True)
        span = matrix.max(axis=1, keepdims=True) - low
        scale = np.where(span < _FLAT_RANGE, 1, span / 255)
        codes = np.rint((matrix - low) / scale).astype(np.uint8)
        return np.hstack([codes, np.hstack([scale, low]).astype(self._number).view(np.uint8)])

    def parts(self, fused: Array) -> tuple[Array, Array, Array]:
        """Views of the bytes, the scales and the offsets."""
        if fused.dtype != np.uint8:
            message = f"a quantized weight holds {fused.dtype}. Store it as uint8, in fused rows."
            raise ScenarioError(message, "model.weights")
        scale, offset = fused[:, -self.trailer_bytes :].view(self._number).T
        return fused[:, : -self.trailer_bytes], scale, offset

    def unpack(self, fused: Array, dtype: np.dtype[Any]) -> Array:
        codes, scale, offset = self.parts(fused)
        values = codes.astype(dtype)
        values *= scale[:, None]
        values += offset[:, None]
        return values

    @property
    def _number(self) -> str:
        return f"<f{ITEM_BYTES[self.scale_dtype]}"


@dataclass(frozen=True)
class QuantizedLinear(Op):
    """x @ weight.T + bias, with one fused row for each output. Activations stay floating-point."""

    rows: FusedRows

    def output(self, *operands: Spec) -> Spec:
        x, weight, _ = operands
        wanted = (x.shape[0], self.rows.width(weight))
        require(x.is_float and x.shape == wanted, f"it takes {list(wanted)} values, not {x}")
        return x.reshaped(x.shape[0], weight.shape[0])

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        x, weight, bias = operands
        codes, scale, offset = self.rows.parts(weight)
        return x @ codes.astype(x.dtype).T * scale + x.sum(axis=1)[:, None] * offset + bias, weight

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        """Of the input alone. Fused rows never train."""
        return [gradient @ self.rows.unpack(saved, gradient.dtype), None, None]

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        product = matmul_kernel(1, output.rows, output.shape[1], operands[0].shape[1], output.dtype)
        return [product._replace(moved_bytes=sum(each.size_bytes for each in (output, *operands)))]
