"""`pipesim plan`."""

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
    status_of,
    tell,
    verbose_option,
    workers_option,
)
from pipesim.cli.outputs import check_distinct, report_option, reporting_deadlock, save_outputs


@click.command("plan")
@click.argument("file")
@click.option(
    "--output", "-o", type=Path, metavar="FILE.yaml", help="Write the best plan as a scenario."
)
@click.option(
    "--improve",
    is_flag=True,
    help="Keep only the model, devices and global batch, and compare with FILE's own layout.",
)
@click.option(
    "--memory-margin",
    type=float,
    metavar="SHARE",
    help="How far a peak may pass its estimate and still fit, such as 0.05. Default: its error.",
)
@click.option(
    "--top", type=click.IntRange(1, 100), default=3, metavar="N", help="Plans to show. Default: 3."
)
@click.option(
    "--verify/--no-verify",
    default=None,
    help="Check the best plan on its miniature. Default: if that is quick.",
)
@report_option
@workers_option
@scheduler_option
@set_option
@module_option
@verbose_option
@json_option
def command(
    file: str,
    output: Path | None,
    improve: bool,
    memory_margin: float | None,
    top: int,
    verify: bool | None,
    report: Path | None,
    workers: int | None,
    scheduler: str | None,
    assignments: Sequence[str],
    module: str | None,
    verbose: bool,
    as_json: bool,
) -> None:
    """Find the fastest layouts that fit. What FILE states stays fixed; the rest is searched."""
    check_distinct([file], output, report)
    scenario = load_scenario(file, assignments, module)
    with reporting_deadlock(scenario, report, as_json), progress_bar() as progress:
        result = pipesim.plan(
            scenario,
            improve=improve,
            memory_margin=memory_margin,
            top=top,
            verify=verify,
            workers=workers,
            scheduler=scheduler,
            progress=progress,
        )
    if as_json:
        click.echo(result.to_json())
    else:
        from pipesim.report.terminal import make_console
        from pipesim.report.terminal.search import show_plans

        show_plans(make_console(), result, verbose)
    if output and result.plans:
        result.plans[0].save(output)
        tell(f"Wrote the best plan to {output}")
    elif result.plans and not as_json:
        click.echo("Add --output FILE.yaml to keep the best plan.")
    save_outputs([result], report)
    sys.exit(status_of(result.expectations))
