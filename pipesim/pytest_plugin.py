"""Scenario files as tests, and a fixture that asserts a scenario.

pytest loads this for every project where pipesim is installed, so the simulator is imported only
when a scenario runs.
"""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pipesim.errors import DeadlockError, ScenarioError

if TYPE_CHECKING:
    from pipesim.outcome import Run
    from pipesim.scenario.loading import Source


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(
        "pipesim_scenarios",
        "Patterns of the scenario files to run as tests.",
        type="args",
        default=["*.pipesim.yaml", "*.pipesim.yml"],
    )
    parser.getgroup("pipesim").addoption(
        "--pipesim", action="store_true", help="Run every YAML file as a pipesim scenario."
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "pipesim: a scenario file that runs as a test")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    config = parent.config
    patterns = ["*.yaml", "*.yml"] * config.getoption("pipesim") + config.getini(
        "pipesim_scenarios"
    )
    if any(file_path.match(pattern) for pattern in patterns):
        return ScenarioFile.from_parent(parent, path=file_path)
    return None


class ScenarioFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        item = ScenarioItem.from_parent(self, name="expect")
        item.add_marker("pipesim")
        yield item


class ScenarioItem(pytest.Item):
    def runtest(self) -> None:
        _assert_scenario(self.path)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"scenario {self.path.name}"


@pytest.fixture(scope="session")
def assert_scenario() -> Callable[..., "Run | None"]:
    """Call it with what `pipesim.load` takes. It fails the test unless every expectation holds,
    and gives the run, or None after a deadlock that was expected."""
    return _assert_scenario


def _assert_scenario(source: "Source", overrides: Mapping[str, Any] | None = None) -> "Run | None":
    from pipesim import api
    from pipesim.report.text import printable

    try:
        run = api.run(api.load(source, overrides))
    except (ScenarioError, DeadlockError) as error:
        if isinstance(error, DeadlockError) and error.expected:
            return None
        failure = str(error)
    else:
        if run.ok:
            return run
        failure = "\n".join(_reasons(run))
    pytest.fail(printable(failure), pytrace=False)


def _reasons(run: "Run") -> Iterator[str]:
    from pipesim.report import summary

    yield from (summary.unmet(each) for each in run.expectations if not each.holds)
    facts = [] if run.parity is None or run.parity else [*summary.diagnosis(run.parity)]
    facts += [*summary.answers(run.estimate), *summary.rates(run.estimate)]
    for fact in (*facts, *summary.advice(run.estimate)):
        yield f"{fact.label}: {fact.text}"
    yield from (f"Warning: {warning}" for warning in run.warnings)
