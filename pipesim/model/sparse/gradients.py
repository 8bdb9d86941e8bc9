"""Which tables have a row-sparse gradient, and how many rows a step gives it."""

from collections import Counter
from collections.abc import Iterator

from pipesim.job import Job
from pipesim.model.graph import Graph, Layer, bindings


def touched_rows(graph: Graph, job: Job) -> dict[str, int]:
    """At most, over all replicas.

    A table is left out if that is all of its rows, or if it has another use, such as a tied head.
    """
    one_of_each = {each.body: each for each in graph.layers}.values()
    if not (graph.losses and any(any(_sparse_uses(graph, layer)) for layer in one_of_each)):
        return {}
    rows, uses = Counter[str](), Counter[str]()
    variants = [*map(graph.for_micro_batch, range(len(graph.uneven_inputs)))] or [graph]
    for variant in variants:
        for layer in variant.layers:
            for name, count in _sparse_uses(variant, layer):
                rows[name] += count
                uses[name] += 1
    repeats = job.replicas * (1 if graph.uneven_inputs else job.micro_batches)
    return {
        name: repeats * rows[name]
        for name, count in uses.items()
        if count == len(variants) * len(graph.users[name])
        and repeats * rows[name] < graph.weights[name].spec.shape[0]
    }


def _sparse_uses(graph: Graph, layer: Layer) -> Iterator[tuple[str, int]]:
    """Each table that the layer gives a row-sparse gradient, and for how many rows."""
    specs = graph.specs_inside(layer)
    for _, op, operands in layer.body.nodes:
        if (count := op.sparse_gradient_rows([specs[name] for name in operands])) is not None:
            yield dict(bindings(layer))[operands[1]], count
