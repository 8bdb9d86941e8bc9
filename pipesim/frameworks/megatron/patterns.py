"""Arguments that mark some of the blocks, as `--moe-layer-freq '([0]*3+[1]*58)'` does."""

import ast
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from pipesim import limits
from pipesim.frameworks.settings import JobSettings


def pattern(marks: Sequence[object]) -> str:
    runs = groupby(int(bool(each)) for each in marks)
    return "+".join(f"[{mark}]*{len([*run])}" for mark, run in runs)


def marked(settings: JobSettings, name: str, rule: Callable[[int, int], object]) -> list[int]:
    """The marked blocks. For a plain number, `rule` takes a block's index and that period."""
    layers, found = layer_count(settings), settings[name]
    if isinstance(found, int):  # `count` refuses a flag with no value
        return [index for index in range(layers) if rule(index, settings.count(name))]
    try:
        marks = (
            found
            if isinstance(found, list)
            else _value(ast.parse(str(found).strip(), mode="eval").body)
        )
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        marks = None
    if not isinstance(marks, list) or len(marks) != layers:
        raise settings.refusal(name, f"must be a number, or a list of {layers} zeros and ones.")
    return [index for index, mark in enumerate(marks) if mark]


def layer_count(settings: JobSettings) -> int:
    if (layers := settings.count("num-layers")) > limits.LAYERS:
        raise settings.refusal("num-layers", f"is past the limit of {limits.LAYERS:,}.")
    return layers


def _value(node: ast.expr) -> Any:
    """Megatron evaluates the text. This takes only sums and products of numbers and lists."""
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.List(items):
            return [*map(_value, items)]
        case ast.BinOp(left, ast.Add(), right):
            return _value(left) + _value(right)
        case ast.BinOp(left, ast.Mult(), right):
            first, second = _value(left), _value(right)
            if _size(first) * _size(second) <= limits.LAYERS:
                return first * second
    raise ValueError


def _size(found: int | list[Any]) -> int:
    return len(found) if isinstance(found, list) else found
