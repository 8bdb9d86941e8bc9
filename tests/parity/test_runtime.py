"""Frameworks, replicas, number formats and the schedules that treat weights in their own way."""

import numpy as np
import pytest
from scenario_kit import tiny_lm

import pipesim
from pipesim.numerics.data import Feed
from pipesim.search.prepare import prepare

THREE_HOLDERS = {
    "model__transformer__extra_heads": 1,
    "parallel": {},
    "pipeline__stages": [
        {"layers": ["embed", "block.0..1"]},
        {"layers": ["block.2..3", "norm", "mtp.0"]},
        {"layers": ["head", "mtp.0.head"]},
    ],
}


@pytest.mark.parametrize(
    ("framework", "keys", "cause"),
    [
        ("generic", THREE_HOLDERS | {"batch__padding": 0.3}, None),
        ("pytorch", {}, "tie-gradient-not-reduced"),
        ("pytorch", {"runtime__tie_gradient": "sum"}, None),
        ("pytorch", {"pipeline__schedule": "dualpipe-v"}, "tie-gradient-scaled-twice"),
        ("pytorch", {"pipeline__schedule": "zb-v", "runtime__scale_grads": False}, None),
        (
            "pytorch",
            {"pipeline__schedule": "dualpipe", "runtime__scale_grads": False},
            "tie-gradient-not-reduced",
        ),
        ("megatron", {"parallel__data": 2, "parallel__zero": 1}, None),
        ("megatron", {"batch__padding": 0.3}, "mean-of-means"),
        ("deepspeed", {"parallel__data": 2, "parallel__zero": 1}, None),
        ("paddle", {}, None),
        ("paddle", THREE_HOLDERS, "tie-gradient-not-reduced"),
        ("poptorch", {}, None),
        ("popart", {}, "loss-not-scaled"),
    ],
)
def test_presets(framework, keys, cause):
    result = pipesim.verify(tiny_lm(runtime__framework=framework, **keys))
    assert (result.verdict, result.cause) == ("fail" if cause else "pass", cause)
    assert result.basis == ("ideal" if framework == "generic" else "framework")


@pytest.mark.parametrize(
    ("framework", "keys", "reason"),
    [
        ("pytorch", {"batch__batches_per_step": 1}, "at least 2 micro-batches"),
        ("deepspeed", {"pipeline__schedule": "zb-v"}, "no zb-v schedule"),
        ("deepspeed", {"parallel__data": 2, "parallel__zero": 2}, "ZeRO-2"),
        ("megatron", {"pipeline__placement": [0, 1, 0]}, "one stage on each rank"),
        ("poptorch", {"pipeline__schedule": "lockstep"}, "between IPUs"),
        ("poptorch", {"pipeline": {"schedule": "lockstep", "placement": [0, 1, 0]}}, "at least 5"),
    ],
)
def test_what_a_framework_would_refuse_is_a_warning(framework, keys, reason):
    result = pipesim.verify(tiny_lm(runtime__framework=framework, training__steps=1, **keys))
    assert [warning for warning in result.warnings if reason in warning], result.warnings


@pytest.mark.parametrize(
    ("framework", "order"),
    [("megatron", ["reduce_data", "reduce_tie"]), ("deepspeed", ["reduce_tie", "reduce_data"])],
)
def test_each_framework_has_its_order_of_reductions(framework, order):
    program = prepare(pipesim.load(tiny_lm(runtime__framework=framework, parallel__data=2))).program
    kinds = [
        phase.kind for task, phase in program.phases.items() if program.tasks.device[task] == 0
    ]
    assert list(dict.fromkeys(kinds))[:2] == order


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
def test_replicas_train_as_one_larger_batch_does(zero):
    common = {"training": {"clip_grad_norm": 0.1}, "model__dropout": 0.1}
    alone = pipesim.verify(tiny_lm(batch__batches_per_step=6, **common))
    spread = pipesim.verify(
        tiny_lm(batch__batches_per_step=2, parallel__data=3, parallel__zero=zero, **common)
    )
    assert spread.verdict == "pass"
    assert spread.losses == pytest.approx(alone.losses, rel=1e-10)
    for name, value in alone.weights.items():
        np.testing.assert_allclose(spread.weights[name], value, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_recompute_replays_dropout_exactly(recompute):
    plain = pipesim.verify(tiny_lm(model__dropout=0.2))
    again = pipesim.verify(tiny_lm(model__dropout=0.2, training__recompute=recompute))
    assert again.verdict == "pass"
    assert all(np.array_equal(again.weights[name], value) for name, value in plain.weights.items())


@pytest.mark.parametrize("reduces", [True, False])
def test_a_file_with_transfers_divides_only_where_it_says(reduces):
    rows = [
        "0F0 0SEND_F0 0F1 0SEND_F1 0RECV_B0 0B0 0RECV_B1 0B1" + " 0REDUCE_GRAD" * reduces,
        "1RECV_F0 1F0 1B0 1SEND_B0 1RECV_F1 1F1 1B1 1SEND_B1" + " 1REDUCE_GRAD" * reduces,
    ]
    scenario = tiny_lm(
        pipeline__schedule=[row.split() for row in rows],
        batch__batches_per_step=2,
        runtime={"framework": "pytorch", "tie_gradient": "sum"},
    )
    result = pipesim.verify(scenario)
    assert result.cause == (None if reduces else "loss-not-scaled")
    assert reduces or "REDUCE_GRAD" in result.fix


def test_pipedream_is_told_that_it_is_its_nature():
    result = pipesim.verify(tiny_lm(pipeline__schedule="pipedream", parallel__data=2))
    assert (result.verdict, result.cause) == ("fail", "stale-weights")
    assert "nature" in result.message
    assert len(result.losses) == 2


def test_frozen_weights_stay_and_a_frozen_tie_needs_no_sum():
    keys = {"model__frozen": ["embed"], "runtime__framework": "pytorch"}
    one, two = (pipesim.verify(tiny_lm(training__steps=steps, **keys)) for steps in (1, 2))
    assert two.verdict == "pass"
    assert "tie-gradient-not-reduced" in two.unexercised
    assert np.array_equal(one.weights["embed.weight"], two.weights["embed.weight"])
    assert not np.array_equal(one.weights["norm.weight"], two.weights["norm.weight"])


def test_padding_masks_its_mean_share_unevenly():
    setup = prepare(pipesim.load(tiny_lm(batch__padding=0.3, batch__batches_per_step=500)))
    masked = Feed(setup.job, setup.graph, np.dtype("f4")).batch(0)["target"] == -100
    assert masked.mean() == pytest.approx(0.3, abs=0.02)
    assert len(set(masked.sum(axis=1))) > 2


@pytest.mark.parametrize(("dtype", "epsilon"), [("fp16", 2**-11), ("bf16", 2**-8)])
def test_drift_is_reported_apart_from_the_verdict(dtype, epsilon):
    result = pipesim.verify(tiny_lm(model__dtype=dtype))
    assert result.verdict == "pass"
    assert result.drift.outputs_within_tolerance
    assert epsilon / 4 < result.drift.output_error < 8 * epsilon
    assert epsilon / 4 < result.drift.gradient_error < 16 * epsilon
    assert result.drift.losses != result.losses


def test_without_master_weights_small_updates_are_lost():
    kept, lost = (
        pipesim.verify(
            tiny_lm(model__dtype="bf16", training__lr=1e-4, training__master_weights=keeps)
        )
        for keeps in (True, False)
    )
    assert kept.drift.update_error < 0.05
    assert lost.drift.update_error > 0.5


def test_the_loss_scale_saves_small_gradients_and_falls_on_overflow():
    tiny, usual, huge = (
        pipesim.verify(tiny_lm(model__dtype="fp16", training__loss_scale=scale))
        for scale in (2**-12, 1024, 2**30)
    )
    assert tiny.drift.gradient_error > 10 * usual.drift.gradient_error
    assert (huge.verdict, huge.drift.skipped_steps, huge.drift.loss_scale) == ("pass", 2, 2**28)


@pytest.mark.parametrize(
    "keys",
    [
        {"training__loss_scale": 8},
        {"batch__padding": 0.2, "training__loss": "squared_error"},
        {"model__transformer__token_types": 2},
        {"model__transformer__distinct_blocks": 5},
    ],
)
def test_a_key_that_could_do_nothing_is_refused(keys):
    with pytest.raises(pipesim.ScenarioError) as refusal:
        pipesim.verify(tiny_lm(**keys))
    assert refusal.value.key == next(iter(keys)).replace("__", ".")


def test_extra_heads_read_token_rows_further_on(tmp_path):
    rows = np.arange(8 * 7).reshape(8, 7) % 37
    np.save(tmp_path / "rows.npy", rows)
    scenario = tiny_lm(model__transformer__extra_heads=1, batch__data=tmp_path / "rows.npy")
    setup = prepare(pipesim.load(scenario))
    first = {
        k: v[0].tolist() for k, v in Feed(setup.job, setup.graph, np.dtype("f4")).batch(0).items()
    }
    assert first["target"] == first["mtp.0.tokens"] == [1, 2, 3, 4, 5, 6]
    assert first["mtp.0.target"] == [2, 3, 4, 5, 6, -100]
