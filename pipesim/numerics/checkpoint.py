"""Saving a run under one layout, and loading it under another.

As in a distributed checkpoint, each tensor is stored once, under the model's own name, from the
shards of the ranks that own it. A rank that loads it reads the part that its new layout gives it.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pipesim.numerics.arithmetic import Arithmetic
from pipesim.numerics.optimizers import AdamState
from pipesim.numerics.pipelined import PipelinedRun
from pipesim.numerics.rank import PipelineRank
from pipesim.ops.tensors import Array, dense
from pipesim.simulation.setup import Setup


@dataclass(frozen=True)
class SavedRun:
    weights: dict[str, Array]
    """At the optimizer's precision."""
    state: dict[str, AdamState]
    loss_scale: float

    @classmethod
    def save(cls, run: PipelinedRun) -> Self:
        weights, state = {}, {}
        for rank in run.ranks:
            for name in (name for name in rank.names if name not in rank.copies):
                weights[name] = np.array(rank.final_weight(name))
                if own := _whole_state(rank, name):
                    state[name] = own
        return cls(weights, state, run.ranks[0].loss_scale)

    def load(self, setup: Setup, arithmetic: Arithmetic) -> PipelinedRun:
        """The copies of a tied weight get its value as they do at a first start."""
        run = PipelinedRun(setup, self.weights, arithmetic)
        # A copy's own name for the weight, such as the head's, is not in the checkpoint.
        finds_copies = setup.job.runtime.resume_state == "whole"
        for rank in run.ranks:
            rank.loss_scale = self.loss_scale
            for name in self.state.keys() & rank.names:
                if finds_copies or name not in rank.copies:
                    self._load_state(rank, name)
        return run

    def _load_state(self, rank: PipelineRank, name: str) -> None:
        layout, (steps, *moments) = rank.blueprint.optimizer_layout(name), self.state[name]
        for device, optimizers in zip(rank.devices, rank.optimizers, strict=True):
            mean, square = (layout.local(each, device.rank).copy() for each in moments)
            optimizers[name].state[name] = AdamState(steps, mean, square)


def _whole_state(rank: PipelineRank, name: str) -> AdamState | None:
    shards = [own[name].state[name] for own in rank.optimizers if name in own[name].state]
    if not shards:
        return None
    layout, (steps, *moments) = rank.blueprint.optimizer_layout(name), zip(*shards, strict=True)
    mean, square = (layout.full([*map(dense, parts)])[0] for parts in moments)
    return AdamState(steps[0], mean, square)
