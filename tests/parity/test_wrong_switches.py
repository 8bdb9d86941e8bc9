"""A switch that the user set wrongly never ends in a pass. A framework's harmless default does."""

import random
from typing import get_args

import numpy as np
import pytest
from parity_kit import huge, random_scenario
from scenario_kit import tiny_lm, with_keys

import pipesim
from pipesim.frameworks import FRAMEWORKS
from pipesim.parity.simulated import verification
from pipesim.parity.simulated.faults import FAULTS, HANGING_FAULTS
from pipesim.scenario.runtime import Runtime
from pipesim.search.prepare import prepare

WRONG = (*FAULTS, *HANGING_FAULTS)
NO_FAULTS = {
    "framework",
    "remedies",
    "decayed_weights",
    "attention",
    "cross_entropy",
    "compile",
    "cuda_graphs",
    "gradient_dtype",
    "moment_dtype",
    "fp8_recipe",
    "context_exchange",
    "routing",
    "expert_dispatch",
    "grouped_gemm",
    "return_outputs",
    "overlap",
    "sends",
}
UNTIED = {"model__transformer__tied": False}


def with_fault(scenario, fault):
    return with_keys(scenario, **{f"runtime__{fault.switch}": fault.value})


def test_every_other_value_of_every_switch_is_a_known_fault():
    others = {
        (switch, value)
        for switch, field in Runtime.model_fields.items()
        if switch not in NO_FAULTS
        for value in get_args(field.annotation) or (False, True)
        if value != field.default
    }
    assert others == {(fault.switch, fault.value) for fault in WRONG}


@pytest.mark.parametrize("fault", WRONG, ids=lambda fault: fault.setting)
def test_on_one_device_with_one_micro_batch(fault):
    keys = {"parallel": {}, "batch__batches_per_step": 1, "model__transformer__layers": 1}
    keys["batch__rounds"] = 2 if fault.cause == "samples-reweighted" else 1
    result = pipesim.verify(with_fault(tiny_lm(training__steps=1, **keys), fault))
    if fault.switch == "weight_refresh":
        assert result.cause == fault.cause
        return
    assert result.verdict == "inconclusive"
    assert fault.setting in result.message
    assert fault.needs in result.message
    assert fault in HANGING_FAULTS or fault.cause in result.unexercised


def test_a_training_switch_in_inference():
    scenario = tiny_lm(runtime__tie_gradient="none")
    del scenario["training"]
    result = pipesim.verify(scenario)
    assert result.verdict == "inconclusive"
    assert "takes `training`" in result.message


@pytest.mark.parametrize("model", [tiny_lm, huge])
@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"runtime__send_buffer": "freed"}, "transfer-corrupted"),
        ({"model__dtype": "fp16", "runtime__overflow_check": "local"}, "overflow-decided-locally"),
        (
            {"training__clip_grad_norm": 1e9, "runtime__tie_norm": "per-copy"},
            "tie-counted-twice-in-norm",
        ),
        (
            {
                "training__clip_grad_norm": 1e9,
                "runtime__framework": "deepspeed",
                "model__dtype": "fp32",
            },
            "clip-norm-per-stage",
        ),
    ],
)
def test_the_run_exercises_it(model, keys, cause):
    result = pipesim.verify(model(training__steps=1, **keys))
    assert (result.cause, result.miniature) == (cause, model is huge)


def test_a_send_that_is_waited_for_cannot_show_a_freed_buffer():
    result = pipesim.verify(tiny_lm(runtime={"send_buffer": "freed", "overlap": False}))
    assert result.verdict == "inconclusive"


@pytest.mark.parametrize("seed", range(6))
def test_the_slightest_padding_shows_in_a_miniature(seed):
    batch = {"batches_per_step": 2, "seq": 4096, "padding": 0.001}
    scenario = huge(seed=seed, batch=batch, parallel__data=1, runtime__framework="megatron")
    result = pipesim.verify(scenario)
    assert (result.miniature, result.cause) == (True, "mean-of-means")


@pytest.mark.parametrize(
    ("model", "seq", "masked", "verdict"),
    [
        (huge, 4096, np.s_[:, :1000], "pass"),
        (huge, 4096, np.s_[3, -1], "fail"),
        (huge, 4096, np.s_[-1, -1], "fail"),
        (huge, 4096, np.s_[:], "inconclusive"),
        (tiny_lm, 6, np.s_[:, :2], "pass"),
        (tiny_lm, 6, np.s_[3, -1], "fail"),
        (tiny_lm, 6, np.s_[-1, -1], "inconclusive"),
    ],
)
def test_a_mean_of_means_is_judged_on_all_of_the_users_data(tmp_path, model, seq, masked, verdict):
    tokens, target = np.random.default_rng(0).integers(37, size=(2, 24, seq))
    target[masked] = -100
    np.savez(tmp_path / "data.npz", tokens=tokens, target=target)
    keys = {"batch__data": tmp_path / "data.npz", "parallel__data": 1}
    assert pipesim.verify(model(runtime__framework="megatron", **keys)).verdict == verdict


def test_one_masked_target_among_very_many_shows_in_fp32(tmp_path, monkeypatch):
    monkeypatch.setattr(verification, "_SMALL_FLOPS", 0)
    x = np.random.default_rng(0).normal(size=(40_000, 4))
    target = np.r_[-100, np.arange(1, len(x)) % 3]
    np.savez(tmp_path / "data.npz", x=x, target=target)
    scenario = tiny_lm(
        model={
            "inputs": {"x": {"shape": [4]}},
            "layers": [{"name": "a", "op": "linear", "width": 3}],
        },
        batch={"micro_batch_size": 20_000, "batches_per_step": 2, "data": tmp_path / "data.npz"},
        parallel={},
        runtime__framework="megatron",
    )
    assert pipesim.verify(scenario).cause == "mean-of-means"


@pytest.mark.parametrize("framework", sorted({*FRAMEWORKS} - {"popart"}))
def test_a_harmless_default_passes_even_when_it_is_written_out(framework):
    first = pipesim.verify(tiny_lm(runtime__framework=framework, training__steps=1, **UNTIED))
    assert first.verdict == "pass"
    assert pipesim.verify(first.scenario).verdict == "pass"
    written_out = first.scenario.stated() | {"runtime": first.to_dict()["scenario"]["runtime"]}
    assert pipesim.verify(written_out).verdict == "pass"


def test_the_fix_for_popart_passes():
    runtime = {"framework": "popart", "loss_scaling": "mean-of-means"}
    assert pipesim.verify(tiny_lm(runtime=runtime)).verdict == "pass"


@pytest.mark.parametrize("model", [tiny_lm, huge])
def test_drift_is_measured_once_megatrons_loss_scale_has_fallen(model):
    result = pipesim.verify(model(model__dtype="fp16", runtime__framework="megatron"))
    drift = result.drift
    assert result.verdict == "pass"
    assert drift.loss_scale == 2 ** (32 - len(drift.losses))
    assert 2**8 < drift.settled_loss_scale < 2**24
    assert 2**-13 < drift.gradient_error < 2**-7
    assert result.miniature or drift.update_error < 2**-7


def verdict_of(scenario, shrink):
    try:
        return verification.verify(prepare(pipesim.load(scenario)), shrink=shrink).verdict
    except pipesim.DeadlockError:
        return "fail"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(200))
def test_at_random(seed):
    """Under any framework, a miniature ends as its model does, and a wrong switch does not pass."""
    rng, scenario = random.Random(seed), random_scenario(seed)
    scenario["runtime"]["framework"] = rng.choice(list(FRAMEWORKS))
    scenario["batch"]["padding"] *= rng.choice([0.01, 1])
    if sizes := scenario["model"].get("transformer"):  # or there would be nothing to shrink
        sizes |= {"hidden": 48, "ffn": 96, "vocab": 101}
    full, small = (verdict_of(scenario, shrink) for shrink in (False, True))
    assert (full == "pass") == (small == "pass")
    usual = prepare(pipesim.load(scenario)).scenario.runtime
    fault = rng.choice([each for each in WRONG if getattr(usual, each.switch) != each.value])
    if (usual.framework, fault.value) != ("popart", "mean-of-means"):
        assert verdict_of(with_fault(scenario, fault), shrink=seed % 2) != "pass"
