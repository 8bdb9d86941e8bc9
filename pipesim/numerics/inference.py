"""One micro-batch through one stage, when no backward will follow.

Every dense result is written to its slot in the device's arena and read back from there, so a
plan that reuses a slot too early gives wrong numbers, as it would on a real device.
"""

import copy
import math
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np

from pipesim.formats import ITEM_BYTES
from pipesim.model.graph import Layer, bindings, output_bindings
from pipesim.numerics.passes import Executor, RankTensors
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
    """For one pipeline rank. Each of its devices has an arena."""

    def __init__(self, partition: Partition, pp_rank: int, devices: int):
        assert partition.graph
        self._graph, self._stages = partition.graph, partition.stages
        self._plans = {
            stage: plan_stage(partition, stage) for stage in partition.stages_on[pp_rank]
        }
        size_bytes = max((plan.size_bytes for plan in self._plans.values()), default=0)
        self._arenas = [Arena(size_bytes) for _ in range(devices)]

    def forward(
        self, executor: Executor, stage: int, tensors: RankTensors, leaving: Collection[str]
    ) -> RankTensors:
        """From the weights and the stage's inputs, the tensors that leave it."""
        while True:
            with suppress(_TooNarrowError):
                for layer in self._stages[stage].layers:
                    self._run(executor, layer, self._plans[stage], tensors)
                # The next micro-batch will overwrite the arena while these are still on their way.
                return {name: [*map(copy.deepcopy, tensors[name])] for name in leaving}

    def _run(self, executor: Executor, layer: Layer, plan: ArenaPlan, tensors: RankTensors) -> None:
        specs = self._graph.specs_inside(layer)
        local = {name: tensors[outer] for name, outer in bindings(layer)}
        for node in layer.body.nodes:
            if not (slot := plan.slots.get((layer.name, node.name))):
                local[node.name], _ = executor.forward(layer, node, local)
                continue
            for arena in self._arenas:
                arena.claim(slot)
            results = zip(self._arenas, executor.forward(layer, node, local)[0], strict=True)
            local[node.name] = [arena.store(slot, specs[node.name], x) for arena, x in results]
        tensors |= {outer: local[name] for name, outer in output_bindings(layer)}
