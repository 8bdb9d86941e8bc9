"""Operators that mix samples, under which no micro-batched run can equal the whole batch.

So that this cannot hide a fault, the reference runs them on one micro-batch at a time. Their
difference from the whole batch is then measured apart.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipesim.job import Job
from pipesim.model.graph import Graph, Layer
from pipesim.model.objective import loss_of
from pipesim.numerics.data import Feed, initial_weights
from pipesim.numerics.gradients import summed
from pipesim.numerics.reference import run_reference
from pipesim.ops.base import Context, Gradients, Op, Wanted
from pipesim.ops.routing import BalancingLoss
from pipesim.ops.tensors import Array, Spec
from pipesim.parity.diagnosis.causes import Cause, Diagnosis
from pipesim.parity.diagnosis.findings import ErrorTable, Finding
from pipesim.parity.diagnosis.measures import relative_error
from pipesim.simulation.setup import Setup


@dataclass(frozen=True)
class _InParts(Op):
    """Operands: an input that is cut into parts, then weights."""

    op: Op
    starts: tuple[int, ...]
    """Of each part but the first."""

    def output(self, *operands: Spec) -> Spec:
        return self.op.output(*operands)

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        x, *weights = operands
        runs = [self.op.forward(context, part, *weights) for part in np.split(x, self.starts)]
        results, saved = zip(*runs, strict=True)
        return np.concatenate(results), saved

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        pairs = zip(np.split(gradient, self.starts), saved, strict=True)
        by_part: list[Any] = [self.op.backward(*pair, wanted) for pair in pairs]
        of_x, *of_weights = zip(*by_part, strict=True)
        sums = [None if parts[0] is None else summed(parts) for parts in of_weights]
        return [np.concatenate(of_x) if wanted[0] else None, *sums]


def _mixes(op: Op) -> bool:
    return getattr(op, "mixes_samples", False)


def _mixing_layers(graph: Graph, job: Job) -> list[Layer]:
    if not job.trains or len(job.sample_slices) == 1:
        return []
    return [layer for layer in graph.layers if any(_mixes(node.op) for node in layer.body.nodes)]


def by_micro_batch(graph: Graph, job: Job) -> Graph:
    starts, changed = tuple(job.batch.starts(job.replicas)[1:]), {}
    for layer in _mixing_layers(graph, job):
        nodes = (
            n._replace(op=_InParts(n.op, starts)) if _mixes(n.op) else n for n in layer.body.nodes
        )
        changed[layer.name] = layer._replace(body=replace(layer.body, nodes=tuple(nodes)))
    graph = _balanced_by_micro_batch(graph, job)
    layers = tuple(changed.get(layer.name, layer) for layer in graph.layers)
    return replace(graph, layers=layers) if changed else graph


def _balanced_by_micro_batch(graph: Graph, job: Job) -> Graph:
    """A balancing loss is defined for each micro-batch, so it is told where those start."""
    if not (graph.losses and isinstance(op := loss_of(last := graph.losses[-1]), BalancingLoss)):
        return graph
    starts = tuple(job.batch.starts(job.replicas))
    node = last.body.nodes[0]._replace(op=replace(op, micro_batch_starts=starts))
    told = last._replace(body=replace(last.body, nodes=(node,)))
    return replace(graph, losses=(*graph.losses[:-1], told))


def inherent_difference(
    setup: Setup, precision: np.dtype[Any], table: ErrorTable
) -> Finding | None:
    job, graph = setup.job, setup.graph
    assert graph
    if not (layers := _mixing_layers(graph, job)):
        return None
    name, context = layers[0].name, Context(True, job.seed)
    weights = initial_weights(graph, job.seed, precision)
    batch = Feed(job, graph, precision).batch(0)
    whole, in_parts = (
        run_reference(each, weights, batch, context, [name]).outputs
        for each in (graph, by_micro_batch(graph, job))
    )
    error, at_output = (relative_error(in_parts[n], whole[n]) for n in (name, graph.outputs[0]))
    device = next(stage.devices[0] for stage in setup.partition.stages if layers[0] in stage.layers)
    table.step = 0
    divergence = table.record("activations", name, device, error)
    evidence = (
        f"With statistics over {job.batch.micro_batch_size} samples, {name} is {error:.1%} "
        f"from the whole batch's result, and the output {at_output:.1%}. Against a reference that "
        "normalises each micro-batch alone, nothing differs."
    )
    return Finding(divergence, Diagnosis(Cause.BATCH_NORM, evidence)) if divergence else None
