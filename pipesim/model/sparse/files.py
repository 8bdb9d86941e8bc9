"""Sparse data from files. SciPy follows any index that it is given, so all are checked."""

from array import array
from pathlib import Path

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.ops.sparse_algebra import to_csr
from pipesim.ops.tensor_files import TensorFile
from pipesim.ops.tensors import Array, Csr, csr


def read_npz(path: Path, width: int, key: str) -> Csr:
    """What `scipy.sparse.save_npz` writes."""
    file = TensorFile(path, key)
    if "format" in file.names and (found := file.read("format").astype(str)) != "csr":
        raise ScenarioError(f"{path} holds a {found} matrix. Save `matrix.tocsr()` instead.", key)
    matrix = _from_parts(file, "", width, key)
    if "shape" in file.names and (shape := file.read("shape").tolist()) != [matrix.shape[0], width]:
        message = f"{path} has shape {shape}, but its `indptr` and the input's `shape` make"
        raise ScenarioError(f"{message} {list(matrix.shape)}. Make them agree.", key)
    return matrix


def read_named(file: TensorFile, name: str, width: int, key: str) -> Csr:
    """One input of `batch.data`: a dense array, or `<name>.indptr`, `.indices` and `.data`."""
    if name not in file.names:
        return _from_parts(file, f"{name}.", width, key)
    rows = file.read(name)
    if rows.shape[1:] != (width,) or rows.dtype.kind not in "fiub":
        message = f"{name!r} in {file.path} is {rows.dtype}{list(rows.shape)}, but the model takes"
        raise ScenarioError(f"{message} rows of {width} numbers, or a CSR matrix in parts.", key)
    return to_csr(rows.astype(np.promote_types(rows.dtype, np.float32)))


def read_libsvm(path: Path, width: int, first_index: int, key: str) -> tuple[Csr, Array]:
    """The features and the labels, from lines such as `1 7:0.5 12:3`."""
    labels, values, columns, row_starts = array("d"), array("d"), array("q"), array("q", [0])
    number = 0
    try:
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):  # noqa: B007 - errors name the line
                if words := line.partition(b"#")[0].split():
                    labels.append(float(words[0]))
                    for word in words[1:]:
                        if not word.startswith(b"qid:"):
                            column, value = _entry(word, width, first_index)
                            columns.append(column)
                            values.append(value)
                    row_starts.append(len(columns))
    except OSError as error:
        raise ScenarioError(f"cannot read {path}: {error.strerror}.", key) from None
    except ValueError as error:
        message = f"line {number} of {path} is not `label index:value ...`: {str(error)[:200]}."
        raise ScenarioError(message, key) from None
    parts = np.asarray(values), np.asarray(columns), np.asarray(row_starts)
    return _checked(*parts, width, str(path), key), np.asarray(labels)


def _entry(word: bytes, width: int, first_index: int) -> tuple[int, float]:
    index, _, value = word.partition(b":")
    column = int(index) - first_index
    if not 0 <= column < width:
        advice = "Set `first_index: 0`" if column == -first_index else "Check the input's `shape`"
        last = width - 1 + first_index
        raise ValueError(f"the index {int(index)} is outside {first_index} to {last}. {advice}")
    return column, float(value)


def _from_parts(file: TensorFile, prefix: str, width: int, key: str) -> Csr:
    for part in ("indptr", "indices"):
        if prefix + part not in file.names:
            message = f"{file.path} has no array {prefix + part!r}. A CSR matrix needs"
            raise ScenarioError(f"{message} {prefix}indptr, {prefix}indices and {prefix}data.", key)
    columns, row_starts = file.read(f"{prefix}indices"), file.read(f"{prefix}indptr")
    is_weighted = f"{prefix}data" in file.names
    values = file.read(f"{prefix}data") if is_weighted else np.ones(columns.shape, np.float32)
    source = f"{prefix[:-1]!r} in {file.path}" if prefix else str(file.path)
    return _checked(values, columns, row_starts, width, source, key)


def _checked(
    values: Array, columns: Array, row_starts: Array, width: int, source: str, key: str
) -> Csr:
    if fault := _fault(values, columns, row_starts, width):
        raise ScenarioError(f"{source} is no valid CSR matrix: {fault}.", key)
    return csr(
        values.astype(np.promote_types(values.dtype, np.float32)), columns, row_starts, width
    )


def _fault(values: Array, columns: Array, row_starts: Array, width: int) -> str | None:
    for name, part in (("indptr", row_starts), ("indices", columns)):
        if part.ndim != 1 or part.dtype.kind not in "iu":
            return f"`{name}` is {part.dtype}{list(part.shape)}, not a vector of integers"
    if values.shape != columns.shape or values.dtype.kind not in "fiub":
        return f"`data` is {values.dtype}{list(values.shape)}, not a number for each index"
    if len(row_starts) == 0 or row_starts[0] != 0 or row_starts[-1] != len(columns):
        return f"`indptr` must run from 0 to the number of indices, {len(columns)}"
    if len(falls := np.flatnonzero(row_starts[1:] < row_starts[:-1])):
        return f"`indptr` decreases at row {falls[0]}"
    if len(outside := columns[(columns < 0) | (columns >= width)]):
        return f"it holds the index {outside[0]}, outside 0 to {width - 1}"
    return None if np.isfinite(values).all() else "it holds a value that is not finite"
