"""One rank's steps, cut into passes. A pass runs from its first compute to its last."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.importing.traces.events import Events, RankEvents, Role, read_trace
from pipesim.ops.tensors import Array
from pipesim.schedule.actions import Kind

_CELL = re.compile(r"(?<!\d)(\d{1,4})([FBIW])(\d{1,9})")
_LEAST_FORWARD_SHARE = 0.1
"""Of the longest run of operators. Without a backward to count, shorter ones are bookkeeping."""
_ALIKE_SHARE = 0.5
"""A run that takes this share of a forward pass's time could be another."""


class Pass(NamedTuple):
    kind: Kind
    start_s: float
    end_s: float
    posts: int
    """The sends and receives that the rank has posted since its previous pass."""
    stage: int | None = None
    micro_batch: int | None = None
    """As far as an annotation says."""

    @property
    def duration_s(self) -> float:
        return self.end_s - self.start_s


@dataclass(frozen=True)
class TracedStep:
    start_s: float
    end_s: float
    passes: list[Pass]
    posts: int
    opening_s: float
    """Loading and computing before the first pass."""
    loading_s: float
    """In the data loader, between passes."""
    closing_s: float
    """Computing after the last pass."""

    @property
    def letters(self) -> str:
        return "".join(each.kind.name for each in self.passes)


class OperatorTimes(NamedTuple):
    median_s: float
    calls: int


@dataclass(frozen=True)
class TracedRank:
    path: Path
    rank: int
    world_size: int | None
    steps: dict[int, TracedStep]
    operators: dict[str, OperatorTimes]


class _Run(NamedTuple):
    """Operators of one direction with no post between them."""

    is_backward: bool
    issued_s: float
    start_s: float
    end_s: float
    posts: int
    """How many came before it in the step."""

    @property
    def duration_s(self) -> float:
        return self.end_s - self.start_s


_Labelled = tuple[_Run, Kind, int | None, int | None]


def read_rank(path: Path) -> TracedRank:
    trace = read_trace(path)
    steps, busy_until_s = {}, -np.inf
    for number, start_s, end_s in _step_spans(trace):
        if step := _step(trace, start_s, end_s, busy_until_s):
            steps[number], busy_until_s = step, step.end_s
    if not steps:
        message = "this trace has no forward pass. Profile whole steps, with the CPU's activity."
        raise ScenarioError(message, file=str(path))
    return TracedRank(path, _rank_of(trace, path), trace.world_size, steps, _operators(trace))


def _rank_of(trace: RankEvents, path: Path) -> int:
    if trace.rank is not None:
        return trace.rank
    named = re.search(r"rank\D?(\d+)", path.name, re.IGNORECASE)
    return int(named[1]) if named else 0


def _operators(trace: RankEvents) -> dict[str, OperatorTimes]:
    order = np.argsort(trace.work.name)
    names, starts = np.unique(trace.work.name[order], return_index=True)
    durations_s = np.split(trace.work.duration_s[order], starts[1:])
    return {
        trace.names[name]: OperatorTimes(float(np.median(each)), len(each))
        for name, each in zip(names, durations_s, strict=False)
    }


def _step_spans(trace: RankEvents) -> Iterator[tuple[int, float, float]]:
    """On the host. A profiler without a schedule marks no steps, so the updates end them."""
    if len(marks := trace.annotations.of(Role.STEP)):
        for name, start_s, end_s in zip(marks.name, marks.start_s, marks.end_s, strict=True):
            yield int(trace.names[name].partition("#")[2]), float(start_s), float(end_s)
    elif len(everything := trace.host.joined(trace.annotations)):
        ends_s = trace.annotations.of(Role.OPTIMIZER).end_s
        # Of several optimizers in a row, the last ends the step.
        backwards = np.searchsorted(trace.host.of(Role.BACKWARD).start_s, ends_s)
        ends_s = ends_s[np.diff(backwards, append=-1) != 0]
        bounds_s = [everything.start_s[0], *(ends_s if len(ends_s) else [everything.end_s.max()])]
        for number, (start_s, end_s) in enumerate(pairwise(bounds_s)):
            yield number, float(start_s), float(end_s)


def _step(
    trace: RankEvents, start_s: float, end_s: float, busy_until_s: float
) -> TracedStep | None:
    host, work = trace.host.issued_in(start_s, end_s), trace.work.issued_in(start_s, end_s)
    annotations = trace.annotations.issued_in(start_s, end_s)
    actions, loads = annotations.of(Role.ACTION), annotations.of(Role.LOADER)
    runs = list(_runs(host, work, actions.joined(loads).start_s, trace.arrivals_s))
    labelled = list(_annotated(runs, actions, trace.names)) or _unannotated(runs)
    if not any(kind is Kind.F for _, kind, _, _ in labelled):
        return None
    passes, posts, free_s = [], 0, float(work.start_s.min())
    for run, kind, stage, batch in labelled:
        begun_s = max(run.start_s, free_s)  # streams overlap, and an empty pass has no time
        free_s = max(run.end_s, begun_s)
        passes.append(Pass(kind, begun_s, free_s, run.posts - posts, stage, batch))
        posts = run.posts
    first_s, last_s = labelled[0][0].issued_s, labelled[-1][0].issued_s
    early, between = loads.issued_in(start_s, first_s), loads.issued_in(first_s, last_s)
    return TracedStep(
        # A GPU may run behind its host.
        start_s=max(start_s, min(busy_until_s, passes[0].start_s)),
        end_s=max(end_s, float(work.end_s.max())),
        passes=passes,
        posts=len(host.of(Role.POST)),
        opening_s=float(early.duration_s.sum() + work.issued_in(start_s, first_s).duration_s.sum()),
        loading_s=_exposed_s(between, passes),
        closing_s=float(work.duration_s[work.start_s >= free_s].sum()),
    )


def _exposed_s(loads: Events, passes: list[Pass]) -> float:
    """The part of the loading during which nothing computes."""
    times_s = np.array([(each.start_s, each.end_s) for each in passes])
    busy_s = np.cumsum([(0, each.duration_s) for each in passes])
    before_s, after_s = (
        np.interp(at_s, times_s.ravel(), busy_s) for at_s in (loads.start_s, loads.end_s)
    )
    return max(0.0, float((loads.duration_s - (after_s - before_s)).sum()))


def _runs(host: Events, work: Events, cuts_s: Array, arrivals_s: Array) -> Iterator[_Run]:
    is_post = host.role == Role.POST
    posts, operators = np.cumsum(is_post)[~is_post], host[~is_post]
    keys = np.stack([operators.role, posts, np.searchsorted(cuts_s, operators.start_s, "right")])
    firsts = np.flatnonzero(np.diff(keys, prepend=-1).any(axis=0))
    bounds = np.append(np.searchsorted(work.issued_s, operators.start_s[firsts]), len(work))
    for first, (low, high) in zip(firsts, pairwise(bounds), strict=True):
        if high > low:
            issued_s, is_backward = operators.start_s[first], operators.role[first] == Role.BACKWARD
            span_s = _without_waits(work[low:high], arrivals_s)
            yield _Run(bool(is_backward), float(issued_s), *span_s, int(posts[first]))


def _without_waits(work: Events, arrivals_s: Array) -> tuple[float, float]:
    """The span of the work, less the scraps that a wait for a transfer parts from the rest."""
    work = work[np.argsort(work.start_s)]
    ends_s, done_s = np.maximum.accumulate(work.end_s), np.cumsum(work.duration_s)
    before_s, after_s = done_s[:-1], done_s[-1] - done_s[:-1]
    arrived = np.searchsorted(arrivals_s, work.start_s[1:], "right")
    is_wait = arrived > np.searchsorted(arrivals_s, ends_s[:-1])
    is_wait &= work.start_s[1:] - ends_s[:-1] > np.minimum(before_s, after_s)
    first = np.flatnonzero(is_wait & (before_s < after_s)).max(initial=-1) + 1
    last = np.flatnonzero(is_wait & (before_s >= after_s)).min(initial=len(work) - 1)
    return float(work.start_s[first]), float(ends_s[last])


def _cells(name: str) -> list[tuple[Kind, int | None, int]]:
    """The passes that an annotation names: `Forward 3`, `PP:1F3`, `PP:(0F7;7B3)OVERLAP_F_B`."""
    if name.startswith("PP:"):
        return [(Kind[kind], int(stage), int(batch)) for stage, kind, batch in _CELL.findall(name)]
    return [(Kind[name[0]], None, int(name.split()[1]))]


def _annotated(runs: list[_Run], actions: Events, names: list[str]) -> Iterator[_Labelled]:
    issued_s = np.array([run.issued_s for run in runs])
    for name, start_s, end_s in zip(actions.name, actions.start_s, actions.end_s, strict=True):
        low, high = np.searchsorted(issued_s, (start_s, end_s))
        inside = runs[low:high]
        backward = [run for run in inside if run.is_backward]
        others = [run for run in inside if not run.is_backward]
        empty = _Run(False, float(start_s), -np.inf, -np.inf, runs[low - 1].posts if low else 0)
        for kind, stage, batch in _cells(names[name]) if runs else ():
            if kind is not Kind.F and backward:
                run = backward[0]._replace(end_s=backward[-1].end_s)
            else:
                run = max(others, key=lambda each: each.duration_s, default=empty)
            yield run, kind, stage, batch


def _unannotated(runs: list[_Run]) -> list[_Labelled]:
    """Each backward has one forward before it. The other runs are the schedule's bookkeeping."""
    backwards = [index for index, run in enumerate(runs) if run.is_backward]
    others = [
        i for i, run in enumerate(runs[: max(backwards, default=None)]) if not run.is_backward
    ]
    others.sort(key=lambda index: -runs[index].duration_s)
    if backwards:
        forwards = _forwards(runs, others, len(backwards))
    else:
        least_s = _LEAST_FORWARD_SHARE * max((run.duration_s for run in runs), default=0)
        forwards = [index for index in others if runs[index].duration_s > least_s]
    chosen = (runs[index] for index in sorted(backwards + forwards))
    return [(run, Kind.B if run.is_backward else Kind.F, None, None) for run in chosen]


def _forwards(runs: list[_Run], longest_first: list[int], count: int) -> list[int]:
    """The longest runs, but for those that open the step, as zeroing the gradients does.

    Before a rank's first post it can run one forward at most: it does if the later ones are one
    short.
    """
    later = [index for index in longest_first if runs[index].posts]
    if not 1 < count <= len(later) + 1:
        return longest_first[:count]
    least_s = _ALIKE_SHARE * runs[later[count - 2]].duration_s
    alike = [index for index in longest_first if runs[index].duration_s >= least_s]
    early = sorted(index for index in alike if not runs[index].posts)
    is_short = len(alike) - len(early) < count
    return (early[-1:] * is_short + later)[:count]
