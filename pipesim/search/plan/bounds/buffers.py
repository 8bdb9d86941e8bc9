"""Memory that PyTorch's pipeline holds for every micro-batch of a step, whatever the split."""

from typing import NamedTuple, Self

import numpy as np

from pipesim.cost.layers import LayerCosts
from pipesim.cost.transfers import route_bytes
from pipesim.ops.tensors import Array
from pipesim.program.costs import Route
from pipesim.search.plan.bounds.longest_path import ScheduleAnalysis
from pipesim.search.plan.bounds.outline import Outline


class Buffers(NamedTuple):
    """In bytes, for one micro-batch."""

    received: float = 0
    """By each stage but the first."""
    gradient: float = 0
    """By each stage but the last."""
    returned: float = 0
    """By the last stage, which keeps each output and then joins them into one more tensor."""

    @classmethod
    def of(cls, costs: LayerCosts, outline: Outline) -> Self:
        if not (costs.job.trains and outline.crossing):
            return cls()
        crossing = route_bytes(costs, Route(0, 1, 0, 1, (outline.crossing,), is_gradient=False))
        received = crossing * costs.profile.buffers_every_micro_batch
        last = set(costs.graph.outputs).intersection(costs.graph.layers[-1].outputs)
        returned = costs.size_bytes(last) * costs.job.runtime.return_outputs
        return cls(received, received * (not outline.frozen_layers), returned)

    def held_bytes(self, analysis: ScheduleAnalysis) -> tuple[Array, Array, Array]:
        """[peak]: beside the activations. [rank]: in the last pass, and in the update."""
        slots = analysis.slots
        if slots.devices == 1 or not any(self):
            return np.zeros(slots.count), np.zeros(slots.devices), np.zeros(slots.devices)
        count, is_last = analysis.micro_batches // slots.copies, slots.stage == slots.stages - 1
        inputs = self.received * (slots.stage > 0)
        lasting = count * (inputs + self.gradient * ~is_last) @ slots.on_device
        # An input stays in its buffer, and so is no further activation.
        at_peaks = lasting[slots.rank] - analysis.peaks.in_flight @ inputs
        return at_peaks, lasting + 2 * count * self.returned * is_last @ slots.on_device, lasting
