"""Each stage's times, the transfers, and the time outside the pipeline."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, median, median_low
from typing import Any, NamedTuple

import numpy as np

from pipesim.importing.traces.passes import Pass, TracedRank, TracedStep
from pipesim.importing.traces.pipelines import TracedOrder
from pipesim.schedule.actions import Action, Kind

_SLOW = 1.1
"""A rank whose operators take this many times as long as its peers' is slow, and not just noisy."""
_IDLE_SHARE = 0.1
"""A gap of this share of the pass that follows is a wait for its input."""


class _Handover(NamedTuple):
    """How a pass got its input from the pass before it."""

    step: int
    source: int
    """The device that computed its input."""
    target: int
    lag_s: float
    """Since its input was ready. The two ends are on different clocks."""
    gap_s: float
    """Since the device's own previous pass."""
    has_waited: bool
    follows_send: bool


def measured_costs(steps: list[list[TracedStep]], order: TracedOrder) -> dict[str, Any]:
    """`model.costs`, from each step's devices. Each figure is a median over the steps."""
    handovers = [each for i, step in enumerate(steps) for each in _handovers(i, step, order)]
    transfer_s, offsets_s = _clocks(handovers, len(order.rows))
    by_step = [_passes_s(step, order) | _outside_s(step, order, offsets_s) for step in steps]
    costs = {key: np.median([each[key] for each in by_step], axis=0).tolist() for key in by_step[0]}
    # Other devices may wait for the busiest to take their tensors, which is no cost of sending.
    busiest = int(np.argmax([sum(each.duration_s for each in own.passes) for own in steps[0]]))
    stalls_s = defaultdict(list)
    for each in handovers:
        lag_s = each.lag_s - offsets_s[each.target] + offsets_s[each.source]
        if each.target == busiest and each.follows_send and lag_s >= each.gap_s + transfer_s:
            stalls_s[each.step].append(each.gap_s)
    return costs | {"transfer": transfer_s, "send": _median(map(fmean, stalls_s.values()))}


def _median(values: Iterable[float]) -> float:
    return median(list(values) or [0.0])


def _labelled(step: TracedStep, row: list[Action]) -> Iterator[tuple[int, Action, Pass]]:
    """Each pass with its round and its action."""
    return ((i // len(row), row[i % len(row)], each) for i, each in enumerate(step.passes))


def _passes_s(devices: list[TracedStep], order: TracedOrder) -> dict[str, Any]:
    times_s: dict[tuple[int, Kind], list[float]] = defaultdict(list)
    for step, row in zip(devices, order.rows, strict=True):
        for _, action, each in _labelled(step, row):
            times_s[action.stage, action.kind].append(each.duration_s)
    times_s[0, Kind.F][0] -= _preamble_s(devices[0], order)
    stages, batches = range(len(order.placement)), order.micro_batches * order.rounds
    forward_s, full_s, input_s, weight_s = (
        np.array([sum(times_s[stage, kind]) / batches for stage in stages])
        for kind in (Kind.F, Kind.B, Kind.I, Kind.W)
    )
    if not (full_s + input_s + weight_s).any():
        return {"forward": forward_s}
    # A full backward is divided as the stage's split ones are, or else in halves.
    split_s = input_s + weight_s
    share = np.divide(input_s, split_s, out=np.full(len(stages), 0.5), where=split_s > 0)
    return {
        "forward": forward_s,
        "input_grad": input_s + full_s * share,
        "weight_grad": weight_s + full_s * (1 - share),
    }


def _preamble_s(first: TracedStep, order: TracedOrder) -> float:
    """Without annotations, nothing parts the step's first pass from the operators before it."""
    own, *later = (
        each
        for _, action, each in _labelled(first, order.rows[0])
        if (action.stage, action.kind) == (order.rows[0][0].stage, Kind.F)
    )
    if own.micro_batch is not None or not later:
        return 0.0
    return max(0.0, own.duration_s - max(each.duration_s for each in later))


def _sent_s(passes: list[Pass]) -> list[float]:
    """When each pass's output could leave. Of a pair of passes, as DualPipeV has them, the first
    sends only once the second is done."""
    times_s = [each.end_s for each in passes]
    for index in reversed(range(len(passes) - 1)):
        if not passes[index + 1].posts:
            times_s[index] = times_s[index + 1]
    return times_s


def _handovers(index: int, devices: list[TracedStep], order: TracedOrder) -> Iterator[_Handover]:
    placement = order.placement
    rows = [list(_labelled(*pair)) for pair in zip(devices, order.rows, strict=True)]
    ends_s = {
        (round_, action.stage, action.kind is Kind.F, action.micro_batch): (each.end_s, sent_s)
        for step, row in zip(devices, rows, strict=True)
        for (round_, action, each), sent_s in zip(row, _sent_s(step.passes), strict=True)
        if action.kind is not Kind.W
    }
    for device, row in enumerate(rows):
        free_s, has_sent = -np.inf, False
        for round_, (stage, kind, batch), each in row:
            onward = 1 if kind is Kind.F else -1
            input_s = ends_s.get((round_, stage - onward, kind is Kind.F, batch))
            gap_s = each.start_s - free_s
            if input_s and kind is not Kind.W and each.duration_s:
                source, (computed_s, sent_s) = placement[stage - onward], input_s
                lag_s = each.start_s - (computed_s if source == device else sent_s)
                has_waited = gap_s > _IDLE_SHARE * each.duration_s
                yield _Handover(index, source, device, lag_s, gap_s, has_waited, has_sent)
            has_next = kind is not Kind.W and 0 <= stage + onward < len(placement)
            free_s, has_sent = each.end_s, has_next and placement[stage + onward] != device


def _clocks(handovers: list[_Handover], devices: int) -> tuple[float, list[float]]:
    """The time of a transfer, and how far each device's clock is ahead of the first's.

    As in NTP: the least lag one way is the transfer plus the offset, and back it is the transfer
    less the offset. That holds where both devices have waited for the other.
    """
    least: dict[tuple[int, int], dict[int, _Handover]] = defaultdict(dict)
    for each in sorted(handovers, key=lambda each: -each.lag_s):
        least[each.source, each.target][each.step] = each
    waited = {(each.source, each.target) for each in handovers if each.has_waited}
    lags_s = {hop: _median(each.lag_s for each in own.values()) for hop, own in least.items()}
    hops = [(device, device + 1) for device in range(devices - 1)]
    trips_s = {hop: lags_s.get(hop, 0.0) + lags_s.get(hop[::-1], np.inf) for hop in hops}
    transfers_s = [trips_s[hop] / 2 for hop in hops if {hop, hop[::-1]} <= waited]
    # Failing that, one way has to do, if the clocks could be the same.
    idle_s = max((each.gap_s for each in handovers if each.gap_s < np.inf), default=0.0)
    one_way_s = [
        lags_s[hop]
        for hop in waited.intersection(hops)
        if 0 <= lags_s[hop] <= min(trips_s[hop], idle_s)
    ]
    transfer_s = max(0.0, _median(transfers_s or one_way_s))
    steps_s = [lags_s.get(hop, transfer_s) - transfer_s for hop in hops]
    return transfer_s, np.cumsum([0.0, *steps_s]).tolist()


def _outside_s(
    devices: list[TracedStep], order: TracedOrder, offsets_s: list[float]
) -> dict[str, Any]:
    """Only the device that starts the pipeline and the one that ends it wait for no other stage.
    So all their time outside it counts, and of the others' only what they are seen to do."""
    load_s, load_each_s, update_s = np.zeros((3, len(order.placement)))
    ends_s = [
        step.passes[-1].end_s - ahead_s for step, ahead_s in zip(devices, offsets_s, strict=True)
    ]
    first = devices[0]
    for device, step in enumerate(devices):
        stage = order.placement.index(device)
        head_start_s = max(0.0, first.start_s - (step.start_s - offsets_s[device]))
        load_s[stage] = max(0.0, step.opening_s - head_start_s)
        load_each_s[stage] = step.loading_s / (order.micro_batches * order.rounds)
        is_last = ends_s[device] == max(ends_s)
        update_s[stage] = step.end_s - step.passes[-1].end_s if is_last else step.closing_s
    load_s[0] = max(0.0, first.passes[0].start_s - first.start_s) + _preamble_s(first, order)
    # Where each micro-batch is loaded in turn, so was the first.
    batches = order.micro_batches * order.rounds
    load_each_s *= batches / max(1, batches - 1)
    return {
        "load": np.maximum(load_s - load_each_s, 0),
        "load_each": load_each_s,
        "update": update_s,
    }


def slowdowns(ranks: Sequence[TracedRank]) -> dict[int, float]:
    """The ranks on which the same operators take longer. A heavy stage has more of them instead."""
    medians_s = defaultdict(list)
    for rank in ranks:
        for name, times in rank.operators.items():
            medians_s[name].append(times.median_s)
    # The lower median, so that of two ranks the faster is the measure.
    usual_s = {name: median_low(each) for name, each in medians_s.items() if each[1:]}
    slow: dict[int, float] = {}
    for rank in ranks:
        shared = [
            (usual_s[name], each) for name, each in rank.operators.items() if usual_s.get(name)
        ]
        if shared:
            ratios = [each.median_s / time_s for time_s, each in shared]
            weights = [each.calls * time_s for time_s, each in shared]
            factor = float(np.quantile(ratios, 0.5, weights=weights, method="inverted_cdf"))
            slow |= {rank.rank: factor} if factor >= _SLOW else {}
    return slow
