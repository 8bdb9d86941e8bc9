"""A model too big to run, made small enough.

A miniature keeps the original's program: its stages, devices, order of work, transfers and
reductions, each kind of block in each stage, and two ranks along each axis that has several. The
layers that remain keep their names, so a diagnosis speaks of the user's model.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.job import Job
from pipesim.model.families import FAMILIES
from pipesim.model.families.blocks import Sizes
from pipesim.model.graph import Graph, Layer
from pipesim.model.sources import build_graph
from pipesim.numerics.data import Feed
from pipesim.numerics.device import vocab_multiple
from pipesim.parallel.mesh import AXES, Mesh
from pipesim.parity.simulated import small_steps, traced
from pipesim.parity.simulated.footprint import Footprint, available_bytes, footprint, has_room
from pipesim.partition.stages import cut
from pipesim.scenario.units import format_bytes
from pipesim.simulation.setup import Setup

LARGEST = Footprint(flops=2e12, operator_calls=10**6, memory_bytes=4 * 2**30)
"""Past any of these, a model is shrunk. GPT-2 on 512 tokens is just inside."""

SERVED_TOKENS = 16
"""The longest request that the miniature of a serving scenario can take."""

_EXPERT_DEGREES = ("expert", "expert_tensor")
_MANY_PASSES = 1000
_VOCAB = 61
"""A prime, so that it is always padded when it is sharded."""
_NARROW = 32
"""Explicit sizes up to this stay as they are."""
_FP32 = np.dtype(np.float32)


def runnable(setup: Setup, shrink: bool = False) -> Setup:
    """The setup itself if it can be run, else its miniature. `shrink` prefers the miniature."""
    need = footprint(setup)
    fits = has_room(need.memory_bytes)
    if (shrink or is_large(need) or not fits) and (small := shrunk(setup)):
        small_need = footprint(small)
        if not fits or any(2 * less <= more for less, more in zip(small_need, need, strict=True)):
            setup, need, fits = small, small_need, has_room(small_need.memory_bytes)
    if not fits:
        assert setup.graph
        way_out = "Use a smaller batch, fewer micro-batches or SGD"
        if setup.job.model.module is not None:
            way_out = "Verify a narrower module of the same structure"
        elif setup.graph.traced and not setup.graph.stored:
            way_out = "Its config could not be shrunk: give a narrower one"
        elif setup.graph.stored and not setup.job.model.onnx:
            way_out = "Set `model.weights: random` to verify a miniature, use a smaller batch"
        raise ScenarioError(
            f"verifying it takes about {format_bytes(need.memory_bytes)} of memory, but only "
            f"{format_bytes(available_bytes())} is free. {way_out}, or run `pipesim estimate`, "
            "which makes no tensors.",
            "model",
        )
    return setup


def describe(original: Setup, small: Setup) -> str:
    data = "random data"
    if padding := small.job.batch.padding:
        data += f" with {padding:.0%} padding"
    return (
        f"Verified on a miniature ({sizes_of(original, small)}, {data}) with the same stages, "
        "placement, schedule and ties."
    )


def sizes_of(original: Setup, small: Setup) -> str:
    assert original.graph
    assert small.graph
    sizes = f"{small.graph.parameters:,} parameters for {original.graph.parameters:,}"
    if original.job.replicas > small.job.replicas:
        sizes += f", {small.job.replicas} replicas for {original.job.replicas}"
    for key in ("tensor", "expert", "context"):
        many, few = (getattr(each.job.parallel, key) for each in (original, small))
        if many > few:
            sizes += f", {few} {key} ranks for {many}"
    return sizes


def is_large(need: Footprint) -> bool:
    return any(each > largest for each, largest in zip(need, LARGEST, strict=True))


def shrunk(setup: Setup) -> Setup | None:
    graph, partition = setup.graph, setup.partition
    assert graph
    if graph.stored or setup.job.model.module is not None:
        return None
    job = small_steps.shortened_like(setup.job, _small_job(setup, graph))
    try:
        small = build_graph(job.stated if job.serving else job.scenario)
    except ScenarioError:  # explicit sizes that depend on each other, as in a concatenation
        return None
    if not job.serving:
        job, small = small_steps.masked_like(Feed(setup.job, graph, _FP32), job, small)
    if graph.traced:  # it keeps its depth
        groups = traced.same_stages(partition, small)
    else:
        kept = [_one_of_each_kind(graph, stage.layers) for stage in partition.stages]
        small = _only(small, {layer.name for group in kept for layer in group})
        by_name = {layer.name: layer for layer in small.layers}
        groups = [[by_name[layer.name] for layer in group] for group in kept]
    job = small_steps.with_small_resume(job, small)
    small_partition = cut(small, groups, partition.placement)
    return replace(setup, layout=replace(setup.layout, job=job, partition=small_partition))


def _small_job(setup: Setup, graph: Graph) -> Job:
    job = setup.job
    degrees = {
        axis.key: min(getattr(job.parallel, axis.key), 2) for axis in AXES if axis.name != "pp"
    }
    if (shard := job.parallel.shard) and 1 < shard < job.replicas:  # two ZeRO groups of two
        degrees |= {"data": 4, "shard": 2}
    elif shard:
        degrees["shard"] = min(shard, 2)
    is_long = len(setup.partition.stages) * job.step_micro_batches > _MANY_PASSES
    if graph.expert_weights:
        degrees = _with_expert_degrees(degrees, job, is_long)
    batch: dict[str, Any] = {"global_size": None, "data": None}
    model: dict[str, Any] = {}
    most_samples = 4
    if sizes := graph.transformer:
        most_samples, seq, head_width = (1, 4, 2) if is_long else (2, 8, 4)
        step = degrees["tensor"] if job.parallel.sequence else 1
        if degrees["context"] > 1 or (job.training and job.training.resume):
            step = 4  # two runs for each of two context ranks
        batch["seq"] = seq = min(seq, -(-(job.batch.seq or 1) // step) * step)
        if job.serving:
            batch["seq"] = seq = SERVED_TOKENS
        changes = _small_sizes(sizes, setup, head_width) | {"positions": seq}
        model = {"transformer": sizes.model_copy(update=changes), "huggingface": None}
    elif graph.traced:
        model, seq = traced.small_model(job.model)
        most_samples, batch["seq"] = 2, job.batch.seq and min(job.batch.seq, seq)
    elif job.model.recsys:
        model = {"recsys": job.model.recsys.shrunk()}
    elif job.model.layers:
        model = _small_layers(job)
    if lora := job.model.lora:
        rank = min(lora.rank, 2)
        model["lora"] = lora.model_copy(update={"rank": rank, "alpha": lora.scale * rank})
    batch["micro_batch_size"] = min(job.batch.micro_batch_size, most_samples)
    return job.changed(model=model, batch=batch, parallel=degrees, hardware={"count": None})


def _with_expert_degrees(degrees: dict[str, int], job: Job, is_long: bool) -> dict[str, int]:
    """Adds the expert degrees, and enough replicas to hold the experts.

    If the original has copies of each expert, the miniature has two, unless its step is long.
    """
    small = degrees | {key: min(getattr(job.parallel, key), 2) for key in _EXPERT_DEGREES}
    if job.serving:  # it has one replica, so its tensor ranks hold them
        return small | {"tensor": max(small["tensor"], small["expert"] * small["expert_tensor"])}
    copies = 1 if is_long else min(Mesh.of(job.parallel).size("edp_shard"), 2)
    needed = copies * small["expert"] * small["expert_tensor"]
    zero_group = small["tensor"] * small["context"] * small.get("shard", small["data"])
    factor = max(1, needed // zero_group)
    return small | {key: factor * small[key] for key in ("data", "shard") if key in small}


def _small_sizes(sizes: Sizes, setup: Setup, head_width: int) -> dict[str, Any]:
    small, tensor = FAMILIES[sizes.family].miniature(sizes, head_width), setup.job.parallel.tensor
    if sizes.kv_heads < tensor:  # so that the two ranks still hold copies of a key head
        small["kv_heads"] = 1
    # The second rank must hold real tokens too, and not only padding.
    small["vocab"] = min(sizes.vocab, _VOCAB + (vocab_multiple(setup) if tensor > 1 else 0))
    if sizes.padding_index is not None:
        small["padding_index"] = sizes.padding_index % small["vocab"]
    return small


def _small_layers(job: Job) -> dict[str, Any]:
    """Equal sizes stay equal and larger ones larger, so that shapes and ties still agree."""
    layers, inputs = job.model.layers or [], job.model.inputs or {}
    stated = {size for each in layers for size in (each.width, each.vocab)}
    stated |= {size for each in inputs.values() for size in (*each.shape, each.high)}
    step = 2 * math.lcm(*(each.heads or 1 for each in layers))
    wide = sorted(size for size in stated if size and size > _NARROW)
    small = {size: min(size, step * (_NARROW // step + n)) for n, size in enumerate(wide, 1)}

    def narrowed(section: Any, *keys: str) -> Any:
        sizes = {key: getattr(section, key) for key in keys}
        changes: dict[str, Any] = {key: small[size] for key, size in sizes.items() if size in small}
        if section.density:  # or a narrow row would have no values
            changes["density"] = max(section.density, 0.25)
        if lookups := getattr(section, "lookups", None):
            changes["lookups"] = (min(lookups[0], 4), min(lookups[1], 8))
        return section.model_copy(update=changes)

    return {
        "layers": [narrowed(each, "width", "vocab") for each in layers],
        "inputs": {
            name: narrowed(each, "high").model_copy(
                update={"shape": [small.get(size, size) for size in each.shape]}
            )
            for name, each in inputs.items()
        },
    }


def _one_of_each_kind(graph: Graph, layers: tuple[Layer, ...]) -> tuple[Layer, ...]:
    """A stage's layers, less the blocks that repeat an earlier one and can be stepped over."""
    kept: dict[int | str, Layer] = {}
    for layer in layers:
        passes_on = len(layer.outputs) == len(layer.inputs)
        is_plain = layer.is_block and passes_on and not graph.losses_on(layer)
        kept.setdefault(graph.block_kinds[layer.name] if is_plain else layer.name, layer)
    return tuple(kept.values())


def _only(graph: Graph, names: set[str]) -> Graph:
    """Whatever read a block that is left out reads that block's inputs instead."""
    if len(names) == len(graph.layers):
        return graph
    stand_in: dict[str, str] = {}
    layers = []
    for layer in graph.layers:
        inputs = tuple(stand_in.get(name, name) for name in layer.inputs)
        if layer.name in names:
            layers.append(layer._replace(inputs=inputs))
        else:
            stand_in |= zip(layer.outputs, inputs, strict=True)
    return replace(graph, layers=tuple(layers))
