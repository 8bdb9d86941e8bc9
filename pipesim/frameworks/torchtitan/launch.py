"""A job as a TOML for torchtitan v0.2.2, the last release that reads one."""

import json
from collections.abc import Iterator
from typing import Any

from pipesim.errors import ScenarioError
from pipesim.frameworks import flags
from pipesim.frameworks.architecture import Architecture, beyond_a_language_model, lost_traits
from pipesim.frameworks.base import Launch, Refusal, Rule, broken
from pipesim.frameworks.torchtitan.config import CONFIG
from pipesim.frameworks.torchtitan.models import CLASSES, Flavor, flavor_for
from pipesim.job import Job
from pipesim.model.graph import Graph
from pipesim.partition.stages import Partition
from pipesim.scenario.overrides import overridden

SWITCHES = {
    "runtime.loss_scaling": ("per-token",),
    "runtime.decayed_weights": ("all",),
    "runtime.attention": ("fused",),
    "runtime.compile": (False, True),
    "runtime.fp8_recipe": (None, "tensorwise", "rowwise", "mxfp8"),
    "runtime.context_exchange": ("all-gather",),
    "runtime.routing": ("learned", "balanced"),
    "runtime.expert_dispatch": ("all-to-all", "deepep"),
    "training.master_weights": (True, False),
    "training.recompute": ("none", "selective-op", "full"),
}
UNSETTABLE_SWITCHES = (
    *("runtime.cross_entropy", "runtime.cuda_graphs", "runtime.context_exchange"),
    *("runtime.attention", "runtime.gradient_dtype", "runtime.moment_dtype"),
)
_NESTED_CLASSES = {"moe_args": "MoEArgs", "rope_scaling_args": "RoPEScalingArgs"}


def launch(job: Job, partition: Partition) -> Launch:
    arch = flags.SplitJob(job, partition).arch
    flavor = flavor_for(job, arch)
    assert flavor
    config: dict[str, Any] = {"model.name": flavor.model, "model.flavor": flavor.name}
    config |= flags.write(CONFIG, job, partition)
    tables: dict[str, list[str]] = {}
    for key, found in config.items():
        table, _, name = key.rpartition(".")
        tables.setdefault(table, []).append(f"{name} = {_toml(found)}\n")
    text = f"# For torchtitan v0.2.2, on {job.world_size} devices.\n"
    if flavor.arguments:
        text += f"# First add the flavor to torchtitan/models/{flavor.model}/__init__.py:\n"
        text += f"# {_definition(flavor)}\n"
    text += "".join(f"\n[{table}]\n{''.join(lines)}" for table, lines in tables.items())
    # JSON has no infinity.
    finite = {key: "inf" if each == float("inf") else each for key, each in config.items()}
    settings = {"world_size": job.world_size, "config": overridden({}, finite)}
    return Launch(text, settings, [*_notes(job, arch, flavor)])


def _toml(found: Any) -> str:
    if isinstance(found, list) and isinstance(found[0], list):
        return "[\n" + "".join(f"    {json.dumps(each)},\n" for each in found) + "]"
    return repr(found) if isinstance(found, float) else json.dumps(found)


def _definition(flavor: Flavor) -> str:
    """A line of Python."""

    def call(name: str, arguments: dict[str, Any]) -> str:
        return f"{name}({', '.join(f'{key}={spelled(key, x)}' for key, x in arguments.items())})"

    def spelled(key: str, found: Any) -> str:
        if isinstance(found, dict):
            return call(_NESTED_CLASSES[key], found)
        return "None" if found == "None" else repr(found)

    table, kind = CLASSES[flavor.model]
    imports = "from .model.args import RoPEScalingArgs; " * (flavor.model == "llama3")
    return (
        f"{imports}{table}[{flavor.name!r}] = {call(kind, overridden({}, flavor.arguments or {}))}"
    )


def _notes(job: Job, arch: Architecture, flavor: Flavor) -> Iterator[str]:
    if flavor.arguments:
        yield "The model is none of torchtitan's flavors. The file's first lines say how to add it."
    elif unlike := dict.fromkeys(name.partition(".")[0] for name in arch.unlike(flavor.arch)):
        yield f"The flavor {flavor.name} has the model's sizes, but its own {' and '.join(unlike)}."
    if arch.sizes.padding_index is not None:
        yield "torchtitan's embedding has no padding row: that token trains as the others do."
    yield "A scenario has Adam's default betas, and no schedule for the rate. Keep your own."
    yield from job.framework.defects(job)


def inexpressible(job: Job, graph: Graph | None) -> Iterator[Refusal]:
    key = "model.transformer.family" if job.model.transformer else f"model.{job.model.source}"
    if not graph or not graph.family or not graph.family.rotary or job.training is None:
        reason = "torchtitan's config describes the training of a Llama, a Qwen3 or a DeepSeek."
        yield Refusal(key if job.training else "training", reason)
        return
    arch = Architecture.of(job, graph)
    try:
        flavor = flavor_for(job, arch)
    except ScenarioError as error:  # the nearest of its models cannot take the sizes
        yield Refusal(key, f"torchtitan has no such model ({error})")
        return
    if flavor is None:
        yield Refusal(key, f"torchtitan has {arch.sizes.family} only at its own flavors' sizes.")
        return
    sizes = lost_traits(job, arch, flavor.arch) if flavor.arguments else ()
    for key, what in (*sizes, *beyond_a_language_model(job)):
        yield Refusal(key, f"torchtitan v0.2.2 has no setting for {what}.")
    for key, reason in broken(_export_rules(job, arch, flavor)):
        yield Refusal(key, f"torchtitan v0.2.2 {reason}.")


def _export_rules(job: Job, arch: Architecture, flavor: Flavor) -> Iterator[Rule]:
    assert job.training
    parallel, training = job.parallel, job.training
    aux_loss = arch.sizes.aux_loss if training.aux_loss is None else training.aux_loss
    yield "training.mtp_layers", training.mtp_layers, "has no multi-token prediction"
    yield "model.transformer.extra_heads", arch.sizes.extra_heads, "has no multi-token prediction"
    yield "training.aux_loss", aux_loss, "balances its experts by a bias, and not by a loss"
    yield (
        "model.matmul_dtype",
        job.model.quantized not in (None, "fp8"),
        "trains in fp8 at the least",
    )
    yield (
        "runtime.fp8_recipe",
        job.runtime.fp8_recipe and not job.model.quantized,
        "takes a recipe only for fp8 matmuls",
    )
    yield (
        "parallel.pipeline",
        job.pipeline_ranks > 1 and flavor.model in ("qwen3", "gpt_oss"),
        f"has no pipeline for {flavor.model}, its model for this family. Its llama3 has one, "
        "but no experts, QK norm, tied head or head_width of its own",
    )
    has_flex_attention = flavor.name in ("16B", "236B", "671B") or flavor.name.endswith("irope")
    yield (
        "parallel.context",
        parallel.context > 1 and (has_flex_attention or flavor.model == "gpt_oss"),
        f"has no context ranks for this flavor of {flavor.model}",
    )
    yield (
        "batch.seq",
        arch.seq % (2 * parallel.ranks_per_layer),
        f"needs a multiple of {2 * parallel.ranks_per_layer} tokens on these ranks",
    )
