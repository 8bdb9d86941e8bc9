"""From layers to a stage: what they share in memory, and how far the host runs ahead."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple

from pipesim.cost.layers import LayerCost, LayerCosts
from pipesim.cost.timing import Passes, summed
from pipesim.model.graph import Layer
from pipesim.ops.tensors import Spec


class StageTotal(NamedTuple):
    """For one micro-batch."""

    forward_s: float
    input_grad_s: float
    weight_grad_s: float
    saved_bytes: int
    """What the device holds from the forward pass until the weight gradient."""
    activation_bytes: int
    """What forward allocates and saves: without the stage's input, but with its output."""
    forward_rise_bytes: int
    backward_rise_bytes: int
    """How far each pass rises above what is saved."""
    first_backward_rise_bytes: int
    """The same where the pass also allocates the gradients."""
    placeholders: frozenset[Spec]
    dispatch_s: Passes
    """The experts' traffic, which the times above leave out."""

    @property
    def times_s(self) -> Passes:
        """With no traffic hidden."""
        return summed([self[:3], self.dispatch_s])


def stage_total(
    layer_costs: LayerCosts, layers: Sequence[Layer], sent: set[str], pp_rank: int
) -> StageTotal:
    """`sent` names the results that later stages read."""
    graph = layer_costs.shard
    costs = [layer_costs.of(layer, pp_rank) for layer in layers]
    made = {name for layer in layers for name in layer.outputs}
    sent = sent | (made.intersection(graph.outputs) if not graph.losses else set())
    size_bytes = layer_costs.size_bytes

    saved: set[str] = set()
    added_bytes = []
    for layer, cost in zip(layers, costs, strict=True):
        memory = cost.memory
        names = set(
            compress(layer.inputs + layer.outputs, memory.saves_inputs + memory.saves_outputs)
        )
        names -= saved
        added_bytes.append(memory.inner_bytes + size_bytes(names))
        saved |= names
    saved_bytes = sum(added_bytes)
    activation_bytes = saved_bytes - size_bytes(saved - made) + size_bytes(sent - saved)
    if layer_costs.profile.holds_sent_outputs and graph.losses:
        received = {name for layer in layers for name in layer.inputs} - made
        saved_bytes += size_bytes((sent | received) - saved)

    forward_peak = _forward_peak(layer_costs, layers, costs, saved, sent)
    return StageTotal(
        *_times_s(layer_costs, layers, costs, pp_rank),
        saved_bytes,
        activation_bytes,
        max(0, forward_peak + size_bytes(saved - made) - saved_bytes),
        *_backward_rises(costs, added_bytes),
        frozenset().union(*(cost.placeholders for cost in costs)),
        summed(cost.dispatch_s for cost in costs),
    )


def streaming_s(layer_costs: LayerCosts, layers: Sequence[Layer], pp_rank: int) -> float:
    """How long a device such as an IPU stands still for the host's inputs and outputs."""
    graph, link = layer_costs.shard, layer_costs.cluster.devices[pp_rank].host_link
    if link is None:
        return 0.0
    inputs = {name for layer in layers for name in layer.inputs if name in graph.inputs}
    results = [loss.name for loss in graph.losses] or graph.outputs
    outputs = {name for layer in layers for name in layer.outputs if name in results}
    return sum(
        (link.latency or 0.0) + sum(graph.specs[name].size_bytes for name in names) / link.bandwidth
        for names in (inputs, outputs)
        if names
    )


def _times_s(
    layer_costs: LayerCosts, layers: Sequence[Layer], costs: Sequence[LayerCost], pp_rank: int
) -> Passes:
    """The host queues kernels ahead of the device, which waits wherever it catches up."""
    opening_s = 0.0
    if any(layer.is_block for layer in layers):
        launch_s = layer_costs.ranks[pp_rank].launch_s
        opening_s = launch_s * layer_costs.profile.overheads.opening_launches
    # Nothing runs during the forward's opening, which includes a synchronisation.
    forward = [(cost.host_s[0], cost.forward_s + cost.dispatch_s[0]) for cost in costs]
    forward_s = _queued_s(forward, 0.0)
    # A loss's backward follows at once, so the host starts on it while the device is still busy.
    lead_s = 0.0
    if layers[-1] in layer_costs.graph.losses:
        lead_s = forward_s - sum([host_s for host_s, _ in forward])
    forward_s += opening_s + streaming_s(layer_costs, layers, pp_rank)
    backward = [cost for cost in reversed(costs) if cost.input_grad_s or cost.weight_grad_s]
    start_s = opening_s - lead_s
    inputs = [(cost.host_s[1], cost.input_grad_s + cost.dispatch_s[1]) for cost in backward]
    both = [
        (host_s + cost.host_s[2], device_s + cost.weight_grad_s)
        for (host_s, device_s), cost in zip(inputs, backward, strict=True)
    ]
    input_s = _queued_s(inputs, start_s)
    weight_s = sum([cost.weight_grad_s for cost in backward])
    # Dispatch counted above, since the host runs ahead during it. A total lists it apart.
    return (
        forward_s - sum([cost.dispatch_s[0] for cost in costs]),
        input_s - sum([cost.dispatch_s[1] for cost in backward]),
        max(weight_s, _queued_s(both, start_s) - input_s),
    )


def _queued_s(layers_s: Iterable[tuple[float, float]], host_s: float) -> float:
    """When layers of (host, device) seconds are done, if the host starts on them at `host_s`."""
    device_s = 0.0
    for launching_s, running_s in layers_s:
        host_s += launching_s
        device_s = max(device_s + running_s, host_s)
    return device_s


def _forward_peak(
    layer_costs: LayerCosts,
    layers: Sequence[Layer],
    costs: Sequence[LayerCost],
    saved: set[str],
    sent: set[str],
) -> int:
    """A layer's output lives until its last reader has run, unless it is saved or sent."""
    graph = layer_costs.shard
    last_reader = {name: layer for layer in layers for name in layer.inputs}
    live = {name for name in last_reader if name in graph.inputs} - saved
    live_bytes = peak_bytes = sum(graph.specs[name].size_bytes for name in live)
    for layer, cost in zip(layers, costs, strict=True):
        peak_bytes = max(peak_bytes, live_bytes + cost.memory.forward_peak_bytes)
        live_bytes += cost.memory.inner_bytes + layer_costs.size_bytes(outputs := layer.outputs)
        live.update(outputs)
        for name in layer.inputs:
            if name in live and last_reader[name] is layer and not (name in saved or name in sent):
                live_bytes -= layer_costs.size_bytes([name])
                live.remove(name)
    return peak_bytes


def _backward_rises(costs: Sequence[LayerCost], added_bytes: Sequence[int]) -> tuple[int, int]:
    """In a later backward, and in the first. Each layer frees what it saved as the pass goes by."""
    freed_bytes = gradient_bytes = rise_bytes = first_rise_bytes = 0
    for cost, saved_bytes in zip(reversed(costs), reversed(added_bytes), strict=True):
        here_bytes = cost.memory.backward_rise_bytes - freed_bytes
        rise_bytes = max(rise_bytes, here_bytes)
        first_rise_bytes = max(first_rise_bytes, here_bytes + gradient_bytes)
        freed_bytes += saved_bytes
        gradient_bytes += cost.gradient_bytes
    return rise_bytes, first_rise_bytes
