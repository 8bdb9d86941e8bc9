"""Options and habits that the commands share."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from time import monotonic
from typing import TYPE_CHECKING, Any

import click

from pipesim.progress import Progress, silent

if TYPE_CHECKING:
    from pipesim.outcome import Expectation
    from pipesim.results import Result
    from pipesim.scenario import Scenario

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print only the result, as one line of JSON."
)
verbose_option = click.option(
    "--verbose", "-v", is_flag=True, help="Show all the details, and what the answers rest on."
)
set_option = click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="Replace one node of the scenario, such as batch.seq=2048. The value is YAML.",
)
module_option = click.option(
    "--module",
    metavar="PACKAGE.NAME:FACTORY",
    help="Use this PyTorch module as the model. Its code is imported and run.",
)
workers_option = click.option(
    "--workers",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="Local processes. Default: one for each core, once the work has turned out long.",
)
scheduler_option = click.option(
    "--scheduler", metavar="ADDRESS", help="Run on this Dask cluster, such as tcp://host:8786."
)

_QUIET_START_S = 0.5


def load_scenario(file: str, assignments: Sequence[str], module: str | None) -> "Scenario":
    from pipesim.scenario.loading import load
    from pipesim.scenario.overrides import parse_assignment

    overrides = dict(map(parse_assignment, assignments))
    if module is not None:
        from pipesim.cli.factory import import_module_from

        overrides["model.module"] = import_module_from(module)
    return load(file, overrides)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """On standard error, if that is a terminal, and only once the work has turned out long."""
    if not sys.stderr.isatty():
        yield silent
        return
    started_s, bars = monotonic(), list[Any]()

    def show(activity: str, done: int, total: int) -> None:
        if not bars and monotonic() - started_s > _QUIET_START_S:
            from rich import progress
            from rich.console import Console

            bar = progress.Progress(console=Console(stderr=True), transient=True)
            bars.append(stack.enter_context(bar))
            bar.add_task(activity)
        for bar in bars:
            bar.update(bar.task_ids[0], description=activity, completed=done, total=total)

    with ExitStack() as stack:
        yield show


def present(result: "Result", view: str, as_json: bool, verbose: bool) -> None:
    if as_json:
        click.echo(result.to_json())
    else:
        from pipesim.report import terminal

        getattr(terminal, view)(terminal.make_console(), result, verbose)


def tell(text: str) -> None:
    """On standard error, with nothing in it that could steer a terminal."""
    from pipesim.report.text import printable

    click.echo(printable(text), err=True)


def status_of(expectations: Sequence["Expectation"]) -> int:
    return 0 if all(expectation.holds for expectation in expectations) else 1
