"""Records, figures, notebook cells and the files that commands write."""

import json
from html.parser import HTMLParser
from itertools import groupby
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner
from scenario_kit import tiny_lm, unit_costs

import pipesim
from pipesim.cli import main
from pipesim.cost.memory import MemoryCurve
from pipesim.report.html.diagram import stages_and_ties
from pipesim.report.spans import memory_steps
from pipesim.scenario.loading import bundled_scenarios


@pytest.fixture(scope="module")
def run():
    return pipesim.run(tiny_lm())


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_records_are_flat_and_agree_with_the_result(run):
    (summary,) = run.records("summary")
    assert (summary["step_time_s"], summary["verdict"]) == (run.estimate.step_time_s, "pass")
    assert run.records()[1]["idle.warm_up_s"] == run.estimate.devices[1].idle.warm_up_s
    actions = run.records("actions")
    assert sum(each["activity"] == "forward" for each in actions) == 2 * 4
    assert max(each["end_s"] for each in actions) == run.estimate.step_time_s
    assert len(run.records("transfers")) == 2 * 4
    for table in ("stages", "ties", "memory", "by_op", "critical_path", "checks", "expectations"):
        values = [value for row in run.records(table) for value in row.values()]
        assert values and not any(isinstance(value, dict) for value in values)
    with pytest.raises(pipesim.ScenarioError, match="Did you mean 'stages'"):
        run.records("stage")


def test_thinning_a_memory_curve_keeps_its_peak():
    held = np.random.default_rng(0).integers(1, 1000, 5000)
    held[1234] = 5000
    curve = MemoryCurve(np.linspace(0, 1, 5000), {"activations": held, "weights": 0 * held}, 1)
    times_s, by_kind = memory_steps(curve, 1.0, most=100)
    assert len(times_s) < 110 and list(by_kind) == ["activations"]
    assert times_s[by_kind["activations"].argmax()] == curve.times_s[1234]


def test_the_figures_draw_the_result(run):
    bars = run.figure(critical_path=True).axes[0].collections[0].get_paths()
    assert len(bars) == len(run.records("actions"))
    assert run.figure("memory", device=1).axes[0].get_title("left").startswith("scenario: device 1")
    (image,) = pipesim.estimate(unit_costs(16, 256)).figure().axes[0].images
    busy = (image.get_array().min(axis=2) < 0.6).mean()
    assert busy == pytest.approx(256 / (256 + 15), abs=0.01)


def test_a_figure_saves_with_names_as_text(tmp_path, hostile_scenario):
    pipesim.estimate(hostile_scenario).save_figure(tmp_path / "memory.svg", "memory")
    tags = {
        each.tag.rpartition("}")[2] for each in ElementTree.parse(tmp_path / "memory.svg").iter()
    }
    assert "path" in tags and not tags & {"script", "img"}


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (lambda run: run.save_figure("a.gif"), "End it in .png"),
        (lambda run: run.figure("memroy"), "Did you mean 'memory'"),
        (lambda run: run.figure(micro_batch=4), "numbered 0..3"),
        (lambda run: run.figure("memory", device=2), "numbered 0..1"),
        (lambda run: run.parity.figure(), "has no figure"),
        (lambda run: run.parity.save_trace("a.json"), "no timeline"),
        (lambda run: pipesim.estimate(unit_costs(2, 2)).figure("memory"), "no memory"),
    ],
)
def test_what_cannot_be_drawn_is_refused(run, ask, words):
    with pytest.raises(pipesim.ScenarioError, match=words):
        ask(run)


def test_a_cell_has_tables_and_a_picture_and_names_stay_text(hostile_scenario):
    page = Page(pipesim.run(hostile_scenario)._repr_html_())
    (image,) = (attributes for tag, attributes in page.tags if tag == "img")
    assert image["src"].startswith("data:image/png;base64,iVBORw0KGgo")
    assert {tag for tag, _ in page.tags} & {"table", "script", "b"} == {"table"}
    assert any(text.startswith("</script><img src=x") for text in page.texts)


def test_run_sets_several_scenarios_side_by_side(tmp_path):
    report, trace = tmp_path / "r.html", tmp_path / "t.json"
    options = ["--json", "--report", str(report), "--trace", str(trace)]
    result = CliRunner().invoke(main, ["run", "profiled_costs", "weight_sharing", *options])
    assert result.exit_code == 0
    names = [json.loads(line)["name"] for line in result.stdout.splitlines()]
    page = Page(report.read_text(encoding="utf-8"))
    assert {"Side by side", *names} <= set(page.texts) and page.texts.count("Timeline") == 2
    addresses = [each.get("src") or each.get("href") for _, each in page.tags]
    assert all(each.startswith(("#", "data:")) for each in addresses if each)
    assert json.loads(trace.read_text())["otherData"]["scenario"] == ", ".join(names)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["s.json", "--report", "absent/r.html"], "cannot write absent/r.html"),
        (["s.json", "--report", "."], "is a folder"),
        (["--report", "s.json", "weight_sharing"], "would replace s.json"),
        (["s.json", "--trace", "s.json"], "named twice"),
    ],
)
def test_a_bad_output_path_is_found_before_the_work(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.json").write_text(text := json.dumps(unit_costs(2, 2)))
    result = CliRunner().invoke(main, ["run", *arguments])
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == [text]


def test_a_sweep_is_drawn_across_its_numbers():
    grid = {"pipeline.schedule": ["gpipe", "zb-h1", "nonsense"], "batch.batches_per_step": [8, 4]}
    sweep = pipesim.sweep(unit_costs(4, 4, sweep=grid))
    curves = {line.get_label(): line.get_xydata().tolist() for line in sweep.figure().axes[0].lines}
    assert curves["pipeline.schedule=gpipe"] == [[4, 3 * (4 + 3)], [8, 3 * (8 + 3)]]
    assert len(curves) == 2
    assert sweep.records()[0]["point.pipeline.schedule"] == "gpipe"


def test_plans_are_drawn_and_listed():
    plans = pipesim.plan(tiny_lm(batch={"global_size": 4, "seq": 6}, hardware__count=2))
    assert [row["step_time_s"] for row in plans.records()] == [p.step_time_s for p in plans.plans]
    ranked = plans.figure().axes[0].lines[0]
    assert (ranked.get_label(), len(ranked.get_ydata())) == ("plans, by rank", len(plans.plans))


@pytest.mark.slow
def test_a_notebook_keeps_a_table_and_a_picture():
    import nbformat
    from nbclient import execute

    sources = ["import pipesim; run = pipesim.run('weight_sharing'); run", "run.figure('memory')"]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(each) for each in sources])
    kinds = [
        [set(output.data) - {"text/plain"} for output in cell.outputs]
        for cell in execute(notebook).cells
    ]
    assert kinds == [[{"text/html"}, {"image/png"}], [{"image/png"}]]


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(bundled_scenarios()) - {"gpt2_pretrained"}))
def test_every_bundled_scenario_can_be_shown(tmp_path, name):
    options = ["--report", str(tmp_path / "r.html"), "--trace", str(tmp_path / "t.json")]
    result = CliRunner().invoke(main, ["run", name, *options], catch_exceptions=False)
    if not pipesim.load(name).expect.deadlock:
        assert result.stdout.startswith("Parity")
        assert name in Page((tmp_path / "r.html").read_text(encoding="utf-8")).texts


def test_an_edge_that_skips_a_stage_passes_clear_of_its_box():
    edges = stages_and_ties(pipesim.estimate("recsys"))["data"][0]
    lines = [
        list(points)
        for is_gap, points in groupby(zip(edges["x"], edges["y"], strict=True), lambda p: None in p)
        if not is_gap
    ]
    skipping = [line for line in lines if line[-1][0] - line[0][0] > 1]
    assert skipping
    assert all(x != y for line in skipping for x, y in line[1:-1])  # boxes lie on the diagonal
