"""Devices in nodes, and the links that each transfer and collective crosses.

A node is all that the fast link joins: a host, an NVL72 rack or a TPU pod. The mesh's ranks fill
nodes in order. Every replica does the same thing at the same moment, so a node's network is
divided evenly among the devices that use it together.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import sqrt
from typing import NamedTuple, Self

from pipesim.errors import ScenarioError, suggest
from pipesim.hardware.device import PRESETS, Device, find_device
from pipesim.hardware.quantization import check_matmul_dtype
from pipesim.job import Job
from pipesim.parallel.mesh import Mesh
from pipesim.scenario.hardware import Hardware, Link

_PASSES = {"broadcast": 1, "all_gather": 1, "reduce_scatter": 1, "ring_pass": 1, "all_reduce": 2}
"""Around the ring. An all-reduce is a reduce-scatter and then an all-gather."""
_LARGEST_HOST = 16
"""A node of more devices has several hosts, of which a scheduler hands out as many as suit."""
_COPY_BANDWIDTH = 640e9
"""What NCCL's all-to-all copies in a second, a rank's own share included. In aiconfigurator's
timings it bounds Blackwell at every group size."""


class Channel(NamedTuple):
    """What one device gets of a link."""

    bandwidth: float
    latency_s: float
    crosses_nodes: bool = False


class Ring(NamedTuple):
    """A group of devices that run collectives, at the pace of its slowest hop."""

    members: int = 1
    bandwidth: float = 1.0
    latency_s: float = 0.0
    ramp_s: float = 0.0
    """The cost of each chunk, which shows in messages of middling size."""
    nodes: int = 1
    link_bandwidth: float = 1.0
    network_bandwidth: float = 1.0
    """What one member has to its neighbours in the node, and to other nodes."""
    all_to_all_efficiency: float = 1.0

    def time_s(self, collective: str, size_bytes: float) -> float:
        """`size_bytes` is the whole tensor or, for an all-to-all, what one member holds."""
        if self.members == 1 or not size_bytes:
            return 0.0
        if collective == "all_to_all":
            # Over the network, only DeepEP's own transfers keep a port as busy as a ring does.
            among_nodes_bytes = size_bytes / self.all_to_all_efficiency
            wire_s = self.all_to_all_wire_s(size_bytes / self.nodes, among_nodes_bytes)
            wire_s = max(wire_s, size_bytes / max(_COPY_BANDWIDTH, self.link_bandwidth))
        else:
            share = 1.0 if collective == "broadcast" else (self.members - 1) / self.members
            wire_s = _PASSES[collective] * share * size_bytes / self.bandwidth
        return self.with_start_s(wire_s)

    def with_start_s(self, wire_s: float) -> float:
        # With chunks of the best size, filling the ring costs the geometric mean of the two.
        return self.latency_s + wire_s + sqrt(self.ramp_s * wire_s)

    def all_to_all_wire_s(self, within_node_bytes: float, among_nodes_bytes: float) -> float:
        """A member deals out the first to its node's members, and the second to the nodes.

        Its own shares stay where they are. Unlike a ring, this pools no bandwidth.
        """
        link_s = within_node_bytes * (1 - self.nodes / self.members) / self.link_bandwidth
        link_s /= self.all_to_all_efficiency
        return max(link_s, among_nodes_bytes * (1 - 1 / self.nodes) / self.network_bandwidth)


@dataclass(frozen=True)
class Cluster:
    devices: tuple[Device, ...]
    """One for each pipeline rank."""
    devices_per_node: int
    mesh: Mesh
    link: Link | None = None
    network: Link | None = None
    """As the scenario states them. Otherwise each device has its own."""

    @classmethod
    def of(cls, job: Job) -> Self:
        hardware, devices = job.hardware, devices_of(job.hardware, job.pipeline_ranks)
        check_matmul_dtype(job, devices)
        per_node = hardware.devices_per_node or devices[0].devices_per_node
        return cls(tuple(devices), per_node, Mesh.of(job.parallel), hardware.link, hardware.network)

    def between(self, one: int, other: int) -> Channel:
        """For each device of one pipeline rank, to its counterpart in another."""
        if self._nodes(self.mesh.ranks_between(*sorted((one, other)))) == 1:
            return min(self._link(one), self._link(other))
        return min(self._network(one), self._network(other))

    def ring(self, axis: str, pp_rank: int) -> Ring:
        """The slowest of a pipeline rank's groups along an axis of the mesh."""
        members = self.mesh.sizes[axis]
        if members == 1:
            return Ring()
        # Where groups fall on node boundaries repeats after at most a node's worth of them.
        spans = self.mesh.spans(axis, pp_rank, most=self.devices_per_node)
        return self._ring(pp_rank, members, min(members, max(map(self._nodes, spans))))

    def pipeline_ring(self, ranks: Sequence[int]) -> Ring:
        """Among counterparts in several pipeline ranks, such as the holders of a tied weight."""
        if (key := tuple(ranks)) not in self._pipeline_rings:
            hop = min(map(self.between, key, key[1:] + key[:1]))
            self._pipeline_rings[key] = Ring(
                len(key), hop.bandwidth, hop.latency_s * (len(key) - 1)
            )
        return self._pipeline_rings[key]

    @cached_property
    def _pipeline_rings(self) -> dict[tuple[int, ...], Ring]:
        """Under DualPipe every weight is a tie, and asks for one."""
        return {}

    def _nodes(self, ranks: range) -> int:
        return ranks[-1] // self._used_per_node - ranks[0] // self._used_per_node + 1

    @cached_property
    def _used_per_node(self) -> int:
        """A job leaves some of a rack idle rather than cut a group: 64 of 72, as Slurm's
        `--segment 16` does."""
        mesh, per_node = self.mesh, self.devices_per_node
        if per_node <= _LARGEST_HOST or mesh.world_size <= per_node:
            return per_node
        groups = (1, mesh.size("tp"), mesh.model_size, mesh.size("etp_ep"), mesh.stage_size)
        largest = max(size for size in groups if size <= per_node)
        return per_node // largest * largest

    def _ring(self, pp_rank: int, members: int, nodes: int) -> Ring:
        device, neighbours = self.devices[pp_rank], -(-members // nodes)
        inside, outside = self._link(pp_rank, neighbours), self._network(pp_rank)
        bandwidth, latency_s = inside.bandwidth, inside.latency_s * sqrt(members)
        if nodes > 1:  # each member in a node lends the ring its share of the network
            pooled = neighbours * outside.bandwidth
            bandwidth = min(bandwidth, pooled) if neighbours > 1 else pooled
            latency_s += outside.latency_s * (nodes - 1)
        tuning = device.tuning
        return Ring(
            members,
            bandwidth,
            latency_s,
            tuning.link_ramp_s,
            nodes,
            link_bandwidth=inside.bandwidth,
            network_bandwidth=outside.bandwidth,
            all_to_all_efficiency=tuning.all_to_all_efficiency,
        )

    def _link(self, pp_rank: int, members: int = 2) -> Channel:
        device = self.devices[pp_rank]
        bandwidth, latency_s = _stated_or(self.link, device.link)
        if device.fabric and not self.link:
            bandwidth = min(device.fabric, bandwidth * max(1, members - 1))
        tuning = device.tuning
        efficiency = tuning.link_efficiency * (1 - tuning.link_pair_loss * 2 / max(2, members))
        return Channel(bandwidth * efficiency, latency_s)

    def _network(self, pp_rank: int) -> Channel:
        device = self.devices[pp_rank]
        bandwidth, latency_s = _stated_or(self.network, device.network)
        # However few devices send, each has only one port.
        port = max(
            bandwidth / self.devices_per_node, device.network.bandwidth / device.devices_per_node
        )
        senders = min(self.mesh.stage_size, self.devices_per_node)
        share = min(bandwidth / senders, port)
        return Channel(share * device.tuning.network_efficiency, latency_s, crosses_nodes=True)


def devices_of(hardware: Hardware, ranks: int = 1) -> list[Device]:
    """Those that the scenario lists or, where it names one, that one for each pipeline rank."""
    key = "hardware.device"
    if hardware.device is None:
        raise ScenarioError(f"a model needs a device. {suggest('', PRESETS)}", key)
    if isinstance(hardware.device, list):
        return [find_device(each, f"{key}.{i}") for i, each in enumerate(hardware.device)]
    return [find_device(hardware.device, key)] * ranks


def _stated_or(stated: Link | None, own: Link) -> tuple[float, float]:
    latency_s = own.latency if stated is None or stated.latency is None else stated.latency
    return (stated or own).bandwidth, latency_s or 0.0
