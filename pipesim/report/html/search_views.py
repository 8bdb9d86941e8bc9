"""The views of plans and sweeps."""

from collections.abc import Iterator
from dataclasses import replace

from pipesim.report import serving, summary, tables
from pipesim.report.html import charts
from pipesim.report.html.view import PageSection, ResultView
from pipesim.report.html.views import estimate_view, remarks, scenario_section
from pipesim.report.plots import (
    METRICS,
    metrics_of,
    named_plans,
    plans_plot,
    setting,
    settings,
    sweep_plot,
)
from pipesim.report.summary import Fact
from pipesim.report.text import count, heading, quantity
from pipesim.scenario.units import format_seconds
from pipesim.search.results import Plan, Plans, Sweep

_MOST_ROWS = 1000
_MOST_COLUMNS = 7
_OPEN_MARKS = "An open mark does not fit in memory."
_PLAN_FIGURES = (
    *("step_time_s", "step_time_range_s"),
    *("speedup", "mfu", "peak_memory_bytes", "headroom_bytes"),
)
_PLAN_CHOICES = (
    "pipeline",
    "tensor",
    "context",
    "data",
    "expert",
    "zero",
    "sequence",
    "micro_batch_size",
    "batches_per_step",
    "recompute",
    "schedule",
    "chunks",
)


def plans_view(result: Plans) -> ResultView:
    """The plans, and then the best of them, or the leanest, as its own estimate would show it."""
    named = named_plans(result)
    rows = (
        {"plan": name}
        | (serving.plan_row(plan) if plan.serving else _step_row(plan))
        | {"blocks_in_stages": plan.split and str(plan.split)}
        for name, plan in named.items()
    )
    table = tables.tabulate(rows)
    axes = "Throughput against latency" if result.scenario.serving else "Step time against memory"
    overview = PageSection(
        "Plans",
        f"{axes}. {_OPEN_MARKS}",
        charts=lambda: [charts.points(plans_plot(result))],
        tables=[table if len(named) > _MOST_COLUMNS else tables.transposed(table)],
        in_notebook=True,
    )
    best = next(iter(named.values()))
    shown = estimate_view(best.estimate)
    which = "best plan" if result.plans else "leanest layout"
    details = [
        replace(section, title=f"{section.title} of the {which}", in_notebook=False)
        for section in shown.sections
    ]
    verdicts = [] if result.parity is None else [summary.parity_verdict(result.parity)]
    return ResultView(
        title=result.scenario.name,
        subtitle=result.scenario.description or "",
        tiles=[_plan_verdict(result), *shown.tiles, *verdicts],
        facts=[*_plan_facts(result, best), *summary.particulars(best.estimate), *remarks(result)],
        sections=[overview, *details],
        picture=result.figure,
    )


def _step_row(plan: Plan) -> dict[str, object]:
    return {key: getattr(plan, key) for key in (*_PLAN_FIGURES, *_PLAN_CHOICES)}


def _plan_verdict(result: Plans) -> Fact:
    if result.shortfall:
        return summary.shortfall(result.shortfall)._replace(label="Best plan")
    if speedup := result.plans[0].speedup:
        against = "your layout" if result.improves else "the best even 1F1B"
        return Fact("Best plan", f"{speedup:.2f}x", f"the speed of {against}", "good")
    if result.scenario.serving:
        return Fact("Best plan", "found", f"split {result.plans[0].split}", "good")
    return Fact("Best plan", "found", "with no even 1F1B layout to set against it", "good")


def _plan_facts(result: Plans, best: Plan) -> Iterator[Fact]:
    if result.parity is not None and result.parity.verdict != "pass":
        yield from summary.diagnosis(result.parity)
    if best.estimate.overflow:
        yield Fact("Overflow", best.estimate.overflow.message)
    for requirement in best.requires:
        yield Fact("Requires", requirement, tone="doubtful")
    for gain in best.gains:
        verb = "saves" if gain.saved_s >= 0 else "costs"
        yield Fact("Change", gain.change, f"{verb} {format_seconds(abs(gain.saved_s))}")
    yield summary.search_effort(result)


def sweep_view(sweep: Sweep) -> ResultView:
    metrics = metrics_of(sweep)
    sections = [_points(sweep), scenario_section(sweep.scenario)]
    if metrics:
        sections.insert(0, PageSection("Curves", _OPEN_MARKS, charts=lambda: [_curves(sweep)]))
    return ResultView(
        title=sweep.scenario.name,
        subtitle=sweep.scenario.description or "",
        tiles=list(_sweep_tiles(sweep)),
        facts=remarks(sweep),
        sections=sections,
        picture=sweep.figure if metrics else None,
    )


def _sweep_tiles(sweep: Sweep) -> Iterator[Fact]:
    met = [row for row in sweep.rows if row.ok]
    detail = f"{len(met):,} as expected, {sweep.failed:,} with an error"
    yield Fact("Sweep", count(len(sweep.rows), "point"), detail, "plain" if met else "bad")
    if served := [row for row in met if row.output_tokens_per_s]:
        best = max(served, key=lambda row: row.output_tokens_per_s or 0)
        rate = f"{quantity(best.output_tokens_per_s or 0)} output tokens/s"
        yield Fact("Highest throughput", rate, settings(best))
    elif timed := [row for row in met if row.step_time_s is not None]:
        best = min(timed, key=lambda row: row.step_time_s or 0)
        yield Fact("Shortest step", format_seconds(best.step_time_s or 0), settings(best))
        best = max(timed, key=lambda row: row.samples_per_s or 0)
        rate = f"{quantity(best.samples_per_s or 0)} samples/s"
        yield Fact("Highest throughput", rate, settings(best))


def _curves(sweep: Sweep) -> charts.Chart:
    choice = {heading(key): charts.points(sweep_plot(sweep, key)) for key in metrics_of(sweep)}
    return {"choice": choice, "chosen": next(iter(choice))}


def _points(sweep: Sweep) -> PageSection:
    figures = ("step_time_s", "step_time_range_s", *METRICS)
    rows = (
        {key: setting(value) for key, value in row.point.items()}
        | {key: getattr(row, key) for key in (*figures, "fits", "parity", "cause", "ok", "error")}
        for row in sweep.rows[:_MOST_ROWS]
    )
    caption = f"The first {_MOST_ROWS:,}." if sweep.rows[_MOST_ROWS:] else ""
    return PageSection("Points", caption, tables=[tables.tabulate(rows)], in_notebook=True)
