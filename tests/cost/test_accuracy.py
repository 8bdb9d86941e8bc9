"""Predictions against the project's measurements, and the figures that the docs give."""

import json

import numpy as np
import pytest
from pytest import approx

from pipesim.hardware.device import PRESETS, find_device
from pipesim.hardware.tuning import Tuning, fitted
from pipesim.simulation.evidence import LEFT_OUT_FILE, bundled_evidence
from tools.fitting import accuracy, bundled, measured, page, priors
from tools.fitting.joint import JointFit, Unknowns
from tools.fitting.tables import in_force, merged

RUNS = measured.read_runs(measured.FOLDER)
BY_SOURCE = measured.grouped(RUNS, lambda run: run.source)
RECORD = json.loads(LEFT_OUT_FILE.read_bytes())
TABLE = fitted()["constants"]
TIME_TARGETS = {
    "h100": 0.03,
    "korthikanti22": 0.02,
    "zero_bubble": 0.03,
    "vocab_parallel": 0.025,
    "simumax": 0.03,
    "vtrain_multi": 0.05,
    "nvidia_dgxc": 0.03,
}
LATER_TARGETS = {
    **dict.fromkeys(("foundry_a100", "foundry_h100"), 0.08),
    **dict.fromkeys(("maxtext", "torchtitan", "amd"), 0.07),
    **dict.fromkeys(("dgxc_modern", "megatron_bridge", "moe_folding"), 0.07),
    "megatron_readme": 0.1,
    "fms_fsdp": 0.05,
    "simumax_modern": 0.03,
}
"""The estimates of these are many, and are made again only in the slow tests."""


@pytest.mark.parametrize(
    "source",
    [s if s in TIME_TARGETS else pytest.param(s, marks=pytest.mark.slow) for s in BY_SOURCE],
)
def test_a_source_has_its_recorded_errors(source):
    runs = BY_SOURCE[source]
    found = accuracy.figures(accuracy.scores(runs, TABLE, {measured.origin_of(source): TABLE}))
    for name in ("runs", "fitted", "memory", "wrong_on_fit"):
        assert found[name] == approx(RECORD["sources"][source][name], abs=1e-3), name
    for run in runs:
        assert run.parameters in (None, run.setup.graph.parameters), run.name


@pytest.mark.parametrize(("source", "target"), (TIME_TARGETS | LATER_TARGETS).items())
def test_a_source_meets_its_targets(source, target):
    recorded = RECORD["sources"][source]
    assert recorded["fitted"] < target
    assert (recorded["memory"] or 0) < 0.02
    assert source in LATER_TARGETS or not recorded["wrong_on_fit"]


def test_ranges_hold_four_runs_of_five_and_few_runs_are_wrong_on_fit():
    recorded = RECORD["sources"]["all"]
    assert recorded["in_range"] >= 0.8
    assert recorded["range_width"] < 0.3
    assert recorded["wrong_on_fit"] <= 0.01 * len(RUNS)


def test_stages_match_the_h100s():
    stages = measured.read_stages(measured.FOLDER)
    times = np.divide([each.predicted_s() for each in stages], [each.times_s for each in stages])
    sizes = [s.costs().total(s.stage, 0).activation_bytes / s.activation_bytes for s in stages]
    assert np.abs(times - 1).mean(axis=0).max() < 0.05
    assert np.abs(np.subtract(sizes, 1)).mean() < 0.02


def test_the_docs_give_the_recorded_errors_and_every_constant():
    text = page.PAGE.read_text()
    assert page.with_tables(text, RECORD, TABLE) == text
    assert "|  |\n" not in text


def test_every_constant_has_a_prior_or_a_source():
    stated = merged({"device": priors.KERNELS}, priors.COLLECTIVES, priors.STEPS, priors.HELD)
    stated = merged(stated, {"h100-sxm": {"unaligned_load": 0}})
    assert {o: set(own) for o, own in TABLE.items()} == {o: set(own) for o, own in stated.items()}


def test_no_constant_sits_on_its_bound_without_a_reason():
    unknowns = Unknowns.of(merged(priors.COLLECTIVES, priors.STEPS), TABLE)
    strained = {
        name
        for (owner, name), prior in unknowns.priors.items()
        if (value := TABLE[owner][name]) > 0.99 * prior.ceiling or abs(prior.deviations(value)) > 3
    }
    at_most_one = {
        name
        for name, field in Tuning.model_fields.items()
        if any(getattr(rule, "le", None) == 1 for rule in field.metadata)
    }
    strained |= {name for own in TABLE.values() for name in at_most_one if own.get(name, 0) > 0.99}
    assert strained <= priors.REASONS.keys()


def test_no_constant_differs_tenfold_between_gpus_without_a_reason():
    devices = (find_device(name, "") for name in PRESETS)
    tunings = [dict(each.tuning) for each in devices if each.kind == "gpu"]
    columns = {name: [each[name] for each in tunings] for name in Tuning.model_fields}
    apart = {name for name, values in columns.items() if max(values) > 10 * min(values)}
    assert apart <= priors.REASONS.keys()


def test_a_source_that_is_left_out_leaves_no_trace():
    prior = priors.share(0.7)
    unknowns = Unknowns({("b200", "matmul_efficiency"): prior}, TABLE)
    fit = JointFit(unknowns, [*BY_SOURCE["simumax"][:2], BY_SOURCE["simumax_modern"][0]])
    assert fit.table()["b200"]["matmul_efficiency"] != prior.value
    assert fit.table(without="simumax")["b200"]["matmul_efficiency"] == prior.value


def test_another_table_is_in_force_only_inside():
    run = BY_SOURCE["h100"][0]
    before_s = run.predicted_s()
    with in_force(merged(TABLE, {"h100-sxm": {"step_s": 1}})):
        assert run.predicted_s()[0] == approx(before_s[0] + 1)
    assert run.predicted_s() == before_s


@pytest.mark.slow
def test_fitting_again_gives_the_bundled_constants_and_left_out_errors():
    fit = bundled.fit_all(RUNS)
    for owner, constants in TABLE.items():
        assert fit.table[owner] == approx(constants, rel=0.1), owner
    again = bundled.record_of(accuracy.scores(RUNS, *fit), bundled_evidence().calibrated)
    for source, recorded in RECORD["sources"].items():
        assert again["sources"][source]["left_out"] == approx(recorded["left_out"], abs=5e-3), (
            source
        )
    assert again["sources"]["all"] == approx(RECORD["sources"]["all"], abs=0.015)
