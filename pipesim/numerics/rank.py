"""One pipeline rank: its device in each data-parallel replica, and how they end a step.

The engine times one replica, so all of a rank's devices do each task together. Under ZeRO, each
keeps the gradients, master weights and optimizer state of its own share of every weight's rows.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipesim.formats import FORMATS
from pipesim.numerics.device import Blueprint, Device
from pipesim.numerics.gradients import joined, norm, rows_of, scaled, summed
from pipesim.numerics.optimizers import Optimizer, clip_factor, make_optimizer
from pipesim.ops.tensors import Array, Gradient


class NormPart(NamedTuple):
    square: float
    overflowed: bool


class Rank:
    """For training."""

    def __init__(self, blueprint: Blueprint, replicas: Sequence[Device], writes_tables: bool):
        assert blueprint.job.training
        self.blueprint, self.replicas, self.number = blueprint, replicas, replicas[0].rank
        self.training, self.runtime = blueprint.job.training, blueprint.job.runtime
        self.is_sharded = blueprint.job.parallel.zero > 0 and len(replicas) > 1
        self.copies = {
            tie.weight for tie in blueprint.partition.ties if self.number in tie.devices[1:]
        }
        """The tied weights that a lower rank owns."""
        self.masters: list[dict[str, Array]] = [{} for _ in replicas]
        """What each replica's optimizer last gave."""
        self.optimizers = [self._optimizers(writes_tables) for _ in replicas]
        rounding = blueprint.arithmetic.rounding
        self._scales_loss = rounding is not None and FORMATS[rounding.format].needs_loss_scale
        self.loss_scale = self.training.first_loss_scale if self._scales_loss else 1
        self.begin_step()

    def _optimizers(self, writes_tables: bool) -> dict[str, Optimizer]:
        optimizer = make_optimizer(self.training, self.runtime, writes_tables)
        by_weight = dict.fromkeys(self.replicas[0].weights, optimizer)
        if self.runtime.tie_optimizer == "different":
            kind = "adamw" if self.training.optimizer == "sgd" else "sgd"
            other = self.training.model_copy(update={"optimizer": kind})
            by_weight |= dict.fromkeys(self.copies, make_optimizer(other, self.runtime))
        return by_weight

    def begin_step(self) -> None:
        self.raw: dict[str, list[Gradient]] = {}
        """Each replica's gradients, as they were before any reduction."""
        self.norm: float | None = None
        self.overflowed = False
        for device in self.replicas:
            device.loss_scale = self.loss_scale

    def gradients_of(self, name: str) -> list[Gradient]:
        """What each replica has now. Empty if the loss does not depend on the weight here."""
        held = (device.gradients.totals for device in self.replicas)
        return [totals[name] for totals in held if name in totals]

    def whole(self, parts: Sequence[Gradient]) -> list[Gradient]:
        """From what each replica has of a reduced gradient or a state, each distinct full copy."""
        if self.is_sharded and parts:
            return [joined(parts)]
        return list({id(part): part for part in parts}.values())

    def reduced(self, name: str) -> list[Gradient]:
        """Each distinct gradient that the step's update took. PipeDream's have only a sum."""
        return self.whole(self.gradients_of(name)) or self.raw.get(name, [])

    def end_passes(self, names: Collection[str]) -> None:
        """No more gradient will come to these weights before they are updated."""
        for name in names:
            self.raw[name] = self.gradients_of(name)

    def reduce_data(self, names: Collection[str]) -> None:
        """An all-reduce or, under ZeRO, a reduce-scatter. Each loss has its share already."""
        for name in names:
            if parts := self.gradients_of(name):
                total = summed(parts)
                for device in self.replicas:
                    own = rows_of(total, self._shard(device, name)) if self.is_sharded else total
                    device.gradients.replace(name, own)

    def norm_part(self, names: Collection[str]) -> NormPart:
        counts_copies = self.runtime.tie_norm == "per-copy" or self.runtime.clip_norm != "global"
        shards = len(self.replicas) if self.is_sharded else 1
        squares = {
            name: sum(norm(part) ** 2 for part in self.gradients_of(name)[:shards])
            for name in names
        }
        counted = (squares[name] for name in names if counts_copies or name not in self.copies)
        overflowed = self._scales_loss and not math.isfinite(sum(squares.values()))
        return NormPart(sum(counted) / self.loss_scale**2, overflowed)

    def take_norm(self, own: NormPart, parts: Sequence[NormPart]) -> None:
        """`parts` are those of every rank that took part, in the order of their ranks."""
        scopes = {"global": parts, "per-stage": [own], "first-stage": parts[:1]}
        in_norm = scopes[self.runtime.clip_norm]
        in_check = parts if self.runtime.overflow_check == "global" else [own]
        self.norm = math.sqrt(sum(part.square for part in in_norm))
        self.overflowed = any(part.overflowed for part in in_check)

    def update(self, names: Collection[str]) -> None:
        if self.overflowed:
            self.loss_scale /= 2
            return
        factor = clip_factor(self.norm or 0.0, self.training.clip_grad_norm) / self.loss_scale
        everything = zip(self.replicas, self.masters, self.optimizers, strict=True)
        for device, masters, optimizers in everything:
            for name in names:
                if (gradient := device.gradients.totals.get(name)) is None:
                    continue
                if (master := masters.get(name)) is None:
                    master = device.weights[name]
                    master = master[self._shard(device, name)] if self.is_sharded else master
                master = optimizers[name].updated(name, master, scaled(gradient, factor))
                keeps_wide = self.training.master_weights
                masters[name] = master if keeps_wide else self.blueprint.arithmetic.stored(master)
        if self.blueprint.job.parallel.zero == 3 or not self.is_sharded:  # no later phase does it
            self.refresh_weights(names)

    def refresh_weights(self, names: Collection[str]) -> None:
        """From the master weights to those that compute: under ZeRO, an all-gather."""
        if self.runtime.weight_refresh == "never":
            return
        for device, own in zip(self.replicas, self.masters, strict=True):
            for name in own.keys() & names:
                master = own[name]
                if self.is_sharded:
                    master = np.concatenate([masters[name] for masters in self.masters])
                device.weights[name] = self.blueprint.arithmetic.stored(master)

    def final_weight(self, name: str) -> Any:
        """At the optimizer's precision."""
        if name not in self.masters[0]:
            return self.replicas[0].weights[name]
        return self.whole([masters[name] for masters in self.masters])[0]

    def _shard(self, device: Device, name: str) -> slice:
        rows, count = len(device.weights[name]), len(self.replicas)
        return slice(rows * device.replica // count, rows * (device.replica + 1) // count)
