"""What a sweep says in a few lines: its best points, and how many work."""

from collections.abc import Iterator, Sequence

from pipesim.report.plots import metrics_of, settings
from pipesim.report.summary import Fact
from pipesim.report.text import count, heading, quantity
from pipesim.scenario.units import format_seconds
from pipesim.search.results import Row, Sweep

_RATES = ("output_tokens_per_s", "tokens_per_s", "samples_per_s")
"""Points are ranked by the first that they have: a sample is no unit where lengths differ."""


def answers(sweep: Sweep) -> list[Fact]:
    return [*_best_points(best_first(sweep), rate_of(sweep)), _working_points(sweep)]


def rate_of(sweep: Sweep) -> str | None:
    metrics = metrics_of(sweep)
    return next((key for key in _RATES if key in metrics), None)


def best_first(sweep: Sweep) -> list[Row]:
    rate = rate_of(sweep)
    return sorted(sweep.rows, key=lambda row: (not works(row), not row.ok, -_rate(row, rate)))


def _rate(row: Row, key: str | None) -> float:
    return (key and getattr(row, key)) or 0.0


def works(row: Row) -> bool:
    """Whatever `expect` says, since that may foretell a failure."""
    return row.error is None and row.fits is not False and row.parity != "fail"


def outcome(row: Row) -> str:
    if row.error is not None:
        return "error"
    if not works(row):
        return "DOES NOT FIT" if row.fits is False else "parity FAIL"
    return "ok" if row.ok else "not as expected"


def _best_points(ranked: Sequence[Row], rate: str | None) -> Iterator[Fact]:
    """Of the points that work, and if any of those meet `expect`, of them."""
    rivals = [row for row in ranked if works(row) and row.ok == ranked[0].ok]
    if not rivals:
        yield Fact("Best point", "NONE", "no point runs, fits and is right", "bad")
        return
    if rate:
        best = f"{quantity(_rate(rivals[0], rate))} {heading(rate)}"
        yield Fact("Highest throughput", best, settings(rivals[0]), "good")
    if rate != "output_tokens_per_s":
        quickest = min(rivals, key=lambda row: row.step_time_s or 0)
        yield Fact("Shortest step", format_seconds(quickest.step_time_s or 0), settings(quickest))


def _working_points(sweep: Sweep) -> Fact:
    troubles = {
        "out of memory": sum(row.fits is False for row in sweep.rows),
        "with other results than on one device": sum(row.parity == "fail" for row in sweep.rows),
        "with an error": sweep.failed,
    }
    detail = ", ".join(f"{number:,} {what}" for what, number in troubles.items() if number)
    return Fact(
        "Points that work", f"{sum(map(works, sweep.rows)):,} of {len(sweep.rows):,}", detail
    )


def expect_line(sweep: Sweep) -> list[Fact]:
    """Like the exit status, it leaves out the points that could not run."""
    ran = [row for row in sweep.rows if row.error is None]
    if not (ran and sweep.scenario.expect.given()):
        return []
    if missed := sum(not row.ok for row in ran):
        return [Fact("Expect", "NOT MET", f"at {missed:,} of {count(len(ran), 'point')}", "bad")]
    return [Fact("Expect", "met", "at every point" + " that ran" * bool(sweep.failed))]
