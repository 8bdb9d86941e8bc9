"""Matrix multiplications."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipesim.formats import ITEM_BYTES
from pipesim.ops.base import Context, Gradients, Kernel, Op, Saved, Wanted, require, streaming
from pipesim.ops.combining import broadcast_shape
from pipesim.ops.tensors import Array, Spec


def matmul_kernel(batch: int, m: int, n: int, k: int, dtype: str) -> Kernel:
    """`batch` matmuls of an m x k with a k x n matrix."""
    moved_bytes = batch * (m * k + k * n + m * n) * ITEM_BYTES[dtype]
    return Kernel("matmul", 2.0 * batch * m * n * k, moved_bytes, dtype, (batch, m, n, k))


def as_matrix(array: Array) -> Array:
    """One tall matrix makes one BLAS call, where NumPy would make one for each sample."""
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


class Linear(Op):
    """x @ weight.T + bias, with the weight stored [out, in]. The bias is optional."""

    def output(self, *operands: Spec) -> Spec:
        x, weight = operands[:2]
        require(x.is_float, f"it needs values, but its input is {x}. Embed indices first")
        require(
            len(x.shape) > 1 and x.shape[-1] == weight.shape[1],
            f"its input is {x}, but its weight {list(weight.shape)} takes width {weight.shape[1]}",
        )
        return x.reshaped(*x.shape[:-1], weight.shape[0])

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        x, weight, *bias = operands
        result = as_matrix(x) @ weight.T
        if bias:
            result += bias[0]
        return result.reshape(*x.shape[:-1], len(weight)), (x, weight)

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        x, weight = saved
        rows = as_matrix(gradient)
        return [
            (rows @ weight).reshape(x.shape) if wanted[0] else None,
            rows.T @ as_matrix(x) if wanted[1] else None,
            *(rows.sum(axis=0) if bias_wanted else None for bias_wanted in wanted[2:]),
        ]

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        out_width, in_width = operands[1].shape
        return [matmul_kernel(1, output.rows, out_width, in_width, output.dtype)]

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        out_width, in_width = operands[1].shape
        kernels = [
            matmul_kernel(1, output.rows, in_width, out_width, output.dtype),
            matmul_kernel(1, out_width, in_width, output.rows, output.dtype),
            streaming("reduction", output.elements, output),
        ]
        return [kernel for kernel, is_wanted in zip(kernels, wanted, strict=False) if is_wanted]

    def saved_for_backward(self, operands: Sequence[Spec], output: Spec) -> Saved:
        return Saved(operands=(0,))


@dataclass(frozen=True)
class Matmul(Op):
    """a @ b over the last two axes. `b` is a matrix, or has one for each matrix of `a`."""

    transpose: bool = False

    def output(self, *operands: Spec) -> Spec:
        a, b = operands
        require(
            a.is_float and b.is_float and len(b.shape) >= 2 and b.shape[:-2] in ((), a.shape[:-2]),
            f"it cannot multiply {a} by {b}",
        )
        inner, width = b.shape[:-3:-1] if self.transpose else b.shape[-2:]
        require(a.shape[-1] == inner, f"the inner sizes of {a} and {b} differ. Try `transpose`")
        return a.reshaped(*a.shape[:-1], width)

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        a, b = operands
        b = b.mT if self.transpose else b
        result = (as_matrix(a) if b.ndim == 2 else a) @ b
        return result.reshape(*a.shape[:-1], b.shape[-1]), (a, b)

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        a, b = saved
        of_b = None
        if wanted[1]:
            of_b = as_matrix(a).T @ as_matrix(gradient) if b.ndim == 2 else a.mT @ gradient
            of_b = of_b.mT if self.transpose else of_b
        return [gradient @ b.mT if wanted[0] else None, of_b]

    def _sizes(self, operands: Sequence[Spec], output: Spec) -> tuple[int, int, int, int]:
        batch = math.prod(operands[1].shape[:-2])
        return batch, output.rows // batch, output.shape[-1], operands[0].shape[-1]

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return [matmul_kernel(*self._sizes(operands, output), output.dtype)]

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        batch, m, n, k = self._sizes(operands, output)
        sizes = zip([(m, k, n), (k, n, m)], wanted, strict=True)
        return [matmul_kernel(batch, *size, output.dtype) for size, is_wanted in sizes if is_wanted]

    def saved_for_backward(self, operands: Sequence[Spec], output: Spec) -> Saved:
        return Saved(operands=(0, 1))


class BroadcastMatmul(Op):
    """a @ b as NumPy has it: leading axes broadcast, and either may be a vector. Forward-only."""

    def output(self, *operands: Spec) -> Spec:
        a, b = operands
        fits = bool(a.shape) and a.shape[-1:] == b.shape[-2:][:1] and a.is_float == b.is_float
        require(fits, f"it cannot multiply {a} by {b}")
        stack = broadcast_shape([each.reshaped(*each.shape[:-2]) for each in operands])
        return a.reshaped(*stack, *a.shape[-2:-1], *b.shape[1:][-1:])

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        return operands[0] @ operands[1], None

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        a, b = operands
        m, n = math.prod(a.shape[-2:-1]), math.prod(b.shape[1:][-1:])
        return [matmul_kernel(output.elements // max(m * n, 1), m, n, a.shape[-1], output.dtype)]


@dataclass(frozen=True)
class Einsum(Op):
    """Forward-only, and costed as one matmul."""

    terms: tuple[str, ...]
    """A letter for each axis of each operand."""
    result: str

    def _sizes(self, operands: Sequence[Spec]) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for term, operand in zip(self.terms, operands, strict=True):
            for letter, size in zip(term, operand.shape, strict=True):
                (sizes[letter],) = np.broadcast_shapes(size, sizes.get(letter, 1))
        return sizes

    def output(self, *operands: Spec) -> Spec:
        return operands[0].reshaped(*map(self._sizes(operands).__getitem__, self.result))

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        equation = f"{','.join(self.terms)}->{self.result}"
        return np.asarray(np.einsum(equation, *operands, optimize=True), operands[0].dtype), None

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        if len(operands) == 1:
            return [streaming("reduction", operands[0].elements, operands[0], output)]
        sizes, kept = self._sizes(operands), set(self.result)
        first, others = set(self.terms[0]), set().union(*self.terms[1:])
        groups = kept & first & others, kept - others, kept - first, sizes.keys() - kept
        batch, m, n, k = (math.prod(sizes[letter] for letter in group) for group in groups)
        return [matmul_kernel(batch, m, n, k, output.dtype)]
