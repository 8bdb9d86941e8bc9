"""How the devices of one pipeline rank end a step: reductions, the norm and the update.

Each reduction is a change of placement. A gradient starts as a partial sum along every axis on
which its weight is replicated but the ranks saw different data, and ends placed as the optimizer's
state is.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from pipesim.formats import FORMATS
from pipesim.numerics.device import Blueprint, VirtualDevice
from pipesim.numerics.dtensor import Parts
from pipesim.numerics.gradients import added, norm, scaled
from pipesim.numerics.optimizers import Optimizer, clip_factor, make_optimizer
from pipesim.ops.tensors import Array, Gradient
from pipesim.parallel.placements import PARTIAL


class NormPart(NamedTuple):
    square: float
    overflowed: bool


class PipelineRank:
    """The optimizers, master weights and loss scale of its devices. Inference has none."""

    def __init__(self, blueprint: Blueprint, devices: Sequence[VirtualDevice], writes_tables: bool):
        assert blueprint.job.training
        self.blueprint, self.devices, self.number = blueprint, devices, devices[0].pp_rank
        self.training, self.runtime = blueprint.job.training, blueprint.job.runtime
        self.names = blueprint.partition.weights_on[self.number]
        """Of the weights that it holds."""
        self.copies = blueprint.partition.copies_on(self.number)
        self.masters: dict[str, Parts] = {}
        """What each device's optimizer last gave."""
        self.optimizers = [self._optimizers(writes_tables) for _ in devices]
        rounding = blueprint.arithmetic.rounding
        self._scales_loss = rounding is not None and FORMATS[rounding.format].needs_loss_scale
        self.loss_scale = self.training.first_loss_scale if self._scales_loss else 1
        self.begin_step()

    def _optimizers(self, writes_tables: bool) -> dict[str, Optimizer]:
        optimizer = make_optimizer(self.training, self.runtime, writes_tables)
        by_weight = dict.fromkeys(self.names, optimizer)
        if self.runtime.tie_optimizer == "different":
            kind = "adamw" if self.training.optimizer == "sgd" else "sgd"
            other = self.training.model_copy(update={"optimizer": kind})
            by_weight |= dict.fromkeys(self.copies, make_optimizer(other, self.runtime))
        return by_weight

    def begin_step(self) -> None:
        self._raw: dict[str, Parts] = {}
        self.has_ended_passes = False
        self.norm: float | None = None
        self.overflowed = False
        for device in self.devices:
            device.loss_scale = self.loss_scale

    def raw(self, name: str) -> list[Gradient]:
        """The sum of what the devices had before any reduction. Empty if they had no gradient."""
        return self.blueprint.gradient_layout(name).full(self._raw.get(name, []))[:1]

    def reduced(self, name: str) -> list[Gradient]:
        """Each distinct gradient that the step's update took. PipeDream's have only a sum."""
        return self.blueprint.optimizer_layout(name).full(self._gradients(name)) or self.raw(name)

    def weights(self, name: str) -> list[Array]:
        """Each distinct copy that the model computes with."""
        return self.blueprint.layout(name).full([device.weights[name] for device in self.devices])

    def final_weight(self, name: str) -> Any:
        """At the optimizer's precision."""
        if name not in self.masters:
            return self.weights(name)[0]
        return self.blueprint.optimizer_layout(name).full(self.masters[name])[0]

    def end_passes(self, names: Collection[str]) -> None:
        """No more gradient will come to these weights before they are updated.

        The tensor ranks now sum what they have only parts of, as in Megatron's
        `finalize_model_grads`: the norms' gradients under sequence parallelism, and those of key
        heads that several ranks hold.
        """
        self.has_ended_passes = True
        for name in names:
            if not (parts := self._gradients(name)):
                continue
            earlier = self._raw.get(name)  # PipeDream ends its passes many times in a step
            self._raw[name] = [*map(added, earlier, parts)] if earlier else parts
            for axis, placement in self.blueprint.sharded.gradient_placements(name).items():
                if placement != PARTIAL or self.runtime.replica_gradient == "sum":
                    self._reduce(name, axis)
            if self.runtime.expert_gradient == "local":
                self._average_over_own_replicas(name)

    def _average_over_own_replicas(self, name: str) -> None:
        """Each loss has been divided by the number of all ranks, of which an expert is on 1/ep."""
        if name in self.blueprint.sharded.whole.expert_weights:
            for device, part in zip(self.devices, self._gradients(name), strict=True):
                device.gradients.replace(name, scaled(part, self.blueprint.mesh.size("ep")))

    def reduce_data(self, names: Collection[str]) -> None:
        """An all-reduce or, under ZeRO, a reduce-scatter. Each loss has its share already."""
        for name in filter(self._gradients, names):
            for axis in self.blueprint.reduced_along(name):
                self._reduce(name, axis)

    def _gradients(self, name: str) -> list[Gradient]:
        """What each device has now. Empty if the loss does not depend on the weight here."""
        held = (device.gradients.totals for device in self.devices)
        return [totals[name] for totals in held if name in totals]

    def _reduce(self, name: str, axis: str) -> None:
        source, target = self.blueprint.gradient_layout(name), self.blueprint.optimizer_layout(name)
        parts = source.redistributed(self._gradients(name), axis, target)
        for device, part in zip(self.devices, parts, strict=True):
            device.gradients.replace(name, part)

    def norm_part(self, names: Collection[str]) -> NormPart:
        """A value that several devices hold counts once, but may overflow on any of them."""
        counts_copies = self.runtime.tie_norm == "per-copy" or self.runtime.clip_norm != "global"
        square, overflowed = 0.0, False
        for name in filter(self._gradients, names):
            first, *others = self.reduced(name)
            own = norm(first)
            square += own**2 if counts_copies or name not in self.copies else 0
            overflowed |= self._scales_loss and not math.isfinite(own + sum(map(norm, others)))
        return NormPart(square / self.loss_scale**2, overflowed)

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
        stored = self.blueprint.arithmetic.stored
        for name in filter(self._gradients, names):
            masters = self.masters.get(name) or self._own_rows(name)
            by_device = zip(self.optimizers, masters, self._gradients(name), strict=True)
            updated = [own[name].updated(name, old, scaled(g, factor)) for own, old, g in by_device]
            self.masters[name] = (
                updated if self.training.master_weights else [*map(stored, updated)]
            )
        job = self.blueprint.job
        if job.zero_ranks == 1 or job.parallel.zero in (0, 3):  # no later phase does it
            self.refresh_weights(names)

    def _own_rows(self, name: str) -> Parts:
        """Of each device's weight, the part that its optimizer updates."""
        source, target = self.blueprint.layout(name), self.blueprint.optimizer_layout(name)
        parts = [device.weights[name] for device in self.devices]
        return source.redistributed(parts, self.blueprint.replica_axes(name).shard, target)

    def refresh_weights(self, names: Collection[str]) -> None:
        """From the master weights to those that compute: under ZeRO, an all-gather."""
        if self.runtime.weight_refresh == "never":
            return
        for name in self.masters.keys() & names:
            source, target = self.blueprint.optimizer_layout(name), self.blueprint.layout(name)
            axis = self.blueprint.replica_axes(name).shard
            parts = source.redistributed(self.masters[name], axis, target)
            for device, part in zip(self.devices, parts, strict=True):
                device.weights[name] = self.blueprint.arithmetic.stored(part)
