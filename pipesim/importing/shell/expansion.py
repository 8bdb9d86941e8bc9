"""From words as they are written to the arguments that bash would pass. No file name is matched."""

import glob
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from pipesim.importing.shell import arithmetic, words
from pipesim.importing.shell.state import MARK, Array, State, plain, unknown_in

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[(.*?)\])?(\+?)=(.*)", re.DOTALL)
_ELEMENT = re.compile(r"\[(.*?)\]=(.*)", re.DOTALL)
_NAME = re.compile(r"\$([A-Za-z_]\w*|[0-9@*#?$!])", re.ASCII)
_PARAMETER = re.compile(
    r"([#!](?=[\w@*]))?(\w+|[@*#?$!])(?:\[((?:[^][]|\[[^][]*\])*)\])?"
    r"(:?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|:|@|$)(.*)",
    re.DOTALL,
)
_LITERAL = re.compile(r"""[^\\'"`$<>]+""")
_QUOTED_TEXT = re.compile(r"""\$\(\s*cat +<<-? *(['"]?)(\w+)\1 *\n(.*?)\n\t*\2\s*\)""", re.DOTALL)
_COMMENT = re.compile(r"` *#.*`")
"""How a comment goes between the lines of a long command."""
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\", "'": "'", '"': '"'}


class _Piece(NamedTuple):
    text: str
    is_quoted: bool = False
    splits: bool = False
    starts_word: bool = False


def unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[0]), text)


class Expander:
    def __init__(self, state: State):
        self.state, self.ledger = state, state.ledger

    def arguments(self, *raw_words: str) -> list[str]:
        """An unset mark that is left alone joins the argument before it."""
        arguments: list[str] = []
        for raw in raw_words:
            for word in words.with_braces_expanded(raw):
                self.ledger.spend(0.1 * (word != raw), len(raw))
                for text, is_quoted in self._split(word):
                    if is_quoted or plain(text):
                        arguments.append(text)
                    elif arguments:
                        arguments[-1] += text
        return arguments

    def text(self, raw: str, quotes: str = "") -> str:
        """One word that is not split. `quotes` is `"` inside them, and `<<` in a here-document."""
        return "".join(" " * each.starts_word + each.text for each in self._pieces(raw, quotes))

    def pattern(self, raw: str) -> str:
        pieces = self._pieces(raw, "")
        pattern = "".join(
            glob.escape(each.text) if each.is_quoted else each.text for each in pieces
        )
        return plain(pattern).replace("[^", "[!")

    def assign(self, raw: str) -> None:
        assignment = ASSIGNMENT.match(raw)
        assert assignment
        name, subscript, appends, value = assignment.groups()
        array = dict(self.state.array(name))
        if not (value.startswith("(") and value.endswith(")")):
            key = self._key(name, subscript or "0")
            self.state.set(name, (array.get(key, "") if appends else "") + self.text(value), key)
            return
        array = array if appends else {}
        index = 1 + max((key for key in array if isinstance(key, int)), default=-1)
        for word in words.split(value[1:-1]):
            if element := _ELEMENT.match(word):
                array[self._key(name, element[1])] = self.text(element[2])
                continue
            # The element before takes the mark of a variable that expands to nothing.
            before, *added = self.arguments("''", word)
            if index - 1 in array:
                array[index - 1] += before
            array.update(enumerate(added, index))
            index += len(added)
        self.state.set_array(name, array)

    def integer(self, raw: str) -> str:
        return arithmetic.evaluate(self.text(raw.replace('"', ""), '"'), self.state)

    def _key(self, name: str, subscript: str) -> int | str:
        if name in self.state.associative:
            return plain(self.text(subscript))
        number = plain(self.integer(subscript))
        if unknown_in(number):
            return number
        return int(number) + (len(self.state.array(name)) if int(number) < 0 else 0)

    def _split(self, word: str) -> Iterator[tuple[str, bool]]:
        separators = self.state.get("IFS")
        separators = " \t\n" if separators is None else plain(separators)
        text, is_quoted = "", False
        for piece in self._pieces(word, ""):
            splits = piece.splits and separators
            parts = re.split(f"[{re.escape(separators)}]+", piece.text) if splits else [piece.text]
            self.ledger.spend(len(parts) / 20)
            for index, part in enumerate(parts):
                if index or piece.starts_word:
                    yield text, is_quoted
                    text, is_quoted = "", False
                text, is_quoted = text + part, is_quoted or piece.is_quoted
        yield text, is_quoted

    def _pieces(self, raw: str, quotes: str) -> Iterator[_Piece]:
        at = 0
        while at < len(raw):
            if simple := _LITERAL.match(raw, at) or _NAME.match(raw, at):
                end = simple.end()
            elif quotes and not raw.startswith(("\\", "`", "$(", "${", "$["), at):
                end = at + 1
            else:
                end = words.end_of(raw, at)
            for piece in self._part(raw[at:end], quotes):
                self.ledger.spend(0.1, len(piece.text))
                yield piece
            at = end

    def _part(self, part: str, quotes: str) -> Iterator[_Piece]:
        def result(text: str) -> _Piece:
            return _Piece(text, bool(quotes), splits=not quotes)

        if len(part) == 1 or _LITERAL.match(part):
            yield _Piece(part, bool(quotes))
        elif part[0] == "\\":
            escapes = not quotes or part[1] in "$`\\" or part[1] == quotes
            if part[1] != "\n":
                yield _Piece(part[1] if escapes else part, is_quoted=True)
        elif part[0] == "'":
            yield _Piece(part[1:-1], is_quoted=True)
        elif part.startswith("$'"):
            yield _Piece(unescaped(part[2:-1]), is_quoted=True)
        elif part[0] == '"':
            yield from self._pieces(part[1:-1], '"') if part[1:-1] else [_Piece("", True)]
        elif part.startswith("$((") and part.endswith("))"):
            yield result(self.integer(part[3:-2]))
        elif part.startswith("$["):
            yield result(self.integer(part[2:-1]))
        elif document := _QUOTED_TEXT.fullmatch(part):
            yield result(document[3] if document[1] else self.text(document[3], "<<"))
        elif _COMMENT.fullmatch(part):
            yield result("")
        elif part.startswith(("$(", "`", "<(", ">(")):
            yield result(self.ledger.unknown(part))
        else:
            yield from self._parameter(part[2:-1] if part[1] == "{" else part[1:], quotes)

    def _parameter(self, inside: str, quotes: str) -> Iterator[_Piece]:
        if not (parameter := _PARAMETER.match(inside)):
            yield _Piece(self.ledger.unknown(f"${{{inside}}}"))
            return
        prefix, name, subscript, operator, operand = parameter.groups()
        if prefix == "!" and subscript not in ("@", "*"):
            target = plain(self.state.get(name) or "")
            if mark := unknown_in(target):
                yield _Piece(mark)
            else:
                yield from self._parameter((target or name) + operator + operand, quotes)
            return
        spread = name if name in "@*" else subscript if subscript in ("@", "*") else ""
        values = self._values(name, subscript, bool(spread), wants_keys=prefix == "!")
        is_set = bool(plain("".join(values)) if operator.startswith(":") else values)
        mark = unknown_in(*values)
        if prefix == "#":
            values, spread = [mark or str(len(values if spread else plain("".join(values))))], ""
        elif operator.endswith("+") and mark and not MARK.sub("", "".join(values)):
            values, spread = [mark], ""
        elif operator[-1:] == ("+" if is_set else "-"):
            for piece in self._pieces(self._unquoted(operand, quotes), quotes):
                yield piece._replace(splits=not piece.is_quoted)
            if quotes:
                yield _Piece("", is_quoted=True)
            return
        elif operator.endswith("=") and not is_set:
            values = [self.text(operand)]
            self.state.set(name, values[0])
        elif operator == ":":
            values = self._slice(name, values, operand, bool(spread))
        elif operator[:1] in ("#", "%", "/", "^", ","):
            values = [self._edited(each, operator, operand) for each in values]
        if not values and not spread:
            values = ["" if operator.endswith("+") else self.ledger.unset(name)]
        elif spread == "*" and quotes:
            separators = self.state.get("IFS")
            values = [(" " if separators is None else separators[:1]).join(values)]
        for index, each in enumerate(values):
            yield _Piece(each, bool(quotes), splits=not quotes, starts_word=index > 0)

    @staticmethod
    def _unquoted(operand: str, quotes: str) -> str:
        """Inside quotes, those of a default, as in "${A:-"b"}", add nothing."""
        return re.sub(r'(?<!\\)"', "", operand) if quotes else operand

    def _values(
        self, name: str, subscript: str | None, spreads: bool, wants_keys: bool
    ) -> list[str]:
        array: Array = self.state.array(name)
        if spreads:
            keys = list(array) if name in self.state.associative else sorted(array, key=_order)
            return [str(key) if wants_keys else array[key] for key in keys]
        key = self._key(name, subscript) if subscript else 0
        if key not in array and (mark := unknown_in(str(key), *array.values())):
            return [mark]  # an unknown element may stand for several
        return [array[key]] if key in array else []

    def _slice(self, name: str, values: list[str], operand: str, spreads: bool) -> list[str]:
        numbers = [plain(self.integer(each)) for each in operand.split(":")[:2]]
        if mark := unknown_in(*numbers, *([] if spreads else values)):
            return [mark]
        start, *length = map(int, numbers)
        kept = slice(length[0] if length else None)
        if name in "@*":
            return list(self.state.arguments[start:][kept])
        return values[start:][kept] if spreads else [plain(each)[start:][kept] for each in values]

    def _edited(self, value: str, operator: str, operand: str) -> str:
        if operator[0] in "^,":
            changed = value.upper() if operator[0] == "^" else value.lower()
            return changed if operator[1:] else changed[:1] + value[1:]
        at = 0 if operator[0] == "/" else len(operand)
        while at < len(operand) and operand[at] != "/":
            at = words.end_of(operand, at)
        pattern, replacement = self.pattern(operand[:at]), self.text(operand[at + 1 :])
        if not plain(value):
            return value
        value, size = plain(value), len(plain(value))
        if operator[0] == "/" and not glob.has_magic(pattern) and operator[-1] == "/":
            self.ledger.spend(characters=value.count(pattern) * len(replacement))
            count = 0 if not pattern else -1 if operator == "//" else 1
            return unknown_in(pattern) or value.replace(pattern, replacement, count)
        if mark := unknown_in(pattern, value):
            return mark
        lengths = range(size + 1) if operator in ("#", "%") else range(size, -1, -1)
        if operator[-1] == "#":
            spans = ((0, length) for length in lengths)
        elif operator[-1] == "%":
            spans = ((size - length, size) for length in lengths)
        else:
            spans = ((start, end) for start in range(size) for end in range(size, start, -1))
        edited, done = "", 0
        for start, end in spans:
            self.ledger.spend(0.02, end - start)
            if start >= done and fnmatchcase(value[start:end], pattern):
                edited, done = edited + value[done:start] + replacement, end
                if operator != "//":
                    break
        return edited + value[done:]


def _order(key: int | str) -> int:
    return key if isinstance(key, int) else -1
