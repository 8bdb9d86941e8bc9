"""`schedule: auto`: the fastest order of work that stays within the memory limit."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from math import inf

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.program.messages import find_routes
from pipesim.scenario import Scenario
from pipesim.schedule import greedy, ticks
from pipesim.schedule.actions import Kind, Schedule
from pipesim.schedule.catalogue import SCHEDULES, folded
from pipesim.search.auto.balanced import rebalanced
from pipesim.simulation.idle import peak_in_flight
from pipesim.simulation.layout import Layout, lay_out
from pipesim.simulation.setup import Setup

_SEARCH_ACTIONS = 90_000
"""Greedy schedules are tried until they add up to about this many actions."""

Score = tuple[float, float]
"""How far past the limit the fullest device is, and then the step time. Less is better."""


def automatic(scenario: Scenario, looped: Layout) -> tuple[Layout, Schedule]:
    options = [(*best_schedule(each), each) for each in _placements_for_auto(scenario, looped)]
    if scenario.pipeline.split == "balanced":
        moved = [rebalanced(layout, schedule) for _, schedule, layout in options]
        options += [(*best_schedule(each), each) for each in moved]
    _, schedule, layout = min(options, key=lambda option: option[0])
    return layout, schedule


def _placements_for_auto(scenario: Scenario, looped: Layout) -> Iterator[Layout]:
    """Unless the user has placed the stages, a V is tried beside the loop."""
    yield looped
    pipeline, partition = scenario.pipeline, looped.partition
    if not pipeline.is_placed and len(partition.stages) > partition.devices > 1:
        places = folded(partition.devices, len(partition.stages) // partition.devices)
        yield lay_out(scenario.updated(pipeline={"placement": [each[0] for each in places]}))


def best_schedule(layout: Layout) -> tuple[Score, Schedule]:
    """Every named schedule is a candidate too, so the result is never worse than one that fits."""
    scored = ((_score(layout, schedule), schedule) for schedule in _candidates(layout))
    return min(scored, key=lambda pair: pair[0])


def _candidates(layout: Layout) -> Iterator[Schedule]:
    job, placement = layout.job, layout.partition.placement
    rivals = [each for each in SCHEDULES.values() if each.generate and each.is_portable]
    for entry in sorted(rivals, key=lambda each: each.chunks):
        with suppress(ScenarioError):  # it needs another placement
            yield entry.schedule(placement, job.micro_batches, job.trains)
    if job.trains:
        problem = _problem(layout)
        tries = 1 + max(2, _SEARCH_ACTIONS // (3 * len(placement) * job.micro_batches))
        for policy in islice(greedy.policies(), tries):
            yield greedy.play(problem, policy)


def _score(layout: Layout, schedule: Schedule) -> Score:
    job, program = layout.job, Setup.of(layout, schedule).program
    timeline = program.run()
    if limit := job.pipeline.max_in_flight:
        excesses = [count - limit for count in peak_in_flight(program, job.trains)]
    else:
        excesses = [curve.excess_bytes for curve in layout.memory_curves(program, timeline)]
    return max([0, *excesses]), timeline.makespan_s


def _problem(layout: Layout) -> greedy.Problem:
    job, partition, costs = layout.job, layout.partition, layout.costs
    sizes, room = _sizes_and_room(layout)
    stages = []
    for stage, (device,) in enumerate(partition.placement):
        times = costs.stage_times(stage, device)
        slowdown = job.variation.slow_devices.get(device, 1.0)
        times_s = {
            kind: slowdown * float(np.mean(times[kind])) for kind in (Kind.F, Kind.I, Kind.W)
        }
        stages.append(greedy.StageLoad(device, times_s, sizes[stage]))
    delays_s = {}
    for route in find_routes(partition):
        transfer = costs.transfer(route)
        delays_s[route.source, route.target] = float(np.mean(transfer.wire_s)) + transfer.latency_s
    hops = [greedy.Hop(*edge[:2], delays_s.get(edge[:2], 0.0)) for edge in partition.edges]
    return greedy.Problem(stages, hops, room, job.micro_batches)


def _sizes_and_room(layout: Layout) -> tuple[list[float], list[float]]:
    """In micro-batches under `max_in_flight`, and otherwise in bytes."""
    partition = layout.partition
    limit = layout.job.pipeline.max_in_flight
    if limit and limit < (chunks := max(map(len, partition.stages_on))):
        message = f"is {limit}, but a device with {chunks} stages holds at least {chunks}."
        raise ScenarioError(f"{message} Raise it.", "pipeline.max_in_flight")
    places = enumerate(partition.placement)
    totals = [layout.stage_total(stage, device) for stage, (device,) in places]
    sizes = [float(total.saved_bytes) for total in totals if total]
    if limit or not sizes:
        return [1.0] * len(partition.stages), [limit or inf] * partition.devices

    # What else a device holds shows in the leanest step: one micro-batch at a time.
    batches = layout.job.micro_batches
    lean = ticks.zb_h1(partition.placement, batches)
    lean = lean.select(np.lexsort((lean.micro_batch, lean.device)))
    room = []
    curves = Setup.of(layout, lean).memory_curves()
    for held, curve in zip(partition.stages_on, curves, strict=True):
        spare_bytes = max(0, -curve.excess_bytes)
        room.append(1 + spare_bytes + sum(sizes[stage] for stage in held))
    return sizes, room
