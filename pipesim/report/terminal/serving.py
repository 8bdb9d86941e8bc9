"""A serving run as text."""

from collections.abc import Iterator

import numpy as np
from rich.console import Console
from rich.text import Text

from pipesim.report import serving, summary
from pipesim.report.terminal import laid_out, show_facts
from pipesim.report.terminal.strip import IDLE, MOSTLY_IDLE, NARROWEST, WIDEST, ruler
from pipesim.serving.history import History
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
_MOST_STAGES = 16


def show_served(console: Console, result: Served) -> None:
    show_facts(console, summary.headline(result))
    if result.history:
        console.print()
        for line in _strip(result, result.history, console.width):
            console.print(line)
        console.print()
    show_facts(console, [*serving.advice(result), *summary.particulars(result)])
    if len(result.stages) <= _MOST_STAGES:
        console.print("", laid_out(serving.stages(result)), "")
    show_facts(console, summary.notes(result))


def _strip(result: Served, history: History, width: int) -> Iterator[Text]:
    """The whole run, with a letter for what each stage mostly does in each slice of it."""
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
