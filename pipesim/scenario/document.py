"""YAML 1.2 that can run no code, cannot explode, and knows the line of each key."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from pipesim import limits
from pipesim.errors import ScenarioError
from pipesim.files import read_bytes

_PLAIN_TAGS = {"map", "seq", "str", "int", "float", "bool", "null", "merge", "timestamp"}
_HINTS = {
    "block scalar": "Put a value that starts with > in quotes.",
    "character '\\t'": "Indent with spaces, not tabs.",
    "character '`'": "Remove the Markdown fence, or put the value in quotes.",
    "mapping values": "Check the indentation, and that a plain space follows each key's colon.",
}


class _Constructor(SafeConstructor):
    """Leaves `2027-01-02` as text, as the YAML 1.2 core schema does."""


_Constructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def _reader() -> YAML:
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _Constructor
    reader.max_depth = limits.NESTING_DEPTH
    return reader


@dataclass(frozen=True)
class Document:
    name: str
    content: bytes

    @classmethod
    def read(cls, path: Path, key: str = "") -> Self:
        return cls(str(path), read_bytes(path, limits.FILE_BYTES, key))

    def parse(self) -> Any:
        # Parsing takes seconds for a long list, so count its entries by their marks first.
        if self.content.count(b",") + self.content.count(b"- ") > limits.EXPANDED_NODES:
            raise self._error(f"this is past the limit of {limits.EXPANDED_NODES:,} values.", None)
        reader = _reader()
        try:
            with warnings.catch_warnings(action="ignore"):
                root = reader.compose(self.content)
                if root is None:
                    return None
                self._check(root)
                return reader.constructor.construct_document(root)
        except ScenarioError:
            raise
        except MaxDepthExceededError as error:
            message = f"this nests deeper than the limit of {limits.NESTING_DEPTH} levels."
            raise self._error(message, error.problem_mark) from None
        except MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            problem = ", ".join(str(part) for part in (error.context, error.problem) if part)
            hint = next((hint for words, hint in _HINTS.items() if words in problem), "")
            raise self._error(f"not valid YAML: {problem[:300]}. {hint}".strip(), mark) from None
        except (YAMLError, ValueError, TypeError, LookupError, AssertionError) as error:
            problem = " ".join(str(error).split())[:300]
            raise self._error(f"not valid YAML in UTF-8 or UTF-16: {problem}.", None) from None

    def locate(self, error: ScenarioError) -> ScenarioError:
        if error.file:
            return error
        return ScenarioError(error.message, error.key, self.name, self.line_of(error.key))

    def line_of(self, key: str) -> int | None:
        """The line of a dotted key or, if it is not written, of its nearest parent."""
        with warnings.catch_warnings(action="ignore"):
            node, line = _reader().compose(self.content), None
        for part in key.split("."):
            if isinstance(node, MappingNode):
                entries = {str(name.value): (name, value) for name, value in node.value}
            elif isinstance(node, SequenceNode):
                entries = {str(index): (item, item) for index, item in enumerate(node.value)}
            else:
                break
            if part not in entries:
                break
            label, node = entries[part]
            line = label.start_mark.line + 1
        return line or (1 if key else None)

    def _check(self, root: Node) -> None:
        """Walk the document with its aliases expanded, before anything is built from it."""
        pending, visited = [(root, 1)], 0
        while pending:
            node, depth = pending.pop()
            visited += 1
            if visited > limits.EXPANDED_NODES or depth > limits.NESTING_DEPTH:
                raise self._error(
                    f"with its aliases expanded, this has more than {limits.EXPANDED_NODES:,} "
                    f"values or {limits.NESTING_DEPTH} levels, which are the limits.",
                    node.start_mark,
                )
            if str(node.tag).removeprefix("tag:yaml.org,2002:") not in _PLAIN_TAGS:
                message = f"YAML tags such as {node.tag} are not allowed. Write a plain value."
                raise self._error(message, node.start_mark)
            if isinstance(node, MappingNode):
                pending += [(child, depth + 1) for pair in node.value for child in pair]
            elif isinstance(node, SequenceNode):
                pending += [(child, depth + 1) for child in node.value]

    def _error(self, message: str, mark: Any) -> ScenarioError:
        return ScenarioError(message, file=self.name, line=mark.line + 1 if mark else None)
