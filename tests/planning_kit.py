"""Random planning problems, and every layout of one by plain enumeration."""

import random
from itertools import combinations_with_replacement, islice, pairwise, product

import pytest
from parity_kit import random_graph, random_transformer
from scenario_kit import with_keys

import pipesim
from pipesim import ScenarioError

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
    "parallel.context": [1, 2, 4],
    "parallel.expert": [1, 2, 4],
    "parallel.expert_tensor": [1, 2, 3, 4],
    "parallel.zero": [0, 1, 2, 3],
    "parallel.sequence": [False, True],
    "batch.micro_batch_size": [1, 2, 3, 4, 6, 12],
    "training.recompute": ["none", "selective", "selective-op", "full"],
    "pipeline.schedule": ANY_PLACEMENT + OWN_PLACEMENT,
}
USUAL_OVERLAP = {
    "generic": ["data", "pipeline", "expert"],
    "megatron": ["data", "pipeline"],
    "pytorch": ["data", "pipeline"],
    "deepspeed": False,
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
    scenario["runtime"]["overlap"] = USUAL_OVERLAP[framework]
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
        "parallel.context": 1,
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
    if model.get("transformer", {}).get("experts"):
        stated |= {"parallel.expert": 1, "parallel.expert_tensor": 1}
    left_open = draw.sample(sorted(stated), 4)
    stated = {"parallel.expert": 1, "parallel.expert_tensor": 1} | stated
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


def every_config(scenario, left_open):
    """On all the devices or fewer. ZeRO's groups are whole nodes."""
    count, node = (scenario["hardware"][key] for key in ("count", "devices_per_node"))
    for *values, data in product(*(CHOICES[key] for key in left_open), range(1, count + 1)):
        chosen = with_keys(scenario, **dict(zip(left_open, values, strict=True)))
        parallel = chosen["parallel"]
        replica = parallel["tensor"] * parallel["context"]
        if parallel["pipeline"] * replica * data > count or parallel["expert_tensor"] > node:
            continue
        chosen = with_keys(chosen, hardware__count=parallel["pipeline"] * replica * data)
        yield chosen
        for shard in range(1, data) if parallel["zero"] else ():
            if (
                data % shard == 0
                and shard * replica % node == 0
                and shard * parallel["context"] > 1
            ):
                yield with_keys(chosen, parallel__shard=shard)


def every_layout(scenario, left_open):
    model = scenario["model"]
    units = model["transformer"]["layers"] if "transformer" in model else len(model["layers"])
    for chosen in every_config(scenario, left_open):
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


def has_settings_for(job):
    framework, parallel = job.framework, job.parallel
    axes = {"context": parallel.context > 1, "shard": parallel.shard}
    axes["sequence"] = parallel.sequence and parallel.tensor > 1
    axes["expert"] = parallel.expert * parallel.expert_tensor > 1
    policy = job.training.recompute if job.training else "none"
    has_policy = framework.is_ideal or policy in framework.recompute_policies
    return has_policy and all(framework.has_axis(key) for key in axes if axes[key])


def every_estimate(scenario, left_open):
    for layout in every_layout(scenario, left_open):
        try:
            estimate = pipesim.estimate(layout)
        except ScenarioError:
            continue
        batch, replicas = estimate.scenario.batch, estimate.scenario.parallel.data
        if batch.global_size % (batch.micro_batch_size * replicas):
            continue  # plans have whole micro-batches
        if not has_settings_for(estimate.job):
            continue
        if not any("would refuse" in warning for warning in estimate.warnings):
            yield estimate.step_time_s, estimate.peak_memory_bytes


TRAITS = {
    "shared blocks": lambda model, sizes: sizes.get("distinct_blocks", 99) < sizes.get("layers", 0),
    "unlike blocks": lambda model, sizes: sizes.get("family") == "toy",
    "frozen weights": lambda model, sizes: model.get("frozen") == ["embed"],
    "experts": lambda model, sizes: sizes.get("experts"),
    "no transformer": lambda model, sizes: not sizes,
}


def seed_of(trait_or_seed):
    """A trait stands for the first seed whose model has it, whatever families there are."""
    if trait_or_seed not in TRAITS:
        return trait_or_seed
    models = (random_case(random.Random(each), 0)[0]["model"] for each in range(1000))
    has = TRAITS[trait_or_seed]
    return next(i for i, model in enumerate(models) if has(model, model.get("transformer", {})))


def seeds(in_all):
    return [*TRAITS, *(pytest.param(each, marks=pytest.mark.slow) for each in range(in_all))]
