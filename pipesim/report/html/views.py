"""The views of one scenario's results."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from pipesim import api
from pipesim.errors import DeadlockError
from pipesim.importing.api import ImportedJob
from pipesim.outcome import Run
from pipesim.report import records, summary, tables
from pipesim.report.failure import Failure
from pipesim.report.html import charts, memory_charts
from pipesim.report.html.common import (
    details_section,
    findings,
    operators_section,
    remarks,
    scenario_section,
    warnings,
)
from pipesim.report.html.diagram import stages_and_ties
from pipesim.report.html.parity_view import checks_section
from pipesim.report.html.view import PageSection, ResultView, marked
from pipesim.report.spans import Spans, overflows_of, served_in
from pipesim.report.summary import Fact
from pipesim.report.text import heading, value_of
from pipesim.results import Result
from pipesim.simulation.estimate import Estimate
from pipesim.simulation.overflow import Overflow

MOST_SPANS = 1_000_000
"""Past so many, a page would be too large for a browser."""


def plain_view(result: Result) -> ResultView:
    """Of a result that has no view of its own: its values and its tables, as they are named."""
    view = ResultView(title=type(result).__name__)
    for key, value in records.summary(result).items():
        label = heading(key).capitalize()
        if isinstance(value, str) and "\n" in value:
            view.sections.append(PageSection(label, code=value, in_notebook=True))
        elif value is not None and key != "pipesim_version":
            view.facts.append(Fact(label, value_of(key, value)))
    for name, rows in records.tables_of(result).items():
        if name != "summary":
            table = tables.tabulate(rows())
            view.sections.append(PageSection(heading(name), tables=[table], in_notebook=True))
    view.facts += remarks(result)
    return view


def estimate_view(estimate: Estimate) -> ResultView:
    scenario, served = estimate.scenario, served_in(estimate)
    return ResultView(
        title=scenario.name,
        subtitle=scenario.description or "",
        tiles=summary.answers(estimate),
        expect=summary.expect_line(estimate),
        facts=findings(estimate),
        sections=[*sections_of(estimate), scenario_section(scenario)],
        picture=None if served and not served.history else estimate.figure,
    )


def sections_of(estimate: Estimate) -> list[PageSection]:
    if served := served_in(estimate):
        from pipesim.report.html.serving_view import served_sections

        return [*served_sections(served), details_section(estimate)]
    return [*_step_sections(estimate), details_section(estimate)]


def timeline_section(
    spans: Spans,
    overflows: Sequence[Overflow] = (),
    title: str = "Timeline",
    until_s: float | None = None,
) -> PageSection:
    if len(spans) > MOST_SPANS:
        size = f"This step has {len(spans):,} actions, and a page holds {MOST_SPANS:,}."
        return PageSection(title, f"{size} Open its trace in Perfetto, or use fewer micro-batches.")
    caption = "Drag with a mouse or press + to zoom. Click a pass to follow its micro-batch."
    if len(spans.estimate.stages) > spans.devices:
        caption += " A device's later stages are fainter."
    return PageSection(title, caption, charts=lambda: [charts.timeline(spans, overflows, until_s)])


def _step_sections(estimate: Estimate) -> Iterator[PageSection]:
    """An overflow comes before the timeline."""
    overflows = overflows_of(estimate)
    opening = [timeline_section(Spans.of(estimate), overflows)]
    if estimate.fits is not None:
        opening.insert(0 if overflows else 1, _memory_section(estimate, overflows))
    yield from opening
    yield PageSection(
        "Stages and ties" if estimate.ties else "Stages",
        "Times and activations are for one micro-batch.",
        charts=lambda: [stages_and_ties(estimate)],
        tables=[tables.stages(estimate), tables.ties(estimate)],
    )
    yield PageSection(
        "Idle time by cause",
        "With a device's busy time, it adds up to the step.",
        charts=lambda: [charts.idle_time(estimate)],
        tables=[marked(tables.devices(estimate), [each.overflows for each in estimate.devices])],
        in_notebook=True,
    )
    if estimate.by_op:
        yield operators_section(estimate, "one micro-batch")


def _memory_section(estimate: Estimate, overflows: Sequence[Overflow]) -> PageSection:
    table = tables.tabulate(
        {
            "device": each.device,
            "runs_out_at_s": each.time_s,
            "needs_bytes": each.peak_bytes,
            "has_bytes": each.capacity_bytes,
            "over_by_bytes": each.peak_bytes - each.capacity_bytes,
        }
        for each in overflows
    )
    return PageSection(
        "Memory",
        "What tensors take. The capacity leaves out what the runtime reserves.",
        charts=lambda: [
            memory_charts.over_time(estimate, overflows),
            memory_charts.peaks(estimate),
        ],
        tables=[marked(table, [True] * len(overflows))],
    )


def run_view(run: Run) -> ResultView:
    """The estimate's view, with the parity check. One that did not pass comes before all else."""
    view = estimate_view(run.estimate)
    view.tiles, view.expect = summary.answers(run), summary.expect_line(run)
    if (parity := run.parity) is not None:
        view.facts = list(dict.fromkeys([*view.facts, *warnings(parity)]))
        if parity.verdict in ("pass", None):
            view.sections.insert(-2, replace(checks_section(parity), in_notebook=False))
        else:
            view.facts[:0] = summary.diagnosis(parity)
            view.sections.insert(0, checks_section(parity))
    if view.expect:
        table = marked(tables.expectations(run), [not each.holds for each in run.expectations])
        view.sections.insert(-2, PageSection("Expectations", tables=[table]))
    return view


def failure_view(failure: Failure) -> ResultView:
    error, scenario = failure.error, failure.scenario
    view = ResultView(
        title=failure.name,
        subtitle=(scenario and scenario.description) or "",
        tiles=[failure.answer()],
        expect=failure.expect_line(),
        facts=failure.advice(),
    )
    if isinstance(error, DeadlockError):
        caption = "Each waits for the next, and the last for the first."
        view.sections = [PageSection("Wait cycle", caption, cycle=error.cycle)]
    view.sections += [scenario_section(scenario)] if scenario else []
    return view


def imported_view(imported: ImportedJob) -> ResultView:
    """The imported scenario's estimate, and for traces, what they measured."""
    view = estimate_view(api.estimate(imported.scenario))
    if measured_s := imported.measured_step_time_s:
        times_s = {
            "Replayed": imported.replayed_step_time_s,
            "Predicted": imported.predicted_step_time_s,
        }
        view.tiles = (
            [Fact("Measured step", value_of("time_s", measured_s), "in the traces")]
            + [
                Fact(how, value_of("time_s", time_s), f"{time_s / measured_s - 1:+.1%} from that")
                for how, time_s in times_s.items()
                if time_s
            ]
            + [tile for tile in view.tiles[1:] if tile.tone != "plain"]
        )
        table = tables.tabulate(
            {"stage": index, "rank": imported.ranks[stage.device]}
            | asdict(stage)
            | {"device": None}
            for index, stage in enumerate(imported.stages)
        )
        measured = PageSection(
            "Measured stages", "For one micro-batch.", tables=[table], in_notebook=True
        )
        view.sections.insert(1, measured)
    view.facts = list(dict.fromkeys([*view.facts, *summary.left_out(imported), *remarks(imported)]))
    return view
