"""`pipesim export`."""

from collections.abc import Sequence

import click

import pipesim
from pipesim.cli.options import json_option, load_scenario, module_option, set_option, tell


@click.command("export")
@click.argument("file")
@click.option("--to", required=True, metavar="megatron|torchtitan|deepspeed|torch|torch-csv")
@click.option("-o", "--output", metavar="FILE", help="Write here instead of to standard output.")
@set_option
@module_option
@json_option
def command(
    file: str,
    to: str,
    output: str | None,
    assignments: Sequence[str],
    module: str | None,
    as_json: bool,
) -> None:
    """Write a layout in a framework's own terms."""
    result = pipesim.export(load_scenario(file, assignments, module), to, output)
    if as_json:
        click.echo(result.to_json())
        return
    if not output:
        click.echo(result.text, nl=False)
    for note in result.notes:
        tell(f"note: {note}")
    for warning in result.warnings:
        tell(f"warning: {warning}")
