"""Arithmetic, logic, activations and reductions."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from pipesim.model.importers.onnx.call import Call, Rule, positive_axes
from pipesim.model.importers.onnx.values import Value
from pipesim.ops.activations import Gelu, GeluTanh, Relu, Sigmoid
from pipesim.ops.base import Op, require
from pipesim.ops.combining import Add, Multiply
from pipesim.ops.forward_only.pointwise import Cast, Pointwise, computed_as
from pipesim.ops.forward_only.rearranging import ElementLookup
from pipesim.ops.forward_only.reductions import Locate, Ranking, Reduce, RunningSum, Softmax, bounds

_SAME_FORMAT = (
    "Abs Atan Ceil Celu Cos Div Elu Erf Exp Floor HardSigmoid HardSwish LeakyRelu Log Max Mean Min "
    "Mish Neg Pow Reciprocal Round Selu Sign Sin Softplus Softsign Sqrt Sub Swish Tanh"
)
_TRUTH_VALUED = "And Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Not Or Xor"
_REDUCTIONS = "L1 L2 LogSumExp Max Mean Min Prod Sum SumSquare"
_SETTINGS = {
    "Celu": ("alpha",),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "IsInf": ("detect_negative", "detect_positive"),
    "LeakyRelu": ("alpha",),
    "Selu": ("alpha", "gamma"),
    "Swish": ("alpha",),
}

COMMUTATIVE = frozenset(["Add", "And", "Equal", "Max", "Mean", "Min", "Mul", "Or", "Sum", "Xor"])


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower()


def _pointwise(dtype: str | None, call: Call, *operands: Value) -> Value:
    op_type = call.node.op_type
    settings = tuple(map(call.setting, _SETTINGS.get(op_type, ())))
    op = Pointwise(_snake_case(op_type), dtype or operands[0].spec.dtype, settings)
    return call.apply(op, *operands)


def _as_it_is(op: Op, call: Call, *operands: Value) -> Value:
    return call.apply(op, *operands)


def _gelu(call: Call, x: Value) -> Value:
    return call.apply(GeluTanh() if call.setting("approximate") == "tanh" else Gelu(), x)


def _prelu(call: Call, x: Value, slope: Value) -> Value:
    return call.pointwise("leaky_relu", x, slope)


def _clip(call: Call, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    least, most = bounds(np.empty(0, computed_as(x.spec.dtype)))
    low = low or call.literal(call.setting("min", least), x.spec.dtype)
    high = high or call.literal(call.setting("max", most), x.spec.dtype)
    return call.pointwise("clip", x, low, high)


def _mod(call: Call, a: Value, b: Value) -> Value:
    return call.pointwise("fmod" if call.setting("fmod") else "mod", a, b)


def _where(call: Call, condition: Value, a: Value, b: Value) -> Value:
    return call.apply(Pointwise("where", a.spec.dtype), condition, a, b)


def _cast(call: Call, x: Value, like: Value | None = None) -> Value:
    dtype = like.spec.dtype if like else call.format_of(call.setting("to"))
    return x if dtype == x.spec.dtype else call.apply(Cast(dtype), x)


def _reduce(function: str, call: Call, x: Value, *_: Any) -> Value:
    axes: Sequence[int] = call.setting("axes") or ()
    if not axes and not call.setting("noop_with_empty_axes"):
        axes = range(x.rank)
    return call.apply(Reduce(function, positive_axes(axes, x.rank), call.setting("keepdims")), x)


def _locate(function: str, call: Call, x: Value) -> Value:
    last = bool(call.setting("select_last_index"))
    return call.apply(Locate(function, (call.axis(x.rank),), call.setting("keepdims"), last), x)


def _running_sum(call: Call, x: Value, *_: Any) -> Value:
    axes = positive_axes(np.ravel(call.setting("axis")).tolist(), x.rank)
    require(len(axes) == 1, "it takes one axis")
    return call.apply(RunningSum(axes[0], call.setting("exclusive"), call.setting("reverse")), x)


def _softmax(log: bool, call: Call, x: Value) -> Value:
    """Before opset 13 it took in every axis from its own on."""
    axis = call.axis(x.rank)
    return call.apply(Softmax(tuple(range(axis, x.rank if call.opset < 13 else axis + 1)), log), x)


def _top_k(call: Call, x: Value, *_: Any) -> list[Value]:
    axis, count = call.axis(x.rank), np.ravel(call.setting("K", call.setting("k"))).item()
    places = call.apply(Ranking(axis, count, bool(call.setting("largest", True))), x)
    return [call.apply(ElementLookup(axis), x, places), places]


RULES: dict[str, Rule] = {
    **dict.fromkeys(_SAME_FORMAT.split(), partial(_pointwise, None)),
    **dict.fromkeys(_TRUTH_VALUED.split(), partial(_pointwise, "bool")),
    **{f"Reduce{name}": partial(_reduce, _snake_case(name)) for name in _REDUCTIONS.split()},
    "Add": partial(_as_it_is, Add()),
    "ArgMax": partial(_locate, "max"),
    "ArgMin": partial(_locate, "min"),
    "TopK": _top_k,
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clip,
    "CumSum": _running_sum,
    "Gelu": _gelu,
    "LogSoftmax": partial(_softmax, True),
    "Mod": _mod,
    "Mul": partial(_as_it_is, Multiply()),
    "PRelu": _prelu,
    "Relu": partial(_as_it_is, Relu()),
    "Sigmoid": partial(_as_it_is, Sigmoid()),
    "Softmax": partial(_softmax, False),
    "Sum": partial(_as_it_is, Add()),
    "Where": _where,
}
