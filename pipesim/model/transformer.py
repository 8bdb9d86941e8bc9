"""A transformer's graph, built from its family's description of each block.

The tensor-parallel plan is Megatron-LM's (Shoeybi et al., 2019, section 3).
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from pipesim.errors import ScenarioError
from pipesim.model.attention import attention
from pipesim.model.building import BodyBuilder, layer
from pipesim.model.families import FAMILIES
from pipesim.model.families.blocks import AttentionSpec, BlockSpec, FfnSpec, Sizes
from pipesim.model.families.moe import MoeSpec
from pipesim.model.graph import Body, Graph, Layer, Weight
from pipesim.model.inputs import Indices
from pipesim.model.moe import expert_layer, with_balancing_loss
from pipesim.model.objective import with_loss
from pipesim.model.parts import linear, norm
from pipesim.model.styles import Colwise, Rowwise, VocabParallel
from pipesim.ops.activations import FFN_ACTIVATIONS, Dropout, Scale, SoftCap
from pipesim.ops.combining import Add, Concatenate, Multiply
from pipesim.ops.embeddings import Embedding, Positions, TokenType
from pipesim.ops.matmul import Linear
from pipesim.ops.tensors import Spec
from pipesim.scenario import Scenario

TOKENS = "tokens"
TABLE = "embed.weight"


def build(sizes: Sizes, scenario: Scenario, dtype: str) -> Graph:
    batch = scenario.batch
    assert batch.seq
    bodies = _Bodies(sizes, scenario, dtype)
    layers = [layer("embed", bodies.embed(), TOKENS), *_blocks(sizes, bodies)]
    layers.append(layer("norm", bodies.final_norm(), layers[-1].name))
    tokens = Indices(Spec((batch.micro_batch_size, batch.seq), "int64"), sizes.vocab)
    inputs, predictors = {TOKENS: tokens}, {"head": "norm"}
    for index in range(_prediction_layers(sizes, scenario)):
        name, later_tokens = f"mtp.{index}", f"mtp.{index}.{TOKENS}"
        operands = (layers[-1].name, later_tokens)
        layers.append(layer(name, bodies.next_token(), *operands, ties={"embed.weight": TABLE}))
        inputs[later_tokens] = replace(tokens, lookahead=1 + index)
        predictors[f"{name}.head"] = name
    head, ties = bodies.head(), {"weight": TABLE if sizes.tied else "head.weight"}
    layers += [layer(name, head, source, ties=ties) for name, source in predictors.items()]
    graph = Graph(inputs, tuple(layers), tuple(predictors), dtype, transformer=sizes)
    if training := scenario.training:
        graph = with_loss(graph, training.loss)
        for name in graph.outputs[1:]:
            own = {"output": name, "target": f"{predictors[name]}.{training.loss.target}"}
            graph = with_loss(graph, training.loss.model_copy(update=own))
        if weight := sizes.aux_loss if training.aux_loss is None else training.aux_loss:
            graph = with_balancing_loss(graph, weight, TOKENS)
    return graph


def _prediction_layers(sizes: Sizes, scenario: Scenario) -> int:
    if not (scenario.training and (count := scenario.training.mtp_layers)):
        return sizes.extra_heads
    if FAMILIES[sizes.family].is_encoder:
        message = f"{sizes.family} fills in masked tokens, and predicts no next one. Remove it."
        raise ScenarioError(message, "training.mtp_layers")
    if sizes.extra_heads not in (0, count):
        message = f"is {count}, but `extra_heads` is {sizes.extra_heads}. Give only one of them."
        raise ScenarioError(message, "training.mtp_layers")
    return count


def _blocks(sizes: Sizes, bodies: "_Bodies") -> list[Layer]:
    blocks: list[Layer] = []
    body_for = cache(bodies.block)
    for index in range(sizes.layers):
        body = body_for(bodies.family.block(sizes, index))
        source = blocks[-1].name if blocks else "embed"
        block = layer(f"block.{index}", body, source, is_block=True)
        if sizes.distinct_blocks and index >= sizes.distinct_blocks:
            owner = blocks[index % sizes.distinct_blocks]
            if owner.body.weights != body.weights:
                message = (
                    f"{block.name} cannot use the weights of {owner.name}, which is unlike it."
                )
                raise ScenarioError(f"{message} Change it.", "model.transformer.distinct_blocks")
            block = block._replace(weights=owner.weights)
        blocks.append(block)
    return blocks


class _Bodies:
    """The bodies of a transformer's layers."""

    def __init__(self, sizes: Sizes, scenario: Scenario, dtype: str):
        self.sizes, self.family, self.dtype = sizes, FAMILIES[sizes.family], dtype
        self.trains, self.dropout_override = scenario.trains, scenario.model.dropout
        self.seq = scenario.batch.seq or 0

    def embed(self) -> Body:
        body, sizes = BodyBuilder(self.dtype, TOKENS), self.sizes
        x = self._lookup(body, "weight")
        if not self.family.rotary:
            table = body.weight("positions.weight", sizes.positions, sizes.hidden)
            x = body.add("positions", Positions(), x, table)
        if sizes.token_types:
            table = body.weight("types.weight", sizes.token_types, sizes.hidden)
            x = self._norm(body, "norm.", body.add("types", TokenType(), x, table))
        self._drop(body, "dropout", x, sizes.embedding_dropout)
        return body.build()

    def block(self, spec: BlockSpec) -> Body:
        body = BodyBuilder(self.dtype, "x")
        return body.build(self._block(body, spec, "x"))

    def final_norm(self) -> Body:
        """An encoder's blocks end in norms, and this is its head's dense layer and norm."""
        body, x, hidden = BodyBuilder(self.dtype, "x"), "x", self.sizes.hidden
        if self.family.is_encoder:
            x = linear(body, "dense", x, (hidden, hidden), bias=True)
            x = body.add("activation", FFN_ACTIVATIONS[self.sizes.activation], x)
        return body.build(self._norm(body, "", x))

    def next_token(self) -> Body:
        """A multi-token-prediction module (DeepSeek-V3, 2024, section 2.2), on a last block."""
        body, hidden = BodyBuilder(self.dtype, "x", TOKENS), self.sizes.hidden
        embedded = self._lookup(body, "embed.weight")
        halves = self._norm(body, "embed.norm.", embedded), self._norm(body, "input.norm.", "x")
        x = body.add("joined", Concatenate(), *halves)
        x = linear(body, "projection", x, (hidden, 2 * hidden), bias=False)
        x = self._block(body, self.family.block(self.sizes, self.sizes.layers - 1), x)
        return body.build(self._norm(body, "norm.", x))

    def head(self) -> Body:
        body, vocab = BodyBuilder(self.dtype, "x"), self.sizes.vocab
        weights = [body.weight("weight", vocab, self.sizes.hidden)]
        if self.family.is_encoder:
            # Untied, transformers' BERT holds a second bias, which nothing reads.
            parameters = None if self.sizes.tied else 2 * vocab
            bias = Weight(Spec((vocab,), self.dtype), parameters=parameters)
            weights.append(body.declare("bias", bias))
        x = body.add("logits", Linear(), "x", *weights, style=VocabParallel())
        if cap := self.sizes.logit_cap:
            x = body.add("soft_cap", SoftCap(cap), x)
        return body.build(x)

    def _lookup(self, body: BodyBuilder, weight: str) -> str:
        table = body.weight(weight, self.sizes.vocab, self.sizes.hidden)
        op = Embedding(padding_index=self.sizes.padding_index)
        x = body.add("lookup", op, TOKENS, table, style=VocabParallel())
        if self.family.scales_embedding:
            x = body.add("scale", Scale(self.sizes.hidden**0.5), x)
        return x

    def _block(self, body: BodyBuilder, spec: BlockSpec, x: str) -> str:
        position, block_input = spec.norm_position, x
        branches: dict[str, Callable[[str], str]] = {
            "attention": lambda x: self._attention(body, spec.attention, x),
            "ffn": lambda x: self._feed_forward(body, x, spec.ffn),
        }
        for name, branch in branches.items():
            read = block_input if spec.is_parallel else x
            if position in ("pre", "sandwich"):
                read = self._norm(body, f"{name}.norm.", read)
            update = branch(read)
            if position in ("output", "sandwich"):
                update = self._norm(body, f"{name}.output_norm.", update)
            update = self._drop(body, f"{name}.dropout", update, self.sizes.residual_dropout)
            x = body.add(f"{name}.residual", Add(), x, update)
            x = self._norm(body, f"{name}.norm.", x) if position == "post" else x
        return x

    def _attention(self, body: BodyBuilder, spec: AttentionSpec, x: str) -> str:
        spec = spec._replace(rope=spec.rope and spec.rope._replace(seq=self.seq))
        return attention(body, spec, x, self.sizes, self._rate(self.sizes.attention_dropout))

    def _feed_forward(
        self, body: BodyBuilder, x: str, spec: FfnSpec | MoeSpec, name: str = "ffn"
    ) -> str:
        if isinstance(spec, MoeSpec):
            spec.check("model.transformer")
            dense = partial(self._feed_forward, body, x)
            return expert_layer(body, spec, x, self.sizes.hidden, dense)
        shape, first = (spec.width, self.sizes.hidden), "gate" if spec.gated else "up"
        inner = linear(body, f"{name}.{first}", x, shape, spec.bias, Colwise())
        inner = body.add(f"{name}.activation", FFN_ACTIVATIONS[spec.activation], inner)
        if spec.gated:
            up = linear(body, f"{name}.up", x, shape, spec.bias, Colwise())
            inner = body.add(f"{name}.product", Multiply(), inner, up)
        return linear(body, f"{name}.down", inner, (shape[1], shape[0]), spec.bias, Rowwise())

    def _norm(self, body: BodyBuilder, prefix: str, x: str) -> str:
        return norm(body, prefix, x, self.sizes)

    def _rate(self, own_rate: float) -> float:
        rate = own_rate if self.dropout_override is None else self.dropout_override
        return rate if self.trains else 0.0

    def _drop(self, body: BodyBuilder, name: str, x: str, own_rate: float) -> str:
        rate = self._rate(own_rate)
        return body.add(name, Dropout(rate), x) if rate else x
