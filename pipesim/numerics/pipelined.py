"""The pipelined run: the engine calls each task in turn, and this does it on the right devices."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, assert_never

import numpy as np

from pipesim.numerics.actions import ActionRunner
from pipesim.numerics.arithmetic import Arithmetic
from pipesim.numerics.data import Batch
from pipesim.numerics.device import Blueprint, loaded_devices
from pipesim.numerics.gradients import Accumulator, scaled, summed
from pipesim.numerics.hooks import Address, Hooks
from pipesim.numerics.p2p_faults import Payload, transport_faults
from pipesim.numerics.rank import PipelineRank
from pipesim.ops.tensors import Array
from pipesim.parallel.placements import PARTIAL
from pipesim.program.costs import Phase
from pipesim.program.lowering import NO_ACTIONS, lower
from pipesim.program.program import Program
from pipesim.program.step_end import closing_phases, opening_phases
from pipesim.progress import Progress
from pipesim.schedule.actions import Kind
from pipesim.simulation.setup import Setup

Messages = dict[int, Any]
"""What each carries, by its number."""


class PipelinedRun:
    def __init__(self, setup: Setup, initial: Mapping[str, Array], arithmetic: Arithmetic):
        """A weight's first holder takes over its array in `initial`, unless it shards it."""
        job, partition, training = setup.job, setup.partition, setup.job.training
        self.setup, self.blueprint = setup, Blueprint(setup, arithmetic)
        blueprint = self.blueprint
        self.devices = loaded_devices(blueprint, initial)
        self._runners = [ActionRunner(blueprint, each) for each in self.devices]
        # A table may be written in place only where nothing else still needs its old values.
        runtime = job.runtime
        in_place = not setup.schedule.has(Kind.UPDATE) and runtime.weight_refresh != "never"
        self.ranks = (
            [PipelineRank(blueprint, each, in_place) for each in self.devices] if training else []
        )
        self._transport_faults = transport_faults(runtime, setup.program)
        self._scaling_tasks = _scaling_tasks(setup) if runtime.scale_grads else set()
        self._count_task: Callable[[], None] = lambda: None
        phases = opening_phases(job, partition)
        self._run(lower(NO_ACTIONS, phases, partition, setup.layout.costs))

    def report_progress(self, progress: Progress, activity: str, steps: int) -> None:
        done, total = count(), steps * len(self.setup.program.tasks)
        self._count_task = lambda: progress(activity, next(done), total)
        self._count_task()

    def step(self, step: int, batch: Batch, hooks: Hooks) -> None:
        for runner in self._runners:
            runner.begin_step(step, batch, hooks)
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
        layouts, batch_axes = self.blueprint.layout, self.blueprint.mesh.batch_axes
        return sum(
            float(layouts(name).placed(PARTIAL, *batch_axes).full([x.losses[name] for x in own])[0])
            for own in self.devices
            for name in own[0].losses
        )

    @property
    def weights(self) -> dict[str, Array]:
        """Each whole, from its first holder."""
        holders = {name: own for own in reversed(self.devices) for name in own[0].weights}
        return {
            name: self.blueprint.layout(name).full([device.weights[name] for device in own])[0]
            for name, own in holders.items()
        }

    def output(self, name: str) -> Array:
        """Of the last step of inference, whole and in the order of the batch."""
        mesh = self.blueprint.mesh
        in_replica = replace(self.blueprint.layout(name), mesh=mesh.without(*mesh.batch_axes))
        parts: dict[tuple[int, int], list[Array]] = {}
        for device in (device for own in self.devices for device in own):
            for micro_batch, part in device.outputs[name].items():
                parts.setdefault((device.replica, micro_batch), []).append(part)
        return np.concatenate([in_replica.full(parts[key])[0] for key in sorted(parts)])

    def _run(self, program: Program) -> None:
        self.timeline = program.run(partial(self._do_task, program))

    def _do_task(self, program: Program, task: int, arrived: Messages) -> Messages:
        self._count_task()
        lane, outgoing = program.tasks.device[task], program.workload.messages_from(task)
        stage, kind, micro_batch = program.tasks[task]
        if phase := program.phases.get(task):
            parts = [arrived[message] for message in sorted(arrived)]
            if lane >= program.devices:  # a collective's own lane hands all parts to each member
                return dict.fromkeys(outgoing, parts)
            return dict.fromkeys(outgoing, self._do_phase(lane, kind, phase, parts))
        if lane >= program.devices:
            return {}

        for message, payload in arrived.items():
            for fault in self._transport_faults:
                payload = fault.deliver(message, payload)
            address = _address(program, message)
            for device, tensors in zip(self.devices[lane], payload, strict=True):
                device.mailbox[address] = tensors
        runner = self._runners[lane]
        if kind is Kind.F:
            runner.forward(stage, micro_batch)
        if kind in (Kind.B, Kind.I):
            runner.input_grad(stage, micro_batch)
        if kind in (Kind.B, Kind.W):
            runner.weight_grad(stage, micro_batch)
        if task in self._scaling_tasks:
            runner.scale_gradients(stage)
        if kind is Kind.UPDATE:
            self._update_at_once(self.ranks[lane], self.setup.partition.weights_of[stage])
        with_tensors = (message for message in outgoing if program.route[message] >= 0)
        return {message: self._send(program, lane, message) for message in with_tensors}

    def _send(self, program: Program, pp_rank: int, message: int) -> Payload:
        address = _address(program, message)
        payload = [device.mailbox.pop(address) for device in self.devices[pp_rank]]
        for fault in self._transport_faults:
            fault.send(message, payload)
        return payload

    def _do_phase(self, lane: int, kind: Kind, phase: Phase, arrived: list[Any]) -> Any:
        """A shared phase hands each device every device's part, in the order of their ranks."""
        follows_passes = phase.kind not in ("broadcast", "load")
        if self.ranks and follows_passes and not self.ranks[lane].has_ended_passes:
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
            case "load":  # it only takes time
                pass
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
            case _:
                assert_never(phase.kind)
        return None

    def _part_in(self, phase: Phase, lane: int) -> Any:
        devices = self.devices[lane]
        if phase.kind == "norm":
            return self.ranks[lane].norm_part(devices[0].weights)
        is_broadcast = phase.kind == "broadcast"
        held = (each.weights if is_broadcast else each.gradients.totals for each in devices)
        return [{name: own[name] for name in phase.weights if name in own} for own in held]

    def _reduce_tie(self, lane: int, phase: Phase, parts: list[Any]) -> None:
        """Each device meets its counterparts in the other pipeline ranks."""
        factor = 1 / len(parts) if self.setup.job.runtime.tie_gradient == "mean" else 1
        for device, *holders in zip(self.devices[lane], *parts, strict=True):
            for name in phase.weights:
                if present := [holder[name] for holder in holders if name in holder]:
                    device.gradients.replace(name, scaled(summed(present), factor))

    def _update_at_once(self, rank: PipelineRank, names: tuple[str, ...]) -> None:
        """PipeDream has no flush, so a stage reduces, clips and updates on its own."""
        rank.end_passes(names)
        rank.reduce_data(names)
        own = rank.norm_part(names)
        rank.take_norm(own, [own])
        rank.update(names)
        rank.refresh_weights(names)
        for device in rank.devices:
            device.gradients = Accumulator()


def _address(program: Program, message: int) -> Address:
    route = program.routes[program.route[message]]
    micro_batch = int(program.tasks.micro_batch[program.workload.sender[message]])
    return Address(route.source, route.target, route.is_gradient, micro_batch)


def _scaling_tasks(setup: Setup) -> set[int]:
    """Where `scale_grads` acts: at a stage's REDUCE_GRAD, after its last backward of each round.

    PyTorch adds that action to a compute-only schedule, but runs one with transfers as it stands.
    """
    tasks = setup.program.tasks
    rounds = tasks.micro_batch // setup.job.micro_batches
    kinds = [Kind.REDUCE_GRAD] if tasks.is_verbatim else [Kind.B, Kind.W, Kind.REDUCE_GRAD]
    found = np.flatnonzero(np.isin(tasks.kind, kinds)).tolist()
    last = {(tasks.device[task], tasks.stage[task], rounds[task]): task for task in found}
    return set(last.values())
