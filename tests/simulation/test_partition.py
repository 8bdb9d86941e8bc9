"""Stages, splits and ties."""

from itertools import combinations, pairwise

import numpy as np
import pytest
from scenario_kit import tiny_lm

import pipesim
from pipesim.partition.split import balanced_counts, by_counts


def layers_of(**keys):
    return [stage.layers for stage in pipesim.estimate(tiny_lm(**keys)).stages]


def test_an_even_split_gives_the_remainder_to_the_earliest_stages():
    assert layers_of(parallel__pipeline=3) == [
        ["embed", "block.0", "block.1"],
        ["block.2"],
        ["block.3", "norm", "head"],
    ]


def test_the_embedding_and_the_head_may_stand_alone():
    listed = layers_of(parallel__pipeline=3, pipeline__split=[0, 4, 0])
    written = [{"layers": names} for names in (["embed"], ["block.0..3"], ["norm", "head"])]
    assert listed == layers_of(parallel={}, pipeline__stages=written)
    assert (listed[0], listed[2]) == (["embed"], ["norm", "head"])


@pytest.mark.parametrize("seed", range(5))
def test_a_balanced_split_has_the_fastest_slowest_stage(seed):
    graph = pipesim.estimate(tiny_lm(model__transformer__layers=7)).setup.graph
    costs = np.random.default_rng(seed).uniform(1, 9, (3, len(graph.layers)))

    def slowest(counts):
        ends = np.cumsum([0, *map(len, by_counts(graph, counts))])
        return max(row[a:b].sum() for row, (a, b) in zip(costs, pairwise(ends), strict=True))

    splits = [np.diff([0, *cuts, 7]).tolist() for cuts in combinations(range(8), 2)]
    assert slowest(balanced_counts(graph, costs)) == pytest.approx(min(map(slowest, splits)))


@pytest.mark.parametrize(
    "pipeline", [{"schedule": "1f1b"}, {"schedule": "zb-v"}, {"placement": [0, 1, 0]}]
)
def test_a_balanced_split_has_the_shortest_step(pipeline):
    sizes = {"family": "llama", "layers": 7, "hidden": 2048, "heads": 16, "vocab": 128256}

    def estimate(split):
        keys = {"model__transformer": sizes, "batch__seq": 2048, "batch__batches_per_step": 6}
        return pipesim.estimate(tiny_lm(pipeline=pipeline | {"split": split}, **keys))

    balanced = estimate("balanced")
    cuts = combinations(range(8), len(balanced.stages) - 1)
    shortest_s = min(estimate(np.diff([0, *each, 7]).tolist()).step_time_s for each in cuts)
    assert balanced.step_time_s == pytest.approx(shortest_s)


@pytest.mark.parametrize("seed", range(3))
def test_a_narrow_search_of_a_deep_model_finds_the_same_split(seed, monkeypatch):
    graph = pipesim.estimate(tiny_lm(model__transformer__layers=200)).setup.graph
    costs = np.outer([1, 3, 1, 2], np.random.default_rng(seed).uniform(1, 9, len(graph.layers)))
    exact = balanced_counts(graph, costs)
    monkeypatch.setattr("pipesim.partition.split._WIDEST_WINDOW", 16)
    assert balanced_counts(graph, costs) == exact


def test_uses_on_one_device_share_a_tensor_and_others_hold_a_costly_copy():
    layout = {"parallel": {}, "pipeline__split": [2, 2, 0], "runtime__framework": "pytorch"}
    layout["runtime__tie_gradient"] = "sum"
    shared = pipesim.estimate(tiny_lm(pipeline__placement=[0, 1, 0], **layout))
    copied = pipesim.estimate(tiny_lm(pipeline__placement=[0, 1, 2], **layout))
    assert shared.parameters == copied.parameters
    (tie,), (copy,) = shared.ties, copied.ties
    assert (tie.uses, tie.devices, tie.copy_bytes, tie.reduction_s) == (2, [0], 0, 0)
    assert (copy.uses, copy.devices, copy.copy_bytes) == (2, [0, 2], 37 * 16 * 4)
    assert copy.broadcast_s > 0
    assert copied.devices[0].idle.tie_reduction_s == pytest.approx(copy.reduction_s) != 0
    assert copied.devices[2].peak_by_kind_bytes["tied_copies"] >= copy.copy_bytes


def test_a_tensor_that_skips_a_stage_travels_straight_to_its_reader():
    layers = [
        {"name": "a", "op": "linear", "width": 4},
        {"name": "b", "op": "linear", "width": 4},
        {"name": "sum", "op": "add", "inputs": ["a", "b"]},
    ]
    model = {"inputs": {"x": {"shape": [4]}}, "layers": layers}
    result = pipesim.run(tiny_lm(model=model, parallel__pipeline=3))
    assert {edge[:2] for edge in result.estimate.setup.partition.edges} == {(0, 1), (0, 2), (1, 2)}
    assert result.parity.verdict == "pass"


def test_a_weight_named_once_gets_a_warning():
    overrides = {"model.layers.2": {"name": "project", "op": "linear", "weight": "w", "width": 9}}
    warnings = pipesim.estimate(pipesim.load("weight_sharing", overrides)).warnings
    assert any("'word_embedding' is used only by 'embed'" in warning for warning in warnings)
