"""The ids that 0.1.0 gave a sweep's points, so that its stored rows resume."""

import json
import os
from collections.abc import Iterator
from hashlib import sha256
from typing import Any

from pipesim.search.sweep.grid import Grid


def earlier_ids(grid: Grid, verifies: bool) -> list[str]:
    """It took the scenario as it was written, and the times at which its files changed."""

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
