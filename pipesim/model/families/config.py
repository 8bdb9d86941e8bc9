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
    if_null: Any = None
    """The size that null stands for, where that is not the family's default."""


@dataclass(frozen=True)
class ConfigClass:
    """What pipesim needs to know of one of transformers' config classes."""

    head: str
    """How the name of its language model's class ends."""
    keys: Mapping[str, Key]
    """By the field of `Transformer` that each fills."""
    only_values: Config = field(default_factory=lambda: {"is_causal": True})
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


def number(config: Config, name: str, default: float) -> float:
    """The default also stands for null."""
    if (value := config.get(name)) is None:
        return default
    if not isinstance(value, int | float) or not abs(value) < 2**63:
        raise unsupported(name, value, "a number")
    return value


def positive(config: Config, name: str, default: float) -> float:
    if (value := number(config, name, default)) <= 0:
        raise unsupported(name, value, "a positive number")
    return value


def mapping(config: Config, name: str) -> Config:
    if not isinstance(value := config.get(name) or {}, dict):
        raise unsupported(name, value, "a mapping")
    return value


def listed(config: Config, name: str) -> list[Any] | None:
    if not isinstance(value := config.get(name), list | None):
        raise unsupported(name, value, "a list")
    return value


def layers_where(config: Config, holds: Callable[[int], object]) -> list[int]:
    return [index for index in range(config["num_hidden_layers"]) if holds(index)]


def local_layers(
    config: Config, default: Callable[[int], bool] | None = None, kind: str = "sliding_attention"
) -> list[int] | None:
    """The layers of that kind in `layer_types`. Without that key, `default` says which."""
    if (types := listed(config, "layer_types")) is None:
        return layers_where(config, default) if default else None
    layers = config["num_hidden_layers"]
    if len(types) < layers or any(each not in (kind, "full_attention") for each in types):
        raise unsupported("layer_types", types, f"full_attention or {kind} for {layers} layers")
    return layers_where(config, lambda index: types[index] == kind)
