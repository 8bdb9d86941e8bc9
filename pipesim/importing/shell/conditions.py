"""`[ ]` and `[[ ]]`. Whether a file exists is unknown, since the job runs on another machine."""

import operator
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

from pipesim.importing.shell import arithmetic
from pipesim.importing.shell.expansion import Expander
from pipesim.importing.shell.state import MARK, State, Status, plain, unknown_in

_NUMERIC: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_BINARY = {*_NUMERIC, "=", "==", "!=", "<", ">", "=~", "-nt", "-ot", "-ef"}
_INTEGER = re.compile(r"\s*[-+]?\d{1,19}\s*")
# At most two repeats, and none of a group, so that no match can take long.
_SLOW_REGEX = re.compile(r"\)[*+{]|(?:[*+{?|].*){9}|(?:[*+{].*){3}|\[:")
_LONGEST_SUBJECT = 200


def negated(status: Status) -> Status:
    return status if isinstance(status, str) else not status


def holds(words: Sequence[str], state: State, is_double: bool) -> Status:
    """`words` are between the brackets. Those of `[[ ]]` are not expanded yet."""
    test = _Test([*words] if is_double else [*map(plain, words)], state, is_double)
    try:
        status = test.any_of()
    except ValueError:
        return unknown_in(*words) or False  # bash complains, and takes the other branch
    return (unknown_in(*words) or False) if test.words else status


class _Test:
    def __init__(self, words: list[str], state: State, is_double: bool):
        self.words, self.state, self.is_double = words, state, is_double
        self.either, self.both = ("||", "&&") if is_double else ("-o", "-a")

    def take(self, word: str) -> bool:
        return self.words[:1] == [word] and bool(self.words.pop(0))

    def text(self, word: str) -> str:
        return plain(Expander(self.state).text(word)) if self.is_double else word

    def any_of(self) -> Status:
        status = self.all_of()
        while self.take(self.either):
            other = self.all_of()
            status = True if other is True else status or other
        return status

    def all_of(self) -> Status:
        status = self.one()
        while self.take(self.both):
            other = self.one()
            status = other if status is True or other is False else status
        return status

    def one(self) -> Status:
        match self.words:
            case [left, "=~", *rest] if self.is_double:
                ends = (index for index, word in enumerate(rest) if word in ("&&", "||"))
                end = next(ends, len(rest))
                self.words = rest[end:]
                return self.matches(self.text(left), "".join(rest[:end]))
            case [left, sign, right, *rest] if sign in _BINARY:
                self.words = rest
                return self.compare(self.text(left), sign, right)
            case ["!", _, *_]:
                self.take("!")
                return negated(self.one())
            case ["(", _, *_]:
                self.take("(")
                status = self.any_of()
                self.take(")")
                return status
            case [sign, word, *rest] if re.fullmatch("-[a-zA-Z]", sign):
                self.words = rest
                return self.unary(sign, self.text(word))
            case [word, *rest]:
                self.words = rest
                return self.unary("-n", self.text(word))
        raise ValueError("an operand is missing")

    def unary(self, sign: str, text: str) -> Status:
        if sign in ("-n", "-z"):
            has_text = bool(MARK.sub("", text)) or unknown_in(text) or False
            return has_text if sign == "-n" else negated(has_text)
        if sign == "-v":
            return bool(self.state.array(text))
        return bool(text) and self.state.ledger.unknown(
            f"[ {sign} {self.state.ledger.shown(text)} ]"
        )

    def compare(self, left: str, sign: str, raw_right: str) -> Status:
        is_pattern = self.is_double and sign in ("=", "==", "!=")
        right = Expander(self.state).pattern(raw_right) if is_pattern else self.text(raw_right)
        if is_pattern and right == "*":
            return sign != "!="
        if sign in _NUMERIC and self.is_double:
            left, right = (plain(arithmetic.evaluate(each, self.state)) for each in (left, right))
        if mark := unknown_in(left, right):
            return mark
        if sign in _NUMERIC:
            if not (_INTEGER.fullmatch(left) and _INTEGER.fullmatch(right)):
                raise ValueError("an integer is expected")
            return _NUMERIC[sign](int(left), int(right))
        if sign in ("<", ">"):
            return left < right if sign == "<" else left > right
        if sign in ("=", "==", "!="):
            return (fnmatchcase(left, right) if is_pattern else left == right) != (sign == "!=")
        return self.state.ledger.unknown(f"[ {left} {sign} {right} ]")

    def matches(self, text: str, raw: str) -> Status:
        is_quoted = raw.startswith(("'", '"'))
        regex = plain(Expander(self.state).text(raw, "" if is_quoted else '"'))
        if is_quoted and not unknown_in(text, regex):
            return regex in text
        is_slow = len(text + regex) > _LONGEST_SUBJECT or _SLOW_REGEX.search(regex)
        status = unknown_in(text, regex) or (is_slow and self.state.ledger.unknown(f"=~ {raw}"))
        if status:
            self.state.set("BASH_REMATCH", status)
            return status
        self.state.ledger.spend(characters=len(text) ** 3 // 10)
        try:
            found = re.search(regex, text)
        except (re.error, OverflowError):
            return False
        groups = [found[0], *found.groups("")] if found else []
        self.state.set_array("BASH_REMATCH", dict(enumerate(groups)))
        return bool(found)
