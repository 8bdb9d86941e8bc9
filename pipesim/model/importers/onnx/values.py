"""The tensors of a file at one batch size, and the folding of those that no sample affects."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipesim.ops.base import Context, Op, require
from pipesim.ops.forward_only.pointwise import computed_as
from pipesim.ops.tensors import Array, Spec
from pipesim.ops.views import View

_FOLDED_AT_ONCE = 4096
"""Elements. A larger constant, such as a mask, waits until a run needs it."""


@dataclass(eq=False, repr=False)
class Value:
    """A model input, a weight (it has `load`), a `literal`, or the result of an `op`."""

    name: str
    spec: Spec
    op: Op | None = None
    operands: tuple["Value", ...] = ()
    literal: Array | None = None
    load: Callable[[], Array] | None = None
    varies: bool = False
    """With the samples."""
    has_weights: bool = False
    in_file: bool = False
    """Whether the file names it, as opposed to a step inside one of its nodes."""
    items: tuple["Value", ...] = ()
    """Where it is a sequence, and no tensor."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.spec.shape

    @property
    def rank(self) -> int:
        return len(self.spec.shape)


def literal(name: str, array: Any, dtype: str) -> Value:
    values = np.asarray(array, computed_as(dtype))
    return Value(name, Spec(values.shape, dtype), literal=values)


def applied(name: str, op: Op, operands: tuple[Value, ...]) -> Value:
    spec = op.output(*(each.spec for each in operands))
    require(min(spec.shape, default=0) >= 0, f"its result would be {spec}")
    arrays = [each.literal for each in operands]
    if spec.elements <= _FOLDED_AT_ONCE and all(array is not None for array in arrays):
        return literal(name, op.forward(Context(site=name), *arrays)[0], spec.dtype)
    varies = any(each.varies for each in operands)
    has_weights = any(each.has_weights for each in operands)
    return Value(name, spec, op, operands, varies=varies, has_weights=has_weights)


def ancestry(root: Value, stops: Callable[[Value], bool]) -> Iterator[Value]:
    """What `root` is computed from, in running order and ending with it. Stops are included."""
    seen, path = {root}, [(root, iter(root.operands))]
    while path:
        value, operands = path[-1]
        if (operand := next(operands, None)) is None:
            path.pop()
            yield value
        elif operand not in seen:
            seen.add(operand)
            path.append((operand, iter(() if stops(operand) else operand.operands)))


def evaluate(root: Value, given: Mapping[str, Array]) -> Array:
    """A value that no sample affects. Weights that are not given are the file's own."""
    known: dict[Value, Any] = {}
    for value in ancestry(root, lambda each: each.name in given):
        if value.name in given:
            known[value] = given[value.name]
        elif value.op:
            operands = (known[each] for each in value.operands)
            known[value] = value.op.forward(Context(site=value.name), *operands)[0]
        else:
            known[value] = value.load() if value.load else value.literal
    return np.asarray(known[root])


@dataclass(frozen=True)
class Folded(View):
    """What a runtime computes once, on loading, so it costs nothing in a step.

    Its operands are the weights that it is made from, so they stay tied and replaceable.
    """

    value: Value
    operand_names: tuple[str, ...]

    def output(self, *operands: Spec) -> Spec:
        return self.value.spec

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        return evaluate(self.value, dict(zip(self.operand_names, operands, strict=True))), None
