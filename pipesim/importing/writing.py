"""The imported scenario as YAML, under comments that say where it came from."""

import io
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

_WIDTH = 100


class _Representer(SafeRepresenter):
    """A line for each key, and lists of numbers as they are pasted: `[8, 9, 8, 7]`."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_mapping(self, tag: Any, mapping: Any, flow_style: Any = None) -> Any:
        return super().represent_mapping(tag, mapping, flow_style=False)


def _on_one_line(text: str) -> str:
    """So that text from a script can neither leave a comment nor steer a terminal."""
    return "".join(each if each.isprintable() else " " for each in text)


def scenario_text(
    scenario: Mapping[str, Any], notes: Iterable[str], left_out: Mapping[str, str]
) -> str:
    comments = [line for note in notes for line in _wrapped(note)]
    if left_out:
        comments += ["", "Left out, since pipesim cannot express them:"]
        comments += [line for pair in left_out.items() for line in _wrapped(": ".join(pair), "  ")]
    text = io.StringIO()
    text.writelines(f"# {comment}".rstrip() + "\n" for comment in comments)
    writer = YAML(typ="safe", pure=True)
    writer.Representer = _Representer
    writer.representer.sort_base_mapping_type_on_output, writer.width = False, _WIDTH
    writer.dump(scenario, text)
    return text.getvalue()


def _wrapped(comment: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        _on_one_line(comment),
        _WIDTH - 2,
        initial_indent=indent,
        subsequent_indent=indent + "  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
