"""Batch normalisation, the one operator under which a sample's result depends on its neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from pipesim.formats import ITEM_BYTES
from pipesim.ops.base import Context, Gradients, Kernel, Op, Saved, Wanted, require
from pipesim.ops.norms import LayerNorm
from pipesim.ops.tensors import Array, Spec


@dataclass(frozen=True)
class BatchNorm(Op):
    """Operands: the input, then a scale, a shift, a running mean and a running variance by channel.

    Inference uses the running statistics. Training uses those of the samples that it is given.
    """

    epsilon: float = 1e-5
    axis: int = 1
    """Where the channels are."""
    mixes_samples: ClassVar[bool] = True

    def output(self, *operands: Spec) -> Spec:
        x, *by_channel = operands
        require(x.is_float and len(x.shape) > 1, f"it needs values in channels, but has {x}")
        channels = x.shape[self.axis]
        for each in by_channel:
            require(
                each.shape == (channels,), f"{x} has {channels} channels, but a weight is {each}"
            )
        return x

    def forward(self, context: Context, *operands: Array) -> tuple[Array, Any]:
        x = operands[0]
        others = tuple(axis for axis in range(x.ndim) if axis != self.axis % x.ndim)
        scale, shift, mean, variance = (np.expand_dims(each, others) for each in operands[1:])
        if not context.training:
            factor = scale / np.sqrt(variance + self.epsilon)
            result = x * factor
            result += shift - mean * factor
            return result, None
        unit = x - x.mean(others, keepdims=True)
        inverse_deviation = 1 / np.sqrt(np.square(unit).mean(others, keepdims=True) + self.epsilon)
        unit *= inverse_deviation
        return unit * scale + shift, (unit, scale * inverse_deviation, others)

    def backward(self, gradient: Array, saved: Any, wanted: Wanted) -> Gradients:
        unit, factor, others = saved
        of_scale, of_shift = (gradient * unit).sum(others), gradient.sum(others)
        of_x = None
        if wanted[0]:
            along = unit * np.expand_dims(of_scale, others) + np.expand_dims(of_shift, others)
            of_x = factor * (gradient - along * (of_shift.size / unit.size))
        unused = np.zeros_like(of_shift)
        parts = zip([of_x, of_scale, of_shift, unused, unused], wanted, strict=True)
        return [part if is_wanted else None for part, is_wanted in parts]

    def gradient_kernels(
        self, operands: Sequence[Spec], output: Spec, wanted: Wanted
    ) -> list[Kernel]:
        return LayerNorm().gradient_kernels(operands, output, wanted)

    def saved_for_backward(self, operands: Sequence[Spec], output: Spec) -> Saved:
        return Saved(operands=(0,), extra_bytes=2 * operands[1].elements * ITEM_BYTES["fp32"])
