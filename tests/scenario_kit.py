"""Small scenarios for tests, as mappings."""

from pipesim.scenario.overrides import overridden


def with_keys(scenario, **keys):
    """A copy with some keys replaced. `batch__seq=8` sets batch.seq."""
    return overridden(scenario, {key.replace("__", "."): value for key, value in keys.items()})


def tiny_lm(**keys):
    """A tied GPT-2 of four blocks, trained on two devices."""
    sizes = {"family": "gpt2", "layers": 4, "hidden": 16, "heads": 2, "vocab": 37, "tied": True}
    scenario = {
        "model": {"transformer": sizes},
        "batch": {"micro_batch_size": 2, "batches_per_step": 4, "seq": 6},
        "hardware": {"device": "h100-sxm"},
        "parallel": {"pipeline": 2},
        "training": {"optimizer": "sgd", "lr": 0.1},
    }
    return with_keys(scenario, **keys)


def inference(scenario):
    return {key: value for key, value in scenario.items() if key != "training"}


def unit_costs(devices, micro_batches, schedule="1f1b", **keys):
    scenario = {
        "model": {"costs": {"forward": 1, "input_grad": 1, "weight_grad": 1}},
        "batch": {"batches_per_step": micro_batches},
        "parallel": {"pipeline": devices},
        "pipeline": {"schedule": schedule},
    }
    return with_keys(scenario, **keys)
