"""A traced model's layers as Python functions, for the script that PyTorch gets.

A block cannot be called alone: the code around it makes its masks and unpacks its results. So the
script runs the recorded operators, on the parameters and buffers of the user's own module.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch

from pipesim.errors import ScenarioError
from pipesim.model.graph import Graph
from pipesim.model.tracing.assembly import Piece
from pipesim.model.tracing.calls import Argument, Invocation, ViewStep, aten
from pipesim.model.tracing.values import TracedTensor, ancestry

_LARGEST_LITERAL = 2**16
_WRAPPED = {aten.histc.default: "histogram", aten.scaled_dot_product_attention.default: "attention"}
"""By functions of the template."""


class _Code(str):
    """An argument that is spelled already."""


def layer_code(graph: Graph) -> str:
    """Defines TRACED: for each layer its function, its parameters and its buffers."""
    assert graph.traced
    functions: dict[str, str] = {}
    entries = []
    for piece in graph.traced.assembly.pieces:
        values = ancestry(piece.values, lambda each: not each.origin)
        buffers = [each for each in values if each.name]
        text = "\n".join(_function(piece, values, buffers, graph.traced.subject.key))
        function = functions.setdefault(text, f"layer_{len(functions)}")
        typed = {each.name: each.layout.dtype for each in buffers}
        entries.append(
            f"    {piece.name!r}: ({function}, {[x.name for x in piece.weights]}, {typed}),"
        )
    definitions = [f"def {name}{text}" for text, name in functions.items()]
    return "\n\n\n".join([*definitions, "\n".join(["TRACED = {", *entries, "}"])]) + "\n"


def _function(
    piece: Piece, values: list[TracedTensor], buffers: list[TracedTensor], key: str
) -> Iterator[str]:
    groups = {"input": piece.inputs, "weight": piece.weights, "buffer": buffers}
    names = {x: f"{kind}_{n}" for kind, group in groups.items() for n, x in enumerate(group)}
    yield f"({', '.join(['device', *names.values()])}):"
    last_reader = {each: value for value in values for each in value.operands}
    previous = None
    for index, value in enumerate(each for each in values if not each.name):
        names[value] = name = f"t{index}"
        if (call := value.call) is None:
            yield f"    {name} = {_literal(value, key)}"
            continue
        operands = [names[each] for each in value.operands]
        if call.written and value.order != previous:
            copies = [
                operands[n]  # a buffer's new value is meant to last
                if value.operands[n] in buffers
                else f"strided_copy({operands[n]}, {call.layouts[n].stride})"
                for n in call.written
            ]
            yield f"    results = [{', '.join(copies)}]"
            for place, n in enumerate(call.written):
                operands[n] = f"results[{place}]"
        text = _called(call.invocation, operands, call.written, key)
        text = text if call.grad_enabled else f"torch.no_grad()(lambda: {text})()"
        if _gives_one(call.function) and not call.written:
            yield f"    {name} = {text}"
        else:
            if value.order != previous:
                yield f"    {text}" if call.written else f"    results = tensors_in({text})"
            yield f"    {name} = results[{value.result}]"
        previous = value.order
        spent = [x for x in dict.fromkeys(value.operands) if last_reader[x] is value and x.call]
        if spent := [x for x in spent if x not in piece.outputs and x not in piece.inputs]:
            yield f"    del {', '.join(names[each] for each in spent)}"
    yield f"    return {', '.join(f'{names[each]}.contiguous()' for each in piece.outputs)}"


def _called(invocation: Invocation, operands: list[str], written: tuple[int, ...], key: str) -> str:
    def viewed(slot: Argument) -> _Code:
        text = operands[slot.operand]
        for view in slot.views:
            text = _viewed(view, text, slot.operand in written, key)
        return _Code(text)

    args, kwargs = invocation.arguments(viewed)
    arguments = [_spelled(each, key) for each in args]
    arguments += [f"{name}={_spelled(each, key)}" for name, each in kwargs.items()]
    return f"{_spelled_function(invocation.function)}({', '.join(arguments)})"


def _viewed(view: ViewStep, source: str, is_written: bool, key: str) -> str:
    invocation = view.invocation
    if invocation.function in (aten.view.default, aten._unsafe_view.default) and not is_written:
        invocation = invocation._replace(function=aten.reshape.default)  # kernels differ in strides
    text = _called(invocation, [source], (), key)
    return text if _gives_one(invocation.function) else f"{text}[{view.result}]"


def _gives_one(function: Any) -> bool:
    returns = function._schema.returns if hasattr(function, "_schema") else ()
    return [str(each.type) for each in returns] == ["Tensor"]


def _spelled_function(function: Any) -> str:
    if function in _WRAPPED:
        return _WRAPPED[function]
    if hasattr(function, "_schema"):
        return str(function) if function.namespace == "aten" else f"torch.ops.{function}"
    kind = function.__self__
    return f"resolve_name({f'{kind.__module__}:{kind.__qualname__}'!r}).apply"


def _spelled(value: Any, key: str) -> str:
    if isinstance(value, _Code | torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    if isinstance(value, torch.device):
        return "device"
    if isinstance(value, list):
        return f"[{', '.join(_spelled(each, key) for each in value)}]"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or isinstance(value, int | float | complex | str):
        return repr(value)
    message = f"`--to torch` cannot write an operator's argument of type {type(value).__name__}."
    raise ScenarioError(f"{message} Use `--to torch-csv`.", key)


def _literal(value: TracedTensor, key: str) -> str:
    assert value.load
    if value.layout.spec.elements > _LARGEST_LITERAL:
        message = f"`--to torch` cannot write a constant of shape {list(value.layout.shape)}."
        raise ScenarioError(f"{message} Register it as a buffer.", key)
    numbers = _spelled(value.load().tolist(), key)
    return f"torch.tensor({numbers}, dtype={value.layout.dtype}, device=device)"
