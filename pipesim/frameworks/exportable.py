"""What an export can write. A framework may well run more than that."""

from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any

from pipesim.formats import NARROW_FORMATS
from pipesim.frameworks.base import Framework, Refusal, broken, has_own_recompute_modules
from pipesim.job import Job
from pipesim.model.families.special_parts import (
    NOT_IN_SCRIPTS,
    NOT_IN_SHARDED_SCRIPTS,
    special_parts,
)
from pipesim.model.graph import Graph

Switches = Mapping[str, tuple[Any, ...]]
"""By dotted key, the values that an export can run. The first replaces any other default."""

_SOUND_SWITCHES: Switches = {
    "runtime.tie_init": ("broadcast",),
    "runtime.tie_gradient": ("sum",),
    "runtime.tie_group": ("all",),
    "runtime.tie_order": ("agreed",),
    "runtime.tie_optimizer": ("same",),
    "runtime.tie_norm": ("once",),
    "runtime.replica_gradient": ("sum",),
    "runtime.expert_gradient": ("global",),
    "runtime.aux_loss_scaling": ("per-step",),
    "runtime.loss_scaling": ("mean-of-means", "per-token"),
    "runtime.context_loss": ("global",),
    "runtime.empty_loss": ("zero",),
    "runtime.resume_state": ("whole",),
    "runtime.scale_grads": (False,),
    "runtime.clip_norm": ("global",),
    "runtime.decayed_weights": ("all", "matrices"),
    "runtime.recompute_rng": ("replay",),
    "runtime.overflow_check": ("global",),
    "runtime.weight_refresh": ("each-step",),
    "runtime.send_buffer": ("held",),
    "runtime.message_matching": ("tag",),
    "runtime.skip_tensors": ("sent",),
    "runtime.attention": ("flash", "unfused"),
    "runtime.cross_entropy": ("unfused",),
    "runtime.compile": (False,),
    "runtime.cuda_graphs": (False,),
    "runtime.gradient_dtype": (None,),
    "runtime.moment_dtype": (None,),
    "runtime.fp8_recipe": (None,),
    "runtime.context_exchange": ("ring",),
    "runtime.return_outputs": (False,),
    "runtime.sends": ("async",),
    "training.master_weights": (True,),
    "training.recompute": ("none", "selective", "full"),
    "runtime.routing": ("learned",),
    "runtime.expert_dispatch": ("all-to-all",),
    "runtime.grouped_gemm": (True,),
}
"""What every target can run. Each adds its `exported_switches`."""


def switches_of(framework: Framework) -> Switches:
    return {**_SOUND_SWITCHES, **framework.exported_switches}


def objections(
    framework: Framework, job: Job, graph: Graph | None, switches: Switches
) -> Iterator[Refusal]:
    """What the job states that an export to the framework would refuse."""
    yield from _layout_objections(framework, job)
    yield from framework.inexpressible(job, graph)
    for key, found in chosen(job).items():
        if found not in switches[key] and key not in framework.unsettable_switches:
            message = f"is {spelled(found)}, which an export to {framework.title} cannot run."
            yield Refusal(key, f"{message} Use {' or '.join(map(spelled, switches[key]))}.")


def _model_objections(job: Job, graph: Graph, to: str) -> Iterator[Refusal]:
    if not (sizes := graph.transformer) or not (family := graph.family):
        return
    key = "model.transformer.family" if job.model.transformer else "model.huggingface"
    for part in special_parts(sizes, job.batch.seq or 0):
        if part in NOT_IN_SCRIPTS:
            yield Refusal(key, f"`--to {to}` cannot run the {part} of the family {sizes.family}.")
        elif part in NOT_IN_SHARDED_SCRIPTS and job.parallel.tensor > 1:
            message = f"`--to {to}` cannot shard the {part} of the family {sizes.family}."
            yield Refusal("parallel.tensor", f"{message} Set it to 1.")
    frozen = {*map(family.parameter_name, graph.frozen)}
    for name in sorted(frozen & {*map(family.parameter_name, graph.weights.keys() - graph.frozen)}):
        yield Refusal("model.frozen", f"`--to {to}` cannot freeze only a part of {name}.")


def _layout_objections(framework: Framework, job: Job) -> Iterator[Refusal]:
    parallel, has_axis = job.parallel, framework.has_axis
    splits_context = parallel.context > 1
    splits_sequence = parallel.sequence and parallel.tensor > 1
    has_groups = job.zero_ranks < job.weight_replicas
    rules = (
        ("parallel.context", splits_context and not has_axis("context"), "context parallelism"),
        ("parallel.sequence", splits_sequence and not has_axis("sequence"), "sequence parallelism"),
        ("parallel.shard", has_groups and not has_axis("shard"), "several ZeRO groups"),
        ("batch.global_size", job.has_short_micro_batch, "a shorter last micro-batch"),
    )
    for key, what in broken(rules):
        reason = f"an export to {framework.title} cannot write {what}."
        yield Refusal(key, f"{reason} Export without it, and add it yourself.")


def loss_objections(job: Job, graph: Graph | None, to: str) -> Iterator[Refusal]:
    """For the exports that are Python modules, which have one loss, on the last layer."""
    if graph:
        yield from _model_objections(job, graph, to)
    if graph is None or job.training is None:
        return
    is_sharded_error = job.training.loss.op != "cross_entropy" and job.parallel.tensor > 1
    is_early = graph.losses[0].inputs[0] != graph.layers[-1].name and not graph.traced
    rules = (
        ("batch.rounds", job.batch.rounds > 1, "several calls of a schedule"),
        ("model.matmul_dtype", job.model.quantized, "quantized matmuls"),
        (
            "training.recompute_modules",
            has_own_recompute_modules(job),
            "other recompute_modules than core_attn",
        ),
        ("training.mtp_layers", job.training.mtp_layers, "more than one loss"),
        ("model.lora", job.model.lora, "adapters"),
        (
            "model.transformer.extra_heads",
            len(graph.losses) > 1 + job.training.mtp_layers,
            "more than one loss",
        ),
        ("training.loss.output", is_early, "a loss before the last layer"),
        ("training.loss.op", is_sharded_error, "this loss under tensor parallelism"),
    )
    for key, what in broken(rules):
        yield Refusal(key, f"`--to {to}` cannot run {what}.")


def values(job: Job, switches: Switches) -> dict[str, Any]:
    """The job's value for each of these switches, but for those that cannot matter to it."""
    training = job.training
    matters = {
        "training.master_weights": training and job.dtype in NARROW_FORMATS,
        "runtime.clip_norm": training and training.clip_grad_norm and job.pipeline_ranks > 1,
        "runtime.decayed_weights": training and training.decay_rate,
        "training.recompute": training,
        "runtime.context_loss": job.stated.runtime.states("context_loss"),
        "runtime.loss_scaling": training,
        "runtime.cross_entropy": training,
        "runtime.context_exchange": job.stated.runtime.states("context_exchange"),
    }
    return {key: value(job, key) for key in switches if matters.get(key, True)}


def chosen(job: Job) -> dict[str, Any]:
    """The values that the user gave to the switches."""
    return {key: each for key, each in values(job, _SOUND_SWITCHES).items() if is_chosen(job, key)}


def value(job: Job, key: str) -> Any:
    return attrgetter(key)(job)


def is_chosen(job: Job, key: str) -> bool:
    """To state what the job's own framework does anyway is to choose nothing."""
    section, name = key.split(".")
    is_stated: bool = getattr(job.stated, section).states(name)
    return is_stated and value(job, key) != job.framework.switches.get(name)


def spelled(found: Any) -> str:
    return str(found).lower()
