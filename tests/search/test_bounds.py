"""No bound at any level of the search tree is above what the engine finds."""

import random
from math import inf

import numpy as np
import pytest
from expert_kit import mixtral_8x7b
from planning_kit import random_case, seed_of, seeds
from scenario_kit import tiny_lm, with_keys

import pipesim
from pipesim.search.plan import splits
from pipesim.search.plan.candidates import Candidate, Degrees, LayerSharding
from pipesim.search.plan.explorer import Explorer, Leaf
from pipesim.search.plan.tree import Tree
from pipesim.search.plan.trials import Expansion

pytestmark = pytest.mark.usefixtures("toy_family")


def random_leaves(explorer, draw, count):
    """A leaf's bound is the highest on the way down to it."""
    tree = Tree(explorer)
    roots = list(tree.roots())
    for _ in range(20 * count):
        nodes = roots
        while nodes and not isinstance((node := draw.choice(nodes)).below, Leaf):
            nodes = [each for each in node.below(node.bound_s, inf) if each.bound_s < inf]
        if nodes:
            yield node.below
            if not (count := count - 1):
                return


def run(explorer, candidate, split):
    found, machine = Expansion(), explorer.machine(candidate.config.degrees.pipeline)
    result = found.simulate(explorer.space, candidate, tuple(split.tolist()), machine)
    # Which stages share a weight depends on the split.
    assert all("would refuse" in error.message for error in found.errors)
    return result


def check_leaf(explorer, leaf, some_splits):
    bounds = explorer.lines(leaf.candidate).bounds
    for split in some_splits:
        if result := run(explorer, leaf.candidate, split):
            lower, step_s = bounds.of(split[None]), result.timeline.makespan_s * (1 + 1e-9)
            assert (lower.excess_bytes[0] <= result.excess_bytes).all()
            assert max(lower.step_s[0], bounds.longest_path_s(split[None])[0]) <= step_s
            assert leaf.bound_s <= step_s or result.excess_bytes.max() > 0, leaf
            bounds.learn(split, result.program, result.timeline)


def every_split(bounds):
    return splits.every_split(bounds, np.full(bounds.slots.devices, bounds.spare_units))


@pytest.mark.parametrize("seed", seeds(120))
def test_in_small_problems(seed):
    draw = random.Random(seed := seed_of(seed))
    scenario, _ = random_case(draw, 0)
    scenario = with_keys(scenario, parallel={}, pipeline={})
    del scenario["batch"]["micro_batch_size"]
    scenario.get("training", {}).pop("recompute", None)
    if seed % 2:
        del scenario["runtime"]["overlap"]
    if seed % 6 == 0:  # the schedules that are tried only where they are named
        schedule = draw.choice(["auto", "pipedream"])
        scenario = with_keys(scenario, pipeline__schedule=schedule, runtime__framework="generic")
    explorer = Explorer(pipesim.load(scenario))
    for leaf in random_leaves(explorer, draw, 12):
        listed = every_split(explorer.lines(leaf.candidate).bounds)
        check_leaf(explorer, leaf, draw.choices(listed, k=3))


@pytest.mark.parametrize("framework", ["megatron", "generic", "torchtitan", "deepspeed"])
@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "deepseek_v3", "num_hidden_layers": 12, "n_routed_experts": 32},
        pytest.param({"model_type": "mixtral", "num_hidden_layers": 8}, marks=pytest.mark.slow),
        pytest.param({"model_type": "llama"}, marks=pytest.mark.slow),
        pytest.param({"model_type": "gemma3_text"}, marks=pytest.mark.slow),
        pytest.param({"model_type": "gpt2"}, marks=pytest.mark.slow),
    ],
    ids=lambda config: config["model_type"],
)
def test_in_real_models_over_all_axes(config, framework, request):
    scenario = {
        "model": {"huggingface": config, "dtype": "bf16"},
        "batch": {"global_size": 64, "seq": 1024},
        "hardware": {"device": "h100-sxm", "count": 64},
        "training": {"optimizer": "adamw"},
        "runtime": {"framework": framework},
    }
    explorer = Explorer(pipesim.load(scenario))
    count = 25 if request.node.get_closest_marker("slow") else 4
    leaves = list(random_leaves(explorer, random.Random(0), count))
    assert leaves
    for leaf in leaves:
        check_leaf(explorer, leaf, splits.first_guesses(explorer.lines(leaf.candidate), None)[0])


@pytest.mark.parametrize("frozen_blocks", [0, 1, 3])
@pytest.mark.parametrize("schedule", ["1f1b", "zb-v", "interleaved-1f1b", "dualpipe"])
def test_the_longest_path_stays_exact_behind_frozen_stages(schedule, frozen_blocks):
    scenario = tiny_lm(model__transformer__layers=5, model__transformer__tied=False)
    frozen = ["embed", *(f"block.{index}" for index in range(frozen_blocks))]
    scenario = with_keys(scenario, model__frozen=frozen, pipeline={"schedule": schedule})
    explorer = Explorer(pipesim.load(scenario))
    config = explorer.space.first.config
    candidate = Candidate(config, explorer.space.schedules.allowed(config)[-1])
    lines = explorer.lines(candidate)
    bounds, some = lines.bounds, every_split(lines.bounds)[:12]
    steps_s = np.array([run(explorer, candidate, each).timeline.makespan_s for each in some])
    assert (bounds.of(some).step_s <= bounds.longest_path_s(some) * (1 + 1e-9)).all()
    assert (bounds.longest_path_s(some) <= steps_s * (1 + 1e-9)).all()
    assert bounds.longest_path_s(some) == pytest.approx(steps_s, rel=0.02)
    assert lines.step_s <= steps_s.min()


@pytest.mark.parametrize(("overlap", "tolerance"), [(["data", "pipeline"], 0.02), (True, 0.1)])
def test_the_bounds_count_the_all_to_all_that_is_not_hidden(overlap, tolerance):
    scenario = mixtral_8x7b(pipeline={"schedule": "1f1b"}, runtime={"overlap": overlap})
    explorer, split = Explorer(pipesim.load(scenario)), np.full(4, 8)
    candidate = explorer.space.first
    step_s = run(explorer, candidate, split).timeline.makespan_s
    bound_s = explorer.lines(candidate).bounds.longest_path_s(split[None])[0]
    assert (1 - tolerance) * step_s < bound_s <= step_s * (1 + 1e-9)


def leaf_of(explorer, candidate):
    """With the highest bound on the way down to it."""
    nodes = list(Tree(explorer).roots())
    while nodes:
        node = nodes.pop()
        if isinstance(node.below, Leaf) and node.candidate == candidate:
            return node.below
        if not isinstance(node.below, Leaf):
            nodes += node.below(node.bound_s, inf)
    raise AssertionError(candidate)


@pytest.mark.parametrize("degrees", [(1, 4), (4, 1)], ids=["replicas", "stages"])
def test_the_bounds_count_what_a_slow_network_cannot_hide(degrees):
    scenario = with_keys(
        pipesim.load("plan_llama").stated(),
        model__transformer__layers=8,
        model__transformer__vocab=1024,
        batch={"global_size": 64, "micro_batch_size": 1, "seq": 4096},
        hardware={"device": "h100-sxm", "count": 4, "devices_per_node": 1, "network": "2 Gb/s"},
        parallel={"pipeline": degrees[0], "data": degrees[1], "zero": 0},
        pipeline={"schedule": "1f1b", "split": "even"},
        training__recompute="none",
        runtime={},
    )
    explorer = Explorer(pipesim.load(scenario))
    candidate = explorer.space.first
    assert candidate.config.degrees == Degrees(LayerSharding(), *degrees)
    step_s = run(explorer, candidate, np.full(degrees[0], 8 // degrees[0])).timeline.makespan_s
    assert 0.8 * step_s < leaf_of(explorer, candidate).bound_s <= step_s * (1 + 1e-9)


def test_the_bounds_know_which_schedule_torchtitan_pairs_passes_in():
    scenario = mixtral_8x7b(
        parallel__zero=2,
        pipeline={"schedule": "dualpipe-v"},
        training__recompute="none",
        runtime={"framework": "torchtitan"},
    )
    explorer = Explorer(pipesim.load(with_keys(scenario, pipeline={})))
    config = explorer.space.first.config
    (choice,) = (c for c in explorer.space.schedules.allowed(config) if c.schedule == "dualpipe-v")
    candidate, split = Candidate(config, choice), np.full(8, 4)
    bound_s = explorer.lines(candidate).bounds.longest_path_s(split[None])[0]
    assert bound_s <= run(explorer, candidate, split).timeline.makespan_s * (1 + 1e-9)
