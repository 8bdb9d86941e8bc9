"""Tensor and sequence parallelism run sharded, against the unsharded reference."""

import numpy as np
import pytest
from scenario_kit import inference, tiny_lm, with_keys

import pipesim
from pipesim.numerics.arithmetic import Arithmetic
from pipesim.numerics.data import initial_weights
from pipesim.numerics.pipelined import PipelinedRun
from pipesim.numerics.rank import PipelineRank
from pipesim.ops import collectives, tensor_parallel
from pipesim.ops.base import Context
from pipesim.ops.matmul import Linear

EVERYTHING = {
    "model__dropout": 0.1,
    "batch__padding": 0.3,
    "parallel__data": 2,
    "parallel__zero": 1,
    "training": {"optimizer": "adamw", "lr": 0.01, "clip_grad_norm": 0.05, "recompute": "full"},
}


def sharded(family="gpt2", tensor=2, sequence=True, **keys):
    """With 128 rows on each rank, the vocabulary ends within the second."""
    sizes = {"family": family, "layers": 2, "hidden": 16, "heads": 4, "ffn": 24, "vocab": 150}
    scenario = tiny_lm(
        model__transformer=sizes | {"tied": True},
        batch={"micro_batch_size": 2, "batches_per_step": 2, "seq": 8},
        parallel={"pipeline": 2, "tensor": tensor, "sequence": sequence},
    )
    return with_keys(scenario, **keys)


@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize(
    ("family", "tensor", "keys"),
    [
        ("gpt2", 2, EVERYTHING),
        ("gpt2", 4, {"model__transformer__kv_heads": 2, **EVERYTHING}),
        (
            "llama",
            2,
            {"model__transformer__extra_heads": 1, "model__transformer__padding_index": 130},
        ),
        ("qwen2", 4, {"model__transformer__kv_heads": 1, "model__transformer__distinct_blocks": 1}),
        ("bert", 2, {"model__transformer__tied": False, "model__dtype": "bf16"}),
        (
            "gpt2",
            2,
            {"model__dtype": "fp16", "model__dropout": 0.1, "training__recompute": "selective"},
        ),
        ("llama", 2, {"training__loss": "squared_error"}),
        ("llama", 2, {"training__loss": {"output": "norm"}}),
    ],
)
def test_it_trains_as_one_tensor_rank_does(family, tensor, keys, sequence):
    found = pipesim.verify(sharded(family, tensor, sequence, **keys))
    alone = pipesim.verify(sharded(family, 1, False, **keys))
    assert found.verdict == "pass", found.evidence
    assert found.losses == pytest.approx(alone.losses, rel=1e-9)
    for name, value in alone.weights.items():
        assert np.allclose(found.weights[name], value, rtol=1e-5, atol=1e-7), name


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_inference_gives_whole_logits_without_padding(dtype):
    keys = {"parallel__data": 2, "model__dtype": dtype}
    found, alone = (pipesim.verify(inference(sharded("llama", n, **keys))) for n in (4, 1))
    assert (found.verdict, found.outputs["head"].shape) == ("pass", (8, 8, 150))
    assert np.allclose(found.outputs["head"], alone.outputs["head"], rtol=1e-5, atol=1e-7)


def test_the_devices_hold_and_run_what_is_costed():
    setup = pipesim.estimate(sharded("llama", 4, model__transformer__kv_heads=2)).setup
    precision, costed = np.dtype(np.float64), setup.layout.costs.layers.shard
    run = PipelinedRun(setup, initial_weights(setup.graph, 0, precision), Arithmetic(precision))
    ran = [layer for stage in run.blueprint.partition.stages for layer in stage.all_layers]
    assert ran == list(costed.all_layers)
    assert [len(devices) for devices in run.devices] == [4, 4]
    for device in run.devices[0] + run.devices[1]:
        for name, value in device.weights.items():
            assert value.shape == costed.weights[name].spec.shape
    shapes = {name: value.shape for name, value in run.devices[0][3].weights.items()}
    assert shapes["embed.weight"] == (128, 16)
    assert shapes["block.0.attention.k.weight"] == (4, 16)
    assert shapes["block.0.ffn.down.weight"] == (16, 6)


@pytest.mark.parametrize(
    ("op", "direction", "phase"),
    [
        (collectives.ReduceFromRegion, "in_forward", "activations"),
        (collectives.CopyToRegion, "in_backward", "raw gradients"),
    ],
)
def test_an_all_reduce_that_is_left_out_is_missed_in_time_and_in_values(
    monkeypatch, op, direction, phase
):
    scenario = sharded(sequence=False)
    right = pipesim.estimate(scenario)
    monkeypatch.setattr(op, direction, None)
    wrong = pipesim.run(scenario)
    assert (wrong.parity.verdict, wrong.parity.first_divergence.phase) == ("fail", phase)
    assert wrong.estimate.step_time_s < right.step_time_s


def scatter_without_summing(parts):
    return [np.split(part, len(parts), 1)[rank] for rank, part in enumerate(parts)]


@pytest.mark.parametrize(
    "plant",
    [
        lambda patch: patch.setitem(
            collectives.COLLECTIVES, "reduce_scatter", scatter_without_summing
        ),
        lambda patch: patch.setattr(tensor_parallel, "all_reduce", list),
        lambda patch: patch.setattr(tensor_parallel.RowParallelLinear, "forward", Linear.forward),
        lambda patch: patch.setattr(Context, "keep_mask", same_mask_on_each_rank),
    ],
    ids=["reduce-scatter", "the loss's all-reduces", "a bias on each rank", "equal masks"],
)
def test_a_fault_in_the_sharded_operators_is_caught(monkeypatch, plant):
    plant(monkeypatch)
    assert pipesim.verify(sharded(model__dropout=0.1)).verdict == "fail"


def same_mask_on_each_rank(context, shape, rate, splits=(), usual=Context.keep_mask):
    return usual(context, shape, rate)


def test_copies_of_a_key_head_must_sum_their_gradients(monkeypatch):
    monkeypatch.setattr(PipelineRank, "_reduce", lambda *_: None)
    result = pipesim.verify(sharded("llama", 2, False, model__transformer__kv_heads=1))
    assert result.first_divergence.phase == "reduced gradients"
    assert result.first_divergence.tensor == "block.0.attention.k.weight"


@pytest.mark.parametrize("keys", [{}, EVERYTHING, {"model__transformer__hidden": 8192}])
def test_replicas_that_keep_their_own_gradients_are_named(keys):
    result = pipesim.verify(sharded(runtime__replica_gradient="none", **keys))
    assert (result.verdict, result.cause) == ("fail", "replica-gradient-not-reduced")
    assert result.first_divergence.tensor == "block.0.attention.norm.weight"


@pytest.mark.parametrize("tensor", [2, 4])
def test_they_are_named_where_the_last_rank_has_only_masked_tokens(tmp_path, tensor):
    tokens = np.random.default_rng(0).integers(150, size=(4, 8))
    np.savez(tmp_path / "data.npz", tokens=tokens, target=np.where(np.arange(8) < 4, tokens, -100))
    keys = {"batch__data": tmp_path / "data.npz", "runtime__replica_gradient": "none"}
    assert pipesim.verify(sharded(tensor=tensor, **keys)).cause == "replica-gradient-not-reduced"


def test_without_sequence_parallelism_that_switch_cannot_show():
    result = pipesim.verify(sharded(sequence=False, runtime__replica_gradient="none"))
    assert result.verdict == "inconclusive"
    assert "parallel.sequence" in result.message


def test_strength_plants_it():
    strength = pipesim.verify(sharded(training__steps=1), strength=True).strength
    (planted,) = (each for each in strength if each.switch == "replica_gradient: none")
    assert (planted.caught, planted.named) == (True, "replica-gradient-not-reduced")
    assert all(each.named == each.fault for each in strength if each.caught)


@pytest.mark.parametrize("seed", [2, 6, 8])
def test_unreduced_replicas_are_named_from_one_small_gradient(seed):
    sizes = {"family": "llama", "layers": 2, "hidden": 16, "heads": 4, "vocab": 37}
    scenario = tiny_lm(
        model={"transformer": sizes, "frozen": ["block.*"]},
        batch={"seq": 8, "batches_per_step": 2},
        parallel={"tensor": 2, "sequence": True},
        runtime={"replica_gradient": "none"},
        seed=seed,
    )
    assert pipesim.verify(scenario).cause == "replica-gradient-not-reduced"
