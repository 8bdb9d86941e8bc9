"""One forward pass of a module, recorded. A module that cannot be traced is refused here."""

import inspect
import linecache
import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from pipesim.errors import ScenarioError, suggest
from pipesim.model.tracing.calls import Strided, Tensor
from pipesim.model.tracing.cpu import fixed_host_draws
from pipesim.model.tracing.recorder import CallRecorder, UntraceableError
from pipesim.model.tracing.subject import Module, Subject
from pipesim.model.tracing.units import find_units
from pipesim.model.tracing.values import Guard, Origin, TracedTensor, Use

_NOT_THE_MODEL = ("torch", "pipesim", "contextlib", "copy", "unittest")


class CallSpan(NamedTuple):
    """The calls from this one on ran inside a unit, or with no path, between units."""

    first_call: int
    path: str = ""
    is_block: bool = False


@dataclass(frozen=True, eq=False)
class Trace:
    sources: dict[str, TracedTensor]
    """The parameters and the buffers."""
    inputs: dict[str, TracedTensor]
    outputs: dict[str, Use]
    updates: list[TracedTensor]
    """What the pass leaves in the buffers that it writes to."""
    spans: list[CallSpan]
    guards: list[Guard]
    draws_on_host: bool
    """Whether it took random numbers from Python or NumPy, which are literals in the trace."""

    @property
    def computed(self) -> dict[str, Use]:
        """The outputs that are no constants, and no inputs or weights handed back."""
        return {n: use for n, use in self.outputs.items() if use.value.origin and use.value.call}


def trace(subject: Subject, samples: int, dtype: Any, casts: bool) -> Trace:
    """Float inputs are in `dtype`. If it `casts`, so are the module's own floats."""
    _check_arguments(subject)
    twins = {}
    for name, tensor in subject.tensors.items():
        own = dtype if casts and tensor.is_floating_point() else tensor.dtype
        twins[name] = torch.empty(tensor.shape, dtype=own, device="meta")
        if name in subject.parameters:
            twins[name] = nn.Parameter(twins[name], tensor.requires_grad)
    with refusing(subject, subject.module, "copy"):
        module = subject.copy(twins)
    recorder = CallRecorder(
        cache(partial(_examples, subject, samples)),
        lambda: _place(module, traceback.walk_stack(None)),
    )
    sources, inputs, arguments = {}, {}, {}
    for name, twin in twins.items():
        if name in subject.parameters:
            sources[name] = TracedTensor(Strided.of(twin), Origin.WEIGHTS, twin.requires_grad, name)
        else:
            sources[name] = TracedTensor(
                Strided.of(twin), name=name, load=partial(subject.value, name)
            )
        recorder.declare(twin, sources[name])
    for name, entry in subject.inputs.items():
        is_float = entry.dtype == "float"
        own, origin = (dtype, Origin.FLOATS) if is_float else (torch.int64, Origin.INDICES)
        arguments[name] = torch.empty((samples, *entry.shape), dtype=own, device="meta")
        inputs[name] = TracedTensor(Strided.of(arguments[name]), origin, name=name)
        recorder.declare(arguments[name], inputs[name])
    spans = _watch_units(module, recorder)
    with fixed_host_draws() as has_drawn:
        with refusing(subject, module, "trace"), recorder.recording():
            results = subject.outputs(module, arguments)
        draws_on_host = has_drawn()
    outputs = {name: recorder.use(each) for name, each in results.items()}
    buffers = (recorder.use(twins[name]).value for name in twins if name not in subject.parameters)
    updates = [each for each in buffers if each.call]
    recorded = Trace(sources, inputs, outputs, updates, spans, recorder.guards, draws_on_host)
    if not recorded.computed:
        raise ScenarioError("its forward returns no tensor that it computes.", subject.key)
    return recorded


@contextmanager
def refusing(subject: Subject, module: Module, doing: str) -> Iterator[None]:
    """Whatever the module's code raises becomes bad input, with its submodule and its line."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except ScenarioError:
        raise
    except Exception as error:
        place = _place(module, reversed([*traceback.walk_tb(error.__traceback__)]))
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        if not isinstance(error, UntraceableError):
            reason = f"it raises {type(error).__name__}: {reason}"
        raise ScenarioError(f"cannot {doing} {place}: {reason}.", subject.key) from error


def _place(module: Module, frames: Iterable[tuple[FrameType, int]]) -> str:
    """The submodule and the line of the user's code. The frames start with the innermost."""
    paths = {id(each): path for path, each in module.named_modules()}
    line, owner = "", module
    for frame, number in frames:
        if not line and frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_MODEL:
            file = frame.f_code.co_filename
            code = linecache.getline(file, number).strip()
            line = f" at {file}:{number}" + (f" (`{code}`)" if code else "")
        if owner is module and id(frame.f_locals.get("self")) in paths:
            owner = frame.f_locals["self"]
        if line and id(frame.f_locals.get("self")) in paths:
            break
    kind = type(owner).__name__
    return (kind if owner is module else f"the submodule {paths[id(owner)]} ({kind})") + line


def _check_arguments(subject: Subject) -> None:
    accepted = inspect.signature(subject.module.forward).parameters.values()
    names = [x.name for x in accepted if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)]
    kind = type(subject.module).__name__
    for name, entry in subject.inputs.items():
        if entry.is_sparse:
            raise ScenarioError("a module takes dense inputs only.", f"model.inputs.{name}")
        if entry.high and entry.dtype != "int":
            message = "applies only to indices. Add `dtype: int`, or remove it."
            raise ScenarioError(message, f"model.inputs.{name}.high")
        if name not in names and not any(each.kind is each.VAR_KEYWORD for each in accepted):
            message = f"{kind}.forward has no argument {name!r}. {suggest(name, names)}"
            raise ScenarioError(message, f"model.inputs.{name}")
    for each in accepted:
        if each.name in names and each.default is each.empty and each.name not in subject.inputs:
            raise ScenarioError(f"{kind}.forward needs {each.name!r}. Describe it.", "model.inputs")


def _examples(subject: Subject, samples: int) -> Mapping[str, Tensor]:
    generator, examples = torch.Generator().manual_seed(0), {}
    for name, entry in subject.inputs.items():
        draw = torch.randn if entry.dtype == "float" else partial(torch.randint, entry.high or 2)
        examples[name] = draw((samples, *entry.shape), generator=generator)
    return examples


def _watch_units(module: Module, recorder: CallRecorder) -> list[CallSpan]:
    """Hooks each unit, so that the list gains a span whenever one is entered or left."""
    spans, depth = [CallSpan(0)], 0

    def enter(path: str, is_block: bool, *_: Any) -> None:
        nonlocal depth
        if (depth := depth + 1) == 1:
            spans.append(CallSpan(recorder.calls + 1, path, is_block))

    def leave(*_: Any) -> None:
        nonlocal depth
        if (depth := depth - 1) == 0:
            spans.append(CallSpan(recorder.calls + 1))

    units = {module.get_submodule(unit[0]): unit for unit in reversed(find_units(module).items())}
    for each, (path, is_block) in units.items():
        each.register_forward_pre_hook(partial(enter, path, is_block), prepend=True)
        each.register_forward_hook(leave)
    return spans
