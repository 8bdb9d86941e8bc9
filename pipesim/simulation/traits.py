"""What makes one job like another, as far as an estimate's errors go."""

from collections.abc import Iterator
from typing import NamedTuple, Self

from pipesim.cost.layers import LayerCosts
from pipesim.schedule.catalogue import SCHEDULES

INFERENCE = "inference"
NO_TRANSFORMER = "a model that is no transformer"


class JobTraits(NamedTuple):
    features: frozenset[str]
    sizes: dict[str, int]

    @classmethod
    def of(cls, costs: LayerCosts) -> Self:
        return cls(frozenset(_features(costs)), _sizes(costs))


def _features(costs: LayerCosts) -> Iterator[str]:
    job, graph, parallel = costs.job, costs.graph, costs.job.parallel
    runtime, ranks = job.runtime, costs.ranks
    name = str(job.pipeline.schedule)
    schedule = name if name in SCHEDULES else "an unnamed schedule"
    attention = "flash" if runtime.attention == "fused" else runtime.attention
    applies = {
        INFERENCE: not job.trains,
        NO_TRANSFORMER: not graph.family,
        "an encoder": graph.family and graph.family.is_encoder,
        graph.dtype: graph.dtype not in ("fp16", "bf16"),
        f"{job.model.quantized} matmuls": job.model.quantized,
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
        f"{attention} attention": graph.family,
        "a chunked loss": runtime.cross_entropy == "chunked",
        "torch.compile": runtime.compile,
        "CUDA graphs": runtime.cuda_graphs,
    }
    yield f"{costs.profile.name} kernels"
    yield from (feature for feature, holds in applies.items() if holds)


def _sizes(costs: LayerCosts) -> dict[str, int]:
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
