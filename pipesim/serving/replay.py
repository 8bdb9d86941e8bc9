"""Every batch of a run, written out, for whoever moves real tensors by them."""

from typing import NamedTuple

from pipesim.serving.deployment import Deployment
from pipesim.serving.pipeline import Flight
from pipesim.serving.scheduler import BatchSlot, BlockPool
from pipesim.serving.workload import RequestStream
from pipesim.simulation.setup import Setup


class BatchPiece(NamedTuple):
    """One request's part of a batch: a chunk of its prompt, or one decode step."""

    request: int
    start: int
    """Its tokens that precede these. 0 again after a preemption."""
    tokens: int
    samples: bool
    """Whether its last position gives the request's next token."""


class ScheduledBatch(NamedTuple):
    pieces: list[BatchPiece]
    preempted: list[int]
    finished: list[int]
    """The requests that gave up their blocks since the batch before this one, for each reason."""
    returned: int
    """How many batches had come back when this one was made. They return in order."""


def batches(
    setup: Setup, workload: RequestStream | None = None, pool: BlockPool | None = None
) -> list[ScheduledBatch]:
    """In the order that they enter stage 0. By default, the scenario's own requests and cache."""
    server = Deployment.of(setup.layout).server(workload, pool)
    scheduler, found = server.scheduler, list[ScheduledBatch]()
    unanswered: set[int] = set()
    preemptions = 0

    def write_out(slot: BatchSlot, flight: Flight) -> None:
        nonlocal preemptions
        decodes = [(each, slot.cached(each) - 1, 1) for *_, each in slot.due if slot.decodes]
        pieces = [
            BatchPiece(request.index, start, count, start + count >= request.known)
            for request, start, count in (*decodes, *slot.chunks)
        ]
        finished = sorted(each for each in unanswered if server.requests[each].last_token_s)
        unanswered.difference_update(finished)
        unanswered.update(piece.request for piece in pieces)
        found.append(
            ScheduledBatch(pieces, scheduler.preempted[preemptions:], finished, server.landings)
        )
        preemptions = len(scheduler.preempted)

    server.watcher = write_out
    server.env.run(server.engine)
    return found
