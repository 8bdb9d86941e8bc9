"""A transformer's graph, whole or as one tensor-parallel rank holds it."""

from dataclasses import dataclass
from typing import Any

from pipesim.errors import ScenarioError
from pipesim.model.families import FAMILIES, require_divisor
from pipesim.model.graph import Body, BodyBuilder, Graph, Layer, Weight, layer, ones
from pipesim.model.inputs import Indices
from pipesim.model.objective import with_loss
from pipesim.ops.activations import ACTIVATIONS, Dropout
from pipesim.ops.attention import Attention
from pipesim.ops.collectives import EnterShards, LeaveShards
from pipesim.ops.combining import Add, Concatenate, Multiply
from pipesim.ops.embeddings import Embedding, Positions, Rotary, TokenType
from pipesim.ops.matmul import Linear
from pipesim.ops.tensors import Spec
from pipesim.scenario import Scenario
from pipesim.scenario.transformer import Transformer

TOKENS = "tokens"
TABLE = "embed.weight"


@dataclass(frozen=True)
class Sharding:
    """Which slice of the model to build. The default is all of it."""

    ranks: int = 1
    sequence: bool = False
    vocab_multiple: int = 1
    """Each rank's share of the vocabulary is padded to a multiple of this."""


WHOLE = Sharding()


def build(sizes: Transformer, scenario: Scenario, dtype: str, sharding: Sharding = WHOLE) -> Graph:
    """`sizes` must be completed."""
    batch = scenario.batch
    assert batch.seq
    assert sizes.vocab
    check_sharding(sizes, batch.seq, sharding)
    bodies = _Bodies(sizes, scenario, dtype, sharding)
    layers = [layer("embed", bodies.embed(), TOKENS), *_blocks(sizes, bodies.block())]
    layers.append(layer("norm", bodies.final_norm(), layers[-1].name))
    tokens = Indices(Spec((batch.micro_batch_size, batch.seq), "int64"), sizes.vocab)
    inputs, predictors = {TOKENS: tokens}, {"head": "norm"}
    for index in range(sizes.extra_heads):
        name, later_tokens = f"mtp.{index}", f"mtp.{index}.{TOKENS}"
        operands = (layers[-1].name, later_tokens)
        layers.append(layer(name, bodies.next_token(), *operands, ties={"embed.weight": TABLE}))
        inputs[later_tokens], predictors[f"{name}.head"] = tokens, name
    head, ties = bodies.head(), {"weight": TABLE if sizes.tied else "head.weight"}
    layers += [layer(name, head, source, ties=ties) for name, source in predictors.items()]
    graph = Graph(inputs, tuple(layers), tuple(predictors), dtype, transformer=sizes)
    if training := scenario.training:
        graph = with_loss(graph, training.loss)
        for name in graph.outputs[1:]:
            own = {"output": name, "target": f"{predictors[name]}.{training.loss.target}"}
            graph = with_loss(graph, training.loss.model_copy(update=own))
    return graph


def _blocks(sizes: Transformer, body: Body) -> list[Layer]:
    blocks: list[Layer] = []
    for index in range(sizes.layers):
        block = layer(f"block.{index}", body, blocks[-1].name if blocks else "embed", is_block=True)
        if sizes.distinct_blocks and index >= sizes.distinct_blocks:
            block = block._replace(weights=blocks[index % sizes.distinct_blocks].weights)
        blocks.append(block)
    return blocks


def check_sharding(sizes: Transformer, seq: int, sharding: Sharding) -> None:
    key = "parallel.tensor"
    require_divisor(sharding.ranks, sizes.heads, "heads", key)
    require_divisor(sharding.ranks, sizes.ffn or 0, "ffn", key)
    if sharding.ranks % (sizes.kv_heads or 1):  # more ranks than key heads hold copies of them
        require_divisor(sharding.ranks, sizes.kv_heads or 0, "kv_heads", key)
    if sharding.sequence and seq % sharding.ranks:
        message = f"needs batch.seq = {seq} to be a multiple of the tensor degree {sharding.ranks}."
        raise ScenarioError(message, "parallel.sequence")


class _Bodies:
    """The bodies of a transformer's layers. Sharding follows Megatron-LM (Shoeybi et al., 2019)."""

    def __init__(self, sizes: Transformer, scenario: Scenario, dtype: str, sharding: Sharding):
        self.sizes: Any = sizes  # completed, so none of its sizes is None
        self.family = FAMILIES[sizes.family]
        self.dtype = dtype
        self.sharding = sharding
        self.trains = scenario.trains
        self.dropout_override = scenario.model.dropout
        step = sharding.ranks * sharding.vocab_multiple
        self.vocab = -(-(sizes.vocab or 0) // step) * sharding.vocab_multiple
        self.lookup = Embedding(padding_index=sizes.padding_index)

    def embed(self) -> Body:
        body = BodyBuilder(self.dtype, TOKENS)
        table = body.weight("weight", self.vocab, self.sizes.hidden)
        x = body.add("lookup", self.lookup, TOKENS, table)
        if not self.family.rotary:
            table = body.weight("positions.weight", self.sizes.positions, self.sizes.hidden)
            x = body.add("positions", Positions(), x, table)
        x = self._leave(body, "sum", x)
        if self.family.is_encoder:
            table = body.weight("types.weight", self.sizes.token_types, self.sizes.hidden)
            x = self._norm(body, "norm.", body.add("types", TokenType(), x, table))
        self._drop(body, "dropout", x, self.sizes.embedding_dropout)
        return body.build()

    def block(self) -> Body:
        body = BodyBuilder(self.dtype, "x")
        self._block(body, "x")
        return body.build()

    def final_norm(self) -> Body:
        """An encoder's blocks end in norms, and this is its head's dense layer and norm."""
        body, x, hidden = BodyBuilder(self.dtype, "x"), "x", self.sizes.hidden
        if self.family.is_encoder:
            x = _linear(body, "dense", x, (hidden, hidden), bias=True)
            x = body.add("activation", ACTIVATIONS[self.sizes.activation], x)
        self._norm(body, "", x)
        return body.build()

    def next_token(self) -> Body:
        """A multi-token-prediction module (DeepSeek-V3, 2024, section 2.2)."""
        body, hidden = BodyBuilder(self.dtype, "x", TOKENS), self.sizes.hidden
        table = body.weight("embed.weight", self.vocab, hidden)
        embedded = self._leave(body, "sum", body.add("lookup", self.lookup, TOKENS, table))
        halves = self._norm(body, "embed.norm.", embedded), self._norm(body, "input.norm.", "x")
        x = body.add("joined", Concatenate(), *halves)
        x = _linear(body, "projection", x, (hidden, 2 * hidden), bias=False)
        self._norm(body, "norm.", self._block(body, x))
        return body.build()

    def head(self) -> Body:
        body = BodyBuilder(self.dtype, "x")
        x = self._enter(body, "input", "x")
        weights = [body.weight("weight", self.vocab, self.sizes.hidden)]
        if self.family.is_encoder:
            # Untied, transformers' BERT holds a second bias, which nothing reads.
            parameters = None if self.sizes.tied else 2 * self.vocab
            bias = Weight(Spec((self.vocab,), self.dtype), parameters=parameters)
            weights.append(body.declare("bias", bias))
        body.add("logits", Linear(), x, *weights)
        return body.build()

    def _block(self, body: BodyBuilder, x: str) -> str:
        norms_last = self.family.is_encoder
        for name, branch in (("attention", self._attention), ("ffn", self._feed_forward)):
            update = x if norms_last else self._norm(body, f"{name}.norm.", x)
            update = branch(body, self._enter(body, f"{name}.input", update))
            update = self._leave(body, f"{name}.sum", update)
            update = self._drop(body, f"{name}.dropout", update, self.sizes.residual_dropout)
            x = body.add(f"{name}.residual", Add(), x, update)
            x = self._norm(body, f"{name}.norm.", x) if norms_last else x
        return x

    def _attention(self, body: BodyBuilder, x: str) -> str:
        sizes = self.sizes
        heads = sizes.heads // self.sharding.ranks
        kv_heads = max(1, sizes.kv_heads // self.sharding.ranks)
        projections = {"q": heads, "k": kv_heads, "v": kv_heads}
        if self.family.packs_qkv:
            projections = {"qkv": heads + 2 * kv_heads}
        operands = []
        for name, count in projections.items():
            shape = (count * sizes.head_width, sizes.hidden)
            operands.append(_linear(body, f"attention.{name}", x, shape, sizes.qkv_bias))
        if self.family.rotary:
            for index, count in enumerate((heads, kv_heads)):
                rotary = Rotary(count, sizes.rope_theta, sizes.rope_scaling)
                operands[index] = body.add(f"{operands[index]}.rotary", rotary, operands[index])
        is_causal = not self.family.is_encoder
        attention = Attention(heads, kv_heads, is_causal, self._rate(sizes.attention_dropout))
        x = body.add("attention.core", attention, *operands)
        shape = (sizes.hidden, heads * sizes.head_width)
        return _linear(body, "attention.output", x, shape, sizes.output_bias)

    def _feed_forward(self, body: BodyBuilder, x: str) -> str:
        sizes = self.sizes
        shape = (sizes.ffn // self.sharding.ranks, sizes.hidden)
        first = "ffn.gate" if self.family.gated else "ffn.up"
        inner = _linear(body, first, x, shape, sizes.ffn_bias)
        inner = body.add("ffn.activation", ACTIVATIONS[sizes.activation], inner)
        if self.family.gated:
            up = _linear(body, "ffn.up", x, shape, sizes.ffn_bias)
            inner = body.add("ffn.product", Multiply(), inner, up)
        return _linear(body, "ffn.down", inner, (shape[1], shape[0]), sizes.ffn_bias)

    def _norm(self, body: BodyBuilder, prefix: str, x: str) -> str:
        op = self.family.norm(self.sizes.norm_epsilon)
        weights = [body.weight(f"{prefix}weight", self.sizes.hidden, initialize=ones)]
        if op.centres:
            weights.append(body.weight(f"{prefix}bias", self.sizes.hidden))
        return body.add(prefix.removesuffix(".") or "norm", op, x, *weights)

    def _rate(self, own_rate: float) -> float:
        rate = own_rate if self.dropout_override is None else self.dropout_override
        return rate if self.trains else 0.0

    def _drop(self, body: BodyBuilder, name: str, x: str, own_rate: float) -> str:
        rate = self._rate(own_rate)
        return body.add(name, Dropout(rate), x) if rate else x

    def _enter(self, body: BodyBuilder, name: str, x: str) -> str:
        ranks, sequence = self.sharding.ranks, self.sharding.sequence
        return body.add(name, EnterShards(ranks, sequence), x) if ranks > 1 else x

    def _leave(self, body: BodyBuilder, name: str, x: str) -> str:
        ranks, sequence = self.sharding.ranks, self.sharding.sequence
        return body.add(name, LeaveShards(ranks, sequence), x) if ranks > 1 else x


def _linear(body: BodyBuilder, name: str, x: str, shape: tuple[int, int], bias: bool) -> str:
    weights = [body.weight(f"{name}.weight", *shape)]
    if bias:
        weights.append(body.weight(f"{name}.bias", shape[0]))
    return body.add(name, Linear(), x, *weights)
