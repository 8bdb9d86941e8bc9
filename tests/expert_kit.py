"""Small models with experts."""

from scenario_kit import tiny_lm, with_keys

MIXTRAL = {"family": "mixtral", "layers": 2, "hidden": 8, "heads": 2, "ffn": 12, "vocab": 23}
MIXTRAL_8X7B = {"model_type": "mixtral"}


def tiny_moe(**keys):
    """A Mixtral with four experts and a balancing loss, trained on two pipeline ranks."""
    scenario = tiny_lm(model__transformer=MIXTRAL | {"experts": 4}, training__aux_loss=0.1)
    return with_keys(with_keys(scenario, batch__batches_per_step=2, batch__seq=8), **keys)


def mixtral_8x7b(**keys):
    """On 32 devices, with each layer's experts spread over one node."""
    scenario = {
        "model": {"huggingface": MIXTRAL_8X7B, "dtype": "bf16"},
        "batch": {"batches_per_step": 16, "seq": 4096},
        "hardware": {"device": "h100-sxm"},
        "parallel": {"pipeline": 4, "data": 8, "expert": 8, "zero": 1},
        "training": {"optimizer": "adamw"},
        "runtime": {"routing": "balanced"},
    }
    return with_keys(scenario, **keys)
