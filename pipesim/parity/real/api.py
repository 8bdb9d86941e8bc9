"""`pipesim.compare`: the diagnosis, on tensors from a real run."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from pipesim.errors import ScenarioError, suggest
from pipesim.frameworks import FRAMEWORKS
from pipesim.parity.diagnosis.precision import TOLERANCES
from pipesim.parity.real.comparison import AgainstReference, among_ranks
from pipesim.parity.real.dumps import Dump, rank_numbers
from pipesim.parity.real.tie_finding import stated_ties
from pipesim.parity.result import Parity
from pipesim.progress import Progress, silent

File = str | os.PathLike[str]


def compare(
    ranks: File | Iterable[File],
    reference: File | None = None,
    ties: Iterable[str | Sequence[str]] | None = None,
    micro_batches: int | None = None,
    *,
    precision: str | None = None,
    framework: str = "generic",
    progress: Progress = silent,
) -> Parity:
    """What is wrong with the weights and gradients that each rank saved?

    Each of `ties` is a list of names, or "NAME=NAME"; with none, ties are found from the tensors.
    `precision` is the format that the run computed in, where the files are wider, as under
    autocast. `framework` chooses the words of the fix.
    """
    paths = [Path(each) for each in ([ranks] if isinstance(ranks, str | os.PathLike) else ranks)]
    _check_arguments(paths, reference, micro_batches)
    for option, value, choices in (
        ("precision", precision, TOLERANCES),
        ("framework", framework, FRAMEWORKS),
    ):
        if value is not None and value not in choices:
            raise ScenarioError(f"{value!r} is not known. {suggest(value, choices)}", f"--{option}")

    with np.errstate(all="ignore"):  # a NaN is a finding
        dumps = []
        for index, (device, path) in enumerate(
            sorted(zip(rank_numbers(paths), paths, strict=True))
        ):
            progress("reading", index, len(paths))
            dumps.append(Dump(path, device))
        whole = None if reference is None else Dump(Path(reference))
        everything = [*dumps, whole] if whole else dumps
        stated = stated_ties(ties or (), [name for dump in everything for name in dump.names])
        if whole is None:
            return among_ranks(dumps, stated, framework)
        formats = {name for dump in everything for name in dump.formats} or {"fp32"}
        precision = precision or max(formats, key=TOLERANCES.__getitem__)
        comparison = AgainstReference(dumps, whole, stated, precision, micro_batches)
        return comparison.result(framework, progress)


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
