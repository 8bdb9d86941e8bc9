"""The timeline in letters: one row for each device."""

from collections.abc import Iterator
from textwrap import wrap

import numpy as np
from rich.text import Text

from pipesim.ops.tensors import Array
from pipesim.report.palette import LOOKS, Activity
from pipesim.report.spans import NONE, Spans
from pipesim.scenario.units import format_bytes, format_seconds

IDLE, MOSTLY_IDLE, MIXED = ".", ":", "#"
_LETTERS = np.array([look.letter for look in LOOKS.values()])
_SAMPLES_PER_COLUMN = 15
NARROWEST, WIDEST = 20, 160


def strip(spans: Spans, width: int) -> Iterator[Text]:
    estimate = spans.estimate
    labels, figures = _margins(spans)
    columns = min(max(width - len(labels[0]) - len(figures[0]), NARROWEST), WIDEST)
    yield Text(labels[0] + ruler(estimate.step_time_s, columns) + figures[0], style="dim")
    cells = _cells(spans, columns)
    colours = {look.letter: look.terminal_colour for look in LOOKS.values()} | {IDLE: "dim"}
    for label, letters, figure in zip(labels[1:], cells, figures[1:], strict=True):
        yield Text.assemble(label, *((c, colours.get(c.upper(), "")) for c in letters), figure)
    yield from (Text(line, style="dim") for line in _legend("".join(cells), width))


def ruler(time_s: float, columns: int) -> str:
    return "|" + f" {format_seconds(time_s)} ".center(columns - 2, "-") + "|"


def _margins(spans: Spans) -> tuple[list[str], list[str]]:
    """What stands left and right of the heading and of each row."""
    estimate = spans.estimate
    labels, figures = ["device "], ["  busy" + "  peak memory" * (estimate.fits is not None)]
    for device in estimate.devices:
        figure = f"{device.busy_s / (estimate.step_time_s or 1):6.0%}"
        if (peak := device.peak_memory_bytes) is not None:
            mark = "! " if device.overflows else ""
            figure += f"{mark + format_bytes(peak):>13}"
        labels.append(f"{device.rank:>6} ")
        figures.append(figure)
    return labels, figures


def _cells(spans: Spans, columns: int) -> list[str]:
    passes_s = (spans.end_s - spans.start_s)[spans.micro_batch != NONE]
    column_s = spans.estimate.step_time_s / columns
    samples = spans.sampled(columns * _SAMPLES_PER_COLUMN).reshape(spans.devices, columns, -1)
    if passes_s.sum() < len(passes_s) * column_s / 2:
        letters = _blended(np.append(spans.activity, NONE)[samples])
    else:
        letters = _distinct(spans, samples[..., _SAMPLES_PER_COLUMN // 2], column_s)
    return ["".join(row) for row in letters.tolist()]


def _distinct(spans: Spans, shown: Array, column_s: float) -> Array:
    """The span in the middle of each column. One that falls between takes an idle column."""
    is_missed = np.append(spans.end_s - spans.start_s > column_s / 10, False)
    is_missed[shown] = False
    missed = np.flatnonzero(is_missed)
    device, column = spans.device[missed], (spans.start_s[missed] / column_s).astype(int)
    shown[device, column] = np.where(shown[device, column] == NONE, missed, shown[device, column])
    is_odd = (spans.micro_batch != NONE) & (spans.micro_batch % 2 == 1)
    letters = np.where(is_odd, np.strings.lower(_LETTERS)[spans.activity], _LETTERS[spans.activity])
    return np.append(letters, IDLE)[shown]


def _blended(activity: Array) -> Array:
    """Where passes are far narrower than a column, a letter for each would only be noise."""
    votes = np.stack([(activity == each).sum(axis=2) for each in Activity], axis=2)
    busy, leading = votes.sum(axis=2), votes.argmax(axis=2)
    is_mixed = (votes.max(axis=2) < 0.9 * busy) & (leading < Activity.OPTIMIZER)
    cases = [busy == 0, 2 * busy < _SAMPLES_PER_COLUMN, is_mixed]
    return np.select(cases, [IDLE, MOSTLY_IDLE, MIXED], _LETTERS[leading])


def _legend(shown: str, width: int) -> list[str]:
    meanings = {look.letter: activity.label for activity, look in LOOKS.items()}
    meanings |= {MIXED: "mixed passes", MOSTLY_IDLE: "mostly idle", IDLE: "idle"}
    keys = [
        f"{letter} {meaning}" for letter, meaning in meanings.items() if letter in shown.upper()
    ]
    if shown != shown.upper():
        keys.append("(odd micro-batches in lower case)")
    unbreakable = "  ".join(key.replace(" ", "_") for key in keys)
    return [line.replace("_", " ") for line in wrap(unbreakable, width, break_on_hyphens=False)]
