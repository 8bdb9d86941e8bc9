"""How far predictions are from measured runs: by source, by device, and as a plot."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import pipesim
from pipesim import files
from pipesim.scenario.measured import Measured
from pipesim.simulation.validation import features, sizes
from tools.fitting.measured import MeasuredRun, origin_of
from tools.fitting.tables import Table, in_force

_NOTHING = Measured.model_construct()


class Score(NamedTuple):
    """Signed relative errors. None where nothing was measured."""

    run: MeasuredRun
    time: float | None
    left_out: float | None
    memory: float | None
    fit_is_right: bool


def scores(
    runs: Sequence[MeasuredRun], table: Table, left_out: Mapping[str, Table]
) -> Iterator[Score]:
    """By real estimates. `left_out` has, for each origin, the table that was fitted without it."""
    left_out_s: dict[MeasuredRun, float] = {}
    for origin, own in left_out.items():
        with in_force(own):
            unseen = (run for run in runs if origin_of(run.source) == origin)
            left_out_s |= {run: run.predicted_s()[0] for run in unseen}
    with in_force(table):
        for run in runs:
            found, real = pipesim.estimate(run.scenario), run.scenario.measured or _NOTHING
            yield Score(
                run,
                _error(found.step_time_s, real.step_time_s),
                _error(left_out_s[run], real.step_time_s),
                _error(found.peak_memory_bytes, real.peak_memory_bytes),
                found.fits == run.fits,
            )


def by_source(scores: Sequence[Score]) -> dict[str, dict[str, Any]]:
    return {
        source: {
            "runs": len(own),
            "time": _mean(each.time for each in own),
            "left_out": _mean(each.left_out for each in own),
            "memory": _mean(each.memory for each in own),
            "wrong_on_fit": sum(not each.fit_is_right for each in own),
            **_coverage([each.run for each in own]),
        }
        for source, own in _grouped(scores, lambda run: run.source).items()
    }


def _coverage(runs: Sequence[MeasuredRun]) -> dict[str, Any]:
    """What scenarios these runs can vouch for."""
    found: defaultdict[str, list[int]] = defaultdict(list)
    for run in runs:
        for name, size in sizes(run.costs().layers).items():
            found[name].append(size)
    return {
        "features": sorted({feature for run in runs for feature in features(run.costs().layers)}),
        "sizes": {name: [min(each), max(each)] for name, each in found.items()},
    }


def by_device(scores: Sequence[Score]) -> dict[str, dict[str, Any]]:
    """In the form of a device file's `checked`."""
    return {
        device: {
            "against": f"{len(own)} measured training steps",
            "time_error": _mean(each.left_out for each in own),
            "sources": list(dict.fromkeys(each.run.source for each in own)),
        }
        for device, own in _grouped(scores, lambda run: run.costs().cluster.devices[0].name).items()
    }


def table_rows(sources: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    """As they stand in docs/accuracy.md."""
    for source, figures in sources.items():
        errors = (figures[name] for name in ("left_out", "time", "memory"))
        shown = " | ".join("-" if each is None else f"{each:.1%}" for each in errors)
        yield f"| `{source}` | {figures['runs']} | {shown} |"


def plot(scores: Sequence[Score], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.4), layout="constrained")
    times, errors = figure.subplots(1, 2, sharex=True)
    for source, own in _grouped(scores, lambda run: run.source).items():
        pairs = [(each.run.times_s[0], each.left_out or 0) for each in own]
        measured_s = [time_s for time_s, _ in pairs]
        times.loglog(measured_s, [s * (1 + error) for s, error in pairs], ".", label=source)
        errors.plot(measured_s, [100 * error for _, error in pairs], ".")
    times.plot(*[times.get_xlim()] * 2, color="gray", linewidth=0.5, zorder=0)
    times.set(xlabel="measured step (s)", ylabel="step predicted when left out (s)")
    times.legend(frameon=False)
    errors.axhspan(-5, 5, color="0.92", zorder=0)
    errors.set(xlabel="measured step (s)", ylabel="error (%); the band is 5%")
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        rc_context({"svg.hashsalt": "0", "svg.fonttype": "none"}),
        files.replacing(path) as scratch,
    ):
        figure.savefig(scratch, format="svg", metadata={"Date": None, "Creator": None})


def _grouped(scores: Iterable[Score], key: Callable[[MeasuredRun], str]) -> dict[str, list[Score]]:
    """Without the runs that ran out of memory."""
    groups: dict[str, list[Score]] = {}
    for each in scores:
        if each.run.fits:
            groups.setdefault(key(each.run), []).append(each)
    return groups


def _error(predicted: float | None, measured: float | None) -> float | None:
    return predicted / measured - 1 if predicted and measured else None


def _mean(errors: Iterable[float | None]) -> float | None:
    sizes = [abs(error) for error in errors if error is not None]
    return round(fmean(sizes), 6) if sizes else None
