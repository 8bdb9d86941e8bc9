"""How far an estimate can be trusted: errors on like runs that were left out of the fit."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from pipesim.cost.layers import LayerCosts
from pipesim.cost.profiles import profile_for
from pipesim.hardware.cluster import devices_of
from pipesim.hardware.device import Device
from pipesim.hardware.tuning import fitted
from pipesim.job import Job
from pipesim.model.graph import Graph
from pipesim.schedule.catalogue import SCHEDULES

_SIZE_MARGIN = 2
"""How many times smaller or larger than any measured run a like scenario may be."""


@dataclass(frozen=True)
class Validation:
    """For one kind of device."""

    device: str
    validated: bool
    """Whether runs like this scenario were measured on it."""
    time_error: float | None
    """The mean absolute relative error on those runs, with each left out of the fit."""
    memory_error: float | None
    """The same for the peak, where it was measured. No constant is fitted to memory."""
    statement: str


def features(costs: LayerCosts) -> Iterator[str]:
    """What sets a job apart. Measurements vouch for it only if they had all of these."""
    job, graph, parallel = costs.job, costs.graph, costs.job.parallel
    runtime, ranks = job.runtime, costs.ranks
    name = str(job.pipeline.schedule)
    schedule = name if name in SCHEDULES else "an unnamed schedule"
    applies = {
        "inference": not job.trains,
        "a model that is no transformer": not graph.family,
        "an encoder": graph.family and graph.family.is_encoder,
        graph.dtype: graph.dtype not in ("fp16", "bf16"),
        "mixed devices": any(each.device != ranks[0].device for each in ranks),
        "frozen weights": graph.frozen,
        "a pipeline": job.pipeline_ranks > 1,
        schedule: job.pipeline_ranks > 1,
        "blocking sends": runtime.sends == "blocking",
        "replicas": job.replicas > 1,
        f"ZeRO {parallel.zero}": parallel.zero and job.replicas > 1,
        "HSDP": job.zero_ranks < job.weight_replicas,
        "experts": costs.graph.expert_weights,
        "context parallelism": parallel.context > 1,
        "tensor parallelism": parallel.tensor > 1,
        "tensor parallelism across nodes": any(each.rings["tp"].nodes > 1 for each in ranks),
        "several nodes": costs.cluster.mesh.world_size > costs.cluster.devices_per_node,
        f"{runtime.attention} attention": graph.family,
        "a chunked loss": runtime.cross_entropy == "chunked",
    }
    yield f"{costs.profile.name}'s kernels"
    yield from (feature for feature, holds in applies.items() if holds)


def sizes(costs: LayerCosts) -> dict[str, int]:
    """A block's work tells a job that waits for the host from one that waits for the device."""
    batch, hidden = costs.job.batch, costs.graph.transformer and costs.graph.transformer.hidden
    cluster, tokens = costs.cluster, batch.micro_batch_size * (batch.seq or 1)
    found = {
        "this sequence length": batch.seq or 1,
        "this much work in a block": tokens * (hidden or 1) ** 2 // cluster.mesh.size("tp"),
        "this many devices": cluster.mesh.world_size,
    }
    if cluster.mesh.world_size > 1:
        found["this link"] = int((cluster.link or cluster.devices[0].link).bandwidth)
    if cluster.mesh.world_size > cluster.devices_per_node:
        found["this network"] = int((cluster.network or cluster.devices[0].network).bandwidth)
    return found


def validation(costs: LayerCosts, device: Device) -> Validation:
    name, checked = device.name, device.checked
    if checked is None:
        return _unknown(name, "rests on its datasheet only, so its error is unknown")
    if not checked.sources:
        return _unknown(name, f"rests on {checked.against}, so its error on a step is unknown")
    sources = [fitted()["sources"][source] for source in checked.sources]
    lacking = [_lacking(source, costs) for source in sources]
    like = [source for source, lacks in zip(sources, lacking, strict=True) if not lacks]
    if not like:
        nearest = min(lacking, key=len)
        reason = f"has no measured run like this one ({', '.join(nearest)})"
        return _unknown(name, f"{reason}, so its error is unknown")
    runs = [source["runs"] for source in like]
    error = fmean([source["left_out"] for source in like], runs)
    statement = f"{name}: {error:.1%} mean error in time on {sum(runs)} runs like this one"
    memory_error = max(filter(None, (source["memory"] for source in like)), default=None)
    return Validation(name, True, error, memory_error, f"{statement}, each left out of the fit.")


def memory_margin(job: Job, graph: Graph) -> float:
    """How far a real peak may be from the estimated one, as a share of it."""
    kernels = profile_for(job, graph, devices_of(job.hardware)[0]).name
    sources = (each for each in fitted()["sources"].values() if each["memory"])
    is_measured = any(f"{kernels}'s kernels" in each["features"] for each in sources)
    return 0.02 if is_measured and graph.family and job.trains else 0.05


def _lacking(source: dict[str, Any], costs: LayerCosts) -> list[str]:
    unmeasured = [each for each in features(costs) if each not in source["features"]]
    ranges = source["sizes"]
    return unmeasured or [
        name
        for name, size in sizes(costs).items()
        if name not in ranges or not _is_near(size, *ranges[name])
    ]


def _is_near(size: int, least: int, most: int) -> bool:
    return least / _SIZE_MARGIN <= size <= most * _SIZE_MARGIN


def _unknown(device: str, reason: str) -> Validation:
    return Validation(device, False, None, None, f"{device} {reason}.")
