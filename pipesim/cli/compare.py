"""`pipesim compare`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from pipesim.cli.options import json_option, present, progress_bar
from pipesim.cli.outputs import report_option, save_outputs


@click.command("compare")
@click.argument("ranks", nargs=-1, required=True, metavar="RANK...")
@click.option("--reference", metavar="FILE", help="The same step of the unsplit model.")
@click.option(
    "--tie",
    "ties",
    multiple=True,
    metavar="NAME=NAME[=NAME]",
    help="Names of one weight. Default: found from the tensors.",
)
@click.option("--micro-batches", type=int, metavar="N", help="In the step; tells factors apart.")
@click.option(
    "--precision",
    metavar="FORMAT",
    help="What the run computed in, if narrower than its files: bf16 or fp16 under autocast.",
)
@click.option("--framework", default="generic", metavar="NAME", help="Word the fix in its terms.")
@report_option
@json_option
def command(ranks: Sequence[str], report: Path | None, as_json: bool, **options: Any) -> None:
    """What is wrong with these tensors from a real run?

    Each RANK is one rank's safetensors or .npz file, with the keys weight/<name> (before the
    update) and grad/<name> (as handed to the optimizer). A bare name is a weight.
    Exits with 0 only on a pass.
    """
    from pipesim.parity.real.api import compare

    with progress_bar() as progress:
        result = compare(ranks, progress=progress, **options)
    present(result, "show_parity", (), as_json)
    save_outputs([result], report)
    sys.exit(0 if result.verdict == "pass" else 1)
