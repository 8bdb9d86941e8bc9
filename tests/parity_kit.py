"""Scenarios for the tests of parity: seeded random ones, and one too big to run."""

import math
import random

import numpy as np
from scenario_kit import tiny_lm, with_keys

from pipesim.model.families import FAMILIES

ONE_CHUNK = ["gpipe", "1f1b", "zb-h1", "lockstep", "auto"]
LOOPED = ["interleaved-1f1b", "interleaved-zb", "looped-bfs"]
FOLDED = ["zb-v", "dualpipe-v"]


SMALL_PARTS = {"window": 3, "chunk": 2, "temperature_interval": 2, "logit_cap": 0.2}
SMALL_PARTS |= {"q_lora_rank": 5, "kv_lora_rank": 6, "value_width": 3, "head_width": 4}
SMALL_PARTS |= {"rope_width": 2, "expert_ffn": 12, "shared_ffn": 12, "swiglu_limit": 0.05}
SMALL_PARTS |= {"experts": 12, "experts_per_token": 2, "expert_groups": 2, "groups_per_token": 1}


def small_parts(rng, family, layers):
    """Of the parts that the family has, sizes that show on a few tokens, in random blocks."""
    own = FAMILIES[family].defaults
    sizes = {key: size for key, size in SMALL_PARTS.items() if key in own}
    for key in ("local_layers", "no_rope_layers", "dense_layers"):
        if key in own:
            sizes[key] = [index for index in range(layers - 1) if rng.random() < 0.5]
    return sizes


def random_transformer(rng, stages):
    family = rng.choice(list(FAMILIES))
    layers = stages + rng.randrange(3)
    sizes = {"family": family, "layers": layers, "hidden": 8, "heads": 2, "ffn": 12, "vocab": 19}
    sizes["tied"] = rng.random() < 0.85
    if rng.random() < 0.3 and "dense_layers" not in FAMILIES[family].defaults:
        sizes["distinct_blocks"] = rng.randint(1, layers)
        if family == "toy":  # only blocks of one kind can share weights
            sizes["distinct_blocks"] = min(layers, 3)
    if not FAMILIES[family].is_encoder and rng.random() < 0.2:
        sizes["extra_heads"] = 1
    model = {
        "transformer": sizes | small_parts(rng, family, layers),
        "dropout": rng.choice([0, 0.1]),
    }
    if rng.random() < 0.15:
        model["frozen"] = [rng.choice(["embed", "block.0", "*.norm.*"])]
    elif rng.random() < 0.1:
        model["lora"] = {"rank": 2}
    return model, layers


def random_graph(rng, stages):
    """Residual layers with skips, some of which share a weight."""
    layers = [{"name": "l0", "op": "embedding", "weight": "table", "vocab": 11, "width": 6}]
    for index in range(1, stages + rng.randrange(1, 3)):
        shared = {"weight": rng.choice(["a", "b"])} if rng.random() < 0.5 else {}
        skip = f"l{rng.randrange(index)}"
        layers += [
            {"name": f"norm{index}", "op": "rms_norm"},
            {"name": f"fc{index}", "op": "linear", "width": 6} | shared,
            {"name": f"act{index}", "op": rng.choice(["relu", "silu", "gelu_tanh"])},
            {"name": f"drop{index}", "op": "dropout", "rate": 0.1},
            {"name": f"l{index}", "op": "add", "inputs": [f"drop{index}", skip]},
        ]
    layers.append({"name": "head", "op": "linear", "weight": "table", "bias": False})
    return {"inputs": {"tokens": {"shape": [5], "dtype": "int"}}, "layers": layers}, len(layers)


def random_scenario(seed):
    rng = random.Random(seed)
    schedule = rng.choice([*ONE_CHUNK, *LOOPED, *FOLDED, "dualpipe"])
    devices = rng.choice([2, 4]) if schedule == "dualpipe" else rng.randint(1, 4)
    chunks = rng.choice([2, 3]) if schedule in LOOPED else 2 if schedule in FOLDED else 1
    pipeline, stages = {"schedule": schedule}, devices * chunks
    if schedule in ONE_CHUNK and rng.random() < 0.3:
        pipeline["placement"] = [*range(devices), rng.randrange(devices)]
        stages += 1
    is_graph = rng.random() < 0.3
    model, units = (random_graph if is_graph else random_transformer)(rng, stages)
    cuts = [0, *sorted(rng.sample(range(1, units), stages - 1)), units]
    pipeline["split"] = np.diff(cuts).tolist()
    batch = {"micro_batch_size": rng.randint(1, 3), "batches_per_step": rng.randint(1, 6)}
    replicas = {"data": rng.choice([1, 1, 2, 3]), "zero": rng.randrange(4)}
    scenario = {
        "seed": seed,
        "model": model | {"dtype": rng.choice(["fp32", "fp32", "fp64", "bf16", "fp16"])},
        "batch": batch | {"padding": rng.choice([0, 0.3])} | ({} if is_graph else {"seq": 5}),
        "hardware": {"device": "h100-sxm"},
        "parallel": {"pipeline": devices} | replicas,
        "pipeline": pipeline,
        "training": {
            "optimizer": rng.choice(["sgd", "adamw"]),
            "lr": 0.01,
            "clip_grad_norm": rng.choice([None, 0.05, 0.05, 100]),
            "recompute": rng.choice(["none", "selective", "full"]),
        },
        "runtime": {"sends": rng.choice(["async", "blocking"])},
    }
    scenario = scenario if is_graph or rng.random() < 0.5 else with_tensor_ranks(rng, scenario)
    scenario = with_other_steps(random.Random(f"steps {seed}"), scenario)
    return with_expert_ranks(random.Random(f"experts {seed}"), scenario)


def with_expert_ranks(rng, scenario):
    """Any degrees that the devices and the experts allow, and mostly a balancing loss."""
    sizes, parallel = scenario["model"].get("transformer", {}), scenario["parallel"]
    if "experts" not in sizes:
        return scenario
    devices = parallel.get("tensor", 1) * parallel.get("context", 1)
    devices *= parallel.get("shard", parallel["data"])
    expert = math.gcd(devices, rng.choice([2, 6, 12]))
    return with_keys(
        scenario,
        parallel__expert=expert,
        parallel__expert_tensor=math.gcd(devices // expert, rng.choice([1, 2, 6])),
        training__aux_loss=rng.choice([0, 0.001, 0.1]),
    )


def with_other_steps(rng, scenario):
    """Context ranks, ZeRO groups, rounds, a short last micro-batch and a resume, each at times."""
    batch, parallel, keys = scenario["batch"], scenario["parallel"], {}
    is_transformer = "transformer" in scenario["model"]
    if is_transformer and rng.random() < 0.3:
        keys["parallel__context"] = context = rng.choice([2, 2, 3])
        keys["batch__seq"] = context * math.lcm(2, parallel.get("tensor", 1))
        keys["runtime__context_exchange"] = rng.choice(["ring", "all-gather"])
    if parallel["data"] == 2 and parallel.get("expert", 1) == 1 and rng.random() < 0.4:
        keys |= {"parallel__data": 4, "parallel__shard": 2}
    keys["batch__rounds"] = rounds = rng.choice([1, 1, 1, 2])
    replicas = keys.get("parallel__data", parallel["data"])
    keys["batch__batches_per_step"] = count = -(-batch["batches_per_step"] // rounds)
    samples = batch["micro_batch_size"] * count * rounds
    if batch["micro_batch_size"] > 1 and rng.random() < 0.3:
        keys["batch__global_size"] = replicas * (samples := samples - 1)
    if rng.random() < 0.25:
        earlier = {
            "pipeline": rng.randint(1, parallel["pipeline"]),
            "data": math.gcd(replicas * samples, rng.choice([1, 2, 3])),
            "tensor": parallel.get("tensor", 1) if rng.random() < 0.5 else 1,
            "zero": rng.randrange(4),
        }
        keys["training__resume"] = {"step": 1, "parallel": earlier}
    return with_keys(scenario, **keys)


def with_tensor_ranks(rng, scenario):
    """Of the two vocabularies, the smaller leaves all ranks but the first with only padding."""
    tensor, sequence = rng.choice([2, 2, 3, 4]), rng.random() < 0.6
    heads = 6 if tensor == 3 else 4
    kv_heads = rng.choice([1, heads // 2, heads])
    if "kv_lora_rank" in scenario["model"]["transformer"]:
        kv_heads = heads
    sizes = {
        "hidden": 2 * heads,
        "heads": heads,
        "kv_heads": kv_heads,
        "vocab": rng.choice([19, 150]),
    }
    return with_keys(
        scenario,
        model__transformer=scenario["model"]["transformer"] | sizes,
        batch__seq=heads if sequence else 5,
        parallel__tensor=tensor,
        parallel__sequence=sequence,
    )


def huge(**keys):
    sizes = {
        "family": "llama",
        "layers": 24,
        "hidden": 8192,
        "heads": 64,
        "kv_heads": 8,
        "tied": True,
    }
    return with_keys(tiny_lm(model__transformer=sizes, batch__seq=4096, parallel__data=512), **keys)
