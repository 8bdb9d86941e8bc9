"""Checks on a written schedule, each of which names the row and the cell.

What one row shows is found here. A wait that goes round several rows is a deadlock, which the
engine finds.
"""

from collections.abc import Iterator
from dataclasses import replace

from pipesim.partition.stages import Partition
from pipesim.schedule.actions import PER_STAGE, TRANSFERS, Action, Kind, Schedule
from pipesim.schedule.csv_format import Cell, WrittenSchedule

_FORWARD_KINDS = (Kind.F, Kind.SEND_F, Kind.RECV_F)


def validated(
    written: WrittenSchedule, partition: Partition, micro_batches: int, trains: bool
) -> Schedule:
    """For inference, the forward part of a training schedule is taken."""
    if not trains:
        cells = [cell for cell in written.cells if cell.action.kind in _FORWARD_KINDS]
        written = replace(written, cells=cells)
    places = _places(written)
    _check_numbers(written, micro_batches)
    sends = any(action.kind in TRANSFERS for action in places)
    is_required = [False] * len(written.cells)
    for batch in range(micro_batches):
        for earlier, later in _orderings(places, partition, batch, trains, sends):
            _check_order(written, partition, places, earlier, later)
            is_required[places[earlier]] = is_required[places[later]] = True
    for action, index in places.items():
        if not is_required[index]:
            _, row, column = written.cells[index]
            raise written.error(row, column, _why_unneeded(action))
    _check_reductions(written)
    return written.to_schedule()


def _check_numbers(written: WrittenSchedule, micro_batches: int) -> None:
    listed = 1 + max((cell.action.micro_batch for cell in written.cells), default=micro_batches)
    if listed < micro_batches:
        message = (
            f"0F{listed} is missing: the schedule has {listed} of {micro_batches} micro-batches."
        )
        advice = f"Set batch.batches_per_step to {listed}, or add the others."
        raise written.error(written.placement[0][0], None, f"{message} {advice}")
    for action, row, column in written.cells:
        if action.micro_batch < micro_batches:
            continue
        numbers = {cell.action[2] for cell in written.cells if cell.action[:2] == action[:2]}
        advice = "Set batch.batches_per_step to the number that the schedule is written for."
        if numbers == set(range(1, micro_batches + 1)):
            advice = (
                f"This rank numbers its {action.kind.name} actions 1..{micro_batches}, as the last "
                "rank's forwards are in PyTorch 2.13's own 1F1B export. Subtract 1 from each."
            )
        message = f"{action} is out of range: micro-batches are numbered 0..{micro_batches - 1}."
        raise written.error(row, column, f"{message} {advice}")


def _places(written: WrittenSchedule) -> dict[Action, int]:
    places: dict[Action, int] = {}
    for index, (action, row, column) in enumerate(written.cells):
        if action.kind not in PER_STAGE and places.setdefault(action, index) != index:
            first = written.cells[places[action]].column + 1
            raise written.error(row, column, f"{action} is repeated from cell {first}. Remove one.")
    return places


def _orderings(
    places: dict[Action, int], partition: Partition, batch: int, trains: bool, sends: bool
) -> Iterator[tuple[Action, Action]]:
    """Pairs of one micro-batch's actions that must both be there, in this order, in one row."""
    forwards, backwards = [], []
    for stage in range(len(partition.stages)):
        forward, full, split, weight = (
            Action(stage, kind, batch) for kind in (Kind.F, Kind.B, Kind.I, Kind.W)
        )
        is_split = full not in places and (split in places or weight in places)
        forwards.append(forward)
        backwards.append(split if is_split else full)
        yield forward, backwards[-1] if trains else forward
        if is_split:
            yield split, weight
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


def _check_order(
    written: WrittenSchedule,
    partition: Partition,
    places: dict[Action, int],
    earlier: Action,
    later: Action,
) -> None:
    if earlier not in places:
        if later not in places:
            row = partition.stages[earlier.stage].devices[0]
            raise written.error(row, None, f"{earlier} is missing. Add it.")
        _, row, column = written.cells[places[later]]
        raise written.error(row, column, f"{earlier} is missing. Add it before this {later}.")
    _, row, column = written.cells[places[earlier]]
    if later not in places:
        raise written.error(row, column, f"{later} is missing. Add it after this {earlier}.")
    if places[later] < places[earlier]:
        message = f"{later} comes before {earlier} (cell {column + 1}), which it needs. Move it."
        raise written.error(row, written.cells[places[later]].column, message)


def _why_unneeded(action: Action) -> str:
    if action.kind in TRANSFERS:
        return f"{action} has no partner: no tensor of that stage crosses between ranks. Remove it."
    full = action._replace(kind=Kind.B)
    return f"{action} repeats a part of the full backward {full}. Use either B, or I and W."


def _check_reductions(written: WrittenSchedule) -> None:
    reductions: dict[int, Cell] = {}
    for cell in written.cells:
        stage, kind, _ = cell.action
        if stage in reductions and kind in (Kind.B, Kind.W, Kind.REDUCE_GRAD):
            early, row, column = reductions[stage]
            message = f"{early} comes before {cell.action} (cell {cell.column + 1}). It belongs "
            raise written.error(row, column, message + "once, after the stage's last backward.")
        if kind is Kind.REDUCE_GRAD:
            reductions[stage] = cell
