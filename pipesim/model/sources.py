"""From a scenario to its graph, whichever source it names."""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from pipesim.errors import ScenarioError, require_extra
from pipesim.model import transformer
from pipesim.model.families import FAMILIES
from pipesim.model.freezing import frozen_weights
from pipesim.model.graph import Graph
from pipesim.model.importers import hub
from pipesim.scenario import Scenario

# Each of these modules has `build(scenario) -> Graph`, and is imported only when it is named.
_MODULES = {
    "layers": "pipesim.model.layers",
    "onnx": "pipesim.model.importers.onnx.source",
    "recsys": "pipesim.model.sparse.recsys",
}


def build_graph(scenario: Scenario) -> Graph:
    model = scenario.model
    if _is_traced(scenario):
        _check_traceable(scenario)
        from pipesim.model.tracing import source

        graph = source.build(scenario)
    elif model.transformer or model.huggingface is not None:
        graph = _transformer(scenario)
    else:
        graph = import_module(_MODULES[model.source]).build(scenario)
    if model.lora:
        from pipesim.model.lora import with_lora

        graph = with_lora(graph, model.lora)
    if (find_files := _weight_files(scenario, graph)) and not graph.traced:
        from pipesim.model.importers.checkpoint import Checkpoint

        graph = replace(graph, stored=Checkpoint(graph, find_files))
    if model.frozen:
        graph = replace(graph, frozen=frozen_weights(graph, model.frozen))
    graph.check()
    _check_trainable(graph)
    return graph


def _is_traced(scenario: Scenario) -> bool:
    model = scenario.model
    if model.huggingface is None:
        return model.module is not None
    from pipesim.model.importers import huggingface

    config = hub.read_config(model.huggingface)
    if model.trace or not huggingface.has_family(config):
        _check_traceable_config(config)
        return True
    if model.inputs:
        message = "describes a traced model. Remove it, or set `model.trace: true`."
        raise ScenarioError(message, "model.inputs")
    return False


def _check_traceable_config(config: dict[str, Any]) -> None:
    advice = "Build the model yourself, and give it as `model.module`."
    if config.get("auto_map"):
        message = "the config has code of its own (auto_map), which is never run."
        raise ScenarioError(f"{message} {advice}", hub.KEY)
    if not isinstance(model_type := config.get("model_type"), str):
        raise ScenarioError(f"the config has no model_type. {advice}", hub.KEY)
    for package in ("torch", "transformers"):
        require_extra(package, "torch", f"Tracing the model_type {model_type!r:.40}")


def _check_traceable(scenario: Scenario) -> None:
    """Refuses what only a family can do, before torch takes seconds to import."""
    for axis in ("tensor", "context", "expert", "expert_tensor"):
        if getattr(scenario.parallel, axis) > 1:
            message = f"a traced model cannot use {axis.replace('_', ' ')} parallelism."
            raise ScenarioError(
                f"{message} Set it to 1, and use pipeline or data.", f"parallel.{axis}"
            )
    for key, is_asked in (
        ("training.mtp_layers", scenario.training and scenario.training.mtp_layers),
        ("parallel.sequence", scenario.parallel.sequence),
    ):
        if is_asked:
            raise ScenarioError("needs a family, but this model is traced. Remove it.", key)
    if scenario.model.lora:
        message = "cannot adapt a traced model. Add the adapters to the module, as PEFT does."
        raise ScenarioError(message, "model.lora")


def _transformer(scenario: Scenario) -> Graph:
    model, seq = scenario.model, scenario.batch.seq
    sizes, dtype = model.transformer, "fp32"
    warnings: tuple[str, ...] = ()
    if sizes is None:
        from pipesim.model.importers import huggingface

        config = huggingface.read(model.huggingface or {})
        config.check_agrees(scenario)
        sizes, dtype, warnings = config.sizes, config.dtype, config.warnings
    if seq is None:
        raise ScenarioError(
            "a transformer needs a sequence length, such as seq: 1024.", "batch.seq"
        )
    try:
        completed = FAMILIES[sizes.family].completed(sizes, seq, f"model.{model.source}")
        graph = transformer.build(completed, scenario, model.dtype or dtype)
    except ScenarioError as error:
        if model.transformer:
            raise
        raise huggingface.in_config_terms(error, sizes.family) from None
    return replace(graph, warnings=warnings)


def _weight_files(scenario: Scenario, graph: Graph) -> Callable[[], list[Path]] | None:
    weights, source = scenario.model.weights, scenario.model.huggingface
    if weights in (None, "random") or (weights == "pretrained" and graph.stored):
        return None
    if weights == "pretrained":
        if not isinstance(source, str):
            message = "`pretrained` needs `model.huggingface` to be a hub id or a folder."
            raise ScenarioError(f"{message} Give a safetensors path instead.", "model.weights")
        return lambda: hub.weight_files(source)
    path = Path(str(weights))
    if not path.exists():
        message = f"{path} does not exist. Give `random`, `pretrained` or a safetensors path."
        raise ScenarioError(message, "model.weights")
    return lambda: checkpoint_files(path)


def checkpoint_files(path: Path) -> list[Path]:
    """`path` is a safetensors file, an index of shards, or a folder with either."""
    if path.is_dir():
        return hub.weight_files(str(path))
    return hub.shard_files(str(path), path) if path.suffix == ".json" else [path]


def _check_trainable(graph: Graph) -> None:
    if graph.losses and not any(loss.name in graph.needs_gradient for loss in graph.losses):
        raise ScenarioError("the loss depends on no weight that can train.", "training")
    trained = {each.body: each for each in graph.layers if graph.is_trained(each)}
    for body, each in trained.items():
        needs_gradient = graph.gradients_inside(each)
        for node in body.nodes:
            if node.name in needs_gradient and not node.op.differentiable:
                message = f"{node.op.name} in {each.name!r} is forward-only. Remove `training`."
                raise ScenarioError(message, "training")
