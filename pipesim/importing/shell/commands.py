"""The builtins that set variables, and the few tools with which scripts write their configs."""

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from pipesim.importing.shell import arithmetic, conditions
from pipesim.importing.shell.expansion import ASSIGNMENT, Expander, unescaped
from pipesim.importing.shell.state import Array, State, Status, plain, unknown_in

if TYPE_CHECKING:
    from pipesim.importing.shell.interpreter import Shell

_LITERAL_SUBSTITUTION = re.compile(r"s([/|#@])([\w<>{}% -]+)\1([^\\&]*?)\1(g?)")
_CONVERSION = re.compile(r"%[sdq]")


def declare(state: State, words: Sequence[str], shadowed: dict[str, Array]) -> None:
    """`export`, `local` and the like. `shadowed` keeps what a function's end restores."""
    expander, command = Expander(state), words[0]
    options = "".join(word for word in words if word.startswith("-"))
    for word in words[1:]:
        is_literal = ASSIGNMENT.match(word)
        for each in [word] if is_literal else map(plain, expander.arguments(word)):
            name, has_value, value = each.partition("=")
            name = re.split(r"\W", name)[0]
            if not name:
                continue
            if command not in ("export", "readonly") and "g" not in options:
                shadowed.setdefault(name, state.variables.get(name, {}))
            if "A" in options:
                state.associative |= {name}
            if command == "export" or "x" in options:
                state.exported |= {name}
            if is_literal:
                expander.assign(word)
            elif has_value or command == "local":
                state.set_array(name, {0: value} if has_value else {})
            if "i" in options and has_value:
                state.set(name, arithmetic.evaluate(state.get(name) or "", state))


def _let(shell: "Shell", arguments: list[str]) -> Status:
    last = ["0", *(plain(arithmetic.evaluate(each, shell.state)) for each in arguments)][-1]
    return unknown_in(last) or last != "0"


def _unset(shell: "Shell", names: list[str]) -> Status:
    for name in names:
        shell.state.variables.pop(plain(name), None)
    return True


def _set(shell: "Shell", arguments: list[str]) -> Status:
    state = shell.state
    if "--" in arguments:
        state.arguments = (*state.arguments[:1], *arguments[arguments.index("--") + 1 :])
    elif arguments and (re.fullmatch(r"[-+]\w*a\w*", arguments[0]) or "allexport" in arguments):
        state.exports_all = arguments[0].startswith("-")
    return True


def _shift(shell: "Shell", arguments: list[str]) -> Status:
    count = int(arguments[0][:9]) if arguments and arguments[0].isdecimal() else 1
    given = shell.state.arguments
    shell.state.arguments = (*given[:1], *given[1 + count :])
    return count < len(given)


def _getopts(shell: "Shell", arguments: list[str]) -> Status:
    return any(each.startswith("-") for each in shell.state.arguments[1:]) and _unknown(shell)


def _unknown(shell: "Shell", variable: str = "") -> str:
    return shell.ledger.unknown(f"what line {shell.line} reads", variable)


def _read(shell: "Shell", arguments: list[str]) -> Status:
    options, names, words = dict[str, str](), [], map(plain, arguments)
    for word in words:
        if not word.startswith("-"):
            names.append(word)
        elif word[-1] in "adnptu":
            options[word[-1]] = next(words, "")
    text, state = shell.streams.input, shell.state
    if text is None or unknown_in(text) == text.strip() != "":
        for name in filter(None, [*names, options.get("a")]):
            state.set_array(name, {0: _unknown(shell, name)})
        return _unknown(shell)
    line, has_end, shell.streams.input = text.partition(options.get("d", "\n") or "\0")
    separators = state.get("IFS")
    separator = f"[{re.escape(separators)}]+" if separators else r"\s+"
    if "a" in options:
        state.set_array(options["a"], dict(enumerate(re.split(separator, line.strip()))))
    values = re.split(separator, line.strip(), maxsplit=len(names) - 1) if names[1:] else [line]
    for name, value in zip(names, values + [""] * len(names), strict=False):
        state.set(name, value.strip())
    return bool(has_end)


def _read_lines(shell: "Shell", arguments: list[str]) -> Status:
    name = plain(arguments[-1]) if arguments else "MAPFILE"
    lines = (shell.streams.input or _unknown(shell, name)).splitlines()
    shell.state.set_array(name, dict(enumerate(lines)))
    return True


def _echo(shell: "Shell", arguments: list[str]) -> Status:
    options = arguments[0] if arguments and re.fullmatch("-[neE]+", arguments[0]) else ""
    text = " ".join(arguments[bool(options) :]) + "\n" * ("n" not in options)
    shell.streams.output.append(unescaped(text) if "e" in options else text)
    return True


def _printf(shell: "Shell", arguments: list[str]) -> Status:
    variable = ""
    if len(arguments) > 1 and arguments[0] == "-v":
        _, variable, *arguments = arguments
    form, *values = arguments or [""]
    if "%" in _CONVERSION.sub("", form) or len(values) != len(_CONVERSION.findall(form)):
        text = shell.ledger.unknown(f"printf {form}")
    else:
        text = _CONVERSION.sub(lambda _: values.pop(0), unescaped(form))
    if variable:
        shell.state.set(plain(variable), text)
    else:
        shell.streams.output.append(text)
    return True


def _text_of(shell: "Shell", paths: Sequence[str]) -> str:
    texts = [shell.read(path) for path in paths] or [shell.streams.input]
    shell.ledger.spend(characters=sum(len(text or "") for text in texts))
    return "".join(_unknown(shell) if text is None else text for text in texts)


def _cat(shell: "Shell", paths: list[str]) -> Status:
    shell.streams.output.append(_text_of(shell, paths))
    return True


def _tee(shell: "Shell", arguments: list[str]) -> Status:
    for path in arguments:
        shell.write(path, shell.streams.input or "", appends="-a" in arguments)
    return _cat(shell, [])


def _sed(shell: "Shell", arguments: list[str]) -> Status:
    """Only `s/WORD/text/`, which fills in a template."""
    words = [plain(each) for each in arguments if not each.startswith("-")]
    count = max(1, arguments.count("-e"))
    text = _text_of(shell, paths := words[count:])
    for script in ";".join(words[:count]).split(";"):
        if not (found := _LITERAL_SUBSTITUTION.fullmatch(script.strip())):
            text = shell.ledger.unknown(f"sed {script}")
            break
        _, old, new, everywhere = found.groups()
        shell.ledger.spend(characters=len(text) + text.count(old) * len(new))
        lines = text.splitlines(keepends=True)
        text = "".join(line.replace(old, new, -1 if everywhere else 1) for line in lines)
    if "-i" in arguments and paths:
        shell.write(paths[0], text, appends=False)
    else:
        shell.streams.output.append(text)
    return True


def _succeed(shell: "Shell", arguments: list[str]) -> Status:
    return True


BUILTINS: dict[str, Callable[["Shell", list[str]], Status]] = {
    **dict.fromkeys((":", "true", "cd", "pushd", "popd", "mkdir", "trap", "wait"), _succeed),
    "false": lambda shell, arguments: False,
    "[": lambda shell, arguments: conditions.holds(arguments[:-1], shell.state, is_double=False),
    "test": lambda shell, arguments: conditions.holds(arguments, shell.state, is_double=False),
    "let": _let,
    "unset": _unset,
    "set": _set,
    "shift": _shift,
    "getopts": _getopts,
    "read": _read,
    "mapfile": _read_lines,
    "readarray": _read_lines,
    "echo": _echo,
    "printf": _printf,
    "cat": _cat,
    "tee": _tee,
    "sed": _sed,
}
