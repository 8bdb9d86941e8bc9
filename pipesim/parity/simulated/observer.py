"""Checks made while a step is under way, so that the first divergence is the one that is seen."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipesim.model.moe import AUX_LOSS
from pipesim.numerics.gradients import Accumulator, norm
from pipesim.numerics.hooks import Address, Hooks, LossTerm, Place
from pipesim.numerics.pipelined import PipelinedRun
from pipesim.ops.tensors import Array, Gradient, stored_values
from pipesim.parity.diagnosis.causes import Cause, Diagnosis
from pipesim.parity.diagnosis.findings import ErrorTable, Finding
from pipesim.parity.diagnosis.measures import ratio, relative_error, stored_error
from pipesim.parity.simulated.loss_weights import RoundGradients, TargetWeights
from pipesim.parity.simulated.transfers import TransferChecks
from pipesim.partition.stages import Partition

_FLOOR_SHARE = 0.1


def part_of(whole: Array, name: str, run: PipelinedRun, place: Place) -> Array:
    """A device's part, for one micro-batch, of a tensor that covers the whole batch."""
    job = run.setup.job
    samples = job.samples(place.replica, place.micro_batch)
    first, end = (len(whole) * n // job.global_batch_size for n in (samples.start, samples.stop))
    part: Array = run.blueprint.layout(name).local(whole[first:end], place.rank)
    return part


def shared_on_a_device(partition: Partition) -> set[str]:
    """The weights that two stages of one device use."""
    shared, seen = set[str](), set[tuple[str, int]]()
    for stage, names in zip(partition.stages, partition.weights_of, strict=True):
        uses = {(name, device) for name in names for device in stage.devices}
        shared |= {name for name, _ in uses & seen}
        seen |= uses
    return shared


class Observer(Hooks):
    def __init__(self, run: PipelinedRun, wanted: Mapping[str, Array], table: ErrorTable):
        assert run.setup.graph
        self._run, self._job, self._partition = run, run.setup.job, run.setup.partition
        self._outputs, self._wanted, self._table = run.setup.graph.outputs, wanted, table
        self._at_start = [[dict(device.weights) for device in each] for each in run.devices]
        self._transfers = TransferChecks(table, "micro-batch", self._job.step_micro_batches)
        self._targets: defaultdict[str, TargetWeights] = defaultdict(TargetWeights)
        # A micro-batch that is nearly all zero is judged against the size of a typical one.
        parts = len(self._job.sample_slices)
        self._floors = {
            name: _FLOOR_SHARE * norm(each) / math.sqrt(parts) for name, each in wanted.items()
        }
        self.shared = shared_on_a_device(self._partition)
        self.rounds = RoundGradients(run, self.shared)
        self._contributions = [Accumulator() for _ in run.devices[0]]
        self.in_forward: Finding | None = None
        self.in_backward: Finding | None = None

    def computed(
        self, place: Place, weights: Mapping[str, Any], leaving: Mapping[str, Any]
    ) -> None:
        if self.in_forward:
            return
        at_start = self._at_start[place.pp_rank][place.rank]
        for name in self._partition.weights_of[place.stage]:
            if weights[name] is not at_start[name]:
                error = relative_error(weights[name], at_start[name])
                stale = self._table.reject("weights in use", name, place.pp_rank, error)
                found = f"For micro-batch {place.micro_batch}, {name} has been updated already."
                self.in_forward = Finding(stale, Diagnosis(Cause.STALE_WEIGHTS, found))
                return
        for name, found_part in leaving.items():
            if name in self._wanted and not self.in_forward:
                wanted = part_of(self._wanted[name], name, self._run, place)
                phase = "outputs" if name in self._outputs else "activations"
                error = stored_error(found_part, wanted, self._floors[name])
                if divergence := self._table.record(phase, name, place.pp_rank, error):
                    self.in_forward = Finding(divergence, self._why_wrong(place, name, found_part))

    def _why_wrong(self, place: Place, name: str, found: Array) -> Diagnosis:
        subject = f"For micro-batch {place.micro_batch}, stage {place.stage} gives"
        for replica, other in np.ndindex(self._job.replicas, self._job.step_micro_batches):
            elsewhere = place._replace(replica=replica, micro_batch=other)
            part = part_of(self._wanted[name], name, self._run, elsewhere)
            if stored_error(found, part) <= self._table.tolerance:
                evidence = f"{subject} the reference's {name} for micro-batch {other}."
                return Diagnosis(Cause.MICRO_BATCHES_SWAPPED, evidence)
        return Diagnosis(Cause.UNKNOWN, f"{subject} a wrong {name}. All before it was right.")

    def sent(self, place: Place, address: Address, payload: Mapping[str, Any]) -> None:
        self._transfers.sent(place, address, payload)

    def received(self, place: Place, address: Address, payload: Mapping[str, Any]) -> None:
        if self.in_forward or (address.is_gradient and self.in_backward):
            return
        finding = self._transfers.received(place, address, payload)
        if address.is_gradient:
            self.in_backward = finding
        else:
            self.in_forward = finding

    def scored(self, place: Place, loss: str, score: LossTerm) -> None:
        self._targets[loss].add(place, score)

    def on_loss(self, found: float, wanted: float) -> Finding | None:
        """At first all targets have much the same loss, so their weights are compared as well."""
        losses, values = self._targets.values(), f"{found:.6g} for {wanted:.6g}"
        error = max(ratio(abs(found - wanted), abs(wanted)), *(each.unevenness for each in losses))
        diagnoses = [each.diagnosis() for each in losses]
        diagnoses += [self._targets[AUX_LOSS].as_auxiliary()] if AUX_LOSS in self._targets else []
        if known := next(filter(None, diagnoses), None):
            diagnosis = known._replace(evidence=f"{known.evidence} The loss is {values}.")
            return Finding(self._table.reject("loss", "loss", None, error), diagnosis)
        divergence = self._table.record("loss", "loss", None, error)
        evidence = f"The outputs are right, but the loss is {values}."
        return Finding(divergence, Diagnosis(Cause.UNKNOWN, evidence)) if divergence else None

    def recomputed(self, place: Place, layer: str, first: Any, second: Any) -> None:
        if self.in_forward or self.in_backward:
            return
        error = relative_error(stored_values(second), stored_values(first))
        if divergence := self._table.record("activations", layer, place.pp_rank, error):
            evidence = f"From the same input and weights, {layer} now gives another result."
            self.in_backward = Finding(divergence, Diagnosis(Cause.RECOMPUTE_RNG_DIFFERS, evidence))

    def contributed(self, place: Place, weight: str, gradient: Gradient) -> None:
        self.rounds.add(place, weight, gradient)
        if weight in self.shared:
            self._contributions[place.rank].add(weight, gradient)

    @property
    def contributions(self) -> dict[str, Gradient]:
        """The sum of what each use gave to the shared weights, before any stage has scaled it."""
        layouts, by_rank = self._run.blueprint.gradient_layout, self._contributions
        return {
            name: layouts(name).full([own.totals[name] for own in by_rank])[0]
            for name in by_rank[0].totals
        }
