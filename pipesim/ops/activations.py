"""Functions of one value at a time."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipesim.ops.base import (
    Context,
    Gradients,
    Kernel,
    Op,
    Saved,
    Split,
    Wanted,
    require_floats,
    streaming,
)
from pipesim.ops.tensors import Array, Spec


class Activation(Op):
    """Defined by its value and its slope. Both may use `term`, the costly part that they share."""

    @abstractmethod
    def evaluate(self, x: Array) -> tuple[Array, Array]:
        """The value, and the term to give to `slope`."""

    @abstractmethod
    def slope(self, x: Array, term: Array) -> Array: ...

    def output(self, *operands: Spec) -> Spec:
        require_floats(operands[0])
        return operands[0]

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        value, term = self.evaluate(operands[0])
        return value, (operands[0], term)

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        return [gradient * self.slope(*saved)]

    def saved_for_backward(self, operands: Sequence[Spec], output: Spec) -> Saved:
        return Saved(operands=(0,))


def _logistic(x: Array) -> Array:
    """By way of tanh, which cannot overflow."""
    result: Array = np.tanh(0.5 * x)
    result *= 0.5
    result += 0.5
    return result


class Relu(Activation):
    def evaluate(self, x: Array) -> tuple[Array, Array]:
        value = np.maximum(x, 0)
        return value, value

    def slope(self, x: Array, term: Array) -> Array:
        return term > 0

    def saved_for_backward(self, operands: Sequence[Spec], output: Spec) -> Saved:
        return Saved(output=True)


class SquaredRelu(Activation):
    def evaluate(self, x: Array) -> tuple[Array, Array]:
        positive = np.maximum(x, 0)
        return positive * positive, positive

    def slope(self, x: Array, term: Array) -> Array:
        return 2 * term


@dataclass(frozen=True)
class Scale(Activation):
    factor: float

    def evaluate(self, x: Array) -> tuple[Array, Array]:
        return x * self.factor, x

    def slope(self, x: Array, term: Array) -> Array:
        return np.asarray(self.factor, x.dtype)

    def saved_for_backward(self, operands: Sequence[Spec], output: Spec) -> Saved:
        return Saved()


@dataclass(frozen=True)
class SoftCap(Activation):
    """cap * tanh(x / cap)."""

    cap: float

    def evaluate(self, x: Array) -> tuple[Array, Array]:
        share = np.tanh(x / self.cap)
        return self.cap * share, share

    def slope(self, x: Array, term: Array) -> Array:
        result: Array = 1 - term * term
        return result


class Sigmoid(Activation):
    def evaluate(self, x: Array) -> tuple[Array, Array]:
        value = _logistic(x)
        return value, value

    def slope(self, x: Array, term: Array) -> Array:
        result: Array = term * (1 - term)
        return result

    def saved_for_backward(self, operands: Sequence[Spec], output: Spec) -> Saved:
        return Saved(output=True)


class Silu(Activation):
    def evaluate(self, x: Array) -> tuple[Array, Array]:
        gate = _logistic(x)
        return x * gate, gate

    def slope(self, x: Array, term: Array) -> Array:
        result: Array = term * (1 + x * (1 - term))
        return result


class Gelu(Activation):
    def evaluate(self, x: Array) -> tuple[Array, Array]:
        from scipy.special import ndtr

        gate = ndtr(x)
        return x * gate, gate

    def slope(self, x: Array, term: Array) -> Array:
        result: Array = term + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
        return result


_TANH_SCALE = math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715 * _TANH_SCALE


class GeluTanh(Activation):
    """GPT-2's approximation. Written in place, since temporaries this wide are costly."""

    def evaluate(self, x: Array) -> tuple[Array, Array]:
        gate = x * x
        gate *= _TANH_CUBIC
        gate += _TANH_SCALE
        gate *= x
        np.tanh(gate, out=gate)
        gate *= 0.5
        gate += 0.5
        return x * gate, gate

    def slope(self, x: Array, term: Array) -> Array:
        result: Array = x * x
        result *= 6 * _TANH_CUBIC
        result += 2 * _TANH_SCALE
        result *= x
        result *= 1 - term
        result += 1
        result *= term
        return result


@dataclass(frozen=True)
class Dropout(Op):
    rate: float
    splits: tuple[Split, ...] = ()
    """Where a rank has only a part of the tensor."""

    @property
    def is_random(self) -> bool:
        return self.rate > 0

    def output(self, *operands: Spec) -> Spec:
        require_floats(operands[0])
        return operands[0]

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        (x,) = operands
        if not context.training:
            return x, None
        mask = context.keep_mask(x.shape, self.rate, self.splits)
        return x * mask / (1 - self.rate), mask

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        return [gradient * saved / (1 - self.rate)]

    def kernels(self, operands: Sequence[Spec], output: Spec) -> list[Kernel]:
        mask = Spec(output.shape, "uint8")
        return [streaming("elementwise", output.elements, output, output, mask)]

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        return self.kernels(operands, output)

    def saved_for_backward(self, operands: Sequence[Spec], output: Spec) -> Saved:
        return Saved(extra_bytes=output.elements)


ACTIVATIONS: dict[str, Activation] = {
    op.name: op for op in (Gelu(), GeluTanh(), Relu(), Sigmoid(), Silu())
}
"""Those that an explicit layer may name."""

FFN_ACTIVATIONS = ACTIVATIONS | {"squared_relu": SquaredRelu()}
