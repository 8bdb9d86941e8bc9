"""The scheduler's batches, moved through the stages. The sampled tokens go back to stage 0.

Stage 0 runs as far ahead as the scheduler let it, and the others as late as they can. That is the
worst case of each race, which a long run meets whatever the speeds.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from pipesim.model.transformer import TOKENS
from pipesim.numerics.actions import MissingTensorError
from pipesim.numerics.device import Blueprint, loaded_devices
from pipesim.numerics.generation.attention import CachingExecutor
from pipesim.numerics.generation.paging import PagedBatch, PagedCache
from pipesim.numerics.hooks import Address, Hooks
from pipesim.numerics.passes import Executor, RankTensors, Tensors
from pipesim.ops.base import Context, Crop
from pipesim.ops.tensors import Array
from pipesim.progress import Progress


class GenerationRun:
    def __init__(
        self,
        blueprint: Blueprint,
        initial: Mapping[str, Array],
        prompts: Sequence[Array],
        batches: Sequence[PagedBatch],
    ):
        self.blueprint, self._partition, self._batches = blueprint, blueprint.partition, batches
        self.devices = loaded_devices(blueprint, initial)
        """By stage, and then by rank within it."""
        runtime = blueprint.job.runtime
        self._reuses_buffers = runtime.send_buffer == "freed" and runtime.overlaps("pipeline")
        if runtime.tie_init == "broadcast":
            self._share_ties()
        slots = max(batch.cache_slots for batch in batches)
        self.caches = [[PagedCache(slots) for _ in own] for own in self.devices]
        self.texts: list[list[int]] = [prompt.tolist() for prompt in prompts]
        """Stage 0's: each request's prompt, and the tokens that have come back for it."""

    def _share_ties(self) -> None:
        for weight, _, (owner, *holders) in self._partition.ties:
            for holder in holders:
                for device, source in zip(self.devices[holder], self.devices[owner], strict=True):
                    device.weights[weight] = source.weights[weight]

    def go(self, hooks: Hooks, context: Context, progress: Progress) -> None:
        self._hooks, self._context = hooks, context
        returned = 0
        for index in range(total := len(self._batches)):
            progress("generating", index, total)
            while returned < self._batches[index].returned:
                self._finish(returned)
                returned += 1
            self._forward(0, index)
        for index in range(returned, total):
            self._finish(index)

    def _finish(self, index: int) -> None:
        for stage in range(1, len(self.devices)):
            self._forward(stage, index)

    def _forward(self, stage: int, index: int) -> None:
        batch, devices, partition = self._batches[index], self.devices[stage], self._partition
        tensors: RankTensors = {
            name: [device.weights[name] for device in devices]
            for name in partition.weights_of[stage]
        }
        if stage == 0:
            tensors[TOKENS] = [self._token_ids(batch)] * len(devices)
        for edge in partition.edges:
            if edge.target == stage:
                tensors |= self._receive(Address(edge.source, stage, False, index))
        leaving = self._compute(stage, batch, tensors)
        for device in devices:
            own = {name: tensors[name][device.rank] for name in leaving}
            self._hooks.computed(device.place(stage, index), device.weights, own)
        for edge in partition.edges:
            if edge.source == stage:
                payload = {name: tensors[name] for name in edge.tensors}
                self._send(Address(stage, edge.target, False, index), payload)

    def _compute(self, stage: int, batch: PagedBatch, tensors: RankTensors) -> list[str]:
        """Gives the names of the tensors that leave the stage."""
        blueprint, positions = self.blueprint, batch.positions
        crops = (Crop(1, int(positions.max()) + 1, positions),)
        contexts = [
            self._context._replace(coordinate=device.coordinate, crops=crops)
            for device in self.devices[stage]
        ]
        executor = CachingExecutor(Executor(blueprint.mesh, contexts), batch, self.caches[stage])
        head = blueprint.sharded.local.outputs[0]
        leaving = [
            n for edge in self._partition.edges if edge.source == stage for n in edge.tensors
        ]
        for layer in self._partition.stages[stage].layers:
            if layer.name != head:
                executor.layer(layer, tensors)
            elif batch.sampling:  # only the tokens that sample go through the head
                (source,) = layer.inputs
                tensors[source] = [x[:, batch.sampled_rows] for x in tensors[source]]
                executor.layer(layer, tensors)
                self._sample(batch, blueprint.layout(head).full(tensors[head])[0][0])
                leaving.append(head)
        return leaving

    def _token_ids(self, batch: PagedBatch) -> Array:
        ids = [
            x for each in batch.segments for x in self.texts[each.request][each.start : each.end]
        ]
        if len(ids) < len(batch.positions):
            raise MissingTensorError("a sampled token", 0)
        return np.array([ids])

    def _sample(self, batch: PagedBatch, logits: Array) -> None:
        for segment, token in zip(batch.sampling, logits.argmax(axis=-1).tolist(), strict=True):
            self.texts[segment.request][segment.end :] = [token]

    def _send(self, address: Address, payload: RankTensors) -> None:
        for device, receiver in zip(
            self.devices[address.source], self.devices[address.target], strict=True
        ):
            own = {name: parts[device.rank] for name, parts in payload.items()}
            self._hooks.sent(device.place(address.source, address.micro_batch), address, own)
            if self._reuses_buffers:
                for earlier, waiting in receiver.mailbox.items():
                    if earlier.source == address.source:
                        receiver.mailbox[earlier] = _overwritten(waiting, own)
            receiver.mailbox[address] = own

    def _receive(self, address: Address) -> RankTensors:
        payloads = []
        for device in self.devices[address.target]:
            payloads.append(own := device.mailbox.pop(address))
            self._hooks.received(device.place(address.target, address.micro_batch), address, own)
        return {name: [own[name] for own in payloads] for name in payloads[0]}


def _overwritten(waiting: Tensors, newer: Tensors) -> Tensors:
    """A stage writes each batch to the start of one buffer, from which a send may yet read."""
    return {
        name: np.concatenate([newer[name][:, : old.shape[1]], old[:, newer[name].shape[1] :]], 1)
        for name, old in waiting.items()
    }
