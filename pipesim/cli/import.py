"""`pipesim import`."""

import os

import click

import pipesim
from pipesim.cli.options import json_option, progress_bar
from pipesim.errors import ScenarioError


@click.command("import")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("-o", "--output", metavar="FILE", help="Write the scenario here.")
@click.option("--devices", type=click.IntRange(1), metavar="N", help="The job's count of devices.")
@click.option("--device", metavar="PRESET", help="The job's device. Default: its own, or h100-sxm.")
@json_option
def command(
    files: tuple[str, ...],
    output: str | None,
    devices: int | None,
    device: str | None,
    as_json: bool,
) -> None:
    """Write the scenario that replays torch.profiler traces.

    Give each rank's trace, or their folder. With the job's scenario too, its layers get the
    measured times, and `plan` can split them anew.
    """
    if output and os.path.realpath(output) in map(os.path.realpath, files):
        raise ScenarioError(f"{output} is one of the files to import. Name another --output.")
    with progress_bar() as progress:
        imported = pipesim.import_job(files, devices=devices, device=device, progress=progress)
    if output:
        imported.save(output)
    if as_json:
        click.echo(imported.to_json())
        return
    from pipesim.report import terminal
    from pipesim.report.terminal.imported import show_imported

    console = terminal.make_console()
    show_imported(console, imported)
    terminal.show_remarks(console, imported.warnings)
    console.print(f"Wrote {output}." if output else "Add --output FILE to keep the scenario.")
