import json
from itertools import count
from pathlib import Path

import pytest
from click.testing import CliRunner
from pytest import approx
from scenario_kit import tiny_lm

import pipesim
from pipesim.calibration import measuring
from pipesim.calibration.kernel_fit import burst_times_s
from pipesim.calibration.timings import read_timings
from pipesim.cli import main
from pipesim.hardware.device import find_device

KERNELS = Path(__file__).parents[2] / "benchmarks" / "measurements" / "h100_kernels.csv"
HEADER = "op,dtype,shape,device_us\n"


def timings_of(device, path):
    """Every seventh of the H100's shapes, with the times that the model gives this device."""
    timings = read_timings(KERNELS)[::7]
    lines = ["op,dtype,shape,device_us,warm_up"]
    for each, time_s in zip(timings, burst_times_s(timings, device), strict=True):
        row = f"{each.op},{each.dtype},{' '.join(f'{k}={v}' for k, v in each.shape.items())}"
        lines += [f"{row},{1e8 * time_s},true"] * 2 + [f"{row},{1e6 * time_s},"]
    path.write_text("\n".join(lines))
    return path


def test_a_fit_recovers_planted_constants_and_leaves_out_warm_ups(tmp_path):
    planted = {"matmul_efficiency": 0.5, "memory_efficiency": 0.6, "kernel_s": 8e-6}
    csv = timings_of(find_device("h100-sxm", "").tuned(planted), tmp_path / "timings.csv")
    result = pipesim.calibrate(csv, tmp_path / "mine.yaml", preset="h100-sxm")
    device = find_device(str(tmp_path / "mine.yaml"), "")
    assert {name: getattr(device.tuning, name) for name in planted} == approx(planted, rel=0.02)
    assert result.mean_error < 0.01
    found = pipesim.estimate(tiny_lm(hardware__device=str(tmp_path / "mine.yaml")))
    assert "no whole step" in found.validation[0].statement


def test_the_command_picks_the_nearest_preset_and_keeps_an_earlier_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    csv = str(timings_of(find_device("v100", ""), tmp_path / "timings.csv"))
    first = CliRunner().invoke(main, ["calibrate", csv, "--json"])
    assert json.loads(first.stdout)["device"]["preset"] == "v100"
    written = Path("device.yaml").read_text()
    assert CliRunner().invoke(main, ["calibrate", csv]).exit_code == 2
    assert Path("device.yaml").read_text() == written
    assert "error after" in CliRunner().invoke(main, ["calibrate", csv, "-o", "b.yaml"]).stdout


def test_warm_up_calls_never_count():
    calls, now_s = count(), [0.0]

    def call():
        now_s[0] += 100.0 if next(calls) < measuring.WARM_UPS else 1.0

    assert measuring.times_s(call, measuring.NumpyBackend(), lambda: now_s[0]) == (1.0, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column 'op'"),
        (HEADER, "no timings"),
        (HEADER + "linaer,bf16,m=1 n=1 k=1,3", r"csv:2: unknown op.*'linear'"),
        (HEADER + "linear,int4,m=1 n=1 k=1,3", "unknown dtype"),
        (HEADER + "linear,bf16,m=1 n=0 k=1,3", "'m=64 n=64 k=64'"),
        (HEADER + "linear,bf16,m=1 n=1 k=1,nan", "not a positive number"),
        (HEADER + "linear,bf16", "is written like"),
    ],
)
def test_a_bad_csv_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(pipesim.ScenarioError, match=message):
        pipesim.calibrate(tmp_path / "bad.csv")


def test_by_op_lists_the_operators():
    output = CliRunner().invoke(main, ["estimate", "gpt3_175b", "--by-op"]).stdout
    assert "through all stages" in output
    assert "block.attention.core" in output


@pytest.mark.parametrize(
    "backend",
    [pytest.param("numpy", marks=pytest.mark.slow), pytest.param("torch", marks=pytest.mark.torch)],
)
def test_this_machine_can_be_calibrated(backend):
    result = pipesim.calibrate(backend=backend, threads=1)
    assert {"linear", "mul", "causal_attention_backward"} <= {each.op for each in result.errors}
    (validation,) = pipesim.estimate(tiny_lm(hardware__device=result.device)).validation
    assert "kernel timings" in validation.statement
