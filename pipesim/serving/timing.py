"""A batch's time on each stage, from the kernel model, quickly enough to ask for every batch.

A layer is timed at a few sizes, and read off between them. Attention is linear in the scores that a
chunk computes and in the keys that the decodes read, so it is timed once, as a rate.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial

from pipesim.cost.layers import LayerCosts
from pipesim.formats import QUANTIZED_BYTES
from pipesim.frameworks.serving_engine import HostLoop
from pipesim.hardware.device import Device
from pipesim.hardware.kernels import TENSOR_KINDS, kernel_s, throttled
from pipesim.ops.base import Kernel
from pipesim.serving.constants import ServingConstants
from pipesim.serving.kernels import LayerKernels
from pipesim.serving.pipeline import Leg
from pipesim.serving.scheduler import BatchSlot

_SIZES = (1, 4, 8, 16, 32, 64, 128, 192, 256, 384, *(2**n for n in range(9, 33)))
_MANY_KEYS = 2**30
_FOR_EVER = 2**62

Layers = Mapping[LayerKernels, float]
"""How many of each a stage has. One that `variation` slows counts as more than one."""


def interpolated(function: Callable[[int], float]) -> Callable[[int], float]:
    at = cache(function)

    def between(size: int) -> float:
        index = bisect_left(_SIZES, size)
        if (above := _SIZES[index]) == size:
            return at(size)
        below = _SIZES[index - 1]
        return at(below) + (at(above) - at(below)) * (size - below) / (above - below)

    return between


class KernelTimer:
    """The kernel model of one kind of rank, as an engine's kernels meet it."""

    def __init__(self, costs: LayerCosts, rank: int, constants: ServingConstants):
        device, ring = costs.ranks[rank].device, costs.ranks[rank].rings["tp"]
        start_s = device.tuning.kernel_s * constants.start_share
        self.launch_s = constants.launch_s if device.tuning.launch_s else 0.0  # 0 if compiled
        self._device = device.tuned({"kernel_s": start_s})
        self._of_weights = self._at_speeds(constants.weight_speed, constants.matmul_speed)
        self._of_quantized = self._at_speeds(
            constants.weight_speed * constants.quantized_streaming,
            constants.matmul_speed * constants.quantized_speed,
        )
        self._of_cache = self._at_speeds(constants.cache_speed, 1.0)
        share = constants.reduce_start_share if ring.nodes == 1 else 1.0
        self.ring = ring._replace(latency_s=ring.latency_s * share, ramp_s=ring.ramp_s * share**2)
        self.tokens_s = cache(lambda layer: interpolated(partial(self._tokens_s, layer)))
        """For a layer, the function from a number of tokens to its time."""
        self.score_s = cache(self._score_s)

    def _at_speeds(self, memory_speed: float, matmul_speed: float) -> Device:
        """A whole model passes through the chip's cache between two reads of the same bytes."""
        own = self._device.tuning
        tuning = {
            "memory_efficiency": min(own.memory_efficiency * memory_speed, 1.0),
            "matmul_efficiency": min(own.matmul_efficiency * matmul_speed, 1.0),
        }
        return self._device.tuned(tuning).model_copy(update={"cache": 0})

    def each_s(self, kernels: Sequence[Kernel]) -> list[float]:
        """Only the time in which tensor cores compute draws the power that lowers the clock."""
        times_s, hot_s = [], []
        for kernel in kernels:
            if kernel.axis:
                times_s.append(self.ring.time_s(kernel.kind, kernel.moved_bytes))
                hot_s.append(0.0)
            elif kernel.kind in TENSOR_KINDS:
                device = self._of_quantized if kernel.dtype in QUANTIZED_BYTES else self._of_weights
                rate = device.peak_flops(kernel.dtype) * device.tuning.matmul_efficiency
                hot_s.append(kernel.flops / rate)
                times_s.append(kernel_s(kernel, device))
            else:
                times_s.append(kernel_s(kernel, self._device))
                hot_s.append(0.0)
        lost = throttled(sum(hot_s) / (sum(times_s) or 1), self._device) - 1
        return [time + hot * lost for time, hot in zip(times_s, hot_s, strict=True)]

    def key_s(self, layer: LayerKernels) -> float:
        return kernel_s(layer.for_keys(_MANY_KEYS), self._of_cache) / _MANY_KEYS

    def _tokens_s(self, layer: LayerKernels, tokens: int) -> float:
        return sum(self.each_s([kernel for *_, kernel in layer.for_tokens(tokens)]))

    def _score_s(self, layer: LayerKernels, length: int) -> float:
        """For each score of one head, in prompts of about this length that fill a batch."""
        assert layer.attention
        count = max(1, 2048 // length)
        scores = count * layer.attention.causal_scores(length)
        return self.each_s([layer.for_prompts(count, length)])[0] / scores


class StageParts:
    """The parts of one stage's time."""

    def __init__(self, layers: Layers, timer: KernelTimer):
        self.layers, self.timer = layers, timer
        self._attending = {layer: count for layer, count in layers.items() if layer.attention}
        keys_s = {layer: count * timer.key_s(layer) for layer, count in self._attending.items()}
        self.key_s = sum(time_s for layer, time_s in keys_s.items() if not layer.window)
        self.local_key_s = sum(time_s for layer, time_s in keys_s.items() if layer.window)
        """To read one key, in all the layers without a window and in all those with one."""
        self.launches_s = timer.launch_s * sum(
            count * len(layer.for_tokens(1)) for layer, count in layers.items()
        )

    def tokens_s(self, tokens: int) -> float:
        tokens_s = self.timer.tokens_s
        return sum([count * tokens_s(layer)(tokens) for layer, count in self.layers.items()])

    def chunk_s(self, start: int, count: int) -> float:
        end, total_s = start + count, 0.0
        length = _SIZES[bisect_left(_SIZES, max(end, 64))]
        for layer, layers in self._attending.items():
            assert layer.attention
            scores = layer.attention.causal_scores(end) - layer.attention.causal_scores(start)
            total_s += layers * scores * self.timer.score_s(layer, length)
        return total_s


class HostTimes:
    """What the engine's own loop adds to each stage."""

    def __init__(self, loop: HostLoop, constants: ServingConstants, stages: int):
        is_hidden = loop.overlap == "last stage" or (loop.overlap != "never" and stages == 1)
        self.shares = [float(loop.on_every_stage)] * (stages - 1)
        """By stage, how much of a turn its device waits for."""
        self.shares.append(constants.exposed_share if is_hidden else 1.0)
        # A stage with its own loop makes ready while the batch is still on the stage before.
        self._early_shares = [each * loop.on_every_stage for each in self.shares[1:]] + [0.0]
        # During one trip of a request, the loop takes a turn for each stage, and scans it in all.
        scans = loop.scans_all_requests * (stages - 1)
        self._step_s = constants.step_s
        self._request_s = constants.request_s * (1 + scans * constants.scan_share)

    def turn_s(self, requests: int) -> float:
        return self._step_s + requests * self._request_s

    def trip_s(self, requests: int) -> float:
        """What it adds to the trip of a batch that finds every stage free."""
        return self.turn_s(requests) * (sum(self.shares) - sum(self._early_shares))

    def added_to(self, legs: list[Leg], requests: int) -> list[Leg]:
        turn_s, shares, early = self.turn_s(requests), self.shares, self._early_shares
        return [
            (stage, own_s + turn_s * shares[stage], slope_s, hop_s - turn_s * early[stage])
            for stage, own_s, slope_s, hop_s in legs
        ]


class BatchTimes:
    """All the stages together, with the head, the sampling, the transfers and the host's work."""

    def __init__(
        self,
        costs: LayerCosts,
        layers: Iterable[Layers],
        head: tuple[LayerKernels, float],
        constants: Sequence[ServingConstants],
    ):
        """`layers` and `constants` are by stage. `head` is the layer and how many it counts as."""
        job, timers = costs.job, dict[object, KernelTimer]()
        self.stages = []
        for rank, own in enumerate(layers):
            if costs.ranks[rank] not in timers:
                timers[costs.ranks[rank]] = KernelTimer(costs, rank, constants[rank])
            self.stages.append(StageParts(own, timers[costs.ranks[rank]]))
        self.head, self.heads = head
        self.host = HostTimes(job.engine.host_loop, constants[-1], len(self.stages))
        self.frontend_s = constants[-1].frontend_s
        self._has_graphs = job.runtime.cuda_graphs or not job.runtime.states("cuda_graphs")
        self._graph_tokens = job.engine.graph_tokens * self._has_graphs
        self._overlaps = job.runtime.overlaps("pipeline")
        self._channels = [costs.cluster.between(s, s + 1) for s in range(len(self.stages) - 1)]
        last = len(self._channels)
        self._back_s = costs.cluster.between(last, 0).latency_s if last else 0.0
        hidden = costs.shard.specs[self.head.layer.inputs[0]]
        self._token_bytes = 2 * hidden.size_bytes / hidden.rows  # the residual travels apart
        self.head_s = cache(interpolated(self._head_s))
        self._by_tokens = cache(self._for_tokens)
        self._by_chunk = cache(lambda *chunk: [each.chunk_s(*chunk) for each in self.stages])

    @property
    def lone_trip_s(self) -> float:
        """Of one token with an empty cache."""
        stages_s = sum(own_s + hop_s for _, own_s, _, _, hop_s in self._by_tokens(1))
        return stages_s + self.head_s(1) + self.host.trip_s(1)

    def legs(self, slot: BatchSlot) -> tuple[list[Leg], int]:
        """Of the slot's batch, and for how many further steps they hold."""
        decodes, widening = slot.decodes, slot.widening
        # The slot's sums are already those of its next step.
        keys, local = (slot.keys - decodes, slot.local_keys - widening) if decodes else (0, 0)
        legs = []
        for stage, own_s, key_s, local_s, hop_s in self._by_tokens(slot.tokens):
            reading_s, slope_s = (
                key_s * keys + local_s * local,
                key_s * decodes + local_s * widening,
            )
            legs.append((stage, own_s + reading_s, slope_s, hop_s))
        repeats = _FOR_EVER
        if slot.chunks or not self._has_graphs:
            repeats = self._add_prompts_and_launches(legs, slot)
        stage, own_s, slope_s, hop_s = legs[-1]
        legs[-1] = stage, own_s + (slot.samples and self.head_s(slot.samples)), slope_s, hop_s
        return self.host.added_to(legs, decodes + len(slot.chunks)), repeats

    def _add_prompts_and_launches(self, legs: list[Leg], slot: BatchSlot) -> int:
        """Adds the prompts. With no CUDA graph, a stage is no faster than its host's launches.
        Returns for how many further steps the legs hold."""
        chunks_s = [self._by_chunk(start, count) for _, start, count in slot.chunks]
        repeats = _FOR_EVER
        is_captured = slot.tokens <= self._graph_tokens
        for stage, own_s, slope_s, hop_s in legs:
            own_s += sum([each[stage] for each in chunks_s])
            if not is_captured and own_s < (launches_s := self.stages[stage].launches_s):
                repeats = min(repeats, int((launches_s - own_s) / slope_s) if slope_s else repeats)
                own_s, slope_s = launches_s, 0.0
            legs[stage] = stage, own_s, slope_s, hop_s
        return repeats

    def _head_s(self, rows: int) -> float:
        kernels = [kernel for *_, kernel in self.head.for_tokens(rows)]
        return self.heads * sum(
            self.stages[-1].timer.each_s(kernels + self.head.for_sampling(rows))
        )

    def transfer_s(self, stage: int, tokens: int) -> tuple[float, float]:
        """To the next stage: the time on the link, and the delay after it. Each tensor rank sends a
        slice, and the receivers gather them."""
        if stage == len(self._channels):
            return 0.0, self._back_s
        channel, ring = self._channels[stage], self.stages[stage + 1].timer.ring
        size_bytes = tokens * self._token_bytes
        delay_s = channel.latency_s + ring.time_s("all_gather", size_bytes)
        return size_bytes / ring.members / channel.bandwidth, delay_s

    def _for_tokens(self, tokens: int) -> list[tuple[int, float, float, float, float]]:
        """Legs with no cache, head or host, and with the time for each key in place of a slope."""
        rows, receive_s = [], 0.0
        for index, stage in enumerate(self.stages):
            compute_s, (wire_s, delay_s) = stage.tokens_s(tokens), self.transfer_s(index, tokens)
            if self._overlaps:  # the link holds the stage up only if it is the slower of the two
                own_s, hop_s = max(compute_s, wire_s), delay_s + min(compute_s, wire_s)
            else:  # it holds up both ends, at the same time
                own_s, hop_s = receive_s + compute_s + wire_s, delay_s - wire_s
            rows.append((index, own_s, stage.key_s, stage.local_key_s, hop_s))
            receive_s = wire_s
        return rows
