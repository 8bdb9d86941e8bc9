"""One recorded call of an ATen operator, in a form that can be hashed and run again.

A view is no call of its own. An argument names a whole tensor and the views that lead from it to
what the operator saw, so `x.t()[0].relu_()` is one call that reads x and gives the next x. Memory
is then counted once for each storage, and a write through an alias reaches every later reader.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from pipesim.formats import FORMATS
from pipesim.ops.tensors import Spec

Tensor = Any
aten = torch.ops.aten

_FORMATS = {getattr(torch, each.numpy_name): name for name, each in FORMATS.items()}


class Strided(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: Any

    @classmethod
    def of(cls, tensor: Tensor) -> "Strided":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @property
    def is_inexact(self) -> bool:
        return bool(self.dtype.is_floating_point or self.dtype.is_complex)

    @property
    def spec(self) -> Spec:
        """A complex number is a pair of reals, and an 8-bit float a byte."""
        if self.dtype.is_complex:
            return Spec((*self.shape, 2), _FORMATS[self.dtype.to_real()])
        return Spec(self.shape, _FORMATS.get(self.dtype, "uint8"))

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")

    def holding(self, tensor: Tensor) -> Tensor:
        """The values with these strides, on which the recorded views depend."""
        if tensor.stride() == self.stride:
            return tensor
        return tensor.new_empty_strided(self.shape, self.stride).copy_(tensor)


class Argument(NamedTuple):
    """A tensor among the arguments."""

    operand: int
    views: tuple["ViewStep", ...] = ()


class Setting(NamedTuple):
    """Any other argument. Its type tells 1 from 1.0 and True."""

    kind: type
    value: Any


class Unhashable:
    def __init__(self, value: Any):
        self.value = value


class Invocation(NamedTuple):
    function: Any
    """An ATen operator, or the `apply` of an `autograd.Function`."""
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(
        cls, function: Any, args: Any, kwargs: Any, slot: Callable[[Tensor], Argument]
    ) -> "Invocation":
        def frozen(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return slot(value)
            if isinstance(value, list | tuple):
                return tuple([frozen(each) for each in value])
            return Setting(type(value), value) if isinstance(value, Hashable) else Unhashable(value)

        return cls(function, frozen(args), tuple([(k, frozen(v)) for k, v in kwargs.items()]))

    def arguments(self, tensor: Callable[[Argument], Any]) -> tuple[list[Any], dict[str, Any]]:
        def thawed(value: Any) -> Any:
            if isinstance(value, Argument):
                return tensor(value)
            if isinstance(value, Setting | Unhashable):
                return value.value
            return [thawed(each) for each in value]

        return thawed(self.args), {name: thawed(value) for name, value in self.kwargs}


class ViewStep(NamedTuple):
    """Its one slot is the tensor that it looks at."""

    invocation: Invocation
    result: int = 0
    """Which one, where it gives several, as `split` does."""

    @classmethod
    def of(cls, function: Any, *settings: Any) -> "ViewStep":
        return cls(Invocation.of(function, (torch.empty(0), *settings), {}, lambda _: Argument(0)))


DETACH = ViewStep.of(aten.detach.default)


def looked_at(tensor: Tensor, views: Sequence[ViewStep], known: dict[Any, Any]) -> Tensor:
    """`known` keeps each view, so that the parts of one `split` share its backward."""
    for invocation, result in views:
        if (key := (id(tensor), invocation)) not in known:
            args, kwargs = invocation.arguments(lambda _, source=tensor: source)  # type: ignore[misc]
            known[key] = tensors_in(invocation.function(*args, **kwargs))
        tensor = known[key][result]
    return tensor


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def mapped(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)([mapped(each, function) for each in value])
    return function(value) if isinstance(value, torch.Tensor) else value


@dataclass(frozen=True)
class AtenCall:
    invocation: Invocation
    layouts: tuple[Strided, ...]
    """Of the operands, each a whole tensor."""
    written: tuple[int, ...] = ()
    """The operands that it changes in place. They are then its results."""
    grad_enabled: bool = True

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.invocation, self.layouts))

    @property
    def function(self) -> Any:
        return self.invocation.function

    @property
    def name(self) -> str:
        owner = getattr(self.function, "overloadpacket", None) or self.function.__self__
        return str(owner.__name__).strip("_")

    @cached_property
    def is_random(self) -> bool:
        if self.function is aten.scaled_dot_product_attention.default:
            return bool(self.setting("dropout_p"))
        return torch.Tag.nondeterministic_seeded in getattr(self.function, "tags", ())

    def setting(self, name: str) -> Any:
        """An ATen operator's argument, by the name in its schema. A tensor is given as its slot."""
        args, kwargs = self.invocation.arguments(lambda slot: slot)
        for position, each in enumerate(self.function._schema.arguments):
            if each.name == name:
                return (
                    args[position] if position < len(args) else kwargs.get(name, each.default_value)
                )
        return None

    def prepared(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """In the recorded layouts, and copied where the call writes."""
        pairs = enumerate(zip(self.layouts, operands, strict=True))
        return [own.holding(x.clone() if n in self.written else x) for n, (own, x) in pairs]

    def run(self, operands: Sequence[Tensor], function: Any = None) -> list[Tensor]:
        """On `prepared` operands. `function` stands in for the recorded one."""
        known: dict[Any, Any] = {}
        args, kwargs = self.invocation.arguments(
            lambda slot: looked_at(operands[slot.operand], slot.views, known)
        )
        with torch.set_grad_enabled(self.grad_enabled and torch.is_grad_enabled()):
            results = tensors_in((function or self.function)(*args, **kwargs))
        return [operands[index] for index in self.written] or results
