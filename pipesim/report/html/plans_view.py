"""The view of a search for plans."""

from collections.abc import Iterator
from dataclasses import replace

from pipesim.report import serving, summary, tables
from pipesim.report.html import charts
from pipesim.report.html.common import as_stated, remarks
from pipesim.report.html.view import Card, PageSection, ResultView
from pipesim.report.html.views import sections_of
from pipesim.report.plots import named_plans, plans_plot
from pipesim.report.summary import Fact, Tone
from pipesim.report.text import value_of
from pipesim.scenario.units import format_seconds
from pipesim.search.results import Plan, Plans

_MOST_COLUMNS = 7
_FIGURES = (
    "step_time_s",
    "step_time_range_s",
    "speedup",
    "mfu",
    "peak_memory_bytes",
    "headroom_bytes",
)
_CHOICES = (
    *("pipeline", "tensor", "data", "context", "expert", "expert_tensor", "zero", "shard"),
    *("sequence", "micro_batch_size", "batches_per_step", "recompute", "schedule", "chunks"),
)


def plans_view(result: Plans) -> ResultView:
    """The plans, and then the best of them, or the leanest, as its own estimate would show it."""
    best = result.best_or_closest
    which = "best plan" if result.plans else "leanest layout"
    details = [
        replace(section, title=f"{section.title} of the {which}", in_notebook=False)
        for section in sections_of(best.estimate)
    ]
    verdicts = [] if result.parity is None else summary.answers(result.parity)
    return ResultView(
        title=result.scenario.name,
        subtitle=result.scenario.description or "",
        tiles=[*_gain(result), *verdicts, *summary.answers(best.estimate)],
        expect=summary.expect_line(result),
        facts=[*_search_facts(result, best), *remarks(result)],
        sections=[_cards_section(result), _comparison_section(result), *details],
        picture=result.figure,
    )


def _gain(result: Plans) -> Iterator[Fact]:
    if result.shortfall:
        yield summary.shortfall(result.shortfall)._replace(label="Best plan")
    elif speedup := result.plans[0].speedup:
        against = "your layout" if result.improves else "the best even 1F1B"
        yield Fact("Best plan", f"{speedup:.2f}x", f"the speed of {against}", "good")


def _search_facts(result: Plans, best: Plan) -> Iterator[Fact]:
    if result.parity is not None and result.parity.verdict != "pass":
        yield from summary.diagnosis(result.parity)
    if best.estimate.overflow:
        yield Fact("Overflow", best.estimate.overflow.finding)
    yield from summary.rates(best.estimate)
    yield Fact("Layout", summary.layout(best.estimate))
    if best.split and best.split[1:]:
        yield Fact("Split", str(best.split), "blocks in each stage")
    yield summary.search_effort(result)


def _cards_section(result: Plans) -> PageSection:
    """What was to be beaten stands beside the best."""
    named = list(named_plans(result).items())
    if result.baseline:
        named.insert(1, named.pop())
    best = result.plans[0] if result.plans else None
    return PageSection(
        "Plans",
        "A bar gives the blocks in each stage. Save a plan's scenario to run or export it.",
        cards=lambda: [_card(name, plan, plan is best) for name, plan in named],
    )


def _card(name: str, plan: Plan, is_best: bool) -> Card:
    title = f"Plan {name}" if name.isdigit() else name[0].upper() + name[1:]
    title += f": {summary.answers(plan.estimate)[0].value}"
    if plan.speedup and name.isdigit():
        title += f", {plan.speedup:.2f}x"
    tone: Tone = "bad" if plan.fits is False else "good" if is_best else "plain"
    code = as_stated(plan.scenario, plan.requires)
    return Card(title, plan.split or (), list(_card_facts(plan)), code, tone)


def _card_facts(plan: Plan) -> Iterator[Fact]:
    yield Fact("Layout", summary.layout(plan.estimate))
    if plan.fits is not None:
        yield summary.memory(plan.estimate)
    for requirement in plan.requires:
        yield Fact("Requires", requirement, tone="doubtful")
    for gain in plan.gains:
        verb = "Saves" if gain.saved_s >= 0 else "Costs"
        yield Fact(f"{verb} {format_seconds(abs(gain.saved_s))}", gain.change)


def _comparison_section(result: Plans) -> PageSection:
    named = named_plans(result)
    table = tables.tabulate({"plan": name} | _row(plan) for name, plan in named.items())
    if len(named) <= _MOST_COLUMNS:  # its cells may wrap, so that it fits a narrow page
        table = tables.transposed(table)._replace(is_numeric=[False] * (len(named) + 1))
    return PageSection(
        "Throughput against latency" if result.scenario.serving else "Step time against memory",
        charts.OPEN_MARKS if any(plan.fits is False for plan in named.values()) else "",
        charts=lambda: [charts.points(plans_plot(result))],
        tables=[table],
        in_notebook=True,
    )


def _row(plan: Plan) -> dict[str, object]:
    split = {"blocks_in_stages": plan.split and value_of("split", plan.split)}
    if plan.serving:
        return serving.plan_row(plan) | split
    figures, choices = ({key: getattr(plan, key) for key in keys} for keys in (_FIGURES, _CHOICES))
    unused = {key: None for key in ("context", "expert", "expert_tensor") if choices[key] == 1}
    return figures | split | choices | unused
