"""Bash's arithmetic: C's operators on 64-bit integers."""

import operator
import re
from collections.abc import Callable

from pipesim.importing.shell.state import UNSET, State, plain, unknown_in


def _quotient(left: int, right: int) -> int:
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


_LEVELS: tuple[dict[str, Callable[[int, int], int]], ...] = (
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda left, by: left << by % 64, ">>": lambda left, by: left >> by % 64},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _quotient, "%": lambda left, by: left - by * _quotient(left, by)},
    {"**": lambda base, exponent: pow(base, exponent, 2**64)},
)
_BINARY = {sign: (level, how) for level, each in enumerate(_LEVELS) for sign, how in each.items()}
_UNARY: dict[str, Callable[[int], int]] = {
    "-": operator.neg,
    "+": operator.pos,
    "!": operator.not_,
    "~": operator.invert,
}
_ASSIGNMENTS = {"=", "+=", "-=", "*=", "/=", "%=", "<<=", ">>=", "&=", "|=", "^="}
_TOKEN = re.compile(r"[\w#]+|\*\*|\+\+|--|&&|\|\||(?:<<|>>|[-+*/%&|^<>=!])=?|\S")
_ASSIGNED = re.compile(r"([A-Za-z_]\w*)\s*(?:[-+*/%]?=(?!=)|\+\+|--)")


class _UnknownError(Exception):
    """Its argument is the mark."""


def evaluate(expression: str, state: State) -> str:
    """The number with the unset marks of what it was made from, or else an unknown mark."""
    unset: list[str] = []
    try:
        return f"{_Evaluation(expression, state, unset).whole()}{''.join(dict.fromkeys(unset))}"
    except _UnknownError as error:
        mark: str = error.args[0]
    except (ValueError, ZeroDivisionError):
        variable = state.ledger.origins[unset[0]].variable if unset else ""
        mark = state.ledger.unknown(f"$(({expression})), which bash cannot work out", variable)
    for name in _ASSIGNED.findall(expression):
        state.set(name, mark)
    return mark


def _wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _number(token: str) -> int:
    base, has_base, digits = token.rpartition("#")
    if "_" in token:
        raise ValueError(token)
    if has_base:
        return int(digits, int(base))
    return int(token, 16 if token[:2].lower() == "0x" else 8 if token.startswith("0") else 10)


class _Evaluation:
    """Precedence climbing. Where `live` is false, as after `0 &&`, operands are only skipped."""

    def __init__(self, expression: str, state: State, unset: list[str]):
        if mark := unknown_in(expression):
            raise _UnknownError(mark)
        unset += UNSET.findall(expression)
        self.state, self.unset = state, unset
        self.tokens = ["", "", *reversed(_TOKEN.findall(plain(expression)))]
        state.ledger.spend(len(self.tokens) / 10)

    def whole(self) -> int:
        value = self.sequence(live=True) if self.tokens[-1] else 0
        self.expect("")
        return value

    def take(self, *signs: str) -> str:
        return self.tokens.pop() if self.tokens[-1] in signs else ""

    def expect(self, sign: str) -> None:
        if self.tokens.pop() != sign:
            raise ValueError(sign)

    def sequence(self, live: bool) -> int:
        value = self.assignment(live)
        while self.take(","):
            value = self.assignment(live)
        return value

    def assignment(self, live: bool) -> int:
        if self.tokens[-1].isidentifier() and self.tokens[-2] in _ASSIGNMENTS:
            name, sign = self.tokens.pop(), self.tokens.pop()[:-1]
            value = self.assignment(live)
            if live and sign:
                value = _wrapped(_BINARY[sign][1](self.variable(name), value))
            return self.store(name, value, live)
        condition = self.binary(0, live)
        if not self.take("?"):
            return condition
        chosen = self.sequence(live and bool(condition))
        self.expect(":")
        other = self.assignment(live and not condition)
        return chosen if condition else other

    def binary(self, lowest: int, live: bool) -> int:
        value = self.operand(live)
        while self.tokens[-1] in _BINARY and _BINARY[self.tokens[-1]][0] >= lowest:
            sign = self.tokens.pop()
            level, how = _BINARY[sign]
            is_decided = sign == ("||" if value else "&&")
            right = self.binary(level + (sign != "**"), live and not is_decided)
            value = _wrapped(how(value, right)) if live else 0
        return value

    def operand(self, live: bool) -> int:
        if not self.tokens[-1]:
            raise ValueError("an operand is missing")
        token = self.tokens.pop()
        if token == "(":
            value = self.sequence(live)
            self.expect(")")
            return value
        if token in _UNARY:
            return int(_UNARY[token](self.operand(live)))
        if token in ("++", "--"):
            name = self.tokens[-1]
            return self.store(name, self.operand(live) + int(f"{token[0]}1"), live)
        if not token.isidentifier():
            return _wrapped(_number(token))
        key: int | str = 0
        if self.take("["):
            key = self.tokens.pop() if token in self.state.associative else self.sequence(live)
            self.expect("]")
        value = self.variable(token, key) if live else 0
        if step := self.take("++", "--"):
            self.store(token, value + int(f"{step[0]}1"), live)
        return value

    def variable(self, name: str, key: int | str = 0) -> int:
        text = self.state.array(name).get(key, self.state.ledger.unset(name))
        return _Evaluation(text, self.state, self.unset).whole()

    def store(self, name: str, value: int, live: bool) -> int:
        if live:
            self.state.set(name, str(value))
        return value
