"""`pipesim compare`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pipesim.cli.options import json_option, present, progress_bar, verbose_option
from pipesim.cli.outputs import report_option, save_outputs

if TYPE_CHECKING:
    from pipesim.parity.result import Parity


@click.command("compare")
@click.argument("ranks", nargs=-1, required=True, metavar="RANK...")
@click.option("--reference", metavar="PATH", help="The same step of the unsplit model.")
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
    help="What the run computed in, if its files do not show it: bf16 or fp16.",
)
@click.option("--framework", metavar="NAME", help="Word the fix in its terms.")
@report_option
@verbose_option
@json_option
def command(
    ranks: Sequence[str], report: Path | None, verbose: bool, as_json: bool, **options: Any
) -> None:
    """What is wrong with these tensors from a real run?

    Each RANK is one rank's safetensors or .npz file, with the keys weight/<name> (before the
    update) and grad/<name> (as handed to the optimizer). A bare name is a weight. Or it is a
    folder of such files, as `record` writes.
    Exits with 0 only on a pass.
    """
    from pipesim.parity.real.api import compare

    with progress_bar() as progress:
        result = compare(ranks, progress=progress, **options)
    conclude(result, report, verbose, as_json)


def conclude(result: "Parity", report: Path | None, verbose: bool, as_json: bool) -> None:
    present(result, "show_parity", as_json, verbose)
    save_outputs([result], report)
    sys.exit(0 if result.verdict == "pass" else 1)
