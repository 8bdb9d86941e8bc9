"""The simulation. SimPy keeps the time: clients send requests, and the engine serves its slots.

The engine's loop is that of the real ones. It visits the slots in turn, waits for a slot's batch to
come back, takes in its tokens, and sends the slot's next batch down the pipeline.
"""

from array import array
from collections.abc import Callable, Generator
from itertools import groupby
from typing import Protocol

import simpy

from pipesim.serving.pipeline import Flight, Leg, StageQueues
from pipesim.serving.scheduler import BatchSlot, Request, Scheduler
from pipesim.serving.workload import RequestStream

Process = Generator[simpy.Event, None, None]


class Times(Protocol):
    frontend_s: float
    """From a client to the scheduler."""

    def legs(self, slot: BatchSlot) -> tuple[list[Leg], int]:
        """Of the slot's batch, and for how many further steps they hold."""


class Server:
    def __init__(self, scheduler: Scheduler, times: Times, workload: RequestStream):
        self.scheduler, self.times, self.workload = scheduler, times, workload
        self.env, self.pipeline = simpy.Environment(), StageQueues(len(scheduler.slots))
        self.requests: list[Request] = []
        """Those that have been sent."""
        self.watcher: Callable[[BatchSlot, Flight], None] | None = None
        """Sees each batch as it sets out. While there is one, every step goes by the scheduler."""
        self.unanswered = len(workload.prompt_tokens)
        self.landings = 0
        self._flights: list[Flight | None] = [None] * len(scheduler.slots)
        self._launches: list[tuple[float, ...]] = [()] * len(scheduler.slots)
        self.log = array("d")
        """For each flight, a row of `history.Flights`."""
        self._wake: simpy.Event | None = None
        self.env.process(self._clients())
        self.engine = self.env.process(self._engine())

    def _clients(self) -> Process:
        for sent_s, together in groupby(self.workload.sent_s):
            yield self.env.timeout(max(sent_s + self.times.frontend_s - self.env.now, 0))
            self._arrive(self._new_requests(len([*together]), sent_s))

    def _new_requests(self, count: int, sent_s: float) -> list[Request]:
        prompts, outputs, _ = self.workload
        indices = range(len(self.requests), min(len(self.requests) + count, len(prompts)))
        requests = [Request(index, prompts[index], outputs[index], sent_s) for index in indices]
        self.requests += requests
        return requests

    def _arrive(self, requests: list[Request]) -> None:
        self.scheduler.submit(requests)
        if self._wake:
            self._wake.succeed()
            self._wake = None

    def _engine(self) -> Process:
        env, scheduler, flights, turn = self.env, self.scheduler, self._flights, 0
        while self.unanswered:
            if flight := flights[turn]:
                if flight.step < flight.last_step and scheduler.is_settled and not self.watcher:
                    flight = self._circulate(turn)
                    turn = flights.index(flight)
                yield env.timeout(max(flight.back_s - env.now, 0))
                self._land(turn, flight)
            elif not (scheduler.running or scheduler.waiting):
                self._wake = env.event()
                yield self._wake
            self._launch(turn)
            turn = (turn + 1) % len(flights)

    def _launch(self, turn: int) -> None:
        scheduler = self.scheduler
        slot, preemptions = scheduler.slots[turn], len(scheduler.preempted)
        scheduler.fill(slot)
        if len(scheduler.preempted) > preemptions:  # the victim may be in any batch
            for each in filter(None, self._flights):
                each.last_step = each.step
        if not slot.tokens:
            return
        legs, repeats = self.times.legs(slot)
        repeats = 0 if slot.chunks or slot.unfinished else min(repeats, slot.due[0][0] - slot.steps)
        flight = self._flights[turn] = Flight(legs, now_s := self.env.now, repeats)
        self.pipeline.send((flight,))
        flight.booked = 0
        self._launches[turn] = (
            *(now_s, slot.tokens, slot.decodes, slot.samples, slot.keys, slot.local_keys),
            *(scheduler.running, len(scheduler.waiting), scheduler.free_blocks),
        )
        if self.watcher:
            self.watcher(slot, flight)

    def _circulate(self, turn: int) -> Flight:
        """Repeat the decode steps that need no decision. Returns the flight that is next back."""
        scheduler, flights = self.scheduler, self._flights
        ring = [each for each in flights[turn:] + flights[:turn] if each]
        safe_steps = scheduler.safe_steps()
        for each in ring:
            each.limit = min(each.last_step, each.step + safe_steps)
        oldest = self.pipeline.circulate(ring, self.env.peek())
        for slot, flight in zip(scheduler.slots, flights, strict=True):
            if flight and flight.step > flight.booked:
                scheduler.advance(slot, flight.step - flight.booked)
                flight.booked = flight.step
        return oldest

    def _land(self, turn: int, flight: Flight) -> None:
        scheduler, now_s, steps = self.scheduler, self.env.now, flight.step + 1
        self._flights[turn], grown = None, steps * flight.step / 2
        self.landings += 1
        self.log.fromlist(
            [*self._launches[turn], now_s, steps, scheduler.free_blocks]
            + [first_s * steps + slope_s * grown for _, first_s, slope_s, _ in flight.legs]
        )
        if answered := scheduler.collect(scheduler.slots[turn], now_s):
            self.unanswered -= answered
            if len(self.workload.sent_s) <= len(self.requests) < len(self.workload.prompt_tokens):
                following = self._new_requests(answered, now_s)
                on_their_way = self.env.timeout(self.times.frontend_s)
                on_their_way.callbacks.append(lambda _: self._arrive(following))
