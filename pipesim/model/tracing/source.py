"""The graph of `model.module`, or of a Hugging Face model that has no family."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from pipesim.errors import ScenarioError, suggest
from pipesim.formats import FORMATS
from pipesim.model.graph import Graph
from pipesim.model.inputs import Booleans, Indices, Input, Values
from pipesim.model.objective import with_loss
from pipesim.model.tracing.assembly import Assembly
from pipesim.model.tracing.calls import AtenCall, Strided, Tensor, aten, looked_at
from pipesim.model.tracing.cpu import to_array
from pipesim.model.tracing.scoring import batch_axes, chosen_loss
from pipesim.model.tracing.state import read_state
from pipesim.model.tracing.subject import Subject, named_tensors
from pipesim.model.tracing.trace import Trace, trace
from pipesim.model.tracing.values import Origin, ancestry
from pipesim.ops.tensors import Array
from pipesim.scenario import Scenario

_HAS_FUSED_KERNEL = re.compile(
    "Mamba|Delta|Rwkv|LSTM|GRU|RNN|Rglru|Lightning|LinearAttention|FalconH1Mixer"
)
"""In the names of classes whose scan a GPU runs in a kernel of its own."""
_LOOKUPS = (aten.embedding.default, aten.embedding_bag.default, aten.embedding_bag.padding_idx)
_LOOP_STEPS = 32
"""A layer that selects this many slices of one tensor, one after another, is a scan."""
_HOST_DRAWS = (
    "The module draws from Python's or NumPy's random numbers. The graph is the one for a single "
    "draw, which `verify` and an export repeat in every call."
)


@dataclass(frozen=True, eq=False)
class Traced:
    """What a graph keeps of the module that it came from."""

    subject: Subject
    trace: Trace
    assembly: Assembly
    widens_logits: bool
    """Whether its own loss would cast the logits to fp32."""


def build(scenario: Scenario) -> Graph:
    if scenario.model.module is None:
        from pipesim.model.tracing import huggingface

        return huggingface.build(scenario)
    model, module = scenario.model, scenario.model.module
    if any(isinstance(each, torch.jit.ScriptModule) for each in module.modules()):
        message = "TorchScript hides its submodules' calls. Give the module that it was made from."
        raise ScenarioError(message, "model.module")
    tensors = named_tensors(module)
    if lazy := [name for name, each in tensors.items() if torch.nn.parameter.is_lazy(each)]:
        raise ScenarioError(f"{lazy[0]} has no shape yet. Call the module once.", "model.module")
    has_values = any(not each.is_meta for each in module.parameters())
    if model.weights == "pretrained" and not has_values:
        message = "the module's parameters are on the meta device. Give `random` or a path."
        raise ScenarioError(message, "model.weights")
    is_file = model.weights not in (None, "random", "pretrained")
    subject = Subject(
        module,
        "model.module",
        model.inputs or {},
        scenario.trains,
        model.dropout,
        lambda: tensors | (read_state(module, Path(str(model.weights))) if is_file else {}),
    )
    graph = graph_of(subject, scenario, is_file or (has_values and model.weights != "random"))
    return replace(graph, warnings=(*graph.warnings, *_module_warnings(graph, subject)))


def graph_of(subject: Subject, scenario: Scenario, is_stored: bool) -> Graph:
    own_dtype = _commonest_float_format(subject)
    dtype = scenario.model.dtype or own_dtype
    samples = scenario.batch.micro_batch_size
    torch_dtype = getattr(torch, FORMATS[dtype].numpy_name)
    record = partial(trace, dtype=torch_dtype, casts=dtype != own_dtype)
    recorded = record(subject, samples)
    loss = chosen_loss(scenario.training.loss, recorded) if scenario.training else None
    if loss and (axes := batch_axes(loss, recorded, samples, partial(record, subject))):
        subject = replace(subject, batch_axes=axes)
        recorded = record(subject, samples)
    assembly = Assembly(recorded, subject.key)
    widens_logits = type(subject.module).__name__.endswith(("ForCausalLM", "LMHeadModel"))
    graph = Graph(
        _inputs(subject, recorded),
        assembly.layers,
        tuple(dict.fromkeys(assembly.outputs.values())),
        dtype,
        stored=partial(_stored, subject) if is_stored else None,
        warnings=(*_scan_warnings(subject, assembly), *[_HOST_DRAWS] * recorded.draws_on_host),
        traced=Traced(subject, recorded, assembly, widens_logits),
    )
    if loss is None:
        return graph
    name, outputs = str(loss.output), assembly.outputs
    if name not in outputs and name not in graph.outputs:
        message = f"{name!r} is no output of the module. {suggest(name, outputs)}"
        raise ScenarioError(message, "training.loss.output")
    return with_loss(graph, loss.model_copy(update={"output": outputs.get(name, name)}))


def _commonest_float_format(subject: Subject) -> str:
    counts = Counter[str]()
    for each in subject.parameters.values():
        if each.numel() and (spec := Strided.of(each).spec).is_float:
            counts[spec.dtype] += each.numel()
    return max(counts, key=counts.__getitem__, default="fp32")


def _stored(subject: Subject, name: str) -> Array:
    """A copy, since an optimizer may write to it."""
    return to_array(subject.value(name)).copy()


def _inputs(subject: Subject, recorded: Trace) -> dict[str, Input]:
    """Indices stay below the smallest table that they index, or the classes that they stand for."""
    limits: dict[str, list[int]] = {name: [] for name in subject.inputs}
    targets = set()

    def shape(call: AtenCall, argument: str) -> Tensor:
        operand, views = call.setting(argument)
        return looked_at(call.layouts[operand].empty(), views, {}).shape

    for value in ancestry(use.value for use in recorded.outputs.values()):
        if (call := value.call) is None:
            continue
        if call.function in (*_LOOKUPS, aten.one_hot.default):
            is_table = call.function in _LOOKUPS
            source = value.operands[call.setting("indices" if is_table else "self").operand]
            if source.origin == Origin.INDICES and not source.call:
                rows = shape(call, "weight")[0] if is_table else value.layout.shape[-1]
                limits[source.name].append(rows)
        elif call.function in (aten.cross_entropy_loss.default, aten.nll_loss_nd.default):
            for source in ancestry([value.operands[call.setting("target").operand]]):
                if source.origin == Origin.INDICES and not source.call:
                    limits[source.name].append(shape(call, "self")[:2][-1])
                    targets.add(source.name)
    inputs: dict[str, Input] = {}
    for name, entry in subject.inputs.items():
        spec, most = recorded.inputs[name].layout.spec, min(limits[name], default=None)
        key = f"model.inputs.{name}.high"
        if entry.dtype == "bool":
            inputs[name] = Booleans(spec, 2)
        elif entry.dtype == "float":
            inputs[name] = Values(spec)
        elif entry.high and most and entry.high > most and subject.only_output is None:
            raise ScenarioError(f"is {entry.high}, but the module has only {most}. Lower it.", key)
        elif high := min(filter(None, (entry.high, most)), default=None):
            inputs[name] = Indices(spec, high, is_target=name in targets)
        else:
            raise ScenarioError("is needed, since no embedding reads this input. Add it.", key)
    return inputs


def _scan_warnings(subject: Subject, assembly: Assembly) -> Iterator[str]:
    kinds = {type(each).__name__: each for each in subject.module.modules()}
    found = [name for name in kinds if _HAS_FUSED_KERNEL.search(name)]
    where = next((name for name in found if name.endswith("Mixer")), found[0] if found else None)
    by_body = {x.body: piece for x, piece in zip(assembly.layers, assembly.pieces, strict=True)}
    for piece in by_body.values():
        readers = Counter(x for value in piece.values for x in value.operands if x.call or x.origin)
        if where is None and max(readers.values(), default=0) >= _LOOP_STEPS:
            where = piece.name
    if where:
        yield (
            f"The estimate is an upper bound: {where} is costed as the PyTorch code that was "
            "traced, step by step. A fused kernel would take less time and memory."
        )


def _module_warnings(graph: Graph, subject: Subject) -> Iterator[str]:
    assert graph.traced
    for place in dict.fromkeys(guard.place for guard in graph.traced.trace.guards):
        yield f"Python reads an input's values in {place}. The graph is the one for random data."
    if any(each._backward_hooks or each._backward_pre_hooks for each in subject.module.modules()):
        yield "Backward hooks are not traced, so neither the estimate nor an export has them."
    modes = (torch.nn.modules.dropout._DropoutNd, torch.nn.modules.batchnorm._BatchNorm)
    differs = any(isinstance(x, modes) and getattr(x, "p", 1) for x in subject.module.modules())
    if subject.trains and differs and not subject.module.training:
        yield (
            "The module is in eval mode, and is trained so: without dropout or batch statistics. "
            "Call its train() if the real run does."
        )
