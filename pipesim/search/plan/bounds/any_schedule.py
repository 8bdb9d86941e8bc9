"""A bound on the step under every schedule and split, for many configs at once.

Number the ranks k = 1, 2, ... by how near the end their last stage is. Rank 1 has the tail, and
rank k holds at least k micro-batches of all its layers at some time, or all that there are. So
memory limits how many units each can take, and each unit lengthens its rank's step:

    time ^          #               The units go where they end soonest.
         |  #  #  # #               The last of them ends at the bound.
         |  #  #  # T   T: the tail
         |  #  #  # T   .: waiting for the first micro-batch, and after the last
         |     .  . .
         +--4--3--2-1-- k
"""

from math import inf
from typing import NamedTuple

import numpy as np

from pipesim.ops.tensors import Array
from pipesim.search.plan.bounds.digest import CHEAPEST, TAIL, UNIT, WHOLE, Digest
from pipesim.search.plan.bounds.floors import Prices


class Traits(NamedTuple):
    """What holds for all the schedules that may be tried."""

    cuts_between_units: bool
    fills_pipeline: bool
    """Whether rank k holds k micro-batches. A written order need not."""
    waits_in_order: bool
    """Whether rank k waits for a whole forward and backward pass of each rank before it."""
    may_mirror: bool
    ends_in_update: bool


class Machine(NamedTuple):
    """For each pipeline rank."""

    capacity_bytes: Array
    """Less the margin."""
    slowdown: Array


def any_schedule_s(
    digest: Digest,
    traits: Traits,
    machine: Machine,
    prices: Prices,
    host_s: Array,
    hidden_s: Array,
    batches: Array,
    rounds: int,
    keeps_gradients: bool,
) -> Array:
    """[config], infinite where none can fit. Prices, the host's time and the replicas' traffic
    that prices take as hidden are [config, part]. `batches` are a round's, as [config, 1]."""
    ranks, speed = len(machine.slowdown), machine.slowdown.min()
    prices = Prices(*np.broadcast_arrays(*prices))
    passes_s = (prices.forward_s + prices.backward_s) * speed
    in_row_s = passes_s + (prices.paired_forward_s + prices.paired_backward_s) * speed
    is_host_bound = speed * host_s[:, WHOLE, None] > in_row_s[:, WHOLE, None]
    in_row_s = np.where(is_host_bound, speed * host_s, in_row_s)
    end_s = prices.end_s * traits.ends_in_update
    wait_s = passes_s[:, CHEAPEST, None] * (traits.waits_in_order and digest.outline.is_chain)
    beside = np.minimum(ranks, batches)

    def on(ranks: int, batches: Array) -> Array:
        load_s = rounds * batches * in_row_s + end_s
        # The replicas' traffic hides behind no more than a micro-batch for each rank.
        alone = rounds * batches * speed - beside
        open_s = alone * passes_s / speed + end_s + hidden_s * traits.ends_in_update
        is_open = (alone >= 0) & (open_s[:, WHOLE, None] > load_s[:, WHOLE, None])
        load_s = np.where(is_open & hidden_s.any(axis=1, keepdims=True), open_s, load_s)
        held = np.minimum(np.arange(1, ranks + 1), np.maximum(1, np.floor(batches)))
        held = held if traits.fills_pipeline else np.ones_like(held)
        needs = _needs(prices, held, keeps_gradients, traits.ends_in_update)
        capacity_bytes = machine.capacity_bytes.max()
        fits = np.maximum(*(each[:, 0, WHOLE] for each in needs)) <= ranks * capacity_bytes
        fluid_s: Array = np.where(fits, load_s[:, WHOLE] / ranks, inf)
        if not (traits.cuts_between_units and ranks > 1 and fits.any()):
            return fluid_s
        is_last = np.arange(ranks) == 0
        room = np.minimum(*(_room(each, capacity_bytes, is_last) for each in needs))
        # The first stage may hold no unit, and so is not waited for.
        base_s = load_s[:, TAIL, None] * is_last + wait_s * np.arange(ranks - 2, -2, -1).clip(min=0)
        filled_s, units = np.full(len(room), inf), digest.usual_units
        if (fits := fits & (room.sum(axis=1) >= units)).any():
            filled_s[fits] = water_level_s(
                base_s[fits], load_s[fits, UNIT, None], room[fits], units
            )
        result: Array = np.maximum(fluid_s, filled_s)
        return result

    step_s = on(ranks, batches)
    if traits.may_mirror and ranks % 2 == 0:  # each half is a V, with half of the micro-batches
        step_s = np.minimum(step_s, on(ranks // 2, batches / 2))
    trip_s = (prices.forward_s + prices.input_s)[:, WHOLE] * speed * digest.outline.is_chain
    result: Array = np.maximum(step_s, trip_s)
    return result


def busiest_rank_s(digest: Digest, traits: Traits, passes_s: Array, most_ranks: int) -> Array:
    """[ranks]: one micro-batch's time on the busiest of that many. `passes_s` is by part."""
    ranks, units = np.arange(most_ranks + 1).clip(min=1), digest.usual_units
    load_s: Array = passes_s[WHOLE] / ranks
    if traits.cuts_between_units:
        with_tail = np.arange(units + 1)
        others_s = -((with_tail - units) // (ranks[2:, None] - 1)) * passes_s[UNIT]
        whole_s = np.maximum(others_s, passes_s[TAIL] + with_tail * passes_s[UNIT]).min(axis=1)
        load_s[2:] = np.maximum(load_s[2:], whole_s)
    if traits.may_mirror:
        load_s[2::2] = np.minimum(load_s[2::2], load_s[1 : 1 + most_ranks // 2] / 2)
    return load_s


def water_level_s(base_s: Array, slope_s: Array, room: Array, units: int) -> Array:
    """The least time by which the ranks, on the last axis, can take that many units in all."""
    most = int(min(units, room.max(initial=0)))
    added = np.arange(1, most + 1)
    ends_s = np.where(added <= room[..., None], base_s[..., None] + slope_s[..., None] * added, inf)
    ends_s = ends_s.reshape(*room.shape[:-1], -1)
    level_s = np.where(room.min(axis=-1) < 0, inf, base_s.max(axis=-1))
    if units:
        has_room = ends_s.shape[-1] >= units
        last_s = np.partition(ends_s, units - 1)[..., units - 1] if has_room else inf
        level_s = np.maximum(level_s, last_s)
    return level_s


def units_in(free: Array, each: Array) -> Array:
    """How many fit, which is negative where not even none do."""
    units: Array = np.floor(np.where(free < 0, -1, free / np.maximum(each, 1e-30) + 1e-9))
    return units


def _needs(prices: Prices, held: Array, keeps_gradients: bool, updates: bool) -> list[Array]:
    """[config, k, part]: the bytes with most in flight, and those at the step's end."""
    lasting, gradients = prices.lasting_bytes[:, None], prices.gradient_bytes[:, None]
    in_flight = (
        lasting + gradients * keeps_gradients + held[..., None] * prices.saved_bytes[:, None]
    )
    at_end = lasting + gradients + prices.update_rise_bytes[:, None] * updates
    return [in_flight, np.broadcast_to(at_end, in_flight.shape)]


def _room(need_bytes: Array, capacity_bytes: float, is_last: Array) -> Array:
    return units_in(capacity_bytes - need_bytes[..., TAIL] * is_last, need_bytes[..., UNIT])
