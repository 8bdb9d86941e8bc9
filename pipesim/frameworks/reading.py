"""From a framework's settings to the keys of a scenario."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, Literal, NamedTuple

from pipesim.errors import ScenarioError
from pipesim.frameworks.architecture import shortest
from pipesim.frameworks.settings import JobSettings
from pipesim.scenario.layout import Batch, Parallel

SECTIONS = ("model", "batch", "hardware", "parallel", "pipeline", "training", "runtime", "measured")
"""In the order of a scenario's file."""
_DEFAULTS = {
    "batch.rounds": Batch.model_fields["rounds"].default,
    **{f"parallel.{name}": field.default for name, field in Parallel.model_fields.items()},
}


class Reading(NamedTuple):
    keys: dict[str, Any]
    """Dotted, in the order of a scenario's file. They name no device."""
    left_out: dict[str, str]
    """By its name, each setting that matters and that no key expresses, with a sentence."""
    notes: list[str]

    @classmethod
    def of(
        cls, sizes: Mapping[str, Any], keys: Mapping[str, Any], settings: JobSettings
    ) -> "Reading":
        short = shortest(sizes, keys["batch.seq"])
        found = {f"model.transformer.{name}": each for name, each in short.items()}
        found |= {key: each for key, each in keys.items() if each not in (None, _DEFAULTS.get(key))}
        order = sorted(found, key=lambda key: SECTIONS.index(key.partition(".")[0]))
        return cls({key: found[key] for key in order}, settings.left_out, settings.notes)


def read_job(
    framework: Literal["megatron", "torchtitan"],
    settings: Mapping[str, Any],
    *,
    devices: int | None,
    vocab: int | None = None,
    deepspeed: Mapping[str, Any] | None = None,
) -> Reading:
    """The job that the framework would run on so many devices, split as it would split it.

    Megatron's settings, a fork's too, are its arguments or a log's dump of them, and `deepspeed`
    is the JSON beside them. torchtitan's are its TOML or its printed config. Values may be text.
    An `Unknown` is refused only where it matters.
    """
    from pipesim.frameworks.megatron.reading import read_arguments
    from pipesim.frameworks.torchtitan.reading import read_config

    if framework == "megatron":
        return read_arguments(settings, devices, vocab, deepspeed)
    return read_config(settings, devices, vocab)


def replica_degrees(keys: Mapping[str, Any]) -> dict[str, int]:
    """Their product is the number of devices in one replica."""
    return {name: keys.get(f"parallel.{name}", 1) for name in ("pipeline", "tensor", "context")}


def replicas_on(devices: int | None, keys: Mapping[str, Any]) -> int:
    if devices is None:
        raise ScenarioError("the number of devices is not stated. Give it with --devices.")
    degrees = replica_degrees(keys)
    replica = prod(degrees.values())
    if devices % replica or devices < 1:
        product = " x ".join(f"{name} {degree}" for name, degree in degrees.items())
        raise ScenarioError(
            f"the job has {devices} devices, but {product} needs a multiple of {replica}. "
            "Give the number with --devices."
        )
    return devices // replica


def split_keys(stages: Sequence[Sequence[str]]) -> dict[str, Any]:
    """From the names of each stage's layers: counts of blocks, if those say it all."""
    counts = [sum(name.startswith("block.") for name in stage) for stage in stages]
    others = [name for stage in stages[:-1] for name in stage if not name.startswith("block.")]
    if others in ([], ["embed"]):
        return {"pipeline.split": counts if len(counts) > 1 else None}
    return {"pipeline.stages": [{"layers": [*stage]} for stage in stages]}
