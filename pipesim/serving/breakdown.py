"""Where a decode step's time goes, operator by operator."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from pipesim.cost.breakdown import OpEstimate
from pipesim.serving.deployment import Deployment
from pipesim.serving.history import History

_Row = tuple[str, str, tuple[float, float, float, float]]
"""A name, an operator, and its count, time, FLOPs and bytes."""


def by_op(deployment: Deployment, history: History | None) -> list[OpEstimate]:
    """Of the run's mean batch of decodes, through all stages. Longest first."""
    if history is None or not (decode := history.mean_decode())[0]:
        return []
    sums: defaultdict[tuple[str, str], np.ndarray] = defaultdict(lambda: np.zeros(4))
    for name, op, figures in _rows(deployment, round(decode[0]), *map(round, decode[1:])):
        sums[name, op] += figures
    whole_s = sum(each[1] for each in sums.values())
    rows = [
        OpEstimate(*key, round(count), time_s, time_s / whole_s, time_s, 0.0, 0.0, flops, moved)
        for key, (count, time_s, flops, moved) in ((k, v.tolist()) for k, v in sums.items())
        if time_s
    ]
    return sorted(rows, key=lambda row: -row.time_s)


def _rows(deployment: Deployment, requests: int, keys: int, local_keys: int) -> Iterator[_Row]:
    times = deployment.times
    for stage in times.stages:
        head = {times.head: times.heads} if stage is times.stages[-1] else {}
        for layer, count in {**stage.layers, **head}.items():
            owner = "block" if layer.layer.is_block else layer.layer.name
            named = [
                (f"{owner}.{n}", op.name, kernel) for n, op, kernel in layer.for_tokens(requests)
            ]
            if layer is times.head:
                named += [("sampling", "sampling", each) for each in layer.for_sampling(requests)]
            kernels_s = stage.timer.each_s([kernel for *_, kernel in named])
            for (name, op, kernel), time_s in zip(named, kernels_s, strict=True):
                figures = (count * time_s, count * kernel.flops, count * kernel.moved_bytes)
                yield name, op, (count, *figures)
            if layer.attention:
                seen = count * (local_keys if layer.window else keys)
                one = layer.for_keys(1)
                figures = (
                    seen * stage.timer.key_s(layer),
                    seen * one.flops,
                    seen * one.moved_bytes,
                )
                yield "block.attention.cache", "attention", (count, *figures)
    yield "host", "host", (1, times.host.trip_s(requests), 0, 0)
