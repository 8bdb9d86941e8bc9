"""`pipesim.compare` and `pipesim.check`: the diagnosis, on the tensors of real runs."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from pipesim.arguments import type_checked
from pipesim.errors import ScenarioError, suggest
from pipesim.frameworks import FRAMEWORKS
from pipesim.parity.diagnosis.precision import TOLERANCES
from pipesim.parity.real.among_ranks import among_ranks
from pipesim.parity.real.comparison import Comparison
from pipesim.parity.real.integrity import check_recording
from pipesim.parity.real.matching import Matching
from pipesim.parity.real.reference import Reference
from pipesim.parity.real.runs import RunFiles, expanded
from pipesim.parity.real.tie_finding import stated_ties
from pipesim.parity.result import Parity
from pipesim.progress import Progress, silent
from pipesim.recording.api import check_limits
from pipesim.recording.launcher import Command, record_into, words_of
from pipesim.recording.processes import cleaning_up_on_signals

File = str | os.PathLike[str]


@type_checked
def check(
    command: Command,
    reference: Command,
    steps: int = 3,
    *,
    timeout_s: float | None = None,
    progress: Progress = silent,
) -> Parity:
    """Does a PyTorch program compute what its reference does? Neither needs a line changed.

    Each is a list of words, or a string that is split into words. No shell is involved.
    """
    check_limits(steps, timeout_s)
    programs = {"the reference": reference, "the run": command}
    commands = {role: words_of(each, role) for role, each in programs.items()}
    with cleaning_up_on_signals(), tempfile.TemporaryDirectory(prefix="pipesim-") as scratch:
        folders = [Path(scratch, role.split()[-1]) for role in commands]
        for folder, (role, words) in zip(folders, commands.items(), strict=True):
            folder.mkdir()
            recorded = record_into(folder, words, role, steps, timeout_s, progress)
        result = compare(folders[1], folders[0], progress=progress)
    if 0 < recorded.steps < steps:
        result.notes.append(f"The run ended after {recorded.steps} of the {steps} steps.")
    return result


@type_checked
def compare(
    ranks: File | Iterable[File],
    reference: File | None = None,
    ties: str | Iterable[str | Sequence[str]] | None = None,
    micro_batches: int | None = None,
    *,
    precision: str | None = None,
    framework: str | None = None,
    progress: Progress = silent,
) -> Parity:
    """What is wrong with the tensors that each rank saved, or that `record` left in a folder?

    Each of `ties` is a list of names, or "NAME=NAME"; with none, ties are found from the tensors.
    `precision` is the format that the run computed in, should its files not show that.
    `framework` chooses the words of the fix. A recording knows its own.
    """
    given = [Path(each) for each in ([ranks] if isinstance(ranks, str | os.PathLike) else ranks)]
    _check_arguments(given, reference, micro_batches)
    for option, value, choices in (
        ("precision", precision, TOLERANCES),
        ("framework", framework, FRAMEWORKS),
    ):
        if value is not None and value not in choices:
            raise ScenarioError(f"{value!r} is not known. {suggest(value, choices)}", f"--{option}")

    with np.errstate(all="ignore"):  # a NaN is a finding
        paths = expanded(given, None if reference is None else Path(reference))
        _check_arguments(paths, None, micro_batches)
        run = RunFiles(paths, progress)
        whole = None if reference is None else RunFiles([Path(reference)], progress)
        for files in filter(None, (run, whole)):
            check_recording(files)
        weights = [*run.weights, *(whole.weights if whole else ())]
        known = [name for each in weights for name in (each.name, *each.facts().aliases)]
        stated = stated_ties(ties or (), known)
        framework = framework or run.first_files[0].facts.framework or "generic"
        if whole is None:
            return among_ranks(run, stated, framework)
        matching = Matching(run, Reference(whole, stated), progress)
        return Comparison(matching, precision, micro_batches, progress).result(
            bool(stated), framework
        )


def _check_arguments(paths: list[Path], reference: File | None, micro_batches: int | None) -> None:
    if not paths:
        raise ScenarioError("there is nothing to compare. Give one file for each rank.")
    if micro_batches is not None and micro_batches < 1:
        raise ScenarioError(f"is {micro_batches}, but must be at least 1.", "--micro-batches")
    seen: set[str] = set()
    for path in [*paths, reference] if reference is not None else paths:
        if (real := os.path.realpath(path)) in seen:
            raise ScenarioError(f"{path} is given twice. List each rank, and the reference, once.")
        seen.add(real)
