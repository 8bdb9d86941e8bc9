"""Programs that crash, hang or are interrupted. Most of these need no PyTorch."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

import pipesim
from pipesim.cli import main
from pipesim.recording import launcher

ROOT = Path(__file__).parents[2]
WITH_A_DAEMON = """
import os, pathlib, subprocess, sys, time
child = subprocess.Popen(["sleep", "99"], start_new_session=True)
pathlib.Path("pids.tmp").write_text(f"{os.getpid()} {child.pid}")
os.rename("pids.tmp", "pids")
print("waiting for the others")
"""
TRAINING = """
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.Tanh(), torch.nn.Linear(300, 4))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(4):
    model(torch.randn(8, 300)).square().mean().backward()
"""


@pytest.fixture(autouse=True)
def in_a_folder_that_stays_clean(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(scratch))
    monkeypatch.setattr(tempfile, "tempdir", None)
    yield
    assert not list(scratch.glob("pipesim*"))


def python(code):
    return [sys.executable, "-c", code]


def assert_all_have_ended():
    for pid in map(int, Path("pids").read_text().split()):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (python("print('hello')"), r"(?s)the reference .* never imported PyTorch.*\n  hello"),
        (python("raise KeyError('gone')"), r"(?s)crashed with exit status 1.*KeyError: 'gone'"),
        (python("import os; os.kill(os.getpid(), 9)"), "crashed with the signal.*printed nothing"),
        ("no-such-program", "cannot start the reference, 'no-such-program'"),
        ("SEED=1 python train.py", "env NAME=VALUE"),
        ("python 'train.py", "closing quotation"),
        ("", "has no command"),
    ],
)
def test_a_program_that_gives_nothing_to_compare(command, words):
    with pytest.raises(pipesim.ScenarioError, match=words):
        pipesim.check(command, reference=command)


def test_no_shell_sees_a_command():
    echo = shlex.join(python("import sys; print(sys.argv[1:])"))
    with pytest.raises(pipesim.ScenarioError, match=re.escape("['$HOME', '>', 'file']")):
        pipesim.check(echo, reference=f"{echo} $HOME > file")
    assert not Path("file").exists()


def test_a_program_that_hangs_is_ended_with_all_that_it_started():
    with pytest.raises(pipesim.ScenarioError, match=r"(?s)hangs.*waiting for the others"):
        pipesim.record(python(WITH_A_DAEMON + "time.sleep(99)"), "out", timeout_s=1.5)
    assert_all_have_ended()
    assert not Path("out").exists()


def test_a_daemon_does_not_outlive_its_program():
    with pytest.raises(pipesim.ScenarioError, match="never imported PyTorch"):
        pipesim.record(python(WITH_A_DAEMON), "out")
    assert_all_have_ended()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_nothing_behind(interruptible, number):
    program = shlex.join(python(WITH_A_DAEMON + "time.sleep(99)"))
    command = [sys.executable, "-m", "pipesim", "check", "--reference", program, "--", "true"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        while not Path("pids").exists() and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(number)
        assert process.wait(20) == 128 + number
    assert_all_have_ended()


def test_the_users_own_sitecustomize_still_runs(monkeypatch):
    Path("sitecustomize.py").write_text("GREETING = 'from my own'")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    with pytest.raises(pipesim.ScenarioError, match="\n  from my own"):
        pipesim.record(python("import sitecustomize; print(sitecustomize.GREETING)"), "out")


def test_bad_options_are_refused_before_anything_runs():
    Path("rank0.safetensors").write_text("mine")
    for arguments, words in [
        (["record", "--output", ".", "--", "true"], "already holds tensors"),
        (["record", "--output", "rank0.safetensors", "--", "true"], "cannot write"),
        (["check", "--steps", "0", "--reference", "true", "--", "true"], "at least 1"),
        (["check", "--timeout", "nan", "--reference", "true", "--", "true"], "above 0"),
    ]:
        done = CliRunner().invoke(main, arguments)
        assert (done.exit_code, words in done.stderr) == (2, True), done.stderr
    assert Path("rank0.safetensors").read_text() == "mine"


@pytest.mark.torch
def test_a_program_that_never_steps():
    with pytest.raises(pipesim.ScenarioError, match="ran a backward pass, but never called"):
        pipesim.record(python(TRAINING), "out")


@pytest.mark.torch
def test_an_idle_program_says_where_it_waits(monkeypatch):
    monkeypatch.setattr(launcher, "IDLE_TIMEOUT_S", 5)
    Path("waits.py").write_text(TRAINING + "import time; time.sleep(99)")
    with pytest.raises(pipesim.ScenarioError, match=r"Rank 0 is in <module>, at .*waits.py:8"):
        pipesim.record([sys.executable, "waits.py"], "out")


@pytest.mark.torch
def test_recording_changes_no_number_and_imports_nothing_of_pipesim():
    code = TRAINING + (
        "    optimizer.step()\n"
        "import hashlib, sys\n"
        "assert not {'pipesim', 'safetensors'} & set(sys.modules)\n"
        "state = b''.join(each.detach().numpy().tobytes() for each in model.parameters())\n"
        "digest = hashlib.sha1(state + bytes(torch.get_rng_state())).hexdigest()\n"
        "open(sys.argv[1], 'w').write(digest)"
    )
    subprocess.run([*python(code), "plain"], check=True)
    assert pipesim.record([*python(code), "recorded"], "out", steps=9).steps == 4
    assert Path("plain").read_text() == Path("recorded").read_text()


@pytest.mark.torch
@pytest.mark.parametrize(
    ("option", "status", "cause"), [([], 1, "tie-gradient-not-reduced"), (["--mend"], 0, None)]
)
def test_the_readmes_example(monkeypatch, option, status, cause):
    (line,) = re.findall(r"^\$ pipesim (check .*)$", (ROOT / "README.md").read_text(), re.MULTILINE)
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("PET_MASTER_PORT", str(free.getsockname()[1]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), os.pathsep)
    monkeypatch.chdir(ROOT)
    command, *arguments = shlex.split(line)
    done = CliRunner().invoke(main, [command, "--json", *arguments, *option])
    assert done.exit_code == status, done.output
    result = json.loads(done.stdout)
    assert result["cause"] == cause
    assert any("Dropout and torch.compile" in note for note in result["notes"])
