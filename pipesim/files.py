"""Reading what users name, and writing so that a failure spoils nothing."""

import csv
import io
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipesim.errors import ScenarioError

_SEPARATORS = ",;\t"
_ENCLOSED = re.compile(r'"[^"\r\n]*"|\([^()\r\n]*\)')


def read_bytes(path: Path, limit_bytes: int, key: str = "") -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(limit_bytes + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ScenarioError(f"cannot read {path}: {reason}. Check the path.", key) from None
    if len(content) > limit_bytes:
        raise ScenarioError(f"{path} is larger than the limit of {limit_bytes:,} bytes.", key)
    return content


def read_text(path: Path, limit_bytes: int, key: str = "") -> str:
    content = read_bytes(path, limit_bytes, key)
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        message = f"{path} is not text in UTF-8 or UTF-16: {error.reason} at byte {error.start}."
        raise ScenarioError(f"{message} Save it as UTF-8.", key) from None


def split_rows(text: str) -> Iterator[list[str]]:
    """The cells of a CSV, without the space around them, whichever separator it was saved with.

    The separator is the commonest outside quotes and brackets.
    """
    separator = max(_SEPARATORS, key=_ENCLOSED.sub("", text[: 2**16]).count)
    lines = io.StringIO(text, newline=None)
    for cells in csv.reader(lines, delimiter=separator, skipinitialspace=True):
        if len(cells) == 1:  # a spreadsheet quotes a whole line that was pasted into one cell
            cells = cells[0].split(separator)
        yield [cell.strip() for cell in cells]


def read_rows(path: Path, limit_bytes: int, key: str = "") -> Iterator[list[str]]:
    try:
        yield from split_rows(read_text(path, limit_bytes, key))
    except csv.Error as error:
        raise ScenarioError(
            f"{path} is not valid CSV: {error}. Is a quote left open?", key
        ) from None


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Give a scratch path to write to, which becomes `path` only if the block succeeds."""
    target = Path(path)
    try:
        if target.exists() and not target.is_file():
            yield target  # a pipe or a device such as /dev/stdout must not be replaced
            return
        target = target.resolve()
        scratch = target.with_name(f".{os.getpid()}.{target.name[-50:]}")
        try:
            yield scratch
            if target.exists():
                shutil.copymode(target, scratch)
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise ScenarioError(f"cannot write {path}: {error.strerror or error}.") from None


def write_text(path: str | Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")
