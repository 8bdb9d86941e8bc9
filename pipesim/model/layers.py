"""A graph from `model.layers`: one operator in each layer."""

from collections.abc import Mapping
from dataclasses import replace

from pipesim.errors import ScenarioError, suggest
from pipesim.model.building import BodyBuilder, layer
from pipesim.model.graph import Graph, Layer, output_specs
from pipesim.model.inputs import Indices, Input, Values
from pipesim.model.layer_forms import FORMS, Draft
from pipesim.model.objective import with_loss
from pipesim.model.sparse import inputs as sparse_inputs
from pipesim.model.sparse.weights import STRUCTURE
from pipesim.ops.embeddings import Embedding
from pipesim.ops.tensors import Spec
from pipesim.scenario import Scenario
from pipesim.scenario import layers as written


def build(scenario: Scenario) -> Graph:
    model, size = scenario.model, scenario.batch.micro_batch_size
    entries, declared, dtype = model.layers or [], model.inputs or {}, model.dtype or "fp32"
    if not declared:
        raise ScenarioError("is empty. Add an input, such as x: {shape: [8]}.", "model.inputs")
    sparse = {
        name: sparse_inputs.declared(scenario, name, each)
        for name, each in declared.items()
        if each.is_sparse
    }
    specs = {
        name: Spec((size, *source.shape), "int64" if source.dtype == "int" else dtype)
        for name, source in declared.items()
    } | {name: source.spec for name, source in sparse.items()}
    layers = _layers(entries, specs, dtype, model.dropout)
    sources = {
        name: sparse.get(name) or _input(name, each, specs[name], layers)
        for name, each in declared.items()
    }
    graph = Graph(sources, tuple(layers), (layers[-1].name,), dtype)
    if clash := next((name for name in graph.weights if name in specs), None):
        message = f"{clash!r} names both a weight and a layer or input. Rename one of them."
        raise ScenarioError(message, "model.layers")
    graph = replace(graph, warnings=tuple(_lone_weights(entries, graph)))
    if scenario.training:
        _check_batch_statistics(entries, specs)
        graph = sparse_inputs.labelled(with_loss(graph, scenario.training.loss), scenario)
    results = [*graph.outputs, *(name for loss in graph.losses for name in loss.inputs)]
    if unusable := next((name for name in results if graph.specs[name].nonzeros is not None), None):
        message = (
            f"{unusable!r} is sparse, but outputs and losses are dense. Add a `to_dense` layer."
        )
        raise ScenarioError(message, "model.layers")
    return sparse_inputs.counted(graph, scenario)


def _layers(
    entries: list[written.LayerEntry], specs: dict[str, Spec], dtype: str, dropout: float | None
) -> list[Layer]:
    """`specs` has the inputs, and gains each layer's output."""
    shapes: dict[str, tuple[int, ...]] = {}
    layers: list[Layer] = []
    for index, entry in enumerate(entries):
        key, previous = f"model.layers.{index}", layers[-1].name if layers else next(iter(specs))
        inputs = [previous] if entry.inputs is None else entry.inputs
        _check_entry(entry, inputs, specs, key)
        body = BodyBuilder(dtype, *(f"input{position}" for position in range(len(inputs))))
        tied_shape = shapes.get(entry.weight or "")
        given = [specs[name] for name in inputs]
        FORMS[entry.op].build(Draft(entry, key, given, tied_shape, dropout, body))
        built = layer(entry.name, body.build(), *inputs, ties=_ties(entry), key=key)
        for name, weight in zip(built.weights, built.body.weights.values(), strict=True):
            shapes.setdefault(name, weight.spec.shape)
        specs |= output_specs(built, specs)
        layers.append(built)
    return layers


def _ties(entry: written.LayerEntry) -> dict[str, str]:
    """A sparse weight's structure is tied with its values."""
    if not entry.weight:
        return {}
    return {"weight": entry.weight} | {part: f"{entry.weight}.{part}" for part in STRUCTURE}


def _check_entry(
    entry: written.LayerEntry, inputs: list[str], known: Mapping[str, Spec], key: str
) -> None:
    form = FORMS[entry.op]
    if entry.name in known:
        raise ScenarioError(f"the name {entry.name!r} is taken. Choose another.", f"{key}.name")
    for stray in sorted(entry.model_fields_set - {"name", "op", "inputs", *form.keys}):
        takes = ", ".join(form.keys) or "no settings"
        raise ScenarioError(f"does not apply to {entry.op}, which takes {takes}.", f"{key}.{stray}")
    for name in inputs:
        if name not in known:
            message = f"{name!r} is neither an input nor an earlier layer. {suggest(name, known)}"
            raise ScenarioError(message, f"{key}.inputs")
    if len(inputs) not in form.input_counts:
        counts = form.input_counts
        wanted = " or ".join(map(str, counts)) if len(counts) < 3 else f"{counts[0]} or more"
        message = f"{entry.op} takes {wanted} inputs, but has {len(inputs)}. List them in `inputs`."
        raise ScenarioError(message, f"{key}.inputs")
    if any(len(known[name].shape) < 2 for name in inputs) and entry.op != "embedding":
        raise ScenarioError(f"{entry.op} needs inputs with a width, such as shape [1].", key)
    for name in inputs:
        is_taken = known[name].is_csr and form.takes_csr and len(inputs) == 1
        if known[name].nonzeros is not None and not is_taken and entry.op != "to_dense":
            raise ScenarioError(
                f"{entry.op} cannot read {name!r}, which is {known[name]}. A CSR tensor can be the "
                "one input of linear, matmul or embedding_bag. Or put a `to_dense` layer between.",
                key,
            )


def _check_batch_statistics(entries: list[written.LayerEntry], specs: Mapping[str, Spec]) -> None:
    for entry in entries:
        if entry.op == "batch_norm" and specs[entry.name].rows == 1:
            message = f"{entry.name!r} would normalise a single value for each channel, to zero."
            raise ScenarioError(f"{message} Use 2 or more.", "batch.micro_batch_size")


def _input(name: str, declared: written.InputEntry, spec: Spec, layers: list[Layer]) -> Input:
    key = f"model.inputs.{name}.high"
    if spec.is_float:
        if declared.high:
            raise ScenarioError("applies only to indices. Add `dtype: int`, or remove it.", key)
        return Values(spec)
    vocabs = [
        each.body.weights["weight"].spec.shape[0]
        for each in layers
        if name in each.inputs and isinstance(each.body.nodes[0].op, Embedding)
    ]
    if vocabs and declared.high and declared.high > min(vocabs):
        message = f"is {declared.high}, but a table that it indexes has {min(vocabs)} rows."
        raise ScenarioError(f"{message} Lower it, or raise `vocab`.", key)
    return Indices(spec, declared.high or min(vocabs, default=0))


def _lone_weights(entries: list[written.LayerEntry], graph: Graph) -> list[str]:
    return [
        f"The weight {entry.weight!r} is used only by {entry.name!r}, so it ties nothing. "
        "Is it misspelt?"
        for entry in entries
        if entry.weight and len(graph.users[entry.weight]) == 1
    ]
