"""Traces of real gloo pipelines, made now."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import pipesim

pytestmark = pytest.mark.torch

LOOPED = {"blocks": [1, 1, 1, 2]}
CASES = {
    "gpipe": {"schedule": "ScheduleGPipe", "blocks": [1, 2], "stall_s": 0.3},
    "1f1b": {"schedule": "Schedule1F1B", "blocks": [1, 1], "slowdowns": [2, 1], "rounds": 2},
    "1f1b from the start": {"schedule": "Schedule1F1B", "blocks": [2, 2], "warm": False},
    "looped-bfs": {"schedule": "ScheduleLoopedBFS", **LOOPED},
    "interleaved-zb": {"schedule": "ScheduleInterleavedZeroBubble", **LOOPED},
    "zb-v": {"schedule": "ScheduleZBVZeroBubble", **LOOPED},
    "dualpipe-v": {"schedule": "ScheduleDualPipeV", **LOOPED},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, script = (
        tmp_path_factory.mktemp("traces"),
        Path(__file__).with_name("traced_pipeline.py"),
    )
    subprocess.run([sys.executable, script, folder, json.dumps(CASES)], check=True, timeout=300)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_a_real_pipelines_schedule_is_found(folder, name):
    imported, case = pipesim.import_job(folder / name), CASES[name]
    assert imported.scenario["pipeline"]["schedule"] == name.split()[0]
    assert imported.scenario["batch"].get("rounds") == case.get("rounds")
    # Times depend on the machine's load, so only the recorded traces are held to them.
    assert imported.scenario["model"]["costs"]["load"][0] >= 0.9 * case.get("stall_s", 0)
