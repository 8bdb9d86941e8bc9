"""An estimate's range and its claimed error come from like runs that were left out of the fit."""

import json
from math import exp, hypot, log1p

import numpy as np
import pytest
from click.testing import CliRunner
from pytest import approx
from scenario_kit import with_keys

import pipesim
from pipesim.cli import main
from pipesim.hardware.device import PRESETS
from pipesim.hardware.tuning import fitted
from pipesim.report.text import value_of
from pipesim.simulation import validation as validating
from pipesim.simulation.evidence import Cohort, Errors, LeftOutErrors, bundled_evidence

SIZES = {"family": "llama", "layers": 12, "hidden": 8192, "heads": 64}
MEASURED_KIND = {
    "model": {"transformer": SIZES, "dtype": "bf16"},
    "batch": {"batches_per_step": 8, "seq": 4096},
    "hardware": {"device": "b200"},
    "parallel": {"pipeline": 2, "data": 4, "zero": 1},
    "training": {"optimizer": "adamw"},
    "runtime": {"framework": "megatron"},
}


def estimate(**keys):
    scenario = with_keys(MEASURED_KIND, **keys)
    return pipesim.estimate({key: value for key, value in scenario.items() if value})


def validation(**keys):
    return estimate(**keys).validation[0]


def cohort(source, errors, features=(), device="b200"):
    return Cohort(source, device, list(features), {}, errors, [])


def evidence(*cohorts):
    bundled = bundled_evidence()
    return LeftOutErrors(list(cohorts), bundled.calibrated, bundled.profiled)


def test_the_range_and_the_error_are_those_of_the_left_out_runs():
    found, errors = estimate(), (np.arange(1, 12) / 100).tolist()
    costs = found.setup.layout.costs.layers
    runs = cohort("a", errors, validating.JobTraits.of(costs).features)
    own = validating.validation(costs, costs.cluster.devices[0], evidence(runs))
    assert (own.validated, own.time_error) == (True, approx(0.06))
    many = evidence(*(runs._replace(source=str(number)) for number in range(99)))
    settled = validating.validation(costs, costs.cluster.devices[0], many)
    assert (
        own.time_factor
        > settled.time_factor
        == approx(exp(hypot(log1p(0.09), validating._NEW_SOURCE)), abs=1e-4)
    )
    factor = found.validation[0].time_factor
    assert found.step_time_range_s == [found.step_time_s / factor, found.step_time_s * factor]
    assert f"{found.validation[0].time_error:.1%}" in found.validation[0].statement


def test_like_runs_count_for_more_and_a_large_source_does_not_drown_a_small_one():
    features = frozenset("abcdefghij")
    two = evidence(cohort("like", [0.02] * 10, features), cohort("unlike", [0.3] * 10))
    like, unlike = (two.errors_like("b200", each) for each in (features, frozenset()))
    assert like.mean < 0.05 < 0.25 < unlike.mean
    assert like.reach < two.usual.reach < unlike.reach
    assert two.without(["like"]).errors_like("b200", features).mean == approx(0.3)
    uneven = evidence(cohort("large", [0.02] * 500), cohort("small", [0.3] * 10))
    assert uneven.errors_like("b200", frozenset()).reach == approx(log1p(0.3))


def test_half_as_long_is_as_far_as_twice_as_long():
    assert exp(Errors.of([-0.5]).reach) == approx(exp(Errors.of([1.0]).reach)) == 2


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"training": None, "parallel__zero": 0}, "inference"),
        ({"parallel__zero": 2}, "ZeRO 2"),
        ({"model__dtype": "fp32"}, "fp32"),
        ({"runtime__framework": "pytorch"}, "pytorch"),
        ({"pipeline__schedule": "pipedream"}, "pipedream"),
        ({"hardware__link": "1 GB/s"}, "this link"),
        ({"batch__seq": 2**19}, "sequence length"),
        ({"model__transformer__hidden": 512}, "work in a block"),
    ],
)
def test_an_unlike_scenario_gets_a_wider_range_and_the_reason(keys, reason):
    costs = estimate(**keys).setup.layout.costs.layers
    device, (features, sizes) = costs.cluster.devices[0], validating.JobTraits.of(costs)
    found = validating.validation(costs, device)
    assert (found.validated, found.time_error, found.memory_error) == (False, None, None)
    assert reason in found.statement
    bundled = bundled_evidence()
    run = cohort("simumax", [bundled.usual.mean], features)
    run = run._replace(sizes={name: [size, size] for name, size in sizes.items()})
    once_measured = validating.validation(costs, device, evidence(*bundled.cohorts, run))
    assert once_measured.validated
    assert found.time_factor > once_measured.time_factor


@pytest.mark.parametrize("device", ["v100", {"preset": "b200", "flops": {"bf16": "500 TFLOP/s"}}])
def test_a_device_that_was_never_measured_gets_a_wider_range(device):
    found = validation(hardware__device=device)
    assert (found.validated, "datasheet" in found.statement) == (False, True)
    assert found.time_factor > validation().time_factor


@pytest.mark.parametrize("name", PRESETS)
def test_only_measured_presets_claim_an_error(name):
    statement = validation(hardware__device=name).statement
    assert ("datasheet only" in statement) == (name not in fitted()["errors"])


def test_another_capacity_or_name_leaves_the_claim_alone():
    found = validation(hardware__device={"preset": "b200", "memory": "90 GiB", "name": "ours"})
    assert (found.validated, found.time_factor) == (True, validation().time_factor)


def test_a_device_files_own_fit_is_never_given_as_its_error():
    checked = {"against": "the 40 kernel timings that it was fitted to", "time_error": 0.03}
    found = validation(hardware__device={"preset": "b200", "tuning": {}, "checked": checked})
    assert (found.validated, found.time_error) == (False, None)
    assert "%" not in found.statement


def test_mixed_devices_get_the_widest_range():
    found = estimate(hardware__device=["b200", "v100"])
    assert found.step_time_range_s[1] == found.step_time_s * found.validation[1].time_factor


def test_profiled_costs_have_a_narrower_range_than_a_model():
    found = pipesim.estimate({"model": {"costs": {"forward": 1}}, "batch": {"batches_per_step": 2}})
    low_s, high_s = found.step_time_range_s
    assert low_s < found.step_time_s < high_s < found.step_time_s * validation().time_factor
    assert found.fit_is_close is None


@pytest.mark.parametrize(
    ("room", "fits", "is_close"),
    [(1.1, True, False), (1.01, True, True), (0.99, False, True), (0.9, False, False)],
)
def test_a_peak_within_its_error_of_the_capacity_is_close(room, fits, is_close):
    memory = room * estimate().peak_memory_bytes
    found = estimate(hardware__device={"preset": "b200", "memory": memory, "reserved": 0})
    assert (found.fits, found.to_dict()["fit_is_close"]) == (fits, is_close)
    assert ("; a real run " in found._repr_html_()) == is_close


def test_the_range_and_a_measured_figure_are_shown_beside_the_time(tmp_path):
    found, path = estimate(), tmp_path / "run.json"
    measured = {"step_time_s": 1.25 * found.step_time_s, "peak_memory_bytes": "50 GiB"}
    path.write_text(json.dumps(MEASURED_KIND | {"measured": measured}))
    shown = " ".join(CliRunner().invoke(main, ["estimate", str(path)]).stdout.split())
    likely = value_of("step_time_range_s", found.step_time_range_s)
    assert likely in shown
    assert likely in found._repr_html_()
    assert "(estimate -20.0%)" in shown
    assert "measured 50 GiB" in shown
    assert json.loads(found.to_json())["step_time_range_s"] == found.step_time_range_s


def test_a_plan_and_a_resumed_sweep_have_the_range(tmp_path):
    plans = pipesim.plan(MEASURED_KIND | {"pipeline": {"schedule": "1f1b", "split": "even"}})
    expected = plans.plans[0].estimate.step_time_range_s
    assert plans.to_dict()["plans"][0]["step_time_range_s"] == expected
    for resumed in (0, 1):
        sweep = pipesim.sweep(MEASURED_KIND, {"batch.seq": [4096]}, output=tmp_path / "rows.csv")
        assert sweep.resumed == resumed
        assert value_of("step_time_range_s", estimate().step_time_range_s) in sweep._repr_html_()
        assert sweep.rows[0].step_time_range_s == estimate().step_time_range_s
