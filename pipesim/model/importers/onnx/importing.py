"""Fitting a file to a scenario's batch, number format and weights."""

from collections import Counter
from collections.abc import Iterable

from pipesim import limits
from pipesim.errors import ScenarioError
from pipesim.model.graph import Graph
from pipesim.model.importers.onnx import inputs
from pipesim.model.importers.onnx.assembly import Assembler, Needed
from pipesim.model.importers.onnx.file import KEY, OnnxFile
from pipesim.model.importers.onnx.tracing import Tracer
from pipesim.model.importers.onnx.values import Value, evaluate
from pipesim.ops.base import ShapeError
from pipesim.ops.tensors import Spec
from pipesim.scenario import Scenario


class _SizedFile:
    """A file of which every size is settled, but the batch."""

    def __init__(self, scenario: Scenario):
        assert scenario.model.onnx
        self.file = file = OnnxFile(scenario.model.onnx)
        self._tracer = Tracer(file, scenario.model.dtype)
        declared = {each.name: inputs.declared_shape(each) for each in file.inputs}
        self.fixed_batch = inputs.fixed_batch(declared, scenario.batch.micro_batch_size)
        self._shapes = inputs.sample_shapes(declared, scenario.batch)
        self._formats = {}
        for each in file.inputs:
            try:
                self._formats[each.name] = self._tracer.format_of(each.type.tensor_type.elem_type)
            except ValueError as error:
                raise ScenarioError(f"the input {each.name!r}: {error}.", KEY) from None

    def specs(self, samples: int) -> dict[str, Spec]:
        return {n: Spec((samples, *self._shapes[n]), self._formats[n]) for n in self._shapes}

    def needed(self, samples: int) -> Needed:
        specs = self.specs(samples)
        try:
            return Needed.of(self._tracer.trace(specs), self.file.outputs)
        except ShapeError as error:
            listed = ", ".join(f"{name} {spec}" for name, spec in list(specs.items())[:4])
            raise ScenarioError(
                f"{error}, with the inputs {listed}. Check their sizes; if the node has one frozen "
                "into it or is not supported in this form, export the model again.",
                KEY,
            ) from None


def import_graph(scenario: Scenario) -> Graph:
    sized = _SizedFile(scenario)
    samples = sized.fixed_batch or scenario.batch.micro_batch_size
    fed = {name: spec for name, spec in sized.specs(samples).items() if spec.elements}
    if not fed:
        raise ScenarioError(f"{sized.file.path} has no input that holds any values.", KEY)
    assembler = Assembler(sized.needed, samples, bool(sized.fixed_batch), fed)
    layers, values = assembler.layers(), assembler.values
    if len(layers) > limits.LAYERS:
        message = f"{sized.file.path} has {len(layers):,} layers, over the limit of"
        raise ScenarioError(f"{message} {limits.LAYERS:,}.", KEY)
    rows, specs = inputs.table_sizes(values.values()), sized.specs(scenario.batch.micro_batch_size)
    is_random = scenario.model.weights == "random"
    return Graph(
        {name: inputs.input_for(name, specs[name], rows.get(name)) for name in fed},
        layers,
        sized.file.outputs,
        scenario.model.dtype or _main_format(values.values()),
        stored=None if is_random else lambda name: evaluate(values[name], {}),
        warnings=tuple(assembler.warnings),
    )


def _main_format(values: Iterable[Value]) -> str:
    """That of most of the weights or, where there are none, of most of the activations."""
    floats = [value for value in values if value.spec.is_float]
    elements: Counter[str] = Counter()
    for value in [value for value in floats if value.load] or floats:
        elements[value.spec.dtype] += value.spec.elements
    return max(elements, key=elements.__getitem__, default="fp32")
