"""A shell's variables, and marks for the values that cannot be known.

A mark is one private-use character inside an ordinary string, so it survives whatever a script
does with text. An *unknown* mark stands for text that only running could tell. An *unset* mark
stands for no text at all: it records that an unset variable was expanded here, so that a flag
which is left without its value can be blamed on that variable.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Self

from pipesim import limits
from pipesim.errors import ScenarioError

Array = Mapping[int | str, str]
"""Any variable. A scalar is its element 0. It is never changed in place."""
Status = bool | str
"""Whether a command succeeds, or the unknown mark on which that depends."""

_FIRST_UNKNOWN, _FIRST_UNSET, _MOST_MARKS = 0xF0000, 0x100000, 0xFFFE
UNKNOWN = re.compile("[\U000f0000-\U000ffffd]")
UNSET = re.compile("[\U00100000-\U0010fffd]")
MARK = re.compile("[\U000f0000-\U0010fffd]")
_CHARACTERS_PER_STEP = 500


def plain(text: str) -> str:
    """Without unset marks, which is the text that bash would have."""
    return UNSET.sub("", text)


def unknown_in(*texts: str) -> str:
    """The first unknown mark, if any."""
    found = UNKNOWN.search("".join(texts))
    return found[0] if found else ""


@dataclass
class MarkOrigin:
    """What a mark stands for."""

    source: str
    """As the script spells it."""
    variable: str = ""
    """The first that held it."""
    is_unset: bool = False

    @property
    def name(self) -> str:
        return f"${self.variable}" if self.variable else self.source

    @property
    def reason(self) -> str:
        """Why a value that holds this mark is refused."""
        if self.is_unset:
            return f"depends on {self.name}, which is not set"
        source = f" ({self.source})" if self.source != self.name else ""
        return f"depends on {self.name}{source}, which only running the script could tell"

    @property
    def remedy(self) -> str:
        if self.variable:
            return f"Give --var {self.variable}=VALUE, or import the job's log."
        return "Put it in a variable and give --var NAME=VALUE, or import the job's log."


@dataclass
class Ledger:
    """What a script and its subshells share: each mark's meaning, and the budget of steps."""

    pinned: Mapping[str, str]
    """Variables that the user gave. No assignment changes them."""
    origins: dict[str, MarkOrigin] = field(default_factory=dict)
    steps: float = 0
    _unset_marks: dict[str, str] = field(default_factory=dict)

    def unknown(self, source: str, variable: str = "") -> str:
        shown = " ".join(MARK.sub("", source[:200]).split())
        return self._mark(
            _FIRST_UNKNOWN, MarkOrigin(shown[:60] + "..." * (len(shown) > 60), variable)
        )

    def unset(self, variable: str) -> str:
        if variable not in self._unset_marks:
            origin = MarkOrigin(f"${variable}", variable, is_unset=True)
            self._unset_marks[variable] = self._mark(_FIRST_UNSET, origin)
        return self._unset_marks[variable]

    def origin_in(self, text: str) -> MarkOrigin | None:
        found = UNKNOWN.search(text) or UNSET.search(text)
        return self.origins[found[0]] if found else None

    def shown(self, text: str) -> str:
        return UNKNOWN.sub(lambda mark: self.origins[mark[0]].name, plain(text))

    def spend(self, steps: float = 1, characters: int = 0) -> None:
        self.steps += steps + characters / _CHARACTERS_PER_STEP
        if self.steps > limits.SCRIPT_STEPS or len(self.origins) >= _MOST_MARKS:
            raise ScenarioError(
                f"this script is past the limit of {limits.SCRIPT_STEPS:,} steps. Does a loop "
                "never end, or a value keep growing? Import the job's log instead."
            )

    def _mark(self, first: int, origin: MarkOrigin) -> str:
        self.spend()
        mark = chr(first + len(self.origins))
        self.origins[mark] = origin
        return mark


@dataclass
class State:
    ledger: Ledger
    variables: dict[str, Array] = field(default_factory=dict)
    arguments: tuple[str, ...] = ("bash",)
    """$0, $1, ..."""
    exported: frozenset[str] = frozenset()
    exports_all: bool = False
    associative: frozenset[str] = frozenset()
    status: Status = True

    def copy(self) -> Self:
        self.ledger.spend(characters=10 * len(self.variables))
        return replace(self, variables=dict(self.variables))

    def child(self, arguments: Iterable[str]) -> "State":
        """The state of a shell that this one starts."""
        inherited = {name: self.variables[name] for name in self.exported & self.variables.keys()}
        return State(self.ledger, inherited, tuple(arguments), self.exported)

    def array(self, name: str) -> Array:
        if name in self.ledger.pinned and not name.isdecimal():
            return {0: self.ledger.pinned[name]}
        if name in ("@", "*"):
            return dict(enumerate(self.arguments[1:]))
        if name.isdecimal():
            return dict(enumerate(self.arguments[int(name[:9]) :][:1]))
        if name == "BASH_SOURCE" and not self.variables.get(name):
            return {0: self.arguments[0]}
        if name == "#":
            return {0: str(len(self.arguments[1:]))}
        if name == "?":
            return {0: self.status if isinstance(self.status, str) else str(int(not self.status))}
        if name in ("$", "!", "RANDOM", "HOSTNAME", "PWD") and name not in self.variables:
            return {0: self.ledger.unknown(f"${name}", name)}
        return self.variables.get(name, {})

    def get(self, name: str) -> str | None:
        return self.array(name).get(0)

    def set(self, name: str, value: str, key: int | str = 0) -> None:
        self.set_array(name, {**self.variables.get(name, {}), key: value})

    def set_array(self, name: str, array: Array) -> None:
        text = "".join(array.values())
        self.ledger.spend(characters=len(text) + 10 * len(array))
        for mark in set(UNKNOWN.findall(text)):
            origin = self.ledger.origins[mark]
            origin.variable = origin.variable or name
        self.variables[name] = array
        if self.exports_all:
            self.exported |= {name}

    def merge(self, other: "State", condition: str) -> None:
        """Keep what holds in both, where `condition` decides which of the two is real."""
        origin = self.ledger.origins[condition]
        for name in {**self.variables, **other.variables}:
            ours, theirs = self.variables.get(name, {}), other.variables.get(name, {})
            if ours == theirs:
                continue
            mark = condition if origin.variable else self.ledger.unknown(origin.source, name)
            if max(len(ours), len(theirs)) > 1 and name not in self.associative:
                words = either([*ours.values()], [*theirs.values()], mark)
                self.set_array(name, dict(enumerate(words)))
                continue
            for key in {**ours, **theirs}:
                words = either(ours.get(key, "").split(), theirs.get(key, "").split(), mark)
                self.set(name, " ".join(words), key)
        self.exported |= other.exported


def either(ours: list[str], theirs: list[str], mark: str) -> list[str]:
    """The arguments that two lists share. A flag in which they differ gets the unknown value."""

    def by_flag(words: list[str]) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {"": []}
        flag = ""
        for word in " ".join(words).split():
            if word.startswith("--"):
                flag = plain(word).partition("=")[0]
                groups[flag] = []
            groups[flag].append(word)
        return groups

    first, second = by_flag(ours), by_flag(theirs)
    merged: list[str] = []
    for flag in first | second:
        one, other = first.get(flag, []), second.get(flag, [])
        shared = list(takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))
        if one == other:
            merged += one
        else:
            merged += [f"{flag}={mark}"] if flag else [*one[: len(shared)], mark]
    return merged
