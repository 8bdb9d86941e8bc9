"""Opens the files that are imported."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from pipesim.errors import ScenarioError

_GZIP_MAGIC = b"\x1f\x8b"


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    """The text of a file that may be large, and may be gzipped."""
    try:
        with path.open("rb") as file:
            is_packed = file.peek(2).startswith(_GZIP_MAGIC)
            content: Any = gzip.GzipFile(fileobj=file) if is_packed else file
            encoding = json.detect_encoding(content.peek(4)[:4])
            # Traces and logs hold whatever bytes a program gave them, valid or not.
            yield io.TextIOWrapper(content, encoding, errors="replace")
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise ScenarioError(f"cannot read {path}: {reason}.") from None
