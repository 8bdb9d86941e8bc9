"""What the views of several kinds of result share."""

from collections.abc import Iterable
from typing import Any

from pipesim.importing.writing import scenario_text
from pipesim.report import summary, tables
from pipesim.report.html import charts
from pipesim.report.html.view import PageSection
from pipesim.report.summary import Fact
from pipesim.results import Result
from pipesim.scenario import Scenario
from pipesim.simulation.estimate import Estimate


def warnings(result: Result) -> list[Fact]:
    return [Fact("Warning", warning, tone="doubtful") for warning in result.warnings]


def remarks(result: Result) -> list[Fact]:
    return summary.notes(result) + warnings(result)


def findings(estimate: Estimate) -> list[Fact]:
    """What comes straight after the answers."""
    layout = Fact("Layout", summary.layout(estimate))
    rates, advice = list(summary.rates(estimate)), list(summary.advice(estimate))
    return [*(advice + rates if estimate.overflow else rates + advice), layout, *warnings(estimate)]


def details_section(estimate: Estimate) -> PageSection:
    facts = [*summary.details(estimate), *summary.notes(estimate)]
    return PageSection("Details", facts=facts, in_notebook=True)


def operators_section(estimate: Estimate, batch: str) -> PageSection:
    return PageSection(
        "Time by operator",
        f"For {batch}, summed over all stages, on one tensor-parallel rank.",
        charts=lambda: [charts.operators(estimate)],
        tables=[tables.operators(estimate)],
    )


def scenario_section(scenario: Scenario) -> PageSection:
    code = scenario_text(scenario.shown(), (), {})
    return PageSection("Scenario", "With its defaults filled in.", code=code)


def as_stated(scenario: Scenario, comments: Iterable[str]) -> str:
    """As a file to run."""
    stated: dict[str, Any] = scenario.stated()
    if stated["model"].pop("module", None) is not None:
        comments = ["Run it with --module.", *comments]
    return scenario_text(stated, comments, {})
