"""Reading a few values out of the program's tensors, and writing them as safetensors."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from . import sampling
from .protocol import METADATA_KEY

Array = NDArray[Any]

FORMATS = {
    torch.float64: "fp64",
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
}
_FILE_TYPES = {"float64": "F64", "float32": "F32", "int64": "I64"}


@contextmanager
def unobserved() -> Iterator[None]:
    """So that autograd and selective checkpointing see only the model's own operators."""
    with torch.no_grad(), _disable_current_modes():
        yield


def is_partial(tensor: torch.Tensor) -> bool:
    """Whether it is a DTensor whose sum over ranks is still to be taken."""
    return any(placement.is_partial() for placement in getattr(tensor, "placements", ()))


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part, as a plain tensor."""
    if (partition := getattr(tensor, "ds_tensor", None)) is not None:  # DeepSpeed under ZeRO 3
        start = len(partition) * torch.distributed.get_rank(tensor.ds_process_group)
        return partition.detach()[: max(0, tensor.ds_numel - start)]
    tensor = getattr(tensor, "_local_tensor", tensor)
    return (tensor.wait() if hasattr(tensor, "wait") else tensor).detach()


def flat(tensor: torch.Tensor) -> torch.Tensor:
    return local(tensor).to_dense().reshape(-1)


def as_array(tensor: torch.Tensor) -> Array:
    dtype = torch.float64 if tensor.dtype == torch.float64 else torch.float32
    array: Array = tensor.to("cpu", dtype, copy=True).numpy()
    return array


def gather(values: torch.Tensor, positions: Array | None) -> Array:
    """The values of a flat tensor at these positions, or all if there are none."""
    if positions is not None:
        values = values.index_select(0, torch.from_numpy(positions).to(values.device))
    return as_array(values)


def dot(a: torch.Tensor, b: torch.Tensor) -> float:
    """A chunk at a time, so that a long sum stays accurate and no wide copy is made."""
    dtype = torch.promote_types(a.dtype, torch.float32)
    pairs = zip(a.split(sampling.CHUNK), b.split(sampling.CHUNK))  # noqa: B905 - Python 3.9
    with torch.autocast(a.device.type, enabled=False):
        return float(
            torch.stack([x.to(dtype) @ y.to(dtype) for x, y in pairs]).cpu().double().sum()
        )


def folded_rows(tensor: torch.Tensor, most_rows: int) -> Array:
    """Each row's values, summed by their column modulo `FOLD`. The sums of shards add up."""
    rows = torch.atleast_1d(local(tensor))
    rows = rows.reshape(-1, rows.shape[-1])[:most_rows]
    dtype = torch.float64 if rows.dtype == torch.float64 else torch.float32
    folded = []
    for part in rows.split(1 + sampling.CHUNK // rows.shape[1]):
        # A mask puts minus infinity into logits.
        part = part.to(dtype).nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=0.0)
        padded = torch.nn.functional.pad(part, (0, -part.shape[1] % sampling.FOLD))
        folded.append(padded.unflatten(1, (-1, sampling.FOLD)).sum(1))
    return as_array(torch.cat(folded))


class _Choice(NamedTuple):
    starts: Array | None
    witness: Array
    """A few of the values, which show whether the weight has changed since."""


class Sampler:
    """Looks through each weight once, unless it has been loaded anew since."""

    def __init__(self) -> None:
        self._chosen = WeakIdKeyDictionary()

    def run_starts(self, weight: torch.Tensor) -> Array | None:
        values = flat(weight)
        witness = as_array(values[:: 1 + len(values) // sampling.RUN])
        known: _Choice | None = self._chosen.get(weight)
        if known is None or not np.array_equal(known.witness, witness):
            known = _Choice(sampling.run_starts(_bf16_chunks(values), len(values)), witness)
            self._chosen[weight] = known
        return known.starts

    def recorded_starts(self, weight: torch.Tensor) -> Array | None:
        """None if it is kept whole."""
        size = local(weight).numel()
        if size <= sampling.MOST_WHOLE:
            return None
        starts = self.run_starts(weight)
        if starts is None and size > sampling.MOST_WHOLE_CONSTANT:
            return sampling.even_starts(size)
        return starts


def _bf16_chunks(values: torch.Tensor) -> Iterator[Array]:
    for part in sampling.chunk_slices(len(values)):
        chunk = values[part]
        # A copy, since FSDP cannot free a storage that NumPy has shared.
        yield chunk.to("cpu", torch.bfloat16, copy=True).view(torch.int16).numpy().view(np.uint16)


def save(path: Path, tensors: Mapping[str, Array], facts: Mapping[str, Any]) -> None:
    """As safetensors, without that package, which the program's Python need not have."""
    header: dict[str, Any] = {"__metadata__": {METADATA_KEY: json.dumps(facts)}}
    offset = 0
    for key, array in tensors.items():
        span = [offset, offset + array.nbytes]
        header[key] = {"dtype": _FILE_TYPES[array.dtype.name], "shape": array.shape}
        header[key]["data_offsets"], offset = span, span[1]
    text = json.dumps(header).encode()
    scratch = path.with_suffix(".partial")
    with scratch.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(array.tobytes() for array in tensors.values())
    scratch.replace(path)
