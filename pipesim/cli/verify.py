"""`pipesim verify`."""

import sys
from collections.abc import Sequence
from pathlib import Path

import click

import pipesim
from pipesim.cli.options import (
    json_option,
    load_scenario,
    module_option,
    present,
    progress_bar,
    set_option,
    status_of,
    verbose_option,
)
from pipesim.cli.outputs import report_option, reporting_deadlock, save_outputs


@click.command("verify")
@click.argument("file")
@click.option(
    "--strength", is_flag=True, help="Also plant each fault that applies, and list those caught."
)
@set_option
@module_option
@report_option
@verbose_option
@json_option
def command(
    file: str,
    strength: bool,
    assignments: Sequence[str],
    module: str | None,
    report: Path | None,
    verbose: bool,
    as_json: bool,
) -> None:
    """Does the pipeline compute what one device computes?"""
    from pipesim.outcome import judge

    scenario = load_scenario(file, assignments, module)
    with reporting_deadlock(scenario, report, as_json), progress_bar() as progress:
        result = pipesim.verify(scenario, strength=strength, progress=progress)
    present(result, "show_parity", as_json, verbose)
    if result.strength is not None and not as_json:
        from pipesim.report.terminal import make_console
        from pipesim.report.terminal.details import show_strength

        show_strength(make_console(), result.strength)
    save_outputs([result], report)
    sys.exit(status_of(judge(scenario.expect, parity=result)))
