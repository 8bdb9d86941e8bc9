"""The ids that earlier versions gave a sweep's points, so that their stored rows resume."""

import json
import os
from collections.abc import Iterator
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

from pipesim.hardware.device import find_device, flattened
from pipesim.results import plain
from pipesim.scenario.hardware import DeviceChoice
from pipesim.search.sweep.grid import Grid
from pipesim.search.sweep.row_ids import row_ids


def earlier_ids(grid: Grid, verifies: bool) -> Iterator[list[str]]:
    """For each version, in the grid's order."""
    yield _of_first_release(grid, verifies)
    yield row_ids(grid, verifies, "0.2.0", _device_before_ranges)


def _of_first_release(grid: Grid, verifies: bool) -> list[str]:
    """0.1.0 took the scenario as it was written, and the times at which its files changed."""

    def stamps(node: Any) -> Iterator[tuple[str, int]]:
        if isinstance(node, dict | list):
            for child in node.values() if isinstance(node, dict) else node:
                yield from stamps(child)
        elif isinstance(node, str) and os.path.isfile(grid.folder / node):  # noqa: PTH113
            yield node, (grid.folder / node).stat().st_mtime_ns

    def encoded(value: Any) -> bytes:
        return json.dumps(value, sort_keys=True, default=repr).encode()

    stem = sha256(encoded(["0.1.0", grid.base, sorted(set(stamps(grid.base))), [verifies]]))
    stem.update(encoded({key: list(stamps(values)) for key, values in grid.axes.items()}))
    ids = []
    for index in range(grid.size):
        digest = stem.copy()
        digest.update(encoded(grid.point(index)))
        ids.append(f"p{digest.hexdigest()[:16]}")
    return ids


def _device_before_ranges(choice: DeviceChoice) -> dict[str, Any]:
    """What the user stated, over the preset and the constants that were bundled then."""
    stated, now = flattened(choice), plain(find_device(choice, ""))
    then = dict(_bundled()["presets"].get(stated.pop("preset", None), now | {"tuning": {}}))
    then["tuning"] = _bundled()["tuning"] | then["tuning"]
    then["name"] = now["name"]
    for name, value in stated.items():
        if name == "tuning":  # attention's constants now have another form
            then[name] |= {key: now[name].get(key, _number(value[key])) for key in value}
        elif name == "flops":
            then[name] = then[name] | {key: now[name][key] for key in now[name].keys() & value}
        else:
            then[name] = now.get(name)
    if "checked" in stated:
        then["checked"] = {
            k: v for k, v in now["checked"].items() if k not in ("steps", "features")
        }
    elif "checked" not in now:
        then.pop("checked", None)
    return {name: value for name, value in then.items() if value is not None}


def _number(value: Any) -> Any:
    return float(value) if isinstance(value, int) else value


@cache
def _bundled() -> dict[str, dict[str, Any]]:
    record: dict[str, dict[str, Any]] = json.loads(
        Path(__file__).with_name("earlier_presets.json").read_bytes()
    )
    return record
