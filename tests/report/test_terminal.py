import json
import os
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner
from scenario_kit import tiny_lm, unit_costs, with_keys

import pipesim
from pipesim.cli import main
from pipesim.report.bottleneck import bottleneck
from pipesim.report.spans import Spans
from pipesim.report.terminal.strip import strip
from pipesim.report.text import layer_ranges


@pytest.fixture
def as_file(tmp_path):
    def write(scenario):
        (tmp_path / "s.json").write_text(json.dumps(scenario))
        return str(tmp_path / "s.json")

    return write


def shown(*arguments):
    return CliRunner().invoke(main, arguments, env={"COLUMNS": "80"}, catch_exceptions=False)


def test_the_strip_draws_the_schedule():
    spans = Spans.of(pipesim.estimate(unit_costs(2, 3)))
    _, first, second, legend, _ = (line.plain for line in strip(spans, 13 + 24))
    assert first.split()[1] == "FFff....BBBBFFbbbb..BBBB"
    assert second.split()[1] == "..FFBBBBffbbbbFFBBBB...."
    assert legend.startswith("F forward  B backward  . idle")


def test_64_devices_get_a_row_each(as_file):
    lines = shown(
        "estimate", as_file(unit_costs(64, 128, "zb-h1")), "--verbose"
    ).stdout.splitlines()
    rows = [line for line in lines if re.fullmatch(r" +\d+ \S+ +\d+%", line)]
    assert [int(row.split()[0]) for row in rows] == list(range(64))
    assert max(map(len, lines)) <= 80


def test_a_step_that_takes_no_time_is_shown(as_file):
    result = shown("run", as_file(unit_costs(2, 2, model__costs={"forward": 0})))
    assert "Step time   0 s" in result.stdout


def test_an_overflow_is_explained(as_file):
    small = tiny_lm(hardware__device={"preset": "h100-sxm", "memory": "1 KiB"})
    output = " ".join(shown("estimate", as_file(small)).stdout.split())
    assert "DOES NOT FIT" in output
    assert "Devices 0 and 1 overflow." in output
    assert pipesim.estimate(small).overflow.finding in output


def test_names_stay_text_on_an_ascii_terminal(as_file, hostile_scenario):
    result = CliRunner(charset="ascii").invoke(main, ["run", "-v", as_file(hostile_scenario)])
    assert result.exit_code == 0
    assert "\x1b" not in result.stdout
    assert r"[bold]$x^$\x1b[2J" in result.stdout
    assert r"\xe9\u732b" in result.stdout


def test_a_closed_pipe_changes_neither_the_status_nor_the_files(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "pipesim", "run", "profiled_costs", "--trace", "t.json"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, cwd=tmp_path, text=True)
    os.close(writer)
    assert done.returncode == 0
    assert "Error" not in done.stderr
    assert (tmp_path / "t.json").exists()


def test_text_output_loads_no_plotting_library():
    program = (
        "import sys, pipesim.pytest_plugin; assert 'numpy' not in sys.modules\n"
        "from pipesim.cli import main\n"
        "try: main(['run', 'profiled_costs'])\n"
        "finally: print({'jinja2', 'matplotlib', 'plotly'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.endswith("set()\n"), done.stderr


LM = tiny_lm(
    model__transformer={"family": "gpt2", "layers": 8, "hidden": 2048, "heads": 16, "vocab": 32000},
    model__dtype="bf16",
    batch={"batches_per_step": 32, "seq": 2048},
    parallel__pipeline=4,
)


@pytest.mark.parametrize(
    ("scenario", "words", "remedy"),
    [
        (unit_costs(8, 8), "fills and drains", {"pipeline__schedule": "zb-h1"}),
        (LM, "Device 3 has the most work", {"pipeline__split": "balanced"}),
        (unit_costs(4, 8, model__costs__transfer=9), "Transfers", {"model__costs__transfer": 1}),
        (
            with_keys(LM, hardware__link="1 GB/s", batch={"batches_per_step": 2, "seq": 8}),
            "tied copies",
            {"pipeline__schedule": "zb-v"},
        ),
        (
            with_keys(LM, parallel={"data": 8}, hardware__link="1 GB/s"),
            "over 8 replicas",
            {"batch__batches_per_step": 64},
        ),
        (unit_costs(2, 200), "The passes themselves", {"model__costs__forward": 0.5}),
    ],
)
def test_the_bottleneck_is_named_and_its_remedy_helps(scenario, words, remedy):
    before = pipesim.estimate(scenario)
    assert words in bottleneck(Spans.of(before)).finding
    assert pipesim.estimate(with_keys(scenario, **remedy)).samples_per_s > before.samples_per_s


def test_layers_are_joined_into_ranges():
    assert layer_ranges(["embed", "block.0", "block.1", "block.2", "block.4"]) == [
        "embed",
        "block.0..2",
        "block.4",
    ]
    assert layer_ranges(list("abcdefg")) == ["a", "5 more", "g"]
