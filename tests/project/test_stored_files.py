"""What users stored with an earlier version opens whole."""

import csv
import json
import shutil
from pathlib import Path

import pytest

import pipesim
from pipesim.hardware.device import find_device
from pipesim.hardware.kernels import kernel_s
from pipesim.ops.base import Kernel
from pipesim.parity.real.dumps import Dump
from pipesim.scenario.document import Document

STORED = Path(__file__).with_name("stored") / "0.1.0"


def leaves(node, key=()):
    if not isinstance(node, dict):
        return {key: node}
    return {k: v for name, child in node.items() for k, v in leaves(child, (*key, name)).items()}


def test_a_scenario_runs():
    result = pipesim.run(STORED / "scenario.yaml")
    assert result.ok
    assert result.scenario.hardware.link.bandwidth == 300e9
    assert (result.estimate.parameters, result.estimate.job.replicas) == (112_928, 2)


@pytest.mark.parametrize("path", sorted(STORED.glob("plan*")), ids=lambda path: path.stem)
def test_a_saved_plan_runs_with_every_key_that_it_states(path):
    result = pipesim.run(path)
    assert result.estimate.step_time_s > 0
    assert result.ok
    stated = leaves(Document.read(path).parse())
    assert stated.items() <= leaves(result.scenario.stated()).items()


def share_of_peak(device, width=128):
    long = Kernel("attention", 1e18, 0, "bf16", (64, 64, 2**20, width))
    return long.flops / kernel_s(long, device) / device.peak_flops("bf16")


@pytest.mark.parametrize("preset", ["v100", "a100-80gb", "h100-sxm", "b200", "tpu-v5p"])
@pytest.mark.parametrize(
    "stated",
    [
        {"attention_efficiency": 0.6},
        {"attention_softmax": 20},
        {"attention_efficiency": 1, "attention_softmax": 0},
    ],
)
def test_attentions_constants_mean_what_they_did(preset, stated):
    device = find_device({"preset": preset, "tuning": stated}, "")
    efficiency, extra = ({"attention_efficiency": 1, "attention_softmax": 59.9} | stated).values()
    for width in (64, 128):
        expected = efficiency * width / (width + extra)
        assert share_of_peak(device, width) == pytest.approx(expected, rel=0.002)


def test_a_device_file_keeps_every_constant():
    path = STORED / "device.yaml"
    stated = leaves(Document.read(path).parse())
    del stated["preset",]
    device = find_device(str(path), "")
    # These two now have another form.
    softmax, efficiency = (
        stated.pop(("tuning", f"attention_{x}")) for x in ("softmax", "efficiency")
    )
    assert share_of_peak(device) == pytest.approx(efficiency * 128 / (128 + softmax), rel=0.01)
    kept = leaves(device.model_dump())
    assert {key: kept[key] for key in stated} == stated
    scenario = pipesim.load(STORED / "scenario.yaml", {"hardware.device": "device.yaml"})
    assert pipesim.estimate(scenario).fits


def test_a_calibrated_cpu_gives_the_time_that_it_gave():
    sizes = {"family": "llama", "layers": 8, "hidden": 2048, "heads": 16, "vocab": 32000}
    scenario = {
        "model": {"transformer": sizes | {"ffn": 8192}, "dtype": "bf16"},
        "batch": {"micro_batch_size": 2, "batches_per_step": 8, "seq": 2048},
        "hardware": {"device": str(STORED / "cpu.yaml")},
        "parallel": {"pipeline": 2},
        "training": {"optimizer": "adamw"},
    }
    assert pipesim.estimate(scenario).step_time_s == pytest.approx(1520.24, rel=0.01)


def stored_rows(path):
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_text().splitlines()]
    return list(csv.DictReader(path.read_text().splitlines()))


GRID = {"parallel.pipeline": [1, 2, 3], "training.recompute": ["none", "full"]}


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
def test_a_sweep_opens_whole_and_resumes(tmp_path, name):
    path = Path(shutil.copy(STORED / name, tmp_path))
    before, wider = stored_rows(path), GRID | {"parallel.pipeline": [1, 2, 3, 4]}
    for resumed in (6, 8):
        result = pipesim.sweep(STORED / "scenario.yaml", wider, output=path)
        assert result.resumed == resumed
        assert "6 rows" in result.warnings[0]
        after = stored_rows(path)
        assert all(old.items() <= new.items() for old, new in zip(before, after[:6], strict=True))
        assert [bool(row.step_time_range_s) for row in result.rows] == [False] * 6 + [True] * 2
    assert list(tmp_path.iterdir()) == [path]


def test_a_stored_sweep_of_another_scenario_does_not_resume(tmp_path):
    path = Path(shutil.copy(STORED / "rows.csv", tmp_path))
    other = pipesim.load(STORED / "scenario.yaml", {"hardware.device": "a100-40gb"})
    assert pipesim.sweep(other, GRID, output=path).resumed == 0
    assert len(stored_rows(path.with_stem("rows.old"))) == 6


def test_a_snapshot_has_its_weights_and_gradients():
    dump = Dump(STORED / "snapshot.safetensors")
    assert dump.read("weight", "weight").tolist() == [[0, 1, 2], [3, 4, 5]]
    assert dump.read("weight", "bias").tolist() == [0.5, -0.5]
    assert dump.read("grad", "weight").tolist() == [[1, 2, 3]] * 2
    assert dump.read("grad", "bias").tolist() == [1, 1]
