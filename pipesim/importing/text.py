"""Opens the files that are imported, and undoes what pasting did to them."""

import gzip
import io
import json
import re
import stat
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from textwrap import dedent
from typing import Any, TextIO

from pipesim import limits
from pipesim.errors import ScenarioError

_GZIP_MAGIC = b"\x1f\x8b"
# zip, xz, bzip2, zstd and tar.
_ARCHIVE = re.compile(rb"PK\x03\x04|\xfd7zXZ|BZh\d1AY|\x28\xb5\x2f\xfd|.{257}ustar", re.DOTALL)
_INVISIBLE = re.compile("[\xad\u200b-\u200f\u2060\ufeff]")
_FENCE = re.compile(r"^[ \t]*```[\w-]*[ \t]*$", re.MULTILINE)
_PROMPT = re.compile(
    r"^(?:\(\S{1,80}\) )?(?:\[?[\w.-]{1,80}@[\w.-][^\n$#]{0,200}(?<! )[$#]|\$)(?: cat \S+$| |$)",
    re.MULTILINE,
)
_CURLY_QUOTES = re.compile("[\u201c\u201d]")
_LONG_DASH = re.compile(r"(?<![^\s\"'(])(?:-?[\u2013\u2014]+-?)(?=[a-z])")


class _BoundedGzip(gzip.GzipFile):
    def read1(self, size: int = -1) -> bytes:
        packed: Any = self.fileobj
        if self.tell() > limits.GZIP_EXPANSION * max(packed.tell(), 2**14):
            most = f"{limits.GZIP_EXPANSION} times its size"
            raise OSError(f"it unpacks past the limit of {most}. If it is sound, gunzip it first")
        return super().read1(size)


@contextmanager
def opened(path: Path) -> Iterator[TextIO]:
    """The text of a file that may be large, and may be gzipped."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise OSError("it is a pipe or a device, and import reads twice. Save it as a file")
        with path.open("rb") as file:
            is_packed = file.peek(2).startswith(_GZIP_MAGIC)
            content: Any = _BoundedGzip(fileobj=file) if is_packed else file
            if _ARCHIVE.match(start := content.peek(512)):
                raise OSError("it is an archive, and of those only plain gzip is read. Unpack it")
            # Traces and logs hold whatever bytes a program gave them, valid or not.
            yield io.TextIOWrapper(content, json.detect_encoding(start[:4]), errors="replace")
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise ScenarioError(f"cannot read {path}: {reason}.") from None


def visible(text: str) -> str:
    """Without the characters by which a name from a web page differs unseen from a typed one."""
    return text if text.isascii() else _INVISIBLE.sub("", text).replace("\xa0", " ")


def unwrapped(text: str) -> str:
    """Without a chat's code fence or a terminal's prompts."""
    return _PROMPT.sub("", _FENCE.sub("", text))


def as_typed(text: str) -> str:
    """A script or config as it was before a chat, a terminal or a word processor had it.

    Every line keeps its number.
    """
    text = dedent(unwrapped(visible(text)))
    if text.isascii():
        return text
    # Beside straight quotes, curly ones are part of the quoted text.
    lines = (each if '"' in each else _CURLY_QUOTES.sub('"', each) for each in text.split("\n"))
    return _LONG_DASH.sub("--", "\n".join(lines))
