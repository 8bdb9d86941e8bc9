"""Fault injection for point-to-point transfers: what a receiver gets from a faulty transport."""

import math
from collections import defaultdict, deque
from typing import Any

import numpy as np

from pipesim.numerics.passes import Tensors
from pipesim.program.program import Program
from pipesim.scenario.runtime import Runtime

Payload = list[Tensors]
"""One message's tensors, for each device of a pipeline rank."""


class Transport:
    """Delivers each message as it was sent. Each subclass is one fault."""

    def __init__(self, program: Program):
        self.program = program

    def send(self, message: int, payload: Payload) -> None:
        """The message leaves its device."""

    def deliver(self, message: int, payload: Payload) -> Payload:
        """What the receiver gets."""
        return payload


class _NeighboursOnly(Transport):
    def deliver(self, message: int, payload: Payload) -> Payload:
        route = self.program.routes[self.program.route[message]]
        return [{} for _ in payload] if route.target > route.source + 1 else payload


class _Untagged(Transport):
    """One queue for each pair of devices. A receive fills its buffers from whatever comes next."""

    def __init__(self, program: Program):
        super().__init__(program)
        self._queues: defaultdict[tuple[int, int], deque[Payload]] = defaultdict(deque)

    def _queue(self, message: int) -> deque[Payload]:
        route = self.program.routes[self.program.route[message]]
        return self._queues[route.source_device, route.target_device]

    def send(self, message: int, payload: Payload) -> None:
        self._queue(message).append(payload)

    def deliver(self, message: int, payload: Payload) -> Payload:
        filled = []
        for due, came in zip(payload, self._queue(message).popleft(), strict=True):
            pairs = zip(due.items(), came.values(), strict=False)
            filled.append(
                due
                | {
                    name: np.resize(content, buffer.shape)
                    for (name, buffer), content in pairs
                    if _holds_values(buffer) and _holds_values(content)
                }
            )
        return filled


class _FreedEarly(Transport):
    """The sender's next action takes the buffer as it starts. What had not left by then is lost.

    That is the worst case of a race, which a long run meets on a link of any speed.
    """

    def __init__(self, program: Program):
        super().__init__(program)
        self._timeline = program.run()

    def deliver(self, message: int, payload: Payload) -> Payload:
        workload, timeline = self.program.workload, self._timeline
        sender, wire_s = workload.sender[message], workload.wire_s[message]
        lane_end = workload.lane_starts[workload.lane_of(sender) + 1]
        later = np.flatnonzero(workload.duration_s[sender + 1 : lane_end])
        if not wire_s or not len(later):
            return payload
        gone_s = timeline.arrival_s[message] - workload.latency_s[message]
        reused_s = timeline.start_s[sender + 1 + later[0]]
        if gone_s <= reused_s or math.isclose(gone_s, reused_s, rel_tol=1e-12):
            return payload
        lost_share = min(1.0, (gone_s - reused_s) / wire_s)
        return [
            {name: _corrupted(part, lost_share) for name, part in each.items()} for each in payload
        ]


def _holds_values(tensor: Any) -> bool:
    return isinstance(tensor, np.ndarray) and tensor.dtype.kind == "f"


def _corrupted(tensor: Any, share: float) -> Any:
    if not _holds_values(tensor):
        return tensor
    values = tensor.flatten()
    values[int(len(values) * (1 - share)) :] = np.nan
    return values.reshape(tensor.shape)


def transport_faults(runtime: Runtime, program: Program) -> list[Transport]:
    """Each message passes through these in turn. A correct runtime has none."""
    faults: list[tuple[bool, type[Transport]]] = [
        (runtime.message_matching == "order", _Untagged),
        (runtime.skip_tensors == "dropped", _NeighboursOnly),
        (runtime.send_buffer == "freed", _FreedEarly),
    ]
    return [fault(program) for is_present, fault in faults if is_present]
