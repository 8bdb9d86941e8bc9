"""`pipesim record`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from pipesim.cli.options import json_option, progress_bar

PROGRAM_SETTINGS = {"allow_interspersed_args": False}
"""Options after the program's name are the program's, with or without `--`."""

program_argument = click.argument("program", nargs=-1, required=True, metavar="-- COMMAND...")
steps_option = click.option(
    "--steps",
    type=int,
    default=3,
    show_default=True,
    metavar="N",
    help="Optimizer steps to record.",
)
timeout_option = click.option(
    "--timeout",
    "timeout_s",
    type=float,
    metavar="SECONDS",
    help="How long to wait for each step. Default: 600, or 60 while the program is idle.",
)


@click.command("record", context_settings=PROGRAM_SETTINGS)
@program_argument
@click.option("--output", required=True, type=Path, metavar="FOLDER", help="Where the files go.")
@steps_option
@timeout_option
@json_option
def command(program: Sequence[str], output: Path, as_json: bool, **options: Any) -> None:
    """Record the first steps of an unchanged PyTorch program, for `compare`.

    Dropout and torch.compile are turned off, and the program is stopped after its steps.
    """
    from pipesim.recording.api import record
    from pipesim.report.text import count, one_line

    with progress_bar() as progress:
        recorded = record(program, output, progress=progress, **options)
    if as_json:
        click.echo(json.dumps({"output": str(output), **vars(recorded)}))
    else:
        what = count(recorded.steps, "step") if recorded.steps else "the outputs"
        where = f"{count(recorded.ranks, 'rank')} in {one_line(output)}"
        click.echo(f"Recorded {what} of {where}, with dropout and torch.compile turned off.")
