"""The `--report` and `--trace` options. Nothing heavy is imported until a file is written."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pipesim.errors import ScenarioError

if TYPE_CHECKING:
    from pipesim.results import Result


def _checking(*endings: str) -> Callable[[Any, click.Parameter, Path | None], Path | None]:
    """A bad path is found before the work starts. With its own name forgotten, the option takes
    that of the scenario after it, so a file of another kind is never replaced."""

    def check(context: Any, option: click.Parameter, path: Path | None) -> Path | None:
        if path is None:
            return None
        try:
            if path.is_dir():
                raise ScenarioError(f"{path} is a folder. Name a file.", option.opts[0])
            if path.is_file() and path.stat().st_size and path.suffix.lower() not in endings:
                message = f"would replace {path}. Name a file that ends in {endings[0]}."
                raise ScenarioError(message, option.opts[0])
            if path.is_file() or not path.exists():
                tempfile.TemporaryFile(dir=path.resolve().parent).close()
        except OSError as error:
            message = f"cannot write {path}: {error.strerror}. Check its folder."
            raise ScenarioError(message, option.opts[0]) from None
        return path

    return check


report_option = click.option(
    "--report",
    type=Path,
    metavar="FILE.html",
    callback=_checking(".html", ".htm"),
    help="Write a report: one HTML file that works offline.",
)
trace_option = click.option(
    "--trace",
    type=Path,
    metavar="FILE.json",
    callback=_checking(".json"),
    help="Write the step as Chrome trace events, for ui.perfetto.dev.",
)


def check_distinct(inputs: Sequence[str], *outputs: Path | None) -> None:
    """A scenario may be JSON too, so a trace's ending does not tell it from one."""
    taken = {Path(name).resolve() for name in inputs}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise ScenarioError(f"{path} is named twice and would be replaced. Use another name.")
        taken.add(path.resolve())


def save_outputs(
    results: Sequence["Result"], report: Path | None, trace: Path | None = None
) -> None:
    if report and results:
        results[0].save_report(report, beside=results[1:])
        click.echo(f"Wrote the report to {report}", err=True)
    if trace and results:
        results[0].save_trace(trace, beside=results[1:])
        click.echo(f"Wrote the trace to {trace}. Open it at ui.perfetto.dev.", err=True)
