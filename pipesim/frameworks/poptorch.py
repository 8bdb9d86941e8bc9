"""Graphcore's PopTorch, which runs a compiled graph on IPUs."""

from collections.abc import Iterator
from typing import ClassVar

from pipesim.cost.profiles import Profile
from pipesim.frameworks.base import Framework, Refusal, Ties
from pipesim.frameworks.generic import borrowed_kernels
from pipesim.hardware.device import Device
from pipesim.job import Job
from pipesim.model.graph import Graph
from pipesim.partition.stages import Placement


class PopTorch(Framework):
    title = "PopTorch"
    switches: ClassVar = {"loss_scaling": "mean-of-means", "attention": "unfused"}
    schedules = ("lockstep",)
    device_kinds = ("ipu",)

    def kernels(self, job: Job, graph: Graph, device: Device) -> Profile:
        return borrowed_kernels(job, graph, device)

    def micro_batch_rules(self, job: Job, schedule: str, stages: int) -> Iterator[tuple[bool, str]]:
        cycles = 2 * stages - 1 if job.trains else stages
        yield job.micro_batches >= cycles, f"at least {cycles} micro-batches for {stages} stages"

    def placement_limits(self, job: Job, placement: Placement, ties: Ties) -> Iterator[Refusal]:
        if ties.most_holders > 1:
            reason = "it cannot copy a weight between IPUs. Put every use of a tie on one device"
            yield Refusal("pipeline.placement", reason)
        yield from super().placement_limits(job, placement, ties)


FRAMEWORK = PopTorch()
