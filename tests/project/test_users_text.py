"""Text from a job's files stays text, through every command from `import` to `export`."""

import ast
import csv
import shlex
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner

import pipesim
from pipesim.cli import main

JOBS = Path(__file__).parents[1] / "importing" / "jobs"
TEXT = '=1+[bold]<img src=x>\x1b[2J$(touch x)`y`"""\'\nseed: 7 #é'
LAYOUT = "torchrun --nproc_per_node 2 pretrain_gpt.py --pipeline-model-parallel-size 2"
LLAMA = (
    " --num-layers 4 --hidden-size 256 --num-attention-heads 4 --vocab-size 1024 --seq-length 64"
    " --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear --bf16"
    " --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0"
    " --micro-batch-size 1 --global-batch-size 8"
)


def run(*arguments, status=0):
    """What a terminal would get."""
    shown = CliRunner().invoke(main, [*map(str, arguments)], color=True, catch_exceptions=False)
    assert shown.exit_code == status, shown.output
    assert "\x1b[2J" not in shown.output
    return shown.output


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The text is in a script, in its name, and in the scenario's name."""
    script = tmp_path_factory.mktemp("text") / f"{TEXT}.sh"
    script.write_text(f"source {shlex.quote(TEXT)}\n{LAYOUT}{LLAMA}", encoding="utf-8")
    assert "[bold]<img" in run("import", script, "--output", script.with_suffix(".yaml"))
    return script.with_suffix(".yaml")


@pytest.mark.slow
def test_a_scenario_and_its_plan_gain_no_key(job, tmp_path):
    assert "seed: 7" in job.read_text(encoding="utf-8")
    run("plan", job, "--improve", "--top=1", "--output", plan := tmp_path / f"{TEXT}.yaml")
    assert pipesim.load(job).seed == pipesim.load(plan).seed == 0


@pytest.mark.parametrize(
    ("to", "parse"),
    [
        ("megatron", lambda text: shlex.split(text, comments=True)),
        ("torchtitan", tomllib.loads),
        ("torch", lambda text: ast.dump(ast.parse(text))),
        ("deepspeed", lambda text: ast.dump(ast.parse(text))),
    ],
)
def test_an_export_is_that_of_a_plain_job(job, tmp_path, to, parse):
    (tmp_path / "plain.sh").write_text(LAYOUT + LLAMA)
    plain = pipesim.export(pipesim.import_job(tmp_path / "plain.sh").scenario | {"runtime": {}}, to)
    run("export", job, "--set=runtime={}", "--to", to, "--output", tmp_path / "export")
    assert parse((tmp_path / "export").read_text(encoding="utf-8")) == parse(plain.text)


def test_a_report_and_a_csv_hold_it_as_text(job, tmp_path):
    run("estimate", job, "--report", report := tmp_path / f"{TEXT}.html")
    page = report.read_text(encoding="utf-8")
    assert "&lt;img src=x&gt;" in page
    assert "<img src=x>" not in page
    pipesim.sweep(job, {"name": [TEXT]}, output=tmp_path / "rows.csv")
    with (tmp_path / "rows.csv").open(encoding="utf-8-sig", newline="") as file:
        [row] = csv.DictReader(file)
    assert "<img" in row["name"]
    assert not any(cell.startswith("=") for cell in row.values())


@pytest.mark.slow
def test_a_log_calibrates_and_is_refused_in_plain_text(tmp_path):
    log = (JOBS / "megatron.log").read_text()
    (path := tmp_path / f"{TEXT}.log").write_text(log)
    run("import", path, "--output", measured := path.with_suffix(".yaml"))
    run("calibrate", measured, "--output", device := tmp_path / f"{TEXT}.device.yaml")
    found = pipesim.estimate(pipesim.load(measured, {"hardware.device": str(device)}))
    assert found.step_time_s == pytest.approx(0.21, rel=0.01)
    path.write_text(log.replace(" 256", f" {TEXT}"), encoding="utf-8")
    assert "[bold]<img" in run("import", path, status=2)
