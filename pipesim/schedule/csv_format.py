"""Schedules that users write: PyTorch's CSV form, or the same cells as lists."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import median_high
from typing import NamedTuple

from pipesim import limits
from pipesim.errors import ScenarioError
from pipesim.files import read_rows
from pipesim.partition.stages import Placement
from pipesim.scenario.layout import Pipeline
from pipesim.schedule.actions import PASSES, PER_STAGE, TRANSFERS, Action, Kind, Schedule
from pipesim.schedule.catalogue import SCHEDULES

KEY = "pipeline.schedule"

_KINDS = {kind.name: kind for kind in (*PASSES, *TRANSFERS, *PER_STAGE)} | {"BW": Kind.B}
_ACTION = re.compile(r"(\d{1,9})([A-Z_]+)(\d{0,9})", re.ASCII)
# No action contains a separator but the ; of a pair, so rows may mix them, and need no quotes.
_SEPARATOR = re.compile(r"[,\t]|;(?![\w ]*\))")
_PAIR = re.compile(r"\(([^;]*);([^;]*)\)OVERLAP_F_B")


class Cell(NamedTuple):
    """An action and where it is written. Both count from 0; messages count from 1."""

    action: Action
    row: int
    column: int


@dataclass(frozen=True)
class WrittenSchedule:
    cells: list[Cell]
    """Row after row, without the blank ones."""
    file: str = ""
    warnings: tuple[str, ...] = ()

    def error(self, row: int, column: int | None, message: str) -> ScenarioError:
        place = f"row {row + 1} (rank {row})" + ("" if column is None else f", cell {column + 1}")
        if self.file:
            return ScenarioError(f"{place}: {message}", file=self.file, line=row + 1)
        return ScenarioError(f"{place}: {message}", f"{KEY}.{row}")

    @cached_property
    def micro_batches(self) -> int:
        """As many as most stages run, so that a missing or a stray action does not decide it."""
        counts = Counter(action[:2] for action, _, _ in self.cells)
        passes = [count for (_, kind), count in counts.items() if kind is Kind.F]
        passes += [counts[s, Kind.B] + counts[s, Kind.I] for s in range(len(self.placement))]
        return median_high([count for count in passes if count] or [1])

    @cached_property
    def placement(self) -> Placement:
        """A stage belongs to the row that names it."""
        rows: dict[int, int] = {}
        for action, row, column in self.cells:
            if (owner := rows.setdefault(action.stage, row)) != row:
                message = (
                    f"{action} is in the wrong row: stage {action.stage} is in row {owner + 1}."
                )
                raise self.error(row, column, message)
        if (gap := next((s for s in range(len(rows)) if s not in rows), None)) is not None:
            action, row, column = next(cell for cell in self.cells if cell.action.stage > gap)
            message = f"{action} is there, but no row has stage {gap}. Number stages from 0."
            raise self.error(row, column, message)
        return [(rows[stage],) for stage in range(len(rows))]

    def to_schedule(self) -> Schedule:
        rows: list[list[Action]] = [[] for _ in range(self.cells[-1].row + 1)]
        for cell in self.cells:
            rows[cell.row].append(cell.action)
        is_verbatim = any(cell.action.kind in TRANSFERS for cell in self.cells)
        return replace(Schedule.from_rows(rows), is_verbatim=is_verbatim)


def written_schedule(pipeline: Pipeline) -> WrittenSchedule | None:
    """None where the scenario names its schedule."""
    if isinstance(pipeline.schedule, list):
        return parse(pipeline.schedule)
    return None if pipeline.schedule in SCHEDULES else read_csv(Path(pipeline.schedule))


def read_csv(path: Path) -> WrittenSchedule:
    rows: list[list[str]] = []
    for number, cells in enumerate(read_rows(path, limits.SCHEDULE_FILE_BYTES, KEY)):
        if number < limits.PIPELINE_RANKS:
            rows.append(_SEPARATOR.split(";".join(cells).replace('"', "")))
        elif any(cells):
            raise ScenarioError(f"{path} is past the limit of {limits.PIPELINE_RANKS} rows.", KEY)
    return parse(rows, str(path))


def parse(rows: Sequence[Sequence[str]], file: str = "") -> WrittenSchedule:
    written = WrittenSchedule([], file)
    for row, texts in enumerate(rows):
        for column, text in enumerate(texts):
            try:
                written.cells.extend(Cell(each, row, column) for each in _parse_cell(text))
            except ValueError as error:
                raise written.error(row, column, str(error)) from None
    used = {cell.row for cell in written.cells}
    if (blank := min(set(range(len(used) + 1)) - used)) < max(used, default=1):
        raise written.error(blank, None, "is empty. Each row lists the actions of one rank.")
    return _from_old_dialect(written, rows)


def _parse_cell(text: str) -> Iterator[Action]:
    compact = text.strip().upper()
    pair = _PAIR.fullmatch(compact.replace(" ", ""))
    for part in pair.groups() if pair else [compact] if compact else []:
        match = _ACTION.fullmatch(part)
        kind = _KINDS.get(match[2]) if match else None
        if match is None or kind is None or (kind in PER_STAGE) == bool(match[3]):
            raise ValueError(
                f"{text[:40]!r} is not an action. Write stage, kind and micro-batch, such as 0F3, "
                "1B0, 1I0, 1W0 or 0SEND_F3, with commas between them and no header."
            )
        if int(match[1]) >= limits.STAGES:
            raise ValueError(f"{part} is past the limit of {limits.STAGES} stages.")
        yield Action(int(match[1]), kind, int(match[3] or 0))


def _from_old_dialect(written: WrittenSchedule, texts: Sequence[Sequence[str]]) -> WrittenSchedule:
    """PyTorch once wrote B for the input gradient, and BW for the full backward."""
    kinds = Counter(cell.action.kind for cell in written.cells)
    if kinds[Kind.I] or not (kinds[Kind.B] and kinds[Kind.W]):
        return written
    has_bw = any("BW" in text.upper() for row in texts for text in row)
    if not has_bw and 2 * kinds[Kind.W] <= kinds[Kind.B]:  # more likely a stray W
        return written
    cells = [
        cell._replace(action=cell.action._replace(kind=Kind.I))
        if cell.action.kind is Kind.B and "BW" not in texts[cell.row][cell.column].upper()
        else cell
        for cell in written.cells
    ]
    warning = (
        "The schedule has B and W but no I, so it is read in PyTorch's old dialect, where B is the "
        "input gradient and BW the full backward. PyTorch itself no longer loads that form."
    )
    return replace(written, cells=cells, warnings=(warning,))


def to_csv(schedule: Schedule) -> str:
    """A verbatim schedule in PyTorch's `compute_comms` form, any other in `compute_only`."""
    kept = schedule if schedule.is_verbatim else schedule.only(*PASSES)
    return "".join(",".join(map(str, row)) + "\n" for row in kept.rows)
