"""Putting layers on devices by size, in model order or in any order."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from itertools import chain, pairwise
from typing import NamedTuple

from pipesim.partition.stages import Placement

_BISECTIONS = 8
_MOST_DEAD_ENDS = 500
"""Bin packing is NP-hard. Past this many, the devices count as too few."""


class Item(NamedTuple):
    """A layer, by what it needs of a device."""

    name: str
    inputs: tuple[str, ...]
    own_bytes: int
    """The weights that no other layer uses, with their gradients and optimizer state."""
    tied_bytes: Mapping[str, int]
    """The same for each tied weight. A device holds it once."""
    saved_bytes: int
    rise_bytes: int


class Load(NamedTuple):
    """Some layers on one device."""

    static_bytes: int = 0
    saved_bytes: int = 0
    rise_bytes: int = 0
    tied: frozenset[str] = frozenset()

    def plus(self, item: Item) -> "Load":
        added = {name: size for name, size in item.tied_bytes.items() if name not in self.tied}
        return Load(
            self.static_bytes + item.own_bytes + sum(added.values()),
            self.saved_bytes + item.saved_bytes,
            max(self.rise_bytes, item.rise_bytes),
            self.tied.union(added) if added else self.tied,
        )

    def plus_all(self, items: Sequence[Item]) -> "Load":
        return reduce(Load.plus, items, self)


class Room(NamedTuple):
    """A device. With the defaults only weights count, so it holds whatever the real one holds."""

    capacity_bytes: float
    in_flight: float = 0.0
    overhead_bytes: float = 0.0

    def need_bytes(self, load: Load) -> float:
        passing_bytes = self.in_flight * load.saved_bytes + load.rise_bytes if self.in_flight else 0
        return load.static_bytes + passing_bytes

    def holds(self, load: Load, level: float, share: float = 1.0) -> bool:
        """Within a `share` of what is free when the device is filled to `level`."""
        return self.need_bytes(load) <= share * (level * self.capacity_bytes - self.overhead_bytes)


class Packed(NamedTuple):
    """One stage."""

    items: Sequence[Item]
    devices: tuple[int, ...]


Packer = Callable[[Sequence[Room], float], list[Packed] | None]
"""The stages, if the layers go into these devices filled to this level."""


def most_even(pack: Packer, rooms: Sequence[Room], highest: float = 1.0) -> list[Packed] | None:
    """The packing that leaves the fullest device most to spare."""
    low, high, best = 0.0, highest, pack(rooms, highest)
    for _ in range(_BISECTIONS if best else 0):
        level = (low + high) / 2
        if stages := pack(rooms, level):
            high, best = level, stages
        else:
            low = level
    return best


def in_order(
    items: Sequence[Item], placement: Placement, rooms: Sequence[Room], level: float
) -> list[Packed] | None:
    """Runs of layers. A stage tries first the longest run that its share of its device holds."""
    chunks, begun, shares = Counter(chain(*placement)), Counter[int](), []
    for devices in placement:
        begun.update(devices)
        shares.append({device: begun[device] / chunks[device] for device in devices})

    def runs(stage: int, before: _Move) -> list[_Move]:
        steps, loads, fair = [], before.loads, 0
        stages_after = len(placement) - 1 - stage
        for end in range(before.choice + 1, len(items) - stages_after + 1):
            grown = {device: loads[device].plus(items[end - 1]) for device in placement[stage]}
            if not all(rooms[device].holds(load, level) for device, load in grown.items()):
                break
            steps.append(_Move(end, loads := loads | grown))
            fair += all(rooms[d].holds(grown[d], level, shares[stage][d]) for d in grown)
        ordered = steps[:fair][::-1] + steps[fair:]
        return [step for step in ordered if stages_after or step.choice == len(items)]

    # With one stage on each device, only a small device in the way can make the longest run wrong.
    patience = _MOST_DEAD_ENDS if max(chunks.values()) > 1 else len(rooms)
    if not (ends := _backtrack(runs, len(placement), len(rooms), patience)):
        return None
    return list(map(Packed, (items[start:end] for start, end in pairwise([0, *ends])), placement))


def in_any_order(items: Sequence[Item], rooms: Sequence[Room], level: float) -> list[Packed] | None:
    """Largest first, each where it adds least. A device may get several stages."""
    bundles = sorted(_bundles(items), key=lambda each: -Load().plus_all(each).static_bytes)

    def places(bundle: int, before: _Move) -> list[_Move]:
        loads = before.loads
        unlike = {(rooms[device], loads[device]): device for device in reversed(loads)}
        grown = {device: loads[device].plus_all(bundles[bundle]) for device in unlike.values()}
        ordered = sorted(grown, key=lambda d: (grown[d].static_bytes - loads[d].static_bytes, d))
        return [_Move(d, loads | {d: grown[d]}) for d in ordered if rooms[d].holds(grown[d], level)]

    if not (devices := _backtrack(places, len(bundles), len(rooms), _MOST_DEAD_ENDS)):
        return None
    placed = zip(bundles, devices, strict=True)
    return _stages(items, {item.name: device for bundle, device in placed for item in bundle})


class _Move(NamedTuple):
    choice: int
    loads: dict[int, Load]
    """Of each device, after the choice."""


def _backtrack(
    options: Callable[[int, _Move], list[_Move]], depth: int, devices: int, patience: int
) -> list[int] | None:
    """The first `depth` choices that can all be made, each from the options after the last."""
    stack = [iter(options(0, _Move(0, dict.fromkeys(range(devices), Load()))))]
    choices: list[int] = []
    dead_ends = 0
    while stack and dead_ends <= patience:
        if step := next(stack[-1], None):
            choices[len(stack) - 1 :] = [step.choice]
            if len(choices) == depth:
                return choices
            stack.append(iter(options(len(choices), step)))
        else:
            stack.pop()
            dead_ends += 1
    return None


def _bundles(items: Sequence[Item]) -> list[list[Item]]:
    """A layer with no weights stays with the last layer that it reads."""
    bundles: list[list[Item]] = []
    bundle_of: dict[str, int] = {}
    for item in items:
        sources = [bundle_of[name] for name in item.inputs if name in bundle_of]
        if item.own_bytes or item.tied_bytes or not sources:
            bundle_of[item.name] = len(bundles)
            bundles.append([item])
        else:
            bundle_of[item.name] = max(sources)
            bundles[max(sources)].append(item)
    return bundles


def _stages(items: Sequence[Item], device_of: Mapping[str, int]) -> list[Packed]:
    """Devices take turns, and in its turn a device takes every layer that it can run.

    One that can finish goes first, so that independent branches become stages of their own.
    """
    waiting: dict[int, list[Item]] = {}
    for item in items:
        waiting.setdefault(device_of[item.name], []).append(item)
    position = {item.name: index for index, item in enumerate(items)}
    stages, pending = [], set(position)

    def runnable(device: int) -> list[Item]:
        taken: dict[str, Item] = {}
        for item in waiting[device]:
            if all(name in taken or name not in pending for name in item.inputs):
                taken[item.name] = item
        return list(taken.values())

    while waiting:
        turns = sorted(waiting, key=lambda device: position[waiting[device][0].name])
        device = next(
            (each for each in turns if len(runnable(each)) == len(waiting[each])), turns[0]
        )
        stages.append(Packed(runnable(device), (device,)))
        pending.difference_update(item.name for item in stages[-1].items)
        if rest := [item for item in waiting.pop(device) if item.name in pending]:
            waiting[device] = rest
    return stages
