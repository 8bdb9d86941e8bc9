"""What `verify` does differently for a traced module. Torch is imported only once there is one."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.model.graph import Graph, Layer
from pipesim.model.importers import hub
from pipesim.numerics.data import Feed, initial_weights
from pipesim.ops.tensors import Array
from pipesim.parity.diagnosis.causes import Cause, Diagnosis
from pipesim.parity.diagnosis.findings import ErrorTable, Finding
from pipesim.parity.diagnosis.measures import ratio, relative_error
from pipesim.parity.result import Parity
from pipesim.partition.stages import Partition
from pipesim.scenario.model import Model
from pipesim.simulation.setup import Setup

_SAME_LOSS = 1e-4
"""Well above the rounding of a sum in fp32."""
_NOTHING_ELSE = "Against the module on each micro-batch alone, nothing differs."


def small_model(model: Model) -> tuple[dict[str, Any], int]:
    """The changes that shrink a Hugging Face model, and the length of its sequences."""
    from pipesim.model.tracing.shrinking import SEQ, shrunken

    assert model.huggingface is not None
    inputs = model.inputs or {}
    short = {
        name: each.model_copy(update={"shape": [min(size, SEQ) for size in each.shape]})
        for name, each in inputs.items()
    }
    are_tokens = inputs and all(each.dtype != "float" for each in inputs.values())
    config = shrunken(hub.read_config(model.huggingface))
    return {"huggingface": config, "trace": True, "inputs": short if are_tokens else None}, SEQ


def same_stages(partition: Partition, small: Graph) -> list[list[Layer]]:
    """The miniature's layers by stage. One that the original lacks stays with the one before."""
    stage_of = {x.name: n for n, stage in enumerate(partition.stages) for x in stage.layers}
    groups: list[list[Layer]] = [[] for _ in partition.stages]
    stage = 0
    for layer in small.layers:
        groups[stage := stage_of.get(layer.name, stage)].append(layer)
    return groups


def in_own_names(result: Parity, graph: Graph) -> None:
    """Outputs as the module calls them, and weights without the buffers."""
    assert graph.traced
    outputs, parameters = graph.traced.assembly.outputs, graph.traced.subject.parameters
    result.outputs = {n: result.outputs[own] for n, own in outputs.items() if own in result.outputs}
    result.weights = {
        name: value.reshape(graph.weights[name].spec.shape)
        for name, value in result.weights.items()
        if name in parameters
    }


def mixed_samples(setup: Setup, precision: np.dtype[Any], table: ErrorTable) -> Finding | None:
    """The reference takes one micro-batch at a time. This holds it against the whole batch."""
    from pipesim.model.tracing.reference import run_module

    job, graph = setup.job, setup.graph
    assert graph
    feed, size = Feed(job, graph, precision), job.batch.micro_batch_size
    assert graph.traced
    if feed.samples == size or graph.traced.trace.draws_on_host:  # a larger batch draws otherwise
        return None
    weights, batch = initial_weights(graph, job.seed, precision), feed.batch(0)
    try:
        whole, whole_loss, _ = run_module(graph, weights, batch, None, feed.samples)
    except ScenarioError:  # its code is written for one batch size
        return None
    parts, loss, _ = run_module(graph, weights, batch, None, size)
    compared = [name for name in graph.outputs if _is_by_sample(whole[name], parts[name])]
    errors = {name: relative_error(parts[name], whole[name]) for name in compared}
    differs = any(error > table.tolerance for error in errors.values())
    if precision != np.float64 and not _first_batch_norm(graph) and differs:
        # Rounding differs with the batch size, and can make a router choose another expert.
        return mixed_samples(setup, np.dtype(np.float64), table)
    table.step = 0
    if finding := _on_outputs(setup, errors, table):
        return finding
    if loss is None or whole_loss is None:
        return None
    error = ratio(abs(loss - whole_loss), abs(whole_loss))
    if not (divergence := table.record("loss", "loss", None, error)):
        return None
    evidence = (
        f"The mean of the module's own loss over micro-batches is {loss:.6g}, but on the whole "
        f"batch it is {whole_loss:.6g}."
    )
    if math.isclose(whole_loss, loss * feed.samples / size, rel_tol=_SAME_LOSS):
        cause = Cause.GRADIENT_SCALED
        evidence += " It is a sum, and each is divided as if it were a mean."
    elif _first_batch_norm(graph):
        cause = Cause.BATCH_NORM
    elif _is_mean(graph, weights, batch, feed.samples, whole_loss):
        cause = Cause.MEAN_OF_MEANS
    else:
        cause = Cause.SAMPLES_INTERACT
    return Finding(divergence, Diagnosis(cause, f"{evidence} {_NOTHING_ELSE}"))


def _on_outputs(setup: Setup, errors: Mapping[str, float], table: ErrorTable) -> Finding | None:
    """`errors` are those of the micro-batches' outputs against the whole batch's."""
    graph = setup.graph
    assert graph
    batch_norm = _first_batch_norm(graph)
    for name, error in errors.items():
        layer = batch_norm or graph.producers[name]
        device = next(each.devices[0] for each in setup.partition.stages if layer in each.layers)
        if divergence := table.record("activations", layer.name, device, error):
            evidence = (
                "A sample's result depends on the others in its micro-batch of "
                f"{setup.job.batch.micro_batch_size}: the output is {error:.1%} from the whole "
                f"batch's. {_NOTHING_ELSE}"
            )
            cause = Cause.BATCH_NORM if batch_norm else Cause.SAMPLES_INTERACT
            return Finding(divergence, Diagnosis(cause, evidence))
    return None


def _is_mean(
    graph: Graph, weights: Mapping[str, Array], batch: Mapping[str, Array], size: int, loss: float
) -> bool:
    """However a mean weighs its samples, it stays the same with each of them taken twice."""
    from pipesim.model.tracing.reference import run_module

    twice = {name: np.concatenate([rows, rows]) for name, rows in batch.items()}
    _, again, _ = run_module(graph, weights, twice, None, 2 * size)
    return again is not None and math.isclose(loss, again, rel_tol=_SAME_LOSS)


def _is_by_sample(whole: Array, parts: Array) -> bool:
    return whole.shape == parts.shape and whole.dtype.kind == "f"


def _first_batch_norm(graph: Graph) -> Layer | None:
    normalising = (x for x in graph.layers for node in x.body.nodes if node.op.name == "batch_norm")
    return next(normalising, None)
