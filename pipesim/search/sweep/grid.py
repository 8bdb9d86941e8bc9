"""The points of a sweep."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pipesim.errors import ScenarioError
from pipesim.results import plain
from pipesim.scenario import Scenario
from pipesim.scenario.overrides import overridden, parse_value
from pipesim.scenario.validation import validate

MOST_POINTS = 1_000_000

Axes = Mapping[str, Sequence[Any]]
"""The values to try, by dotted key."""


def parse_axes(texts: Sequence[str]) -> Axes:
    """Each is `key=a,b,c`, whose values are YAML, or `key=1..8`, which includes both ends."""
    axes: dict[str, Sequence[Any]] = {}
    for text in texts:
        key, equals, values = (part.strip() for part in text.partition("="))
        if not (key and equals):
            raise ScenarioError(f"--vary {text!r} is not of the form key.path=a,b,c.")
        if key in axes:
            raise ScenarioError("is varied twice. List all its values in one --vary.", key)
        if ends := re.fullmatch(r"(\d{1,18})\.\.(\d{1,18})", values):
            axes[key] = range(int(ends[1]), int(ends[2]) + 1)
        else:
            axes[key] = parse_value(f"[{values}]", f"--vary {key}")
    return axes


class Grid:
    """Every combination of the values. The last key varies fastest."""

    def __init__(self, scenario: Scenario, axes: Axes):
        self.size = _checked_size(axes)
        self.axes: dict[str, list[Any]] = {key: plain(list(axes[key])) for key in axes}
        self.folder = scenario.folder
        self.base = {key: value for key, value in scenario.stated().items() if key != "sweep"}
        for key, values in self.axes.items():
            self._check_axis(key, values)

    def point(self, index: int) -> dict[str, Any]:
        chosen = {}
        for key, values in reversed(self.axes.items()):
            index, place = divmod(index, len(values))
            chosen[key] = values[place]
        return {key: chosen[key] for key in self.axes}

    def _check_axis(self, key: str, values: list[Any]) -> None:
        """A misspelt key would fail at every point, so it is refused instead."""
        if len({json.dumps(value, sort_keys=True) for value in values}) < len(values):
            raise ScenarioError("lists a value twice. Remove one.", key)
        if key.split(".")[0] == "sweep":
            raise ScenarioError("a sweep cannot vary itself. Name another key.", key)
        try:
            scenario_at(self.base, {key: values[0]}, self.folder)
        except ScenarioError as error:
            is_unknown = error.message.startswith("unknown key")
            if not error.key or (is_unknown and f"{key}.".startswith(f"{error.key}.")):
                raise


def scenario_at(base: Mapping[str, Any], point: Mapping[str, Any], folder: Path) -> Scenario:
    return validate(Scenario, overridden(base, point), folder)


def _checked_size(axes: Axes) -> int:
    if not axes:
        raise ScenarioError(
            "there is nothing to vary. Give --vary key=a,b,c, or add a `sweep` block to the file."
        )
    for key, values in axes.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise ScenarioError("needs a list of values to try, such as 1,2,4.", key)
    sizes = [len(values) for values in axes.values()]
    if (size := math.prod(sizes)) > MOST_POINTS:
        raise ScenarioError(
            f"the grid has {size:,} points ({' x '.join(map(str, sizes))}), past the limit of "
            f"{MOST_POINTS:,}. Vary fewer values, or split the sweep."
        )
    return size
