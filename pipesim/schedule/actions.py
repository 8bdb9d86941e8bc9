"""A schedule is one row of actions for each device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from pipesim.ops.tensors import Array


class Kind(IntEnum):
    """Named as in PyTorch's schedule files, where they exist there."""

    F = 0
    """Forward."""
    B = 1
    """Full backward: I and W in one."""
    I = 2  # noqa: E741
    """Input gradient."""
    W = 3
    """Weight gradient."""
    UPDATE = 4
    """PipeDream: update one stage's weights at once, without a flush."""
    SEND_F = 5
    RECV_F = 6
    SEND_B = 7
    RECV_B = 8
    UNSHARD = 9
    RESHARD = 10
    REDUCE_GRAD = 11
    SYNC = 12
    """Wait until every device has come this far."""

    # A program adds these around the schedule.
    MARK = 13
    """Either end of a device's step."""
    ENTER = 14
    """Hand this device's part to a phase that several devices share."""
    PHASE = 15
    """A reduction, the optimizer, or another part of the step's end."""
    LEAVE = 16
    """Take this device's part of a shared phase's result."""
    BARRIER = 17
    """Where the devices' SYNCs meet."""


PASSES = (Kind.F, Kind.B, Kind.I, Kind.W)
TRANSFERS = (Kind.SEND_F, Kind.RECV_F, Kind.SEND_B, Kind.RECV_B)
PER_STAGE = (Kind.UNSHARD, Kind.RESHARD, Kind.REDUCE_GRAD)
_KIND_WORDS = {
    Kind.F: "forward pass",
    Kind.B: "backward pass",
    Kind.I: "input gradient",
    Kind.W: "weight gradient",
    Kind.UPDATE: "update",
    Kind.SEND_F: "activation send",
    Kind.RECV_F: "activation receive",
    Kind.SEND_B: "gradient send",
    Kind.RECV_B: "gradient receive",
    Kind.UNSHARD: "gathering of weights",
    Kind.RESHARD: "freeing of weights",
    Kind.REDUCE_GRAD: "gradient reduction",
}


class Action(NamedTuple):
    stage: int
    kind: Kind
    micro_batch: int = 0

    def __str__(self) -> str:
        if self.kind >= Kind.SYNC:
            return self.kind.name
        return f"{self.stage}{self.kind.name}{'' if self.kind in PER_STAGE else self.micro_batch}"

    @property
    def in_words(self) -> str:
        if self.kind >= Kind.SYNC:
            return "an end of the step" if self.kind is Kind.MARK else "a barrier"
        batch = "" if self.kind in PER_STAGE else f" for micro-batch {self.micro_batch}"
        return f"stage {self.stage}'s {_KIND_WORDS[self.kind]}{batch}"


@dataclass(frozen=True, eq=False)
class Schedule:
    """All rows end to end, as columns of integers, since a large one has millions of actions."""

    device: Array
    stage: Array
    kind: Array
    micro_batch: Array
    is_verbatim: bool = False
    """The user wrote its sends, receives and gradient reductions, so none are implied."""

    @classmethod
    def of(cls, device: Array, stage: Array, kind: Array, micro_batch: Array) -> Self:
        return cls(
            device.astype(np.int16),
            stage.astype(np.int16),
            kind.astype(np.int8),
            micro_batch.astype(np.int32),
        )

    @classmethod
    def from_rows(cls, rows: Sequence[Iterable[Action]]) -> Self:
        table = [(device, *action) for device, row in enumerate(rows) for action in row]
        return cls.of(*np.array(table, np.int32).reshape(-1, 4).T)

    def __len__(self) -> int:
        return len(self.kind)

    def __getitem__(self, index: int) -> Action:
        return Action(int(self.stage[index]), Kind(self.kind[index]), int(self.micro_batch[index]))

    @cached_property
    def row_starts(self) -> list[int]:
        starts: list[int] = np.searchsorted(self.device, np.arange(self.device[-1] + 2)).tolist()
        return starts

    @property
    def rows(self) -> list[list[Action]]:
        return [[self[index] for index in range(*bounds)] for bounds in pairwise(self.row_starts)]

    def has(self, kind: Kind) -> bool:
        return bool((self.kind == kind.value).any())

    def select(self, chosen: Array) -> Self:
        """The actions that a mask or a list of indices picks."""
        columns = ("device", "stage", "kind", "micro_batch")
        return replace(self, **{name: getattr(self, name)[chosen] for name in columns})

    def repeated(self, rounds: int, micro_batches: int) -> Self:
        """Each device goes through its row that many times, each time on the next micro-batches."""
        if rounds == 1:
            return self
        actions = np.tile(np.arange(len(self)), rounds)
        order = np.argsort(self.device[actions], kind="stable")
        longer = self.select(actions[order])
        earlier = (order // len(self) * micro_batches).astype(np.int32)
        return replace(longer, micro_batch=longer.micro_batch + earlier)

    def only(self, *kinds: Kind) -> Self:
        return self.select(np.isin(self.kind, kinds))
