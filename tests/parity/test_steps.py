"""Rounds, a short last micro-batch and resumes, and the faults that each brings."""

import numpy as np
import pytest
from parity_kit import huge
from scenario_kit import inference, tiny_lm, unit_costs, with_keys

import pipesim

SHORT = {"batch": {"micro_batch_size": 3, "global_size": 14, "seq": 8}, "parallel__data": 2}
ADAMW = {"optimizer": "adamw", "lr": 0.01}
RESUMED = ADAMW | {"resume": {"step": 1, "parallel": {"tensor": 2, "context": 2, "zero": 1}}}


def assert_same_weights(one, other):
    first, second = pipesim.verify(one), pipesim.verify(other)
    assert (first.verdict, second.verdict) == ("pass", "pass"), (first.evidence, second.evidence)
    for name, value in first.weights.items():
        np.testing.assert_allclose(second.weights[name], value, atol=1e-6)


def test_each_round_has_its_own_bubble():
    estimate = pipesim.estimate(unit_costs(4, 8, batch__rounds=3))
    assert estimate.step_time_s == 3 * (8 + 4 - 1) * 3


@pytest.mark.parametrize("framework", ["generic", "pytorch"])
def test_rounds_hold_no_more_than_one_call_does(framework):
    one = tiny_lm(pipeline__schedule="gpipe", runtime__framework=framework)
    first, second = (pipesim.estimate(with_keys(one, batch__rounds=n)) for n in (2, 6))
    assert second.peak_in_flight == 4
    assert second.peak_memory_bytes == first.peak_memory_bytes
    assert second.samples_per_s * second.step_time_s == pytest.approx(6 * 4 * 2)


def test_rounds_train_as_one_long_call_does():
    assert_same_weights(tiny_lm(), tiny_lm(batch__batches_per_step=2, batch__rounds=2))


def test_the_evidence_gives_each_rounds_weight():
    result = pipesim.verify(tiny_lm(batch__rounds=3, runtime__scale_grads=True))
    assert "count 0.0625, 0.25, 1 times" in result.evidence


def test_a_short_micro_batch_trains_as_whole_ones_do():
    whole = tiny_lm(batch={"micro_batch_size": 7, "global_size": 14, "seq": 8}, model__dropout=0.1)
    assert_same_weights(whole, tiny_lm(model__dropout=0.1, **SHORT))


@pytest.mark.parametrize("parallel", [{}, {"pipeline": 2, "tensor": 2, "context": 2}])
def test_a_short_micro_batch_costs_its_share(parallel):
    sizes = {"family": "llama", "layers": 4, "hidden": 2048, "heads": 16, "vocab": 1024}

    def estimate(samples):
        batch = {"micro_batch_size": 8, "global_size": samples, "seq": 4096}
        return pipesim.estimate(tiny_lm(model__transformer=sizes, batch=batch, parallel=parallel))

    fewer, short, more = (estimate(samples).devices[0].busy_s for samples in (24, 28, 32))
    assert (short - fewer) / (more - fewer) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("name", ["sparse_wide_deep", "recsys", "weight_sharing"])
def test_any_model_takes_a_short_micro_batch(name):
    job = pipesim.estimate(name).job
    short = pipesim.load(name, {"batch.global_size": job.global_batch_size - job.replicas})
    assert pipesim.verify(short).verdict == "pass"


@pytest.mark.parametrize("framework", ["megatron", "deepspeed", "pytorch", "paddle"])
def test_a_framework_whose_micro_batches_have_one_size_says_so(framework):
    warnings = pipesim.estimate(tiny_lm(runtime__framework=framework, **SHORT)).warnings
    assert any("Make `global_size` a multiple of 6" in each for each in warnings)


def test_a_resume_changes_nothing():
    keys = {"batch__seq": 8, "parallel": {"pipeline": 2, "data": 2, "zero": 3}}
    assert_same_weights(tiny_lm(training=ADAMW, **keys), tiny_lm(training=RESUMED, **keys))


@pytest.mark.parametrize(
    ("scenario", "key"),
    [
        (tiny_lm(**SHORT | {"parallel__data": 4}), "batch.global_size"),
        (tiny_lm(batch__global_size=6), "batch.global_size"),
        (unit_costs(2, 4, batch={"micro_batch_size": 4, "global_size": 14}), "batch.global_size"),
        (inference(tiny_lm(batch__rounds=2)), "batch.rounds"),
        (tiny_lm(batch__rounds=2, pipeline__schedule="pipedream"), "batch.rounds"),
        (tiny_lm(training=RESUMED), "training.resume.parallel.context"),
        (tiny_lm(training=RESUMED | {"steps": 1}), "training"),
        (
            tiny_lm(training__resume={"step": 1, "parallel": {"data": 3}}),
            "training.resume.parallel.data",
        ),
    ],
)
def test_what_cannot_run_is_refused(scenario, key):
    with pytest.raises(pipesim.ScenarioError) as refusal:
        pipesim.estimate(scenario)
    assert refusal.value.key == key


def masked(tmp_path, seq, where):
    rows = np.random.default_rng(0).integers(30, size=(2, 8, seq))
    rows[1][where] = -100
    np.savez(tmp_path / "data.npz", tokens=rows[0], target=rows[1])
    return {"batch": {"batches_per_step": 4, "seq": seq, "data": tmp_path / "data.npz"}}


@pytest.mark.parametrize(("model", "seq"), [(tiny_lm, 8), (huge, 4096)])
@pytest.mark.parametrize(
    ("runtime", "cause"),
    [
        ({"framework": "megatron"}, "mean-of-means"),
        ({"framework": "megatron", "loss_scaling": "per-token"}, None),
        ({"framework": "megatron", "context_loss": "global"}, None),
    ],
)
def test_a_prompt_leaves_only_the_shards_uneven(tmp_path, model, seq, runtime, cause):
    keys = masked(tmp_path, seq, np.s_[:, :1]) | {"parallel": {"context": 2}, "runtime": runtime}
    result = pipesim.verify(model(training__steps=1, **keys))
    assert (result.verdict, result.cause) == ("fail" if cause else "pass", cause)


def test_a_shard_with_no_targets_is_named_too(tmp_path):
    keys = masked(tmp_path, 8, np.s_[:, 2:6]) | {"parallel__context": 2}
    result = pipesim.verify(tiny_lm(runtime__context_loss="per-shard", **keys))
    assert result.cause == "mean-of-means"
    assert "context shards of one micro-batch have from 0 to 4 targets" in result.evidence


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (
            {"batch__global_size": 7 * 512, "runtime__loss_scaling": "mean-of-means"},
            "mean-of-means",
        ),
        ({"batch__rounds": 2, "runtime__scale_grads": True}, "samples-reweighted"),
        (
            {"training": RESUMED, "runtime__resume_state": "by-local-name"},
            "optimizer-state-differs",
        ),
    ],
)
def test_a_miniature_keeps_the_fault(keys, cause):
    result = pipesim.verify(huge(**keys))
    assert (result.miniature, result.cause) == (True, cause)


def test_a_miniature_keeps_the_axes():
    result = pipesim.verify(huge(parallel__context=8, parallel__shard=8, parallel__zero=3))
    assert result.verdict == "pass"
    assert "4 replicas for 512, 2 context ranks for 8" in result.notes[0]


@pytest.mark.slow
def test_strength_plants_them_all():
    keys = {"batch__seq": 8, "batch__padding": 0.3, "batch__rounds": 2, "parallel__context": 2}
    result = pipesim.verify(tiny_lm(training=RESUMED, **keys), strength=True)
    named = {each.switch: each.named for each in result.strength if each.caught}
    assert named["context_loss: per-shard"] == "mean-of-means"
    assert named["scale_grads: true"] == "samples-reweighted"
    assert named["resume_state: by-local-name"] == "optimizer-state-differs"
