"""Divisors, for degrees and head counts that must divide a size."""

from math import isqrt

from pipesim.errors import ScenarioError


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def require_divisor(divisor: int, whole: int, whole_name: str, key: str) -> None:
    if whole % divisor:
        nearest = sorted(sorted(divisors(whole), key=lambda each: (abs(each - divisor), each))[:3])
        raise ScenarioError(
            f"{divisor} does not divide {whole_name} = {whole}. The nearest that do: "
            f"{', '.join(map(str, nearest))}.",
            key,
        )
