"""A forward and a backward pass that run as a pair, so that each hides the other's all-to-all.

This is DualPipe's paired pass, and Megatron's `overlap_moe_expert_parallel_comm`:

    compute   | attention F | experts B  | experts F  | attention B |
    traffic   | combine B   | dispatch F | dispatch B | combine F   |
"""

import numpy as np

from pipesim.ops.tensors import Array
from pipesim.schedule.actions import PASSES, Kind, Schedule


def pairs(tasks: Schedule) -> tuple[Array, Array]:
    """The first and the second task of each: neighbours on a device, for two micro-batches."""
    passes = np.flatnonzero(np.isin(tasks.kind, PASSES))
    own = tasks.select(passes)
    direction = (own.kind == Kind.F.value).astype(int) - np.isin(own.kind, (Kind.B, Kind.I))
    can_pair = direction[:-1] * direction[1:] == -1
    can_pair &= (np.diff(own.device) == 0) & (np.diff(own.micro_batch) != 0)
    # In a run of passes that alternate, every other one starts a pair.
    index = np.arange(len(can_pair))
    run_start = np.maximum.accumulate(np.where(can_pair, 0, index + 1))
    first = np.flatnonzero(can_pair & ((index - run_start) % 2 == 0))
    return passes[first], passes[first + 1]


def paired_durations_s(tasks: Schedule, duration_s: Array, traffic_s: Array, cost: float) -> Array:
    """`traffic_s` is the part of each task that can be hidden, of which compute loses `cost`.

    A pair is never shorter than all its compute, all its traffic, or either pass alone.
    """
    both = np.array(pairs(tasks))
    alone_s, sent_s = duration_s[both], traffic_s[both]
    total_s, total_sent_s = alone_s.sum(axis=0), sent_s.sum(axis=0)
    hidden_s = np.min([total_sent_s, total_s - total_sent_s, *alone_s], axis=0) * (1 - cost)
    share = np.divide(hidden_s, total_sent_s, out=np.zeros(len(total_s)), where=total_sent_s > 0)
    result = duration_s.copy()
    result[both] -= share * sent_s
    return result
