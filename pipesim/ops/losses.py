"""Losses. Each gives a sum over its targets; whoever runs it decides what to divide by."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipesim.ops.base import Context, Gradients, Kernel, Op, Saved, Wanted, require, streaming
from pipesim.ops.matmul import as_matrix
from pipesim.ops.tensors import Array, Spec

IGNORED_TARGET = -100
"""A class index that counts for nothing, as in PyTorch."""


class Loss(Op):
    """Operands: the prediction and the target."""

    @abstractmethod
    def count(self, target: Array) -> int:
        """How many terms the sum has."""

    def saved_for_backward(self, operands: Sequence[Spec], output: Spec) -> Saved:
        return Saved(operands=(0, 1))


class CrossEntropy(Loss):
    def output(self, *operands: Spec) -> Spec:
        logits, target = operands
        require(
            logits.is_float and not target.is_float and logits.shape[:-1] == target.shape,
            f"logits {logits} need class indices of shape {list(logits.shape[:-1])}, not {target}",
        )
        return Spec((), "fp32")

    def count(self, target: Array) -> int:
        return int(np.count_nonzero(target != IGNORED_TARGET))

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        logits, target = as_matrix(operands[0]), operands[1].ravel()
        rows = np.flatnonzero(target != IGNORED_TARGET)
        exps = logits - logits.max(axis=1, keepdims=True)
        hits = rows, target[rows]
        chosen = exps[hits]
        np.exp(exps, out=exps)
        totals = exps.sum(axis=1)
        return np.sum(np.log(totals[rows]) - chosen), (exps, totals, rows, hits, operands[0].shape)

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        exps, totals, rows, hits, shape = saved
        factors = np.zeros_like(totals)
        factors[rows] = gradient / totals[rows]
        result = exps * factors[:, None]
        result[hits] -= gradient
        return [result.reshape(shape), None]

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return [streaming("softmax", 4 * operands[0].elements, *operands)]

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        return [streaming("softmax", 3 * operands[0].elements, operands[0], *operands)]


class SquaredError(Loss):
    def output(self, *operands: Spec) -> Spec:
        prediction, target = operands
        require(
            prediction.is_float and target.is_float and prediction.shape == target.shape,
            f"the prediction {prediction} needs float targets of its shape, not {target}",
        )
        return Spec((), "fp32")

    def count(self, target: Array) -> int:
        return target.size

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        error = operands[0] - operands[1]
        return np.sum(error * error), error

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        result = 2 * gradient * saved
        return [result if wanted[0] else None, -result if wanted[1] else None]

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return [streaming("reduction", 3 * operands[0].elements, *operands)]

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        return [streaming("elementwise", 2 * operands[0].elements, operands[0], *operands)]


class OwnLoss(Loss):
    """The mean that a module has worked out itself. The target only counts the samples."""

    def output(self, *operands: Spec) -> Spec:
        loss = operands[0]
        require(loss.shape == (1,), f"`own_loss` takes the one number of a module, not {loss}")
        return Spec((), "fp32")

    def count(self, target: Array) -> int:
        return len(target)

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        loss, target = operands
        return loss.sum() * len(target), len(target)

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        return [np.reshape(gradient * saved, 1), None]


LOSSES: dict[str, Loss] = {op.name: op for op in (CrossEntropy(), SquaredError(), OwnLoss())}
