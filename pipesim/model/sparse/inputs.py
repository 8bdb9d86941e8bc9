"""CSR inputs, and how many non-zeros each micro-batch brings."""

import zlib
from dataclasses import dataclass, replace

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.model.graph import Graph
from pipesim.model.inputs import Indices, Input
from pipesim.model.sparse.files import read_libsvm, read_named, read_npz
from pipesim.model.sparse.sparsity import DISTRIBUTIONS, Bags, Pattern
from pipesim.ops.tensor_files import TensorFile
from pipesim.ops.tensors import Array, Csr, Spec, map_values
from pipesim.scenario import Scenario
from pipesim.scenario import layers as written

_DATA_KEY = "batch.data"
_MOST_SAMPLES = 2**26


@dataclass(frozen=True, eq=False)
class SparseInput(Input):
    """Each step draws new places and values, into rows of the same lengths."""

    pattern: Pattern | None
    """None where the rows are given."""
    lengths_seed: tuple[int, int]
    high: int | None = None
    """If set, the values are indices below it."""
    labels: Array | None = None

    def lengths(self, samples: int) -> Array:
        if self.pattern is None:
            return np.resize(np.diff(self.given.indptr), samples)
        generator = np.random.default_rng(self.lengths_seed)
        return self.pattern.lengths(generator, samples, self.spec.shape[1])

    def draw(self, generator: np.random.Generator, samples: int) -> Csr:
        if self.pattern is None:
            return self.given[np.arange(samples) % self.given.shape[0]]
        matrix = self.pattern.matrix(generator, self.lengths(samples), self.spec.shape[1])
        if high := self.high:
            return map_values(matrix, lambda each: generator.integers(high, size=len(each)))
        return matrix


def drawn(
    scenario: Scenario, name: str, width: int, pattern: Pattern, high: int | None = None
) -> SparseInput:
    """Random rows, unless the scenario has `batch.data`."""
    source = replace(_blank(scenario, name, width, "int32" if high else None), high=high)
    if not (path := scenario.batch.data):
        return replace(source, pattern=pattern)
    given = read_named(TensorFile(path, _DATA_KEY), name, width, _DATA_KEY)
    if high:
        if len(strays := given.data[~np.isin(given.data, np.arange(high))]):
            message = f"{name}.data in {path} holds {strays[0]:g}, but gathered weights need"
            raise ScenarioError(f"{message} indices from 0 to {high - 1}.", _DATA_KEY)
        given = map_values(given, lambda places: places.astype(np.int32))
    return _with_rows(scenario, source, given, f"{name!r} in {path}", _DATA_KEY)


def declared(scenario: Scenario, name: str, entry: written.InputEntry) -> SparseInput:
    """A sparse entry of `model.inputs`."""
    (width,), key = entry.shape, f"model.inputs.{name}.file"
    if entry.density:
        return drawn(
            scenario, name, width, DISTRIBUTIONS[entry.distribution or "uniform"](entry.density)
        )
    if entry.lookups:
        return drawn(scenario, name, width, Bags(*entry.lookups))
    assert entry.file
    if {name, f"{name}.indptr"} & _names_in_data(scenario):
        raise ScenarioError(f"`batch.data` has {name!r} too. Keep one of them.", key)
    if entry.file.suffix.lower() == ".npz":
        given, labels = read_npz(entry.file, width, key), None
    else:
        given, labels = read_libsvm(entry.file, width, int(entry.first_index != 0), key)
    source = replace(_blank(scenario, name, width), labels=labels)
    return _with_rows(scenario, source, given, str(entry.file), key)


def counted(graph: Graph, scenario: Scenario) -> Graph:
    """The graph with each micro-batch's non-zeros, on the replica that has the most.

    The graph's own shapes are those of each input's fullest micro-batch.
    """
    sources = {name: each for name, each in graph.inputs.items() if isinstance(each, SparseInput)}
    if not sources:
        return graph
    lengths = np.array([source.lengths(_samples(scenario)) for source in sources.values()])
    replicas = scenario.parallel.data or 1
    counts = np.add.reduceat(lengths, scenario.batch.starts(replicas), axis=1)
    counts = counts.reshape(len(sources), replicas, -1)
    counts = counts[:, counts.sum(axis=(0, 2)).argmax()]

    def specs(nonzeros: Array) -> dict[str, Spec]:
        pairs = zip(sources.items(), nonzeros.tolist(), strict=True)
        return {name: replace(source.spec, nonzeros=count) for (name, source), count in pairs}

    fullest = {
        name: replace(sources[name], spec=each) for name, each in specs(counts.max(1)).items()
    }
    return replace(graph.with_inputs(fullest), uneven_inputs=tuple(map(specs, counts.T)))


def labelled(graph: Graph, scenario: Scenario) -> Graph:
    """The labels of a LIBSVM file become the targets, unless `batch.data` has those."""
    name = graph.losses[0].inputs[1]
    target = graph.inputs[name]
    for source_name, source in graph.inputs.items():
        labels = source.labels if isinstance(source, SparseInput) else None
        if labels is None or name in _names_in_data(scenario):
            continue
        if not isinstance(target, Indices):
            labels = labels[:, None]
        elif np.isin(labels, (-1, 1)).all():
            labels = (labels > 0).astype(np.int64)
        elif np.isfinite(labels).all() and np.array_equal(labels, labels.round()):
            labels = labels.astype(np.int64)
        try:
            return graph.with_inputs({name: replace(target, given=target.check(labels))})
        except ValueError as error:
            message = f"its column of labels {error}. Match the last layer and the loss to it."
            raise ScenarioError(message, f"model.inputs.{source_name}.file") from None
    return graph


def _blank(scenario: Scenario, name: str, width: int, dtype: str | None = None) -> SparseInput:
    shape = (scenario.batch.micro_batch_size, width)
    spec = Spec(shape, dtype or scenario.model.dtype or "fp32", nonzeros=0)
    return SparseInput(spec, None, (scenario.seed, zlib.crc32(f"{name} lengths".encode())))


def _with_rows(
    scenario: Scenario, source: SparseInput, given: Csr, place: str, key: str
) -> SparseInput:
    if given.shape[0] < (samples := _samples(scenario)):
        message = f"{place} has {given.shape[0]} rows, but a step takes {samples}. Add rows."
        raise ScenarioError(message, key)
    return replace(source, given=given)


def _names_in_data(scenario: Scenario) -> set[str]:
    return set(TensorFile(scenario.batch.data, _DATA_KEY).names) if scenario.batch.data else set()


def _samples(scenario: Scenario) -> int:
    """A graph that is built only for its structure has one replica and one micro-batch."""
    replicas = scenario.parallel.data or 1
    samples = scenario.batch.replica_size(replicas) * replicas
    if samples > _MOST_SAMPLES:
        message = f"a step of {samples:,} sparse samples is past the limit of {_MOST_SAMPLES:,}."
        raise ScenarioError(f"{message} Use a smaller batch.", "batch")
    return samples
