import csv
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner
from scenario_kit import tiny_lm, unit_costs

import pipesim
from pipesim import ScenarioError
from pipesim.cli import main
from pipesim.search.sweep.grid import parse_axes

GRID = {"parallel.pipeline": [1, 2, 0], "batch.batches_per_step": [2, 4]}


def read_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


def test_each_point_has_its_closed_form_or_its_reason():
    result = pipesim.sweep(unit_costs(2, 4), GRID)
    assert [list(row.point.values()) for row in result.rows] == [
        [devices, batches] for devices in (1, 2, 0) for batches in (2, 4)
    ]
    assert [row.step_time_s for row in result.rows] == [6, 12, 9, 15, None, None]
    assert result.failed == 2
    assert result.rows[-1].error.startswith("parallel.pipeline: found 0")


def test_a_deadlock_is_a_row():
    stuck = [["0F0", "0B0", "0F1", "0B1"], ["1F0", "1F1", "1B0", "1B1"]]
    result = pipesim.sweep(unit_costs(2, 2), {"pipeline.schedule": [stuck, "gpipe"]})
    assert "deadlocks" in result.rows[0].error
    assert result.rows[1].ok


def test_vary_adds_to_the_sweep_block_and_wins_over_it():
    scenario = unit_costs(2, 4, sweep={"parallel.pipeline": [1, 2], "seed": [1, 2, 3]})
    assert pipesim.sweep(scenario, {"seed": [7]}).grid == {"parallel.pipeline": [1, 2], "seed": [7]}


def test_verify_adds_the_verdict():
    rows = pipesim.sweep(tiny_lm(), {"runtime.tie_gradient": ["sum", "none"]}, verify=True).rows
    assert [(row.parity, row.ok) for row in rows] == [("pass", True), ("fail", False)]


def test_paths_start_at_the_scenario_and_a_touched_file_is_resumed(tmp_path):
    device, file, output = (tmp_path / name for name in ("small.yaml", "s.json", "rows.csv"))
    device.write_text("{preset: h100-sxm, memory: 1 kB}")
    file.write_text(json.dumps(tiny_lm(sweep={"hardware.device": ["small.yaml", "h100-sxm"]})))
    assert [row.fits for row in pipesim.sweep(file, output=output).rows] == [False, True]
    os.utime(device, (0, 0))
    assert pipesim.sweep(file, output=output).resumed == 2


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
def test_a_sweep_resumes_wherever_its_file_was_cut(tmp_path, name):
    path = tmp_path / name
    whole = pipesim.sweep(unit_costs(2, 4), GRID, output=path)
    content = path.read_bytes()
    for length in [*range(0, len(content), 61), len(content) - 1, len(content)]:
        path.write_bytes(content[:length])
        again = pipesim.sweep(unit_costs(2, 4), GRID, output=path)
        assert again.rows == whole.rows
        assert again.resumed == max(0, content[:length].count(b"\n") - name.endswith("csv"))
        assert path.read_bytes() == content
    assert list(tmp_path.iterdir()) == [path]


def test_rows_are_on_disk_when_a_sweep_is_interrupted(tmp_path):
    def interrupt(activity, done, total):
        if done == 2:
            raise KeyboardInterrupt

    path, ran = tmp_path / "rows.csv", []
    with pytest.raises(KeyboardInterrupt):
        pipesim.sweep(unit_costs(2, 4), GRID, output=path, progress=interrupt)
    assert len(read_rows(path)) == 2
    pipesim.sweep(unit_costs(2, 4), GRID, output=path, progress=lambda *call: ran.append(call[1]))
    assert ran == [3, 4, 5, 6]


def test_a_wider_grid_keeps_the_rows_it_has(tmp_path):
    path = tmp_path / "rows.jsonl"
    pipesim.sweep(unit_costs(2, 4), {"parallel.pipeline": [2, 4]}, output=path)
    result = pipesim.sweep(unit_costs(2, 4), {"parallel.pipeline": [1, 2, 3, 4]}, output=path)
    assert result.resumed == 2
    assert [row["step_time_s"] for row in read_rows(path)] == [12, 15, 18, 21]


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
@pytest.mark.parametrize("content", [b"my notes", b"a,b\n1,2\n", b"\xff\xfe", b'{"a": 1}'])
def test_a_file_that_holds_something_else_is_left_alone(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content)
    with pytest.raises(ScenarioError, match="something other than rows of this sweep"):
        pipesim.sweep(unit_costs(2, 4), GRID, output=path)
    assert path.read_bytes() == content


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", 'two\n=lines, "quoted"']
    path = tmp_path / "rows.csv"
    pipesim.sweep(unit_costs(2, 4), {"name": names}, output=path)
    cells = [row["name"] for row in read_rows(path)]
    assert len(cells) == len(names)
    assert all(cell[0] in "'\"" for cell in cells)
    assert pipesim.sweep(unit_costs(2, 4), {"name": names}, output=path).resumed == len(names)


def test_values_are_yaml_or_a_range():
    axes = parse_axes(["pipeline.split=even,[1,3]", "seed=1..3", "hardware.link=1 GB/s,2 GB/s"])
    assert [list(each) for each in axes.values()] == [
        ["even", [1, 3]],
        [1, 2, 3],
        ["1 GB/s", "2 GB/s"],
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "nothing to vary"),
        ("--vary seed", "not of the form"),
        ("--vary seed=", "needs a list"),
        ("--vary seed=1,1", "lists a value twice"),
        ("--vary seed=1 --vary seed=2", "varied twice"),
        ("--vary batch.sqe=1,2", "Did you mean 'seq'"),
        ("--vary seed=1..100000 --vary batch.seq=1..100000", "10,000,000,000 points"),
        ("--vary seed=1,2 --output rows.xlsx", "End it in .csv or .jsonl"),
        ("--vary seed=1,2 --output no/such/rows.csv", "cannot write"),
    ],
)
def test_bad_input(arguments, message):
    result = CliRunner().invoke(main, ["sweep", "profiled_costs", *arguments.split()])
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_the_command_prints_a_table_or_json():
    arguments = ["sweep", "profiled_costs", "--vary", "pipeline.schedule=gpipe,nonsense"]
    shown = CliRunner().invoke(main, arguments)
    assert shown.exit_code == 0
    assert "1 of 2, 1 with an error" in shown.stdout
    assert "schedule=nonsense failed" in shown.stdout
    record = json.loads(CliRunner().invoke(main, [*arguments, "--json"]).stdout)
    assert [row["ok"] for row in record["rows"]] == [True, False]


def test_any_executor_gives_the_same_rows():
    with ThreadPoolExecutor(3) as executor:
        spread = pipesim.sweep(unit_costs(2, 4), GRID, workers=executor)
    assert spread == pipesim.sweep(unit_costs(2, 4), GRID, workers=1)


@pytest.mark.slow
def test_a_killed_command_resumes_without_loss_or_repeats(tmp_path):
    path = tmp_path / "rows.jsonl"
    command = [sys.executable, "-m", "pipesim", "sweep", "profiled_costs", "--json"]
    command += ["--vary", "seed=1..600", "--output", path, "--workers", "2"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as first:
        while first.poll() is None and not (path.exists() and path.stat().st_size > 5000):
            time.sleep(0.01)
        first.kill()
    kept = path.read_bytes().count(b"\n")
    assert 0 < kept < 600
    assert json.loads(subprocess.check_output(command))["resumed"] == kept
    assert [row["index"] for row in read_rows(path)] == list(range(600))


def test_a_sweep_resumes_from_a_character_cut_short(tmp_path):
    path, grid = tmp_path / "rows.csv", {"name": ["é", "模型"]}
    pipesim.sweep("profiled_costs", grid, output=path)
    whole = path.read_bytes()
    path.write_bytes(whole[: whole.index("模".encode()) + 1])
    assert pipesim.sweep("profiled_costs", grid, output=path).resumed == 1
    assert path.read_bytes() == whole
