"""`pipesim import`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

import pipesim
from pipesim.cli.options import json_option, progress_bar
from pipesim.cli.outputs import check_distinct, report_option, save_outputs
from pipesim.errors import ScenarioError

if TYPE_CHECKING:
    from pipesim.importing.api import ImportedJob


@click.command("import")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("-o", "--output", metavar="FILE", help="Write the scenario here.")
@click.option("--devices", type=click.IntRange(1), metavar="N", help="The job's count of devices.")
@click.option("--device", metavar="PRESET", help="The job's device. Default: its own, or h100-sxm.")
@click.option("--vocab", type=click.IntRange(1), metavar="N", help="The tokenizer's vocabulary.")
@click.option(
    "--var",
    "assignments",
    multiple=True,
    metavar="NAME=VALUE",
    help="Fix a variable of the script, or with a number as its name, an argument.",
)
@report_option
@json_option
def command(
    files: tuple[str, ...],
    output: str | None,
    devices: int | None,
    device: str | None,
    vocab: int | None,
    assignments: tuple[str, ...],
    report: Path | None,
    as_json: bool,
) -> None:
    """Write the scenario of a launch script, log, config or traces.

    Give Megatron's script or log, torchtitan's TOML or printed config, or torch.profiler's trace
    of each rank. Traces beside a job give its layers the measured times. Nothing is executed.
    """
    if malformed := [each for each in assignments if "=" not in each]:
        raise ScenarioError(f"--var {malformed[0]!r} is not of the form NAME=VALUE.")
    variables = {name: value for name, _, value in (each.partition("=") for each in assignments)}
    if output and os.path.realpath(output) in map(os.path.realpath, files):
        raise ScenarioError(f"{output} is one of the files to import. Name another --output.")
    check_distinct([*files, output] if output else files, report)
    with progress_bar() as progress:
        imported = pipesim.import_job(
            files,
            devices=devices,
            device=device,
            vocab=vocab,
            variables=variables,
            progress=progress,
        )
    if output:
        imported.save(output)
    if as_json:
        click.echo(imported.to_json())
    else:
        _show(imported, output)
    save_outputs([imported], report)


def _show(imported: "ImportedJob", output: str | None) -> None:
    from pipesim.report import terminal
    from pipesim.report.terminal.imported import show_imported

    console = terminal.make_console()
    show_imported(console, imported)
    terminal.show_warnings(console, imported.warnings)
    console.print(f"Wrote {output}." if output else "Add --output FILE to keep the scenario.")
