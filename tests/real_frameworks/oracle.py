"""Trains an export in its real framework, and compares the updates with those of `verify`."""

from dataclasses import dataclass

import numpy as np
from real_frameworks.ranks import on_ranks
from safetensors.numpy import save_file
from scenario_kit import with_keys

import pipesim
from pipesim.search.prepare import prepare

STEPS = 2
FRAMEWORKS = {"megatron": "megatron", "deepspeed": "deepspeed", "torch": "pytorch"}
TRAINERS = {
    "megatron": "megatron_core:train",
    "deepspeed": "exported_job:train_in_deepspeed",
    "torch": "exported_job:train_in_torch",
}

GPT2 = {"family": "gpt2", "layers": 4, "hidden": 32, "heads": 4, "vocab": 256}
LLAMA = GPT2 | {"family": "llama", "kv_heads": 2, "ffn": 48}
TIED_LLAMA = {"model__transformer": LLAMA | {"tied": True}}
CLIPPED = {"training__clip_grad_norm": 0.05, "training__lr": 10.0}
# A Llama, since a key's bias has no gradient but rounding, which Adam would blow up.
ADAMW = TIED_LLAMA | {"training": {"optimizer": "adamw", "lr": 0.01, "weight_decay": 0.5}}
REPLICATED = {"parallel__data": 2}
# The second input joins late, and the first layer's output skips a stage.
BRANCHED = {
    "model": {
        "inputs": {"x": {"shape": [4]}, "y": {"shape": [4]}},
        "layers": [
            {"name": "a", "op": "linear", "width": 4, "inputs": ["x"], "weight": "shared"},
            {"name": "b", "op": "linear", "width": 4},
            {"name": "c", "op": "add", "inputs": ["b", "y"]},
            {"name": "d", "op": "add", "inputs": ["c", "a"]},
            {"name": "e", "op": "linear", "width": 4, "weight": "shared"},
        ],
    },
    "batch__seq": None,
    "parallel__pipeline": 3,
    "pipeline__split": [1, 2, 2],
    "training__loss": "squared_error",
}

TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 1e-1}
"""Of a weight's update. The 16-bit ones are those of `pipesim compare`."""


@dataclass
class Case:
    """What a rank gets."""

    text: str
    settings: dict
    model: object
    before: dict
    predicted: dict
    data: dict

    def batch(self, step, replica, replicas):
        """As `verify` deals them: a step's rows go to one replica after another."""
        return {
            name: rows.reshape(STEPS, replicas, -1, *rows.shape[1:])[step, replica]
            for name, rows in self.data.items()
        }


def scenario_for(to, **keys):
    scenario = {
        "model": {"transformer": GPT2},
        "batch": {"micro_batch_size": 2, "batches_per_step": 4, "seq": 8},
        "hardware": {"device": "h100-sxm"},
        "parallel": {"pipeline": 2},
        "training": {"optimizer": "sgd", "lr": 0.2},
        "runtime": {"framework": FRAMEWORKS[to]},
    }
    return with_keys(scenario, **keys)


def assert_trains_as_verified(to, folder, **keys):
    errors, dtype = update_errors(to, folder, scenario_for(to, **keys))
    worst = max(errors, key=errors.get)
    assert all(error < TOLERANCES[dtype] for error in errors.values()), (worst, errors[worst])


def update_errors(to, folder, scenario, verified_with=None, trainer=None, stand_in=None):
    """For each rank's weights: how far the update is from the predicted one, over its size.

    `stand_in` is exported in the scenario's place, where the trainer knows what that leaves out.
    """
    setup = prepare(pipesim.load(scenario))
    before, data = _random_weights(setup.graph), _random_data(setup)
    save_file(before, folder / "weights.safetensors")
    np.savez(folder / "data.npz", **data)
    files = {
        "model.weights": folder / "weights.safetensors",
        "batch.data": folder / "data.npz",
    }
    keys = {key: str(path) for key, path in files.items()} | {"training.steps": STEPS}
    loaded = pipesim.load(scenario, keys)
    export = pipesim.export(stand_in or loaded, to)
    verified = loaded if stand_in else export.scenario
    predicted = dict(pipesim.verify(pipesim.load(verified, verified_with)).weights)
    model = setup.graph.transformer or setup.scenario.model.layers
    case = Case(export.text, export.settings, model, before, predicted, data)
    trainer = trainer or TRAINERS[to]
    found = on_ranks(f"real_frameworks.{trainer}", export.settings["world_size"], folder, case)
    sizes = {
        f"{name} on a rank {n}": each for n, own in enumerate(found) for name, each in own.items()
    }
    assert len(sizes) >= len(before) / 2  # Megatron joins some matrices
    # An update that is zero in theory is held to the scale of the others.
    floor = 0.01 * np.median([size for _, size in sizes.values() if size])
    errors = {name: distance / max(size, floor) for name, (distance, size) in sizes.items()}
    return errors, setup.graph.dtype


def assert_infers_as_transformers_does(to, folder, **keys):
    scenario = scenario_for(to, **keys)
    del scenario["training"]
    export, graph = pipesim.export(scenario, to), prepare(pipesim.load(scenario)).graph
    case = Case(export.text, export.settings, graph.transformer, _random_weights(graph), {}, {})
    tokens = graph.inputs["tokens"].draw(np.random.default_rng(0), 8)
    world_size = export.settings["world_size"]
    errors = on_ranks("real_frameworks.exported_job:infer", world_size, folder, case, tokens)
    assert max(each for each in errors if each is not None) < 1e-5


def distance_and_size(real, before, predicted):
    """The distance leaves out what rounding a weight to its format explains."""
    import torch

    rounding = 2 ** real.double().abs().log2().floor() * torch.finfo(real.dtype).eps / 2
    distance = ((real.double() - predicted).abs() - rounding).clamp(min=0).norm()
    return float(distance), float((predicted.double() - before).norm())


def _random_weights(graph):
    """In steps that 16 bits hold exactly, and large enough that attention is not uniform."""
    generator, weights = np.random.default_rng(0), {}
    for name, weight in graph.weights.items():
        values = generator.normal(name.endswith("norm.weight"), 0.15, weight.spec.shape)
        weights[name] = (np.round(values * 128) / 128).astype(np.float32)
    return weights


def _random_data(setup):
    """Rows have different numbers of targets, so that the way a loss is averaged shows."""
    scenario, generator = setup.scenario, np.random.default_rng(1)
    rows = STEPS * setup.job.global_batch_size
    data = {name: each.draw(generator, rows) for name, each in setup.graph.inputs.items()}
    if scenario.training.loss.op == "cross_entropy":
        length = data["target"].shape[1]
        data["target"][np.arange(length) >= generator.integers(1, length + 1, (rows, 1))] = -100
    return data
