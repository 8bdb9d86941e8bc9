"""Refusing the keys that could have no effect on this kind of scenario.

A value that is only idle at one degree, as `parallel.zero` is with one replica, is let through,
since a sweep may cross it. So is a default, the framework's too, since a saved plan states those.
Dropout rates describe the model, and inference turns them off as `model.eval()` does.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from operator import attrgetter
from typing import Any

from pipesim.errors import ScenarioError
from pipesim.formats import FORMATS
from pipesim.job import Job
from pipesim.model.graph import Graph
from pipesim.scenario import Scenario
from pipesim.scenario.expect import SERVING_BOUNDS
from pipesim.schedule.catalogue import entry_for

_Unused = tuple[str, str]
"""A dotted key, and why it can have no effect."""

_ROPE_KINDS = {
    **dict.fromkeys(("low_frequency_factor", "high_frequency_factor"), ("llama3",)),
    **dict.fromkeys(("beta_fast", "beta_slow", "truncate"), ("yarn",)),
    **dict.fromkeys(("short_factors", "long_factors"), ("longrope",)),
    "attention_factor": ("yarn", "longrope"),
    "original_positions": ("llama3", "yarn", "longrope", "dynamic"),
}
"""The rules of rotary scaling that read each key."""
# Any other key of these two sections needs tensors, including those that are added later.
_READ_WITH_COSTS = ("runtime.framework", "runtime.sends", "training.tokens")


def refuse_unused_keys(scenario: Scenario, job_of: Callable[[Scenario], Job]) -> None:
    """`job_of` tells what the framework would choose by itself."""
    if scenario.model.costs and scenario.training and not scenario.trains:
        raise ScenarioError("has no backward time. Add `input_grad`.", "model.costs")
    unused = _with_costs(scenario) if scenario.model.costs else _with_tensors(scenario)
    unused = chain(unused, _of_a_step(scenario))
    if not scenario.variation.states("jitter"):
        unused = chain(unused, [("variation.trials", "has no effect without `variation.jitter`.")])
    for key, reason in unused:
        if _is_changed(scenario, key) and not _is_preset(scenario, key, job_of):
            raise ScenarioError(f"{reason} Remove it.", key)


def refuse_unused_loss_scale(job: Job) -> None:
    """Apart from the rest, since the format may be that of the model's file."""
    if job.training and job.training.loss_scale and not FORMATS[job.dtype].needs_loss_scale:
        raise ScenarioError(f"is for fp16, not {job.dtype}. Remove it.", "training.loss_scale")


def refuse_unused_expert_keys(job: Job, graph: Graph) -> None:
    """Apart from the rest, since only the graph tells whether a model has experts."""
    keys = ["runtime.routing", "runtime.expert_dispatch", "runtime.grouped_gemm"]
    keys += ["training.aux_loss"] if job.training and job.training.aux_loss else []
    for key in () if graph.expert_weights else keys:
        if _is_changed(job.stated, key):
            raise ScenarioError("is for experts, and this model has none. Remove it.", key)


def _of_a_step(scenario: Scenario) -> Iterator[_Unused]:
    for name in () if scenario.serving else filter(scenario.expect.states, SERVING_BOUNDS):
        yield f"expect.{name}", "is about requests, and there is no `serving` section."
    if not scenario.trains:
        yield "batch.rounds", "counts calls before an update, and inference has no update."
    elif not entry_for(scenario.pipeline.schedule).flushes:
        yield "batch.rounds", "counts calls before an update, but this schedule updates at once."


def _with_costs(scenario: Scenario) -> Iterator[_Unused]:
    for name in ("link", "network", "devices_per_node"):
        yield f"hardware.{name}", "has no effect, since `model.costs.transfer` times every hop."
    yield "variation.stall", "is `model.costs.load` where there are only times."
    keys = ["variation.slow_layers", "pipeline.stages", "batch.data", "batch.padding"]
    keys += ["parallel.tensor", "parallel.sequence", "parallel.zero", "parallel.context"]
    keys += ["parallel.shard", "parallel.expert", "parallel.expert_tensor"]
    for path, section in (("runtime", scenario.runtime), ("training", scenario.training)):
        if section and section.model_fields_set:
            keys += [f"{path}.{name}" for name, _ in section if section.states(name)]
    if scenario.pipeline.split != "even":
        keys.append("pipeline.split")
    for key in keys:
        if key not in _READ_WITH_COSTS:
            yield key, "needs a model, but `model.costs` has only times."


def _with_tensors(scenario: Scenario) -> Iterator[_Unused]:
    model, training = scenario.model, scenario.training
    if training is None:
        reason = "has no effect in inference, which a scenario without `training` is."
        for key in ("model.frozen", "model.lora", "batch.padding", "runtime.cross_entropy"):
            yield key, reason
        for key in ("runtime.gradient_dtype", "runtime.moment_dtype"):
            yield key, reason
        if scenario.parallel.zero in (1, 2):
            yield "parallel.zero", "shards only what training keeps. In inference, only 3 applies."
    elif not training.states("recompute"):
        yield "training.recompute_modules", "has no effect without `recompute: selective`."
    if training and training.optimizer == "sgd":
        yield "runtime.moment_dtype", "is for Adam's moments, and `sgd` has none."
    if not scenario.parallel.states("zero"):
        yield "parallel.shard", "sizes a ZeRO group, so it has no effect without `parallel.zero`."

    for key in ("rope_scaling", "local_rope_scaling"):
        scaling = getattr(model.transformer, key, None)
        for name, kinds in _ROPE_KINDS.items():
            if scaling and scaling.kind not in kinds:
                reason = f"applies only to `kind: {' or '.join(kinds)}`."
                yield f"model.transformer.{key}.{name}", reason
    if model.transformer or model.huggingface is not None:
        return

    operators = {layer.op for layer in model.layers or ()}
    if training:
        yield "training.mtp_layers", "predicts a transformer's later tokens; this model is none."
    yield "parallel.sequence", "splits a transformer's tokens, and this model is none."
    yield "runtime.context_exchange", "is for a transformer, and this model is none."
    if "attention" not in operators and model.module is None:
        yield "runtime.attention", "chooses a kernel for `attention` layers, and there is none."
    if model.layers and model.dropout and "dropout" not in operators:
        yield "model.dropout", "sets the rate of `dropout` layers, and there is none."


def _value(scenario: Scenario | Job, key: str) -> Any:
    return attrgetter(key)(scenario)


def _is_changed(scenario: Scenario, key: str) -> bool:
    parent, _, name = key.rpartition(".")
    section = _value(scenario, parent)
    if not section.states(name):
        return False
    field = type(section).model_fields[name]
    default = field.get_default(call_default_factory=True, validated_data={})
    return bool(getattr(section, name) != default)


def _is_preset(scenario: Scenario, key: str, job_of: Callable[[Scenario], Job]) -> bool:
    """Whether the framework would have chosen that value anyway."""
    section, _, name = key.partition(".")
    if section not in ("runtime", "training"):
        return False
    rest = {other: value for other, value in scenario.stated()[section].items() if other != name}
    unstated = type(getattr(scenario, section)).model_validate(rest)
    bare = job_of(scenario.model_copy(update={section: unstated}))
    jobs = (replace(bare, interleaves=interleaves) for interleaves in (False, True))
    return any(_value(each, key) == _value(scenario, key) for each in jobs)
