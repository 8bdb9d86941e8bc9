"""Which ranks form a pipeline, and which schedules their passes could be."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, pairwise, takewhile
from typing import Any

import numpy as np

from pipesim import limits
from pipesim.errors import ScenarioError
from pipesim.importing.traces.passes import Pass, TracedRank
from pipesim.schedule.actions import PASSES, Action, Kind
from pipesim.schedule.catalogue import SCHEDULES

Rows = list[list[Action]]
_MOST_CHUNKS = 32
_ALL_RANKS = "Give the trace of every rank of a pipeline, all from one run."


@dataclass(frozen=True)
class TracedOrder:
    """One way to read the passes as a schedule."""

    rows: Rows
    """For one call of the schedule."""
    rounds: int
    name: str | None = None

    @property
    def placement(self) -> list[int]:
        devices = {each.stage: device for device, row in enumerate(self.rows) for each in row}
        return [devices[stage] for stage in sorted(devices)]

    @property
    def micro_batches(self) -> int:
        return 1 + max(each.micro_batch for each in self.rows[0])

    @property
    def schedule(self) -> Any:
        """As `pipeline.schedule` takes it."""
        return self.name or [[str(each) for each in row] for row in self.rows]


def steady_steps(ranks: Sequence[TracedRank]) -> list[int]:
    """The commonest kind of step. A run's first has more passes and messages, to infer shapes."""
    kinds = defaultdict(list)
    for number in sorted(set.intersection(*(set(rank.steps) for rank in ranks))):
        steps = (rank.steps[number] for rank in ranks)
        kinds[tuple((step.letters, step.posts) for step in steps)].append(number)
    if not kinds:
        raise ScenarioError(f"the traces have no step in common. {_ALL_RANKS}")
    return max(kinds.values(), key=lambda numbers: (len(numbers), numbers[-1]))


def find_pipelines(ranks: Sequence[TracedRank], step: int) -> list[list[TracedRank]]:
    """One for each replica and tensor rank. Each starts at a rank that needs nothing to begin."""
    ranks = sorted(ranks, key=lambda each: each.rank)
    for one, other in pairwise(ranks):
        if one.rank == other.rank:
            raise ScenarioError(
                f"{one.path} and {other.path} are both of rank {one.rank}. Give one."
            )
    starts = [_is_first(rank.steps[step].passes) for rank in ranks]
    if not any(starts):
        raise ScenarioError(f"no trace is of the first stage. {_ALL_RANKS}")
    if not starts[0]:
        raise ScenarioError(
            f"rank {ranks[0].rank} receives from a rank with no trace. {_ALL_RANKS}"
        )
    depth, stride = len(ranks) // sum(starts), [*starts, False].index(False)
    is_regular = starts == [index // stride % depth == 0 for index in range(len(ranks))]
    pipelines = [ranks[first::stride][:depth] for first in np.flatnonzero(starts)]
    spacings = {b.rank - a.rank for each in pipelines for a, b in pairwise(each)}
    if not is_regular or len(ranks) % sum(starts) or spacings - {min(spacings, default=0)}:
        raise ScenarioError(f"{_listed(ranks)} do not make whole pipelines. {_ALL_RANKS}")
    return pipelines


def _listed(ranks: Sequence[TracedRank]) -> str:
    return f"ranks {', '.join(str(each.rank) for each in ranks[:16])}{', ...' * (len(ranks) > 16)}"


def _is_first(passes: list[Pass]) -> bool:
    return not passes[0].posts if passes[0].stage is None else passes[0].stage == 0


def candidate_orders(pipeline: Sequence[TracedRank], step: int) -> list[TracedOrder]:
    """The simplest first. Without annotations, several schedules may have the same kinds of pass
    in the same order."""
    passes = [rank.steps[step].passes for rank in pipeline]
    rounds = _rounds(passes)
    passes = [row[: len(row) // rounds] for row in passes]
    is_labelled = all(each.stage is not None for row in passes for each in row)
    own = TracedOrder([_numbered(row, device) for device, row in enumerate(passes)], rounds)
    forwards = [sum(each.kind is Kind.F for each in row) for row in passes]
    kinds = [[each.kind for each in row] for row in passes]
    found = [
        TracedOrder(rows, rounds, name)
        for name, rows in _named(len(passes), forwards[0], len(passes[0]) > forwards[0])
        if (rows == own.rows if is_labelled else [[a.kind for a in r] for r in rows] == kinds)
    ]
    if not is_labelled:
        looped = [each for each in found if len(each.placement) > len(passes)]
        if (
            looped
            and (looped == found or _has_later_stages(passes[0]))
            and _covers_the_world(pipeline)
        ):
            found = looped
        elif _ends_a_pipeline(passes[-1]):
            found = [each for each in found if each not in looped] or looped
        else:
            message = f"rank {pipeline[-1].rank} sends to a rank with no trace."
            raise ScenarioError(f"{message} {_ALL_RANKS}")
    if not (found or _is_whole(own)):
        raise ScenarioError(f"the passes of {_listed(pipeline)} make no schedule. {_ALL_RANKS}")
    if not found and not is_labelled and kinds[0][:4] == [Kind.F, Kind.B, Kind.F, Kind.F]:
        message = "the traces hold only a run's first step, which infers shapes."
        raise ScenarioError(f"{message} Profile a later one.")
    return found or [own]


def _has_later_stages(first: list[Pass]) -> bool:
    """If the first device has later stages too, its warm-up begins to receive. Otherwise it only
    sends, once after each forward."""
    warm_up = list(takewhile(lambda each: each.kind is Kind.F, first))
    return len({each.posts for each in warm_up[1:]}) > 1


def _covers_the_world(pipeline: Sequence[TracedRank]) -> bool:
    """Whether one more stage at the same spacing would be past the last rank."""
    spacing = pipeline[-1].rank - pipeline[-2].rank if pipeline[1:] else 1
    return pipeline[-1].rank + spacing >= (pipeline[-1].world_size or 0)


def _ends_a_pipeline(passes: list[Pass]) -> bool:
    """The last stage needs no message for its first backward."""
    return not next((each.posts for each in passes if each.kind is not Kind.F), False)


def _rounds(passes: list[list[Pass]]) -> int:
    """How often the step calls the schedule."""
    labels = [[(each.kind, each.stage, each.micro_batch) for each in row] for row in passes]
    if len(labels) == 1 or all(each.kind is Kind.F for each in passes[0]):
        return 1 if passes[0][0].micro_batch is None else labels[0].count(labels[0][0])
    counts = (n for n in range(len(labels[0]), 0, -1) if len(labels[0]) % n == 0)
    return next(n for n in counts if all(row == row[: len(row) // n] * n for row in labels))


def _numbered(passes: list[Pass], device: int) -> list[Action]:
    batches: dict[Kind, Iterator[int]] = defaultdict(count)
    return [
        Action(
            device if each.stage is None else each.stage,
            each.kind,
            next(batches[each.kind]) if each.micro_batch is None else each.micro_batch,
        )
        for each in passes
    ]


def _named(devices: int, forwards: int, trains: bool) -> Iterator[tuple[str, Rows]]:
    """The catalogue's schedules that give a device so many forward passes."""
    for chunks in range(1, min(_MOST_CHUNKS, limits.STAGES // devices) + 1):
        for name, entry in SCHEDULES.items() if forwards % chunks == 0 else ():
            is_flexible = entry.chunks > 1 and chunks > 1 and not entry.fixed_chunks
            if entry.generate and entry.is_portable and (chunks == entry.chunks or is_flexible):
                with suppress(ScenarioError):
                    placement = entry.place(devices, chunks)
                    schedule = entry.schedule(placement, forwards // chunks, trains)
                    yield name, schedule.only(*PASSES).rows


def _is_whole(order: TracedOrder) -> bool:
    """Whether every stage takes every micro-batch forward once, and back once or never."""
    actions = [each for row in order.rows for each in row]
    forwards = Counter((a.stage, a.micro_batch) for a in actions if a.kind is Kind.F)
    backwards = Counter((a.stage, a.micro_batch) for a in actions if a.kind in (Kind.B, Kind.W))
    stages, batches = len(order.placement), order.micro_batches
    is_grid = all(stage < stages and batch < batches for stage, batch in forwards)
    is_grid &= len(forwards) == forwards.total() == stages * batches
    return all(order.rows) and is_grid and (not backwards or backwards == forwards)
