"""Quantities with units. Case matters: `Gb` is gigabits and `GB` gigabytes."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

_PREFIXES = {"": 1.0, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}
_BINARY_PREFIXES = {"Ki": 2.0**10, "Mi": 2.0**20, "Gi": 2.0**30, "Ti": 2.0**40, "Pi": 2.0**50}
_QUANTITY = re.compile(r"([-+]?(?:\d[\d_]*(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)\s*(\S*)", re.ASCII)


def _prefixed(prefixes: Mapping[str, float], bases: Mapping[str, float]) -> dict[str, float]:
    return {
        prefix + base: scale * size
        for prefix, scale in prefixes.items()
        for base, size in bases.items()
    }


@dataclass(frozen=True)
class Dimension:
    name: str
    examples: str
    units: Mapping[str, float]

    def parse(self, value: object) -> float:
        """The value in seconds, bytes or per second, which is also what a bare number means."""
        text = " ".join(str(value).split()) if isinstance(value, str | int | float) else ""
        match = _QUANTITY.fullmatch(text)
        if match and (not match[2] or match[2] in self.units):
            quantity = float(match[1].replace("_", "")) * self.units.get(match[2], 1.0)
            if math.isfinite(quantity):
                return quantity
        raise ValueError(
            f"{str(value)[:60]!r} is not {self.name}. Write it like {self.examples}; "
            "the unit's case matters."
        )


_MICRO_SIGNS = ("u", "\N{MICRO SIGN}", "\N{GREEK SMALL LETTER MU}")
_SIZES = _prefixed(_PREFIXES | _BINARY_PREFIXES, {"B": 1})
_BIT_RATES = _prefixed(_PREFIXES, {"b/s": 1 / 8, "bit/s": 1 / 8, "bps": 1 / 8})

TIME = Dimension(
    "a time",
    "'18.5 ms' or '2 s'",
    {"ns": 1e-9, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0}
    | {f"{micro}s": 1e-6 for micro in _MICRO_SIGNS},
)
SIZE = Dimension("a size", "'80 GiB' or '512 MB'", _SIZES)
BANDWIDTH = Dimension(
    "a bandwidth",
    "'900 GB/s' (bytes) or '400 Gb/s' (bits)",
    {f"{unit}/s": scale for unit, scale in _SIZES.items()} | _BIT_RATES,
)
COMPUTE_RATE = Dimension(
    "a compute rate", "'989 TFLOP/s'", _prefixed(_PREFIXES, {"FLOP/s": 1, "FLOPS": 1, "FLOPs": 1})
)
POWER = Dimension("a power", "'500 W'", {"W": 1.0, "kW": 1e3})
NUMBER = Dimension("a number", "'0.25' or '25%'", {"%": 0.01})


def format_seconds(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if abs(seconds) >= scale:
            return f"{seconds / scale:.4g} {unit}"
    return f"{seconds * 1e9:.4g} ns" if seconds else "0 s"


def format_bytes(size_bytes: float) -> str:
    for prefix, scale in reversed(_BINARY_PREFIXES.items()):
        if abs(size_bytes) >= scale:
            return f"{size_bytes / scale:.4g} {prefix}B"
    return f"{size_bytes:.0f} B"
