"""`pipesim list`."""

import click

from pipesim.cli.options import json_option


@click.command("list")
@click.argument("kind", required=False, type=click.Choice(["scenarios", "devices", "schedules"]))
@json_option
def command(kind: str | None, as_json: bool) -> None:
    """Show the bundled scenarios, devices and schedules."""
    from pipesim.report.terminal import make_console
    from pipesim.report.terminal.listing import listing, show_listing

    if as_json:
        click.echo(listing(kind).to_json())
    else:
        show_listing(make_console(), listing(kind))
