"""What stands in for a file's weights under `weights: random`."""

import math
from collections.abc import Iterable

import numpy as np

from pipesim.model.graph import Weight
from pipesim.model.importers.onnx.values import Value, ancestry
from pipesim.model.initializers import Initializer, normal, ones
from pipesim.ops.batch_norm import BatchNorm
from pipesim.ops.combining import Multiply
from pipesim.ops.forward_only.pointwise import Pointwise
from pipesim.ops.forward_only.rearranging import Copy
from pipesim.ops.forward_only.windows import Convolution
from pipesim.ops.norms import RmsNorm
from pipesim.ops.tensors import Array
from pipesim.ops.views import Reshape


def declared_weights(values: Iterable[Value]) -> dict[str, Weight]:
    """Drawn so that a signal survives: small noise everywhere would kill it, or give NaN."""
    weights: dict[str, Weight] = {}
    for value in values:
        if value.load:
            weights[value.name] = Weight(value.spec, _own(value) if _is_setting(value) else normal)
        for operand, initialize in _special_operands(value):
            sources = [operand] if _computes(operand) else ancestry(operand, _computes)
            for source in sources:
                if source.load and not _is_setting(source):
                    weights[source.name] = Weight(source.spec, initialize)
    return weights


def _special_operands(value: Value) -> list[tuple[Value, Initializer]]:
    op, operands = value.op, value.operands
    if isinstance(op, Convolution):
        return [(operands[1], _filters)]
    if isinstance(op, BatchNorm):
        return [(operands[1], ones), (operands[4], ones)]
    divides = isinstance(op, Pointwise) and op.function == "div"
    if value.varies and (divides or isinstance(op, RmsNorm | Multiply)):
        return [(operands[1], ones)]
    if isinstance(op, Pointwise) and op.function in ("sqrt", "log", "pow"):
        return [(operand, ones) for operand in operands]
    return []


def _computes(value: Value) -> bool:
    return value.varies or not isinstance(value.op, Reshape | Copy)


def _is_setting(weight: Value) -> bool:
    """One number alone may as well be an exponent or an epsilon, and so keeps its value."""
    return weight.spec.elements == 1


def _own(weight: Value) -> Initializer:
    load = weight.load
    assert load
    return lambda generator, shape: load()


def _filters(generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return generator.standard_normal(shape, np.float32) * math.sqrt(2 / math.prod(shape[1:]))
