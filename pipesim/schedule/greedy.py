"""Building a schedule for given stage times by playing the step forward, greedily.

Whenever a device is free it takes a forward or an input gradient whose input has arrived. Weight
gradients are kept back to fill its waits, or until their memory is needed. No one rule for these
choices is best for all costs, so the caller tries several `Policy`s and times them with the engine.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from math import inf
from typing import Literal, NamedTuple

from pipesim.schedule.actions import Action, Kind, Schedule


class StageLoad(NamedTuple):
    device: int
    times_s: dict[Kind, float]
    """Of F, I and W."""
    size: float
    """What one micro-batch holds from its forward until its weight gradient."""


class Hop(NamedTuple):
    source: int
    target: int
    delay_s: float


class Problem(NamedTuple):
    stages: Sequence[StageLoad]
    hops: Sequence[Hop]
    """Forward. Each is also taken backward."""
    room: Sequence[float]
    """For each device, the most that its stages may hold. One micro-batch of each must fit."""
    micro_batches: int


class Policy(NamedTuple):
    prefers: Literal["forward", "backward", "alternate"]
    """When both could start."""
    fills_from: float
    """The shortest wait, as a share of a weight gradient's time, that is filled with one."""
    depth: float
    """A stage may have this many forwards ahead of its backwards for each stage after it."""


_WITH_ROOM = Policy("alternate", 0.5, 2)
"""Nearest to the bound where a device may hold 2p micro-batches, as in ZB-H2."""


def policies() -> Iterator[Policy]:
    """The most promising first, since a large step gets only a few."""
    yield _WITH_ROOM
    for depth in (1e9, 2, 1.5, 1):
        for fills_from in (1.0, 0.0, 0.5):
            for prefers in ("alternate", "backward", "forward"):
                if (policy := Policy(prefers, fills_from, depth)) != _WITH_ROOM:
                    yield policy


@dataclass
class _Line:
    """One stage's forwards, or its input gradients, which go in micro-batch order."""

    stage: int
    kind: Kind
    needs: list[tuple["_Line", float]] = field(default_factory=list)
    wakes: set[int] = field(default_factory=set)
    ends_s: list[float] = field(default_factory=list)

    def ready_s(self) -> float:
        """When its next action could start; infinite while that is not known."""
        batch, ready_s = len(self.ends_s), 0.0
        for line, delay_s in self.needs:
            if batch >= len(line.ends_s):
                return inf
            ready_s = max(ready_s, line.ends_s[batch] + delay_s)
        return ready_s


@dataclass
class _Device:
    room: float
    forwards: list[_Line] = field(default_factory=list)
    backwards: list[_Line] = field(default_factory=list)
    kept_back: deque[Action] = field(default_factory=deque)
    row: list[Action] = field(default_factory=list)
    last_pass: Kind = Kind.I
    free_s: float = 0.0


def play(problem: Problem, policy: Policy) -> Schedule:
    return _Game(problem, policy).play()


class _Game:
    def __init__(self, problem: Problem, policy: Policy):
        self.problem, self.policy = problem, policy
        stages = range(len(problem.stages))
        forwards = [_Line(stage, Kind.F) for stage in stages]
        self.backwards = [_Line(stage, Kind.I, [(forwards[stage], 0.0)]) for stage in stages]
        self.held = [0] * len(stages)
        for source, target, delay_s in problem.hops:
            for lines, before, after in (
                (forwards, source, target),
                (self.backwards, target, source),
            ):
                lines[after].needs.append((lines[before], delay_s))
                lines[before].wakes.add(problem.stages[after].device)
        self.devices = [_Device(room) for room in problem.room]
        for stage in reversed(stages):  # later stages first, which frees memory soonest
            device = self.devices[problem.stages[stage].device]
            device.forwards.append(forwards[stage])
            device.backwards.append(self.backwards[stage])

    def play(self) -> Schedule:
        turns = [(0.0, rank) for rank in range(len(self.devices))]
        while turns:
            now_s, rank = heappop(turns)
            device = self.devices[rank]
            if now_s < device.free_s:
                continue
            line, next_s = self._choose(device, now_s)
            if line:
                self._take_pass(device, line, now_s)
                for other in line.wakes:
                    heappush(turns, (device.free_s, other))
            elif device.kept_back and self._is_worth_filling(device, next_s - now_s):
                action = device.kept_back.popleft()
                self.held[action.stage] -= 1
                self._take(device, action, now_s)
            else:
                if next_s < inf:
                    heappush(turns, (next_s, rank))
                continue
            heappush(turns, (device.free_s, rank))
        return Schedule.from_rows([device.row for device in self.devices])

    def _choose(self, device: _Device, now_s: float) -> tuple[_Line | None, float]:
        """A line that can go now or, failing that, when the first one can."""
        prefers, next_s = self.policy.prefers, inf
        forward_first = prefers == "forward" or (
            prefers == "alternate" and device.last_pass is Kind.I
        )
        first, second = device.forwards, device.backwards
        for line in first + second if forward_first else second + first:
            ready_s = line.ready_s()
            if ready_s < next_s and (line.kind is Kind.I or self._may_forward(device, line)):
                if ready_s <= now_s:
                    return line, now_s
                next_s = ready_s
        return None, next_s

    def _may_forward(self, device: _Device, line: _Line) -> bool:
        stages, done = self.problem.stages, len(line.ends_s)
        ahead = done - len(self.backwards[line.stage].ends_s)
        later_stages = len(stages) - 1 - line.stage
        if done == self.problem.micro_batches or ahead > self.policy.depth * later_stages:
            return False
        # Each of the device's stages keeps room for one micro-batch, so that none is ever shut out.
        needed = sum(
            stages[each.stage].size * max(1, self.held[each.stage] + (each is line))
            for each in device.forwards
        )
        return needed <= device.room

    def _is_worth_filling(self, device: _Device, wait_s: float) -> bool:
        weight_grad_s = self.problem.stages[device.kept_back[0].stage].times_s[Kind.W]
        return wait_s >= self.policy.fills_from * weight_grad_s

    def _take_pass(self, device: _Device, line: _Line, now_s: float) -> None:
        action = Action(line.stage, line.kind, len(line.ends_s))
        self._take(device, action, now_s)
        line.ends_s.append(device.free_s)
        device.last_pass = line.kind
        if line.kind is Kind.F:
            self.held[line.stage] += 1
        else:
            device.kept_back.append(Action(line.stage, Kind.W, action.micro_batch))

    def _take(self, device: _Device, action: Action, now_s: float) -> None:
        device.row.append(action)
        device.free_s = now_s + self.problem.stages[action.stage].times_s[action.kind]
