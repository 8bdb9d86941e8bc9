"""The Python module that DeepSpeed and PyTorch get: a plan as constants, and code that runs it.

The code is in `templates`. It imports nothing of pipesim, so the module runs on its own.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from glob import escape
from importlib.resources import files
from itertools import accumulate
from pprint import pformat
from typing import Any

from pipesim.errors import ScenarioError
from pipesim.formats import FORMATS
from pipesim.job import Job
from pipesim.model.graph import Graph, Layer
from pipesim.model.styles import Colwise, Rowwise
from pipesim.ops.attention import Attention
from pipesim.simulation.setup import Setup

OPTIMIZERS = {"sgd": "SGD", "adamw": "AdamW"}

_COMMENTS = {
    "model": "The model that was planned. Yours must match it.",
    "layers": "Stage s runs LAYERS[PARTS[s]:PARTS[s + 1]].",
    "reads": "What a layer reads, unless that is just the layer before it.",
    "gives": "The results of each layer that has several.",
    "tied": "The layers of each entry share weights.",
    "windows": "By block, how many keys a query sees, unless that is all before it.",
    "block_parts": "In a block: what takes the whole input, and what is split in each way.",
    "world_size": "Ranks are in the order tensor, data, pipeline.",
    "lr": "The learning rate, or None if it is yours to give.",
    "module": "For PlannedModule(layers, **MODULE) and deepspeed.initialize(config=CONFIG).",
}
_USAGE = '''\
"""A training plan for {title}. Launch WORLD_SIZE ranks, join them in a process group, and run:

job = Job(model)
loss = job.step(*inputs, target=target)  # the batch of replica `job.replica`, on each of its ranks
"""
'''
_IMPORT = re.compile(r"^(?:import|from) .*\n", re.MULTILINE)


def runnable_graph(setup: Setup, to: str) -> Graph:
    """The graph, if it is one that the templates can run."""
    if (graph := setup.graph) is None:
        message = f"`--to {to}` needs a model. Profiled costs can go only to torch-csv."
        raise ScenarioError(message, "model.costs")
    if graph.traced and to != "torch":
        message = f"`--to {to}` cannot run a traced model. Use `--to torch`."
        raise ScenarioError(message, graph.traced.subject.key)
    if not setup.partition.is_consecutive:
        message = f"`--to {to}` cannot run stages that are not runs of consecutive layers."
        raise ScenarioError(message, "pipeline.stages")
    return graph


def shared_settings(setup: Setup) -> dict[str, Any]:
    """The constants that `templates/layers.py.in` and the model's templates read."""
    assert setup.graph
    job, parallel = setup.job, setup.job.parallel
    return {
        **_model(setup.graph, job),
        "parts": [0, *accumulate(len(stage.layers) for stage in setup.partition.stages)],
        "world_size": job.world_size,
        "tensor_parallel": parallel.tensor,
        "sequence_parallel": parallel.sequence and parallel.tensor > 1,
        "replicas": job.replicas,
        "zero": parallel.zero,
        "micro_batches": job.micro_batches,
        "micro_batch_size": job.batch.micro_batch_size,
        "seq": job.batch.seq,
        "dtype": job.model.dtype and FORMATS[job.model.dtype].numpy_name,
        "attention": job.runtime.attention,
        **_training(setup.graph, job),
    }


def script(title: str, settings: Mapping[str, Any], templates: Sequence[str]) -> str:
    """`templates` are the framework's own. Their imports move to the top."""
    if "frozen_weights" in settings:
        of_model = ["traced_layers"]
    else:
        of_model = ["transformer" if "submodules" in settings else "named_layers"]
    of_model += ["tensor_parallel"] * (settings["tensor_parallel"] > 1)
    folder = files(__package__) / "templates"
    texts = [(folder / f"{name}.py.in").read_text() for name in (*templates, "layers", *of_model)]
    imports = {line for text in texts for line in _IMPORT.findall(text)}
    head = [
        _USAGE.format(title=title),
        "".join(sorted(imports, key=lambda line: (line.startswith("from"), line))),
        "".join(_constant(key, value) for key, value in settings.items()).lstrip(),
    ]
    code = [_IMPORT.sub("", text).strip() + "\n" for text in texts]
    return "\n\n".join(["\n".join(head), *code])


def submodule_of(graph: Graph, layer: Layer) -> str:
    """A transformer's layers go by their names in transformers, and others by their own."""
    return graph.family.module_path(layer.name) if graph.family else layer.name


def _constant(key: str, value: Any) -> str:
    comment = f"\n# {_COMMENTS[key]}\n" if key in _COMMENTS else ""
    start = f"{key.upper()} = "
    literal = pformat(value, width=100 - len(start), compact=True, sort_dicts=False)
    return comment + start + literal.replace("\n", "\n" + " " * len(start)) + "\n"


def _model(graph: Graph, job: Job) -> dict[str, Any]:
    names = [layer.name for layer in graph.layers]
    read = {name for layer in graph.layers for name in layer.inputs}
    reads = {
        layer.name: list(layer.inputs)
        for before, layer in zip([None, *names], graph.layers, strict=False)
        if layer.inputs != (before,)
    }
    settings = {
        "model": _description(graph, job),
        "parameters": graph.parameters,
        "layers": names,
        "inputs": [name for name in graph.inputs if name in read],
        "outputs": [graph.losses[0].inputs[0]] if job.trains else list(graph.outputs),
        "reads": reads,
        "gives": {each.name: list(each.outputs) for each in graph.layers if each.outputs[1:]},
        "tied": _ties(graph),
        "frozen": {each.name: found for each in graph.layers if (found := _frozen(graph, each))},
    }
    if graph.traced:
        parameters = graph.traced.subject.parameters
        untrained = [name for name in parameters if name not in graph.needs_gradient]
        settings |= {"frozen": {}, "frozen_weights": untrained if job.trains else []}
        settings["inputs"] = list(graph.traced.subject.inputs)
    if graph.family:
        settings["submodules"] = [*map(graph.family.module_path, ("block", "norm", "head"))]
        settings["table"] = graph.family.parameter_name("embed.weight").removesuffix(".weight")
        settings["windows"] = _windows(graph, job.batch.seq or 0)
        if job.parallel.tensor > 1:
            settings["block_parts"] = _block_parts(graph)
    return settings


def _windows(graph: Graph, seq: int) -> dict[int, int]:
    blocks = [layer for layer in graph.layers if layer.is_block]
    return {
        index: node.op.window
        for index, block in enumerate(blocks)
        for node in block.body.nodes
        if isinstance(node.op, Attention) and 0 < node.op.window < seq
    }


def _block_parts(graph: Graph) -> dict[str, list[str]]:
    """The blocks' tensor-parallel plan, by transformers' names."""
    assert graph.family
    paths = graph.family.modules["block"].children
    styles = {
        paths.get(name, name): type(style)
        for layer in graph.layers
        if layer.is_block
        for name, style in layer.body.plan.items()
    }
    columns, rows = ([x for x in styles if styles[x] is kind] for kind in (Colwise, Rowwise))
    entries = list(dict.fromkeys(path.rpartition(".")[0] for path in columns))
    return {"entries": entries, "columns": columns, "rows": rows}


def _description(graph: Graph, job: Job) -> dict[str, Any]:
    model = job.model
    sizes = graph.transformer
    source = sizes.model_dump(mode="json", exclude_none=True) if sizes else {}
    keys = {"dropout"} if sizes else {model.source, "inputs", "dropout"}
    return source | model.model_dump(mode="json", include=keys, exclude_defaults=True)


def _ties(graph: Graph) -> dict[str, list[str]]:
    """One entry for each set of layers, under its first weight, as a TiedLayerSpec has one key."""
    keys: dict[tuple[str, ...], str] = {}
    for weight, users in graph.users.items():
        if len(layers := tuple(dict.fromkeys(users))) > 1:
            keys.setdefault(layers, weight)
    return {key: list(layers) for layers, key in keys.items()}


def _frozen(graph: Graph, layer: Layer) -> list[str]:
    """Patterns for the names of the frozen parameters within the layer's module."""
    weights = zip(layer.body.weights, layer.weights, strict=True)
    frozen = [local for local, name in weights if name in graph.frozen]
    if frozen and len(frozen) == len(layer.weights):
        return ["*"]
    if graph.family is None:
        return [escape(local) for local in frozen]
    names = [*map(graph.family.modules[layer.name.partition(".")[0]].parameter, frozen)]
    return [f"block.{name}" for name in names] if layer.is_block else names


def _training(graph: Graph, job: Job) -> dict[str, Any]:
    training, runtime = job.training, job.runtime
    if training is None:
        return {"loss": None, "recompute": "none", "recomputed": []}
    return {
        "loss": training.loss.op,
        "loss_scaling": runtime.loss_scaling,
        "recompute": training.recompute,
        "recomputed": [each.name for each in _recomputed(graph, training.recompute)],
        "lr": training.lr if training.states("lr") else None,
        "weight_decay": training.decay_rate,
        "decayed_weights": runtime.decayed_weights,
    }


def _recomputed(graph: Graph, recompute: str) -> Iterable[Layer]:
    """Whole layers. A transformer's selective recompute is inside its blocks."""
    if recompute == "full":
        return filter(graph.recomputes, graph.layers)
    if recompute == "selective" and graph.family is None:
        trained = filter(graph.is_trained, graph.layers)
        return [each for each in trained if any(type(n.op) is Attention for n in each.body.nodes)]
    return []
