"""What is run: the scenario's own model and requests or, where those are too large, small ones."""

from dataclasses import replace
from itertools import cycle, islice
from typing import NamedTuple

from pipesim.cost.stages import StageCosts
from pipesim.errors import ScenarioError
from pipesim.numerics.generation.paging import PagedBatch
from pipesim.numerics.generation.requests import paged, prompts_for
from pipesim.ops.tensors import Array
from pipesim.parity.simulated import miniature
from pipesim.parity.simulated.footprint import Footprint, available_bytes, footprint, has_room
from pipesim.scenario.units import format_bytes
from pipesim.serving import replay
from pipesim.serving.deployment import Deployment
from pipesim.serving.scheduler import BlockPool
from pipesim.serving.workload import RequestStream, workload_of
from pipesim.simulation.layout import cost_layers
from pipesim.simulation.setup import Setup

_SMALL_REQUESTS = ((11, 6), (3, 9), (6, 8), (9, 4), (2, 10), (5, 7))
"""Prompt and output tokens. Each request fits the positions of a miniature."""
_SMALL_BUDGET, _SMALL_BLOCK = 7, 2
_ROWS_TO_READ_WEIGHTS = 16
"""Reading a matrix takes a CPU about as long as multiplying so many rows by it."""
_PASSES_OVER_SCORES = 8
"""Mask, maximum, exponential and sum, in each of the two runs."""
_OPERATORS_IN_A_BLOCK = 10


class GenerationTrial(NamedTuple):
    setup: Setup
    prompts: list[Array]
    batches: list[PagedBatch]
    shrinking: str | None = None
    """A note on what was made smaller, if anything was."""


def trial_for(setup: Setup, shrink: bool = False) -> GenerationTrial:
    """A user's own prompts on stored weights are all run, however long that takes."""
    job, graph = setup.job, setup.graph
    assert graph and job.serving
    workload = workload_of(job.serving, job.seed)
    need = trial_footprint(setup, workload)
    is_heavy = shrink or miniature.is_large(need) or not has_room(need.memory_bytes)
    if not is_heavy or (graph.stored and job.batch.data):
        _require_room(need)
        pool = _own_pool(setup)
        batches = [*paged(setup, replay.batches(setup, workload, pool), pool.block_tokens)]
        return GenerationTrial(setup, prompts_for(setup, workload.prompt_tokens), batches)
    small = miniature.shrunk(setup) or setup
    workload = _small_workload(small)
    _require_room(trial_footprint(small, workload))
    requests = f"{len(workload.prompt_tokens)} short requests"
    note = f"Verified with the model's own weights on {requests}"
    if small is not setup:
        note = f"Verified on a miniature ({miniature.sizes_of(setup, small)}, {requests})"
    note += ", with the same stages, ties and scheduler, and a small token budget and cache."
    block_tokens = min(_SMALL_BLOCK, job.engine.rules.block_tokens)
    batches = [*paged(small, _crowded(setup, workload, block_tokens), block_tokens)]
    return GenerationTrial(small, prompts_for(small, workload.prompt_tokens), batches, note)


def trial_footprint(setup: Setup, workload: RequestStream) -> Footprint:
    graph, serving, one = setup.graph, setup.job.serving, footprint(setup)
    assert graph and graph.transformer and serving and serving.max_batch_requests
    sizes, stages, ranks = graph.transformer, setup.partition.devices, setup.job.parallel.tensor
    requests, outputs = len(workload.prompt_tokens), sum(workload.output_tokens)
    together = 1 if workload.sent_s[-1] else min(len(workload.sent_s), serving.max_batch_requests)
    batches = outputs // max(1, together // stages)
    # Each token is in the cache, and between the stages of both runs. Each output has its logits.
    token_values = 2 * sizes.layers * sizes.kv_heads * sizes.head_width
    token_values += stages * (1 + ranks) * sizes.hidden
    values = (sum(workload.prompt_tokens) + outputs) * token_values + 2 * outputs * sizes.vocab
    # Each batch reads the weights. Each head reads its cache for each output, and its scores.
    lengths = zip(workload.prompt_tokens, workload.output_tokens, strict=True)
    read_by_head = sum(
        2 * sizes.head_width * output * (prompt + output // 2)
        + _PASSES_OVER_SCORES * (prompt + output) ** 2
        for prompt, output in lengths
    )
    read_values = batches * graph.parameters + sizes.layers * sizes.heads * read_by_head
    return Footprint(
        flops=requests * one.flops + 2 * _ROWS_TO_READ_WEIGHTS * read_values,
        operator_calls=one.operator_calls * (batches + outputs // _OPERATORS_IN_A_BLOCK),
        memory_bytes=one.memory_bytes + 4 * values,
    )


def _require_room(need: Footprint) -> None:
    if not has_room(need.memory_bytes):
        raise ScenarioError(
            f"verifying it takes about {format_bytes(need.memory_bytes)} of memory, but only "
            f"{format_bytes(available_bytes())} is free. Set `model.weights: random` to verify a "
            "miniature, give fewer requests, or run `pipesim estimate`, which makes no tensors.",
            "model",
        )


def _own_pool(setup: Setup) -> BlockPool:
    """The deployment's, enlarged if the longest request would not fit."""
    pool, serving = Deployment.of(setup.layout).pool, setup.job.serving
    assert serving
    return pool._replace(blocks=max(pool.blocks, pool.blocks_for(serving.longest_tokens)))


def _small_workload(setup: Setup) -> RequestStream:
    """Enough requests to fill every stage, all sent at once."""
    graph = setup.graph
    assert graph and graph.family and graph.transformer
    most = miniature.SERVED_TOKENS if graph.family.rotary else graph.transformer.positions
    count = max(len(_SMALL_REQUESTS), 2 * setup.partition.devices)
    lengths = [(min(prompt, most), n) for prompt, n in islice(cycle(_SMALL_REQUESTS), count)]
    outputs = [min(output, most + 1 - prompt) for prompt, output in lengths]
    return RequestStream([prompt for prompt, _ in lengths], outputs, [0.0] * count)


def _crowded(
    setup: Setup, workload: RequestStream, block_tokens: int
) -> list[replay.ScheduledBatch]:
    """With a budget that cuts prompts, and a pool that admits all but has no more room."""
    assert setup.graph
    limits = {"max_batch_tokens": _SMALL_BUDGET, "max_batch_requests": 2 * len(workload.sent_s)}
    job = setup.job.changed(serving=limits)
    costs = StageCosts(cost_layers(job, setup.graph), setup.partition)
    pool = BlockPool(0, block_tokens)
    blocks = sum(
        pool.blocks_for(job.engine.rules.reserved_tokens(prompt, prompt + output - 1))
        for prompt, output in zip(workload.prompt_tokens, workload.output_tokens, strict=True)
    )
    pool = pool._replace(blocks=max(blocks, pool.blocks_for(miniature.SERVED_TOKENS)))
    crowded = replace(setup, layout=replace(setup.layout, job=job, costs=costs))
    return replay.batches(crowded, workload, pool)
