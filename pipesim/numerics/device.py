"""One virtual accelerator. It reads only its own weights, the host's data and what it was sent."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from pipesim.job import Job
from pipesim.model.objective import loss_of
from pipesim.numerics.arithmetic import Arithmetic
from pipesim.numerics.data import Batch
from pipesim.numerics.gradients import Accumulator, scaled
from pipesim.numerics.hooks import Address, Hooks, Place
from pipesim.numerics.inference import InferenceRunner
from pipesim.numerics.passes import LayerPlan, StagePass, Tensors, add_gradient, run_layer
from pipesim.numerics.scaling import Scaling, loss_share
from pipesim.ops.base import Context
from pipesim.ops.tensors import Array
from pipesim.partition.stages import Partition


class MissingTensorError(RuntimeError):
    """A stage needs a tensor that was never sent to its device."""

    def __init__(self, tensor: str, device: int):
        super().__init__(tensor, device)  # SimPy raises a copy, built from these
        self.tensor, self.device = tensor, device


@dataclass(frozen=True)
class Blueprint:
    """What every device knows. It holds no tensor."""

    job: Job
    partition: Partition
    arithmetic: Arithmetic
    plans: Mapping[str, LayerPlan]


class Device:
    def __init__(self, blueprint: Blueprint, rank: int, replica: int, weights: dict[str, Array]):
        self.blueprint, self.rank, self.replica, self.weights = blueprint, rank, replica, weights
        self.mailbox: dict[Address, Tensors] = {}
        """What waits to be sent, and what has arrived."""
        self.loss_scale = 1.0
        self._scaling = Scaling.of(blueprint.job)
        self._inference = (
            None if blueprint.job.trains else InferenceRunner(blueprint.partition, rank)
        )
        self._in_flight: dict[Place, tuple[StagePass, dict[str, Array]]] = {}
        self.begin_step(0, {}, Hooks())

    def begin_step(self, step: int, batch: Batch, watcher: Hooks) -> None:
        self._step, self._batch, self._watcher = step, batch, watcher
        self._targets_in_step: dict[str, int] = {}
        self.gradients = Accumulator()
        self.outputs: dict[str, dict[int, Array]] = defaultdict(dict)
        """In inference, by name and micro-batch."""
        self.loss = 0.0

    def forward(self, stage: int, micro_batch: int) -> None:
        partition, place = self.blueprint.partition, self._place(stage, micro_batch)
        assert partition.graph
        layers = partition.stages[stage].layers
        tensors = self._host_data(place) | self.weights
        for edge in partition.edges:
            if edge.target == stage:
                tensors |= self._take(place, Address(edge.source, stage, False, micro_batch))
        computed = {layer.name for layer in layers}
        for name in (name for layer in layers for name in layer.inputs):
            if name not in tensors and name not in computed:
                raise MissingTensorError(name, self.rank)

        outgoing = [edge for edge in partition.edges if edge.source == stage]
        outputs = [name for name in partition.graph.outputs if name in computed]
        leaving = [*outputs, *(name for edge in outgoing for name in edge.tensors)]
        if self._inference:
            tensors = self._infer(self._inference, place, tensors, leaving)
            for name in outputs:
                self.outputs[name][micro_batch] = tensors[name]
        else:
            self._train_forward(place, tensors)
        self._watcher.computed(place, self.weights, {name: tensors[name] for name in leaving})
        for edge in outgoing:
            parcel = {name: tensors[name] for name in edge.tensors}
            self._post(place, Address(stage, edge.target, False, micro_batch), parcel)

    def _infer(
        self, runner: InferenceRunner, place: Place, tensors: Tensors, leaving: Collection[str]
    ) -> Tensors:
        context, rounding = self._context(place), self.blueprint.arithmetic.rounding
        if rounding is None:
            return runner.forward(place.stage, tensors, set(leaving), context)
        for layer in self.blueprint.partition.stages[place.stage].layers:
            tensors[layer.name] = run_layer(layer, tensors, context, rounding)[0][layer.body.output]
        return tensors

    def _train_forward(self, place: Place, tensors: Tensors) -> None:
        own = self.blueprint.partition.stages[place.stage]
        plans = [self.blueprint.plans[layer.name] for layer in own.all_layers]
        on_recompute = partial(self._watcher.recomputed, place)
        stage_pass = StagePass(plans, self.blueprint.arithmetic.rounding, on_recompute)
        stage_pass.forward(tensors, self._context(place))
        seeds = {}
        for layer in own.losses:
            op, target = loss_of(layer), layer.inputs[1]
            if layer.name not in self._targets_in_step:
                self._targets_in_step[layer.name] = op.count(self._batch[target])
            counts = op.count(tensors[target]), self._targets_in_step[layer.name]
            share = loss_share(self.blueprint.job, *counts)
            self.loss += float(tensors[layer.name]) * share
            seed = share * self._scaling.loss * self.loss_scale
            self._watcher.scored(place, layer.name, counts[0], seed)
            seeds[layer.name] = np.asarray(seed, self.blueprint.arithmetic.precision)
        self._in_flight[place] = stage_pass, seeds

    def input_grad(self, stage: int, micro_batch: int) -> None:
        place = self._place(stage, micro_batch)
        stage_pass, gradients = self._in_flight[place]
        edges = [edge for edge in self.blueprint.partition.edges if edge.has_gradient]
        for edge in edges:
            if edge.source == stage:
                address = Address(edge.target, stage, True, micro_batch)
                for name, part in self._take(place, address).items():
                    add_gradient(gradients, name, part)
        context = self._context(place)
        if self.blueprint.job.runtime.recompute_rng == "fresh":
            context = context._replace(seed=context.seed + 1)
        stage_pass.input_grad(gradients, context)
        for edge in edges:
            if edge.target == stage:
                parcel = {name: gradients.pop(name) for name in edge.tensors if name in gradients}
                self._post(place, Address(stage, edge.source, True, micro_batch), parcel)

    def weight_grad(self, stage: int, micro_batch: int) -> None:
        place, (_, rounding) = self._place(stage, micro_batch), self.blueprint.arithmetic
        stage_pass, _ = self._in_flight.pop(place)
        training = self.blueprint.job.training
        for name, part in stage_pass.weight_grad():
            self._watcher.contributed(place, name, part)
            self.gradients.add(name, part)
            if rounding and training and not training.master_weights:
                self.gradients.replace(name, rounding(self.gradients.totals[name]))

    def scale_gradients(self, stage: int) -> None:
        """As in PyTorch, it acts on all that the stage's weights have gathered, from any stage."""
        for name in self.blueprint.partition.weights_of[stage]:
            if (total := self.gradients.totals.get(name)) is not None:
                self.gradients.replace(name, scaled(total, self._scaling.gradients))

    def _post(self, place: Place, address: Address, parcel: Tensors) -> None:
        self._watcher.sent(place, address, parcel)
        self.mailbox[address] = parcel

    def _take(self, place: Place, address: Address) -> Tensors:
        parcel = self.mailbox.pop(address, {})
        if address.is_gradient:
            parcel = {name: scaled(part, self._scaling.received) for name, part in parcel.items()}
        self._watcher.received(place, address, parcel)
        return parcel

    def _place(self, stage: int, micro_batch: int) -> Place:
        return Place(self.rank, self.replica, stage, micro_batch)

    def _host_data(self, place: Place) -> Tensors:
        first = self._first_sample(place)
        samples = slice(first, first + self.blueprint.job.batch.micro_batch_size)
        layers = self.blueprint.partition.stages[place.stage].all_layers
        names = {name for layer in layers for name in layer.inputs if name in self._batch}
        return {name: self._batch[name][samples] for name in names}

    def _first_sample(self, place: Place) -> int:
        job = self.blueprint.job
        position = place.replica * job.micro_batches + place.micro_batch
        return position * job.batch.micro_batch_size

    def _context(self, place: Place) -> Context:
        job = self.blueprint.job
        return Context(job.trains, job.seed, self._step, self._first_sample(place))
