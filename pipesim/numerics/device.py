"""One virtual accelerator. It reads only its own weights, the host's data and what it was sent."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from pipesim.cost.stages import StageCosts
from pipesim.model.recompute import Recompute
from pipesim.numerics.arithmetic import Arithmetic
from pipesim.numerics.data import Batch, initial_value
from pipesim.numerics.dtensor import TensorLayout
from pipesim.numerics.gradients import Accumulator
from pipesim.numerics.hooks import Address, Place
from pipesim.numerics.passes import Tensors, plan_layers
from pipesim.ops.base import Context, Crop
from pipesim.ops.ring_attention import own_tokens
from pipesim.ops.tensors import Array
from pipesim.parallel.context import sequence_length
from pipesim.parallel.mesh import Mesh, ReplicaAxes
from pipesim.parallel.placements import PARTIAL, Shard
from pipesim.parallel.shard import ShardedGraph, shard
from pipesim.simulation.setup import Setup


def sharded_graph(setup: Setup) -> ShardedGraph:
    """The graph that is costed, but with no padded vocabulary where there are no tensor ranks."""
    assert setup.graph
    mesh = Mesh.of(setup.job.parallel)
    return shard(setup.graph, mesh, vocab_multiple(setup) if mesh.size("tp") > 1 else 1)


def vocab_multiple(setup: Setup) -> int:
    costs = setup.layout.costs
    assert isinstance(costs, StageCosts)
    return costs.layers.vocab_multiple


class Blueprint:
    """What all devices of a run share: the job, the sharded graph and the layouts. No tensors."""

    def __init__(self, setup: Setup, arithmetic: Arithmetic):
        self.job, self.arithmetic, self.sharded = setup.job, arithmetic, sharded_graph(setup)
        self.mesh = Mesh.of(setup.job.parallel).without("pp")
        """The devices of one pipeline rank."""
        graph = self.sharded.local
        self.partition = setup.partition.of_graph(graph)
        """Its layers are the sharded ones."""
        training = setup.job.training
        self.plans = plan_layers(graph, Recompute.of(training)) if training else {}
        self.close_calls: list[tuple[Array, Array]] | None = None
        """Routing decisions that this run shares with its reference: see `Context`."""
        self._layouts: dict[str, TensorLayout] = {}

    def layout(self, name: str) -> TensorLayout:
        """Of a weight, or of one micro-batch's input or activation."""
        if name not in self._layouts:
            whole = self.sharded.whole
            spec = whole.weights[name].spec if name in whole.weights else whole.specs[name]
            self._layouts[name] = TensorLayout(self.mesh, self.sharded.placements(name), spec.shape)
        return self._layouts[name]

    def gradient_layout(self, weight: str) -> TensorLayout:
        """As the backward passes leave it."""
        placements, shape = self.sharded.gradient_placements(weight), self.layout(weight).shape
        return TensorLayout(self.mesh, placements, shape).placed(
            PARTIAL, *self.reduced_along(weight)
        )

    def replica_axes(self, weight: str) -> ReplicaAxes:
        return self.mesh.replica_axes(self.layout(weight).placements)

    def reduced_along(self, weight: str) -> tuple[str, str]:
        """Its replicas' gradients are summed within each ZeRO group, and then across them."""
        axes = self.replica_axes(weight)
        return axes.shard, axes.replicate

    def optimizer_layout(self, weight: str) -> TensorLayout:
        """Of its reduced gradient, its master copy and Adam's state. ZeRO shards their rows."""
        layout, axis = self.layout(weight), self.replica_axes(weight).shard
        return layout.placed(Shard(0), axis) if self.job.parallel.zero else layout


class VirtualDevice:
    def __init__(self, blueprint: Blueprint, pp_rank: int, rank: int, weights: dict[str, Array]):
        """`rank` counts within the pipeline rank."""
        self._blueprint, self.pp_rank, self.rank, self.weights = blueprint, pp_rank, rank, weights
        self.replica = blueprint.mesh.replica_of(rank)
        self.coordinate = blueprint.mesh.coordinates[rank]
        self._tokens: tuple[Crop, ...] = ()
        if (ranks := blueprint.mesh.size("cp")) > 1:
            seq = sequence_length(blueprint.sharded.whole)
            self._tokens = (own_tokens(seq, ranks, self.coordinate["cp"]),)
        self.mailbox: dict[Address, Tensors] = {}
        """What waits to be sent, and what has arrived."""
        self.loss_scale = 1.0
        self.begin_step()

    def begin_step(self) -> None:
        self.gradients = Accumulator()
        self.outputs: dict[str, dict[int, Array]] = defaultdict(dict)
        """In inference, by name and micro-batch."""
        self.losses: dict[str, float] = defaultdict(float)
        """Its share of each of the step's losses."""

    def place(self, stage: int, micro_batch: int) -> Place:
        return Place(self.pp_rank, self.rank, self.replica, stage, micro_batch)

    def context(self, seed: int, step: int, micro_batch: int) -> Context:
        trains, samples = self._blueprint.job.trains, self.samples(micro_batch)
        context = Context(trains, seed, step, samples.start, self.coordinate, crops=self._tokens)
        return context._replace(close_calls=self._blueprint.close_calls)

    def samples(self, micro_batch: int) -> slice:
        """Within the step's batch."""
        return self._blueprint.job.samples(self.replica, micro_batch)

    def own_tokens(self, rows: Array) -> Array:
        """A context rank's part of whole samples."""
        (tokens,) = self._tokens
        return rows.take(tokens.indices, tokens.dim)

    def host_data(self, batch: Batch, name: str, micro_batch: int) -> Any:
        return self._blueprint.layout(name).local(batch[name][self.samples(micro_batch)], self.rank)


def loaded_devices(blueprint: Blueprint, initial: Mapping[str, Array]) -> list[list[VirtualDevice]]:
    """By pipeline rank, and then by rank within it. No tied weight has been broadcast yet."""
    return [
        [
            VirtualDevice(blueprint, pp_rank, rank, _loaded(blueprint, initial, pp_rank, rank))
            for rank in range(blueprint.mesh.world_size)
        ]
        for pp_rank in range(blueprint.partition.devices)
    ]


def _loaded(blueprint: Blueprint, initial: Mapping[str, Array], pp_rank: int, rank: int) -> Tensors:
    """A copy of a tied weight has only what its own device puts in it."""
    job, partition = blueprint.job, blueprint.partition
    copies = partition.copies_on(pp_rank)
    weights = {}
    for name in partition.weights_on[pp_rank]:
        whole = initial[name]
        if name in copies and job.runtime.tie_init == "independent":
            whole = initial_value(blueprint.sharded.whole, name, job.seed, whole.dtype, pp_rank)
        elif name in copies:
            whole = np.zeros(whole.shape, whole.dtype)
        value = blueprint.layout(name).local(whole, rank)
        # A shard is a view, and a replica must not write to the first device's table.
        if value is not whole or (rank and job.trains and name not in copies):
            value = value.copy()
        weights[name] = blueprint.arithmetic.stored(value)
    return weights
