"""A graph from `model.recsys`.

    dense ----- bottom.0 ... bottom.N ---.
    feature.0 - lookup.0 (table.0) ------+-- interaction - top.0 ... top.N
    feature.1 - lookup.1 (table.1) ------'

Random weights are scaled so that the vectors that interact have a length near 1, and so that the
MLPs neither shrink nor grow their input. Otherwise the output would be little but the last bias,
and would match the reference whatever became of the tables.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.model.building import BodyBuilder, layer
from pipesim.model.graph import Graph, Layer, Weight
from pipesim.model.initializers import Initializer
from pipesim.model.inputs import Input, Values
from pipesim.model.objective import with_loss
from pipesim.model.sparse import inputs as sparse_inputs
from pipesim.model.sparse.sparsity import Bags
from pipesim.ops.activations import ACTIVATIONS
from pipesim.ops.base import Op
from pipesim.ops.combining import Concatenate
from pipesim.ops.lookups import DotInteraction, EmbeddingBag, QuantizedEmbeddingBag
from pipesim.ops.matmul import Linear
from pipesim.ops.quantized import FusedRows, QuantizedLinear
from pipesim.ops.tensors import Array, Spec
from pipesim.scenario import Scenario
from pipesim.scenario.recsys import Feature, Recsys
from pipesim.scenario.training import LossEntry

_KEY = "model.recsys"


def build(scenario: Scenario) -> Graph:
    sizes, dtype = scenario.model.recsys, scenario.model.dtype or "fp32"
    assert sizes
    for key, value in (
        ("model.dropout", scenario.model.dropout),
        ("batch.seq", scenario.batch.seq),
    ):
        if value:
            raise ScenarioError("does not apply to a recommendation model. Remove it.", key)
    parts = _Parts(sizes, dtype)
    inputs: dict[str, Input] = {}
    lookups = []
    features = sizes.features or [
        Feature.model_validate(index) for index in range(len(sizes.tables))
    ]
    for index, feature in enumerate(features):
        name, bags = f"feature.{index}", Bags(*(feature.lookups or sizes.lookups))
        rows = sizes.tables[feature.table]
        inputs[name] = sparse_inputs.drawn(scenario, name, rows, bags, sizes.gathered_weights)
        lookups.append(parts.lookup(f"lookup.{index}", name, feature.table))

    if sizes.lookups_only:
        layers = [*lookups, parts.join("pooled", Concatenate(), lookups)]
    else:
        inputs["dense"] = Values(
            Spec((scenario.batch.micro_batch_size, sizes.dense_features), dtype)
        )
        bottom = list(parts.bottom())
        interaction = parts.join("interaction", DotInteraction(), [bottom[-1], *lookups])
        layers = [*bottom, *lookups, interaction, *parts.top(len(lookups) + 1)]
    graph = sparse_inputs.counted(Graph(inputs, tuple(layers), (layers[-1].name,), dtype), scenario)
    return with_loss(graph, _loss(scenario, sizes)) if scenario.training else graph


def _loss(scenario: Scenario, sizes: Recsys) -> LossEntry:
    assert scenario.training
    loss = scenario.training.loss
    if sizes.quantize != "none":
        raise ScenarioError(
            "8-bit rows cannot train. Remove this or `training`.", f"{_KEY}.quantize"
        )
    if not loss.states("op"):
        return loss.model_copy(update={"op": "squared_error"})
    if loss.op == "cross_entropy" and not (loss.output or sizes.lookups_only):
        message = "the model gives one score, not classes. Use squared_error."
        raise ScenarioError(message, "training.loss")
    return loss


@dataclass(frozen=True)
class _Parts:
    sizes: Recsys
    dtype: str

    @property
    def _fused(self) -> FusedRows:
        return FusedRows(self.sizes.scale_dtype)

    def lookup(self, name: str, feature: str, table: int) -> Layer:
        sizes, body = self.sizes, BodyBuilder(self.dtype, "bags")
        is_quantized = sizes.quantize != "none"
        # A lookup's weight has a mean square of 1/3.
        deviation = math.sqrt(3 / (sizes.width * sum(sizes.lookups) / 2))
        matrix = self._matrix(sizes.tables[table], sizes.width, deviation, is_quantized)
        operands = ["bags", body.declare("table", matrix)]
        if count := sizes.gathered_weights:
            operands.append(body.weight("weights", count, initialize=_between(0, 1)))
        op = QuantizedEmbeddingBag(self._fused) if is_quantized else EmbeddingBag()
        body.add(op.name, op, *operands)
        return layer(name, body.build(), feature, ties={"table": f"table.{table}"}, key=_KEY)

    def join(self, name: str, op: Op, sources: list[Layer]) -> Layer:
        operands = [f"input{index}" for index in range(len(sources))]
        body = BodyBuilder(self.dtype, *operands)
        body.add(op.name, op, *operands)
        return layer(name, body.build(), *(source.name for source in sources), key=_KEY)

    def bottom(self) -> Iterator[Layer]:
        sizes = self.sizes
        widths = [sizes.dense_features, *sizes.bottom, sizes.width]
        return self._mlp("bottom", "dense", widths, "relu", last_gain=sizes.width**-0.5)

    def top(self, vectors: int) -> Iterator[Layer]:
        sizes = self.sizes
        widths = [sizes.width + vectors**2, *sizes.top, 1]
        return self._mlp("top", "interaction", widths, sizes.output, last_bias=sizes.output_bias)

    def _mlp(
        self,
        prefix: str,
        source: str,
        widths: list[int],
        last_activation: str,
        last_gain: float = 1.0,
        last_bias: float = 0.0,
    ) -> Iterator[Layer]:
        is_quantized = self.sizes.quantize == "all"
        op = QuantizedLinear(self._fused) if is_quantized else Linear()
        settings = [("relu", 1.0, 0.0)] * (len(widths) - 2) + [
            (last_activation, last_gain, last_bias)
        ]
        for index, (activation, gain, bias) in enumerate(settings):
            (in_width, width), body = widths[index : index + 2], BodyBuilder(self.dtype, "x")
            matrix = self._matrix(width, in_width, gain * math.sqrt(2 / in_width), is_quantized)
            weight = body.declare("weight", matrix)
            shift = body.weight("bias", width, initialize=_between(bias - 0.01, bias + 0.01))
            product = body.add("linear", op, "x", weight, shift)
            if activation != "linear":
                body.add(activation, ACTIVATIONS[activation], product)
            yield layer(f"{prefix}.{index}", body.build(), source, key=_KEY)
            source = f"{prefix}.{index}"

    def _matrix(self, rows: int, width: int, deviation: float, is_quantized: bool) -> Weight:
        """Quantized, it holds the values that it would hold in floating point, rounded."""
        draw = _between(-math.sqrt(3) * deviation, math.sqrt(3) * deviation)
        if not is_quantized:
            return Weight(Spec((rows, width), self.dtype), draw)
        return Weight(
            self._fused.spec(rows, width),
            lambda generator, _: self._fused.pack(draw(generator, (rows, width))),
            trainable=False,
            parameters=rows * width,
        )


def _between(low: float, high: float) -> Initializer:
    def draw(generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
        values = generator.random(shape, np.float32)
        values *= high - low
        values += low
        return values

    return draw
