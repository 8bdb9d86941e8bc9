"""Buffer reuse for inference: where in one block of memory each activation of a stage lives.

Time is counted in operators. A tensor is alive from the operator that writes it to the last that
reads it, both included, and two tensors may share bytes only if they are never alive together:

    operator   0   1   2   3
    a          |-----------|    read again after the branch b, c
    b              |---|
    c                  |---|
    d                      |    may take b's bytes, but not a's or c's

A device runs one stage at a time, so its arena is the largest of its stages'.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from pipesim.model.graph import Graph, Layer, output_bindings
from pipesim.ops.views import View
from pipesim.partition.stages import Partition

ALIGNMENT_BYTES = 64

Site = tuple[str, str]
"""A layer, and a node of its body."""


class Lifetime(NamedTuple):
    size_bytes: int
    first: int
    last: int


class Slot(NamedTuple):
    offset_bytes: int
    size_bytes: int


@dataclass(frozen=True)
class ArenaPlan:
    """Covers what the stage computes. What it is sent, and the host's data, lie outside."""

    slots: Mapping[Site, Slot]

    @property
    def size_bytes(self) -> int:
        return max((offset + size for offset, size in self.slots.values()), default=0)

    @property
    def unshared_bytes(self) -> int:
        """What the same tensors would take with a buffer each."""
        return sum(slot.size_bytes for slot in self.slots.values())


def plan_stage(partition: Partition, stage: int) -> ArenaPlan:
    assert partition.graph
    sent = [name for edge in partition.edges if edge.source == stage for name in edge.tensors]
    leaving = {*sent, *partition.graph.outputs}
    return plan_arena(partition.graph, partition.stages[stage].layers, leaving)


def plan_arena(graph: Graph, layers: Sequence[Layer], leaving: Collection[str]) -> ArenaPlan:
    """`leaving` names the outputs that must last to the end of the stage."""
    lives = lifetimes(graph, layers, leaving)
    return ArenaPlan(dict(zip(lives, pack(tuple(lives.values())), strict=True)))


def lifetimes(
    graph: Graph, layers: Sequence[Layer], leaving: Collection[str]
) -> dict[Site, Lifetime]:
    """A view has no entry: reading it keeps alive the tensor that it looks at."""
    born: dict[Site, tuple[int, int]] = {}
    last: dict[Site | None, int] = {}
    home_of_output: dict[str, Site | None] = {}
    now = 0
    for layer in layers:
        specs = graph.specs_inside(layer)
        home = dict(zip(layer.body.inputs, map(home_of_output.get, layer.inputs), strict=True))
        for name, op, operands in layer.body.nodes:
            for operand in operands:
                last[home.get(operand)] = now
            if isinstance(op, View):
                home[name] = home.get(operands[0]) if operands else None
            else:
                home[name] = site = (layer.name, name)
                born[site], last[site] = (specs[name].size_bytes, now), now
            now += 1
        home_of_output |= {name: home[local] for local, name in output_bindings(layer)}
    last |= {home_of_output.get(name): now - 1 for name in leaving}
    return {site: Lifetime(size, first, last[site]) for site, (size, first) in born.items()}


@lru_cache(maxsize=256)
def pack(lives: tuple[Lifetime, ...]) -> tuple[Slot, ...]:
    """Largest first, each at the lowest offset that is free for its whole life."""
    slots: dict[int, Slot] = {}
    operators = 1 + max((life.last for life in lives), default=0)
    taken_at: list[list[Slot]] = [[] for _ in range(operators)]
    for index in sorted(range(len(lives)), key=lambda each: -lives[each].size_bytes):
        size, first, last = lives[index]
        size += -size % ALIGNMENT_BYTES
        during = taken_at[first : last + 1]
        offset = 0
        for other in sorted(set().union(*during)):
            if offset + size <= other.offset_bytes:
                break
            offset = max(offset, other.offset_bytes + other.size_bytes)
        slots[index] = Slot(offset, size)
        for taken in during:
            taken.append(slots[index])
    return tuple(slots[index] for index in range(len(lives)))
