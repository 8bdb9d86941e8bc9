"""Divisors, for degrees and head counts that must divide a size."""

from math import isqrt

from pipesim.errors import ScenarioError


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def nearest(wanted: int, choices: list[int]) -> str:
    """Up to three of them, listed for a message."""
    closest = sorted(choices, key=lambda each: (abs(each - wanted), each))[:3]
    return ", ".join(map(str, sorted(closest)))


def require_divisor(divisor: int, whole: int, whole_name: str, key: str) -> None:
    if whole % divisor:
        raise ScenarioError(
            f"{divisor} does not divide {whole_name} = {whole}. The nearest that do: "
            f"{nearest(divisor, divisors(whole))}.",
            key,
        )
