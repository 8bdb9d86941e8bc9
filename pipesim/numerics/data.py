"""What the host gives a run: initial weights and each step's samples, from files or the seed."""

import zlib
from typing import Any

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.job import Job
from pipesim.model.graph import Graph
from pipesim.model.inputs import Indices
from pipesim.numerics.data_files import read_rows
from pipesim.ops.losses import IGNORED_TARGET
from pipesim.ops.ring_attention import own_tokens
from pipesim.ops.tensors import Array, map_values

Batch = dict[str, Any]
"""By input name, with the samples on axis 0."""


def stream(seed: int, name: str, *indices: int) -> np.random.Generator:
    """Random numbers for one named thing, whatever else is drawn and in whatever order."""
    return np.random.default_rng([seed, zlib.crc32(name.encode()), *indices])


def initial_value(
    graph: Graph, name: str, seed: int, precision: np.dtype[Any], copy: int = 0
) -> Array:
    """`copy` is 0 for the weight's owner. A holder that draws its own values gives its rank."""
    weight = graph.weights[name]
    value = graph.stored(name) if graph.stored and not copy else None
    if value is None:
        value = weight.initialize(stream(seed, name, copy), weight.spec.shape)
    return np.ascontiguousarray(value, precision if weight.spec.is_float else None)


def initial_weights(graph: Graph, seed: int, precision: np.dtype[Any]) -> dict[str, Array]:
    return {name: initial_value(graph, name, seed, precision) for name in graph.weights}


class Feed:
    """The data loader: the user's rows in turn where there are some, and else random ones."""

    def __init__(self, job: Job, graph: Graph, precision: np.dtype[Any]):
        self._seed, self._graph, self._precision = job.seed, graph, precision
        self.samples = job.global_batch_size
        self._job, self._starts = job, job.batch.starts(job.replicas)
        self._padding = job.batch.padding
        inputs = graph.inputs.items()
        self._maskable = [n for n, each in inputs if isinstance(each, Indices) and each.is_target]
        if self._padding and not self._maskable:
            message = "masks class targets, so it needs `training` with a cross_entropy loss."
            raise ScenarioError(f"{message} Remove it.", "batch.padding")
        self._given = {name: each.given for name, each in inputs if each.given is not None}
        if job.batch.data:
            self._given |= read_rows(job.batch.data, graph, self.samples, self._given)

    def batch(self, step: int) -> Batch:
        """The whole batch of one step: replica after replica, micro-batch after micro-batch."""
        wanted = step * self.samples + np.arange(self.samples)
        batch = {}
        for name in self._graph.inputs:
            if (given := self._given.get(name)) is not None:
                batch[name] = self._cast(name, given[wanted % given.shape[0]])
            else:
                batch[name] = self.draw(name, step)
        for name in self._maskable if self._padding else ():
            batch[name] = self._padded(batch[name], stream(self._seed, "padding", step))
        return batch

    def is_uneven(self, batch: Batch) -> bool:
        """Whether the micro-batches of this step differ in their counts of targets."""
        if not self._maskable:
            return self._job.has_short_micro_batch
        return any(self._counts_differ(batch[name]) for name in self._maskable)

    def has_uneven_shards(self, batch: Batch) -> bool:
        """Whether the context shards of some micro-batch differ in their counts of targets."""
        return any(self._shards_differ(batch[name]) for name in self._maskable)

    @property
    def is_ever_uneven(self) -> bool:
        """`is_uneven` in any step of a long run, which meets all data and any random padding."""
        return self._job.has_short_micro_batch or self.is_ever_masked_unevenly

    @property
    def is_ever_masked_unevenly(self) -> bool:
        if self._padding:
            return len(self._starts) > 1
        return any(map(self._counts_differ, self._given_targets))

    @property
    def ever_has_uneven_shards(self) -> bool:
        if self._padding:
            return self._job.parallel.context > 1
        return any(map(self._shards_differ, self._given_targets))

    @property
    def is_all_masked(self) -> bool:
        """Whether the user's data has targets, none of which counts."""
        given = self._given_targets
        return bool(given) and all((each == IGNORED_TARGET).all() for each in given)

    @property
    def _given_targets(self) -> list[Array]:
        return [self._given[name] for name in self._maskable if name in self._given]

    def _counts_differ(self, targets: Array) -> bool:
        return bool(np.ptp(self._counts(targets), axis=1).any())

    def _shards_differ(self, targets: Array) -> bool:
        if (ranks := self._job.parallel.context) == 1:
            return False
        shards = (own_tokens(targets.shape[1], ranks, rank).indices for rank in range(ranks))
        return bool(np.ptp([self._counts(targets[:, own]) for own in shards], axis=0).any())

    def _counts(self, targets: Array) -> Array:
        """[step, micro-batch], for the steps that it takes to go through these rows once."""
        by_row = np.count_nonzero(targets.reshape(len(targets), -1) != IGNORED_TARGET, axis=1)
        steps = -(-len(by_row) // self.samples)
        return np.add.reduceat(np.resize(by_row, (steps, self.samples)), self._starts, axis=1)

    def draw(self, name: str, *indices: int) -> Any:
        """A step's worth of random rows for one input."""
        rows = self._graph.inputs[name].draw(stream(self._seed, name, *indices), self.samples)
        return self._cast(name, rows)

    def _cast(self, name: str, rows: Any) -> Any:
        if not self._graph.inputs[name].spec.is_float:
            return rows
        return map_values(rows, lambda values: values.astype(self._precision, copy=False))

    def _padded(self, targets: Array, generator: np.random.Generator) -> Array:
        """Each row loses its tail. The shares lost spread as widely as their mean allows."""
        rows = targets.reshape(len(targets), -1)
        reach = min(self._padding, 1 - self._padding)
        shares = generator.uniform(self._padding - reach, self._padding + reach, (len(rows), 1))
        lost = np.floor(shares * rows.shape[1] + generator.random(shares.shape))
        is_lost = np.arange(rows.shape[1])[::-1] < lost
        return np.where(is_lost, IGNORED_TARGET, rows).reshape(targets.shape)
