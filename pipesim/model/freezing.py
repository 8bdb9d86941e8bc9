"""The weights that `model.frozen` names."""

import re
from collections.abc import Callable, Iterable
from fnmatch import filter as matching
from functools import cached_property
from itertools import chain

from pipesim import limits
from pipesim.errors import ScenarioError, suggest
from pipesim.model.graph import Graph

_RANGE = re.compile(r"(?<![^.])[\[{]?(\d{1,9})(?:-|\.\.)(\d{1,9})[\]}]?(?![^.])")
"""A whole part of a dotted name: 0-3, 0..3, [0-3] or {0..3}."""
_REGEX_MARKS = frozenset("\\^$|(+")


def frozen_weights(graph: Graph, patterns: list[str]) -> frozenset[str]:
    """Each pattern freezes more, or with `!` thaws. If the first thaws, all start frozen."""
    names, frozen = _Names(graph), set(graph.frozen)
    if patterns[0].lstrip().startswith("!") and not frozen:
        frozen = set(graph.weights)
    for index, written in enumerate(map(str.strip, patterns)):
        pattern, key = written.removeprefix("!").strip().strip("."), f"model.frozen.{index}"
        is_literal = pattern in graph.weights or pattern in graph.producers
        for each in [pattern] if is_literal else _spelled_out(pattern):
            if not (found := names.matched_by(each)):
                raise ScenarioError(f"{each!r} matches no weight. {names.advice(each)}", key)
            frozen = frozen - found if written.startswith("!") else frozen | found
    return frozenset(frozen)


def advice_on(pattern: str, modules: Iterable[str]) -> str:
    """For a pattern that matches none of these dotted names."""
    if _REGEX_MARKS & set(pattern):
        return "It is not read as a regular expression: list the names, with `*` for anything."
    last_parts = dict.fromkeys(name.rpartition(".")[2] for name in modules)
    return suggest(pattern.rpartition(".")[2], [each for each in last_parts if not each.isdigit()])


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
        """By our names from their start, or else by a run of parts: first of transformers' names,
        and then of any other that a weight has."""
        weights = self._graph.weights
        if ours := matching(weights, pattern) or matching(weights, f"{pattern}.*"):
            return set(ours)
        return _with_run(self._theirs, pattern) or _with_run(self._others, pattern)

    def advice(self, pattern: str) -> str:
        graph = self._graph
        if not graph.family:
            return suggest(pattern, graph.weights, most=8)
        if re.fullmatch(r"(block|(model\.)?layers)\.[\d.-]+", pattern) and graph.transformer:
            return f"The blocks are block.0-{graph.transformer.layers - 1}."
        modules = [name.rpartition(".")[0] for name in graph.weights if name.count(".") == 1]
        return advice_on(pattern, modules + [name.rsplit(".", 2)[0] for name in self._theirs])

    @cached_property
    def _theirs(self) -> dict[str, list[str]]:
        return self._by_name(self._in_transformers)

    @cached_property
    def _others(self) -> dict[str, list[str]]:
        """Our own, and those of checkpoints."""
        if not (family := self._graph.family):
            return {}
        return self._by_name(
            lambda name: [name, *chain(*map(family.spellings, self._in_transformers(name)))]
        )

    def _in_transformers(self, weight: str) -> list[str]:
        family = self._graph.family
        apart = family.name_in_each_expert(weight) if family else None
        return self._graph.other_names(weight) + ([apart] if apart else [])

    def _by_name(self, names_of: Callable[[str], list[str]]) -> dict[str, list[str]]:
        """With a dot at each end, so that every part lies between two."""
        weights: dict[str, list[str]] = {}
        for weight in self._graph.weights:
            for name in names_of(weight):
                weights.setdefault(f".{name}.", []).append(weight)
        return weights


def _with_run(weights: dict[str, list[str]], parts: str) -> set[str]:
    return {weight for name in matching(weights, f"*.{parts}.*") for weight in weights[name]}
