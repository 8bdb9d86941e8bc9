"""A framework's settings as a script, a log or a config gives them, and what became of them."""

import ast
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from pipesim import limits
from pipesim.errors import ScenarioError, suggest

NOT_OFFLOADED = "Nothing is moved to the host's memory here."
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_LARGEST_COUNT = 2**53


class Unknown(str):
    """A value that only running the script could tell. Its text names where it comes from."""


class JobSettings(Mapping[str, Any]):
    """By the framework's own names. Text becomes a number or a list when it is read, so a value
    that nothing reads may be anything. A flag that takes no value is True."""

    def __init__(
        self, given: Mapping[str, Any], prefix: str = "", spellings: Mapping[str, str] = {}
    ):
        """Messages call a setting by its prefix and its name, or else the user's spelling."""
        self.given, self.prefix, self.spellings = dict(given), prefix, spellings
        self.left_out: dict[str, str] = {}
        """The settings that matter, and that no scenario key expresses, each with a sentence."""
        self.notes: list[str] = []

    def __iter__(self) -> Iterator[str]:
        return iter(self.given)

    def __len__(self) -> int:
        return len(self.given)

    def __contains__(self, name: object) -> bool:
        return name in self.given

    def __getitem__(self, name: str) -> Any:
        found = self.given[name]
        for each in found if isinstance(found, list) else [found]:
            if isinstance(each, Unknown):
                message = f"depends on {each}, which only running could tell. Write its value."
                raise self.refusal(name, message)
        return typed(found)

    def refusal(self, name: str, message: str) -> ScenarioError:
        return ScenarioError(message, self.prefix + self.spellings.get(name, name))

    def leave_out(self, name: str, reason: str) -> None:
        self.left_out.setdefault(self.prefix + self.spellings.get(name, name), reason)

    def leave_out_if_set(self, reasons: Mapping[str, str]) -> None:
        for name, reason in reasons.items():
            if self.get(name):
                self.leave_out(name, reason)

    def count(self, name: str, default: int | None = None, least: int = 1) -> int:
        """Without a default, it is required."""
        found = self._required(name, default)
        if type(found) is not int or not least <= found < _LARGEST_COUNT:
            raise self._wrong_value(name, f"a whole number from {least} up")
        return found

    def number(self, name: str, default: float | None = None) -> float:
        found: float = self._required(name, default)
        if type(found) not in (int, float) or not 0 <= found < 2**80:
            raise self._wrong_value(name, "a number from 0 up")
        return found

    def meaning(self, name: str, meanings: Mapping[str, Any], default: str | None = None) -> Any:
        """What its word stands for, in any case of letters. An enum's class may precede it."""
        word = str(self._required(name, default)).rpartition(".")[2]
        for each, meaning in meanings.items():
            if each.lower() == word.lower():
                return meaning
        raise self.refusal(name, f"is {word[:80]!r}, which is not known. {suggest(word, meanings)}")

    def listed(self, name: str) -> list[Any]:
        found = self.get(name)
        return found if isinstance(found, list) else [] if found is None else [found]

    def _required(self, name: str, default: Any) -> Any:
        found = self.get(name)
        if found is None and default is None:
            raise self.refusal(name, "is missing. Add it.")
        return default if found is None else found

    def _wrong_value(self, name: str, wanted: str) -> ScenarioError:
        found = "has no value" if self[name] is True else f"is {self[name]!r:.80}"
        return self.refusal(name, f"{found}, but must be {wanted}.")


def typed(found: Any) -> Any:
    """The value that a text spells, on a command line or as Python's `str` printed it."""
    if isinstance(found, list | tuple):
        return [*map(typed, found)]
    if not isinstance(found, str) or isinstance(found, Unknown):
        return found
    if (text := found.strip()).lower() in _WORDS:
        return _WORDS[text.lower()]
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        if isinstance(items := ast.literal_eval(text), list | tuple):
            return typed(items)
    return found


def flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By dotted name."""
    if prefix.count(".") > limits.NESTING_DEPTH:
        message = f"nests deeper than the limit of {limits.NESTING_DEPTH} levels."
        raise ScenarioError(message, prefix.partition(".")[0])
    flat: dict[str, Any] = {}
    for name, found in config.items():
        is_table = isinstance(found, Mapping)
        flat |= flattened(found, f"{prefix}{name}.") if is_table else {f"{prefix}{name}": found}
    return flat
