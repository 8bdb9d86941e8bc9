"""The public functions that try many scenarios.

`workers` is a number of local processes or any `concurrent.futures` executor, and `scheduler` is
the address of a Dask scheduler. By default, processes start only if the work turns out long. The
result is the same wherever it ran.
"""

import gc
import os
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path

from pipesim.arguments import type_checked
from pipesim.progress import Progress, silent
from pipesim.scenario.loading import Source, load
from pipesim.search.plan import planning
from pipesim.search.results import Plans, Sweep
from pipesim.search.sweep import sweeping
from pipesim.search.sweep.grid import Axes
from pipesim.search.workers import Workers


@type_checked
def plan(
    source: Source,
    *,
    improve: bool = False,
    top: int = 3,
    memory_margin: float | None = None,
    verify: bool | None = False,
    workers: int | Executor | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Plans:
    """The `top` fastest layouts that fit. What the scenario states stays; the rest is searched.

    With `improve`, only the model, the devices and the global batch stay, and the stated layout is
    the baseline. `memory_margin` is how much larger than estimated a peak may be and still fit: by
    default, the estimate's own error. With `verify`, the best plan is checked on its miniature;
    None does that only if it is quick, or if `expect` names a verdict.
    """
    scenario = load(source)
    with scenario.locating_errors(), _seldom_collecting():
        where = Workers(workers, scheduler)
        if scenario.serving:
            from pipesim.search import serving

            result = serving.plan(scenario, top, improve, memory_margin, where, progress)
        else:
            result = planning.plan(scenario, top, improve, memory_margin, where, progress)
        if verify is not False and result.plans and not scenario.model.costs:
            best = result.plans[0]
            is_expected = scenario.expect.parity or scenario.expect.cause
            if verify or is_expected or planning.is_quick_to_verify(best):
                result.parity = planning.verified(best, progress)
            else:
                result.notes.append(
                    "Parity was not checked, which on so many ranks can take a minute. "
                    "`--verify` checks it."
                )
    return result


@contextmanager
def _seldom_collecting() -> Iterator[None]:
    """A search keeps all that it works out. Looking for cycles in that is a tenth of its time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], 100_000) if thresholds[0] else 0)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@type_checked
def sweep(
    source: Source,
    vary: Axes | None = None,
    *,
    output: str | os.PathLike[str] | None = None,
    verify: bool = False,
    workers: int | Executor | None = None,
    scheduler: str | None = None,
    progress: Progress = silent,
) -> Sweep:
    """Estimate every combination of the values in `vary` and in the scenario's `sweep` block.

    Rows go to `output`, a .csv or .jsonl file, as they finish. Those that it has already are not
    run again. With `verify`, each point's parity is checked too.
    """
    scenario = load(source)
    axes = {**(scenario.sweep or {}), **(vary or {})}
    path = None if output is None else Path(output)
    return sweeping.sweep(scenario, axes, path, verify, Workers(workers, scheduler), progress)
