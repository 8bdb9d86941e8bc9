"""A file's inputs: their sizes, and random data that means something to the model."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.model.importers.onnx.file import KEY
from pipesim.model.importers.onnx.values import Value, ancestry
from pipesim.model.inputs import Indices, Input, Values
from pipesim.ops.forward_only.pointwise import Cast, computed_as
from pipesim.ops.forward_only.rearranging import CoordinateLookup, Copy, Lookup
from pipesim.ops.tensor_files import TensorFile
from pipesim.ops.tensors import Array, Spec
from pipesim.ops.views import Reshape
from pipesim.scenario.layout import Batch

Shape = tuple[int, ...]
Declared = list[int | str]
"""For each axis a size, or the name of one that is free."""


def declared_shape(source: Any) -> Declared:
    if not (dims := source.type.tensor_type.shape.dim):
        message = f"the input {source.name!r} is no tensor with a batch axis. Give it a shape"
        raise ScenarioError(f"{message} that starts with the batch, or make it a constant.", KEY)
    return [dim.dim_value if dim.dim_value > 0 else str(dim.dim_param) for dim in dims]


def fixed_batch(declared: dict[str, Declared], micro_batch_size: int) -> int | None:
    """The batch size that the file was exported for, unless it takes any."""
    sizes = {shape[0] if isinstance(shape[0], int) else None for shape in declared.values()}
    if len(sizes) != 1:
        listed = ", ".join(f"{name} {shape}" for name, shape in declared.items()) or "none"
        message = f"the inputs must share a batch axis, their first, but they are: {listed}."
        raise ScenarioError(f"{message} Export the model with one.", KEY)
    if (size := sizes.pop()) and micro_batch_size % size:
        raise ScenarioError(
            f"the ONNX file was exported for a fixed batch of {size}. Use a multiple of {size}, or "
            "export it with a dynamic batch axis.",
            "batch.micro_batch_size",
        )
    return size


def sample_shapes(declared: dict[str, Declared], batch: Batch) -> dict[str, Shape]:
    """Without the batch axis. A free axis follows `batch.seq`, or else `batch.data`."""
    data = TensorFile(batch.data, "batch.data") if batch.data else None
    shapes = {name: _sample_shape(name, shape, batch.seq, data) for name, shape in declared.items()}
    if batch.seq and not any(batch.seq in shape for shape in shapes.values()):
        listed = ", ".join(f"{name} {shape}" for name, shape in declared.items())
        message = f"no input of the ONNX file has an axis that is free or {batch.seq} long"
        raise ScenarioError(f"{message}: {listed}. Remove it, or export again.", "batch.seq")
    return shapes


def _sample_shape(name: str, declared: Declared, seq: int | None, data: TensorFile | None) -> Shape:
    # Inference is one pass from an empty cache.
    shape = [0 if axis == "past_sequence_length" else axis for axis in declared[1:]]
    free = [axis for axis, size in enumerate(shape) if isinstance(size, str)]
    sizes: dict[int, int] = {}
    if seq and len({shape[axis] or axis for axis in free}) == 1:
        sizes = dict.fromkeys(free, seq)
    elif free and data and name in data.names:
        sizes = {axis: size for axis, size in enumerate(data.read(name).shape[1:]) if axis in free}
    if len(sizes) < len(free):
        way = "seq, such as seq: 128, or data" if len(free) == 1 else "data, an .npz"
        message = f"the input {name!r} is {declared}, with sizes left free. Give batch.{way}"
        key = "batch.seq" if len(free) == 1 else "batch.data"
        raise ScenarioError(f"{message} with an array of that name.", key)
    return tuple(int(sizes.get(axis, size)) for axis, size in enumerate(shape))


@dataclass(frozen=True)
class Integers(Input):
    """Where nothing says more, zeros and ones; bytes, which are pixels, take any value."""

    def draw(self, generator: np.random.Generator, samples: int) -> Array:
        high = 256 if self.spec.dtype == "uint8" else 2
        drawn = generator.integers(high, size=(samples, *self.spec.shape[1:]))
        return drawn.astype(computed_as(self.spec.dtype))

    def check(self, rows: Array) -> Array:
        if rows.dtype.kind not in "fiub":
            raise ValueError(f"holds {rows.dtype}, but the model takes numbers")
        with np.errstate(invalid="ignore"):
            values: Array = super().check(rows).astype(computed_as(self.spec.dtype))
        if not (self.spec.is_float or np.array_equal(values, rows)):
            raise ValueError(f"holds values that the model's {self.spec.dtype} cannot")
        return values


@dataclass(frozen=True)
class Mask(Integers):
    """Ones, then up to half a row of padding."""

    def draw(self, generator: np.random.Generator, samples: int) -> Array:
        *rows, length = shape = (samples, *self.spec.shape[1:])
        kept = generator.integers((length + 1) // 2, length + 1, (samples, *[1] * len(rows)))
        mask = np.broadcast_to(np.arange(length) < kept, shape)
        return mask.astype(computed_as(self.spec.dtype))


@dataclass(frozen=True)
class PositionIds(Indices):
    def draw(self, generator: np.random.Generator, samples: int) -> Array:
        shape = (samples, *self.spec.shape[1:])
        return np.broadcast_to(np.arange(shape[-1]), shape).copy()


def input_for(name: str, spec: Spec, table_rows: int | None) -> Input:
    """Only its name tells that an input is a mask, or positions."""
    is_sequence = len(spec.shape) > 1
    if is_sequence and "position" in name.lower() and not spec.is_float:
        return PositionIds(spec, table_rows or 2**31)
    if table_rows:
        return Indices(spec, table_rows)
    if is_sequence and "mask" in name.lower():
        return Mask(spec)
    return Values(spec) if spec.is_float else Integers(spec)


def table_sizes(values: Iterable[Value]) -> dict[str, int]:
    """For each input whose values are used as indices, the size of the least table they index."""

    def alters(value: Value) -> bool:
        return not isinstance(value.op, Reshape | Copy | Cast)

    sizes: dict[str, int] = {}
    for value in values:
        if isinstance(value.op, Lookup) and not isinstance(value.op, CoordinateLookup):
            table, indices = value.operands
            rows = table.shape[value.op.axis]
            for source in [indices] if alters(indices) else ancestry(indices, alters):
                sizes[source.name] = min(rows, sizes.get(source.name, rows))
    return sizes
