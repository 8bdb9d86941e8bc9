"""Where a micro-batch's time goes, operator by operator, and the FLOPs that count for MFU."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from pipesim.cost.layers import LayerCosts
from pipesim.cost.stages import StageCosts
from pipesim.cost.timing import OpCost, summed
from pipesim.cost.totals import streaming_s
from pipesim.model.graph import Graph, Layer


@dataclass(frozen=True)
class OpEstimate:
    """One operator on one tensor-parallel rank, summed over all stages for one micro-batch."""

    name: str
    op: str
    count: int
    time_s: float
    share: float
    forward_s: float
    input_grad_s: float
    weight_grad_s: float
    flops: float
    moved_bytes: float


def by_op(costs: StageCosts) -> list[OpEstimate]:
    """Longest first. Each pass's times add up to those of the stages."""
    sums: defaultdict[tuple[str, str], np.ndarray] = defaultdict(lambda: np.zeros(6))
    variants = costs.layers.by_micro_batch or [costs.layers]
    for index, stage in enumerate(costs.partition.stages):
        pp_rank = stage.devices[0]
        for variant, total in zip(variants, costs.totals(index, pp_rank), strict=True):
            ops = list(_stage_ops(variant, stage.all_layers, pp_rank))
            waits_s = np.subtract(total.times_s, summed(op.times_s for op in ops))
            if waits_s.max() > 1e-9 * sum(total[:3]):
                ops.append(OpCost("waiting for launches", "host", tuple(waits_s.clip(min=0))))
            for op in ops:
                sums[op.name, op.op] += (1, *op.times_s, op.flops, op.moved_bytes)
    means = {key: (each / len(variants)).tolist() for key, each in sums.items()}
    whole_s = sum(sum(each[1:4]) for each in means.values())
    rows = [
        OpEstimate(*key, round(count), sum(rest[:3]), whole_s and sum(rest[:3]) / whole_s, *rest)
        for key, (count, *rest) in means.items()
    ]
    return sorted(rows, key=lambda row: -row.time_s)


def _stage_ops(costs: LayerCosts, layers: tuple[Layer, ...], pp_rank: int) -> Iterator[OpCost]:
    for layer in layers:
        ops = costs.of(layer, pp_rank).ops
        for op in ops:
            if any(op.times_s):
                owner = "block" if layer.is_block else layer.name
                yield op._replace(name=f"{owner}.{op.name}" if len(ops) > 1 else owner)
    if stream_s := streaming_s(costs, layers, pp_rank):
        yield OpCost("host streams", "host", (stream_s, 0.0, 0.0))


def model_flops(costs: LayerCosts) -> float:
    """Of one micro-batch through the whole model, with no recomputation and no padding."""
    counts = Counter(costs.by_micro_batch or [costs])
    return fmean([_graph_flops(each.graph) for each in counts], list(counts.values()))


def _graph_flops(graph: Graph) -> float:
    alike = {layer: graph.likeness(layer) for layer in graph.all_layers}
    counts, examples = Counter(alike.values()), {key: layer for layer, key in alike.items()}
    return sum(count * _layer_flops(graph, examples[key]) for key, count in counts.items())


def _layer_flops(graph: Graph, layer: Layer) -> float:
    specs, trained = graph.specs_inside(layer), graph.gradients_inside(layer)
    kernels = []
    for name, op, names in layer.body.nodes:
        operands, wanted = [specs[each] for each in names], [each in trained for each in names]
        kernels += op.kernels(operands, specs[name])
        kernels += op.gradient_kernels(operands, specs[name], wanted) if any(wanted) else []
    return sum(kernel.flops for kernel in kernels)
