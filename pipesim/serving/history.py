"""A finished run, as columns: a row for each request, and one for each flight.

A flight is a batch together with the decode steps that repeated it.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from pipesim.ops.tensors import Array
from pipesim.serving.server import Server


class Flights(NamedTuple):
    """In the order of `Server.log`. Counts are of a flight's first batch."""

    start_s: Array
    tokens: Array
    decodes: Array
    samples: Array
    keys: Array
    local_keys: Array
    """What its decodes would read in their second step."""
    running: Array
    waiting: Array
    free_blocks: Array
    end_s: Array
    steps: Array
    last_free_blocks: Array
    busy_s: Array
    """By stage, and then by flight."""

    @property
    def has_prompts(self) -> Array:
        result: Array = self.tokens > self.decodes
        return result


@dataclass(frozen=True, eq=False)
class History:
    sent_s: Array
    first_token_s: Array
    last_token_s: Array
    prompt_tokens: Array
    output_tokens: Array
    flights: Flights
    blocks: int
    preemptions: int

    @classmethod
    def of(cls, server: Server) -> Self:
        """Runs it to its end."""
        server.env.run(server.engine)
        times_s = [(each.sent_s, each.first_token_s, each.last_token_s) for each in server.requests]
        sent_s, first_token_s, last_token_s = np.array(times_s).T
        scheduler, counts = server.scheduler, len(Flights._fields) - 1
        log = np.frombuffer(server.log).reshape(-1, counts + len(scheduler.slots)).T
        return cls(
            sent_s,
            first_token_s,
            last_token_s,
            np.array(server.workload.prompt_tokens),
            np.array(server.workload.output_tokens),
            Flights._make([*log[:counts], log[counts:]]),
            scheduler.pool.blocks,
            len(scheduler.preempted),
        )

    @cached_property
    def duration_s(self) -> float:
        return float(self.last_token_s.max())

    @property
    def output_tokens_per_s(self) -> float:
        return float(self.output_tokens.sum() / self.duration_s)

    @property
    def ttft_s(self) -> Array:
        result: Array = self.first_token_s - self.sent_s
        return result

    @property
    def tpot_s(self) -> Array:
        """Of the requests that have a second token."""
        later = self.output_tokens - 1
        result: Array = (self.last_token_s - self.first_token_s)[later > 0] / later[later > 0]
        return result

    @property
    def latency_s(self) -> Array:
        result: Array = self.last_token_s - self.sent_s
        return result

    @cached_property
    def busy_s(self) -> list[float]:
        """Of each stage."""
        times_s: list[float] = self.flights.busy_s.sum(axis=1).tolist()
        return times_s

    @property
    def batches(self) -> int:
        return int(self.flights.steps.sum())

    @property
    def trips_s(self) -> float:
        """The time in flight of all batches together."""
        return float((self.flights.end_s - self.flights.start_s).sum())

    @property
    def peak_in_flight(self) -> int:
        starts_s, ends_s = np.sort(self.flights.start_s), np.sort(self.flights.end_s)
        return int((np.arange(1, len(starts_s) + 1) - ends_s.searchsorted(starts_s, "right")).max())

    @property
    def peak_cache_share(self) -> float:
        flights = self.flights
        return float(
            1 - min(flights.free_blocks.min(), flights.last_free_blocks.min()) / self.blocks
        )

    def mean_decode(self) -> tuple[float, float, float]:
        """Over the batches that decode: their requests, keys, and keys in the window."""
        flights = self.flights
        steps = flights.steps * (flights.decodes > 0)
        keys = flights.keys + flights.decodes * (steps - 3) / 2
        requests, keys, local_keys = (
            float(each @ steps / max(steps.sum(), 1))
            for each in (flights.decodes, keys, flights.local_keys)
        )
        return requests, keys, local_keys
