"""Where bash's words, quotes and substitutions end."""

import re
from collections.abc import Iterator

_CLOSERS = {"$(": ")", "${": "}", "$[": "]", "<(": ")", ">(": ")", "(": ")", "[": "]", '"': '"'}
_OPENER = re.compile(r'\$[({\[]|[<>]\(|["(\[]')
_FLAT = re.compile(r"""\\.|\$'(?:\\.|[^'\\])*'?|'[^']*'?|`(?:\\.|[^`\\])*`?""", re.DOTALL)
_COMMENT = re.compile(r"(?<=\s)#.*")
_HERE_DOCUMENT = re.compile(r"""<<-? *['"\\]?(\w+).*?\n\t*\1\b""", re.DOTALL)
_BETWEEN = re.compile(r"(?:[ \t\n]|\\\n|#.*)*")
_ORDINARY = re.compile(r"""[^ \t\n\\'"`$()<>&|]+""")
_OPERATOR = re.compile(r"&&|\|\||[<>](?!\()|[()&|]")
_BRACES = re.compile(
    r"\{(?:(-?\d{1,9})\.\.(-?\d{1,9})(?:\.\.-?([1-9]\d{0,8}))?|([^{},]*,[^{}]*))\}"
)


def end_of(text: str, start: int) -> int:
    """The end of the quote, escape, bracket or substitution at `start`, or of that character."""
    if flat := _FLAT.match(text, start):
        return flat.end()
    if not (opener := _OPENER.match(text, start)):
        return start + 1
    closer, at = _CLOSERS[opener[0]], opener.end()
    nested = {'"': ("\\", "`", "$(", "${"), "]": ("[", "$", '"', "'")}.get(
        closer, ("\\", "`", "$", '"', "'", "(" if closer == ")" else "$")
    )
    while at < len(text) and text[at] != closer:
        if closer == ")" and (
            skipped := _COMMENT.match(text, at) or _HERE_DOCUMENT.match(text, at)
        ):
            at = skipped.end()
        else:
            at = end_of(text, at) if text.startswith(nested, at) else at + 1
    return min(at + 1, len(text))


def split(text: str) -> Iterator[str]:
    """The words and operators of one command, or of an array, still quoted."""
    at = 0
    while (between := _BETWEEN.match(text, at)) and (start := between.end()) < len(text):
        operator = _OPERATOR.match(text, start)
        at = operator.end() if operator else _end_of_word(text, start)
        yield text[start:at]


def _end_of_word(text: str, at: int) -> int:
    while at < len(text) and text[at] not in " \t\n)" and not text.startswith(("&&", "||"), at):
        ordinary = _ORDINARY.match(text, at)
        at = ordinary.end() if ordinary else end_of(text, at)
    return at


def with_braces_expanded(word: str) -> Iterator[str]:
    """`a{1..3}` and `a{x,y}`."""
    at = 0 if "{" in word else len(word)
    while at < len(word):
        if braces := _BRACES.match(word, at):
            first, last, step, listed = braces.groups()
            if listed:
                choices: Iterator[str] = iter(listed.split(","))
            else:
                sign = 1 if int(first) <= int(last) else -1
                choices = map(str, range(int(first), int(last) + sign, sign * int(step or 1)))
            for choice in choices:
                for rest in with_braces_expanded(word[braces.end() :]):
                    yield word[:at] + choice + rest
            return
        at = end_of(word, at)
    yield word
