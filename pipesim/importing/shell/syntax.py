"""A script as a tree of few kinds of statement. `&&`, `case` and the like all become `If`.

tree-sitter finds the statements. Words are cut from the text, since it splits some wrongly.
"""

import re
from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from pipesim.importing.shell import words


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    line: int = 0


@dataclass(frozen=True)
class Block:
    statements: tuple["Statement", ...]
    is_subshell: bool = False


@dataclass(frozen=True)
class Piped:
    statements: tuple["Statement", ...]


@dataclass(frozen=True)
class Redirected:
    body: "Statement"
    input: str | None = None
    """A word that gives the text, or with `input_kind` "file" names it."""
    input_kind: str = "word"
    """Or "file", or a here-document that is "literal" or "expanded"."""
    output: str | None = None
    appends: bool = False


@dataclass(frozen=True)
class If:
    condition: "Statement"
    then: "Statement"
    otherwise: "Statement"


@dataclass(frozen=True)
class While:
    condition: "Statement"
    body: "Statement"
    step: "Statement"


@dataclass(frozen=True)
class For:
    variable: str
    words: tuple[str, ...]
    body: "Statement"


@dataclass(frozen=True)
class Function:
    name: str
    body: "Statement"


@dataclass(frozen=True)
class Invalid:
    """As in bash, this is an error only once it is reached."""

    line: int


Statement = Command | Block | Piped | Redirected | If | While | For | Function | Invalid

_TRUE, _FALSE = Command(("true",)), Command(("false",))
_SIMPLE = {"command", "declaration_command", "unset_command", "test_command"}
_SIMPLE |= {"variable_assignment", "variable_assignments"}
_EXPANSION = re.compile(
    rb"""\$\w|\$\{[^{}'"`\\\n]*\}|\$\(\([^()'"`\n]*\)\)|`[^`'"\n]*`"""
    rb"""|\\ |(?<=[^\s\\])\\\n(?=[^\s#])"""
)
_TEST = re.compile(rb"""(?<![^\s;!(])(\[\[?) ((?:[^'"\n#;\]]|"[^"\n]*"|'[^'\n]*'){1,300}) \]""")
_PASSES = 20


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


def parse(text: str) -> Statement:
    source = f"{text}\n".encode(errors="replace")
    return _Reader(source).block(_tree(source).children)


def _tree(source: bytes) -> Node:
    """Of a copy with the same offsets, without what the grammar is known to misread."""
    for _ in range(3):
        source = _EXPANSION.sub(lambda found: b"_" * len(found[0]), source)
    masked = bytearray(
        _TEST.sub(lambda found: b"%s %s ]" % (found[1], b"_" * len(found[2])), source)
    )
    for _ in range(_PASSES):
        root = _parser().parse(bytes(masked)).root_node
        if not (ends := list(_unseen_line_ends(root, masked))):
            break
        for end in ends:
            masked[end] = ord(";")
    return root


def _unseen_line_ends(root: Node, source: bytearray) -> Iterator[int]:
    """The grammar takes a line with several assignments as the start of the next command."""
    line_end = re.compile(rb"[ \t]*(?:#.*)?\n")
    pending = [root]
    while pending:
        node = pending.pop()
        if node.type not in ("command", "variable_assignments", "ERROR"):
            pending += [] if node.type in _SIMPLE else node.children
            continue
        for child in node.children[:-1]:
            if child.type == "variable_assignment" and line_end.match(source, child.end_byte):
                yield child.end_byte


def _not(statement: Statement) -> Statement:
    return If(statement, _FALSE, _TRUE)


def _arithmetic(expression: str) -> Statement:
    return Command(("let", f'"{expression.replace(chr(34), "").strip() or 1}"'))


def _chain(left: Statement, operator: str, right: Statement) -> Statement:
    return If(left, right, _FALSE) if operator == "&&" else If(left, _TRUE, right)


def _between(nodes: Sequence[Node], first: str, *lasts: str) -> Sequence[Node]:
    types = [node.type for node in nodes]
    start = types.index(first) + 1 if first in types else len(types)
    ends = (index for index in range(start, len(types)) if types[index] in lasts)
    return nodes[start : next(ends, None)]


class _Reader:
    def __init__(self, source: bytes):
        self.source = source
        self.line_ends = [found.start() for found in re.finditer(b"\n", source)]

    def text(self, nodes: Sequence[Node]) -> str:
        span = self.source[nodes[0].start_byte : nodes[-1].end_byte] if nodes else b""
        return span.decode(errors="replace")

    def words(self, nodes: Sequence[Node]) -> tuple[str, ...]:
        return tuple(words.split(self.text(nodes)))

    def line(self, node: Node) -> int:
        return bisect(self.line_ends, node.start_byte - 1) + 1

    def block(self, nodes: Sequence[Node]) -> Block:
        named = (node for node in nodes if node.is_named and node.type != "comment")
        return Block(tuple(map(self.statement, named)))

    def statement(self, node: Node) -> Statement:
        children, field = node.children, node.children_by_field_name
        if any(child.is_missing for child in children):
            return Invalid(self.line(node))
        match node.type:
            case _ if children and children[0].type == "((":
                return _arithmetic(self.text([node])[2:-2])
            case kind if kind in _SIMPLE:
                redirects = [child for child in children if child.type.endswith("_redirect")]
                if not redirects:
                    return Command(self.words([node]), self.line(node))
                before = children[: children.index(redirects[0])]
                return self.redirected(Command(self.words(before), self.line(node)), redirects)
            case "compound_statement" | "do_group" | "subshell":
                return replace(self.block(children), is_subshell=node.type == "subshell")
            case "pipeline":
                return Piped(self.block(children).statements)
            case "list":
                left, *_, right = self.block(children).statements
                return _chain(left, next(c.type for c in children if not c.is_named), right)
            case "negated_command":
                return _not(self.block(children))
            case "redirected_statement":
                body = self.statement(field("body")[0]) if field("body") else _TRUE
                return self.redirected(body, [c for c in children if c.type.endswith("_redirect")])
            case "if_statement":
                return self.branches(node)
            case "case_statement":
                return self.cases(node)
            case "while_statement":
                condition = self.block(children[:-1])
                is_until = children[0].type == "until"
                return While(_not(condition) if is_until else condition, self.last(node), _TRUE)
            case "for_statement":
                values = self.words(field("value")) or ('"$@"',)
                return For(self.text(field("variable")), values, self.last(node))
            case "c_style_for_statement":
                parts = [*self.text(_between(children, "((", "))")).split(";"), "", ""]
                start, test, step = map(_arithmetic, parts[:3])
                return Block((start, While(test, self.last(node), step)))
            case "function_definition":
                return Function(self.text(field("name")), self.block(field("body")))
        return Invalid(self.line(node))

    def last(self, node: Node) -> Statement:
        return self.statement(node.children[-1])

    def branches(self, node: Node) -> Statement:
        result: Statement = _TRUE
        for clause in reversed([node, *node.children]):
            parts = clause.children
            if clause.type == "else_clause":
                result = self.block(parts)
            elif clause is node or clause.type == "elif_clause":
                condition = self.block(_between(parts, parts[0].type, "then"))
                then = self.block(_between(parts, "then", "elif_clause", "else_clause"))
                result = If(condition, then, result)
        return result

    def cases(self, node: Node) -> Statement:
        subject = self.text(_between(node.children, "case", "in"))
        result: Statement = _TRUE
        body: Statement = _TRUE
        for item in reversed(node.children):
            if item.type == "ERROR":
                return Invalid(self.line(item))
            if item.type == "case_item":
                patterns = self.text(item.children_by_field_name("value")).split("|")
                tests = [word for each in patterns for word in ("||", subject, "==", each.strip())]
                after = {";&": body, ";;&": result}.get(item.children[-1].type)
                body = Block((self.block(_between(item.children, ")")), *filter(None, [after])))
                result = If(Command(("[[", *tests[1:], "]]"), self.line(item)), body, result)
        return result

    def redirected(self, body: Statement, redirects: Sequence[Node]) -> Statement:
        """The grammar hangs redirections on a whole list, but they belong to its last command."""
        match body:
            case Piped((*others, last)):
                return Piped((*others, self.redirected(last, redirects)))
            case If(left, right, otherwise) if otherwise is _FALSE:
                return If(left, self.redirected(right, redirects), _FALSE)
            case If(left, then, right) if then is _TRUE:
                return If(left, _TRUE, self.redirected(right, redirects))
        result = Redirected(body)
        for redirect in redirects:
            result = self.with_redirect(result, redirect)
        for redirect in redirects:  # what follows `<<EOF` on its line
            for child in redirect.children:
                if child.type == "pipeline":
                    return Piped((result, *self.block(child.children).statements))
                if child.type in ("&&", "||"):
                    right = self.block(redirect.children_by_field_name("right"))
                    return _chain(result, child.type, right)
        return result

    def with_redirect(self, result: Redirected, node: Node) -> Redirected:
        field = node.children_by_field_name
        if node.type == "heredoc_redirect":
            for inner in field("redirect"):
                result = self.with_redirect(result, inner)
            parts = {child.type: child for child in node.children}
            is_quoted = re.search(r"""['"\\]""", self.text([parts.get("heredoc_start", node)]))
            body = self.here_document(parts["heredoc_body"]) if "heredoc_body" in parts else ""
            body = re.sub(r"(?m)^\t+", "", body) if "<<-" in parts else body
            return replace(result, input=body, input_kind="literal" if is_quoted else "expanded")
        operator = next(child for child in node.children if not child.is_named)
        after = self.source[operator.end_byte : node.end_byte].decode(errors="replace")
        target, *arguments = [*words.split(after)] or [""]
        if isinstance(command := result.body, Command):
            result = replace(result, body=replace(command, words=(*command.words, *arguments)))
        if operator.type in ("<", "<<<"):
            kind = "file" if operator.type == "<" else "word"
            return replace(result, input=target, input_kind=kind)
        if operator.type in (">", ">>", ">|") and self.text(field("descriptor")) in ("", "1"):
            return replace(result, output=target, appends=operator.type == ">>")
        return result

    def here_document(self, body: Node) -> str:
        """The grammar drops the first line's indentation, and keeps the delimiter's."""
        start = self.source.rfind(b"\n", 0, body.start_byte) + 1
        return self.source[start : body.end_byte].decode(errors="replace").rstrip("\t")
