"""No framework in particular: one that gets everything right, and runs any layout."""

from typing import Any

from pipesim.cost.profiles import COMPILED, Profile
from pipesim.frameworks import FRAMEWORKS
from pipesim.frameworks.base import Framework
from pipesim.hardware.device import Device
from pipesim.job import Job
from pipesim.model.graph import Graph


class Generic(Framework):
    title = "An ideal framework"
    is_ideal = loads_schedules = True

    def runtime_defaults(self, job: Job) -> dict[str, Any]:
        compiled = {"cross_entropy": "fused"} if job.device_kind == "cpu" else {}
        return super().runtime_defaults(job) | compiled

    def kernels(self, job: Job, graph: Graph, device: Device) -> Profile:
        return borrowed_kernels(job, graph, device)


def usual_framework(device: Device, is_transformer: bool) -> Framework:
    """What such a job is best run with, for a user who names none."""
    if device.kind != "gpu":
        return FRAMEWORK
    return FRAMEWORKS["megatron" if is_transformer else "pytorch"]


def borrowed_kernels(job: Job, graph: Graph, device: Device) -> Profile:
    """For a framework that has no GPU kernels of its own."""
    lender = usual_framework(device, graph.family is not None)
    return COMPILED if lender is FRAMEWORK else lender.kernels(job, graph, device)


FRAMEWORK = Generic()
