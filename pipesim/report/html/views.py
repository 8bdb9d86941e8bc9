"""The views of one scenario's results."""

from collections.abc import Iterator
from dataclasses import replace
from io import StringIO

from ruamel.yaml import YAML

from pipesim.outcome import Run
from pipesim.parity.result import Parity
from pipesim.report import records, summary, tables
from pipesim.report.diagram import stages_and_ties
from pipesim.report.html import charts
from pipesim.report.html.view import PageSection, ResultView
from pipesim.report.spans import Spans, served_in
from pipesim.report.summary import Fact
from pipesim.report.text import heading, value_of
from pipesim.results import Result, plain
from pipesim.scenario import Scenario
from pipesim.simulation.estimate import Estimate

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


def remarks(result: Result) -> list[Fact]:
    return summary.notes(result) + _warnings(result)


def _warnings(result: Result) -> list[Fact]:
    return [Fact("Warning", warning, tone="doubtful") for warning in result.warnings]


def scenario_section(scenario: Scenario) -> PageSection:
    writer, text = YAML(typ="safe", pure=True), StringIO()
    writer.representer.sort_base_mapping_type_on_output = False
    writer.dump(plain(scenario), text)
    return PageSection("Scenario", "With its defaults filled in.", code=text.getvalue())


def estimate_view(estimate: Estimate) -> ResultView:
    if served := served_in(estimate):
        from pipesim.report.html.serving_view import served_view

        return served_view(served)
    spans, scenario = Spans.of(estimate), estimate.scenario
    return ResultView(
        title=scenario.name,
        subtitle=scenario.description or "",
        tiles=list(summary.headline(estimate)),
        facts=[*summary.advice(estimate), *summary.particulars(estimate), *remarks(estimate)],
        sections=[
            timeline_section(spans),
            *_estimate_sections(estimate),
            scenario_section(scenario),
        ],
        picture=estimate.figure,
    )


def timeline_section(
    spans: Spans, title: str = "Timeline", until_s: float | None = None
) -> PageSection:
    if len(spans) > MOST_SPANS:
        size = f"This step has {len(spans):,} actions, and a page holds {MOST_SPANS:,}."
        return PageSection(title, f"{size} Open its trace in Perfetto, or use fewer micro-batches.")
    caption = "Drag to zoom, double-click to zoom out, and click a pass to follow its micro-batch."
    if len(spans.estimate.stages) > spans.devices:
        caption += " A device's later stages are paler."
    return PageSection(title, caption, charts=lambda: [charts.timeline(spans, until_s)])


def _estimate_sections(estimate: Estimate) -> Iterator[PageSection]:
    if estimate.fits is not None:
        yield PageSection(
            "Memory",
            "What tensors take. The capacity leaves out what the runtime reserves.",
            charts=lambda: [charts.memory_over_time(estimate), charts.memory_peaks(estimate)],
        )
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
        tables=[tables.devices(estimate)],
        in_notebook=True,
    )
    if estimate.by_op:
        yield PageSection(
            "Time by operator",
            "For one micro-batch, summed over all stages, on one tensor-parallel rank.",
            charts=lambda: [charts.operators(estimate)],
            tables=[tables.operators(estimate)],
        )


def parity_view(parity: Parity) -> ResultView:
    scenario = parity.scenario
    return ResultView(
        title=scenario.name if scenario else "Tensors of a real run",
        subtitle=(scenario and scenario.description) or "",
        tiles=[summary.parity_verdict(parity)],
        facts=[*summary.diagnosis(parity), *_warnings(parity)],
        sections=[_checks(parity), *([scenario_section(scenario)] if scenario else [])],
    )


def _checks(parity: Parity) -> PageSection:
    return PageSection(
        "Parity",
        "Each phase's largest relative error against the reference, in the order of events.",
        facts=[*summary.losses(parity), *summary.unexercised(parity), *summary.notes(parity)],
        tables=[tables.checks(parity), tables.strength(parity)],
        in_notebook=True,
    )


def run_view(run: Run) -> ResultView:
    """The estimate's view, under the verdicts. A failed parity comes before all else."""
    view = estimate_view(run.estimate)
    closing = [PageSection("Expectations", tables=[tables.expectations(run)]), view.sections.pop()]
    if (parity := run.parity) is not None:
        view.tiles.insert(0, summary.parity_verdict(parity))
        view.facts = list(
            dict.fromkeys([*summary.diagnosis(parity), *view.facts, *_warnings(parity)])
        )
        if parity.verdict == "pass":
            view.sections.append(replace(_checks(parity), in_notebook=False))
        else:
            view.sections.insert(0, _checks(parity))
    view.tiles.insert(0, summary.outcome(run))
    view.sections += closing
    return view
