"""The unsplit model on one device, with no cache, given each request's whole text at once.

Attention is causal, so one pass gives the logits behind every token of a continuation. If each
token is the greedy one after those before it, the continuation is the greedy one.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from pipesim.model.graph import Graph
from pipesim.model.transformer import TOKENS
from pipesim.numerics.passes import run_layer
from pipesim.numerics.reference import run_reference
from pipesim.ops.base import Context
from pipesim.ops.tensors import Array

PASS_TOKENS = 1024
"""Short texts share a pass, up to this many tokens, so that the weights are read less often."""


class CachelessReference:
    def __init__(self, graph: Graph, weights: Mapping[str, Array], context: Context):
        self._head = graph.producers[graph.outputs[0]]
        self._weights, self._context = weights, context
        layers = graph.layers[: graph.layers.index(self._head)]
        self._trunk = replace(graph, layers=layers, outputs=self._head.inputs)

    def tensors(
        self, texts: Sequence[Sequence[int]], scored: Sequence[int], keep: Collection[str] = ()
    ) -> Iterator[dict[str, Array]]:
        """For each text, a row for each token of what is kept, and its last `scored` logits."""
        head, (source,), longest = self._head, self._head.inputs, max(map(len, texts))
        together = max(1, PASS_TOKENS // longest)
        for first in range(0, len(texts), together):
            group, counts = texts[first : first + together], scored[first : first + together]
            width = max(map(len, group))  # no token sees the padding, which follows it
            ids = np.array([[*text, *[0] * (width - len(text))] for text in group])
            kept = run_reference(self._trunk, self._weights, {TOKENS: ids}, self._context, keep)
            by_text = [
                {name: rows[index, : len(text)] for name, rows in kept.outputs.items()}
                for index, text in enumerate(group)
            ]
            last = [own[source][-count:] for own, count in zip(by_text, counts, strict=True)]
            operands = {**self._weights, source: np.concatenate(last)}
            logits = run_layer(head, operands, self._context)[head.name]
            for own, rows in zip(by_text, np.split(logits, np.cumsum(counts)[:-1]), strict=True):
                yield own | {head.name: rows}
