"""The `--report` and `--trace` options. Nothing heavy is imported until a file is written."""

import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pipesim.cli import report_failure, status_after
from pipesim.cli.options import tell
from pipesim.errors import DeadlockError, ScenarioError

if TYPE_CHECKING:
    from pipesim.results import Result
    from pipesim.scenario import Scenario

_WRITTEN = "pipesim.written"
"""Where click's context lists the files that the command wrote."""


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
        if path.is_file() and path.stat().st_size:
            context.call_on_close(partial(_warn_if_stale, context, path))
        return path

    return check


def _warn_if_stale(context: click.Context, path: Path) -> None:
    if path not in context.meta.get(_WRITTEN, ()):
        tell(f"warning: {path} was not written, and is still from an earlier run.")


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


def present_failure(
    file: str, scenario: "Scenario | None", error: DeadlockError | ScenarioError, as_json: bool
) -> "Result":
    """A deadlock is an answer, and stands where a result would. JSON has no form for one."""
    from pipesim.report import terminal
    from pipesim.report.failure import Failure

    failure = Failure(name=scenario.name if scenario else file, error=error, scenario=scenario)
    if isinstance(error, DeadlockError) and not as_json:
        terminal.show_deadlock(terminal.make_console(), failure, error.cycle)
    else:
        report_failure(error)
    return failure


@contextmanager
def reporting_deadlock(scenario: "Scenario", report: Path | None, as_json: bool) -> Iterator[None]:
    try:
        yield
    except DeadlockError as error:
        save_outputs([present_failure(scenario.name, scenario, error, as_json)], report)
        sys.exit(status_after(error))


def save_outputs(
    results: Sequence["Result"], report: Path | None, trace: Path | None = None
) -> None:
    """A deadlock is a finding, and gets a report. Bad input alone replaces no file."""
    written = click.get_current_context().meta.setdefault(_WRITTEN, [])
    errors = [getattr(each, "error", None) for each in results]
    if report and not all(isinstance(error, ScenarioError) for error in errors):
        results[0].save_report(report, beside=results[1:])
        written.append(report)
        tell(f"Wrote the report to {report}")
    steps = [each for each, error in zip(results, errors, strict=True) if error is None]
    if trace and steps:
        steps[0].save_trace(trace, beside=steps[1:])
        written.append(trace)
        tell(f"Wrote the trace to {trace}. Open it at ui.perfetto.dev.")
