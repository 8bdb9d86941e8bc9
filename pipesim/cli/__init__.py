"""The command line: thin commands over the public functions.

A command's module imports nothing heavy until it runs, so that `--help` answers at once.
"""

import builtins
import os
import signal
import sys
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

import click

from pipesim.errors import DeadlockError, ScenarioError
from pipesim.version import __version__

_HELPERS = {"factory", "options", "outputs"}


class _Commands(click.Group):
    """Each module of this package but the helpers defines the `command` of its name."""

    def list_commands(self, ctx: click.Context) -> "builtins.list[str]":
        return sorted({module.name for module in iter_modules(__path__)} - _HELPERS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = import_module(f"{__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (ScenarioError, DeadlockError) as error:
            ctx.exit(report_failure(error))
        except KeyboardInterrupt:
            click.echo("interrupted", err=True)
            ctx.exit(128 + signal.SIGINT)
        except MemoryError:
            message = "this machine ran out of memory. Try a smaller batch, or `pipesim estimate`."
            ctx.exit(report_failure(ScenarioError(message)))
        except BrokenPipeError:
            raise  # click ends quietly
        except OSError as error:  # such as standard output on a full disk
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exit flushes again
            ctx.exit(report_failure(ScenarioError(f"{error}.")))


def report_failure(error: ScenarioError | DeadlockError) -> int:
    """Print it, and give the exit status that it calls for."""
    from pipesim.report.text import printable

    click.echo(f"error: {printable(str(error))}", err=True)
    return status_after(error)


def status_after(error: ScenarioError | DeadlockError) -> int:
    if isinstance(error, DeadlockError):
        return 0 if error.expected else 1
    return 2


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="pipesim")
def main() -> None:
    """Simulate a pipelined model: is it right, how fast is it, does it fit?

    Exit status: 0 every expectation holds; 1 one does not, or the schedule deadlocks; 2 bad input.
    """
