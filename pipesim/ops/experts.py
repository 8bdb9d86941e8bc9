"""The routed part of an expert layer: tokens are sorted by expert, multiplied, and put back.

Between `Permute` and `Unpermute` a tensor has one row for each pair of a token and one of its
experts, in the order of the experts. No token is dropped, and an expert may get none.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from pipesim.ops.activations import Activation, Silu
from pipesim.ops.base import Context, Gradients, Kernel, Op, Saved, Wanted, streaming
from pipesim.ops.matmul import as_matrix, matmul_kernel
from pipesim.ops.tensors import Array, Spec


def _by_expert(choice: Array) -> Array:
    """For each row, which of the flattened choices it stands for."""
    return np.argsort(choice.ravel(), kind="stable")


def _by_token(rows: Array, order: Array, choice_shape: tuple[int, ...]) -> Array:
    """The rows as [batch, seq, top_k, width]."""
    unsorted = np.empty_like(rows)
    unsorted[order] = rows
    return unsorted.reshape(*choice_shape, rows.shape[-1])


@dataclass(frozen=True)
class TokensPerExpert(Op):
    """From the choice, how many rows each expert has."""

    experts: int

    def output(self, *operands: Spec) -> Spec:
        return Spec((self.experts,), "int64")

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        return np.bincount(operands[0].ravel(), minlength=self.experts), None

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        return [None]

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        return []


class _Permutation(Op):
    """Operands: the values, the choice and, if this is where they apply, the routing weights."""

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return [streaming("gather", 0, output, *operands)]

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        reread = [operands[0]] * (len(operands) > 2)
        return [streaming("gather", 0, output, *operands, *reread)]

    def saved_for_backward(self, operands: Sequence[Spec], output: Spec) -> Saved:
        return Saved(operands=(0, 1, 2) if len(operands) > 2 else (1,))


class Permute(_Permutation):
    def output(self, *operands: Spec) -> Spec:
        return operands[0].reshaped(operands[1].elements, operands[0].shape[-1])

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        x, choice, *weights = operands
        order = _by_expert(choice)
        rows = as_matrix(x)[order // choice.shape[-1]]
        if weights:
            rows *= weights[0].ravel()[order, None]
        return rows, (order, choice.shape, x, weights)

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        order, shape, x, weights = saved
        copies = _by_token(gradient, order, shape)
        if not weights:
            return [copies.sum(axis=-2), None]
        of_x = (copies * weights[0][..., None]).sum(axis=-2) if wanted[0] else None
        return [of_x, None, (copies * x[..., None, :]).sum(axis=-1) if wanted[2] else None]


class Unpermute(_Permutation):
    """Sums each token's rows."""

    def output(self, *operands: Spec) -> Spec:
        return operands[0].reshaped(*operands[1].shape[:-1], operands[0].shape[-1])

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        rows, choice, *weights = operands
        order = _by_expert(choice)
        copies = _by_token(rows, order, choice.shape)
        weighted = copies * weights[0][..., None] if weights else copies
        return weighted.sum(axis=-2), (order, copies, weights)

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        order, copies, weights = saved
        of_rows = as_matrix(gradient)[order // copies.shape[-2]]
        if not weights:
            return [of_rows, None]
        of_rows *= weights[0].ravel()[order, None]
        of_weights = (copies * gradient[..., None, :]).sum(axis=-1) if wanted[2] else None
        return [of_rows if wanted[0] else None, None, of_weights]


@dataclass(frozen=True)
class GroupedLinear(Op):
    """A linear layer for each expert, on that expert's rows.

    Operands: the rows, the weight [experts, out, in], the tokens per expert and, optionally, the
    bias [experts, out].
    """

    is_rowwise: bool = False
    """Whether expert-tensor ranks share its input features, and not its output features."""
    summed_over: str | None = None
    """The axis whose ranks' results will be summed, so that only the first adds the bias."""
    is_grouped: bool = True
    """Whether one kernel serves all experts."""

    def output(self, *operands: Spec) -> Spec:
        return operands[0].reshaped(operands[0].shape[0], operands[1].shape[1])

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        rows, weight, counts, *bias = operands
        runs = [slice(*ends) for ends in pairwise([0, *counts.cumsum().tolist()])]
        result = np.concatenate([rows[run] @ own.T for run, own in zip(runs, weight, strict=True)])
        if bias and not (self.summed_over and context.coordinate[self.summed_over]):
            result += bias[0].repeat(counts, 0)
        return result, (rows, weight, runs)

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        rows, weight, runs = saved
        gradients: list[Array | None] = [None] * len(wanted)
        if wanted[0]:
            pairs = zip(runs, weight, strict=True)
            gradients[0] = np.concatenate([gradient[run] @ own for run, own in pairs])
        if wanted[1]:
            gradients[1] = np.array([gradient[run].T @ rows[run] for run in runs])
        if any(wanted[3:]):
            gradients[3] = np.array([gradient[run].sum(axis=0) for run in runs])
        return gradients

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        experts, out_width, in_width = operands[1].shape
        return self._matmuls(experts, output.rows / experts, out_width, in_width, output.dtype)

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        experts, out_width, in_width = operands[1].shape
        rows, kernels = output.rows / experts, []
        if wanted[0]:
            kernels += self._matmuls(experts, rows, in_width, out_width, output.dtype)
        if wanted[1]:
            kernels += self._matmuls(experts, out_width, in_width, rows, output.dtype)
        return kernels + [streaming("reduction", output.elements, output)] * any(wanted[3:])

    def _matmuls(self, experts: int, m: float, n: int, k: float, dtype: str) -> list[Kernel]:
        """An expert's mean number of rows need not be whole, and below 1 some experts are idle."""
        busy = max(1, round(experts * min(1, m, k)))
        batch, launches = (busy, 1) if self.is_grouped else (1, busy)
        kernel = matmul_kernel(batch, max(1, round(m)), n, max(1, round(k)), dtype)
        return [kernel._replace(flops=2 * experts * m * n * k / launches)] * launches

    def saved_for_backward(self, operands: Sequence[Spec], output: Spec) -> Saved:
        return Saved(operands=(0,))


@dataclass(frozen=True)
class ClampedSilu(Activation):
    """The gate of gpt-oss: x * sigmoid(alpha * x), where x is at most `limit`."""

    limit: float
    alpha: float

    @property
    def kind(self) -> type[Op]:
        return Silu

    def evaluate(self, x: Array) -> tuple[Array, Array]:
        value, gate = Silu().evaluate(self.alpha * np.minimum(x, self.limit))
        return value / self.alpha, gate

    def slope(self, x: Array, term: Array) -> Array:
        result: Array = Silu().slope(self.alpha * x, term) * (x <= self.limit)
        return result


@dataclass(frozen=True)
class ClampedPlusOne(Activation):
    """What that gate multiplies: 1 + x, where x is within `limit` of zero."""

    limit: float

    @property
    def kind(self) -> type[Op]:
        return Silu  # it is fused with the product as the gate is

    def evaluate(self, x: Array) -> tuple[Array, Array]:
        return x.clip(-self.limit, self.limit) + 1, abs(x) <= self.limit

    def slope(self, x: Array, term: Array) -> Array:
        return term
