"""An interrupt, a full disk, a closed pipe or an unreachable hub spoils nothing."""

import os
import resource
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from pipesim.files import replacing

PIPESIM = [sys.executable, "-m", "pipesim"]


def call(*arguments, **options):
    options = {"stdout": subprocess.PIPE} | options
    process = subprocess.run([*PIPESIM, *arguments], stderr=subprocess.PIPE, text=True, **options)
    assert "Traceback" not in process.stderr
    assert "Exception ignored" not in process.stderr
    return process


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "report.html"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_a_private_file_stays_private_whatever_its_name(tmp_path):
    (path := tmp_path / ("a" * 250 + ".json")).touch(0o600)
    with replacing(path) as scratch:
        scratch.write_text("new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o600)


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_prints_no_traceback_and_writes_nothing(tmp_path):
    files = ["profiled_costs", *["pytorch_tie_trap"] * 50]
    command = [*PIPESIM, "run", *files, "--json", "--trace", tmp_path / "trace.json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.communicate()[1].strip() == b"interrupted"
    assert process.returncode == 130
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "profiled_costs", "--trace"],
        pytest.param(["run", "profiled_costs", "--report"], marks=pytest.mark.slow),
        pytest.param(["export", "gpt3_175b", "--to", "torch", "-o"], marks=pytest.mark.slow),
    ],
)
def test_a_disk_that_fills_up_leaves_the_old_file(tmp_path, arguments):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    path = tmp_path / ("old.html" if "--report" in arguments else "old.json")
    path.write_text("old")
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    process = call(*arguments, path, preexec_fn=limit_file_size, env=environment)
    assert process.returncode == 2
    assert f"cannot write {path}" in process.stderr
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("options", [[], pytest.param(["--json"], marks=pytest.mark.slow)])
def test_a_closed_pipe_ends_quietly(options):
    reader, writer = os.pipe()
    os.close(reader)
    assert call("estimate", "profiled_costs", *options, stdout=writer).stderr == ""
    os.close(writer)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_standard_output_on_a_full_disk_is_reported():
    with Path("/dev/full").open("w") as full:
        process = call("estimate", "profiled_costs", stdout=full)
    assert process.returncode == 2
    assert "No space left" in process.stderr


def test_an_unreachable_hub_is_named_and_not_tried_again(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = f"http://127.0.0.1:{closed.getsockname()[1]}"
        environment = os.environ | {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        process = call("estimate", "gpt2_pretrained", env=environment)
    assert process.returncode == 2
    assert "gpt2_pretrained.yaml:2: model.huggingface: cannot get config.json" in process.stderr
    assert "Retrying" not in process.stderr
