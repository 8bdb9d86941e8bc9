"""Installing as a user would: into a clean environment, outside the checkout, with no extras."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
CLEAN = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """Runs a program of the new environment, in an empty folder."""
    folder = tmp_path_factory.mktemp(request.param)
    subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)

    def run(program, *arguments):
        command = [folder / "env" / "bin" / program, *arguments]
        return subprocess.run(command, cwd=folder, env=CLEAN, capture_output=True, text=True)

    source = (
        request.getfixturevalue("wheel") if request.param == "wheel" else f"git+{ROOT.as_uri()}"
    )
    installation = run("pip", "install", "-q", source)
    assert installation.returncode == 0, installation.stderr
    return folder, run


def test_the_wheel_has_every_module_data_file_and_scenario_once(wheel):
    packed = [name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("pipesim/")]
    written = [f"pipesim/{path.relative_to(ROOT)}" for path in ROOT.glob("scenarios/**/*.*")]
    own = (path for path in ROOT.glob("pipesim/**/*.*") if path.suffix != ".pyc")
    written += [str(path.relative_to(ROOT)) for path in own]
    assert sorted(packed) == sorted(written)


def test_the_fitting_code_is_not_in_the_wheel(wheel):
    assert not any("tools/" in name for name in zipfile.ZipFile(wheel).namelist())


def test_the_main_job_writes_a_report(installed):
    folder, run = installed
    process = run("pipesim", "run", "weight_sharing", "--report", "r.html")
    assert process.returncode == 0, process.stderr
    assert "word_embedding" in (folder / "r.html").read_text(encoding="utf-8")


def test_a_job_is_imported_planned_exported_and_calibrated_on(installed):
    folder, run = installed
    shutil.copytree(ROOT / "tests" / "importing", folder, dirs_exist_ok=True)
    commands = {
        "import jobs/deepspeed.sh --output job.yaml": "parameters",
        "plan job.yaml --improve --output better.yaml": "Wrote the best plan",
        "export better.yaml --to deepspeed": "import deepspeed",
        "export job.yaml --to megatron": "--num-layers 8",
        "import jobs/llama3.toml --devices 8 --output titan.yaml": "parameters",
        "export titan.yaml --to torchtitan": "[parallelism]",
        "import traces/1f1b_slow_rank": "slow rank",
        "import jobs/megatron.log --output run.yaml": "measured",
        "calibrate run.yaml --output ours.yaml": "ours.yaml",
        "estimate job.yaml --set hardware.device=ours.yaml": "Step time",
        "run serve_llama --set serving.requests=20 --report serving.html": "output tokens/s",
    }
    for command, words in commands.items():
        process = run("pipesim", *command.split())
        assert process.returncode == 0, (command, process.stderr)
        assert words in process.stdout + process.stderr, (command, process.stdout)


def test_each_missing_extra_says_how_to_install_it(installed):
    _, run = installed
    onnx = run(
        "pipesim",
        "estimate",
        "weight_sharing",
        "--set",
        "model={onnx: model.onnx}",
        "--set=pipeline={}",
    )
    dask = run("pipesim", "sweep", "profiled_costs", "--vary=seed=1,2", "--scheduler=127.0.0.1:1")
    torch = run("python", "-c", "import pipesim.torch")
    traced = run("pipesim", "estimate", "weight_sharing", "--module=model.py:build")
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for extra, process in (("onnx", onnx), ("dask", dask), ("torch", torch), ("torch", traced)):
        packages = " ".join(f'"{each}"' for each in extras[extra])
        assert f"pip install {packages}" in process.stderr
    assert onnx.returncode == dask.returncode == traced.returncode == 2
