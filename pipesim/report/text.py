"""Numbers and names as words."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from pipesim.scenario.units import format_bytes, format_seconds

ABSENT = "-"

# Control characters, marks that reorder a line, and halves of characters, which no file can hold.
_UNPRINTABLE = re.compile("[\0-\t\v-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_HEADINGS = {
    "mfu": "MFU",
    "flops": "FLOPs",
    "bubble_fraction": "bubble",
    "zero": "ZeRO",
    "shard": "HSDP group",
    "batches_per_step": "micro-batches",
    "micro_batch_size": "micro-batch size",
}
_SHARES = ("mfu", "share", "fraction", "gain", "utilisation")


def printable(text: str) -> str:
    """With each character that could steer a terminal spelt out. Line breaks stay."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: object) -> str:
    return printable(str(text)).replace("\n", "\\n")


def shortened(name: str, most: int) -> str:
    """Without its middle, since generated names differ at both ends."""
    half = (most - 3) // 2
    return name if len(name) <= most else f"{name[:half]}...{name[-half:]}"


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def quantity(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 1000 else f"{number:.4g}"


def abbreviated(number: float, suffixes: Sequence[str] = ("K", "M", "B", "T")) -> str:
    """Such as `124.4 M`. Each suffix is a thousand times the one before it."""
    for power, suffix in reversed(list(enumerate(suffixes, 1))):
        if number >= 1000**power:
            return f"{number / 1000**power:.4g} {suffix}"
    return f"{number:.4g}"


def heading(key: str) -> str:
    """A result's key as words, without its unit."""
    if key in _HEADINGS or "." in key:  # a dotted key is the scenario's own
        return _HEADINGS.get(key, key)
    key = re.sub(r"^(ttft|tpot|kv)(?=_)", lambda match: match[0].upper(), key)
    return re.sub(r"(?<!_per)_s$|_bytes$", "", key).replace("_per_s", "/s").replace("_", " ")


def value_of(key: str, value: Any) -> str:
    """A value in the unit that its key names."""
    if value is None:
        return ABSENT
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple):
        if key.endswith("_range_s"):
            return " to ".join(map(format_seconds, value))
        return ", ".join(value_of(key, each) for each in value)
    if not isinstance(value, int | float):
        return one_line(value)
    if key.endswith("_bytes"):
        return format_bytes(value)
    if key.endswith("_s") and not key.endswith("_per_s"):
        return format_seconds(value)
    if key.endswith(_SHARES):
        return f"{value:.1%}"
    return f"{value:,}" if isinstance(value, int) else quantity(value)


def listing(items: Sequence[object], most: int = 6, last: str = " and ") -> str:
    """Such as `0, 1 and 3`. A long list loses its middle."""
    names = [one_line(item) for item in items]
    if len(names) > most:
        return ", ".join([*names[: most - 2], "...", names[-1]])
    return last.join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def layer_ranges(names: Sequence[str]) -> list[str]:
    """With runs joined as a scenario writes them: `embed`, `block.0..5`. Of many, only the ends."""

    def run_of(entry: tuple[int, str]) -> tuple[str, int | None]:
        position, name = entry
        match = re.fullmatch(r"(.*)\.([0-9]{1,9})", name)
        return (match[1], int(match[2]) - position) if match else (name, None)

    runs = ([name for _, name in run] for _, run in groupby(enumerate(names), run_of))
    ranges = [run[0] + (f"..{run[-1].rpartition('.')[2]}" if run[1:] else "") for run in runs]
    return ranges if len(ranges) <= 4 else [names[0], f"{len(names) - 2} more", names[-1]]


def time_unit(seconds: float) -> tuple[str, float]:
    """The unit for an axis that reaches so far, and its size."""
    units = (("s", 1.0), ("ms", 1e-3), ("\N{MICRO SIGN}s", 1e-6))
    return next((unit for unit in units if seconds >= unit[1]), units[-1])


def size_unit(size_bytes: float) -> tuple[str, float]:
    units = (("GiB", 2.0**30), ("MiB", 2.0**20), ("KiB", 2.0**10))
    return next((unit for unit in units if size_bytes >= unit[1]), units[-1])
