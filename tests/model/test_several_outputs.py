"""A layer with several outputs, against the same operators as layers of one output each."""

import numpy as np
import pytest
from scenario_kit import with_keys

import pipesim
from pipesim.model import layers
from pipesim.model.building import BodyBuilder, layer
from pipesim.model.graph import Graph
from pipesim.model.objective import with_loss
from pipesim.ops.activations import Silu
from pipesim.ops.matmul import Linear

WIDTH = 16
LAYERS = [
    {"name": "fc", "op": "linear", "width": WIDTH, "bias": False},
    {"name": "act", "op": "silu"},
    {"name": "gate", "op": "silu", "inputs": ["x"]},
    {"name": "middle", "op": "linear", "width": WIDTH, "inputs": ["act"]},
    {"name": "sum", "op": "add", "inputs": ["middle", "fc"]},
    {"name": "out", "op": "multiply", "inputs": ["sum", "gate"]},
]
TRAINING = {"optimizer": "sgd", "lr": 0.1, "loss": "squared_error"}
BUILD = layers.build


def fused(scenario):
    """The first three layers as one. Its outputs are `act`, `fc`, which `act` reads too, and
    `gate`, which depends on no weight."""
    apart = BUILD(scenario)
    body = BodyBuilder(apart.dtype, "x")
    fc = body.add("fc", Linear(), "x", body.weight("weight", WIDTH, WIDTH))
    outputs = body.add("act", Silu(), fc), fc, body.add("gate", Silu(), "x")
    first = layer("act", body.build(*outputs), "x", ties={"weight": "fc.weight"})
    renamed = dict(zip(outputs, first.outputs, strict=True))
    rest = [x._replace(inputs=tuple(renamed.get(n, n) for n in x.inputs)) for x in apart.layers[3:]]
    graph = Graph({"x": apart.inputs["x"]}, (first, *rest), apart.outputs, apart.dtype)
    return with_loss(graph, scenario.training.loss) if scenario.training else graph


def both_ways(monkeypatch, **keys):
    scenario = {
        "model": {"inputs": {"x": {"shape": [WIDTH]}}, "layers": LAYERS, "dtype": "fp64"},
        "batch": {"micro_batch_size": 8, "batches_per_step": 4},
        "hardware": {"device": "tpu-v4"},
    }
    scenario = with_keys(scenario, **keys)
    apart = pipesim.run(with_keys(scenario, pipeline__split=[3, 1, 2]))
    monkeypatch.setattr(layers, "build", fused)
    return apart, pipesim.run(with_keys(scenario, pipeline__split=[1, 1, 2]))


@pytest.mark.parametrize("schedule", ["1f1b", "zb-h1"])
def test_it_trains_and_costs_the_same(monkeypatch, schedule):
    apart, joined = both_ways(monkeypatch, training=TRAINING, pipeline__schedule=schedule)
    edges = {edge[:2]: edge.tensors for edge in joined.estimate.setup.partition.edges}
    assert edges == {(0, 1): ("act",), (0, 2): ("act:1", "act:2"), (1, 2): ("middle",)}
    assert {"act", "act:1", "act:2"} - joined.estimate.setup.graph.needs_gradient == {"act:2"}
    assert joined.parity.verdict == "pass"
    assert joined.parity.losses == pytest.approx(apart.parity.losses, rel=1e-12)
    for one, other in zip(apart.estimate.stages, joined.estimate.stages, strict=True):
        assert other.activation_bytes == one.activation_bytes
        assert other.forward_s == pytest.approx(one.forward_s)
        assert other.weight_grad_s == pytest.approx(one.weight_grad_s)


def test_it_is_recomputed(monkeypatch):
    apart, joined = both_ways(monkeypatch, training=TRAINING | {"recompute": "full"})
    assert joined.parity.verdict == "pass"
    assert np.allclose(joined.parity.weights["fc.weight"], apart.parity.weights["fc.weight"])


def test_each_output_keeps_its_place_in_the_arena(monkeypatch):
    apart, joined = both_ways(monkeypatch)
    assert joined.parity.verdict == "pass"
    assert np.array_equal(joined.parity.outputs["out"], apart.parity.outputs["out"])
    peaks = [[each.peak_memory_bytes for each in run.estimate.devices] for run in (apart, joined)]
    assert peaks[0] == peaks[1]
