"""The tensors of a trace, and working out those that need no weight."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any, NamedTuple

import torch

from pipesim.model.tracing.calls import AtenCall, Strided, Tensor, ViewStep, looked_at
from pipesim.model.tracing.cpu import computing, widened
from pipesim.ops.base import Context


class Origin(Flag):
    """What a value depends on. With none of these it is a constant, as a rotary table is."""

    CONSTANT = 0
    INDICES = auto()
    """An input of integers."""
    FLOATS = auto()
    WEIGHTS = auto()
    CHANCE = auto()
    STATE = auto()
    """A buffer that the forward pass has written to."""


@dataclass(eq=False, repr=False, slots=True)
class TracedTensor:
    """A whole tensor between two writes: an input, a weight, a buffer or a call's result."""

    layout: Strided
    origin: Origin = Origin.CONSTANT
    differentiable: bool = False
    name: str = ""
    """The module's own, for an input, a weight or a buffer."""
    load: Callable[[], Tensor] | None = None
    """For a buffer or a literal."""
    call: AtenCall | None = None
    operands: tuple["TracedTensor", ...] = ()
    result: int = 0
    """Which of the call's."""
    order: float = -1
    """Calls are numbered as they ran."""
    _computed: dict[Any, Tensor] = field(default_factory=dict)

    @property
    def is_weight(self) -> bool:
        return self.origin == Origin.WEIGHTS and not self.call

    def constant(self, precision: Any) -> Tensor:
        """A copy, since batch norm writes to its statistics without declaring it."""
        if precision not in self._computed:
            self._computed[precision] = evaluate(Use(self), {}, precision)
        return self._computed[precision].clone()


class Use(NamedTuple):
    value: TracedTensor
    views: tuple[ViewStep, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(looked_at(self.value.layout.empty(), self.views, {}).shape)


class Guard(NamedTuple):
    """Python read this tensor, which depends on an input, so the trace holds for that answer."""

    use: Use
    answer: Tensor
    place: str


def ancestry(
    roots: Iterable[TracedTensor], follows: Callable[[TracedTensor], bool] = bool
) -> list[TracedTensor]:
    """The roots and what they are computed from, in running order. It stops where not `follows`."""
    found, waiting = dict[TracedTensor, None](), list(roots)
    while waiting:
        if (value := waiting.pop()) not in found:
            found[value] = None
            waiting += filter(follows, value.operands)
    return sorted(found, key=lambda each: (each.order, each.result))


def evaluate(
    use: Use, given: Mapping[str, Tensor], precision: Any, context: Context | None = None
) -> Tensor:
    """On the CPU. `given` has the inputs and weights that it needs."""
    known: dict[TracedTensor, Tensor] = {}
    with torch.no_grad():
        for value in ancestry([use.value]):
            if value.call:
                operands = value.call.prepared([known[each] for each in value.operands])
                with computing(precision, context):
                    known[value] = value.call.run(operands)[value.result]
            else:
                tensor = value.load().to("cpu", copy=True) if value.load else given[value.name]
                known[value] = widened(tensor, precision)
        return looked_at(use.value.layout.holding(known[use.value]), use.views, {})
