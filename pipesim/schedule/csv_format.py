"""Schedules that users write: PyTorch's CSV form, or the same cells as lists.

A file can have millions of cells, so a row is checked and converted whole. Which cell an action is
in is worked out only for a message.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from statistics import median_high

import numpy as np

from pipesim import limits
from pipesim.errors import ScenarioError
from pipesim.files import read_rows
from pipesim.ops.tensors import Array
from pipesim.partition.stages import Placement
from pipesim.scenario.layout import Pipeline
from pipesim.schedule.actions import PASSES, PER_STAGE, TRANSFERS, Kind, Schedule
from pipesim.schedule.catalogue import SCHEDULES

KEY = "pipeline.schedule"

_BW = len(Kind)
"""The old dialect's full backward, until the dialect is known."""
_NUMBERED = {kind.name: kind.value for kind in (*PASSES, *TRANSFERS)} | {"BW": _BW}
_NUMBER = "[0-9]{1,9}+"
_ACTION = (
    f"{_NUMBER}(?:(?:{'|'.join(_NUMBERED)}){_NUMBER}|{'|'.join(kind.name for kind in PER_STAGE)})"
)
_PAIR = rf"\( *{_ACTION} *; *{_ACTION} *\) *OVERLAP_F_B"
_CELLS = re.compile(rf"(?:\s*+(?:{_ACTION}|{_PAIR}|)\s*+,)*+")

# A name goes before those that it contains.
_AS_NUMBERS = {"OVERLAP_F_B": " "} | {kind.name: f" {kind.value} 0" for kind in PER_STAGE}
_AS_NUMBERS |= {name: f" {code} " for name, code in reversed(_NUMBERED.items())}
_ONLY_DIGITS = re.sub(rb"\D", b" ", bytes(range(256)))

# No action contains a separator but the ; of a pair, so rows may mix them, and need no quotes.
_TO_COMMAS = str.maketrans(";\t", ",,", '"')
_INSIDE_A_PAIR = re.compile(r"(\([\w ]*),(?=[\w ]*\))")


@dataclass(frozen=True)
class _Text:
    rows: Sequence[str]
    """With commas between the cells. Rows and cells count from 0, and in messages from 1."""
    file: str

    def error(self, row: int, column: int | None, message: str) -> ScenarioError:
        place = f"row {row + 1} (rank {row})" + ("" if column is None else f", cell {column + 1}")
        if self.file:
            return ScenarioError(f"{place}: {message}", file=self.file, line=row + 1)
        return ScenarioError(f"{place}: {message}", f"{KEY}.{row}")

    def column_of(self, row: int, nth_action: int) -> int:
        text = self.rows[row].upper()
        match = next(islice(re.finditer(_ACTION, text), nth_action, None))
        return text.count(",", 0, match.start())


@dataclass(frozen=True)
class WrittenSchedule(_Text):
    actions: Schedule
    warnings: tuple[str, ...] = ()

    def cell(self, index: int) -> tuple[int, int]:
        """The row and the column of one of the actions."""
        row = int(self.actions.device[index])
        return row, self.column_of(row, index - self.actions.row_starts[row])

    @cached_property
    def micro_batches(self) -> int:
        """As many as most stages run, so that a missing or a stray action does not decide it."""
        stages = len(self.placement)
        passes = (self.actions.only(Kind.F), self.actions.only(Kind.B, Kind.I))
        counts = [n for each in passes for n in np.bincount(each.stage, minlength=stages).tolist()]
        return int(median_high([count for count in counts if count] or [1]))

    @cached_property
    def placement(self) -> Placement:
        """A stage belongs to the row that names it."""
        actions = self.actions
        stages, firsts = np.unique(actions.stage, return_index=True)
        rows = np.zeros(stages[-1] + 1, int)
        rows[stages] = actions.device[firsts]
        if (stray := first_of(rows[actions.stage] != actions.device)) is not None:
            stage = actions[stray].stage
            home = f"stage {stage} is in row {rows[stage] + 1}"
            raise self.error(*self.cell(stray), f"{actions[stray]} is in the wrong row: {home}.")
        if (gap := first_of(stages != np.arange(len(stages)))) is not None:
            index = int(firsts[gap:].min())
            message = f"{actions[index]} is there, but no row has stage {gap}."
            raise self.error(*self.cell(index), f"{message} Number stages from 0.")
        return [(row,) for row in rows.tolist()]


def first_of(mask: Array) -> int | None:
    return int(mask.argmax()) if mask.any() else None


def written_schedule(pipeline: Pipeline) -> WrittenSchedule | None:
    """None where the scenario names its schedule."""
    if isinstance(pipeline.schedule, list):
        return parse(pipeline.schedule)
    return None if pipeline.schedule in SCHEDULES else read_csv(Path(pipeline.schedule))


def read_csv(path: Path) -> WrittenSchedule:
    rows: list[str] = []
    for number, cells in enumerate(read_rows(path, limits.SCHEDULE_FILE_BYTES, KEY)):
        if number < limits.PIPELINE_RANKS:
            rows.append(_INSIDE_A_PAIR.sub(r"\1;", ",".join(cells).translate(_TO_COMMAS)))
        elif any(cells):
            raise ScenarioError(f"{path} is past the limit of {limits.PIPELINE_RANKS} rows.", KEY)
    return _parsed(_Text(rows, str(path)))


def parse(rows: Sequence[Sequence[str]]) -> WrittenSchedule:
    return _parsed(_Text([",".join(cells) for cells in rows], ""))


def _parsed(text: _Text) -> WrittenSchedule:
    tables = [_numbers_of(text, row) for row in range(len(text.rows))]
    lengths = [len(table) for table in tables]
    if any(lengths[(blank := [*lengths, 0].index(0)) :]) or not blank:
        raise text.error(blank, None, "is empty. Each row lists the actions of one rank.")
    stage, kind, micro_batch = np.concatenate(tables).T
    warnings: tuple[str, ...] = ()
    if _is_old_dialect(kind):
        kind[kind == Kind.B] = Kind.I
        warnings = (
            "The schedule has B and W but no I, so it is read in PyTorch's old dialect, where B is "
            "the input gradient and BW the full backward. PyTorch itself no longer loads that "
            "form.",
        )
    kind[kind == _BW] = Kind.B
    actions = Schedule.of(np.repeat(np.arange(len(lengths)), lengths), stage, kind, micro_batch)
    actions = replace(actions, is_verbatim=any(map(actions.has, TRANSFERS)))
    return WrittenSchedule(text.rows, text.file, actions, warnings)


def _numbers_of(text: _Text, row: int) -> Array:
    """The stage, kind and micro-batch of each action."""
    cells = text.rows[row].upper() + ","
    if not _CELLS.fullmatch(cells):
        column = _CELLS.findall(cells)[0].count(",")
        message = (
            f"{text.rows[row].split(',')[column][:40]!r} is not an action. Write stage, kind and "
            "micro-batch, such as 0F3, 1B0, 1I0, 1W0 or 0SEND_F3, with commas between them and no "
            "header."
        )
        raise text.error(row, column, message)
    for name, numbers in _AS_NUMBERS.items():
        cells = cells.replace(name, numbers)
    digits = cells.encode().translate(_ONLY_DIGITS).strip()
    table = np.fromstring(digits, np.int32, sep=" ").reshape(-1, 3)
    if (past := first_of(table[:, 0] >= limits.STAGES)) is not None:
        message = f"stage {table[past, 0]} is past the limit of {limits.STAGES} stages."
        raise text.error(row, text.column_of(row, past), message)
    return table


def _is_old_dialect(kinds: Array) -> bool:
    """PyTorch once wrote B for the input gradient, and BW for the full backward."""
    count = np.bincount(kinds, minlength=_BW + 1)
    if count[Kind.I] or not (count[Kind.B] + count[_BW] and count[Kind.W]):
        return False
    return bool(count[_BW] or 2 * count[Kind.W] > count[Kind.B])  # or it is more likely a stray W


def to_csv(schedule: Schedule) -> str:
    """A verbatim schedule in PyTorch's `compute_comms` form, any other in `compute_only`."""
    kept = schedule if schedule.is_verbatim else schedule.only(*PASSES)
    return "".join(",".join(map(str, row)) + "\n" for row in kept.rows)
