"""Clipping and weight decay, against updates that are worked out here from the gradients."""

import numpy as np
import pytest
from scenario_kit import tiny_lm

import pipesim
from pipesim.numerics.data import initial_weights
from pipesim.search.prepare import prepare

LR = 0.1


def one_step(**keys):
    """The result, and how far each weight moved."""
    scenario = tiny_lm(**{"model__dtype": "fp64", "training__steps": 1} | keys)
    result = pipesim.verify(scenario)
    before = first_weights(scenario)
    return result, {name: result.weights[name] - before[name] for name in before}


def first_weights(scenario):
    return initial_weights(prepare(pipesim.load(scenario)).graph, 0, np.dtype("f8"))


def norm(tensors):
    return np.sqrt(sum(np.sum(each**2) for each in tensors))


@pytest.mark.parametrize(
    "keys",
    [{}, {"parallel__data": 2}, {"parallel__pipeline": 4, "model__transformer__tied": False}],
)
def test_every_stage_is_clipped_by_the_first_stages_norm(keys):
    _, unclipped = one_step(**keys)
    result, moved = one_step(training__clip_grad_norm=0.1, runtime__clip_norm="first-stage", **keys)
    on_first = prepare(result.scenario).partition.weights_on[0]
    first_norm = norm(unclipped[name] / LR for name in on_first)
    for name, change in moved.items():
        np.testing.assert_allclose(change, unclipped[name] * 0.1 / (first_norm + 1e-6), atol=1e-12)
    assert result.cause == "clip-norm-per-stage"
    assert f"{first_norm:.6g}" in result.evidence
    assert "device 0's gradients alone" in result.evidence


@pytest.mark.parametrize(
    ("keys", "verdict"),
    [
        ({}, "fail"),
        ({"model__dtype": "bf16"}, "pass"),
        ({"parallel__data": 2, "parallel__zero": 1, "training__optimizer": "adamw"}, "pass"),
        ({"parallel__pipeline": 1}, "pass"),
        ({"runtime__clip_norm": "global"}, "pass"),
    ],
)
def test_deepspeed_does_so_in_fp32_under_zero_0(keys, verdict):
    common = {"runtime__framework": "deepspeed", "training__clip_grad_norm": 0.1}
    result = pipesim.verify(tiny_lm(**common | {"model__dtype": "fp32"} | keys))
    assert result.verdict == verdict
    assert result or "gradient_clipping" in result.fix


def test_compare_names_it_from_the_gradients(tmp_path):
    result, right = one_step(training__clip_grad_norm=0.1)
    _, wrong = one_step(training__clip_grad_norm=0.1, runtime__clip_norm="first-stage")
    held = prepare(result.scenario).partition.weights_on
    files = {"reference": right} | {f"rank{n}": {k: wrong[k] for k in held[n]} for n in (0, 1)}
    for file, moved in files.items():
        np.savez(tmp_path / file, **{f"grad/{name}": -each / LR for name, each in moved.items()})
    compared = pipesim.compare(tmp_path.glob("rank*"), tmp_path / "reference.npz")
    assert compared.cause == "clip-norm-per-stage"


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("framework", ["generic", "megatron"])
@pytest.mark.parametrize("zero", [0, 1])
def test_weight_decay(optimizer, framework, zero):
    keys = {
        "training__optimizer": optimizer,
        "training__clip_grad_norm": 0.1,
        "model__transformer__tied": False,
        "runtime__framework": framework,
        "parallel": {"pipeline": 2, "data": 2, "zero": zero},
    }
    _, plain = one_step(training__weight_decay=0, **keys)
    result, decayed = one_step(training__weight_decay=0.3, **keys)
    assert result.verdict == "pass"
    for name, weight in first_weights(result.scenario).items():
        rate = 0 if framework == "megatron" and weight.ndim == 1 else 0.3
        np.testing.assert_allclose(decayed[name] - plain[name], -LR * rate * weight, atol=1e-12)
