"""A sweep's output file, which is also what an interrupted sweep resumes from.

Each row is one line, appended as it finishes, so a crash can spoil only the last line. A stored
row is used again if its id is one of this sweep's. Before any other is dropped, the file is copied.
"""

import csv
import io
import json
import math
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields
from itertools import count
from pathlib import Path
from typing import Any, Protocol

from pipesim.errors import ScenarioError
from pipesim.files import replacing, split_rows
from pipesim.results import plain
from pipesim.search.results import SERVING_FIGURES, Row
from pipesim.search.sweep.grid import Grid
from pipesim.search.sweep.row_ids import ID_PATTERN

_FINDINGS = [field.name for field in fields(Row) if field.name not in ("index", "point")]
_TEXT_FINDINGS = ("parity", "cause", "error")
_JSON_KEYS = {"index", "point", *_FINDINGS, *Row.derived, "id"}
_OPENING_CHARACTERS = 2**16
_FORMULA_STARTS = ("=", "+", "-", "@", "'")


class _Format(Protocol):
    header: str
    start: str
    """A pattern for how a row starts, however soon it is cut."""

    def write(self, row: Row, row_id: str) -> str: ...

    def read(self, text: str) -> Iterator[dict[str, Any] | None]:
        """The findings and the `id` on each line, or None where something else is written."""


class _JsonLines:
    header, start = "", r"\{"

    def write(self, row: Row, row_id: str) -> str:
        return json.dumps(plain(row) | {"id": row_id}) + "\n"

    def read(self, text: str) -> Iterator[dict[str, Any] | None]:
        for line in filter(str.strip, text.split("\n")):
            record = None
            with suppress(ValueError, TypeError, RecursionError):
                record = dict(json.loads(line))
            yield (record if record and record.keys() == _JSON_KEYS else None)


class _Csv:
    start = r"\d+(,|$)"

    def __init__(self, keys: Iterable[str], serves: bool):
        self._findings = [name for name in _FINDINGS if serves or name not in SERVING_FIGURES]
        self._columns = ["index", *keys, *self._findings, "id"]
        self.header = self._line(self._columns)

    def write(self, row: Row, row_id: str) -> str:
        findings = (getattr(row, name) for name in self._findings)
        return self._line([row.index, *row.point.values(), *findings, row_id])

    def read(self, text: str) -> Iterator[dict[str, Any] | None]:
        try:
            columns, *rows = [*filter(any, split_rows(text))] or [[]]
        except csv.Error:  # a quote that is left open, or a huge cell
            yield None
            return
        if not set(columns) <= set(self._columns):  # such as a column of the user's notes
            yield None
        for cells in rows:
            record = None
            # A spreadsheet writes TRUE, which is no JSON. That is as well, since it also rounds.
            with suppress(ValueError, KeyError, RecursionError):
                record = self._record(dict(zip(columns, cells, strict=True)))
            yield record

    @staticmethod
    def _record(cells: dict[str, str]) -> dict[str, Any]:
        cells = dict.fromkeys(SERVING_FIGURES, "") | cells
        texts = {name: cells[name].removeprefix("'") or None for name in (*_TEXT_FINDINGS, "id")}
        return texts | {n: json.loads(cells[n] or "null") for n in _FINDINGS if n not in texts}

    def _line(self, values: Iterable[Any]) -> str:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerow(map(self._cell, values))
        return text.getvalue()

    @staticmethod
    def _cell(value: Any) -> str:
        """An apostrophe keeps a spreadsheet from reading text as a formula."""
        if not (isinstance(value, str) and value.isprintable()):
            return "" if value is None else json.dumps(value)
        return f"'{value}" if value.lstrip().startswith(_FORMULA_STARTS) else value


class Journal:
    def __init__(self, path: Path, grid: Grid, ids: Sequence[str]):
        serves = any(key.startswith("serving") for key in (*grid.base, *grid.axes))
        formats: dict[str, _Format] = {".csv": _Csv(grid.axes, serves), ".jsonl": _JsonLines()}
        if path.suffix.lower() not in formats:
            raise ScenarioError(f"cannot tell the format of {path}. End it in .csv or .jsonl.")
        self._path, self._grid, self._ids = path, grid, ids
        self._format = formats[path.suffix.lower()]
        self.kept_as: Path | None = None
        """The copy that `resume` made, if it dropped anything."""

    def resume(self) -> dict[int, Row]:
        """The rows that the file has, by index. It is left ready for more."""
        try:
            # A crash may have cut the last character short.
            text = self._path.read_text("utf-8-sig", "replace") if self._path.is_file() else ""
        except OSError as error:
            raise ScenarioError(f"cannot read {self._path}: {error.strerror}.") from None
        if not self._is_a_sweeps(text):
            raise ScenarioError(
                f"{self._path} holds something other than rows of this sweep, or of any other. "
                "Remove it, or name another file."
            )
        whole_lines, _, torn = text.rpartition("\n")
        records = [each if _is_intact(each) else None for each in self._format.read(whole_lines)]
        stored = {str(record["id"]): record for record in records if record}
        has_other_rows = {*stored, *re.findall(ID_PATTERN, torn)}.difference(self._ids)
        is_torn_by_us = self._format.header.startswith(torn) or re.match(self._format.start, torn)
        if has_other_rows or None in records or not is_torn_by_us:
            self._keep_a_copy()
        rows = {
            index: Row(index=index, point=self._grid.point(index), **_findings(stored[row_id]))
            for index, row_id in enumerate(self._ids)
            if row_id in stored
        }
        self.rewrite(rows.values())
        return rows

    def append(self, row: Row) -> None:
        try:
            with self._path.open("a", encoding="utf-8", newline="") as file:
                file.write(self._line(row))
        except OSError as error:
            raise ScenarioError(f"cannot write {self._path}: {error.strerror}.") from None

    def rewrite(self, rows: Iterable[Row]) -> None:
        with (
            replacing(self._path) as scratch,
            scratch.open("w", encoding="utf-8", newline="") as file,
        ):
            file.write(self._format.header)
            file.writelines(map(self._line, rows))

    def _line(self, row: Row) -> str:
        return self._format.write(row, self._ids[row.index])

    def _is_a_sweeps(self, text: str) -> bool:
        """Of any scenario, grid or version, and wherever it was cut."""
        opening = self._format.header or '{"index": '
        if opening.startswith(text) or text.startswith(opening):
            return True
        words = set(re.findall(r"\w+", text[:_OPENING_CHARACTERS].lower()))
        return words >= {"index", "step_time_s", "bubble_fraction", "ok", "error", "id"}

    def _keep_a_copy(self) -> None:
        """As rows.old.csv, then rows.old2.csv: no earlier copy is replaced."""
        path = self._path
        names = (path.with_stem(f"{path.stem}.old{n if n > 1 else ''}") for n in count(1))
        self.kept_as = next(name for name in names if not name.exists())
        with replacing(self.kept_as) as scratch:
            shutil.copy2(path, scratch)


def _is_intact(record: dict[str, Any] | None) -> bool:
    """It has figures or else an error, and no editor has made text of a number."""
    if record is None or (record["step_time_s"] is None) == (record["error"] is None):
        return False
    figures = [record[name] for name in _FINDINGS if name not in _TEXT_FINDINGS]
    return all(isinstance(x, int | float) and math.isfinite(x) for x in figures if x is not None)


def _findings(record: dict[str, Any]) -> dict[str, Any]:
    return {name: record[name] for name in _FINDINGS}
