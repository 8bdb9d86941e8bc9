"""How a family reads its Hugging Face config.json, as transformers 5 reads it.

A family lists the keys that transformers acts on, with their defaults. Of those, what pipesim
cannot follow is refused by name. Any other key is ignored, as it is by transformers.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pipesim.errors import ScenarioError

Config = dict[str, Any]


class Key(NamedTuple):
    """Where a config has one of the sizes."""

    name: str
    default: Any
    """What transformers takes if the key is left out."""
    nullable: bool = False


@dataclass(frozen=True)
class ConfigClass:
    """What pipesim needs to know of one of transformers' config classes."""

    head: str
    """How the name of its language model's class ends."""
    keys: Mapping[str, Key]
    """By the field of `Transformer` that each fills."""
    only_values: Config
    """Keys that change the maths, each with the one value that is supported."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Its `attribute_map`. An alias wins over the key that it stands for."""
    further_sizes: Callable[[Config], Config] = lambda config: {}


def unsupported(option: str, found: object, supported: str) -> ScenarioError:
    return ScenarioError(
        f"the config has {option} = {found!r:.200}, which is not supported; use {supported}. "
        "A model of like shape can be described with `model.transformer`.",
        "model.huggingface",
    )


def rope_sizes(config: Config) -> Config:
    """transformers 5 keeps everything in `rope_parameters`; earlier versions use several keys."""
    option = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(option) or {}
    if not isinstance(rope, dict) or any(isinstance(each, dict) for each in rope.values()):
        raise unsupported(option, rope, "one mapping for all layers")
    sizes = {"rope_theta": rope.get("rope_theta", config.get("rope_theta", 10_000.0))}
    if sizes["rope_theta"] is None:
        raise unsupported("rope_theta", None, "a number")
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":  # which turns the whole head, whatever `partial_rotary_factor` says
        return sizes
    if kind not in ("linear", "llama3"):
        raise unsupported(f"{option}.rope_type", kind, "default, linear, llama3")
    share = rope.get("partial_rotary_factor", config.get("partial_rotary_factor"))
    if share not in (None, 1):
        raise unsupported("partial_rotary_factor", share, "1")
    scaling = {"kind": kind, "factor": rope.get("factor")}
    if kind == "llama3":
        original = "original_max_position_embeddings"
        scaling |= {
            "low_frequency_factor": rope.get("low_freq_factor"),
            "high_frequency_factor": rope.get("high_freq_factor"),
            "original_positions": config.get(original)
            or rope.get(original, config["max_position_embeddings"]),
        }
    return sizes | {"rope_scaling": scaling}
