"""Which tables have a row-sparse gradient, and how many rows a step gives it."""

from collections import Counter

from pipesim.job import Job
from pipesim.model.graph import Graph, bindings


def touched_rows(graph: Graph, job: Job) -> dict[str, int]:
    """At most, over all replicas.

    A table is left out if that is all of its rows, or if it has another use, such as a tied head.
    """
    if not (graph.losses and graph.has_sparse_gradients):
        return {}
    rows, uses = Counter[str](), Counter[str]()
    variants = [*map(graph.for_micro_batch, range(len(graph.uneven_inputs)))] or [graph]
    for variant in variants:
        for layer in variant.layers:
            specs, names = variant.specs_inside(layer), dict(bindings(layer))
            for _, op, operands in layer.body.nodes:
                if (count := op.sparse_gradient_rows([specs[n] for n in operands])) is not None:
                    rows[names[operands[1]]] += count
                    uses[names[operands[1]]] += 1
    repeats = job.replicas * (1 if graph.uneven_inputs else job.step_micro_batches)
    return {
        name: repeats * rows[name]
        for name, count in uses.items()
        if count == len(variants) * len(graph.users[name])
        and repeats * rows[name] < graph.weights[name].spec.shape[0]
    }
