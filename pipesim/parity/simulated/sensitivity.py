"""The sensitivity check: a match proves nothing if the reference ignores its inputs or weights."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from pipesim.model.graph import Graph
from pipesim.model.lora import is_adapter
from pipesim.numerics.data import Batch, Feed
from pipesim.numerics.gradients import norm
from pipesim.numerics.passes import Tensors, run_layer
from pipesim.numerics.reference import ReferencePass
from pipesim.ops.base import Context
from pipesim.ops.tensors import Array, is_csr, stored_values
from pipesim.parity.diagnosis.measures import relative_error
from pipesim.parity.simulated.footprint import tables
from pipesim.parity.simulated.slopes import Slopes
from pipesim.simulation.setup import Setup

_PROBE_STREAM = (0, 1)
"""No step draws from it."""


def not_finite(reference: ReferencePass, step: int) -> str | None:
    tensors: dict[str, Any] = dict(reference.outputs)
    tensors |= {f"gradient of {name}": each for name, each in reference.gradients.items()}
    for name, tensor in tensors.items():
        if not np.isfinite(norm(tensor)):
            advice = "Lower `training.lr`." if step else "Check the weights and the data."
            return f"In step {step} the reference's {name} is not finite. {advice}"
    return None


def why_vacuous(
    setup: Setup,
    weights: Mapping[str, Array],
    feed: Feed,
    batch: Batch,
    reference: ReferencePass,
    tolerance: float,
) -> str | None:
    """Why a match with the reference would prove nothing. None if a fault could have shown."""
    job, graph = setup.job, setup.graph
    assert graph
    size = job.batch.micro_batch_size
    prober = _Prober(graph, weights, batch, Context(job.trains, job.seed), tolerance)
    most = size if graph.traced else feed.samples  # a trace takes one batch size
    constant = _constant_output(graph, reference)
    for probe in _probes(graph, weights, feed, batch, reference):
        if not (graph.traced or job.model.onnx) and prober.surely_lives(probe, size):
            continue
        # One micro-batch is nearly always enough to see a response.
        if prober.dies_in(probe, size) and (layer := prober.dies_in(probe, most)):
            found = constant or "The reference's output"
            return (
                f"{found} does not respond to {probe.subject}: the signal dies in layer {layer!r}, "
                "so a fault before it would not show in the output."
            )
    if constant:
        return f"{constant} cannot tell a right run from a wrong one."
    if graph.losses and not any(norm(each) for each in reference.gradients.values()):
        return "Every gradient of the reference is zero. Are all the targets masked out?"
    if feed.samples > size and _all_alike([batch[name] for name in _read_inputs(graph)], size):
        return "All micro-batches are the same, so mixing them up would not show. Vary the data."
    return None


def _constant_output(graph: Graph, reference: ReferencePass) -> str | None:
    outputs = [reference.outputs[name] for name in graph.outputs]
    if not all(each.min() == each.max() and (each.size > 1 or not each.any()) for each in outputs):
        return None
    return f"The reference's output is {'constant' if outputs[0].any() else 'all zero'}, and"


def _read_inputs(graph: Graph) -> list[str]:
    read = {name for layer in graph.layers for name in layer.inputs}
    return [name for name in graph.inputs if name in read]


def _all_alike(inputs: list[Any], size: int) -> bool:
    return all(
        _are_equal(rows[:size], rows[first : first + size])
        for rows in inputs
        for first in range(size, rows.shape[0], size)
    )


def _are_equal(a: Any, b: Any) -> bool:
    if is_csr(a):
        return all(
            np.array_equal(getattr(a, k), getattr(b, k)) for k in ("indptr", "indices", "data")
        )
    return np.array_equal(a, b)


class _Probe(NamedTuple):
    subject: str
    name: str
    value: Any
    """To take the place of that input or weight."""


def _probes(
    graph: Graph, weights: Mapping[str, Array], feed: Feed, batch: Batch, reference: ReferencePass
) -> Iterator[_Probe]:
    """Each input is drawn anew, and each table and tied matrix is cleared."""
    for name in _read_inputs(graph):
        if not _are_equal(other := feed.draw(name, *_PROBE_STREAM), batch[name]):
            yield _Probe(f"the input {name!r}", name, other)
    matrices = [
        name
        for name, value in weights.items()
        if value.ndim > 1 and min(value.shape[:2]) > 1 and value.dtype.kind in "fu"
        if not is_adapter(name)  # an adapter starts with no effect, by design
    ]
    chosen = {*tables(graph), *(name for name in matrices if len(graph.users[name]) > 1)}
    for name in [name for name in weights if name in chosen] or matrices[:1]:
        gradient = reference.gradients.get(name)
        if (gradient is None or not norm(gradient)) and weights[name].any():
            yield _Probe(
                f"the weight {name!r}", name, np.zeros(weights[name].shape, weights[name].dtype)
            )


class _Prober:
    def __init__(
        self,
        graph: Graph,
        weights: Mapping[str, Array],
        batch: Batch,
        context: Context,
        tolerance: float,
    ):
        self._graph, self._weights, self._batch = graph, weights, batch
        self._context, self._tolerance = context, tolerance
        self._results = {*graph.outputs, *(loss.inputs[0] for loss in graph.losses)}
        self._usual: dict[int, Tensors] = {}
        self._slopes: Slopes | None = None

    def surely_lives(self, probe: _Probe, samples: int) -> bool:
        """Whether the slopes alone show a response, which saves running the model again."""
        if self._slopes is None:
            usual = self._unprobed(samples)
            self._slopes = Slopes(self._graph, usual, self._results, self._context)
        return self._slopes.show_response(probe.name, self._value(probe, samples), self._tolerance)

    def _value(self, probe: _Probe, samples: int) -> Any:
        return probe.value[:samples] if probe.name in self._batch else probe.value

    def _unprobed(self, samples: int) -> Tensors:
        if samples not in self._usual:
            inputs = {name: rows[:samples] for name, rows in self._batch.items()}
            self._usual[samples] = self._run(
                {**self._weights, **inputs}, set(inputs) | set(self._weights)
            )
        return self._usual[samples]

    def dies_in(self, probe: _Probe, samples: int) -> str | None:
        """The last layer that the change reaches, unless it moves an output."""
        usual = self._unprobed(samples)
        probed = self._run(usual | {probe.name: self._value(probe, samples)}, {probe.name})
        moved = {probe.name}
        last_reached = None
        for layer in self._graph.layers:
            if not moved.isdisjoint(layer.inputs + layer.weights):
                last_reached = layer.name
            moved.update(name for name in layer.outputs if self._differ(probed[name], usual[name]))
        return last_reached if moved.isdisjoint(self._results) else None

    def _run(self, tensors: Tensors, changed: set[str]) -> Tensors:
        """Computes the layers that depend on something `changed`, or have no result yet."""
        for layer in self._graph.layers:
            if layer.name not in tensors or not changed.isdisjoint(layer.inputs + layer.weights):
                tensors |= run_layer(layer, tensors, self._context)
                changed.update(layer.outputs)
        return tensors

    def _differ(self, a: Any, b: Any) -> bool:
        if a is b:
            return False
        if is_csr(a):
            return not _are_equal(a, b)
        a, b = stored_values(a), stored_values(b)
        return a.shape != b.shape or not relative_error(a, b) <= self._tolerance
