"""Refusing an argument of the wrong type at the door, by the function's own annotations."""

import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, wraps
from inspect import signature
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, ParamSpec, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np

from pipesim.errors import ScenarioError

_P = ParamSpec("_P")
_R = TypeVar("_R")

_WIDENED: dict[Any, Any] = {int: Integral, float: Real, bool: bool | np.bool_, Path: os.PathLike}
_WORDS: dict[Any, str] = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    NoneType: "None",
    Path: "a path",
    os.PathLike: "a path",
    Callable: "a function",
}


def type_checked(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """A wrong type becomes a ScenarioError whose key is the argument's name."""

    @wraps(function)
    def checking(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        try:
            bound = _signature(function).bind(*arguments, **keywords)
        except TypeError as error:
            raise TypeError(f"{function.__name__}() {error}") from None
        for name, hint in _hints(function).items():
            if name in bound.arguments:
                bound.arguments[name] = _checked(name, bound.arguments[name], hint)
        return function(*bound.args, **bound.kwargs)

    return checking


_signature = cache(signature)


@cache
def _hints(function: Any) -> dict[str, Any]:
    """Without the result's, which may name a class that is not imported yet."""
    annotations = {
        name: hint for name, hint in function.__annotations__.items() if name != "return"
    }
    return get_type_hints(SimpleNamespace(__annotations__=annotations), function.__globals__)


def _checked(name: str, value: Any, hint: Any) -> Any:
    # Looking at a generator's items would use them up. An open file is no list of paths.
    is_generator = isinstance(value, Iterator) and not hasattr(value, "read")
    value = list(value) if is_generator and _fits([], hint) else value
    if not _fits(value, hint):
        found = f"{reprlib.repr(value)} ({type(value).__name__})"
        raise ScenarioError(f"found {found}, but this takes {_in_words(hint)}.", name)
    return value


def _fits(value: Any, hint: Any) -> bool:
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if kind is Any:
        return True
    if kind in (Union, UnionType):
        return any(_fits(value, part) for part in parts)
    if kind is Mapping:
        return isinstance(value, Mapping) and all(_fits(key, parts[0]) for key in value)
    if kind in (Sequence, Iterable):
        is_list = np.iterable(value) and not isinstance(value, str | bytes | Mapping | Iterator)
        return is_list and all(_fits(item, parts[0]) for item in value)
    if kind in (int, float) and isinstance(value, bool):
        return False
    return isinstance(value, _WIDENED.get(kind, kind))


def _in_words(hint: Any) -> str:
    kind, parts = get_origin(hint) or hint, get_args(hint)
    if kind in (Union, UnionType):
        *others, last = dict.fromkeys(map(_in_words, parts))
        return f"{', '.join(others)} or {last}" if others else last
    if kind is Mapping:
        return "a dict" + " with strings for keys" * (parts[0] is str)
    if kind in (Sequence, Iterable):
        return f"a list (each {_in_words(parts[0])})"
    return _WORDS.get(kind) or f"{'an' if kind.__name__[0] in 'AEIOU' else 'a'} {kind.__name__}"
