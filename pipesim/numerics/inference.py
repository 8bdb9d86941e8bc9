"""One micro-batch through one stage, when no backward will follow.

Every dense result is written to its slot in the device's arena and read back from there, so a
plan that reuses a slot too early gives wrong numbers, as it would on a real device.
"""

import copy
import math
from collections.abc import Collection
from typing import Any

import numpy as np

from pipesim.formats import ITEM_BYTES
from pipesim.model.graph import Layer, bindings
from pipesim.numerics.passes import Tensors
from pipesim.ops.base import Context
from pipesim.ops.tensors import Array, Spec
from pipesim.partition.arena import ArenaPlan, Slot, plan_stage
from pipesim.partition.stages import Partition


class _TooNarrowError(Exception):
    """The arena was widened, and what it held is gone."""


class Arena:
    """The planned bytes, each standing for several where values are computed wider than stored.

    Offsets and sizes stretch alike, so exactly those slots overlap that do in the plan.
    """

    def __init__(self, size_bytes: int):
        self._size_bytes, self._stretch = size_bytes, 1
        self._bytes = np.empty(size_bytes, np.uint8)

    def _span(self, slot: Slot) -> Array:
        start = slot.offset_bytes * self._stretch
        return self._bytes[start : start + slot.size_bytes * self._stretch]

    def claim(self, slot: Slot) -> None:
        """A kernel may write before it has read, so what the slot held is lost from the start."""
        self._span(slot).fill(0xFF)  # NaN in every float format

    def store(self, slot: Slot, spec: Spec, value: Any) -> Any:
        """A sparse value, whose size the data decides, gets memory of its own instead."""
        if not isinstance(value, np.ndarray) or value.size > spec.elements:
            return copy.deepcopy(value)  # it may share memory with an operand
        if (stretch := math.ceil(value.itemsize / ITEM_BYTES[spec.dtype])) > self._stretch:
            self._stretch, self._bytes = stretch, np.empty(self._size_bytes * stretch, np.uint8)
            raise _TooNarrowError
        stored = self._span(slot)[: value.nbytes].view(value.dtype).reshape(value.shape)
        stored[...] = value
        return stored


class InferenceRunner:
    """One for each device."""

    def __init__(self, partition: Partition, device: int):
        assert partition.graph
        self._graph, self._stages = partition.graph, partition.stages
        self._plans = {stage: plan_stage(partition, stage) for stage in partition.stages_on[device]}
        self._arena = Arena(max((plan.size_bytes for plan in self._plans.values()), default=0))

    def forward(
        self, stage: int, tensors: Tensors, leaving: Collection[str], context: Context
    ) -> Tensors:
        """From the weights and the stage's inputs, the tensors that leave it."""
        try:
            for layer in self._stages[stage].layers:
                tensors[layer.name] = self._run(layer, self._plans[stage], tensors, context)
        except _TooNarrowError:
            return self.forward(stage, tensors, leaving, context)
        # The next micro-batch will overwrite the arena while these are still on their way.
        return {name: copy.deepcopy(tensors[name]) for name in leaving}

    def _run(self, layer: Layer, plan: ArenaPlan, tensors: Tensors, context: Context) -> Any:
        specs = self._graph.specs_inside(layer)
        local = {name: tensors[outer] for name, outer in bindings(layer)}
        for name, op, operands in layer.body.nodes:
            if slot := plan.slots.get((layer.name, name)):
                self._arena.claim(slot)
            here = context._replace(site=f"{layer.name}/{name}")
            value, _ = op.forward(here, *(local[operand] for operand in operands))
            local[name] = self._arena.store(slot, specs[name], value) if slot else value
        return local[layer.body.output]
