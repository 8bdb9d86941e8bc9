"""A step as Chrome trace events, for Perfetto.

A step is one process, so that its tracks stand together and in order: one for each device, one for
each link, and memory counters. Slices of one track must not overlap, and an end of a flow belongs
to the slice around it.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.files import replacing
from pipesim.ops.tensors import Array
from pipesim.report.palette import Activity
from pipesim.report.spans import NONE, Spans, estimate_in, memory_steps, rows, served_in
from pipesim.report.text import one_line
from pipesim.results import Result
from pipesim.simulation.estimate import Estimate

if TYPE_CHECKING:
    from pipesim.serving.results import Served

Event = dict[str, Any]

_PROCESS = {"pid": 1, "tid": 1}  # Perfetto takes 0 for the idle task
_MOST_SPANS = 50_000
"""Of a serving run, whose batches may be millions."""


def save_trace(results: Sequence[Result], path: str | Path) -> None:
    """One event a line, written as it is made, since a large step has millions."""
    estimates = [estimate for result in results if (estimate := estimate_in(result))]
    if len(estimates) < len(results):
        raise ScenarioError("this result has no timeline to trace. Use that of run or estimate.")
    names = ", ".join(one_line(estimate.scenario.name) for estimate in estimates)
    encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
    about = encode({"scenario": names, "pipesim_version": results[0].pipesim_version})
    with replacing(path) as scratch, scratch.open("w", encoding="ascii") as file:
        file.write(f'{{"displayTimeUnit":"ms","otherData":{about},"traceEvents":[')
        for index, event in enumerate(_merged(estimates)):
            file.write(f"{',' if index else ''}\n{encode(event)}")
        file.write("\n]}\n")


def _merged(estimates: Sequence[Estimate]) -> Iterator[Event]:
    """Each step numbers its process, tracks and flows on from those of the step before."""
    highest = 0
    for estimate in estimates:
        offset = highest
        for event in _events(estimate):
            for key in event.keys() & ("pid", "tid", "id"):
                event[key] += offset
                highest = max(highest, event[key])
            yield event


def _events(estimate: Estimate) -> Iterator[Event]:
    yield _about("process_name", _PROCESS, name=one_line(estimate.scenario.name))
    for device in range(len(estimate.devices)):
        yield _about("thread_name", _track(device), name=f"device {device} compute")
    if served := served_in(estimate):
        yield from _serving(served)
        return
    spans = Spans.of(estimate)
    yield from _work(spans)
    yield from _transfers(spans)
    yield from _memory(estimate)


def _serving(served: "Served") -> Iterator[Event]:
    """Counters over the whole run, and its batches or, of a long run, those in the middle."""
    from pipesim.serving import timeline

    if served.history is None:
        raise ScenarioError("this scenario does not fit, so nothing ran that could be traced.")
    spans = timeline.spans(served.deployment, served.history, _MOST_SPANS // len(served.stages))
    times = _slices(*np.array([(each.start_s, each.end_s) for each in spans]).T)
    for span, (start_us, duration_us) in zip(spans, rows(*times), strict=True):
        args = {name: getattr(span, name) for name in ("batch", "slot", "prompt_tokens", "decodes")}
        name = {"name": f"{span.kind}, slot {span.slot}", "cat": span.kind, "args": args}
        yield {"ph": "X", **name, "ts": start_us, "dur": duration_us, **_track(span.stage)}
    load = timeline.load(served.history, _MOST_SPANS // 10)
    for time_us, running, waiting, share in rows(_microseconds(load.time_s), *load[1:]):
        counter = {"ph": "C", "ts": time_us, **_PROCESS}
        yield counter | {"name": "requests", "args": {"running": running, "waiting": waiting}}
        yield counter | {"name": "KV cache", "args": {"share in use": share}}


def _track(number: int) -> Event:
    """Devices come first, and links after them."""
    return _PROCESS | {"tid": number + 2}


def _about(what: str, track: Event, **args: object) -> Event:
    return {"ph": "M", "name": what, "ts": 0, **track, "args": args}


def _microseconds(times_s: Array) -> Array:
    """Rounded to Perfetto's nanoseconds here, so that neighbours still meet there."""
    return np.round(times_s * 1e9) / 1e3


def _slices(start_s: Array, end_s: Array) -> tuple[Array, Array]:
    start_us, end_us = _microseconds(start_s), _microseconds(end_s)
    return start_us, np.round(end_us - start_us, 3)


def _work(spans: Spans) -> Iterator[Event]:
    is_critical = np.isin(spans.task, spans.task[spans.critical])
    times = _slices(spans.start_s, spans.end_s)
    columns = rows(
        spans.device, *times, spans.activity, spans.stage, spans.micro_batch, is_critical
    )
    labels = [each.label for each in Activity]
    for name, row in zip(spans.names(), columns, strict=True):
        device, start_us, duration_us, activity, stage, batch, critical = row
        args = {"stage": stage, "micro_batch": batch} if batch != NONE else {}
        yield {
            "ph": "X",
            "name": one_line(name),
            "cat": labels[activity],
            "ts": start_us,
            "dur": duration_us,
            **_track(device),
            "args": args | {"critical_path": critical},
        }


class _Links:
    """Transfers that are under way together on one link get a track each."""

    def __init__(self, first_track: int):
        self._numbers = count(first_track)
        self._tracks: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        self._free_us: dict[int, float] = {}

    def claim(self, source: int, target: int, start_us: float, end_us: float) -> Event:
        own = self._tracks[source, target]
        number = next((each for each in own if self._free_us[each] <= start_us), None)
        if number is None:
            own.append(number := next(self._numbers))
        self._free_us[number] = end_us
        return _track(number)

    def names(self) -> Iterator[Event]:
        for (source, target), own in self._tracks.items():
            for number in own:
                yield _about("thread_name", _track(number), name=f"{source} -> {target} link")


def _transfers(spans: Spans) -> Iterator[Event]:
    """Each is a slice on its link, and a flow from the pass that sent it to the one that waits."""
    transfers, links = spans.transfers, _Links(spans.devices)
    span_start_us, span_us = _slices(spans.start_s, spans.end_s)
    middle_us, has_inside = (span_start_us + span_us / 2).round(3).tolist(), span_us > 0.002
    times = _slices(transfers.start_s, transfers.end_s)
    for flow, row in enumerate(rows(*transfers[:2], *times, *transfers[4:]), 1):
        source, target, start_us, duration_us, batch, is_gradient, producer, consumer = row
        what = "gradient" if is_gradient else "activation"
        link = links.claim(source, target, start_us, round(start_us + duration_us, 3))
        args = {"micro_batch": batch, "to_device": target}
        name = {"name": f"{what} {batch}", "cat": "transfer"}
        yield {"ph": "X", **name, "ts": start_us, "dur": duration_us, **link, "args": args}
        if all(span != NONE and has_inside[span] for span in (producer, consumer)):
            arrow = {"name": what, "cat": "flow", "id": flow}
            yield {"ph": "s", **arrow, "ts": middle_us[producer], **_track(source)}
            yield {
                "ph": "f",
                "bp": "e",
                **arrow,
                "ts": middle_us[consumer],
                **_track(target),
            }
    yield from links.names()


def _memory(estimate: Estimate) -> Iterator[Event]:
    for device in estimate.devices:
        if curve := device.memory:
            times_s, by_kind = memory_steps(curve, estimate.step_time_s)
            held = np.array(list(by_kind.values()), np.int64).reshape(-1, len(times_s)).T
            counter = {"ph": "C", "name": f"device {device.rank} memory", **_PROCESS}
            for time_us, sizes in rows(_microseconds(times_s), held):
                yield counter | {"ts": time_us, "args": dict(zip(by_kind, sizes, strict=True))}
