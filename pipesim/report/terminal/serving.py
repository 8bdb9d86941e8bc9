"""A serving run in letters: one row for each stage."""

from collections.abc import Iterator

import numpy as np
from rich.text import Text

from pipesim.report.terminal.strip import IDLE, MOSTLY_IDLE, NARROWEST, WIDEST, ruler
from pipesim.serving.results import Served
from pipesim.serving.timeline import busy_shares

_MEANINGS = {
    "P": "mostly prompts",
    "D": "mostly decoding",
    MOSTLY_IDLE: "mostly idle",
    IDLE: "idle",
}
_COLOURS = {"P": "yellow", "D": "cyan", IDLE: "dim"}
_MARGINS = len(" stage   100%")


def served_strip(result: Served, width: int) -> Iterator[Text]:
    """The whole run, with a letter for what each stage mostly does in each slice of it."""
    if not (history := result.history):
        return
    columns = min(max(width - _MARGINS, NARROWEST), WIDEST)
    prompts, decodes = busy_shares(result.deployment, history, columns)
    busy = prompts + decodes
    letters = np.select([busy < 0.01, busy < 0.5, prompts > decodes], [IDLE, MOSTLY_IDLE, "P"], "D")
    yield Text(f" stage {ruler(history.duration_s, columns)}  busy", style="dim")
    for index, (row, stage) in enumerate(zip(letters.tolist(), result.serving.stages, strict=True)):
        cells = ((letter, _COLOURS.get(letter, "")) for letter in row)
        yield Text.assemble(f"{index:>6} ", *cells, f"{stage.utilisation:6.0%}")
    keys = (f"{letter} {meaning}" for letter, meaning in _MEANINGS.items() if letter in letters)
    yield Text("  ".join(keys), style="dim")
