"""What users stored with an earlier version opens whole."""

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


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
def test_a_sweep_is_computed_again_and_the_old_file_kept(tmp_path, name):
    path = Path(shutil.copy(STORED / name, tmp_path))
    grid = {"parallel.pipeline": [1, 2, 3], "training.recompute": ["none", "full"]}
    result = pipesim.sweep(STORED / "scenario.yaml", grid, output=path)
    assert result.resumed == 0
    assert result.rows == pipesim.sweep(STORED / "scenario.yaml", grid).rows
    assert path.with_stem("rows.old").read_bytes() == (STORED / name).read_bytes()
    assert pipesim.sweep(STORED / "scenario.yaml", grid, output=path).resumed == 6


def test_a_snapshot_has_its_weights_and_gradients():
    dump = Dump(STORED / "snapshot.safetensors")
    assert dump.read("weight", "weight").tolist() == [[0, 1, 2], [3, 4, 5]]
    assert dump.read("weight", "bias").tolist() == [0.5, -0.5]
    assert dump.read("grad", "weight").tolist() == [[1, 2, 3]] * 2
    assert dump.read("grad", "bias").tolist() == [1, 1]
