"""Tables of constants, and estimating with one in place of the bundled table."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from pipesim.hardware import device
from pipesim.hardware.tuning import fitted

Table = dict[str, dict[str, float]]
"""Constants by owner: a preset, a kernel profile, or `device` and `framework` for the defaults."""


def merged(*tables: Mapping[str, Mapping[str, float]]) -> Table:
    result: Table = {}
    for table in tables:
        for owner, constants in table.items():
            result[owner] = {**result.get(owner, {}), **constants}
    return result


@contextmanager
def in_force(table: Table) -> Iterator[None]:
    """Every estimate inside reads this table, by the same paths as it reads the bundled one."""
    record = fitted()
    bundled, record["constants"] = record["constants"], table
    device._preset.cache_clear()
    try:
        yield
    finally:
        record["constants"] = bundled
        device._preset.cache_clear()
