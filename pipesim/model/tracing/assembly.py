"""From a trace to layers: one for each call of a unit, under its path in the module.

What runs between units joins the layer before it. A constant lives inside the operators that read
it, and what comes of integer inputs alone is computed again by each layer, so masks and rotary
tables never cross a cut.
"""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from pipesim.model.graph import Body, Layer, Node, Weight
from pipesim.model.initializers import zeros
from pipesim.model.tracing.calls import (
    Argument,
    AtenCall,
    Invocation,
    Strided,
    ViewStep,
    aten,
    looked_at,
)
from pipesim.model.tracing.operators import operator_for
from pipesim.model.tracing.subject import random_values
from pipesim.model.tracing.trace import CallSpan, Trace
from pipesim.model.tracing.values import Origin, TracedTensor, Use, ancestry


@dataclass(eq=False)
class Piece:
    """A layer, still in the trace's terms."""

    name: str
    span: CallSpan
    values: list[TracedTensor] = field(default_factory=list)
    inputs: list[TracedTensor] = field(default_factory=list)
    weights: list[TracedTensor] = field(default_factory=list)
    outputs: list[TracedTensor] = field(default_factory=list)
    idle: list[TracedTensor] = field(default_factory=list)
    """What only takes memory here: parameters that no layer reads, and tables in buffers."""


class Assembly:
    def __init__(self, trace: Trace, key: str):
        self._trace, self._key = trace, key
        results = {name: _as_result(use) for name, use in trace.computed.items()}
        live = ancestry([*results.values(), *trace.updates], lambda each: bool(each.origin))
        self.pieces = self._cut([each for each in live if each.call], set(results.values()))
        self._connect(list(results.values()))
        self._place_idle()
        self._trained = set(ancestry(results.values(), lambda each: each.differentiable))
        self._names = {value: name for name, value in trace.inputs.items()}
        self._bodies: dict[Any, Body] = {}
        self._interned = cache(lambda op: op)
        """Equal operators become one object, so that what it caches is worked out once."""
        self.layers = tuple(map(self._layer, self.pieces))
        self.outputs = {name: self._names[value] for name, value in results.items()}
        """For each of the module's outputs, the graph's name for it."""

    def _cut(self, values: list[TracedTensor], results: set[TracedTensor]) -> list[Piece]:
        spans, named = self._trace.spans, Counter(list(self._trace.inputs))
        starts = [span.first_call for span in spans]
        pieces: list[Piece] = []
        leading: list[TracedTensor] = []  # what runs before the first layer, and will join it
        for value in values:
            if value.origin == Origin.INDICES and value not in results:
                continue
            span = spans[bisect_right(starts, value.order) - 1]
            last = pieces[-1] if pieces else None
            name = span.path if not (last and last.span is span) else ""
            if not span.path and (last is None or last.span.is_block or not last.span.path):
                # Such as a head that is only `x @ embedding.weight.T`.
                weights = [each for each in value.operands if each.is_weight]
                is_new = weights and (last or len(spans) == 1)
                name = f"{value.call.name}({weights[0].name})" if is_new and value.call else ""
            if name:
                pieces.append(
                    Piece(f"{name}@{named[name]}" if named[name] else name, span, leading)
                )
                named[name] += 1
                leading = []
            (pieces[-1].values if pieces else leading).append(value)
        return pieces or [Piece("forward", spans[0], leading)]

    def _connect(self, results: list[TracedTensor]) -> None:
        home = {value: piece for piece in self.pieces for value in piece.values}
        leaving = set(results)
        for piece in self.pieces:
            piece.values = ancestry(
                piece.values, lambda x: x.origin == Origin.INDICES and bool(x.call)
            )
            own = set(piece.values)
            read = {
                x: None
                for value in piece.values
                for x in value.operands
                if x.origin and x not in own
            }
            piece.weights = [each for each in read if each.is_weight]
            piece.inputs = [each for each in read if not each.is_weight]
            leaving.update(piece.inputs)
        for piece in self.pieces:
            given = [x for x in reversed(piece.values) if x in leaving and home.get(x) is piece]
            piece.outputs = sorted(given, key=lambda x: not x.differentiable) or piece.values[-1:]

    def _place_idle(self) -> None:
        read = {each for piece in self.pieces for each in piece.weights}
        by_name = {piece.name: piece for piece in self.pieces}
        for name, value in self._trace.sources.items():
            if value not in read and (value.origin or len(value.layout.shape) > 1):
                while name and name not in by_name:
                    name = name.rpartition(".")[0]
                by_name.get(name, self.pieces[0]).idle.append(value)

    def _layer(self, piece: Piece) -> Layer:
        local = {value: f"input.{index}" for index, value in enumerate(piece.inputs)}
        held = piece.weights + piece.idle
        local |= {each: each.name.removeprefix(f"{piece.span.path}.") for each in held}
        if len(set(local.values())) < len(local):
            local |= {each: each.name for each in held}
        nodes, previous = [], None
        for index, value in enumerate(piece.values):
            op = self._interned(operator_for(value, launches=value.order != previous))
            local[value], previous = f"{op.name}#{index}", value.order
            nodes.append(
                Node(local[value], op, tuple([local[x] for x in value.operands if x.origin]))
            )
        inputs = tuple([local[each] for each in piece.inputs])
        outputs = tuple([local[each] for each in piece.outputs])
        weights = {local[each]: self._weight(each) for each in held}
        likeness = (
            *((n, w.spec, w.trainable) for n, w in weights.items()),
            *nodes,
            inputs,
            outputs,
        )
        body = self._bodies.setdefault(likeness, Body(inputs, weights, tuple(nodes), outputs))
        read, names = tuple([self._names[x] for x in piece.inputs]), tuple([x.name for x in held])
        layer = Layer(piece.name, body, read, names, piece.span.is_block, self._key)
        self._names |= zip(piece.outputs, layer.outputs, strict=True)
        return layer

    def _weight(self, value: TracedTensor) -> Weight:
        layout = value.layout
        if not value.origin:
            return Weight(layout.spec, zeros, trainable=False, parameters=0)
        trains = value.differentiable and value in self._trained
        count = layout.spec.elements // 2 if layout.dtype.is_complex else None
        return Weight(layout.spec, partial(random_values, value.name), trains, count)


def _as_result(use: Use) -> TracedTensor:
    """A tensor of its own, with an axis along which micro-batches can be joined."""
    value, views = use
    if not views and value.layout.shape:
        return value
    views = (*views, ViewStep.of(aten.atleast_1d.default))
    shown = looked_at(value.layout.empty(), views, {})
    call = AtenCall(Invocation(aten.alias.default, (Argument(0, views),)), (value.layout,))
    layout = Strided.of(shown.new_empty(shown.shape))
    # It follows each result of the call that it looks at.
    return TracedTensor(
        layout, value.origin, value.differentiable, "", None, call, (value,), 0, value.order + 0.5
    )
