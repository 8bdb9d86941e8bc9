"""Lists of tensors. Their lengths follow from shapes, so none of them outlasts the import."""

from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

from pipesim.model.importers.onnx.call import Call, Rule
from pipesim.model.importers.onnx.values import Value
from pipesim.ops.base import require
from pipesim.ops.combining import Concatenate
from pipesim.ops.forward_only.rearranging import Slice
from pipesim.ops.tensors import Spec


def _sequence(call: Call, items: Iterable[Value]) -> Value:
    return Value(call.name, Spec((0,), "int64"), items=tuple(items))


def _position(call: Call, default: int, least: int, most: int) -> int:
    position: Any = call.setting("position", default)
    position = position[0] if isinstance(position, list) else position
    require(least <= position <= most, f"a sequence of {-least} has no position {position}")
    return int(position)


def _split(call: Call, x: Value, *_: Any) -> Value:
    axis, stated = call.axis(x.rank), call.setting("split")
    length, sizes = x.shape[axis], 1 if stated is None else stated
    if isinstance(sizes, int):
        sizes = [min(sizes, length - start) for start in range(0, length, sizes)]
    require(sum(sizes) == length, f"{sizes} do not add up to axis {axis} of {x.spec}")
    cuts = pairwise(accumulate(sizes, initial=0))
    parts = [call.apply(Slice(((axis, start, stop, 1),)), x) for start, stop in cuts]
    if stated is None and not call.setting("keepdims"):
        parts = [call.reshape(each, x.shape[:axis] + x.shape[axis + 1 :]) for each in parts]
    return _sequence(call, parts)


def _at(call: Call, sequence: Value, _: Value) -> Value:
    count = len(sequence.items)
    item = sequence.items[_position(call, 0, -count, count - 1)]
    return call.reshape(item, item.shape)  # a step of this node, so that it takes the node's name


def _insert(call: Call, sequence: Value, tensor: Value, *_: Any) -> Value:
    items = list(sequence.items)
    items.insert(_position(call, len(items), -len(items), len(items)), tensor)
    return _sequence(call, items)


def _erase(call: Call, sequence: Value, *_: Any) -> Value:
    items = list(sequence.items)
    del items[_position(call, -1, -len(items), len(items) - 1)]
    return _sequence(call, items)


def _concatenate(call: Call, sequence: Value) -> Value:
    parts, stacks = sequence.items, call.setting("new_axis")
    axis = call.axis(parts[0].rank + stacks)
    if stacks:
        parts = tuple(call.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts)
    return call.apply(Concatenate(axis), *parts)


RULES: dict[str, Rule] = {
    "ConcatFromSequence": _concatenate,
    "SequenceAt": _at,
    "SequenceConstruct": lambda call, *items: _sequence(call, items),
    "SequenceEmpty": lambda call: _sequence(call, ()),
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda call, sequence: call.literal(len(sequence.items)),
    "SplitToSequence": _split,
}
