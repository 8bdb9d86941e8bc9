"""The weights that `model.frozen` names."""

import re
from fnmatch import filter as matching
from functools import cached_property

from pipesim import limits
from pipesim.errors import ScenarioError, suggest
from pipesim.model.graph import Graph

_RANGE = re.compile(r"(?<![^.])[\[{]?(\d{1,9})(?:-|\.\.)(\d{1,9})[\]}]?(?![^.])")
"""A whole part of a dotted name: 0-3, 0..3, [0-3] or {0..3}."""


def frozen_weights(graph: Graph, patterns: list[str]) -> frozenset[str]:
    """Each pattern freezes more, or with `!` thaws. If the first thaws, all start frozen."""
    names, frozen = _Names(graph), set(graph.frozen)
    if patterns[0].lstrip().startswith("!") and not frozen:
        frozen = set(graph.weights)
    for index, written in enumerate(map(str.strip, patterns)):
        pattern, key = written.removeprefix("!").strip(), f"model.frozen.{index}"
        is_literal = pattern in graph.weights or pattern in graph.producers
        for each in [pattern] if is_literal else _spelled_out(pattern):
            if not (found := names.matched_by(each)):
                message = f"{each!r} matches no weight. {suggest(each, graph.weights, most=8)}"
                raise ScenarioError(message, key)
            frozen = frozen - found if written.startswith("!") else frozen | found
    return frozenset(frozen)


def _spelled_out(pattern: str) -> list[str]:
    """One pattern for each number of its first range, both ends included."""
    if not (found := _RANGE.search(pattern)):
        return [pattern]
    numbers = range(int(found[1]), int(found[2]) + 1)[: limits.LAYERS + 1]
    before, after = pattern[: found.start()], pattern[found.end() :]
    return [f"{before}{number}{after}" for number in numbers] or [pattern]


class _Names:
    def __init__(self, graph: Graph):
        self._graph = graph

    def matched_by(self, pattern: str) -> set[str]:
        """By our names from their start, or else by any run of parts of Hugging Face's."""
        weights = self._graph.weights
        if ours := matching(weights, pattern) or matching(weights, f"{pattern}.*"):
            return set(ours)
        found = matching(self._theirs, f"*.{pattern}.*")
        return {name for theirs in found for name in self._theirs[theirs]}

    @cached_property
    def _theirs(self) -> dict[str, list[str]]:
        """With a dot at each end, so that every part lies between two."""
        names: dict[str, list[str]] = {}
        for name in self._graph.weights:
            for theirs in self._graph.other_names(name):
                names.setdefault(f".{theirs}.", []).append(name)
        return names
