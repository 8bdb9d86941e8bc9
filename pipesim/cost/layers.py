"""What one layer costs on one pipeline rank."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

from pipesim.cost.footprint import LayerMemory, footprint
from pipesim.cost.kernel_rules.experts import ExpertKernels, under_routing
from pipesim.cost.kernel_rules.fp8 import Fp8, is_quantized
from pipesim.cost.lowering import Lowered, Settings, lower
from pipesim.cost.profiles import Profile, profile_for
from pipesim.cost.recomputation import dropped_nodes, repeats
from pipesim.cost.state import ModelState, ParameterState
from pipesim.cost.timing import OpCost, Passes, RankTimer, summed
from pipesim.errors import ScenarioError
from pipesim.hardware.cluster import Cluster
from pipesim.hardware.device import Device
from pipesim.job import Job
from pipesim.model.graph import Graph, Layer
from pipesim.model.objective import loss_of
from pipesim.model.recompute import Recompute
from pipesim.ops.losses import CrossEntropy
from pipesim.ops.matmul import Linear
from pipesim.ops.routing import BalancingLoss
from pipesim.ops.tensors import Spec
from pipesim.parallel.context import check_exchange
from pipesim.parallel.shard import shard
from pipesim.partition.split import layer_factors


class LayerCost(NamedTuple):
    """For one micro-batch. The times are the device's. A stage never costs less than the sum."""

    forward_s: float
    input_grad_s: float
    weight_grad_s: float
    saved_bytes: int
    """Saved for backward, less any tensor that another layer might save too."""
    host_s: Passes
    """How long the host takes to launch each pass."""
    memory: LayerMemory
    gradient_bytes: int
    placeholders: frozenset[Spec]
    """The dummy weight gradients that Transformer Engine keeps, one for each shape of matrix."""
    ops: tuple[OpCost, ...]
    dispatch_s: Passes
    """The experts' traffic. The times above leave it out, since a schedule may hide it."""

    def stretched(self, forward: float, backward: float) -> "LayerCost":
        def times(passes_s: Passes) -> Passes:
            return passes_s[0] * forward, passes_s[1] * backward, passes_s[2] * backward

        return self._replace(
            forward_s=self.forward_s * forward,
            input_grad_s=self.input_grad_s * backward,
            weight_grad_s=self.weight_grad_s * backward,
            host_s=times(self.host_s),
            ops=tuple(
                op._replace(
                    times_s=times(op.times_s),
                    host_s=times(op.host_s),
                    dispatch_s=times(op.dispatch_s),
                )
                for op in self.ops
            ),
            dispatch_s=times(self.dispatch_s),
        )


_KernelCosts = tuple[Lowered, tuple[OpCost, ...], LayerMemory]


@dataclass
class Memo:
    """Shared by costings of one model whose jobs differ in layout, batch, recompute or overlap."""

    kernels: dict[object, _KernelCosts] = field(default_factory=dict)


class LayerCosts:
    """Does not depend on the split, so one serves every split that is tried."""

    def __init__(
        self,
        job: Job,
        graph: Graph,
        cluster: Cluster,
        profile: Profile | None = None,
        memo: Memo | None = None,
    ):
        self.job, self.graph, self.cluster = job, graph, cluster
        self.profile = profile or profile_for(job, graph, cluster.devices[0])
        self._memo = memo or Memo()
        self.shard = shard(graph, cluster.mesh, self.vocab_multiple).local
        """The graph as one rank of the mesh runs it."""
        check_exchange(self.shard, job.runtime.context_exchange)
        self.state = ModelState(job, self.shard, self.profile)
        self.ranks = self._rank_timers()
        self._recompute = Recompute.of(job.training)
        # To repeat every second matmul, a model has to keep them apart.
        merges = self.profile.merges_projections and self._recompute.policy != "selective-op"
        self._settings = Settings(
            replace(self.profile, merges_projections=merges),
            job.runtime.attention == "unfused",
            "core_attn" in self._recompute.modules and not self.profile.keeps_only_matmuls,
            self.state.gradient_formats,
            job.runtime.context_exchange,
            ExpertKernels(*(getattr(job.runtime, name) for name in ExpertKernels._fields)),
            Fp8.of(job, cluster.devices[0], self.profile),
        )
        self._layers = {layer.name: layer for layer in self.shard.all_layers}
        readers = Counter([name for layer in graph.all_layers for name in layer.inputs])
        self._read_once = {name for name, count in readers.items() if count == 1}
        self._chunks = dict.fromkeys(self._chunked_layers(), self.profile.loss_chunks)
        self._by_name: dict[tuple[str, RankTimer], LayerCost] = {}
        self._by_body: dict[object, LayerCost] = {}

    @property
    def vocab_multiple(self) -> int:
        """Whoever shards a vocabulary has to pad it, and keeps the rows aligned while at it."""
        return max(self.profile.vocab_multiple, 8 if self.cluster.mesh.size("tp") > 1 else 1)

    def of(self, layer: Layer, pp_rank: int) -> LayerCost:
        cost = self._predicted(layer, pp_rank)
        factors = self.factors.get(layer.name) if self.factors else None
        return cost.stretched(*factors) if factors else cost

    @cached_property
    def factors(self) -> dict[str, tuple[float, float]]:
        """How many times longer than predicted layers take, forward and backward."""
        own = layer_factors(self.job.variation)
        slow = (layer for layer in self.graph.layers if layer.name in own)
        return own | {
            loss.name: own[each.name] for each in slow for loss in self.graph.losses_on(each)
        }

    def _predicted(self, layer: Layer, pp_rank: int) -> LayerCost:
        """Layers that compute the same, as a transformer's blocks do, are costed once."""
        timer = self.ranks[pp_rank]
        if (cost := self._by_name.get((layer.name, timer))) is None:
            own = self._layers[layer.name]
            losses = self.graph.losses_on(layer)
            non_matmul_s = sum(sum(self._predicted(loss, pp_rank)[:3]) for loss in losses)
            shares_inputs = not self._read_once.issuperset(own.inputs)
            key = (self.shard.likeness(own), shares_inputs, non_matmul_s, timer)
            if (cost := self._by_body.get(key)) is None:
                cost = self._by_body[key] = self._uncached(own, timer, non_matmul_s)
            self._by_name[layer.name, timer] = cost
        return cost

    def size_bytes(self, tensors: Iterable[str]) -> int:
        """The most of these inputs and layer outputs that exists at once."""
        specs, chunks = self.shard.specs, self._chunks
        return sum([specs[name].size_bytes // chunks.get(name, 1) for name in tensors])

    def on_rank(self, layers: Iterable[Layer]) -> list[Layer]:
        return [self._layers[layer.name] for layer in layers]

    def total_s(self, pp_rank: int) -> list[float]:
        """For each layer, the time of all its passes. A loss counts with the layer it reads."""
        totals = {layer.name: sum(self.alone_s(layer, pp_rank)) for layer in self.graph.layers}
        for loss in self.graph.losses:
            totals[self.graph.producers[loss.inputs[0]].name] += sum(self.alone_s(loss, pp_rank))
        return list(totals.values())

    @cached_property
    def by_micro_batch(self) -> list[Self]:
        """Where micro-batches differ in size, the costs of each. Otherwise empty."""
        keys = [tuple(specs.values()) for specs in self.graph.uneven_inputs]
        examples = {key: index for index, key in enumerate(keys)}
        variants = {key: self._for_micro_batch(index) for key, index in examples.items()}
        return [variants[key] for key in keys]

    def _for_micro_batch(self, index: int) -> Self:
        variant = copy(self)
        variant.graph = self.graph.for_micro_batch(index)
        variant.shard = shard(variant.graph, self.cluster.mesh, self.vocab_multiple).local
        variant._layers = {layer.name: layer for layer in variant.shard.all_layers}
        variant._by_name = {}
        return variant

    def _chunked_layers(self) -> Iterator[str]:
        """Each loss that runs in chunks, and the head that it reads."""
        for loss in self.graph.losses if self.profile.loss_chunks > 1 else ():
            if isinstance(loss_of(loss), BalancingLoss):
                continue
            head = self.graph.producers[loss.inputs[0]]
            is_projection = all(type(node.op) is Linear for node in head.body.nodes)
            if not (isinstance(loss_of(loss), CrossEntropy) and is_projection):
                message = "`chunked` needs a cross-entropy on a linear layer's output. Use `fused`."
                raise ScenarioError(message, "runtime.cross_entropy")
            yield from (head.name, loss.name)

    def alone_s(self, layer: Layer, pp_rank: int) -> tuple[float, float]:
        """Its forward and its backward, with no other layer to hide the host's time."""
        cost = self.of(layer, pp_rank)
        forward_s = cost.forward_s + cost.dispatch_s[0]
        backward_s = cost.input_grad_s + cost.weight_grad_s + sum(cost.dispatch_s[1:])
        return max(forward_s, cost.host_s[0]), max(backward_s, sum(cost.host_s[1:]))

    def _rank_timers(self) -> list[RankTimer]:
        """Ranks with the same device and links share a timer, and so share their cached costs."""
        cluster, known = self.cluster, dict[object, RankTimer]()
        axes, ranks = cluster.mesh.stage_axes, []
        for index, device in enumerate(cluster.devices):
            rings = {axis: cluster.ring(axis, index) for axis in axes}
            fresh = RankTimer(device, rings, self.profile, self.job.runtime)
            ranks.append(known.setdefault((id(device), *rings.values()), fresh))
        return ranks

    def _lower(self, layer: Layer, specs: Mapping[str, Spec]) -> tuple[Lowered, Lowered]:
        """For its time, and for its memory. They differ only under a learned router."""
        body, settings, routing = layer.body, self._settings, self.job.runtime.routing
        if settings.fp8 and not is_quantized(self.shard, layer):
            settings = settings._replace(fp8=None)
        trained = self.shard.gradients_inside(layer)
        busiest, fullest = (under_routing(body, specs, routing, each) for each in (False, True))
        lowered = lower(body, busiest, trained, settings)
        return lowered, lowered if fullest == busiest else lower(body, fullest, trained, settings)

    def _kernel_costs(
        self, layer: Layer, specs: Mapping[str, Spec], timer: RankTimer, non_matmul_s: float
    ) -> _KernelCosts:
        """The part of a layer's cost that the `Memo` keeps, since ZeRO does not change it."""
        graph = self.shard
        device = self.cluster.devices.index(timer.device)
        rings = [timer.rings[axis] for axis in self.cluster.mesh.layer_axes]
        overlaps = self.job.runtime.overlaps("tensor")
        key = (graph, layer.name, self._recompute, overlaps, device, non_matmul_s, *rings)
        if key not in self._memo.kernels:
            lowered, for_memory = self._lower(layer, specs)
            dropped = dropped_nodes(self._recompute, graph, layer, self.profile)
            again = repeats(lowered, dropped, self.profile)
            ops = tuple(timer.op_costs(lowered, again, non_matmul_s))
            memory = footprint(for_memory, dropped)
            if (chunks := self._chunks.get(layer.name, 1)) > 1:
                ops = tuple(op.repeated(chunks) for op in ops)
                memory = memory.of_chunk(saves_inputs=layer not in graph.losses)
            self._memo.kernels[key] = lowered, ops, memory
        return self._memo.kernels[key]

    def _stalls(self, layer: Layer, device: Device, has_backward: bool) -> Iterator[OpCost]:
        """The host is busy in each too, so it cannot run ahead meanwhile."""
        graph = self.shard
        if (
            self.profile.stops_for_loss
            and layer in graph.losses
            and layer.inputs[1] in graph.targets
        ):
            stop_s = (self.profile.overheads.loss_s, 0.0, 0.0)
            yield OpCost("report", "host", stop_s, stop_s)
        if layer.is_block and (third_s := device.tuning.block_s / 3):
            stall_s = (third_s, 2 * third_s * has_backward, 0.0)
            yield OpCost("stall", "host", stall_s, stall_s)

    def _with_zero_buffers(self, memory: LayerMemory, held: ParameterState) -> LayerMemory:
        """ZeRO holds this layer's whole weights and the next one's, and its whole gradient."""
        parts = self.state.parts(held)
        gathered_bytes = 2 * sum(part.weight_bytes for shards, part in parts if shards.weights > 1)
        unscattered_bytes = sum(part.gradient_bytes for each, part in parts if each.gradients > 1)
        return memory._replace(
            forward_peak_bytes=memory.forward_peak_bytes + gathered_bytes,
            backward_rise_bytes=memory.backward_rise_bytes + gathered_bytes + unscattered_bytes,
        )

    def _uncached(self, layer: Layer, timer: RankTimer, non_matmul_s: float) -> LayerCost:
        graph, state = self.shard, self.state
        specs = _specs_of_chunk(graph, layer, self._chunks.get(layer.name, 1))
        lowered, own, memory = self._kernel_costs(layer, specs, timer, non_matmul_s)
        held = state.of(layer.weights)
        ops = [
            *own,
            *timer.zero_costs(state, held, summed(op.times_s for op in own)),
            *self._stalls(layer, timer.device, has_backward=any(op.times_s[1] for op in own)),
        ]
        memory = self._with_zero_buffers(memory, held)
        saved_bytes = memory.inner_bytes
        if self._read_once.issuperset(layer.inputs):
            inputs = zip(layer.body.inputs, memory.saves_inputs, strict=True)
            saved_bytes += sum(specs[name].size_bytes for name, is_kept in inputs if is_kept)

        placeholders = {
            Spec(kernel.shape[1:3], graph.dtype if self._settings.fp8 else kernel.dtype)
            for work in lowered.work.values()
            for kernel in work.weight_grad
            if kernel.kind == "matmul_transposed" and self.profile.placeholder_gradients
        }
        dispatch_s = summed(op.dispatch_s for op in ops)
        forward_s, input_s, weight_s = summed(op.times_s for op in ops)
        return LayerCost(
            forward_s - dispatch_s[0],
            input_s - dispatch_s[1],
            weight_s,
            saved_bytes,
            summed(op.host_s for op in ops),
            memory,
            state.static(held).gradients,
            frozenset(placeholders),
            tuple(ops),
            dispatch_s,
        )


def _specs_of_chunk(graph: Graph, layer: Layer, chunks: int) -> Mapping[str, Spec]:
    """The tensors inside a layer that runs on one of so many slices of its tokens."""
    if chunks == 1:
        return graph.specs_inside(layer)
    inputs = [graph.specs[name] for name in layer.inputs]
    axis = len(inputs[0].shape) - 2  # the last but for the features
    shapes = (
        (*each.shape[:axis], -(-each.shape[axis] // chunks), *each.shape[axis + 1 :])
        for each in inputs
    )
    return layer.body.specs(tuple(map(Spec, shapes, (each.dtype for each in inputs))))
