"""Attention over a paged KV cache, as one pipeline rank's devices compute it.

A batch is one run of tokens, [1, tokens, width], with its requests' segments end to end. Only
attention needs to know where they begin.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pipesim.model.attention import LATENTS
from pipesim.model.graph import Body, Layer, Node, bindings, output_bindings
from pipesim.numerics.dtensor import Parts
from pipesim.numerics.generation.paging import PagedBatch, PagedCache, first_key
from pipesim.numerics.passes import Executor, RankTensors
from pipesim.ops.attention import Attention
from pipesim.ops.tensors import Array


class CachingExecutor(NamedTuple):
    executor: Executor
    batch: PagedBatch
    caches: Sequence[PagedCache]
    """One for each rank."""

    def layer(self, layer: Layer, tensors: RankTensors) -> None:
        """`tensors` gains the layer's outputs."""
        local = {name: tensors[outer] for name, outer in bindings(layer)}
        expansion = _expansion(layer.body)
        for node in layer.body.nodes:
            if isinstance(node.op, Attention):
                local[node.name] = self._attend(layer, node, node.op, local)
            elif node.name not in expansion:
                local[node.name], _ = self.executor.forward(layer, node, local)
        tensors |= {outer: local[name] for name, outer in output_bindings(layer)}

    def _attend(self, layer: Layer, node: Node, op: Attention, local: RankTensors) -> Parts:
        batch = self.batch
        seen = [batch.slots(op, each, first_key(op, each.start)) for each in batch.segments]
        slots, new_slots = np.concatenate(seen), batch.new_slots(op)

        def through_cache(name: str, new: Parts) -> Parts:
            """From the batch's own tokens, all those that its segments see."""
            for cache, own in zip(self.caches, new, strict=True):
                cache.write((layer.name, name), new_slots, own)
            return [cache.read((layer.name, name), slots) for cache in self.caches]

        if expansion := _expansion(layer.body):
            history = local | {name: through_cache(name, local[name]) for name in LATENTS}
            for each in expansion.values():
                history[each.name], _ = self.executor.forward(layer, each, history)
            queries, keys, values = (history[name] for name in node.operands[:3])
        else:
            by_rank = zip(*(local[name] for name in node.operands), strict=True)
            queries, keys, values = zip(*map(op.unpacked, by_rank), strict=True)
            keys, values = through_cache("keys", keys), through_cache("values", values)

        sinks = [local[name] for name in node.operands[3:]]
        own_runs = _runs([each.tokens for each in batch.segments])
        runs = [*zip(own_runs, _runs([len(each) for each in seen]), strict=True)]
        results = []
        ranks = zip(self.executor.contexts, queries, keys, values, *sinks, strict=True)
        for context, q, k, v, *rest in ranks:
            parts: list[Array] = [
                op.forward(context, q[:, own], k[:, past], v[:, past], *rest)[0]
                for own, past in runs
            ]
            results.append(np.concatenate(parts, axis=1))
        return results


def _runs(lengths: Sequence[int]) -> Iterator[slice]:
    return (slice(*ends) for ends in pairwise(np.cumsum([0, *lengths]).tolist()))


@lru_cache(maxsize=16)
def _expansion(body: Body) -> dict[str, Node]:
    """In latent attention, the nodes that turn what is cached into keys and values."""
    nodes: dict[str, Node] = {}
    if any(node.name == LATENTS[0] for node in body.nodes):
        for node in body.nodes:
            reads_cache = any(name in LATENTS or name in nodes for name in node.operands)
            if reads_cache and not isinstance(node.op, Attention):
                nodes[node.name] = node
    return nodes
