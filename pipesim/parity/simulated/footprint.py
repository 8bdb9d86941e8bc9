"""What a verification will take, worked out before any tensor is made."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pipesim.model.graph import Graph, bindings
from pipesim.model.sparse.gradients import touched_rows
from pipesim.numerics.device import sharded_graph
from pipesim.numerics.optimizers import updates_only_touched_rows
from pipesim.parallel.mesh import Mesh
from pipesim.simulation.setup import Setup

SMALL_PARAMETERS = 2e6
"""Up to so many, fp64 costs next to nothing."""
_ALWAYS_THERE_BYTES = 128 * 2**20
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Footprint(NamedTuple):
    flops: float
    operator_calls: int
    """In the pipelined run. With small tensors, these set the time."""
    memory_bytes: int
    """At the peak, in fp32. It errs on the high side."""


def tables(graph: Graph) -> list[str]:
    """The weights that are only ever read through indices or a sparse tensor."""
    is_table: dict[str, bool] = {}
    for layer in graph.layers:
        specs, names = graph.specs_inside(layer), dict(bindings(layer))
        for node in layer.body.nodes:
            others = [specs[name] for name in node.operands if name not in layer.body.weights]
            selects = any(not spec.is_float or spec.nonzeros is not None for spec in others)
            for name in node.operands:
                if name in layer.body.weights:
                    is_table[names[name]] = selects and is_table.get(names[name], True)
    matrices = (name for name in is_table if len(graph.weights[name].spec.shape) > 1)
    return [name for name in matrices if is_table[name] and name not in graph.expert_weights]


def footprint(setup: Setup) -> Footprint:
    job, graph, training = setup.job, setup.graph, setup.job.training
    assert graph
    flops, activation_bytes = _one_micro_batch(graph, keeps_all=training is not None)
    micro_batches = job.step_micro_batches * job.replicas
    passes = 3 * training.steps if training else 1
    # The batch, a second one that probes it, and what it takes to draw them.
    activation_bytes += 4 * sum(each.spec.size_bytes for each in graph.inputs.values())
    local, ranks = sharded_graph(setup).local, Mesh.of(job.parallel).model_size
    operators = ranks * sum(len(layer.body.nodes) for layer in local.all_layers)
    if ranks > 1:  # each rank has its own copy of the activations that are not sharded
        on_ranks_bytes = ranks * _one_micro_batch(local, keeps_all=training is not None)[1]
        activation_bytes = max(activation_bytes, on_ranks_bytes)
    return Footprint(
        flops=2 * passes * micro_batches * flops,
        operator_calls=passes * micro_batches * operators,
        memory_bytes=_weight_bytes(setup, graph, ranks > 1) + micro_batches * activation_bytes,
    )


def _one_micro_batch(graph: Graph, keeps_all: bool) -> tuple[float, int]:
    """FLOPs of the forward pass, and the bytes of activations that the reference holds."""
    flops, inside_bytes, output_bytes = 0.0, [], 0
    for layer in graph.all_layers:
        specs, values = graph.specs_inside(layer), 0
        for name, op, operands in layer.body.nodes:
            for kernel in op.kernels([specs[each] for each in operands], specs[name]):
                flops += kernel.flops
                if kernel.kind == "attention":  # NumPy stores the scores that a GPU would not
                    batch, heads, seq, _ = kernel.shape
                    values += batch * heads * seq * seq
            values += specs[name].nonzeros or specs[name].elements
        inside_bytes.append(4 * values)
        outputs = [graph.specs[name] for name in layer.outputs]
        output_bytes += 4 * sum(each.nonzeros or each.elements for each in outputs)
    kept_bytes = 2 * sum(inside_bytes) if keeps_all else output_bytes
    return flops, kept_bytes + 2 * max(inside_bytes)


def _weight_bytes(setup: Setup, graph: Graph, has_shards: bool) -> int:
    training, replicas = setup.job.training, setup.job.weight_replicas
    keeps_state = training is not None and training.optimizer == "adamw"
    updated_in_place = tables(graph) if training and updates_only_touched_rows(training) else []
    total_bytes = 0
    seen: set[str] = set()
    for name in (name for held in setup.partition.weights_on for name in held):
        spec = graph.weights[name].spec
        size_bytes = 4 * spec.elements if spec.is_float else spec.size_bytes
        arrays = replicas if training else 1
        if name in graph.needs_gradient and name not in updated_in_place:
            each = 4 if keeps_state else 2  # the weight, its gradient and Adam's two moments
            arrays = each * (replicas + (name not in seen))
        total_bytes += (arrays + has_shards) * size_bytes  # a shard is a copy of the reference's
        seen.add(name)
    return total_bytes + _table_gradient_bytes(setup, graph, updated_in_place)


def _table_gradient_bytes(setup: Setup, graph: Graph, updated_in_place: list[str]) -> int:
    """A table can be most of the model, so the temporaries of the largest count too."""
    rows, kept_bytes, largest_bytes = touched_rows(graph, setup.job), 0, 0
    for name in graph.needs_gradient.intersection(tables(graph)):
        spec = graph.weights[name].spec
        size_bytes = 4 * spec.elements
        if name in updated_in_place:  # each run's gradient, and the rows as they were
            size_bytes = size_bytes * rows.get(name, spec.shape[0]) // spec.shape[0]
            kept_bytes += (2 + setup.job.weight_replicas) * size_bytes
        largest_bytes = max(largest_bytes, size_bytes)
    return kept_bytes + 2 * largest_bytes


def has_room(size_bytes: int) -> bool:
    return size_bytes <= _ALWAYS_THERE_BYTES or size_bytes <= available_bytes()


def available_bytes() -> int:
    """The least of what the machine, the container and the address-space limit leave."""
    import psutil  # type: ignore[import-untyped, unused-ignore]

    process = psutil.Process()
    used = process.memory_info()
    room: list[int] = [psutil.virtual_memory().available]
    with suppress(OSError, ValueError):  # no container, or "max"
        room.append(int(_CGROUP_LIMIT.read_text()) - used.rss)
    if hasattr(psutil, "RLIMIT_AS") and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        room.append(limit - used.vms)
    return min(room)
