"""`pipesim run`."""

import sys
from collections.abc import Sequence
from pathlib import Path

import click

import pipesim
from pipesim.cli import status_after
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
from pipesim.cli.outputs import (
    check_distinct,
    present_failure,
    report_option,
    save_outputs,
    trace_option,
)
from pipesim.errors import DeadlockError, ScenarioError


@click.command("run")
@click.argument("files", nargs=-1, required=True)
@set_option
@module_option
@report_option
@trace_option
@verbose_option
@json_option
def command(
    files: Sequence[str],
    assignments: Sequence[str],
    module: str | None,
    report: Path | None,
    trace: Path | None,
    verbose: bool,
    as_json: bool,
) -> None:
    """Estimate, check parity, and judge the `expect` block.

    Each of FILES is a scenario file or the name of a bundled scenario. The report and the trace
    show several side by side.
    """
    check_distinct(files, report, trace)
    status, kept = 0, []
    for index, file in enumerate(files):
        if files[1:] and not as_json:
            from pipesim.report.terminal import make_console, show_title

            show_title(make_console(), file, is_first=not index)
        scenario = None
        try:
            scenario = load_scenario(file, assignments, module)
            with progress_bar() as progress:
                result = pipesim.run(scenario, progress=progress)
        except (ScenarioError, DeadlockError) as error:
            status = max(status, status_after(error))
            kept.append(present_failure(file, scenario, error, as_json))
            continue
        present(result, "show_run", as_json, verbose)
        status = max(status, status_of(result.expectations))
        if report or trace:
            kept.append(result)
    save_outputs(kept, report, trace)
    sys.exit(status)
