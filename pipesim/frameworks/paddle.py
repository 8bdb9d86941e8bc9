"""PaddlePaddle's Fleet."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from pipesim.cost.profiles import Profile
from pipesim.frameworks import FRAMEWORKS, megatron
from pipesim.frameworks.base import Framework
from pipesim.hardware.device import Device
from pipesim.job import Job
from pipesim.model.graph import Graph

_KERNELS = replace(megatron.PORTED_KERNELS, name="paddle")


class Paddle(Framework):
    title = "Paddle"
    switches: ClassVar = {"tie_group": "pairs", "loss_scaling": "mean-of-means", "overlap": False}
    schedules = ("gpipe", "1f1b", "interleaved-1f1b")
    fixes: ClassVar = {
        "tie-gradient-not-reduced": "Declare every use as a SharedLayerDesc with one key. Paddle "
        "reduces in pairs, so with three or more holders all-reduce over all of them yourself "
        "(`tie_group: all`).",
        "tie-counted-twice-in-norm": "Set is_firstly_shared = False on every copy but the first.",
    }

    def on(self, device_kind: str | None) -> Framework:
        """On an IPU it hands its graph to PopART."""
        return FRAMEWORKS["popart"] if device_kind == "ipu" else self

    def kernels(self, job: Job, graph: Graph, device: Device) -> Profile:
        return _KERNELS

    def micro_batch_rules(self, job: Job, schedule: str, stages: int) -> Iterator[tuple[bool, str]]:
        if schedule == "interleaved-1f1b":
            need = "more than 2 ranks and twice as many micro-batches to interleave"
            yield job.pipeline_ranks > 2 and job.micro_batches >= 2 * job.pipeline_ranks, need


FRAMEWORK = Paddle()
