"""Products, convolutions, pools, norms and resizing."""

import math
import re
import string
from functools import partial
from typing import Any, Literal

from pipesim.model.importers.onnx.call import Call, Rule, positive_axes
from pipesim.model.importers.onnx.values import Value
from pipesim.ops.base import require
from pipesim.ops.batch_norm import BatchNorm
from pipesim.ops.combining import Add, Multiply
from pipesim.ops.forward_only.rearranging import Transpose
from pipesim.ops.forward_only.reductions import Reduce, Standardize
from pipesim.ops.forward_only.resampling import ROUNDINGS, Resize, SampleGrid
from pipesim.ops.forward_only.windows import Convolution, Pool, TransposedConvolution, WindowAxis
from pipesim.ops.matmul import BroadcastMatmul, Einsum, Linear, Matmul
from pipesim.ops.norms import LayerNorm, RmsNorm

_FLIP = Transpose((1, 0))


def _matmul(call: Call, a: Value, b: Value) -> Value:
    if not (a.spec.is_float and a.rank >= b.rank == 2):
        return call.apply(BroadcastMatmul(), a, b)
    if b.op == _FLIP:
        return call.apply(Linear(), a, b.operands[0])
    return call.apply(Matmul(), a, b)


def _gemm(call: Call, a: Value, b: Value, c: Value | None = None) -> Value:
    """One kernel with its bias, wherever that is a plain one."""
    require(b.rank == 2, f"it needs a matrix, but has {b.spec}")

    def scaled(x: Value, setting: str) -> Value:
        factor = call.setting(setting)
        return x if factor == 1 else call.apply(Multiply(), x, call.literal(factor, x.spec.dtype))

    if call.setting("transA") and a.rank > 1:
        a = call.apply(Transpose((*range(a.rank - 2), a.rank - 1, a.rank - 2)), a)
    b, flipped = scaled(b, "alpha"), call.setting("transB")
    c = scaled(c, "beta") if c and call.setting("beta") else None
    if a.rank > 1 and a.spec.is_float and c and c.shape == (b.shape[0 if flipped else 1],):
        return call.apply(Linear(), a, b if flipped else call.apply(_FLIP, b), c)
    product = _matmul(call, a, call.apply(_FLIP, b) if flipped else b)
    return call.apply(Add(), product, c) if c else product


def _einsum(call: Call, *operands: Value) -> Value:
    equation = call.setting("equation").replace(" ", "")
    given, arrow, result = equation.partition("->")
    require(re.fullmatch(r"[A-Za-z.,]*", given + result) is not None, f"{equation} is no equation")
    if not arrow:
        once = sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
        result = "".join(["...", *once])
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    terms = given.split(",")
    hidden = [
        x.rank - len(term.replace("...", "")) for x, term in zip(operands, terms, strict=True)
    ]
    # Letters for the axes under an ellipsis, which align at their last.
    terms = [t.replace("...", spare[:axes][::-1]) for t, axes in zip(terms, hidden, strict=True)]
    result = result.replace("...", spare[: max(hidden)][::-1])
    require(len(set(result)) == len(result), f"{equation} repeats an axis of its result")
    return call.apply(Einsum(tuple(terms), result), *operands)


def _window_axes(call: Call, taps: list[int]) -> list[WindowAxis]:
    axes = len(taps)
    strides, dilations = (call.setting(name) or [1] * axes for name in ("strides", "dilations"))
    pads = call.setting("pads") or [0] * 2 * axes
    require(min(taps + strides + dilations) > 0 <= min(pads), "its window has a size below one")
    rows = zip(taps, strides, dilations, pads[:axes], pads[axes:], strict=True)
    return [WindowAxis(*row) for row in rows]


def _auto_pad(call: Call) -> str:
    return str(call.only("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))


def _shared_out(span: WindowAxis, padding: int, auto_pad: str) -> WindowAxis:
    before = padding // 2 if auto_pad == "SAME_UPPER" else padding - padding // 2
    return span._replace(before=before, after=padding - before)


def _window(call: Call, x: Value, taps: list[int]) -> tuple[WindowAxis, ...]:
    window, auto_pad = [], _auto_pad(call)
    for span, size in zip(_window_axes(call, taps), x.shape[2:], strict=True):
        if auto_pad.startswith("SAME"):
            padding = span.covered(math.ceil(size / span.stride)) - size
            span = _shared_out(span, max(padding, 0), auto_pad)
        elif call.setting("ceil_mode") and span.stops(size) * span.stride < span.before + size:
            spare = span.before + size + span.after - span.reach
            span = span._replace(overhang=-spare % span.stride)
        window.append(span)
    return tuple(window)


def _conv(call: Call, x: Value, filters: Value, bias: Value | None = None) -> Value:
    op = Convolution(_window(call, x, list(filters.shape[2:])), call.setting("group"))
    return call.apply(op, x, filters, bias)


def _conv_transpose(call: Call, x: Value, filters: Value, bias: Value | None = None) -> Value:
    window, auto_pad, wanted = [], _auto_pad(call), call.setting("output_shape")
    for axis, span in enumerate(_window_axes(call, list(filters.shape[2:]))):
        size, extra = x.shape[2 + axis], call.setting("output_padding", [0] * x.rank)[axis]
        if wanted or auto_pad.startswith("SAME"):
            result_size = wanted[axis] if wanted else size * span.stride
            padding = span.covered(size) + extra - result_size
            span = _shared_out(span, padding, auto_pad if padding > 0 else "")
        window.append(span._replace(after=span.after - extra))
    return call.apply(TransposedConvolution(tuple(window), call.setting("group")), x, filters, bias)


def _pool(function: Literal["max", "mean"], call: Call, x: Value) -> Value:
    window = _window(call, x, call.setting("kernel_shape"))
    return call.apply(Pool(function, window, bool(call.setting("count_include_pad"))), x)


def _global_pool(function: str, call: Call, x: Value) -> Value:
    return call.apply(Reduce(function, tuple(range(2, x.rank))), x)


def _batch_norm(call: Call, *operands: Value) -> Value:
    call.only("training_mode", 0)
    call.only("spatial", 1)
    require(len(call.node.output) == 1, "training mode is not supported")
    return call.apply(BatchNorm(call.setting("epsilon")), *operands)


def _affine(call: Call, x: Value, scale: Value, shift: Value | None) -> Value:
    scaled = call.apply(Multiply(), x, scale)
    return call.apply(Add(), scaled, shift) if shift else scaled


def _layer_norm(
    kind: type[RmsNorm], call: Call, x: Value, scale: Value, shift: Value | None = None
) -> list[Value]:
    axes, epsilon = tuple(range(call.axis(x.rank), x.rank)), call.setting("epsilon")
    if axes[0] == x.rank - 1 > 0 and scale.shape == (shift or scale).shape == x.shape[-1:]:
        result = call.apply(kind(epsilon), x, scale, shift)
    else:
        unit = call.apply(Standardize(axes, epsilon, kind.centres), x)
        result = _affine(call, unit, scale, shift)
    if len(call.node.output) == 1:
        return [result]
    mean = call.apply(Reduce("mean", axes), x)
    centred = call.pointwise("sub", x, mean)
    variance = call.apply(Reduce("mean", axes), call.apply(Multiply(), centred, centred))
    guarded = call.apply(Add(), variance, call.literal(epsilon, x.spec.dtype))
    return [result, mean, call.pointwise("reciprocal", call.pointwise("sqrt", guarded))]


def _group_norm(call: Call, x: Value, scale: Value, shift: Value) -> Value:
    """An instance norm has a group for each channel. Opset 18 has a scale for each group."""
    batch, channels = x.shape[:2]
    groups, space = call.setting("num_groups", channels), math.prod(x.shape[2:])
    grouped = call.reshape(x, (batch, groups, channels // groups * space))
    unit = call.apply(Standardize((2,), call.setting("epsilon")), grouped)
    (scales,) = scale.shape
    by_scale = call.reshape(unit, (batch, scales, channels // scales * space))
    scale, shift = (call.reshape(each, (scales, 1)) for each in (scale, shift))
    return call.reshape(_affine(call, by_scale, scale, shift), x.shape)


def _response_norm(call: Call, x: Value) -> Value:
    """AlexNet's: each value is damped by the mean square of the channels around it."""
    taps, (batch, channels, *space) = call.setting("size"), x.shape
    squares = call.reshape(call.apply(Multiply(), x, x), (batch, 1, channels, math.prod(space)))
    window = WindowAxis(taps, before=(taps - 1) // 2, after=taps // 2), WindowAxis(1)
    mean = call.reshape(call.apply(Pool("mean", window, counts_padding=True), squares), x.shape)
    alpha, bias, beta = (
        call.literal(call.setting(name), x.spec.dtype) for name in ("alpha", "bias", "beta")
    )
    return call.pointwise("div", x, call.pointwise("pow", _affine(call, mean, alpha, bias), beta))


def _resize(call: Call, x: Value, *_: Any) -> Value:
    require(call.opset > 10, "it is supported from opset 11 on")
    call.only("antialias", 0)
    call.only("exclude_outside", 0)
    call.only("keep_aspect_ratio_policy", "stretch")
    axes = positive_axes(call.setting("axes", range(x.rank)), x.rank)
    sizes, scales = call.setting("sizes"), call.setting("scales")
    if sizes:
        scales = [size / x.shape[axis] for size, axis in zip(sizes, axes, strict=True)]
    else:
        sizes = [int(scale * x.shape[axis]) for scale, axis in zip(scales, axes, strict=True)]
    rows = zip(axes, sizes, scales, strict=True)
    grids = tuple(_grid(call, x.shape[row[0]], SampleGrid(*row)) for row in rows if row[2] != 1)
    if (method := call.only("mode", "nearest", "linear", "cubic")) == "nearest":
        method = call.only("nearest_mode", *ROUNDINGS)
    return call.apply(Resize(grids, method, call.setting("cubic_coeff_a")), x)


def _grid(call: Call, old_size: int, grid: SampleGrid) -> SampleGrid:
    modes = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    mode = call.only("coordinate_transformation_mode", *modes)
    if mode == "asymmetric" or (grid.size == 1 and mode != "half_pixel"):
        return grid
    if mode == "align_corners":
        return grid._replace(scale=(grid.size - 1) / (old_size - 1) if old_size > 1 else math.inf)
    return grid._replace(shift=0.5, back=0.5)


RULES: dict[str, Rule] = {
    "AveragePool": partial(_pool, "mean"),
    "BatchNormalization": _batch_norm,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "GlobalAveragePool": partial(_global_pool, "mean"),
    "GlobalMaxPool": partial(_global_pool, "max"),
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LRN": _response_norm,
    "LayerNormalization": partial(_layer_norm, LayerNorm),
    "MatMul": _matmul,
    "MaxPool": partial(_pool, "max"),
    "RMSNormalization": partial(_layer_norm, RmsNorm),
    "Resize": _resize,
}
