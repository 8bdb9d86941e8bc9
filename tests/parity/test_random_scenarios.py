"""Seeded random scenarios: no right one fails, and each planted fault is caught and named."""

from itertools import islice

import numpy as np
import pytest
from parity_kit import random_scenario
from scenario_kit import with_keys

import pipesim
from pipesim.parity.simulated import verification
from pipesim.parity.simulated.faults import COMMON_FAULTS, FAULTS

pytestmark = pytest.mark.usefixtures("toy_family")
REPLICA_FAULT = next(fault for fault in FAULTS if fault.switch == "replica_gradient")


def changes_numbers(right, faulty):
    """Judged from the final weights alone, apart from the comparison under test."""
    return any(
        not np.allclose(value, faulty.weights[name], rtol=1e-5, atol=1e-7)
        for name, value in right.weights.items()
    )


def causes_of(fault, scenario):
    """`scale_grads` scales a tie twice, and with several rounds also reweights the samples."""
    if fault.switch != "scale_grads":
        return [fault.cause]
    return [
        "tie-gradient-scaled-twice",
        *["samples-reweighted"] * (scenario["batch"]["rounds"] > 1),
    ]


def check(seed, faults, in_fp64=True):
    scenario = random_scenario(seed)
    right = pipesim.verify(scenario)
    assert right.verdict == "pass", (right.message, right.evidence)
    for fault in faults:
        faulty = pipesim.verify(with_keys(scenario, **{f"runtime__{fault.switch}": fault.value}))
        assert faulty.verdict != "pass", fault
        if faulty.verdict == "inconclusive":
            assert not (in_fp64 and changes_numbers(right, faulty)), fault
        else:
            assert faulty.cause in causes_of(fault, scenario), (fault, faulty.evidence)
        if fault in COMMON_FAULTS and len(causes_of(fault, scenario)) == 1:
            assert (faulty.verdict == "inconclusive") == (fault.cause in right.unexercised), fault


@pytest.mark.parametrize("seed", range(8))
def test_a_sample(seed):
    check(seed, [FAULTS[seed]])


def sequence_parallel_seeds(count):
    seeds = (seed for seed in range(1000) if random_scenario(seed)["parallel"].get("sequence"))
    return islice(seeds, count)


@pytest.mark.parametrize("count", [2, pytest.param(60, marks=pytest.mark.slow)])
def test_replicas_that_keep_their_own_gradients_are_named(count):
    for seed in sequence_parallel_seeds(count):
        check(seed, [REPLICA_FAULT])


@pytest.mark.parametrize("count", [1, pytest.param(30, marks=pytest.mark.slow)])
def test_the_faults_of_experts_are_named(count):
    faults = [each for each in FAULTS if each.switch in ("expert_gradient", "aux_loss_scaling")]
    seeds = (seed for seed in range(1000) if random_scenario(seed)["parallel"].get("expert", 1) > 1)
    for seed in islice(seeds, count):
        check(seed, faults)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(500))
def test_five_hundred(seed):
    check(seed, [FAULTS[seed % len(FAULTS)]])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(500, 600))
def test_in_fp32_as_large_models_are(seed, monkeypatch):
    monkeypatch.setattr(verification, "_SMALL_FLOPS", 0)
    check(seed, [COMMON_FAULTS[seed % len(COMMON_FAULTS)]], in_fp64=False)
