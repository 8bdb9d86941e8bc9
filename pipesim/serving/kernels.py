"""The kernels that an engine launches for one layer of the sharded graph, at any batch size.

A batch is one long row of tokens. All but attention depends only on their number, so a layer's
kernels come in three parts: those for the tokens, those for each chunk of a prompt, and the reading
of the cache by the requests that decode.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import ceil

from pipesim.cost.kernel_rules import fused
from pipesim.cost.kernel_rules.experts import busiest_load, router_of
from pipesim.cost.kernel_rules.work import HOST_SYNC, casts, in_fp32, memory_bound
from pipesim.cost.layers import LayerCosts
from pipesim.cost.lowering import Settings, lower
from pipesim.cost.profiles import Profile
from pipesim.formats import ITEM_BYTES, QUANTIZED_BYTES
from pipesim.hardware.quantization import quantized_matmul
from pipesim.model.families.blocks import LatentSpec
from pipesim.model.graph import Layer
from pipesim.ops.activations import FFN_ACTIVATIONS
from pipesim.ops.attention import Attention
from pipesim.ops.base import Kernel, Op, streaming
from pipesim.ops.collectives import GatherToReplicatedRegion
from pipesim.ops.expert_parallel import ExpertExchange
from pipesim.ops.experts import GroupedLinear, Permute, Unpermute
from pipesim.ops.matmul import Linear
from pipesim.ops.routing import RouterLinear
from pipesim.ops.tensors import Spec

_FUSED = Profile(
    "serving",
    {type(op): fused.activation for op in FFN_ACTIVATIONS.values()},
    merges_projections=True,
)
_SETTINGS = Settings(_FUSED, False, False, {})

Named = tuple[str, Op, Kernel]
"""A kernel, with the node that launches it."""


class LayerKernels:
    """Serves every layer with the same body."""

    def __init__(self, costs: LayerCosts, layer: Layer, latent: LatentSpec | None, kv_dtype: str):
        self.layer, self._job, self.latent = layer, costs.job, latent
        self._inputs = [costs.shard.specs[name] for name in layer.inputs]
        self._quantized = costs.job.model.quantized if layer.is_block else None
        self._by_tokens: dict[int, list[Named]] = {}
        self.attention: Attention | None = None
        self.cache_bytes = 0
        """For one token, on one rank."""
        specs = costs.shard.specs_inside(layer)
        for _, op, operands in layer.body.nodes:
            if isinstance(op, Attention):
                self.attention, self._heads = op, op.shape([specs[each] for each in operands])
                self._cached_values = self._values_per_token(op, specs)
                value_bytes = QUANTIZED_BYTES.get(kv_dtype) or ITEM_BYTES[kv_dtype]
                self.cache_bytes = ceil(self._cached_values * value_bytes)

    @property
    def window(self) -> int:
        """The most keys that a query sees, or 0 if it sees all."""
        return (self.attention.window or self.attention.chunk) if self.attention else 0

    def weight_bytes(self) -> list[float]:
        """Of each of the layer's weights. Quantized matmuls store their matrices so."""
        body = self.layer.body
        narrow = {operands[1] for _, op, operands in body.nodes if self._quantizes(op)}
        return [
            weight.spec.elements * QUANTIZED_BYTES[self._quantized]
            if self._quantized and name in narrow
            else weight.spec.size_bytes
            for name, weight in body.weights.items()
        ]

    def activation_bytes(self, tokens: int) -> int:
        """The most that exists at once while the layer runs."""
        specs, nodes = self._specs(tokens), self.layer.body.nodes
        born = {node.name: index for index, node in enumerate(nodes)}
        last_read = {name: index for index, node in enumerate(nodes) for name in node.operands}
        held = [sum(specs[name].size_bytes for name in self.layer.body.inputs)] * len(nodes)
        for name, first in born.items():
            for index in range(first, last_read.get(name, first) + 1):
                held[index] += specs[name].size_bytes
        return max(held)

    def for_tokens(self, tokens: int) -> list[Named]:
        if tokens not in self._by_tokens:
            self._by_tokens[tokens] = list(self._lowered(tokens))
        return self._by_tokens[tokens]

    def for_prompts(self, count: int, tokens: int) -> Kernel:
        """Attention over so many whole prompts of this length."""
        assert self.attention
        op, heads = self.attention, self._heads
        widths = (op.heads * heads.qk_width, op.kv_heads * heads.qk_width)
        widths_out = (op.kv_heads * heads.value_width, op.heads * heads.value_width)
        *operands, output = (Spec((count, tokens, n), self._job.dtype) for n in widths + widths_out)
        return op.kernels(operands, output)[0]

    def for_keys(self, keys: int) -> Kernel:
        """Decoding reads each cached key once. With a latent cache, every head works on all of the
        latent, since the projections are absorbed into the query and the result."""
        assert self.attention
        width = self._heads.qk_width + self._heads.value_width
        if self.latent:
            width = self._cached_values + self.latent.kv_rank
        flops = 2.0 * self.attention.heads * width * keys
        return Kernel("gather", flops, self.cache_bytes * keys, self._job.dtype)

    def for_sampling(self, rows: int) -> list[Kernel]:
        """After the head: the logits are gathered, widened and searched."""
        own = self._specs(rows)[self.layer.body.outputs[0]]
        logits = own.reshaped(rows, own.shape[-1] * self._job.parallel.tensor)
        gather = streaming("all_gather", 0, logits)._replace(axis="tp")
        return [gather, *casts(logits)[0], *memory_bound("reduction", in_fp32(logits), 1)]

    def _values_per_token(self, op: Attention, specs: Mapping[str, Spec]) -> int:
        if not self.latent:
            return op.kv_heads * (self._heads.qk_width + self._heads.value_width)
        return self.latent.kv_rank + specs["attention.k.rotary"].shape[-1]  # on every tensor rank

    def _quantizes(self, op: Op) -> bool:
        return isinstance(op, Linear | GroupedLinear) and not isinstance(op, RouterLinear)

    def _lowered(self, tokens: int) -> Iterator[Named]:
        body, specs = self.layer.body, self._specs(tokens)
        work = lower(body, specs, frozenset(), _SETTINGS).work
        for name, op, operands in body.nodes:
            kernels = work[name].forward
            if isinstance(op, Attention):  # one writes the cache, and one sums attention's parts
                written = Kernel("gather", 0, 2 * tokens * self.cache_bytes, self._job.dtype)
                kernels = [written, *memory_bound("elementwise", specs[name], 2)]
            elif isinstance(op, ExpertExchange):  # every rank has every token already
                kernels = []
            elif isinstance(op, GatherToReplicatedRegion):  # and so sums the experts' results
                kernels = [each._replace(kind="all_reduce") for each in kernels]
            elif self._quantized and self._quantizes(op) and kernels:
                narrowing = memory_bound("elementwise", specs[operands[0]], 1.5)
                kernels = [*narrowing, *(quantized_matmul(k, self._quantized) for k in kernels)]
            # No engine lets the host wait for the experts' counts.
            yield from ((name, op, each) for each in kernels if each.kind != HOST_SYNC)

    def _specs(self, tokens: int) -> Mapping[str, Spec]:
        body = self.layer.body
        # Outside the blocks each token is a sample, since a model may have learned few positions.
        batch = (1, tokens) if self.layer.is_block else (tokens, 1)
        inputs = tuple([each.reshaped(*batch, *each.shape[2:]) for each in self._inputs])
        if not (router := router_of(body)):
            return body.specs(inputs)
        specs = dict(zip(body.inputs, inputs, strict=True))
        specs |= {name: weight.spec for name, weight in body.weights.items()}
        rows = permuted = 0
        for name, op, operands in body.nodes:
            if isinstance(op, GatherToReplicatedRegion):
                op = replace(op, seq=tokens)
            elif isinstance(op, GroupedLinear):
                own, *matrix = specs[operands[1]].shape
                rows, busy = self._at_experts(tokens, own, router.top_k)
                specs[operands[1]] = specs[operands[1]].reshaped(busy, *matrix)
                specs[operands[0]] = specs[operands[0]].reshaped(rows, matrix[1])
            elif isinstance(op, Unpermute):
                specs[operands[0]] = specs[operands[0]].reshaped(permuted, inputs[0].shape[-1])
            specs[name] = op.output(*[specs[each] for each in operands])
            permuted = specs[name].rows if isinstance(op, Permute) else permuted
        return specs

    def _at_experts(self, tokens: int, own_experts: int, top_k: int) -> tuple[int, int]:
        """The rows of the busiest rank, and how many of its experts get any. Only their weights
        are read, which is most of the time of a small batch."""
        parallel = self._job.parallel
        experts, rows = own_experts * parallel.expert, tokens * top_k * parallel.expert_tensor
        rows = ceil(rows / parallel.tensor)
        if self._job.runtime.routing != "learned":
            return rows, min(rows, own_experts)
        load = busiest_load(rows, experts, top_k, parallel.expert)
        chosen = 1 - (1 - top_k / experts) ** (tokens * load)
        rows = min(ceil(rows * load), tokens * min(top_k, own_experts))
        return rows, max(1, min(rows, round(own_experts * chosen)))
