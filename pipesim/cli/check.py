"""`pipesim check`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from pipesim.cli.compare import conclude
from pipesim.cli.options import json_option, progress_bar, verbose_option
from pipesim.cli.outputs import report_option
from pipesim.cli.record import PROGRAM_SETTINGS, program_argument, steps_option, timeout_option


@click.command("check", context_settings=PROGRAM_SETTINGS)
@program_argument
@click.option(
    "--reference", required=True, metavar="'COMMAND'", help="The same training, on one device."
)
@steps_option
@timeout_option
@report_option
@verbose_option
@json_option
def command(
    program: Sequence[str], report: Path | None, verbose: bool, as_json: bool, **options: Any
) -> None:
    """Does your own PyTorch program compute what its reference does?

    Both run unchanged, from the same weights and data, and are stopped after their steps.
    Exits with 0 only on a pass.

    \b
    pipesim check --reference 'python train.py --single' -- torchrun --nproc-per-node 4 train.py
    """
    from pipesim.parity.real.api import check

    with progress_bar() as progress:
        result = check(program, progress=progress, **options)
    conclude(result, report, verbose, as_json)
