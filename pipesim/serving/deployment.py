"""A model laid out for serving: what each stage holds, and the KV cache that is left room for."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from math import gcd, inf
from typing import Any, NamedTuple, Self

from pipesim import limits
from pipesim.cost.layers import LayerCosts
from pipesim.errors import ScenarioError
from pipesim.job import Job
from pipesim.model.graph import Body, Layer
from pipesim.partition.stages import Partition
from pipesim.scenario.serving import Serving
from pipesim.serving.constants import ServingConstants
from pipesim.serving.kernels import LayerKernels
from pipesim.serving.scheduler import BlockPool, Scheduler
from pipesim.serving.server import Server
from pipesim.serving.timing import BatchTimes
from pipesim.serving.workload import RequestStream, workload_of
from pipesim.simulation.layout import Layout, ModelLayout


class StageMemory(NamedTuple):
    """On one of the stage's devices."""

    weights_bytes: int
    activations_bytes: int
    """Of the largest batch."""
    room_bytes: int
    """What the engine would give the cache. Negative if the rest does not fit."""
    full_bytes: int
    local_bytes: int
    """A token's, in the layers that see all tokens and in those with a window."""

    @property
    def usable_bytes(self) -> int:
        return self.weights_bytes + self.activations_bytes + self.room_bytes


@dataclass(frozen=True, eq=False)
class Deployment:
    costs: LayerCosts
    partition: Partition
    kernels: dict[str, LayerKernels]
    """By layer. They do not depend on the split."""

    @classmethod
    def of(cls, layout: Layout) -> Self:
        assert isinstance(layout, ModelLayout)
        costs, serving = layout.costs.layers, layout.job.serving
        family, sizes = costs.graph.family, costs.graph.transformer
        assert family and sizes and serving and serving.kv_dtype
        by_body: dict[Body, LayerKernels] = {}
        blocks = 0
        for layer in costs.shard.layers:
            if layer.body not in by_body:
                latent = family.block(sizes, blocks).attention.latent if layer.is_block else None
                by_body[layer.body] = LayerKernels(costs, layer, latent, serving.kv_dtype)
            blocks += layer.is_block
        kernels = {layer.name: by_body[layer.body] for layer in costs.shard.layers}
        return cls(costs, layout.partition, kernels)

    @property
    def job(self) -> Job:
        return self.costs.job

    @property
    def serving(self) -> Serving:
        assert self.job.serving
        return self.job.serving

    @property
    def limits(self) -> tuple[int, int]:
        """The engine's, on a batch's tokens and on requests."""
        return self.serving.max_batch_tokens or 0, self.serving.max_batch_requests or 0

    @cached_property
    def memory(self) -> list[StageMemory]:
        return [self._memory(rank, each.layers) for rank, each in enumerate(self.partition.stages)]

    @cached_property
    def _pages(self) -> BlockPool:
        """The pool's shape, with no blocks yet."""
        layers = set(self.kernels.values())
        return BlockPool(
            0,
            self.job.engine.rules.block_tokens,
            window=max(each.window for each in layers),
            is_chunked=any(each.attention and each.attention.chunk for each in layers),
        )

    def request_bytes(self, stage: int) -> int:
        """What the longest request takes of a device's cache."""
        memory, block_tokens = self.memory[stage], self._pages.block_tokens
        pages = self._pages._replace(full_blocks=memory.full_bytes, local_blocks=memory.local_bytes)
        return block_tokens * pages.blocks_for(self.serving.longest_tokens)

    @cached_property
    def tightest(self) -> int:
        """The stage that holds the fewest of the longest requests, and so sizes the pool."""

        def requests_held(stage: int) -> float:
            room, need = self.memory[stage].room_bytes, self.request_bytes(stage)
            return room if room < 0 else room / need if need else inf

        return min(range(len(self.memory)), key=requests_held)

    @cached_property
    def pool(self) -> BlockPool:
        memory = self.memory[self.tightest]
        unit_bytes = gcd(memory.full_bytes, memory.local_bytes) or 1
        return self._pages._replace(
            blocks=max(memory.room_bytes, 0) // (unit_bytes * self._pages.block_tokens),
            full_blocks=memory.full_bytes // unit_bytes or int(not memory.local_bytes),
            local_blocks=memory.local_bytes // unit_bytes,
        )

    @property
    def fits(self) -> bool:
        """Whether the weights do, and beside them the longest request."""
        return self.pool.blocks_for(self.serving.longest_tokens) <= self.pool.blocks

    @cached_property
    def times(self) -> BatchTimes:
        return self.timed()

    def timed(self, table: dict[str, Any] | None = None) -> BatchTimes:
        """By default, with the bundled constants."""
        costs, slow = self.costs, self.job.variation.slow_devices
        stages: list[defaultdict[LayerKernels, float]] = []
        for rank, stage in enumerate(self.partition.stages):
            stages.append(defaultdict(float))
            for layer in stage.layers:
                factor = costs.factors.get(layer.name, (1.0, 1.0))[0]
                stages[-1][self.kernels[layer.name]] += factor * slow.get(rank, 1.0)
        head = self.kernels[costs.graph.outputs[0]]
        constants = [
            ServingConstants.of(self.job.engine.name, d, table) for d in costs.cluster.devices
        ]
        return BatchTimes(costs, stages, (head, stages[-1].pop(head)), constants)

    def server(
        self,
        workload: RequestStream | None = None,
        pool: BlockPool | None = None,
        times: BatchTimes | None = None,
    ) -> Server:
        """Ready to run. By default, with the scenario's own requests, cache and times."""
        workload, pool = workload or workload_of(self.serving, self.job.seed), pool or self.pool
        longest = max(map(int.__add__, workload.prompt_tokens, workload.output_tokens)) - 1
        if pool.blocks_for(longest) > pool.blocks:
            raise ValueError(f"a request of {longest} tokens would wait for ever for its blocks")
        if (chunks := sum(workload.prompt_tokens) // self.limits[0]) > limits.PROMPT_BATCHES:
            message = f"makes {chunks:,} batches of prompts, past the limit of "
            message += f"{limits.PROMPT_BATCHES:,}. Raise it, or use fewer requests."
            raise ScenarioError(message, "serving.max_batch_tokens")
        scheduler = Scheduler(self.job.engine.rules, pool, self.partition.devices, *self.limits)
        return Server(scheduler, times or self.times, workload)

    def _memory(self, rank: int, layers: tuple[Layer, ...]) -> StageMemory:
        own = [self.kernels[layer.name] for layer in layers]
        sizes = {each: each.weight_bytes() for each in set(own)}
        by_name: dict[str, float] = {}  # a tied weight counts once
        for layer, kernels in zip(layers, own, strict=True):
            by_name.update(zip(layer.weights, sizes[kernels], strict=True))
        weights, (tokens, requests) = round(sum(by_name.values())), self.limits
        head = self.kernels[self.costs.graph.outputs[0]]
        activations = max(
            # The logits exist for one position of each request: gathered, and again in fp32.
            3 * self.job.parallel.tensor * each.activation_bytes(min(tokens, requests))
            if each is head
            else each.activation_bytes(tokens)
            for each in sizes
        )
        device = self.costs.cluster.devices[rank]
        share = self.serving.memory_share or 0.0
        room = self.job.engine.cache_bytes(share, device, weights, activations)
        return StageMemory(
            weights,
            activations,
            int(min(room, device.capacity_bytes - weights - activations)),
            sum(each.cache_bytes for each in own if not each.window),
            sum(each.cache_bytes for each in own if each.window),
        )
