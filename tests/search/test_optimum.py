"""The plan against a plain enumeration through `estimate`, which shares none of its code."""

import random
from itertools import combinations_with_replacement, islice, pairwise, product

import numpy as np
import pytest
from parity_kit import random_graph, random_transformer
from scenario_kit import tiny_lm, with_keys

import pipesim
from pipesim import ScenarioError
from pipesim.search.plan.candidates import Candidate
from pipesim.search.plan.explorer import Explorer
from pipesim.search.plan.split_search import estimate_layout
from pipesim.search.plan.splits import every_split

pytestmark = pytest.mark.usefixtures("toy_family")

ANY_PLACEMENT = ["1f1b", "zb-h1", "gpipe", "lockstep"]
OWN_PLACEMENT = [
    "interleaved-1f1b",
    "interleaved-zb",
    "looped-bfs",
    "zb-v",
    "dualpipe-v",
    "dualpipe",
]
CHOICES = {
    "parallel.pipeline": [1, 2, 3, 4],
    "parallel.tensor": [1, 2, 4],
    "parallel.zero": [0, 1, 2, 3],
    "parallel.sequence": [False, True],
    "batch.micro_batch_size": [1, 2, 3, 4, 6, 12],
    "training.recompute": ["none", "selective", "full"],
    "pipeline.schedule": ANY_PLACEMENT + OWN_PLACEMENT,
}


def random_model(draw):
    """The parity tests' own, widened until memory and traffic count, or one with two towers."""
    width, kind = draw.choice([64, 1024, 4096]), draw.random()
    if kind < 0.7:
        model, _ = random_transformer(draw, draw.choice([3, 4]))
        model |= {"frozen": ["embed", "block.0"][: 1 + (kind < 0.08)]} if kind < 0.16 else {}
        sizes = {"hidden": width, "heads": 4, "ffn": 2 * width, "vocab": draw.choice([512, 50_000])}
        return model | {"transformer": model["transformer"] | sizes, "dtype": "bf16"}
    if kind < 0.8:
        return random_graph(draw, 1)[0]
    layers = [
        {"name": f"l{index}", "op": "linear", "width": width * draw.choice([1, 2, 8])}
        for index in range(draw.randint(4, 6))
    ]
    if draw.random() < 0.4:  # a second tower
        layers[2] |= {"inputs": ["x"], "width": layers[1]["width"]}
        layers[3] = {"name": "l3", "op": "add", "inputs": ["l1", "l2"]}
    return {"inputs": {"x": {"shape": [256, width]}}, "layers": layers}


def random_case(draw, most):
    """A scenario that leaves open the split and some keys, for `most` layouts, and those keys."""
    count, model = draw.choice([2, 3, 4, 4]), random_model(draw)
    framework = draw.choice(["generic", "generic", "megatron", "pytorch", "deepspeed"])
    scenario = {
        "model": model,
        "batch": {"global_size": 12} | ({"seq": 512} if "transformer" in model else {}),
        "hardware": {"device": "a100-80gb", "count": count, "network": "200 Gb/s"},
        "runtime": {"framework": framework, "attention": draw.choice(["flash", "unfused"])},
    }
    scenario["hardware"]["devices_per_node"] = draw.choice([1, 2, 8])
    if draw.random() < 0.3:
        scenario["runtime"] |= {"overlap": draw.random() < 0.5}
        scenario["runtime"] |= {"sends": draw.choice(["async", "blocking"])}
    if draw.random() < 0.2:
        scenario["variation"] = {"slow_devices": {0: draw.choice([0.5, 1.6])}}
    if framework == "pytorch":  # which the plan would add by itself
        scenario["runtime"] |= {"tie_gradient": "sum", "scale_grads": False}
    stated = {
        "parallel.pipeline": 2 if count == 4 and draw.random() < 0.6 else count,
        "parallel.tensor": 1,
        "parallel.zero": draw.choice([0, 1]),
        "parallel.sequence": False,
        "batch.micro_batch_size": draw.choice([1, 2]),
        "training.recompute": draw.choice(["none", "full"]),
        "pipeline.schedule": draw.choice(CHOICES["pipeline.schedule"])
        if framework in ("generic", "pytorch")
        else "1f1b",
    }
    if draw.random() < 0.85:
        scenario["training"] = {"optimizer": "adamw", "clip_grad_norm": 1.0}
        scenario["runtime"] |= {"clip_norm": "global"}
    else:
        del stated["training.recompute"]
        stated["parallel.zero"] = 0
        for key in ("frozen", "lora"):
            model.pop(key, None)
    if "layers" in model:
        del scenario["runtime"]["attention"]
    left_open = draw.sample(sorted(stated), 4)
    stated["parallel.expert"] = 1  # the brute force does not spread experts
    while True:
        case = with_keys(scenario, **{key: stated[key] for key in stated if key not in left_open})
        if not left_open or not any(islice(every_layout(case, left_open), most, None)):
            return case, left_open
        left_open.pop()


def shares_weights(model):
    if sizes := model.get("transformer"):
        has_shared_blocks = sizes.get("distinct_blocks", sizes["layers"]) < sizes["layers"]
        return sizes["tied"] or has_shared_blocks or "extra_heads" in sizes
    return any("weight" in layer for layer in model["layers"])


def every_layout(scenario, left_open):
    model = scenario["model"]
    units = model["transformer"]["layers"] if "transformer" in model else len(model["layers"])
    for values in product(*(CHOICES[key] for key in left_open)):
        chosen = with_keys(scenario, **dict(zip(left_open, values, strict=True)))
        devices, schedule = chosen["parallel"]["pipeline"], chosen["pipeline"]["schedule"]
        ring = list(range(devices))
        options = [({"chunks": chunks}, devices * chunks) for chunks in (1, 2)]
        if schedule in ("interleaved-1f1b", "interleaved-zb", "looped-bfs") and devices > 1:
            options += [({"chunks": chunks}, devices * chunks) for chunks in (3, 4)]
        if schedule == "interleaved-1f1b" and chosen["runtime"]["framework"] == "megatron":
            del options[0]  # it cannot interleave one chunk
        if schedule in ANY_PLACEMENT and "pipeline.schedule" not in left_open:
            del options[1]
        if schedule == "dualpipe":
            options = [({}, devices)]
        if schedule in ANY_PLACEMENT and shares_weights(model) and devices > 1:
            options += [
                ({"placement": each}, len(each)) for each in ([*ring, 0], ring + ring[::-1])
            ]
        for keys, stages in options:
            for cuts in combinations_with_replacement(range(units + 1), stages - 1):
                split = [end - start for start, end in pairwise([0, *cuts, units])]
                if all(split[1:-1]):
                    yield with_keys(chosen, pipeline={"schedule": schedule, "split": split} | keys)


def every_estimate(scenario, left_open):
    for layout in every_layout(scenario, left_open):
        try:
            estimate = pipesim.estimate(layout)
        except ScenarioError:
            continue
        batch, replicas = estimate.scenario.batch, estimate.scenario.parallel.data
        if batch.global_size % (batch.micro_batch_size * replicas):
            continue  # plans have whole micro-batches
        if not any("would refuse" in warning for warning in estimate.warnings):
            yield estimate.step_time_s, estimate.peak_memory_bytes


TRAITS = {
    "shared blocks": lambda model, sizes: sizes.get("distinct_blocks", 99) < sizes.get("layers", 0),
    "unlike blocks": lambda model, sizes: sizes.get("family") == "toy",
    "frozen weights": lambda model, sizes: model.get("frozen") == ["embed"],
    "no transformer": lambda model, sizes: not sizes,
}


@pytest.fixture
def seed(request, toy_family):
    """A trait stands for the first seed whose model has it, whatever families there are."""
    if request.param not in TRAITS:
        return request.param
    models = (random_case(random.Random(each), 0)[0]["model"] for each in range(1000))
    has = TRAITS[request.param]
    return next(i for i, model in enumerate(models) if has(model, model.get("transformer", {})))


def seeds(in_all):
    return [*TRAITS, *(pytest.param(each, marks=pytest.mark.slow) for each in range(in_all))]


@pytest.mark.parametrize("seed", seeds(60), indirect=True)
def test_the_plan_is_the_exhaustive_optimum(seed, request):
    most = 1000 if request.node.get_closest_marker("slow") else 150
    scenario, left_open = random_case(random.Random(seed), most)
    found = np.array(list(every_estimate(scenario, left_open)))
    if not len(found):
        with pytest.raises(ScenarioError):
            pipesim.plan(scenario)
        return
    times_s, peaks_bytes = found.T
    for capacity_bytes in np.quantile(peaks_bytes, [1, 0.3, 0], method="lower"):
        device = {"preset": "a100-80gb", "memory": float(capacity_bytes), "reserved": 0}
        result = pipesim.plan(with_keys(scenario, hardware__device=device), workers=1)
        best_s = times_s[peaks_bytes <= capacity_bytes].min()
        assert result.plans[0].step_time_s == pytest.approx(best_s, rel=1e-8)
        assert result.optimal


@pytest.mark.parametrize("seed", seeds(120), indirect=True)
def test_no_bound_is_above_what_the_engine_finds(seed):
    draw = random.Random(seed)
    scenario, _ = random_case(draw, 0)
    scenario = with_keys(scenario, parallel={}, pipeline={})
    del scenario["batch"]["micro_batch_size"]
    if seed % 6 == 0:  # the schedules that are tried only where they are named
        schedule = draw.choice(["auto", "pipedream"])
        scenario = with_keys(scenario, pipeline__schedule=schedule, runtime__framework="generic")
    explorer = Explorer(pipesim.load(scenario))
    space = explorer.space
    candidates = [
        Candidate(each, choice) for each in space.configs for choice in space.choices(each)
    ]
    for candidate in draw.choices(candidates, k=12):
        bounds = explorer.bounds(candidate)
        splits = every_split(bounds, np.full(candidate.config.pipeline, bounds.spare_units))
        bound_s = max(explorer.config_bound(candidate.config).bound_s, bounds.over_all_splits_s())
        for split in draw.choices(splits, k=3):
            try:
                estimate, _ = estimate_layout(space, candidate, tuple(split.tolist()))
            except ScenarioError as error:  # which stages share a weight depends on the split
                assert "would refuse" in error.message
                continue
            lower = bounds.of(split[None])
            excess_bytes = [d.peak_memory_bytes - d.capacity_bytes for d in estimate.devices]
            assert (lower.excess_bytes[0] <= excess_bytes).all()
            step_s = max(lower.step_s[0], bounds.longest_path_s(split[None])[0])
            assert step_s <= estimate.step_time_s * (1 + 1e-9)
            assert bound_s <= estimate.step_time_s * (1 + 1e-9) or not estimate.fits
            bounds.learn(split, estimate.setup.program, estimate.timeline)


@pytest.mark.parametrize("frozen_blocks", [0, 1, 3])
@pytest.mark.parametrize("schedule", ["1f1b", "zb-v", "interleaved-1f1b", "dualpipe"])
def test_the_longest_path_stays_exact_behind_frozen_stages(schedule, frozen_blocks):
    scenario = tiny_lm(model__transformer__layers=5, model__transformer__tied=False)
    frozen = ["embed", *(f"block.{index}" for index in range(frozen_blocks))]
    scenario = with_keys(scenario, model__frozen=frozen, pipeline={"schedule": schedule})
    explorer = Explorer(pipesim.load(scenario))
    config = explorer.space.configs[0]
    candidate = Candidate(config, explorer.space.choices(config)[-1])
    bounds = explorer.bounds(candidate)
    splits = every_split(bounds, np.full(2, bounds.spare_units))[:12]
    layouts = (estimate_layout(explorer.space, candidate, tuple(each.tolist())) for each in splits)
    steps_s = np.array([estimate.step_time_s for estimate, _ in layouts])
    assert (bounds.of(splits).step_s <= bounds.longest_path_s(splits) * (1 + 1e-9)).all()
    assert (bounds.longest_path_s(splits) <= steps_s * (1 + 1e-9)).all()
    assert bounds.longest_path_s(splits) == pytest.approx(steps_s, rel=0.02)
    assert bounds.over_all_splits_s() <= steps_s.min()
