"""`pipesim.record`."""

import os
from contextlib import suppress
from pathlib import Path

from pipesim.arguments import type_checked
from pipesim.errors import ScenarioError
from pipesim.progress import Progress, silent
from pipesim.recording.launcher import Command, Recorded, record_into, words_of
from pipesim.recording.processes import cleaning_up_on_signals


@type_checked
def record(
    command: Command,
    output: str | os.PathLike[str],
    *,
    steps: int = 3,
    timeout_s: float | None = None,
    progress: Progress = silent,
) -> Recorded:
    """Run a PyTorch program for `steps` optimizer steps, and leave its tensors in `output`."""
    check_limits(steps, timeout_s)
    words, folder = words_of(command, "the program"), Path(output)
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.glob("*.safetensors")):
            raise ScenarioError(f"{folder} already holds tensors. Name another folder.", "--output")
        with cleaning_up_on_signals():
            return record_into(folder, words, "the program", steps, timeout_s, progress)
    except OSError as error:
        raise ScenarioError(f"cannot write to {folder}: {error.strerror}.", "--output") from None
    finally:
        if is_new:
            with suppress(OSError):  # it is not empty
                folder.rmdir()


def check_limits(steps: int, timeout_s: float | None) -> None:
    if steps < 1:
        raise ScenarioError(f"is {steps}, but must be at least 1.", "--steps")
    if timeout_s is not None and not timeout_s > 0:
        raise ScenarioError(f"is {timeout_s:g}, but must be above 0.", "--timeout")
