"""`pipesim calibrate`."""

from pathlib import Path

import click

from pipesim.cli.options import json_option, progress_bar
from pipesim.errors import ScenarioError

_DEFAULT_OUTPUT = "device.yaml"
_SCENARIO_ENDINGS = (".yaml", ".yml", ".json")


@click.command("calibrate")
@click.argument("inputs", nargs=-1, metavar="[SCENARIO... | TIMINGS]")
@click.option("-o", "--output", metavar="FILE.yaml", help=f"Default: {_DEFAULT_OUTPUT}.")
@click.option("--preset", help="The device whose capacity and links apply. Default: the nearest.")
@click.option(
    "--backend",
    default="auto",
    metavar="auto|numpy|torch",
    help="Whose kernels are timed. Default: PyTorch's if there is a GPU, else NumPy's.",
)
@click.option("--threads", type=int, help="For the CPU's products. Default: the library's own.")
@click.option("--sparse", is_flag=True, help="Instead, time sparse against dense products.")
@json_option
def command(
    inputs: tuple[str, ...],
    output: str | None,
    preset: str | None,
    backend: str,
    threads: int | None,
    sparse: bool,
    as_json: bool,
) -> None:
    """Write a device file for your cluster, from measured runs or from kernel timings.

    Each SCENARIO has `measured`; one helps, and three are enough. With no argument, kernels are
    timed on this machine. TIMINGS is a CSV with the columns op, dtype, shape, device_us and,
    optionally, eager_us and warm_up.
    """
    from pipesim.calibration.api import Calibration, calibrate
    from pipesim.calibration.runs import SiteCalibration
    from pipesim.report import terminal
    from pipesim.report.terminal import calibration

    if not (output or sparse):
        output = _DEFAULT_OUTPUT
        if Path(output).exists():
            raise ScenarioError(
                f"{output} exists. Name another with --output, or it to replace it."
            )
    runs = [each for each in inputs if each.lower().endswith(_SCENARIO_ENDINGS)]
    if len(inputs) > max(1, len(runs)):
        raise ScenarioError("give either scenarios, which end in .yaml or .json, or one CSV.")
    with progress_bar() as progress:
        result = calibrate(
            inputs[0] if inputs and not runs else None,
            output,
            runs=runs or None,
            preset=preset,
            backend=backend,
            threads=threads,
            sparse=sparse,
            progress=progress,
        )
    if as_json:
        click.echo(result.to_json())
        return
    console = terminal.make_console()
    if isinstance(result, Calibration):
        calibration.show_calibration(console, result)
    elif isinstance(result, SiteCalibration):
        calibration.show_site(console, result)
    else:
        calibration.show_sparse_benchmark(console, result)
    terminal.show_warnings(console, result.warnings)
