"""Batches on their way through the stages, each of which takes them in the order that they come.

Between an arrival and a finish, the same batches go round and round, and only their caches grow.
Such rounds need no scheduler, and a long run of them is summed in closed form.
"""

from collections.abc import Iterable, Sequence
from itertools import cycle
from math import inf, sqrt

Leg = tuple[int, float, float, float]
"""A stage; a batch's time there; what each further decode step adds; and the way to the next.

The way is negative where the next stage is taken up before this one is done, as by a transfer.
"""

_LONG_RUN = 24
"""The rounds from which a leap is quicker than taking each."""
_ROUNDING = 1e-11


class Flight:
    """A batch, and the decode steps that repeat it."""

    __slots__ = ("back_s", "booked", "last_step", "legs", "limit", "step")

    def __init__(self, legs: list[Leg], now_s: float, repeats: int):
        self.legs, self.back_s = legs, now_s
        """`back_s` is when the tokens of its latest step reach the scheduler."""
        self.step = self.booked = -1
        """Its latest step, and the latest that the scheduler has been told of. The first is 0."""
        self.last_step = self.limit = repeats
        """The step after which its requests change, and the last that it may take for now."""


class StageQueues:
    def __init__(self, stages: int):
        self.free_s = [0.0] * stages
        """When each stage is done with all that it has been given."""

    def send(self, flights: Iterable[Flight], until_s: float = inf) -> Flight | None:
        """Each takes its next step in turn. Returns the first that may not, or is back too late."""
        free_s = self.free_s
        for flight in flights:
            time_s, step = flight.back_s, flight.step + 1
            if time_s >= until_s or step > flight.limit:
                return flight
            for stage, first_s, slope_s, hop_s in flight.legs:
                if time_s < free_s[stage]:  # a call to max takes twice as long
                    time_s = free_s[stage]
                free_s[stage] = time_s = time_s + first_s + slope_s * step
                time_s += hop_s
            flight.back_s, flight.step = time_s, step
        return None

    def circulate(self, flights: Sequence[Flight], until_s: float) -> Flight:
        """Send them round, oldest first, until `send` would return one."""
        stride, round_s = inf, sum([leg[1] for leg in flights[0].legs])
        while until_s - flights[0].back_s > _LONG_RUN * round_s:
            rounds = min([each.limit - each.step for each in flights])
            if rounds < _LONG_RUN:
                break
            is_exact = self._leap(flights, until_s, min(rounds, stride))
            stride = 2 * stride if is_exact else max(min(rounds, stride) // 2, _LONG_RUN)
            if not is_exact and (stopped := self.send([*flights] * _LONG_RUN, until_s)):
                return stopped
        stopped = self.send(cycle(flights), until_s)
        assert stopped
        return stopped

    def _leap(self, flights: Sequence[Flight], until_s: float, rounds: float) -> bool:
        """Take up to so many whole rounds at once, or none. Returns whether it took them.

        While the same batch and stage hold the others up, every time is a quadratic in the round's
        number, with one leading term. Three rounds give the quadratics. Less that term, a time is a
        maximum of straight lines, and so convex: if the last round is as foretold, all were.
        """
        before, origin_s = self._times(flights), flights[0].back_s
        # Small times keep their digits.
        self._move(flights, [each - origin_s for each in before], 0)
        first, second, third = [self._round(flights) for _ in range(3)]
        gains = [b - a for a, b in zip(second, third, strict=True)]
        bends = [gain - (b - a) for a, b, gain in zip(first, second, gains, strict=True)]
        bend, taken = max(bends[-1], 0.0), 3

        def foretold(later: int) -> list[float]:
            curve_s = bend * later * (later + 1) / 2
            return [time + gain * later + curve_s for time, gain in zip(third, gains, strict=True)]

        # The quadratic's root, in a form that allows a bend of 0.
        left_s, gain = max(until_s - origin_s - max(third), 0.0), max(gains) + bend / 2
        reach = inf if left_s == inf else 2 * left_s / (gain + sqrt(gain**2 + 2 * bend * left_s))
        later = int(min(rounds - taken, reach)) - 1
        if later > 0 and max(bends) - min(bends) <= _ROUNDING * gain:
            self._move(flights, foretold(later), later)
            found, taken = self._round(flights), taken + later + 1
            pairs = zip(found, foretold(later + 1), strict=True)
            if all(abs(a - b) <= _ROUNDING * a for a, b in pairs):
                self._move(flights, [each + origin_s for each in found], 0)
                return True
        self._move(flights, before, -taken)
        return False

    def _round(self, flights: Sequence[Flight]) -> list[float]:
        self.send(flights)
        return self._times(flights)

    def _times(self, flights: Sequence[Flight]) -> list[float]:
        return self.free_s + [each.back_s for each in flights]

    def _move(self, flights: Sequence[Flight], times_s: list[float], steps: int) -> None:
        stages = len(self.free_s)
        self.free_s = times_s[:stages]
        for flight, time_s in zip(flights, times_s[stages:], strict=True):
            flight.back_s = time_s
            flight.step += steps
