"""The named schedules: where each puts its stages, what generates it, and its traits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.ops.tensors import Array
from pipesim.partition.stages import Placement
from pipesim.schedule import patterns, ticks
from pipesim.schedule.actions import Kind, Schedule

Placer = Callable[[int, int], Placement]
"""From the counts of devices and chunks."""


def looped(devices: int, chunks: int) -> Placement:
    return [(stage % devices,) for stage in range(devices * chunks)]


def folded(devices: int, chunks: int) -> Placement:
    """Down the devices and back up, so that the first and last stage of a V share a device."""
    down = [(device,) for device in range(devices)]
    return [place for chunk in range(chunks) for place in (down[::-1] if chunk % 2 else down)]


def mirrored(devices: int, chunks: int) -> Placement:
    if devices % 2:
        message = f"dualpipe needs an even number of devices, not {devices}. Try dualpipe-v."
        raise ScenarioError(message, "parallel.pipeline")
    return [(stage, devices - 1 - stage) for stage in range(devices)]


Generator = Callable[[Placement, int, bool], Schedule]
"""From the placement, the number of micro-batches and whether the step trains."""


@dataclass(frozen=True)
class Entry:
    """All that the rest of pipesim knows of a schedule. Nothing else tests for its name."""

    name: str
    description: str
    generate: Generator | None
    """None where the order is not known from those alone."""
    place: Placer = looped
    chunks: int = 1
    """Stages on each device, unless the scenario says otherwise. With 1, any placement does."""
    fixed_chunks: bool = False
    copies: int = 1
    """How many devices hold each stage."""
    splits_backward: bool = False
    """Whether it puts weight gradients off, to fill the gaps."""
    pairs_passes: bool = False
    """Whether it is meant to run a forward beside a backward, which hides the experts' traffic."""
    flushes: bool = True
    """Whether the weights are updated once, after all micro-batches."""
    has_barriers: bool = False
    is_searched: bool = False
    """Whether it is built for the actual stage times."""
    differs_in_inference: bool = True
    """False if its forward passes alone are those of an earlier entry."""
    leaner: str | None = None
    """A schedule for the same stages that holds less."""

    @property
    def is_portable(self) -> bool:
        """Whether rows of passes say all of it, as in PyTorch's schedule files."""
        return self.flushes and self.copies == 1 and not self.has_barriers

    def schedule(self, placement: Placement, micro_batches: int, trains: bool) -> Schedule:
        assert self.generate
        return self.generate(placement, micro_batches, trains)


def for_any_placement(
    name: str, description: str, generate: Callable[[Placement, int], Schedule], **traits: Any
) -> Entry:
    def either(placement: Placement, micro_batches: int, trains: bool) -> Schedule:
        if trains:
            return generate(placement, micro_batches)
        return ticks.gpipe(placement, micro_batches).only(Kind.F)

    return Entry(name, description, either, **traits)


def for_own_placement(
    name: str,
    description: str,
    generate: Callable[[int, int, int], Schedule],
    place: Placer = looped,
    **traits: Any,
) -> Entry:
    """`generate` takes the counts of devices, chunks and micro-batches. Only a loop can have any
    number of chunks."""
    fixed_chunks = place is not looped

    def relabelled(placement: Placement, micro_batches: int, trains: bool) -> Schedule:
        devices = 1 + max(map(max, placement))
        chunks = 2 if fixed_chunks else -(-len(placement) // devices)
        own = place(devices, chunks)
        schedule = generate(devices, chunks, micro_batches)
        if list(own) != list(placement):
            device = _labels(own, placement)[schedule.device]
            schedule = replace(schedule, device=device).select(np.argsort(device, kind="stable"))
        return schedule if trains else schedule.only(Kind.F)

    return Entry(name, description, relabelled, place, 2, fixed_chunks, **traits)


def _labels(own: Placement, placement: Placement) -> Array:
    """For each of a schedule's own devices, the device that stands in for it."""
    labels = [devices[0] for devices in placement]
    if len(own) != len(placement) or [
        tuple(labels[device] for device in devices) for devices in own
    ] != list(placement):
        flexible = [name for name, entry in SCHEDULES.items() if entry.chunks == 1]
        raise ScenarioError(
            f"this schedule needs its stages on the devices {[each[0] for each in own]}, not "
            f"{labels}. Leave the devices out, or use one that takes any placement: "
            f"{', '.join(flexible)}.",
            "pipeline.schedule",
        )
    return np.array(labels, np.int16)


# Simplest first, since of equally fast plans the earliest wins.
_ENTRIES = (
    for_any_placement(
        "1f1b",
        "After a warm-up, one forward and one backward in turn. GPipe's time in less memory.",
        ticks.one_f_one_b,
    ),
    for_own_placement(
        "interleaved-1f1b",
        "1F1B over several stages on each device: less bubble, more transfers.",
        patterns.interleaved_1f1b,
    ),
    for_any_placement(
        "zb-h1",
        "1F1B with weight gradients put off to fill the bubble.",
        ticks.zb_h1,
        splits_backward=True,
        differs_in_inference=False,
    ),
    for_own_placement(
        "interleaved-zb",
        "Interleaved 1F1B with weight gradients put off.",
        patterns.interleaved_zb,
        splits_backward=True,
        differs_in_inference=False,
    ),
    for_own_placement(
        "zb-v",
        "Two stages on each device in a V, so the first and the last share a device.",
        patterns.zb_v,
        folded,
        splits_backward=True,
    ),
    for_own_placement(
        "dualpipe-v",
        "DualPipe folded into a V, so every weight is held once.",
        patterns.dualpipe_v,
        folded,
        pairs_passes=True,
        splits_backward=True,
    ),
    for_any_placement(
        "gpipe",
        "Every forward, then every backward. Holds all micro-batches at once.",
        ticks.gpipe,
        differs_in_inference=False,
        leaner="1f1b",
    ),
    for_own_placement(
        "looped-bfs",
        "Several stages on each device, each run for all micro-batches in turn.",
        patterns.looped_bfs,
        leaner="interleaved-1f1b",
    ),
    for_own_placement(
        "dualpipe",
        "Two pipelines in opposite directions. Every weight is held twice.",
        patterns.dualpipe,
        mirrored,
        copies=2,
        pairs_passes=True,
        splits_backward=True,
        leaner="dualpipe-v",
    ),
    Entry(
        "lockstep",
        "Every device computes and then all exchange, cycle by cycle, as IPUs do.",
        ticks.lockstep,
        has_barriers=True,
    ),
    for_any_placement(
        "pipedream",
        "1F1B with no flush. Weights go stale, so parity fails by design.",
        ticks.pipedream,
        flushes=False,
    ),
    Entry(
        "auto",
        "Built for the actual stage times, within the memory or `max_in_flight`.",
        None,
        splits_backward=True,
        is_searched=True,
    ),
)
SCHEDULES = {entry.name: entry for entry in _ENTRIES}
PLAIN = _ENTRIES[0]
"""The default, and what a plan is compared with."""
WRITTEN = Entry("written", "The scenario's own rows, or those of a file.", None)


def entry_for(schedule: object) -> Entry:
    """For any value of `pipeline.schedule`."""
    return SCHEDULES.get(schedule, WRITTEN) if isinstance(schedule, str) else WRITTEN
