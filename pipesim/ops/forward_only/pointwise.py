"""Forward-only functions of one value of each operand, under broadcasting."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from pipesim.formats import FORMATS
from pipesim.ops.base import Context, Op
from pipesim.ops.combining import broadcast_shape
from pipesim.ops.tensors import Array, Spec


def _erf(x: Array) -> Any:
    from scipy.special import erf

    return erf(x)


def _divide(a: Array, b: Array) -> Any:
    """Integers round toward zero, as in C."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _softplus(x: Array) -> Any:
    return np.logaddexp(x, 0)


def _elu(x: Array, alpha: float) -> Any:
    return np.where(x < 0, alpha * np.expm1(x), x)


def _hard_sigmoid(x: Array, alpha: float, beta: float) -> Any:
    return np.clip(alpha * x + beta, 0, 1)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "and": np.logical_and,
    "atan": np.arctan,
    "ceil": np.ceil,
    "celu": lambda x, alpha: alpha * _elu(x / alpha, 1),
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "cos": np.cos,
    "div": _divide,
    "elu": _elu,
    "equal": np.equal,
    "erf": _erf,
    "exp": np.exp,
    "floor": np.floor,
    "fmod": np.fmod,
    "greater": np.greater,
    "greater_or_equal": np.greater_equal,
    "hard_sigmoid": _hard_sigmoid,
    "hard_swish": lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5),
    "is_inf": lambda x, low, high: np.isinf(x) & np.where(x < 0, bool(low), bool(high)),
    "is_nan": np.isnan,
    "leaky_relu": lambda x, slope: np.where(x < 0, x * slope, x),
    "less": np.less,
    "less_or_equal": np.less_equal,
    "log": np.log,
    "max": lambda *values: reduce(np.maximum, values),
    "mean": lambda *values: reduce(np.add, values) / len(values),
    "min": lambda *values: reduce(np.minimum, values),
    "mish": lambda x: x * np.tanh(_softplus(x)),
    "mod": np.mod,
    "neg": np.negative,
    "not": np.logical_not,
    "or": np.logical_or,
    "pow": lambda x, power: np.power(x, power).astype(x.dtype, copy=False),
    "reciprocal": np.reciprocal,
    "round": np.rint,
    "selu": lambda x, alpha, gamma: gamma * _elu(x, alpha),
    "sign": np.sign,
    "sin": np.sin,
    "softplus": _softplus,
    "softsign": lambda x: x / (1 + np.abs(x)),
    "sqrt": np.sqrt,
    "sub": np.subtract,
    "swish": lambda x, alpha: x / (1 + np.exp(-alpha * x)),
    "tanh": np.tanh,
    "where": np.where,
    "xor": np.logical_xor,
}


@dataclass(frozen=True)
class Pointwise(Op):
    function: str
    dtype: str
    """Of the result."""
    settings: tuple[float, ...] = ()
    """Given to the function after the operands."""

    @property
    def name(self) -> str:
        return self.function

    def output(self, *operands: Spec) -> Spec:
        return Spec(broadcast_shape(operands), self.dtype)

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        with np.errstate(all="ignore"):  # infinities are values here: masks are made of them
            return np.asarray(FUNCTIONS[self.function](*operands, *self.settings)), None


def computed_as(dtype: str) -> np.dtype[Any]:
    """The NumPy format that holds a tensor's values. 16-bit floats are computed wide."""
    return np.dtype(FORMATS[dtype].computed_in)


@dataclass(frozen=True)
class Cast(Op):
    """Floats are never narrowed, since verification computes wide and rounds apart from that."""

    dtype: str

    def output(self, *operands: Spec) -> Spec:
        return Spec(operands[0].shape, self.dtype)

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        (x,), wanted = operands, computed_as(self.dtype)
        are_floats = x.dtype.kind == wanted.kind == "f"
        with np.errstate(invalid="ignore"):  # position buckets cast log(0), and then discard it
            return x.astype(np.result_type(x, wanted) if are_floats else wanted), None
