"""A run as what can be drawn, whatever its length: all of it in outline, and a part in full."""

from typing import NamedTuple

import numpy as np

from pipesim.ops.tensors import Array
from pipesim.serving.deployment import Deployment
from pipesim.serving.history import History
from pipesim.serving.pipeline import Flight
from pipesim.serving.scheduler import BatchSlot

KINDS = ("prefill", "mixed", "decode")
_FEW_BATCHES = 500


class BatchSpan(NamedTuple):
    """One batch on one stage."""

    batch: int
    """Counted from the first that is shown."""
    slot: int
    stage: int
    start_s: float
    end_s: float
    prompt_tokens: int
    decodes: int

    @property
    def kind(self) -> str:
        return KINDS[bool(self.decodes) + (not self.prompt_tokens)]


def spans(deployment: Deployment, history: History, most_batches: int) -> list[BatchSpan]:
    """Of every batch or, if there are more, of so many from the middle. Simulates the run again."""
    server, found = deployment.server(), list[BatchSpan]()
    stages, flights = deployment.partition.devices, history.flights
    if (skipped := (history.batches - most_batches) // 2) > 0:
        index = flights.steps.cumsum().searchsorted(skipped)
        after = (flights.steps[: index + 1].sum() - skipped) / flights.steps[index]
        start_s, end_s = flights.start_s[index], flights.end_s[index]
        server.env.run(until=float(end_s - after * (end_s - start_s)))

    def record(slot: BatchSlot, flight: Flight) -> None:
        batch = len(found) // stages, server.scheduler.slots.index(slot)
        for (stage, time_s, *_), end_s in zip(flight.legs, server.pipeline.free_s, strict=True):
            sizes = slot.tokens - slot.decodes, slot.decodes
            found.append(BatchSpan(*batch, stage, end_s - time_s, end_s, *sizes))

    server.watcher = record
    while server.unanswered and len(found) < most_batches * stages:
        server.env.step()
    return found


def busy_shares(deployment: Deployment, history: History, slices: int) -> tuple[Array, Array]:
    """By stage and slice of the run: its time in batches with prompts, and in those without."""
    flights, stages = history.flights, deployment.partition.devices
    starts_s, ends_s = [flights.start_s] * stages, [flights.end_s] * stages
    busy_s, has_prompts = flights.busy_s, flights.has_prompts
    if history.batches <= _FEW_BATCHES:  # a slice may be shorter than a trip through the stages
        table = np.array(spans(deployment, history, _FEW_BATCHES)).reshape(-1, stages, 7).T
        starts_s, ends_s, busy_s = [*table[3]], [*table[4]], table[4] - table[3]
        has_prompts = table[5, 0] > 0
    edges_s = np.linspace(0, history.duration_s, slices + 1)
    prompts, decodes = (
        np.array([_spread(*each, edges_s) for each in zip(starts_s, ends_s, own_s, strict=True)])
        for own_s in (busy_s * has_prompts, busy_s * ~has_prompts)
    )
    return prompts, decodes


def _spread(starts_s: Array, ends_s: Array, amounts: Array, edges_s: Array) -> Array:
    """The mean rate in each slice, where each amount comes evenly between its start and its end."""
    rates = amounts / np.maximum(ends_s - starts_s, 1e-12)
    times_s = np.concatenate([starts_s, ends_s])
    order = times_s.argsort()
    pieces = np.concatenate([rates, -rates])[order].cumsum()[:-1] * np.diff(times_s[order])
    so_far = np.interp(edges_s, times_s[order], np.append(0, pieces.cumsum()))
    means: Array = (np.diff(so_far) / np.diff(edges_s)).clip(min=0)
    return means


class Occupancy(NamedTuple):
    """The scheduler's state over the run."""

    time_s: Array
    running: Array
    waiting: Array
    cache_share: Array


def load(history: History, most_points: int) -> Occupancy:
    """At the start and the end of each flight. Past so many, each stretch keeps its highest."""
    flights = history.flights
    times_s = np.concatenate([flights.start_s, flights.end_s])
    order = np.lexsort((np.arange(len(times_s)) < len(flights.start_s), times_s))
    free = np.concatenate([flights.free_blocks, flights.last_free_blocks])
    counts = (np.tile(each, 2) for each in (flights.running, flights.waiting))
    columns = [each[order] for each in (*counts, 1 - free / history.blocks)]
    firsts = np.arange(len(order))
    if len(order) > most_points:
        stretch = (times_s[order] * most_points / history.duration_s).astype(int)
        firsts = np.unique(stretch, return_index=True)[1]
    return Occupancy(
        times_s[order][firsts], *(np.maximum.reduceat(each, firsts) for each in columns)
    )
