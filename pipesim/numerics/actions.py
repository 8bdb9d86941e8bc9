"""A schedule's actions, done on the devices of one pipeline rank."""

import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from pipesim.job import Job
from pipesim.model.graph import Layer
from pipesim.model.objective import loss_of
from pipesim.numerics.data import Batch
from pipesim.numerics.device import Blueprint, VirtualDevice
from pipesim.numerics.dtensor import Parts
from pipesim.numerics.gradients import scaled
from pipesim.numerics.hooks import Address, Hooks, LossTerm, Place
from pipesim.numerics.inference import InferenceRunner
from pipesim.numerics.passes import Executor, RankTensors, StagePass, add_gradient
from pipesim.ops.routing import BalancingLoss
from pipesim.ops.tensors import Array


class MissingTensorError(RuntimeError):
    """A stage needs a tensor that was never sent to its device."""

    def __init__(self, tensor: str, device: int):
        super().__init__(tensor, device)  # SimPy raises a copy, built from these
        self.tensor, self.device = tensor, device


class Scaling(NamedTuple):
    """Factors beyond a micro-batch's share of the loss. In a right run their product is 1."""

    loss: float
    """On the gradient that a backward pass starts from."""
    received: float
    """On each gradient that a stage gets from a later one."""
    gradients: float
    """On a stage's weight gradients, once it has computed a round's."""

    @classmethod
    def of(cls, job: Job) -> Self:
        runtime, in_step = job.runtime, job.step_micro_batches
        if runtime.loss_scaling == "none":
            return cls(loss=in_step, received=1, gradients=1)
        # PyTorch's `scale_grads` divides the gradients by a round's micro-batches, not the loss.
        count = job.micro_batches if runtime.scale_grads else 1
        received = 1 / in_step if runtime.loss_scaling == "every-stage" else 1
        return cls(loss=count, received=received, gradients=1 / count)


def loss_share(job: Job, targets_here: int, targets_in_step: int) -> float:
    """What a micro-batch's summed loss is multiplied by, to give its part of the step's loss."""
    if job.runtime.loss_scaling == "mean-of-means":
        return 1 / (max(1, targets_here) * job.step_micro_batches * job.replicas)
    return 1 / max(1, targets_in_step)


class ActionRunner:
    def __init__(self, blueprint: Blueprint, devices: Sequence[VirtualDevice]):
        self._blueprint, self._devices, self._pp_rank = blueprint, devices, devices[0].pp_rank
        self._job, self._partition = blueprint.job, blueprint.partition
        self._scaling = Scaling.of(self._job)
        self._inference = None
        if not (self._job.trains or blueprint.arithmetic.rounding):
            self._inference = InferenceRunner(self._partition, self._pp_rank, len(devices))
        self._in_flight: dict[tuple[int, int], tuple[StagePass, RankTensors]] = {}
        self.begin_step(0, {}, Hooks())

    def begin_step(self, step: int, batch: Batch, hooks: Hooks) -> None:
        self._step, self._batch, self._hooks = step, batch, hooks
        self._targets_in_step: dict[str, int] = {}
        for device in self._devices:
            device.begin_step()

    def forward(self, stage: int, micro_batch: int) -> None:
        partition, places = self._partition, self._places(stage, micro_batch)
        computed = {name for layer in partition.stages[stage].layers for name in layer.outputs}
        tensors = self._stage_inputs(places, computed)
        outgoing = [edge for edge in partition.edges if edge.source == stage]
        outputs = [name for name in self._blueprint.sharded.local.outputs if name in computed]
        leaving = [*outputs, *(name for edge in outgoing for name in edge.tensors)]
        if self._job.trains:
            self._train_forward(places, tensors)
        else:
            tensors = self._infer(stage, micro_batch, tensors, leaving)
        for device, place in zip(self._devices, places, strict=True):
            own = {name: tensors[name][device.rank] for name in leaving}
            self._hooks.computed(place, device.weights, own)
            if not self._job.trains:
                for name in outputs:
                    device.outputs[name][micro_batch] = own[name]
        for edge in outgoing:
            payload = {name: tensors[name] for name in edge.tensors}
            self._post(places, Address(stage, edge.target, False, micro_batch), payload)

    def input_grad(self, stage: int, micro_batch: int) -> None:
        places = self._places(stage, micro_batch)
        stage_pass, gradients = self._in_flight[stage, micro_batch]
        edges = [edge for edge in self._partition.edges if edge.has_gradient]
        for edge in edges:
            if edge.source == stage:
                address = Address(edge.target, stage, True, micro_batch)
                for name, parts in self._take(places, address).items():
                    add_gradient(gradients, name, parts)
        # Another seed draws other dropout masks, as a recompute that restores no state does.
        seed = self._job.seed + (self._job.runtime.recompute_rng == "fresh")
        stage_pass.input_grad(self._executor(micro_batch, seed), gradients)
        for edge in edges:
            if edge.target == stage:
                payload = {name: gradients.pop(name) for name in edge.tensors if name in gradients}
                self._post(places, Address(stage, edge.source, True, micro_batch), payload)

    def weight_grad(self, stage: int, micro_batch: int) -> None:
        places, training = self._places(stage, micro_batch), self._job.training
        stage_pass, _ = self._in_flight.pop((stage, micro_batch))
        executor = Executor(self._blueprint.mesh, (), self._blueprint.arithmetic.rounding)
        rounding = executor.rounding if training and not training.master_weights else None
        for name, parts in stage_pass.weight_grad(executor):
            for device, place, part in zip(self._devices, places, parts, strict=True):
                self._hooks.contributed(place, name, part)
                device.gradients.add(name, part)
                if rounding:
                    device.gradients.replace(name, rounding(device.gradients.totals[name]))

    def scale_gradients(self, stage: int) -> None:
        """As in PyTorch, it acts on all that the stage's weights have gathered, from any stage."""
        for gradients in (device.gradients for device in self._devices):
            for name in gradients.totals.keys() & self._partition.weights_of[stage]:
                gradients.replace(name, scaled(gradients.totals[name], self._scaling.gradients))

    def _stage_inputs(self, places: Sequence[Place], computed: Collection[str]) -> RankTensors:
        """The weights, the host's data and what earlier stages have sent."""
        partition, devices = self._partition, self._devices
        stage, micro_batch = places[0].stage, places[0].micro_batch
        tensors: RankTensors = {
            name: [device.weights[name] for device in devices]
            for name in partition.weights_of[stage]
        }
        for edge in partition.edges:
            if edge.target == stage:
                tensors |= self._take(places, Address(edge.source, stage, False, micro_batch))
        for name in (name for layer in partition.stages[stage].all_layers for name in layer.inputs):
            if name in tensors or name in computed:
                continue
            if name not in self._batch:
                raise MissingTensorError(name, self._pp_rank)
            tensors[name] = [device.host_data(self._batch, name, micro_batch) for device in devices]
        return tensors

    def _infer(
        self, stage: int, micro_batch: int, tensors: RankTensors, leaving: Collection[str]
    ) -> RankTensors:
        executor = self._executor(micro_batch, self._job.seed)
        if self._inference:
            return self._inference.forward(executor, stage, tensors, set(leaving))
        for layer in self._partition.stages[stage].layers:
            executor.layer(layer, tensors)
        return tensors

    def _train_forward(self, places: Sequence[Place], tensors: RankTensors) -> None:
        stage, micro_batch = places[0].stage, places[0].micro_batch
        own = self._partition.stages[stage]
        plans = [self._blueprint.plans[layer.name] for layer in own.all_layers]
        stage_pass = StagePass(plans, partial(self._recomputed, places))
        stage_pass.forward(self._executor(micro_batch, self._job.seed), tensors)
        seeds: RankTensors = {
            loss.name: [*map(partial(self._score, loss), places, tensors[loss.name])]
            for loss in own.losses
        }
        self._in_flight[stage, micro_batch] = stage_pass, seeds

    def _score(self, loss: Layer, place: Place, summed_loss: Array) -> Array:
        """Adds to the device's loss, and gives the gradient that its backward starts from."""
        device = self._devices[place.rank]
        score = self._loss_term(loss, device, place.micro_batch)
        device.losses[loss.name] += float(summed_loss) * score.share
        self._hooks.scored(place, loss.name, score)
        seed = score.share * self._scaling.loss * device.loss_scale
        return np.asarray(seed, self._blueprint.arithmetic.precision)

    def _loss_term(self, loss: Layer, device: VirtualDevice, micro_batch: int) -> LossTerm:
        op, targets, runtime = loss_of(loss), self._batch[loss.inputs[1]], self._job.runtime
        if loss.name not in self._targets_in_step:
            self._targets_in_step[loss.name] = op.count(targets)
        targets = targets[device.samples(micro_batch)]
        own = divisor = op.count(targets)
        share, shard = loss_share(self._job, own, self._targets_in_step[loss.name]), 0
        if isinstance(op, BalancingLoss) and runtime.aux_loss_scaling == "per-micro-batch":
            share *= self._job.step_micro_batches
        if "cp" in self._blueprint.layout(loss.inputs[0]).placements:
            own, shard = op.count(device.own_tokens(targets)), device.coordinate["cp"]
            if runtime.context_loss == "per-shard":
                share *= divisor / (self._job.parallel.context * max(1, own))
                divisor = own
        if not divisor and runtime.empty_loss == "nan":
            share = math.nan
        return LossTerm(own, share, shard)

    def _recomputed(self, places: Sequence[Place], layer: str, first: Parts, second: Parts) -> None:
        for place in places:
            self._hooks.recomputed(place, layer, first[place.rank], second[place.rank])

    def _post(self, places: Sequence[Place], address: Address, payload: RankTensors) -> None:
        for device, place in zip(self._devices, places, strict=True):
            device.mailbox[address] = {name: parts[place.rank] for name, parts in payload.items()}
            self._hooks.sent(place, address, device.mailbox[address])

    def _take(self, places: Sequence[Place], address: Address) -> RankTensors:
        factor = self._scaling.received if address.is_gradient else 1
        payloads = [
            {name: scaled(x, factor) for name, x in device.mailbox.pop(address, {}).items()}
            for device in self._devices
        ]
        for place, own in zip(places, payloads, strict=True):
            self._hooks.received(place, address, own)
        return {name: [own[name] for own in payloads] for name in payloads[0]}

    def _places(self, stage: int, micro_batch: int) -> list[Place]:
        return [device.place(stage, micro_batch) for device in self._devices]

    def _executor(self, micro_batch: int, seed: int) -> Executor:
        contexts = [device.context(seed, self._step, micro_batch) for device in self._devices]
        return Executor(self._blueprint.mesh, contexts, self._blueprint.arithmetic.rounding)
