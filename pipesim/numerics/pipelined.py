"""The pipelined run: the engine calls each task in turn, and this does it on the right devices."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from pipesim.numerics.arithmetic import Arithmetic
from pipesim.numerics.data import Batch
from pipesim.numerics.device import Blueprint, Device
from pipesim.numerics.gradients import Accumulator, scaled, summed
from pipesim.numerics.hooks import Address, Hooks
from pipesim.numerics.p2p_faults import Load, faulty_wires
from pipesim.numerics.passes import Tensors, plan_layers
from pipesim.numerics.rank import Rank
from pipesim.numerics.weights import initial_value
from pipesim.ops.tensors import Array
from pipesim.program.costs import Phase
from pipesim.program.lowering import NO_ACTIONS, lower
from pipesim.program.program import Program
from pipesim.program.step_end import closing_phases, opening_phases
from pipesim.progress import Progress
from pipesim.schedule.actions import Kind
from pipesim.simulation.setup import Setup

Parcels = dict[int, Any]
"""By message."""


class PipelinedRun:
    def __init__(self, setup: Setup, initial: Mapping[str, Array], arithmetic: Arithmetic):
        """The first holder of each weight takes over its array in `initial`."""
        job, partition, graph = setup.job, setup.partition, setup.graph
        assert graph
        self.setup, training = setup, job.training
        plans = plan_layers(graph, training.recompute) if training else {}
        self._blueprint = blueprint = Blueprint(job, partition, arithmetic, plans)
        self.devices = [
            [
                Device(blueprint, rank, replica, self._first_weights(initial, rank, replica))
                for replica in range(job.replicas)
            ]
            for rank in range(partition.devices)
        ]
        """By rank and replica."""
        # A table may be written in place only where nothing else still needs its old values.
        runtime = job.runtime
        in_place = not setup.schedule.has(Kind.UPDATE) and runtime.weight_refresh != "never"
        self.ranks = [Rank(blueprint, each, in_place) for each in self.devices] if training else []
        self._wires = faulty_wires(runtime, setup.program)
        self._scaling_tasks = _scaling_tasks(setup.program) if runtime.scale_grads else set()
        self._count_task: Callable[[], None] = lambda: None
        phases = opening_phases(job, partition)
        self._run(lower(NO_ACTIONS, phases, partition, setup.layout.costs))

    def _first_weights(self, initial: Mapping[str, Array], rank: int, replica: int) -> Tensors:
        """Before the broadcast. A copy has only what its own device puts in it."""
        job, partition = self.setup.job, self.setup.partition
        assert partition.graph
        copies = {tie.weight for tie in partition.ties if rank in tie.devices[1:]}
        weights = {}
        for name in partition.weights_on[rank]:
            value = initial[name]
            if name in copies and job.runtime.tie_init == "independent":
                value = initial_value(partition.graph, name, job.seed, value.dtype, rank)
            elif name in copies:
                value = np.zeros(value.shape, value.dtype)
            elif replica and job.trains:
                value = value.copy()
            weights[name] = self._blueprint.arithmetic.stored(value)
        return weights

    def report_progress(self, progress: Progress, activity: str, steps: int) -> None:
        done, total = count(), steps * len(self.setup.program.tasks)
        self._count_task = lambda: progress(activity, next(done), total)
        self._count_task()

    def step(self, step: int, batch: Batch, watcher: Hooks) -> None:
        for replicas in self.devices:
            for device in replicas:
                device.begin_step(step, batch, watcher)
        for rank in self.ranks:
            rank.begin_step()
        self._run(self.setup.program)

    def end_step(self) -> None:
        """Only the reductions and the update, on whatever gradients the devices hold."""
        setup = self.setup
        phases = closing_phases(setup.job, setup.partition, setup.schedule)
        self._run(lower(NO_ACTIONS, phases, setup.partition, setup.layout.costs))

    @property
    def loss(self) -> float:
        return sum(device.loss for replicas in self.devices for device in replicas)

    @property
    def weights(self) -> dict[str, Array]:
        """Each from its first holder."""
        held = reversed([replicas[0].weights for replicas in self.devices])
        return {name: value for weights in held for name, value in weights.items()}

    def output(self, name: str) -> Array:
        """Of the last step of inference, in the order of the batch."""
        parts = {
            (device.replica, micro_batch): part
            for replicas in self.devices
            for device in replicas
            for micro_batch, part in device.outputs[name].items()
        }
        return np.concatenate([parts[key] for key in sorted(parts)])

    def _run(self, program: Program) -> None:
        self.timeline = program.run(partial(self._do_task, program))

    def _do_task(self, program: Program, task: int, arrived: Parcels) -> Parcels:
        self._count_task()
        lane, outgoing = program.tasks.device[task], program.workload.messages_from(task)
        stage, kind, micro_batch = program.tasks[task]
        if phase := program.phases.get(task):
            parts = [arrived[message] for message in sorted(arrived)]
            if lane >= program.devices:
                return dict.fromkeys(outgoing, parts)
            return dict.fromkeys(outgoing, self._do_phase(lane, kind, phase, parts))
        if lane >= program.devices:
            return {}

        for message, load in arrived.items():
            for wire in self._wires:
                load = wire.deliver(message, load)
            for device, parcel in zip(self.devices[lane], load, strict=True):
                device.mailbox[_address(program, message)] = parcel
        for device in self.devices[lane]:
            if kind is Kind.F:
                device.forward(stage, micro_batch)
            if kind in (Kind.B, Kind.I):
                device.input_grad(stage, micro_batch)
            if kind in (Kind.B, Kind.W):
                device.weight_grad(stage, micro_batch)
            if task in self._scaling_tasks:
                device.scale_gradients(stage)
        if kind is Kind.UPDATE:
            self._update_at_once(self.ranks[lane], self.setup.partition.weights_of[stage])
        with_tensors = (message for message in outgoing if program.route[message] >= 0)
        return {message: self._send(program, lane, message) for message in with_tensors}

    def _send(self, program: Program, rank: int, message: int) -> Load:
        address = _address(program, message)
        load = [device.mailbox.pop(address) for device in self.devices[rank]]
        for wire in self._wires:
            wire.send(message, load)
        return load

    def _do_phase(self, lane: int, kind: Kind, phase: Phase, arrived: list[Any]) -> Any:
        """A shared phase hands each device every device's part, in the order of their ranks."""
        if self.ranks and phase.kind != "broadcast" and not self.ranks[lane].raw:
            self.ranks[lane].end_passes(self.setup.partition.weights_on[lane])
        if kind is Kind.ENTER:
            return self._part_in(phase, lane)
        parts = arrived[0] if kind is Kind.LEAVE else [self._part_in(phase, lane)]
        held = self.devices[lane][0].weights
        match phase.kind:
            case "broadcast":
                if lane != phase.devices[0]:
                    for device, owned in zip(self.devices[lane], parts[0], strict=True):
                        device.weights |= {name: value.copy() for name, value in owned.items()}
            case "reduce_tie":
                self._reduce_tie(lane, phase, parts)
            case "reduce_data":
                self.ranks[lane].reduce_data(held)
            case "norm":
                self.ranks[lane].take_norm(parts[phase.devices.index(lane)], parts)
            case "update":
                self.ranks[lane].update(held)
            case "gather_weights":
                self.ranks[lane].refresh_weights(held)
        return None

    def _part_in(self, phase: Phase, lane: int) -> Any:
        replicas = self.devices[lane]
        if phase.kind == "norm":
            return self.ranks[lane].norm_part(replicas[0].weights)
        is_broadcast = phase.kind == "broadcast"
        held = (each.weights if is_broadcast else each.gradients.totals for each in replicas)
        return [{name: own[name] for name in phase.weights if name in own} for own in held]

    def _reduce_tie(self, lane: int, phase: Phase, parts: list[Any]) -> None:
        """Each replica's copies meet apart from the other replicas'."""
        factor = 1 / len(parts) if self.setup.job.runtime.tie_gradient == "mean" else 1
        for device, *holders in zip(self.devices[lane], *parts, strict=True):
            for name in phase.weights:
                if present := [holder[name] for holder in holders if name in holder]:
                    device.gradients.replace(name, scaled(summed(present), factor))

    def _update_at_once(self, rank: Rank, names: tuple[str, ...]) -> None:
        """PipeDream has no flush, so a stage reduces, clips and updates on its own."""
        earlier = {name: rank.raw.get(name, []) for name in names}
        rank.end_passes(names)
        for name in (name for name in names if rank.raw[name]):
            rank.raw[name] = [summed(earlier[name] + rank.raw[name])]
        rank.reduce_data(names)
        own = rank.norm_part(names)
        rank.take_norm(own, [own])
        rank.update(names)
        rank.refresh_weights(names)
        for device in rank.replicas:
            device.gradients = Accumulator()


def _address(program: Program, message: int) -> Address:
    route = program.routes[program.route[message]]
    micro_batch = int(program.tasks.micro_batch[program.workload.sender[message]])
    return Address(route.source, route.target, route.is_gradient, micro_batch)


def _scaling_tasks(program: Program) -> set[int]:
    """Where `scale_grads` acts: at a stage's REDUCE_GRAD, which follows its last backward.

    PyTorch adds that action to a compute-only schedule, but runs one with transfers as it stands.
    """
    tasks = program.tasks
    kinds = [Kind.REDUCE_GRAD] if tasks.is_verbatim else [Kind.B, Kind.W, Kind.REDUCE_GRAD]
    found = np.flatnonzero(np.isin(tasks.kind, kinds)).tolist()
    return {*{(tasks.device[task], tasks.stage[task]): task for task in found}.values()}
