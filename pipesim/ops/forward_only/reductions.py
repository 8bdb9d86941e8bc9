"""Forward-only operators that work along axes. Axes are never negative."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipesim.ops.base import Context, Kernel, Op, require, require_floats, streaming
from pipesim.ops.tensors import Array, Spec


def bounds(x: Array) -> tuple[Any, Any]:
    """The least and the greatest value of the format, which an empty reduction gives."""
    if x.dtype.kind in "iu":
        return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return (-np.inf, np.inf) if x.dtype.kind == "f" else (False, True)


REDUCTIONS: dict[str, Callable[[Array, tuple[int, ...]], Any]] = {
    "l1": lambda x, axes: np.abs(x).sum(axes),
    "l2": lambda x, axes: np.sqrt(np.square(x).sum(axes)),
    "log_sum_exp": lambda x, axes: np.logaddexp.reduce(x, axes),
    "max": lambda x, axes: x.max(axes, initial=bounds(x)[0]),
    "mean": np.mean,
    "min": lambda x, axes: x.min(axes, initial=bounds(x)[1]),
    "prod": np.prod,
    "sum": np.sum,
    "sum_square": lambda x, axes: np.square(x).sum(axes),
}


def _reduced(shape: tuple[int, ...], axes: tuple[int, ...], keep: bool) -> tuple[int, ...]:
    sizes = enumerate(shape)
    return tuple(1 if axis in axes else size for axis, size in sizes if keep or axis not in axes)


@dataclass(frozen=True)
class Reduce(Op):
    function: str
    axes: tuple[int, ...]
    keep_axes: bool = True

    def output(self, *operands: Spec) -> Spec:
        return operands[0].reshaped(*_reduced(operands[0].shape, self.axes, self.keep_axes))

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        (x,) = operands
        result = np.asarray(REDUCTIONS[self.function](x, self.axes), x.dtype)
        return result.reshape(_reduced(x.shape, self.axes, self.keep_axes)), None

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return [streaming("reduction", operands[0].elements, operands[0], output)]


@dataclass(frozen=True)
class Locate(Reduce):
    """The index of the `max` or the `min` along one axis: of equal ones, the first or the last."""

    last: bool = False

    def output(self, *operands: Spec) -> Spec:
        return Spec(super().output(*operands).shape, "int64")

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        (x,), (axis,) = operands, self.axes
        find = np.argmax if self.function == "max" else np.argmin
        found = find(np.flip(x, axis) if self.last else x, axis, keepdims=self.keep_axes)
        return np.asarray(x.shape[axis] - 1 - found if self.last else found), None


@dataclass(frozen=True)
class Ranking(Op):
    """The indices of the largest or smallest values along an axis. Equal ones keep their order."""

    axis: int
    count: int
    largest: bool = True

    def output(self, *operands: Spec) -> Spec:
        shape = list(operands[0].shape)
        require(
            0 <= self.count <= shape[self.axis], f"{operands[0]} has no {self.count} values there"
        )
        shape[self.axis] = self.count
        return Spec(tuple(shape), "int64")

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        (x,) = operands
        if self.largest:  # without negating, which unsigned integers would not survive
            backwards = np.argsort(np.flip(x, self.axis), self.axis, kind="stable")
            order = x.shape[self.axis] - 1 - np.flip(backwards, self.axis)
        else:
            order = np.argsort(x, self.axis, kind="stable")
        return np.take(order, np.arange(self.count), self.axis), None

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return [streaming("reduction", operands[0].elements, operands[0], output)]


@dataclass(frozen=True)
class RunningSum(Op):
    axis: int
    exclusive: bool = False
    reverse: bool = False

    def output(self, *operands: Spec) -> Spec:
        return operands[0]

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        step = -1 if self.reverse else 1
        x = np.moveaxis(operands[0], self.axis, 0)[::step]
        if self.exclusive:
            x = np.concatenate([np.zeros_like(x[:1]), x[:-1]])
        return np.moveaxis(np.cumsum(x, 0, x.dtype)[::step], 0, self.axis), None


@dataclass(frozen=True)
class Rescaling(Op):
    """Scales values by statistics taken over some of their axes."""

    axes: tuple[int, ...]

    def output(self, *operands: Spec) -> Spec:
        require_floats(operands[0])
        return operands[0]

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        return [streaming("norm", 5 * output.elements, output, *operands)]


@dataclass(frozen=True)
class Softmax(Rescaling):
    log: bool = False

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        from scipy.special import logsumexp, softmax

        (x,) = operands
        with np.errstate(all="ignore"):  # a row that is masked whole gives NaN
            if not self.log:
                return softmax(x, self.axes), None
            shifted = x - x.max(self.axes, keepdims=True)
            return shifted - logsumexp(shifted, self.axes, keepdims=True), None


@dataclass(frozen=True)
class Standardize(Rescaling):
    """To a mean square of one, after taking away the mean if it `centres`."""

    epsilon: float
    centres: bool = True

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        (x,) = operands
        if self.centres:
            x = x - x.mean(self.axes, keepdims=True)
        return x / np.sqrt(np.square(x).mean(self.axes, keepdims=True) + self.epsilon), None
