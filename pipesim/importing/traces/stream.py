"""A Chrome trace, read a piece at a time, since a whole one may not fit in memory."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from pipesim import limits
from pipesim.errors import ScenarioError
from pipesim.importing.text import opened, unwrapped

_PIECE_CHARACTERS = 2**18
_EVENTS_START = re.compile(r'"traceEvents"\s*:\s*\[')
_LAST_EVENT_END = re.compile(r'.*\}(?=\s*,\s*\{\s*")', re.DOTALL)


def is_trace(path: Path) -> bool:
    with opened(path) as text:
        return bool(_EVENTS_START.search(text.read(limits.FILE_BYTES)))


def event_batches(path: Path, header: dict[str, Any]) -> Iterator[list[Any]]:
    """Once they are all read, `header` has the trace's other keys."""
    with opened(path) as text:
        pending = text.read(limits.FILE_BYTES)
        start = _EVENTS_START.search(pending)
        assert start
        head, pending = pending[: start.end()], pending[start.end() :]
        # What is left over doubles the next piece, so a fault costs few attempts.
        while piece := text.read(max(_PIECE_CHARACTERS, len(pending))):
            events, pending = _whole_events(pending + piece)
            yield events
            if len(pending) > limits.TRACE_EVENT_BYTES:
                limit = f"{limits.TRACE_EVENT_BYTES:,} bytes"
                message = f"this is not valid JSON, or has an event past the limit of {limit}."
                raise ScenarioError(message, file=str(path))
    try:
        header |= from_json(unwrapped(head + pending))
        yield header.pop("traceEvents")
    except (ValueError, TypeError, KeyError) as error:
        is_cut = str(error).startswith("EOF")
        cause = "Was it cut short?" if is_cut else "Was it edited, or is other text around it?"
        message = f"this is not a whole trace in valid JSON. {cause} Export it again."
        raise ScenarioError(message, file=str(path)) from None


def _whole_events(text: str) -> tuple[list[Any], str]:
    """Those at the start of the text, and the rest of it."""
    if not (last := _LAST_EVENT_END.match(text)):
        return [], text
    try:
        return from_json(f"[{last[0]}]"), text[last.end() :].partition(",")[2]
    except ValueError:  # that brace was inside an event
        return [], text
