"""An ONNX file, checked. Tensors that are stored beside it are mapped, not read."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import helper, inliner, numpy_helper

from pipesim import limits
from pipesim.errors import ScenarioError
from pipesim.files import read_bytes
from pipesim.formats import FLOATS_BY_NUMPY_NAME, ITEM_BYTES
from pipesim.ops.base import ShapeError
from pipesim.ops.tensors import Array

KEY = "model.onnx"
OLDEST_OPSET = 7  # before it, operators did not broadcast as NumPy does
STANDARD_DOMAINS = ("", "ai.onnx")

_PROTOBUF_LIMIT_BYTES = 2**31
_FLOAT_NAMES = FLOATS_BY_NUMPY_NAME | {"double": "fp64", "float": "fp32"}


def format_of(element_type: int) -> str:
    """Our name for one of ONNX's element types."""
    theirs = onnx.TensorProto.DataType.Name(element_type).lower()
    if (name := _FLOAT_NAMES.get(theirs, theirs)) not in ITEM_BYTES:
        raise ShapeError(f"the element type {theirs} is not supported")
    return str(name)


def element_type_of(dtype: str) -> int:
    theirs = {ours: name for name, ours in _FLOAT_NAMES.items()}.get(dtype, dtype)
    return int(onnx.TensorProto.DataType.Value(theirs.upper()))


def all_nodes(graph: Any) -> Iterator[Any]:
    """Those in branches and loops too."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


def _entries(tensor: Any) -> dict[str, str]:
    """Where its external data is."""
    return {each.key: each.value for each in tensor.external_data}


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - pathlib's raises on a name that is too long


class OnnxFile:
    def __init__(self, path: Path):
        self.path = path
        # Reading sets aside room for as much as the limit allows.
        size_bytes = path.stat().st_size if _is_file(path) else 0
        try:
            content = read_bytes(path, min(size_bytes, _PROTOBUF_LIMIT_BYTES), KEY)
            model = onnx.load_model_from_string(content)
        except DecodeError:
            raise self.corrupt("it cannot be decoded") from None
        versions = {each.domain: each.version for each in model.opset_import}
        self.opset: int = max(versions.get(domain, 0) for domain in STANDARD_DOMAINS)
        if not (model.graph.node and model.graph.output and versions):
            raise self.corrupt("it has no nodes, no outputs or no opset")
        try:
            self.graph = (inliner.inline_local_functions(model) if model.functions else model).graph
        except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
            raise self.corrupt(f"its functions cannot be inlined: {error}") from None
        if len(self.graph.node) > (most := 10 * limits.LAYERS):  # most nodes fold away
            raise ScenarioError(f"{path} has more than the limit of {most:,} nodes.", KEY)
        self.initializers: dict[str, Any] = {each.name: each for each in self.graph.initializer}
        self.inputs = [each for each in self.graph.input if each.name not in self.initializers]
        self.outputs: tuple[str, ...] = tuple(dict.fromkeys(o.name for o in self.graph.output))

    def corrupt(self, reason: str) -> ScenarioError:
        return ScenarioError(
            f"{self.path} is not a valid ONNX model: {reason}. Is it truncated, or a Git LFS "
            "pointer? Export or download it again.",
            KEY,
        )

    def check(self) -> None:
        """Raise whatever is wrong with the nodes, their wiring or the stored tensors."""
        newest = onnx.defs.onnx_opset_version()
        if not OLDEST_OPSET <= self.opset <= newest:
            message = f"{self.path} has opset {self.opset}. Export it with {OLDEST_OPSET} to"
            raise ScenarioError(f"{message} {newest}, or upgrade the onnx package.", KEY)
        if self.graph.sparse_initializer:
            raise ScenarioError(f"{self.path} has sparse initializers. Store them dense.", KEY)
        self._check_wiring()
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": self.opset}
        for node in all_nodes(self.graph):
            node.domain = ""
            # The checker can follow neither a path from this folder nor a name out of a branch.
            if not any(each.t.external_data or each.HasField("g") for each in node.attribute):
                try:
                    onnx.checker.check_node(node, context)
                except (onnx.checker.ValidationError, ValueError) as error:
                    raise self.corrupt(str(error).splitlines()[0].rstrip(".")) from None
        for tensor in self.initializers.values():
            self.read(tensor)

    def _check_wiring(self) -> None:
        known = Counter([*self.initializers, *(each.name for each in self.inputs)])
        for node in self.graph.node:
            if unknown := [name for name in node.input if name and name not in known]:
                raise self.corrupt(f"{node.op_type} reads {unknown[0]!r} before anything gives it")
            known.update(filter(None, node.output))
        for name in (*known, *self.outputs):
            if not isinstance(name, str):  # protobuf gives bytes where text is not UTF-8
                raise self.corrupt(f"the name {name!r} is not text")
            if known[name] != 1:
                raise self.corrupt(f"{name!r} is defined {known[name]} times")

    def read(self, tensor: Any) -> Array:
        """In the format that it is stored in."""
        try:
            format_of(tensor.data_type)
            if min(tensor.dims, default=0) < 0:
                raise ValueError("it has a negative size")
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                return self._mapped(tensor)
            return np.asarray(numpy_helper.to_array(tensor))
        except ScenarioError:
            raise
        except ShapeError as error:
            raise ScenarioError(f"{tensor.name!r} in {self.path}: {error}.", KEY) from None
        except (ValueError, TypeError, OverflowError) as error:
            raise self.corrupt(f"the tensor {tensor.name!r} is damaged ({error})") from None

    def external_files(self) -> list[Path]:
        attributes = [each for node in all_nodes(self.graph) for each in node.attribute]
        tensors = [*self.graph.initializer, *(each.t for each in attributes)]
        tensors += [tensor for each in attributes for tensor in each.g.initializer]
        stored = [each for each in tensors if each.data_location == onnx.TensorProto.EXTERNAL]
        return sorted({self._beside(_entries(t).get("location", ""), t.name) for t in stored})

    def _mapped(self, tensor: Any) -> Array:
        entries = _entries(tensor)
        path = self._beside(entries.get("location", ""), tensor.name)
        dtype, shape = helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims)
        size_bytes = math.prod(shape) * dtype.itemsize
        if int(entries.get("length", size_bytes)) != size_bytes:
            raise ValueError(f"{list(shape)} does not take {entries['length']} bytes")
        try:
            return np.memmap(path, dtype, "r", int(entries.get("offset", 0)), shape)
        except OSError as error:
            raise ScenarioError(f"cannot read {path}: {error.strerror}.", KEY) from None

    def _beside(self, location: str, name: str) -> Path:
        # In Hugging Face's cache the model and its data are both links into one other folder.
        folders = (self.path.parent.resolve(), self.path.resolve().parent)
        path = Path(os.path.realpath(self.path.parent / location))
        if not any(path.is_relative_to(folder) for folder in folders):
            raise ScenarioError(
                f"{self.path} keeps {name!r} as external data in {location!r}, outside the "
                "model's folder. That is never read: save the model with its data beside it.",
                KEY,
            )
        if not _is_file(path):
            message = f"{self.path} keeps {name!r} as external data in {location!r}, which is"
            raise ScenarioError(f"{message} missing. Put that file beside the model.", KEY)
        return path
