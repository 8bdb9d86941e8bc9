"""`pipesim sweep`."""

import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import click

import pipesim
from pipesim.cli.options import (
    json_option,
    load_scenario,
    module_option,
    progress_bar,
    scheduler_option,
    set_option,
    tell,
    workers_option,
)
from pipesim.cli.outputs import check_distinct, report_option, save_outputs


@click.command("sweep")
@click.argument("file")
@click.option(
    "--vary",
    multiple=True,
    metavar="KEY=A,B,C",
    help="The values to try for a key, each in YAML, or a range such as 1..8.",
)
@click.option(
    "--output",
    "-o",
    type=Path,
    metavar="FILE",
    help="Write rows to this .csv or .jsonl file as they finish, or resume it.",
)
@click.option("--verify", is_flag=True, help="Check each point's parity too.")
@report_option
@workers_option
@scheduler_option
@set_option
@module_option
@json_option
def command(
    file: str,
    vary: Sequence[str],
    output: Path | None,
    verify: bool,
    report: Path | None,
    workers: int | None,
    scheduler: str | None,
    assignments: Sequence[str],
    module: str | None,
    as_json: bool,
) -> None:
    """Estimate every point of a grid over any scenario keys, up to 1,000,000 points."""
    from pipesim.search.sweep.grid import parse_axes

    check_distinct([file], output, report)
    try:
        with progress_bar() as progress:
            result = pipesim.sweep(
                load_scenario(file, assignments, module),
                parse_axes(vary),
                output=output,
                verify=verify,
                workers=workers,
                scheduler=scheduler,
                progress=progress,
            )
    except KeyboardInterrupt:
        advice = "Run the same command to resume." if output else "With --output, it can resume."
        tell(f"interrupted. {advice}")
        sys.exit(128 + signal.SIGINT)
    if as_json:
        click.echo(result.to_json())
    else:
        from pipesim.report.terminal import make_console
        from pipesim.report.terminal.search import show_sweep

        show_sweep(make_console(), result, output)
    save_outputs([result], report)
    ran = [row for row in result.rows if row.error is None]
    sys.exit(0 if ran and all(row.ok for row in ran) else 1)
