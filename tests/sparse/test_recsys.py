"""The `recsys` source and its bundled scenarios."""

import numpy as np
import pytest
from safetensors.numpy import save_file
from scenario_kit import with_keys

import pipesim
from pipesim import ScenarioError
from pipesim.model.sources import build_graph
from pipesim.numerics.data import Feed, initial_weights
from pipesim.numerics.reference import run_reference
from pipesim.ops.base import Context
from pipesim.ops.lookups import DotInteraction

FP32 = np.dtype(np.float32)


def small(sizes=None, **keys):
    recsys = {"tables": [50, 70], "width": 8, "lookups": [1, 5]}
    if not (sizes or {}).get("lookups_only"):
        recsys |= {"dense_features": 6, "bottom": [16], "top": [16]}
    scenario = {
        "model": {"recsys": recsys | (sizes or {})},
        "batch": {"micro_batch_size": 4, "batches_per_step": 2},
        "hardware": {"device": "h100-sxm"},
        "parallel": {"pipeline": 3},
    }
    return with_keys(scenario, **keys)


def weights_bytes(graph, prefix):
    return sum(w.spec.size_bytes for name, w in graph.weights.items() if name.startswith(prefix))


@pytest.mark.parametrize(
    ("sizes", "table_bytes"),
    [
        ({}, 21_504_000),
        ({"quantize": "tables"}, 6_048_000),
        ({"quantize": "all", "scale_dtype": "fp16"}, 5_712_000),
    ],
)
def test_sizes_are_those_of_glows_test(sizes, table_bytes):
    graph = build_graph(pipesim.load("recsys", {f"model.recsys.{k}": v for k, v in sizes.items()}))
    assert weights_bytes(graph, "table") == table_bytes
    assert graph.parameters == 4_034_624 + 3_340_289 + 84_000 * 64
    assert graph.specs["interaction"].shape == (16, 185)
    is_quantized = sizes.get("quantize") == "all"
    assert weights_bytes(graph, "top.1.weight") == 1024 * (1024 + 4 if is_quantized else 4096)


@pytest.mark.parametrize(("name", "devices"), [("recsys", 5), ("recsys_quantized", 3)])
def test_bundled_scenarios_pass_and_respond_to_every_table(name, devices):
    run = pipesim.run(name)
    assert (run.parity.verdict, run.estimate.fits) == ("pass", True)
    assert len(run.estimate.devices) == devices

    graph, weights = run.estimate.setup.graph, run.parity.weights
    batch = {
        name: rows[:4] for name, rows in Feed(run.estimate.setup.job, graph, FP32).batch(0).items()
    }
    for table in (f"table.{index}" for index in range(10)):
        cleared = weights | {table: np.zeros_like(weights[table])}
        output = run_reference(graph, cleared, batch, Context()).outputs["top.4"]
        assert abs(output - run.parity.outputs["top.4"][:4]).max() > 1e-3


@pytest.mark.parametrize("quantize", ["none", "all"])
def test_the_interaction_is_not_run_again_for_each_table(quantize, monkeypatch):
    calls, forward = [], DotInteraction.forward
    monkeypatch.setattr(
        DotInteraction, "forward", lambda *given: calls.append(1) or forward(*given)
    )
    assert pipesim.verify(small({"tables": [50] * 40, "quantize": quantize})).verdict == "pass"
    assert len(calls) < 10


@pytest.mark.parametrize("scale", [0, 1e-14])
def test_one_table_among_many_that_nothing_responds_to_is_found(scale, tmp_path):
    scenario = small({"tables": [50] * 12})
    weights = initial_weights(build_graph(pipesim.load(scenario)), 0, FP32)
    weights["table.7"] *= scale
    save_file(weights, path := tmp_path / "weights.safetensors")
    parity = pipesim.verify(with_keys(scenario, model__weights=str(path)))
    assert parity.verdict == "inconclusive"
    assert "does not respond to the input 'feature.7'" in parity.message


def test_a_dead_output_is_inconclusive_and_names_its_layer():
    run = pipesim.run("recsys_dead_output")
    assert run.ok
    assert run.parity.verdict == "inconclusive"
    assert "dies in layer 'top.4'" in run.parity.message


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"lookups_only": True},
        {"gathered_weights": 10},
        {"features": [0, 1, {"table": 0, "lookups": [0, 2]}]},
        {"quantize": "tables", "gathered_weights": 10},
        {"quantize": "all", "scale_dtype": "fp16", "output": "linear"},
    ],
    ids=str,
)
def test_each_variant_passes(sizes, dtype):
    run = pipesim.run(small(sizes, model__dtype=dtype))
    assert run.ok
    assert pipesim.estimate(run.to_dict()["scenario"]).step_time_s == run.estimate.step_time_s
    error = run.parity.error_against_fp32
    assert 1e-5 < error < 0.05 if "quantize" in sizes else error is None


def test_a_shared_table_trains_as_a_tie():
    sizes = {"features": [0, 1, 0], "gathered_weights": 10}
    scenario = small(sizes, training={"optimizer": "sgd", "lr": 0.1}, parallel__pipeline=4)
    run = pipesim.run(scenario)
    assert run.ok
    assert [(tie.weight, tie.uses, tie.devices) for tie in run.estimate.ties] == [
        ("table.0", 2, [1, 2])
    ]
    assert pipesim.verify(run.to_dict()["scenario"]).losses == run.parity.losses
    faulty = pipesim.verify(with_keys(scenario, runtime={"tie_gradient": "none"}))
    assert faulty.cause == "tie-gradient-not-reduced"


def test_a_table_that_the_output_ignores_is_found(tmp_path):
    weights = initial_weights(build_graph(pipesim.load(small())), 0, FP32)
    pairs = weights["top.0.weight"][:, 8:].reshape(16, 3, 3)
    pairs[:, 2], pairs[:, :, 2] = 0, 0
    save_file(dict(weights), tmp_path / "deaf.safetensors")
    parity = pipesim.verify(small(model__weights=str(tmp_path / "deaf.safetensors")))
    assert parity.verdict == "inconclusive"
    assert "'feature.1'" in parity.message


def test_tables_too_large_to_run_verify_on_a_miniature():
    parity = pipesim.verify(small({"tables": [10**9] * 2}))
    assert (parity.verdict, parity.miniature) == ("pass", True)


def lookups_file(folder, **changes):
    arrays = {"indptr": [0, 2, 2, 3, 4, 5, 6, 7, 8], "indices": [3, 3, 0, 1, 2, 4, 5, 49]} | changes
    np.savez(folder / "data.npz", **{f"feature.0.{part}": each for part, each in arrays.items()})
    return {"batch__data": str(folder / "data.npz"), "parallel__pipeline": 2}


def test_lookups_come_from_batch_data(tmp_path):
    parity = pipesim.verify(small({"tables": [50], "lookups_only": True}, **lookups_file(tmp_path)))
    table = parity.weights["table.0"]
    assert np.allclose(parity.outputs["pooled"][[0, 1, 7]], [2 * table[3], 0 * table[0], table[49]])


@pytest.mark.parametrize(
    ("sizes", "changes", "complaint"),
    [
        ({}, {"indices": [0, 1, 2, 3, 4, 5, 6, 50]}, "index 50, outside 0 to 49"),
        ({}, {"indptr": [0, 8]}, "has 1 rows, but a step takes 8"),
        ({"gathered_weights": 5}, {"data": range(8)}, "holds 5, but gathered weights"),
    ],
)
def test_bad_lookups_are_refused(tmp_path, sizes, changes, complaint):
    sizes = {"tables": [50], "lookups_only": True} | sizes
    with pytest.raises(ScenarioError, match=complaint):
        pipesim.estimate(small(sizes, **lookups_file(tmp_path, **changes)))


@pytest.mark.parametrize(
    ("scenario", "complaint"),
    [
        (small({"features": [0, 2]}), "reads table 2"),
        (small({"features": [1]}), "no feature reads table 0"),
        (small({"lookups": [5, 1]}), "fewest lookups first"),
        (small({"lookups_only": True, "top": [8]}), "Remove `top`"),
        (small({"scale_dtype": "fp16"}), "Set `quantize`"),
        (small({"quantize": "tables"}, training={"lr": 0.1}), "cannot train"),
        (small(training={"loss": "cross_entropy"}), "one score"),
    ],
)
def test_contradictions_are_refused(scenario, complaint):
    with pytest.raises(ScenarioError, match=complaint):
        pipesim.estimate(scenario)
