"""A framework is one file, and a schedule one entry, as docs/architecture.md says."""

import re
import sys
from pathlib import Path

import pytest
from scenario_kit import tiny_lm, unit_costs, with_keys

import pipesim
from pipesim import frameworks
from pipesim.schedule import catalogue
from pipesim.schedule.actions import Action, Kind, Schedule

ROOT = Path(__file__).parents[2]


def example_under(heading):
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    return re.search(rf"## {heading}\n.*?```py\n(.*?)```", page, re.DOTALL)[1]


@pytest.fixture
def toy_framework(tmp_path, monkeypatch):
    (tmp_path / "toy.py").write_text(example_under("Adding a framework"))
    monkeypatch.setattr(frameworks, "__path__", [*frameworks.__path__, str(tmp_path)])
    monkeypatch.setattr(frameworks.FRAMEWORKS, "imported", {})
    yield
    sys.modules.pop("pipesim.frameworks.toy", None)


@pytest.fixture
def toy_schedule(monkeypatch):
    names = {**vars(catalogue), "Action": Action, "Kind": Kind, "Schedule": Schedule}
    exec(example_under("Adding a schedule"), names)
    monkeypatch.setitem(catalogue.SCHEDULES, "serial", names["SERIAL"])


def test_one_file_is_a_framework_in_every_command(toy_framework):
    scenario = tiny_lm(runtime__framework="toy")
    assert pipesim.estimate(scenario).scenario.runtime.tie_gradient == "mean"
    parity = pipesim.verify(scenario)
    assert (parity.cause, parity.fix) == ("tie-gradient-averaged", "Pass --sum-ties.")

    refused = with_keys(scenario, pipeline__schedule="zb-v")
    assert pipesim.estimate(refused).warnings == [
        "Toy would refuse this: it has no zb-v schedule. Use one of: gpipe."
    ]
    with pytest.raises(pipesim.ScenarioError, match="no zb-v schedule"):
        pipesim.export(refused, "toy")

    (best,) = pipesim.plan(scenario, top=1, workers=1).plans
    assert best.schedule == "gpipe"
    assert "tied gradient" in best.requires[0]
    export = pipesim.export(best.scenario, "toy")
    assert export.text == "--stages 2 --micro-batches 4 --sum-ties True"


def test_one_entry_is_a_schedule_in_every_command(toy_schedule):
    assert pipesim.estimate(unit_costs(2, 4, "Serial")).step_time_s == 4 * 2 * 3
    scenario = tiny_lm(pipeline__schedule="serial", runtime__framework="pytorch")
    assert pipesim.verify(with_keys(scenario, runtime={})).verdict == "pass"
    assert pipesim.export(scenario, "torch-csv").text.startswith("0F0,0B0,0F1")
    megatron = with_keys(scenario, runtime__framework="megatron")
    assert "no serial schedule" in pipesim.estimate(megatron).warnings[0]

    # It is the slowest, so only a long list of plans reaches it.
    plans = pipesim.plan(unit_costs(2, 4) | {"pipeline": {}}, top=20, workers=1).plans
    assert plans[-1].schedule == "serial"


@pytest.mark.parametrize(
    ("names", "homes"),
    [
        (list(frameworks.FRAMEWORKS), ["frameworks"]),
        (list(catalogue.SCHEDULES), ["frameworks", "schedule/catalogue.py"]),
    ],
    ids=["frameworks", "schedules"],
)
def test_no_name_is_tested_for_outside_its_home(names, homes):
    package, name = ROOT / "pipesim", f'"({"|".join(names)})"'
    test = re.compile(rf"(framework|schedule|\.name)\b[^\n]*?(==|!=| in [(\[{{]) ?{name}")
    found = [
        f"{path.relative_to(package)}: {match[0]}"
        for path in package.rglob("*.py")
        if not any(path.is_relative_to(package / home) for home in homes)
        for match in test.finditer(path.read_text(encoding="utf-8"))
    ]
    assert found == []
