"""The search tree. Each level settles some keys, and bounds all layouts that agree with them.

    level       settles                       its bound                         from
    sharding    tensor, context, experts      the work, shared by all devices   borrowed floors
    degrees     pipeline, data                the busiest rank's whole units    borrowed floors
    size        micro-batch size              `any_schedule`                    borrowed floors
    config      recompute                     `any_schedule`                    borrowed, then own
    choice      schedule, placement           `all_splits`                      own floors
    candidate   ZeRO stage and group          `all_splits`                      then the exact table

ZeRO options that cost a micro-batch nothing go down the tree together, under the least of their
floors, since they are many and seldom decide between schedules.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial
from itertools import takewhile
from math import inf
from typing import NamedTuple

import numpy as np

from pipesim.ops.tensors import Array
from pipesim.schedule.catalogue import looped
from pipesim.search.plan import splits
from pipesim.search.plan.bounds.all_splits import AllSplits
from pipesim.search.plan.bounds.any_schedule import Traits, any_schedule_s, busiest_rank_s
from pipesim.search.plan.bounds.digest import WHOLE
from pipesim.search.plan.bounds.floors import HOST, StateFloors, prices
from pipesim.search.plan.candidates import (
    Candidate,
    Degrees,
    LayerSharding,
    ParallelConfig,
    RecomputeChoice,
    Zero,
)
from pipesim.search.plan.explorer import Explorer, Leaf
from pipesim.search.plan.lending import Lender

# A guess orders the queue. It is the bound times the least that such a bound usually leaves out.
_BORROWED_GUESS, _CONFIG_GUESS = 1.095, 1.04
_SIBLING_GUESS = 1.02
_LEANEST_FORMATS = 0.8
"""The ZeRO stages between 0 and 3 may keep gradients in a narrower format than either."""


class Branch(NamedTuple):
    bound_s: float
    guess_s: float
    below: "Callable[[float, float], Iterator[Branch]] | Leaf"
    """From its bound and a cutoff, its children. Those past the cutoff may be left out."""
    candidate: Candidate | None = None
    """Once the degrees and the schedule are settled."""

    @classmethod
    def of(cls, leaf: Leaf) -> "Branch":
        return cls(leaf.bound_s, leaf.heuristic_s, leaf, leaf.candidate)


class Tree:
    def __init__(self, explorer: Explorer):
        self._explorer, self._space = explorer, explorer.space
        self._rounds = self._space.scenario.batch.rounds
        self._too_large: dict[object, int] = {}
        self._charged: set[object] = set()
        self._work = 0.0
        self._costed_before = explorer.floors.costed if self._space.graph else 0

    @property
    def work(self) -> float:
        """In the units of `Budget`."""
        costed = self._explorer.floors.costed if self._space.graph else 0
        return self._work + costed - self._costed_before

    def roots(self) -> Iterator[Branch]:
        space = self._space
        if space.graph is None:
            every = (each for degrees in space.all_degrees() for each in space.candidates(degrees))
            return (Branch.of(Leaf(each, 0.0, 0.0)) for each in every)
        if self._is_too_large():
            return iter(())
        shardings = filter(space.jobs.has_sharding, space.degrees.shardings)
        return (Branch(0.0, 0.0, partial(self._sharding, each)) for each in shardings)

    def _is_too_large(self) -> bool:
        """Whether the devices together cannot hold even one copy of a transformer's state."""
        hardware, graph = self._space.scenario.hardware, self._space.graph
        if not (graph and graph.transformer and hardware.count) or isinstance(
            hardware.device, list
        ):
            return False
        whole_bytes = self._state_bytes(Degrees(LayerSharding(), 1, 1), Zero())
        share_bytes = self._state_bytes(Degrees(LayerSharding(), 1, hardware.count), Zero(3))
        least_bytes = _LEANEST_FORMATS * min(whole_bytes / hardware.count, share_bytes)
        return bool(least_bytes > self._explorer.machine(1).capacity_bytes.max())

    def _sharding(
        self, sharding: LayerSharding, bound_s: float, cutoff_s: float
    ) -> Iterator[Branch]:
        """Simpler shardings are costed first, one at a time, for as long as it stays in front."""
        lender, options = self._lender, self._space.degrees
        for each in lender.simpler(sharding):
            if not lender.knows(each) and not options.can_shard(sharding):
                return
            work_s = lender.sample_s(each)[WHOLE] * each.ranks * options.samples_per_device
            if (work_s := work_s * self._speed) > bound_s:
                yield Branch(work_s, _BORROWED_GUESS * work_s, partial(self._sharding, sharding))
                return
        if not (options.can_shard(sharding) and (every := options.around(sharding))):
            return
        self._work += 0.3 + len(every) / 300
        deepest = max(each.pipeline for each in every)
        digest, sample_s = self._explorer.digest, lender.sample_s(sharding) * self._speed
        busiest_s = busiest_rank_s(digest, self._traits, sample_s, deepest).tolist()
        shortest = self._shortest_pipeline(every)
        batches = {
            data: options.batches(Degrees(sharding, 1, data)) for data in {d[2] for d in every}
        }
        for degrees in every:
            if batches[degrees.data] and not 1 < degrees.pipeline < shortest:
                size, count = batches[degrees.data][0]
                own_s = max(bound_s, size * count * self._rounds * busiest_s[degrees.pipeline])
                bubble = 1 + (degrees.pipeline - 1) / (8 * count * self._rounds)
                if own_s < cutoff_s:
                    guess_s = _BORROWED_GUESS * bubble * own_s
                    yield Branch(own_s, guess_s, partial(self._degrees, degrees))

    def _shortest_pipeline(self, every: Sequence[Degrees]) -> float:
        """Of two ranks or more, that holds the weights with the most replicas to share them."""
        if not (deep := [each for each in every if each.pipeline > 1]):
            return 0.0
        widest = max(deep, key=lambda each: each.data)
        stages = self._space.degrees.zeros_by_stage(widest).values()
        least_bytes = min(self._state_bytes(widest, options[0]) for options in stages)
        return float(least_bytes / self._explorer.machine(widest.pipeline).capacity_bytes.max())

    def _degrees(self, degrees: Degrees, bound_s: float, cutoff_s: float) -> Iterator[Branch]:
        if not self._space.has(degrees):
            return
        batches, recomputes = self._space.degrees.batches(degrees), self._explorer.recomputes
        passes = np.hstack([self._lender.borrowed(degrees.sharding, size) for size, _ in batches])
        counts = [count for _, count in batches]
        for zeros in self._zero_groups(degrees):
            state = self._rough_state(degrees, zeros)
            bounds_s = self._any_schedule_s(degrees, state, passes, counts, recomputes)
            for batch, least_s in zip(batches, bounds_s.min(axis=1).tolist(), strict=True):
                own_s, below = max(bound_s, least_s), ParallelConfig(degrees, *batch)
                is_costed = self._lender.has_costed(degrees.sharding, below.micro_batch_size)
                guess_s = own_s * (_CONFIG_GUESS if is_costed else _BORROWED_GUESS)
                yield Branch(own_s, guess_s, partial(self._size, below, zeros))

    def _size(
        self, config: ParallelConfig, zeros: Sequence[Zero], bound_s: float, cutoff_s: float
    ) -> Iterator[Branch]:
        degrees, size, batches = config[:3]
        recomputes, lender = self._explorer.recomputes, self._lender
        lender.cost(degrees.sharding, size)
        passes = lender.borrowed(degrees.sharding, size)
        state = self._state(degrees, zeros)
        bounds_s = self._any_schedule_s(degrees, state, passes, [batches], recomputes)[0]
        for recompute, own_s in zip(recomputes, bounds_s.clip(min=bound_s).tolist(), strict=True):
            below = partial(self._cost, config._replace(recompute=recompute), zeros)
            yield Branch(own_s, _CONFIG_GUESS * own_s, below)

    def _cost(
        self, config: ParallelConfig, zeros: Sequence[Zero], bound_s: float, cutoff_s: float
    ) -> Iterator[Branch]:
        """The same config again, under its own floors."""
        # What overflows with one micro-batch size overflows with every larger one.
        sizeless = (config.degrees, config.recompute, *zeros)
        if config.micro_batch_size >= self._too_large.get(sizeless, inf):
            return
        if not (zeros := self._runnable(config, zeros)):
            return
        if (passes := self._explorer.passes(config)) is None:
            return
        parts = self._explorer.digest.parts(passes.min(axis=1))[:, None]
        counts, recomputes = [config.micro_batches], [config.recompute]
        state = self._state(config.degrees, zeros)
        own_s = self._any_schedule_s(config.degrees, state, parts, counts, recomputes).item()
        own_s = max(bound_s, own_s)
        if own_s == inf and self._explorer.is_dense:
            self._too_large[sizeless] = config.micro_batch_size
        yield Branch(own_s, _CONFIG_GUESS * own_s, partial(self._config, config, zeros))

    def _config(
        self, config: ParallelConfig, zeros: Sequence[Zero], bound_s: float, cutoff_s: float
    ) -> Iterator[Branch]:
        explorer, state = self._explorer, self._state(config.degrees, zeros)
        allowed = {
            each: self._space.schedules.allowed(config._replace(zero=each)) for each in zeros
        }
        config = config._replace(zero=zeros[0])
        table = cache(partial(explorer.floor_table, config, state))
        for choice, style in self._space.schedules.styles(config.degrees.pipeline).items():
            if not (own := [each for each in zeros if choice in allowed[each]]):
                continue
            candidate = Candidate(config, choice)
            own_s, guess_s = bound_s, bound_s
            if explorer.has_splits:
                self._charge((choice, config.micro_batches), _analysis_work(candidate))
                lines = explorer.lines(candidate, table(style))
                own_s, guess_s = self._bound_and_guess(lines, bound_s, cutoff_s)
            yield Branch(own_s, guess_s, partial(self._choice, candidate, own, guess_s), candidate)

    def _choice(
        self,
        candidate: Candidate,
        zeros: Sequence[Zero],
        guess_s: float,
        bound_s: float,
        cutoff_s: float,
    ) -> Iterator[Branch]:
        explorer, (config, choice), nodes = self._explorer, candidate, []
        for zero in zeros:
            own, figures = Candidate(config._replace(zero=zero), choice), (bound_s, guess_s)
            if explorer.has_splits and len(zeros) > 1:
                state = explorer.floors.state(config.degrees, zero)
                floors = explorer.floor_table(own.config, state, self._space.jobs.style(choice))
                figures = self._bound_and_guess(explorer.lines(own, floors), bound_s, cutoff_s)
            nodes.append(Branch(*figures, partial(self._candidate, own), own))
        # They differ little, so the likeliest goes ahead and the others wait to see its result.
        first, *others = sorted(nodes, key=lambda node: node.guess_s)
        yield first
        yield from (node._replace(guess_s=_SIBLING_GUESS * node.guess_s) for node in others)

    def _candidate(self, candidate: Candidate, bound_s: float, cutoff_s: float) -> Iterator[Branch]:
        figures = (bound_s, bound_s)
        if self._explorer.has_splits:
            self._charge((candidate.config, self._space.jobs.style(candidate.choice)), 4)
            self._work += 2
            lines = self._explorer.lines(candidate)
            figures = self._bound_and_guess(lines, bound_s, cutoff_s, is_exact=True)
        yield Branch.of(Leaf(candidate, *figures))

    def _bound_and_guess(
        self, lines: AllSplits, bound_s: float, cutoff_s: float, is_exact: bool = False
    ) -> tuple[float, float]:
        self._work += 0.4
        if (bound_s := max(bound_s, lines.step_s)) >= cutoff_s:
            return bound_s, bound_s
        self._work += 0.4
        graph = self._space.graph if is_exact else None
        guesses, are_all = splits.first_guesses(lines, self._space.scenario.pipeline.split, graph)
        lower = lines.bounds.of(guesses)
        if are_all:
            bound_s = max(bound_s, float(lower.step_s[lower.may_fit].min(initial=inf)))
            return bound_s, bound_s
        return bound_s, max(bound_s, lines.bounds.heuristic_s(lower.step_s, lower))

    def _zero_groups(self, degrees: Degrees) -> list[list[Zero]]:
        """Those whose state alone may fit."""
        explorer, together, apart = self._explorer, list[Zero](), list[Zero]()
        capacity_bytes = explorer.machine(degrees.pipeline).capacity_bytes.sum()

        def may_fit(zero: Zero) -> bool:
            return bool(self._state_bytes(degrees, zero) <= capacity_bytes)

        for stage, options in self._space.degrees.zeros_by_stage(degrees).items():
            if self._space.jobs.has_zero(degrees, stage) and may_fit(options[0]):
                if explorer.floors.state(degrees, options[0]).traffic_s.any():
                    apart += takewhile(may_fit, options)
                else:
                    together += options
        return [together] * bool(together) + [[each] for each in apart]

    def _state_bytes(self, degrees: Degrees, zero: Zero) -> float:
        """What lasts and the gradients, over all pipeline ranks."""
        by_kind = self._explorer.floors.state(degrees, zero).sizes_bytes[:2].sum(axis=0).min(axis=0)
        return float(by_kind[self._explorer.digest.kind].sum())

    def _runnable(self, config: ParallelConfig, zeros: Sequence[Zero]) -> list[Zero]:
        self._work += 0.1 * len(zeros)
        return [each for each in zeros if self._space.schedules.allowed(config._replace(zero=each))]

    def _state(self, degrees: Degrees, zeros: Sequence[Zero]) -> StateFloors:
        return StateFloors.least([self._explorer.floors.state(degrees, each) for each in zeros])

    def _rough_state(self, degrees: Degrees, zeros: Sequence[Zero]) -> StateFloors:
        """Without costing the smaller groups. They hold more, but may end a step sooner."""
        firsts = list({each.stage: each for each in reversed(zeros)}.values())
        least = self._state(degrees, firsts)
        if len(firsts) == len(zeros):
            return least
        return least._replace(end_s=0 * least.end_s, hidden_s=0 * least.end_s)

    def _any_schedule_s(
        self,
        degrees: Degrees,
        state: StateFloors,
        passes: Array,
        batches: Sequence[int],
        recomputes: Sequence[RecomputeChoice],
    ) -> Array:
        """[batch, recompute]. `passes` are [row, config, part], with configs in that order."""
        counts = np.repeat(batches, len(recomputes))[:, None]
        self._work += 0.4 + len(counts) / 100
        digest, machine = self._explorer.digest, self._explorer.machine(degrees.pipeline)
        state = state.in_parts(digest)
        may_hide = [self._space.schedules.may_hide_dispatch(degrees, each) for each in recomputes]
        hides = np.array(may_hide * len(batches))[:, None]
        each = prices(passes, state, counts * self._rounds, hides, lambda x: x[:, WHOLE, None])
        host_s = passes[HOST] * ~hides  # a pair may take less than its two launches
        return any_schedule_s(
            digest,
            self._traits,
            machine,
            each,
            host_s,
            state.hidden_s * ~hides,
            counts,
            self._rounds,
            state.keeps_gradients,
        ).reshape(len(batches), -1)

    def _charge(self, cached: object, work: float) -> None:
        """For the first use of something that is kept."""
        if cached not in self._charged:
            self._charged.add(cached)
            self._work += work

    @cached_property
    def _lender(self) -> Lender:
        return Lender(self._explorer)

    @cached_property
    def _speed(self) -> float:
        return min([1.0, *self._space.scenario.variation.slow_devices.values()])

    @cached_property
    def _traits(self) -> Traits:
        space, entries = self._space, self._space.schedules.entries
        is_in_order = space.jobs.framework.deals_stages_in_order
        is_plain = all(each.place is looped and not each.splits_backward for each in entries)
        return Traits(
            cuts_between_units=self._explorer.has_splits,
            fills_pipeline=all(each.generate for each in entries),
            waits_in_order=is_in_order and is_plain and all(each.generate for each in entries),
            may_mirror=any(each.copies > 1 or not each.generate for each in entries),
            ends_in_update=space.scenario.trains and all(each.flushes for each in entries),
        )


def _analysis_work(candidate: Candidate) -> float:
    return 0.7 + len(candidate.choice.placement) * candidate.config.micro_batches / 5000
