"""`split: memory`: the fewest devices that hold the model.

A simple sum of sizes proposes each packing and the real memory model judges it. What that finds on
each device, such as the micro-batches in flight, corrects the sum for the next proposal.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

from pipesim import limits
from pipesim.cost.layers import LayerCosts
from pipesim.cost.memory import MemoryCurve
from pipesim.errors import ScenarioError
from pipesim.hardware.cluster import devices_of
from pipesim.partition.packing import (
    Item,
    Load,
    Packed,
    Packer,
    Room,
    in_any_order,
    in_order,
    most_even,
)
from pipesim.scenario import Scenario
from pipesim.scenario.layout import StageEntry
from pipesim.scenario.units import format_bytes
from pipesim.schedule.catalogue import WRITTEN, entry_for
from pipesim.simulation.layout import cost_layers
from pipesim.simulation.resolve import complete, resolve
from pipesim.simulation.setup import Setup

_KEY = "pipeline.split"
_PROPOSALS = 6
_DOUBTFUL_LEVEL = 1.25
"""A correction comes from another packing, so one that seems this full may still fit."""


def packed(scenario: Scenario, prepare: Callable[[Scenario], Setup]) -> Setup:
    """`prepare` sets up a scenario whose stages are written out.

    Where the devices on offer are too few, the result uses them all, overflows and says why.
    """
    _check(scenario)
    search = _Search(scenario, prepare)
    fitting = _first(search.counts, search.fitting)
    if fitting and fitting.partition.devices <= search.offered:
        return fitting
    setup = search.overflowing()
    advice = "no number of them does. Use larger devices or smaller micro-batches."
    if fitting:
        advice = f"it takes {fitting.partition.devices} pipeline ranks."
    warning = f"`split: memory` found no way to hold the model on the devices given: {advice}"
    return replace(setup, layout=replace(setup.layout, doubts=(*setup.layout.doubts, warning)))


class _Search:
    def __init__(self, scenario: Scenario, prepare: Callable[[Scenario], Setup]):
        hardware, parallel, pipeline = scenario.hardware, scenario.parallel, scenario.pipeline
        replicas = parallel.data or 1
        if hardware.count and parallel.pipeline and not parallel.data:
            replicas = max(1, hardware.count // (parallel.pipeline * parallel.ranks_per_layer))
        self._scenario, self._prepare = scenario.updated(parallel={"data": replicas}), prepare
        self._width = replicas * parallel.ranks_per_layer
        if hardware.count and hardware.count < self._width:
            message = f"is {hardware.count}, but one pipeline rank takes {self._width} devices."
            raise ScenarioError(f"{message} Raise it.", "hardware.count")
        listed = len(hardware.device) if isinstance(hardware.device, list) else None
        bounds = (parallel.pipeline, hardware.count and hardware.count // self._width, listed)
        self.offered = min(filter(None, (*bounds, limits.PIPELINE_RANKS)))

        step = entry_for(pipeline.schedule).copies
        smallest, placement, graph = resolve(self._on(step))
        assert graph
        costs = cost_layers(smallest, graph)
        self._items = _items(costs)
        self._static_bytes = Load().plus_all(self._items).static_bytes
        most_stages = min(len(self._items), limits.STAGES)
        most = min(most_stages * step // len(placement), listed or limits.PIPELINE_RANKS)
        self.counts = range(step, most + 1, step)
        if not self.counts or step > self.offered:
            message = (
                f"{pipeline.schedule} needs {len(placement)} layers and {step} devices or more."
            )
            raise ScenarioError(f"{message} Try 1f1b.", "pipeline.schedule")
        self._takes_any_placement = len(placement) == 1 and pipeline.chunks is None
        largest_bytes = max(room.capacity_bytes for room in self._rooms(listed or 1))
        _check_each_layer_fits(costs, largest_bytes)

    def fitting(self, devices: int) -> Setup | None:
        if self._static_bytes > sum(room.capacity_bytes for room in self._rooms(devices)):
            return None
        for pack in self._packers(devices):
            rooms, tried = self._rooms(devices), list[list[Packed]]()
            while len(tried) < _PROPOSALS:
                stages = most_even(pack, rooms, _DOUBTFUL_LEVEL if tried else 1.0)
                if not stages or stages in tried:
                    break
                tried.append(stages)
                used = {device for stage in stages for device in stage.devices}
                if len(used) <= max(used):  # a listed device in between is too small for any layer
                    break
                setup = self._set_up(stages)
                curves = list(setup.memory_curves())
                if all(curve.excess_bytes <= 0 for curve in curves):
                    return setup
                rooms[: len(curves)] = [_measured(d, each, stages) for d, each in enumerate(curves)]
        return None

    def overflowing(self) -> Setup:
        """The weights spread evenly over the devices on offer, or with no bound, that they need."""
        counts = [count for count in self.counts if count <= self.offered]
        devices = counts[-1]
        if self.offered == limits.PIPELINE_RANKS:
            devices = next((n for n in counts if self._in_order(n)(self._rooms(n), 1.0)), devices)
        rooms = self._rooms(devices)
        holds_all = 1 + self._static_bytes / max(1, min(room.capacity_bytes for room in rooms))
        stages = most_even(self._in_order(devices), rooms, holds_all)
        assert stages
        return self._set_up(stages)

    def _packers(self, devices: int) -> Iterator[Packer]:
        """Model order comes first, since it sends the least between devices."""
        yield self._in_order(devices)
        if self._takes_any_placement and devices > 1:
            yield partial(in_any_order, self._items)

    def _in_order(self, devices: int) -> Packer:
        return partial(in_order, self._items, complete(self._on(devices), None)[1])

    def _rooms(self, devices: int) -> list[Room]:
        held = devices_of(self._scenario.hardware, devices)[:devices]
        return [Room(device.capacity_bytes) for device in held]

    def _set_up(self, stages: Sequence[Packed]) -> Setup:
        written = [
            StageEntry(layers=[item.name for item in stage.items], device=stage.devices[0])
            for stage in stages
        ]
        scenario = self._on(1 + max(max(stage.devices) for stage in stages))
        return self._prepare(scenario.updated(pipeline={"stages": written}))

    def _on(self, devices: int) -> Scenario:
        device, count = self._scenario.hardware.device, self._scenario.hardware.count
        return self._scenario.updated(
            parallel={"pipeline": devices},
            pipeline={"split": None},
            hardware={
                "device": device[:devices] if isinstance(device, list) else device,
                "count": count and devices * self._width,
            },
        )


def _check(scenario: Scenario) -> None:
    pipeline = scenario.pipeline
    if pipeline.placement or entry_for(pipeline.schedule) is WRITTEN:
        fixed_by = "`placement`" if pipeline.placement else "a written schedule"
        message = f"`memory` chooses the devices, but {fixed_by} fixes them. Remove one of the two."
        raise ScenarioError(message, _KEY)


def _first(counts: range, attempt: Callable[[int], Setup | None]) -> Setup | None:
    """More devices do not always help, so small counts are all tried. Large ones are bisected."""
    attempt, low, high = cache(attempt), 0, 0
    while not attempt(counts[high]):
        if high == len(counts) - 1:
            return None
        low, high = high + 1, min(high + 1 + high // 8, len(counts) - 1)
    return attempt(counts[bisect_left(counts, True, low, high, key=lambda n: bool(attempt(n)))])


def _static_bytes(costs: LayerCosts, *weights: str) -> int:
    return sum(costs.state.static(costs.state.of(weights)))


def _items(costs: LayerCosts) -> list[Item]:
    """A loss counts with the layer that it reads."""
    graph, items = costs.graph, []
    for layer in graph.layers:
        tied = {name for name in layer.weights if len(graph.users[name]) > 1}
        parts = [costs.of(each, 0) for each in (layer, *graph.losses_on(layer))]
        rises_bytes = [
            max(part.memory.forward_peak_bytes - part.saved_bytes, part.memory.backward_rise_bytes)
            for part in parts
        ]
        own_bytes = _static_bytes(costs, *(name for name in layer.weights if name not in tied))
        tied_bytes = {name: _static_bytes(costs, name) for name in tied}
        saved_bytes = sum(part.saved_bytes for part in parts)
        items.append(
            Item(layer.name, layer.inputs, own_bytes, tied_bytes, saved_bytes, max(rises_bytes))
        )
    return items


def _check_each_layer_fits(costs: LayerCosts, capacity_bytes: float) -> None:
    for layer in costs.graph.layers:
        sizes_bytes = {name: _static_bytes(costs, name) for name in layer.weights}
        if (need_bytes := sum(sizes_bytes.values())) > capacity_bytes:
            largest = max(sizes_bytes, key=sizes_bytes.__getitem__)
            what = f"the layer {layer.name!r}, whose largest weight is {largest!r},"
            if sizes_bytes[largest] > capacity_bytes:
                what, need_bytes = (
                    f"{largest!r}, in the layer {layer.name!r},",
                    sizes_bytes[largest],
                )
            state = " with its gradient and optimizer state" * costs.job.trains
            raise ScenarioError(
                f"{what} fits no device. It takes {format_bytes(need_bytes)}{state}, and the "
                f"largest device has {format_bytes(capacity_bytes)} for tensors. Use larger "
                "devices, or make it smaller.",
                _KEY,
            )


def _measured(device: int, curve: MemoryCurve, stages: Sequence[Packed]) -> Room:
    """The room for which the simple sum gives the peak that was found."""
    load = Load().plus_all(
        [item for each in stages if device in each.devices for item in each.items]
    )
    activations_bytes = float(curve.bytes_by_kind["activations"].max())
    room = Room(
        curve.capacity_bytes, activations_bytes / load.saved_bytes if load.saved_bytes else 1
    )
    return room._replace(overhead_bytes=curve.peak_bytes - room.need_bytes(load))
