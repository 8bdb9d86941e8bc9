"""A tensor's way from one pipeline rank to another."""

from collections.abc import Iterable

import numpy as np

from pipesim.cost.layers import LayerCosts
from pipesim.partition.stages import Partition
from pipesim.program.costs import Route, Seconds, Transfer

_NETWORK_PORT = -1
"""All of a device's transfers to other nodes queue for one port."""


def transfer(costs: LayerCosts, route: Route) -> Transfer:
    channel = costs.cluster.between(route.source_device, route.target_device)
    size_bytes: Seconds = route_bytes(costs, route)
    if costs.by_micro_batch:
        size_bytes = np.array(list(_each_bytes(costs, route)), float)
    latency_s, ring = channel.latency_s, costs.ranks[route.target_device].rings["tp"]
    if channel.crosses_nodes and ring.members > 1 and not costs.job.parallel.sequence:
        # Tensor-parallel ranks hold the same tensor, so each sends a slice of it.
        latency_s += ring.time_s("all_gather", route_bytes(costs, route))
        size_bytes = size_bytes / ring.members
    wire_s = size_bytes / channel.bandwidth
    link = _NETWORK_PORT if channel.crosses_nodes else route.target_device
    if costs.job.runtime.overlaps("pipeline"):
        return Transfer(wire_s, latency_s, link)
    latency_s += costs.profile.overheads.exchange_s
    return Transfer(wire_s, latency_s, link, sender_stall_s=wire_s + latency_s)


def buffers_bytes(costs: LayerCosts, routes: Iterable[Route]) -> list[int]:
    """For each rank: a buffer for what comes from each peer, and one for what is on its way out."""
    buffers: list[dict[int, int]] = [{} for _ in costs.ranks]
    for route in routes:
        source, size_bytes = route.source_device, route_bytes(costs, route)
        holders = [route.target_device] + [source] * costs.job.runtime.overlaps("pipeline")
        for holder in holders:
            buffers[holder][source] = max(buffers[holder].get(source, 0), size_bytes)
    return [sum(each.values()) for each in buffers]


def preallocated_bytes(costs: LayerCosts, partition: Partition) -> list[tuple[int, int]]:
    """For each stage and micro-batch: what receives its inputs, and its outputs' gradients."""
    inputs, gradients = ([0] * len(partition.stages) for _ in range(2))
    for source, target, tensors, _ in partition.edges:
        route = Route(source, target, 0, 0, tensors, is_gradient=False)
        inputs[target] += route_bytes(costs, route)
        gradients[source] += route_bytes(costs, route._replace(is_gradient=True))
    return list(zip(inputs, gradients, strict=True))


def route_bytes(costs: LayerCosts, route: Route) -> int:
    """In the largest micro-batch."""
    return max(_each_bytes(costs, route))


def _each_bytes(costs: LayerCosts, route: Route) -> Iterable[int]:
    trained = costs.graph.needs_gradient
    names = [name for name in route.tensors if not route.is_gradient or name in trained]
    for each in costs.by_micro_batch or [costs]:
        yield sum([each.shard.specs[name].size_bytes for name in names])
