"""Checks on a written schedule, each of which names the row and the cell.

What one row shows is found here. A wait that goes round several rows is a deadlock, which the
engine finds.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.ops.tensors import Array
from pipesim.partition.stages import Partition
from pipesim.schedule.actions import PASSES, TRANSFERS, Action, Kind, Schedule
from pipesim.schedule.csv_format import WrittenSchedule, first_of

_FORWARD_KINDS = (Kind.F, Kind.SEND_F, Kind.RECV_F)
_NUMBERED_KINDS = (*PASSES, *TRANSFERS)
_MISSING = -1


class _Actions(NamedTuple):
    """One of a stage for each micro-batch."""

    stage: int
    kind: Kind | Array
    """A backward may be split for some micro-batches only."""

    def of(self, micro_batch: int) -> Action:
        kind = self.kind if isinstance(self.kind, Kind) else Kind(self.kind[micro_batch])
        return Action(self.stage, kind, micro_batch)


def validated(
    written: WrittenSchedule, partition: Partition, micro_batches: int, trains: bool
) -> Schedule:
    """For inference, the forward part of a training schedule is taken."""
    actions = written.actions
    kinds = _NUMBERED_KINDS if trains else _FORWARD_KINDS
    numbered = np.flatnonzero(np.isin(actions.kind, kinds))
    _check_repeats(written, numbered)
    _check_numbers(written, numbered, micro_batches)
    _check_orderings(written, numbered, partition, micro_batches, trains)
    if not trains:
        return actions.select(numbered)
    _check_reductions(written)
    return actions


def _check_repeats(written: WrittenSchedule, numbered: Array) -> None:
    actions = written.actions.select(numbered)
    keys = (actions.stage.astype(np.int64) * len(Kind) + actions.kind) << 32 | actions.micro_batch
    if np.diff(np.sort(keys)).all():
        return
    repeat = np.setdiff1d(np.arange(len(keys)), np.unique(keys, return_index=True)[1])[0]
    _, first = written.cell(numbered[np.argmax(keys == keys[repeat])])
    message = f"{actions[repeat]} is repeated from cell {first + 1}. Remove one."
    raise written.error(*written.cell(numbered[repeat]), message)


def _check_numbers(written: WrittenSchedule, numbered: Array, micro_batches: int) -> None:
    actions = written.actions.select(numbered)
    if len(actions) and (listed := 1 + int(actions.micro_batch.max())) < micro_batches:
        message = (
            f"0F{listed} is missing: the schedule has {listed} of {micro_batches} micro-batches."
        )
        advice = f"Set batch.batches_per_step to {listed}, or add the others."
        raise written.error(written.placement[0][0], None, f"{message} {advice}")
    if (index := first_of(actions.micro_batch >= micro_batches)) is None:
        return
    action = actions[index]
    numbers = actions.micro_batch[(actions.stage == action.stage) & (actions.kind == action.kind)]
    advice = "Set batch.batches_per_step to the number that the schedule is written for."
    if np.array_equal(np.sort(numbers), np.arange(1, micro_batches + 1)):
        advice = (
            f"This rank numbers its {action.kind.name} actions 1..{micro_batches}, as the last "
            "rank's forwards are in PyTorch 2.13's own 1F1B export. Subtract 1 from each."
        )
    message = f"{action} is out of range: micro-batches are numbered 0..{micro_batches - 1}."
    raise written.error(*written.cell(numbered[index]), f"{message} {advice}")


def _check_orderings(
    written: WrittenSchedule, numbered: Array, partition: Partition, count: int, trains: bool
) -> None:
    """Every action that is needed is there, after those that it needs, and no other is."""
    actions, batches = written.actions.select(numbered), np.arange(count)
    places = np.full((len(partition.stages), 1 + max(_NUMBERED_KINDS), count), _MISSING, np.int32)
    places[actions.stage, actions.kind, actions.micro_batch] = numbered
    is_needed = np.zeros(len(written.actions), bool)
    faults = []
    for earlier, later in _orderings(places, partition, trains, written.actions.is_verbatim):
        before, after = (places[stage, kind, batches] for stage, kind in (earlier, later))
        is_needed[before] = is_needed[after] = True
        if (batch := first_of((before == _MISSING) | (after < before))) is not None:
            faults.append((earlier.of(batch), later.of(batch)))
    if faults:
        raise _disorder(written, places, *min(faults, key=lambda pair: pair[0].micro_batch))
    if (index := first_of(~is_needed[numbered])) is not None:
        raise written.error(*written.cell(numbered[index]), _why_unneeded(actions[index]))


def _orderings(
    places: Array, partition: Partition, trains: bool, sends: bool
) -> Iterator[tuple[_Actions, _Actions]]:
    """Pairs of actions that must both be there, in this order, in one row."""
    forwards, backwards = [], []
    for stage, has in enumerate(places != _MISSING):
        is_split = ~has[Kind.B] & (has[Kind.I] | has[Kind.W])
        forwards.append(_Actions(stage, Kind.F))
        backwards.append(_Actions(stage, np.where(is_split, Kind.I, Kind.B)))
        yield forwards[-1], backwards[-1] if trains else forwards[-1]
        if is_split.any():
            yield backwards[-1], _Actions(stage, np.where(is_split, Kind.W, Kind.B))
    for source, target, _, has_gradient in partition.edges:
        hops = [(forwards[source], Kind.SEND_F, Kind.RECV_F, forwards[target])]
        if has_gradient:
            hops.append((backwards[target], Kind.SEND_B, Kind.RECV_B, backwards[source]))
        for producer, send, receive, consumer in hops:
            if partition.stages[source].devices == partition.stages[target].devices:
                yield producer, consumer
            elif sends:
                yield producer, producer._replace(kind=send)
                yield consumer._replace(kind=receive), consumer


def _disorder(
    written: WrittenSchedule, places: Array, earlier: Action, later: Action
) -> ScenarioError:
    before, after = places[earlier], places[later]
    if before == after == _MISSING:
        (row,) = written.placement[earlier.stage]
        return written.error(row, None, f"{earlier} is missing. Add it.")
    if before == _MISSING:
        message = f"{earlier} is missing. Add it before this {later}."
        return written.error(*written.cell(after), message)
    row, column = written.cell(before)
    if after == _MISSING:
        return written.error(row, column, f"{later} is missing. Add it after this {earlier}.")
    message = f"{later} comes before {earlier} (cell {column + 1}), which it needs. Move it."
    return written.error(*written.cell(after), message)


def _why_unneeded(action: Action) -> str:
    if action.kind in TRANSFERS:
        return f"{action} has no partner: no tensor of that stage crosses between ranks. Remove it."
    full = action._replace(kind=Kind.B)
    return f"{action} repeats a part of the full backward {full}. Use either B, or I and W."


def _check_reductions(written: WrittenSchedule) -> None:
    actions = written.actions
    reductions = np.flatnonzero(actions.kind == Kind.REDUCE_GRAD)
    first_reduction = np.full(len(written.placement), len(actions))
    np.minimum.at(first_reduction, actions.stage[reductions], reductions)
    is_late = np.arange(len(actions)) > first_reduction[actions.stage]
    late = first_of(is_late & np.isin(actions.kind, (Kind.B, Kind.W, Kind.REDUCE_GRAD)))
    if late is not None:
        early, (_, column) = first_reduction[actions.stage[late]], written.cell(late)
        message = f"{actions[early]} comes before {actions[late]} (cell {column + 1})."
        advice = "It belongs once, after the stage's last backward."
        raise written.error(*written.cell(early), f"{message} {advice}")
