"""From a scenario with `serving` to its layout: refusing what cannot apply, filling in the rest."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

from pipesim.errors import ScenarioError
from pipesim.frameworks import FRAMEWORKS
from pipesim.frameworks.serving_engine import ServingEngine
from pipesim.model.families import FAMILIES
from pipesim.model.importers import hub, huggingface
from pipesim.ops.tensor_files import TensorFile
from pipesim.partition.split import by_counts, counts_of
from pipesim.partition.stages import cut
from pipesim.scenario import Scenario
from pipesim.simulation.layout import Layout, lay_out

_ONE_REPLICA = "serving simulates one replica. Give it its share of the requests."
_UNUSED: dict[str, dict[str, Any]] = {
    "the scheduler makes the batches. `serving` has their limits and the lengths.": {
        "batch.micro_batch_size": 1,
        "batch.batches_per_step": 1,
        "batch.global_size": None,
        "batch.seq": None,
    },
    "in serving each device has one stage, which takes the batches as they come.": {
        "pipeline.schedule": "1f1b",
        "pipeline.chunks": 1,
        "pipeline.placement": None,
        "runtime.sends": "async",
    },
    _ONE_REPLICA: {"parallel.data": 1, "parallel.zero": 0},
    "serving shards a layer by `tensor` and `expert` only.": {
        "parallel.context": 1,
        "parallel.sequence": False,
    },
    "in serving the kernels are the engine's.": {
        "runtime.attention": "flash",
        "runtime.compile": False,
        "runtime.context_exchange": "ring",
        "runtime.expert_dispatch": "all-to-all",
        "runtime.fp8_recipe": None,
        "runtime.grouped_gemm": True,
        "runtime.return_outputs": False,
    },
    "is about a step of fixed work, and serving has none.": {
        "variation.jitter": 0,
        "variation.stall": 0,
        "measured": None,
        "expect.step_time_s": None,
        "expect.mfu": None,
    },
}
"""By reason, the keys that serving cannot follow, each with the one value that does no harm."""


def lay_out_serving(scenario: Scenario) -> Layout:
    _check(scenario)
    scenario = _with_prompts(scenario)
    assert scenario.serving
    # The graph is built for one request of the greatest length. Batches resize its layers.
    batch = {"seq": scenario.serving.longest_tokens, "batches_per_step": 1}
    # With one replica, `hardware.count` settles a pipeline that is left open.
    parts = {} if scenario.parallel.pipeline else {"data": 1}
    try:
        layout = lay_out(scenario := scenario.updated(batch=batch, parallel=parts))
    except ScenarioError as error:
        if error.key != "batch.seq":
            raise
        raise ScenarioError(f"the longest request's length {error.message}", "serving") from None
    graph, parallel = layout.partition.graph, scenario.parallel
    assert graph
    if graph.expert_weights and not parallel.states("expert_tensor"):
        # Engines cut each expert among the tensor ranks that `expert` leaves together.
        spread = {"expert_tensor": max(1, parallel.tensor // parallel.expert)}
        layout = lay_out(scenario.updated(parallel=spread))
    _check_layout(layout)
    if layout.job.pipeline.split != "even":
        return layout
    counts = counts_of(layout.partition)
    own = layout.job.engine.own_split(sum(counts), len(counts))
    return with_split(layout, own) if own and tuple(own) != counts else layout


def with_split(layout: Layout, counts: Sequence[int]) -> Layout:
    graph, placement = layout.partition.graph, layout.partition.placement
    assert graph
    return layout.with_partition(cut(graph, by_counts(graph, counts), placement))


def _check(scenario: Scenario) -> None:
    model = scenario.model
    if model.huggingface is not None:
        is_native = not model.trace and huggingface.has_family(hub.read_config(model.huggingface))
    else:
        is_native = model.transformer is not None
    if not is_native:
        families = ", ".join(name for name, each in FAMILIES.items() if not each.is_encoder)
        message = f"`serving` needs a language model of a built-in family: {families}."
        raise ScenarioError(message, f"model.{model.source}")
    framework = FRAMEWORKS[scenario.runtime.framework]
    if not (framework.is_ideal or isinstance(framework, ServingEngine)):
        engines = ", ".join(n for n, each in FRAMEWORKS.items() if isinstance(each, ServingEngine))
        message = (
            f"{framework.title} is no inference engine. With `serving`, use one of: {engines}."
        )
        raise ScenarioError(message, "runtime.framework")
    for key, reason in _unused(scenario):
        raise ScenarioError(f"{reason} Remove it.", key)


def _unused(scenario: Scenario) -> Iterator[tuple[str, str]]:
    for reason, keys in _UNUSED.items():
        for key, harmless in keys.items():
            if attrgetter(key)(scenario) not in (None, harmless):
                yield key, reason
    if scenario.pipeline.split == "memory":
        yield "pipeline.split", "`memory` packs a step of fixed size. `plan` finds a serving split."
    if scenario.model.transformer and scenario.model.transformer.extra_heads:
        yield "model.transformer.extra_heads", "serving does not speculate on later tokens."


def _check_layout(layout: Layout) -> None:
    job, partition = layout.job, layout.partition
    if partition.graph and partition.graph.family and partition.graph.family.is_encoder:
        message = "is an encoder, which generates nothing. Remove `serving` for one forward pass."
        raise ScenarioError(message, f"model.{job.model.source}")
    if job.replicas > 1:
        each = job.world_size // job.replicas
        message = f"is {job.world_size}, and pipeline x tensor is {each}, but {_ONE_REPLICA}"
        raise ScenarioError(message, "hardware.count")
    in_order = [(rank,) for rank in range(partition.devices)]
    if partition.placement != in_order or not partition.is_consecutive:
        message = "in serving each device has one run of layers, in the model's order. Use `split`."
        raise ScenarioError(message, "pipeline.stages" if job.pipeline.stages else "pipeline.split")


def _with_prompts(scenario: Scenario) -> Scenario:
    """`batch.data` gives the prompts' length and number, where those are not stated."""
    serving, path, key = scenario.serving, scenario.batch.data, "batch.data"
    assert serving
    if path is None:
        if serving.prompt_tokens is None:
            message = "is missing. State it, or give the prompts as `batch.data`."
            raise ScenarioError(message, "serving.prompt_tokens")
        return scenario
    file = TensorFile(path, key)
    rows = file.read("") if file.names == [""] else None
    if rows is None or rows.ndim != 2 or rows.dtype.kind not in "iu" or not rows.size:
        message = f"{path} must be an `.npy` with a row of token ids for each prompt."
        found = "" if rows is None else f" It holds {rows.dtype} of shape {list(rows.shape)}."
        raise ScenarioError(message + found, key)
    count, length = rows.shape
    longest = serving.lengths_around(serving.prompt_tokens or length)[-1]
    if longest > length:
        message = f"{path} has rows of {length} tokens, but a prompt may have {longest}."
        raise ScenarioError(f"{message} Lower `serving.prompt_tokens`.", key)
    return scenario.updated(serving={"prompt_tokens": length, "requests": count} | serving.given())
