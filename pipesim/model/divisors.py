"""Divisors, for degrees and head counts that must divide a size."""

from collections.abc import Callable, Iterable
from itertools import islice
from math import isqrt
from typing import Self

from pipesim.errors import ScenarioError


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


class IndivisibleError(ScenarioError):
    """A value that breaks one rule. It suggests the nearest that keep to that rule."""

    wording: str
    """The message, with `{}` for the suggestions."""
    choices: list[int]
    """Nearest first."""

    @classmethod
    def of(cls, wording: str, wanted: int, choices: Iterable[int], key: str) -> Self:
        ordered = sorted(choices, key=lambda each: (abs(each - wanted), each))
        error = cls(wording.format(_listed(ordered)), key)
        error.wording, error.choices = wording, ordered
        return error

    def among_working(self, attempt: Callable[[int], object]) -> ScenarioError:
        """Without the suggestions that another rule refuses, unless that leaves none."""

        def works(value: int) -> bool:
            try:
                attempt(value)
            except ScenarioError:
                return False
            return True

        listed = _listed(filter(works, self.choices)) or _listed(self.choices)
        return ScenarioError(self.wording.format(listed), self.key)


def _listed(nearest_first: Iterable[int]) -> str:
    return ", ".join(map(str, sorted(islice(nearest_first, 3))))


def require_divisor(divisor: int, whole: int, whole_name: str, key: str) -> None:
    if whole % divisor:
        wording = f"{divisor} does not divide {whole_name} = {whole}. The nearest that do: {{}}."
        raise IndivisibleError.of(wording, divisor, divisors(whole), key)
