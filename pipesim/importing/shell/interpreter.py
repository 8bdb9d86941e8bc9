"""Follows a script's control flow. Where a condition is unknown, it follows both ways."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from pipesim.errors import ScenarioError
from pipesim.importing.shell import commands, conditions, syntax
from pipesim.importing.shell.expansion import ASSIGNMENT, Expander
from pipesim.importing.shell.state import MARK, Array, Ledger, State, Status, plain, unknown_in
from pipesim.importing.shell.syntax import Statement

_DECLARATIONS = ("export", "local", "declare", "typeset", "readonly")
_JUMPS = ("exit", "return", "break", "continue")
_PLACEHOLDER = re.compile(r"(?<=[=\s])<[A-Za-z][^<>\n'\"$`]{0,200}(?<! )>(?: \(e\.g\..*\))?")
_PIPE = re.compile(r"(?<!\|)\|(?!\|)|<<")
_STRAY_CHARACTERS = str.maketrans("\u202f", " ", "\0")


class _JumpError(Exception):
    """`exit`, `return`, `break` or `continue`, and how many loops it leaves."""

    def __init__(self, kind: str, loops: int = 1):
        self.kind, self.loops = kind, loops


@dataclass
class Streams:
    input: str | None
    """None if it is not known."""
    output: list[str]


class Shell:
    """Every command that is no builtin goes to `start`, which says whether it is the job."""

    def __init__(
        self,
        start: Callable[[list[str]], bool],
        find_file: Callable[[str], str | None],
        pinned: Mapping[str, str],
    ):
        self.start, self.find_file = start, find_file
        self.ledger = Ledger(pinned)
        self.state: State = State(self.ledger)
        self.streams = Streams(None, [])
        self.written: dict[str, str] = {}
        self.doubts: list[str] = []
        """The unknown conditions around the current command."""
        self.has_started_job = False
        self.remarks: list[str] = []
        self.file, self.line = "", 0
        self._functions: dict[str, Statement] = {}
        self._shadowed: list[dict[str, Array]] = []

    def remark(self, text: str) -> None:
        """A warning for the user, given once however often a loop meets its cause."""
        if text not in self.remarks:
            self.remarks.append(text)

    def read(self, path: str) -> str | None:
        """A file that the script wrote, or that the user gave. Folders are not told apart."""
        return self.written.get(file_name(path)) or self.find_file(plain(path))

    def write(self, path: str, text: str, appends: bool) -> None:
        name = file_name(path)
        self.written[name] = (self.written.get(name, "") if appends else "") + text
        self.ledger.spend(characters=len(self.written[name]))

    def cleaned(self, text: str) -> str:
        """A file's text, where a blank to fill in, as in `DATA=<path>`, is an unknown value."""
        text = MARK.sub("?", text).translate(_STRAY_CHARACTERS)
        text = re.sub(r"(?m)(?<= )\\[ \t]+$", r"\\", text)
        return _PLACEHOLDER.sub(lambda blank: self.ledger.unknown(blank[0]), text)

    def run_text(self, text: str, file: str = "") -> Status:
        """Without a file, the text is a command that was built, and lines are its builder's."""
        # Parsing takes time with the square of a command's pipes and here-documents.
        self.ledger.spend(5 + len(_PIPE.findall(text)) ** 2 / 100, 20 * len(text))
        outer = self.file, self.line
        self.file = file or self.file
        status = self.run(syntax.parse(text if file else "\n" * (self.line - 1) + text))
        self.file, self.line = outer
        return status

    def run_script(self, text: str, file: str) -> None:
        with suppress(_JumpError):
            self.run_text(text, file)

    def run(self, statement: Statement) -> Status:
        self.ledger.spend()
        self.state.status = status = self._run(statement)
        return status

    def _run(self, statement: Statement) -> Status:
        expander = Expander(self.state)
        match statement:
            case syntax.Command(words, line):
                self.line = line or self.line
                return self._command(words)
            case syntax.Block(statements, is_subshell=False):
                return [True, *map(self.run, statements)][-1]
            case syntax.Block(statements):
                with self.subshell(self.state.copy()):
                    return self.run(syntax.Block(statements))
            case syntax.Piped(statements):
                return self._pipeline(statements)
            case syntax.Redirected():
                return self._redirected(statement)
            case syntax.If(condition, then, otherwise):
                if isinstance(holds := self.run(condition), str):
                    return self._both(holds, then, otherwise)
                return self.run(then if holds else otherwise)
            case syntax.While(condition, body, step):
                while (holds := self.run(condition)) is True and self._iterate(body):
                    self.run(step)
                if isinstance(holds, str):
                    self._both(holds, body, syntax.Block(()))
            case syntax.For(variable, words, body):
                for value in expander.arguments(*words):
                    self.state.set(variable, value)
                    if mark := unknown_in(value):  # it may stand for any number of words
                        self._both(mark, body, syntax.Block(()))
                    elif not self._iterate(body):
                        break
            case syntax.Function(name, body):
                self._functions[name] = body
            case syntax.Invalid(line) if not self.has_started_job:
                message = "this cannot be read as bash. Is a quote, a bracket or a block left open?"
                raise ScenarioError(message, file=self.file, line=line)
        return True

    def _iterate(self, body: Statement) -> bool:
        """Whether the loop goes on. Once it has started the job, there is no need to."""
        had_started_job = self.has_started_job
        try:
            self.run(body)
        except _JumpError as jump:
            if jump.kind not in ("break", "continue"):
                raise
            if jump.loops > 1:
                raise _JumpError(jump.kind, jump.loops - 1) from None
            return jump.kind == "continue"
        if self.has_started_job and not had_started_job:
            self.remark("The job is started in a loop. This is its first round.")
        return not self.has_started_job

    def _both(self, condition: str, *branches: Statement) -> Status:
        """A branch that exits is taken not to happen, since the job did run."""
        before, survivors, statuses = self.state, [], set()
        had_started_job = has_started_job = self.has_started_job
        self.doubts.append(condition)
        for branch in branches:
            self.state, self.has_started_job = before.copy(), had_started_job
            try:
                statuses.add(self.run(branch))
                survivors.append(self.state)
            except _JumpError as jump:
                survivors += [] if jump.kind == "exit" else [self.state]
            has_started_job |= self.has_started_job
        self.doubts.pop()
        self.state, *others = survivors or [before]
        self.has_started_job = has_started_job
        for other in others:
            self.state.merge(other, condition)
        return statuses.pop() if len(statuses) == 1 else condition

    @contextmanager
    def subshell(self, state: State) -> Iterator[None]:
        outer, self.state = self.state, state
        with suppress(_JumpError):
            yield
        self.state = outer

    def _with_streams(self, statement: Statement, text: str | None) -> tuple[Status, str]:
        outer, self.streams = self.streams, Streams(text, [])
        try:
            return self.run(statement), "".join(self.streams.output)
        finally:
            self.streams = outer

    def _pipeline(self, statements: Sequence[Statement]) -> Status:
        status: Status = True
        text = self.streams.input
        for statement in statements:
            with self.subshell(self.state.copy()):
                status, text = self._with_streams(statement, text)
        self.streams.output.append(text or "")
        return status

    def _redirected(self, statement: syntax.Redirected) -> Status:
        expander, text = Expander(self.state), statement.input
        if text is None:
            text = self.streams.input
        elif statement.input_kind == "expanded":
            text = expander.text(text, "<<")
        elif statement.input_kind == "word":
            text = expander.text(text) + "\n"
        elif statement.input_kind == "file":
            text = self.read(expander.text(text))
        status, output = self._with_streams(statement.body, text)
        if statement.output:
            self.write(Expander(self.state).text(statement.output), output, statement.appends)
        else:
            self.streams.output.append(output)
        return status

    def _command(self, words: Sequence[str]) -> Status:
        expander = Expander(self.state)
        count = next((i for i, word in enumerate(words) if not ASSIGNMENT.match(word)), len(words))
        assignments, words = words[:count], words[count:]
        if words[:1] == ("[[",):
            return conditions.holds(words[1:-1], self.state, is_double=True)
        if words and words[0] in _DECLARATIONS:
            shadowed = self._shadowed[-1] if self._shadowed else {}
            commands.declare(self.state, words, shadowed)
            return True
        arguments = expander.arguments(*words)
        names = [re.split(r"\W", each)[0] for each in assignments]
        before = {name: self.state.variables.get(name, {}) for name in names}
        for assignment in assignments:
            expander.assign(assignment)
        if not arguments:
            return True
        added = frozenset(names) - self.state.exported
        self.state.exported |= added
        status = self._call(arguments)
        self.state.variables |= before
        self.state.exported -= added
        return status

    def _call(self, arguments: list[str]) -> Status:
        name, rest = plain(arguments[0]), arguments[1:]
        if name in self._functions:
            self._shadowed.append({})
            try:
                return self._with_arguments(rest, lambda: self.run(self._functions[name]))
            finally:
                self.state.variables |= self._shadowed.pop()
        if name in _JUMPS:
            return self._jump(name, plain("".join(rest[:1])))
        if name == "eval":
            return self.run_text(" ".join(rest))
        if name in ("source", ".") and rest:
            return self._source(rest[0], rest[1:])
        if name in commands.BUILTINS:
            return commands.BUILTINS[name](self, rest)
        if self.start(arguments):
            return True
        mark = self.ledger.unknown(self.ledger.shown(" ".join(arguments[:9])))
        self.streams.output.append(mark)
        return mark

    def _with_arguments(self, arguments: Sequence[str], run: Callable[[], Status]) -> Status:
        outer = self.state.arguments
        self.state.arguments = (*outer[:1], *arguments)
        try:
            return run()
        except _JumpError as jump:
            if jump.kind != "return":
                raise
            return self.state.status
        finally:
            self.state = replace(self.state, arguments=outer)

    def _source(self, path: str, arguments: Sequence[str]) -> Status:
        if (text := self.read(path)) is None:
            name = self.ledger.shown(file_name(path))
            self.remark(f"The script sources {name}, which was not given.")
            return True
        arguments = arguments or self.state.arguments[1:]
        outer = self.state.variables.get("BASH_SOURCE", {})
        self.state.set("BASH_SOURCE", path)
        status = self._with_arguments(arguments, lambda: self.run_text(text, file_name(path)))
        self.state.set_array("BASH_SOURCE", outer)
        return status

    def _jump(self, kind: str, number: str) -> Status:
        """An exit before the job, as for want of an argument, is passed over: it may be a path."""
        if kind == "exit" and not self.doubts and not self.has_started_job:
            place = f"line {self.line} of {file_name(self.file)}"
            self.remark(f"With no arguments or variables, the script exits at {place}.")
            return True
        if number and kind == "return":
            self.state.status = unknown_in(number) or number == "0"
        raise _JumpError(kind, int(number[:9]) if number.isdecimal() else 1)


def file_name(path: str) -> str:
    return PurePosixPath(plain(path)).name
