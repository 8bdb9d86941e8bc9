"""An estimate claims an error only from like runs that were left out of the fit."""

import pytest
from scenario_kit import with_keys

import pipesim
from pipesim.hardware.device import PRESETS
from pipesim.hardware.tuning import fitted

SIZES = {"family": "llama", "layers": 12, "hidden": 8192, "heads": 64}
MEASURED_KIND = {
    "model": {"transformer": SIZES, "dtype": "bf16"},
    "batch": {"batches_per_step": 8, "seq": 4096},
    "hardware": {"device": "b200"},
    "parallel": {"pipeline": 2, "data": 4, "zero": 1},
    "training": {"optimizer": "adamw"},
    "runtime": {"framework": "megatron"},
}


def validation(**keys):
    scenario = with_keys(MEASURED_KIND, **keys)
    return pipesim.estimate({key: value for key, value in scenario.items() if value}).validation[0]


def test_the_error_is_the_left_out_one():
    found, source = validation(), fitted()["sources"]["simumax"]
    assert found.validated
    assert found.time_error == pytest.approx(source["left_out"])
    assert found.time_error > 5 * source["time"]
    assert [word for word in found.statement.split() if "%" in word] == [f"{found.time_error:.1%}"]


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"training": None, "parallel__zero": 0}, "inference"),
        ({"parallel__zero": 3}, "ZeRO 3"),
        ({"model__dtype": "fp32"}, "fp32"),
        ({"runtime__framework": "pytorch"}, "pytorch"),
        ({"parallel__data": 64}, "several nodes"),
        ({"pipeline__schedule": "pipedream"}, "pipedream"),
        ({"hardware__link": "1 GB/s"}, "this link"),
        ({"parallel__data": 64, "hardware__devices_per_node": 128}, "this many devices"),
        ({"batch__seq": 65536}, "sequence length"),
        ({"model__transformer__hidden": 512}, "work in a block"),
        ({"hardware__device": {"preset": "b200", "flops": {"bf16": "500 TFLOP/s"}}}, "datasheet"),
    ],
)
def test_an_unlike_scenario_gets_no_figure_but_the_reason(keys, reason):
    found = validation(**keys)
    assert (found.validated, found.time_error, found.memory_error) == (False, None, None)
    assert reason in found.statement
    assert "%" not in found.statement


@pytest.mark.parametrize("name", PRESETS)
def test_only_measured_presets_claim_an_error(name):
    statement = validation(hardware__device=name).statement
    assert ("datasheet only" in statement) == (name not in fitted()["errors"])


def test_another_capacity_leaves_the_claim_alone():
    assert validation(hardware__device={"preset": "b200", "memory": "90 GiB"}).validated


def test_a_device_files_own_fit_is_never_given_as_its_error():
    checked = {"against": "the 40 kernel timings that it was fitted to", "time_error": 0.03}
    found = validation(hardware__device={"preset": "b200", "tuning": {}, "checked": checked})
    assert (found.validated, found.time_error) == (False, None)
    assert "%" not in found.statement
