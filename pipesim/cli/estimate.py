"""`pipesim estimate`."""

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
    set_option,
    status_of,
    verbose_option,
)
from pipesim.cli.outputs import (
    check_distinct,
    report_option,
    reporting_deadlock,
    save_outputs,
    trace_option,
)


@click.command("estimate")
@click.argument("file")
@click.option("--by-op", is_flag=True, help="List each operator's time, share, FLOPs and bytes.")
@set_option
@module_option
@report_option
@trace_option
@verbose_option
@json_option
def command(
    file: str,
    by_op: bool,
    assignments: Sequence[str],
    module: str | None,
    report: Path | None,
    trace: Path | None,
    verbose: bool,
    as_json: bool,
) -> None:
    """How fast is a step, and does it fit? Allocates no tensor."""
    from pipesim.outcome import judge

    check_distinct([file], report, trace)
    scenario = load_scenario(file, assignments, module)
    with reporting_deadlock(scenario, report, as_json):
        result = pipesim.estimate(scenario)
    present(result, "show_estimate", as_json, verbose)
    if by_op and not as_json:  # JSON always has it
        from pipesim.report import terminal
        from pipesim.report.terminal import details

        details.show_by_op(terminal.make_console(), result)
    save_outputs([result], report, trace)
    sys.exit(status_of(judge(result.scenario.expect, estimate=result)))
