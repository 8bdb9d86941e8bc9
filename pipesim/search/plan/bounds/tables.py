"""What the bounds on given splits need to know of costs, and the quick table that has floors."""

from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from pipesim.job import Job
from pipesim.ops.tensors import Array
from pipesim.search.plan.bounds.buffers import Buffers
from pipesim.search.plan.bounds.digest import UNIT, Digest
from pipesim.search.plan.bounds.floors import RISE, StateFloors, prices
from pipesim.search.plan.bounds.links import Links
from pipesim.search.plan.bounds.outline import Outline
from pipesim.search.plan.bounds.paths import Slots

RANK_PHASES = ("reduce_data", "gather_weights", "update")
"""The parts of the step's end that a pipeline rank goes through by itself."""
TIMES, SAVED, LASTING, GRADIENTS, UPDATE_RISE, END = slice(0, 4), 4, 5, 6, 7, 8
PAIRING = slice(9, 13)
"""The columns of `Prices`."""


class Figures(NamedTuple):
    """Of some splits, and never above the cost model's."""

    times_s: Array
    """[split, slot, kind], for one micro-batch."""
    pairing_s: Array
    """[split, slot, role]."""
    saved_bytes: Array
    backward_rise_bytes: Array
    """[split, slot]."""
    lasting_bytes: Array
    gradient_bytes: Array
    update_rise_bytes: Array
    """[split, rank]."""
    phases_s: Array
    """[split, rank, phase], in the order of RANK_PHASES."""


class FigureTable(Protocol):
    outline: Outline
    keeps_gradients: bool
    """Whether they take memory before the first backward pass too."""
    buffers: Buffers
    links: Links
    hides_dispatch: bool
    mirror_s_per_byte: float
    """For summing a gradient with its copy, under a schedule that holds each stage twice."""

    def figures(self, cuts: Array, slots: Slots) -> Figures: ...


class FloorTable:
    """Takes a stage to cost the sum of its layers' floors."""

    def __init__(
        self,
        digest: Digest,
        passes: Array,
        state: StateFloors,
        buffers: Buffers,
        links: Links,
        job: Job,
    ):
        self.digest, self.outline, self.buffers = digest, digest.outline, buffers
        self.links = links
        batches, hides_dispatch = job.step_micro_batches, job.hides_dispatch
        self.keeps_gradients, self.hides_dispatch = state.keeps_gradients, hides_dispatch
        self.mirror_s_per_byte = 0.0
        layers = np.bincount(digest.kind)[:, None]
        by_kind = np.array(prices(passes, state, batches, hides_dispatch, lambda x: x @ layers))
        self.sums = digest.prefix_sums(by_kind).transpose(1, 2, 0)
        """[rank, i, column]: of the first i layers."""
        self.parts = digest.parts(by_kind).transpose(1, 2, 0)
        """[rank, part, column]."""
        self.rise_bytes = passes[RISE][:, digest.kind]
        """[rank, layer]: of a backward pass that starts with the layer."""

    @cached_property
    def beyond_usual(self) -> Array:
        """[unit, column]: how much more than a usual unit each costs on the first rank."""
        more: Array = np.diff(self.sums[0, self.outline.starts], axis=0) - self.parts[0, UNIT]
        return more

    def rows(self, ranks: Array) -> Array:
        """Where those ranks are in its arrays."""
        rows: Array = ranks % len(self.sums)
        return rows

    def figures(self, cuts: Array, slots: Slots) -> Figures:
        rows, starts, ends = self.rows(slots.rank), cuts[:, slots.stage], cuts[:, slots.stage + 1]
        stages = self.sums[rows, ends] - self.sums[rows, starts]
        by_rank = stages[..., LASTING : END + 1].transpose(2, 0, 1) @ slots.on_device
        lasting, gradients, rise, end_s = by_rank
        phases_s = np.zeros((*end_s.shape, len(RANK_PHASES)))
        phases_s[..., 0] = end_s
        held = (stages[..., SAVED], self.rise_bytes[rows, ends - 1], lasting, gradients, rise)
        return Figures(stages[..., TIMES], stages[..., PAIRING], *held, phases_s)
