"""Constants, shapes, and operators that move values."""

import math
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from pipesim.model.importers.onnx.call import Call, Rule, positive_axes
from pipesim.model.importers.onnx.values import Value
from pipesim.ops.base import require
from pipesim.ops.combining import Add, Concatenate, Multiply
from pipesim.ops.forward_only import rearranging
from pipesim.ops.forward_only.rearranging import Expand, Slice, Transpose
from pipesim.ops.forward_only.reductions import RunningSum


def _constant(call: Call) -> Value:
    (name,) = (each.name for each in call.node.attribute)
    if name == "value":
        return call.stored(call.name, call.setting(name))
    require(name.startswith(("value_int", "value_float")), f"{name} is not supported")
    return call.literal(call.setting(name), "int64" if "int" in name else call.format_of(1))


def _constant_of_shape(call: Call, _: Value) -> Value:
    tensor = call.setting("value")
    fill = call.stored(f"{call.name} (fill)", tensor) if tensor else None
    scalar = call.reshape(fill, ()) if fill else call.literal(0, call.format_of(1))
    return call.apply(Expand(tuple(call.setting("input"))), scalar)


def _range(call: Call, start: Value, limit: Value, delta: Value) -> Value:
    """Built from operators, so that a long one is not computed until a run needs it."""
    first, stop, step = (np.ravel(call.setting(n)).item() for n in ("start", "limit", "delta"))
    count = max(0, math.ceil((stop - first) / step))
    ones = call.apply(Expand((count,)), call.literal(1, start.spec.dtype))
    places = call.apply(RunningSum(0, exclusive=True), ones)
    return call.apply(Add(), call.apply(Multiply(), places, delta), start)


def _shape(call: Call, x: Value) -> Value:
    return call.literal(x.shape[call.setting("start") : call.setting("end")])


def _size(call: Call, x: Value) -> Value:
    return call.literal(x.spec.elements)


def _identity(call: Call, x: Value) -> Value:
    return x


def _dropout(call: Call, x: Value, *_: Any) -> list[Value]:
    call.only("training_mode", False)
    return [x, call.apply(Expand(x.shape), call.literal(True, "bool"))]


def _reshape(call: Call, x: Value, _: Value) -> Value:
    shape = call.setting("shape")
    if not call.setting("allowzero"):
        shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
    if shape.count(-1) == 1 and (others := -math.prod(shape)) and x.spec.elements % others == 0:
        shape[shape.index(-1)] = x.spec.elements // others
    return call.reshape(x, shape)


def _flatten(call: Call, x: Value) -> Value:
    axis = call.setting("axis")
    return call.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze(call: Call, x: Value, *_: Any) -> Value:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    axes = positive_axes(call.setting("axes") or ones, x.rank)
    return call.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def _unsqueeze(call: Call, x: Value, *_: Any) -> Value:
    axes, shape = np.ravel(call.setting("axes")).tolist(), list(x.shape)
    for axis in sorted(positive_axes(axes, x.rank + len(axes))):
        shape.insert(axis, 1)
    return call.reshape(x, shape)


def _transpose(call: Call, x: Value) -> Value:
    return call.apply(Transpose(tuple(call.setting("perm") or reversed(range(x.rank)))), x)


def _concat(call: Call, *parts: Value) -> Value:
    return call.apply(Concatenate(call.axis(parts[0].rank)), *parts)


def _slice(call: Call, x: Value, *_: Any) -> Value:
    starts, stops = call.setting("starts"), call.setting("ends")
    axes = positive_axes(call.setting("axes", range(len(starts))), x.rank)
    steps = call.setting("steps", [1] * len(starts))
    # Going backward from before the beginning, ONNX takes the first value and Python none.
    starts = [max(start, -x.shape[axis]) for start, axis in zip(starts, axes, strict=True)]
    return call.apply(Slice(tuple(zip(axes, starts, stops, steps, strict=True))), x)


def _split(call: Call, x: Value, *_: Any) -> list[Value]:
    axis, parts = call.axis(x.rank), len(call.node.output)
    most = math.ceil(x.shape[axis] / parts)
    sizes = call.setting("split") or [*[most] * (parts - 1), x.shape[axis] - most * (parts - 1)]
    require(sum(sizes) == x.shape[axis], f"{sizes} do not add up to axis {axis} of {x.spec}")
    cuts = pairwise(accumulate(sizes, initial=0))
    return [call.apply(Slice(((axis, start, stop, 1),)), x) for start, stop in cuts]


def _expand(call: Call, x: Value, _: Value) -> Value:
    return call.apply(Expand(tuple(call.setting("shape"))), x)


def _tile(call: Call, x: Value, _: Value) -> Value:
    return call.apply(rearranging.Tile(tuple(call.setting("repeats"))), x)


def _pad(call: Call, x: Value, *_: Any) -> Value:
    axes, pads = positive_axes(call.setting("axes", range(x.rank)), x.rank), call.setting("pads")
    by_axis = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    widths = tuple(by_axis.get(axis, (0, 0)) for axis in range(x.rank))
    fill = np.ravel(call.setting("constant_value", call.setting("value", 0))).item()
    mode = call.only("mode", "constant", "reflect", "edge", "wrap")
    return call.apply(rearranging.Pad(widths, mode, fill), x)


def _triangle(call: Call, x: Value, *_: Any) -> Value:
    diagonal = np.ravel(call.setting("k", 0)).item()
    return call.apply(rearranging.Triangle(bool(call.setting("upper")), diagonal), x)


def _gather(kind: type[rearranging.Lookup], call: Call, data: Value, indices: Value) -> Value:
    axis = call.axis(data.rank)
    if indices.literal is not None and indices.literal.size:
        size, low, high = data.shape[axis], indices.literal.min(), indices.literal.max()
        require(low >= -size and high < size, f"{data.spec} has no entries {low} to {high}")
    return call.apply(kind(axis), data, indices)


def _gather_coordinates(call: Call, data: Value, indices: Value) -> Value:
    return call.apply(rearranging.CoordinateLookup(call.setting("batch_dims", 0)), data, indices)


def _scatter(call: Call, data: Value, indices: Value, updates: Value) -> Value:
    call.only("reduction", "none")
    return call.apply(rearranging.Overwrite(0), data, indices, updates)


def _depth_to_space(call: Call, x: Value) -> Value:
    block, (batch, channels, height, width) = call.setting("blocksize"), x.shape
    depth = channels // block**2
    parts, order = (block, block, depth), (0, 3, 4, 1, 5, 2)
    if call.only("mode", "DCR", "CRD") == "CRD":
        parts, order = (depth, block, block), (0, 1, 4, 2, 5, 3)
    moved = call.apply(Transpose(order), call.reshape(x, (batch, *parts, height, width)))
    return call.reshape(moved, (batch, depth, height * block, width * block))


RULES: dict[str, Rule] = {
    "Concat": _concat,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Dropout": _dropout,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": partial(_gather, rearranging.Lookup),
    "GatherElements": partial(_gather, rearranging.ElementLookup),
    "GatherND": _gather_coordinates,
    "Identity": _identity,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "ScatterND": _scatter,
    "Shape": _shape,
    "Size": _size,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _triangle,
    "Unsqueeze": _unsqueeze,
}
