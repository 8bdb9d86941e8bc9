"""safetensors and NumPy files, read a tensor at a time. Nothing is ever unpickled."""

import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.ops.tensors import Array

_MOST_MAPPED_BYTES = 16 * 2**20
"""Closing a safetensors file gives its pages back, but opening it reads the whole header again."""


class TensorFile:
    """An `.npz`, an `.npy` (whose one tensor has the name "") or a safetensors file."""

    def __init__(self, path: Path, key: str = ""):
        self.path = path
        self._key = key
        self._suffix = path.suffix.lower()
        if self._suffix in (".pt", ".pth", ".bin", ".pkl", ".ckpt"):
            message = f"{path} is a pickle, which could run code. Save it as safetensors."
            raise ScenarioError(message, key)
        if path.is_dir():
            raise ScenarioError(f"{path} is a folder. Name the files in it.", key)
        self._handle: Any = None
        self._mapped_bytes = 0
        with self._explaining():
            self.names: list[str] = [""] if self._suffix == ".npy" else list(self._opened().keys())

    @property
    def metadata(self) -> dict[str, str]:
        with self._explaining():
            return {} if self._suffix in (".npy", ".npz") else self._opened().metadata() or {}

    def shape(self, name: str) -> tuple[int, ...]:
        """A safetensors file tells it without reading the tensor."""
        if self._suffix in (".npy", ".npz"):
            return self.read(name).shape
        with self._explaining(name):
            return tuple(self._opened().get_slice(name).get_shape())

    def read(self, name: str) -> Array:
        """The tensor in the format that it is stored in, bfloat16 included."""
        with self._explaining(name):
            if self._suffix == ".npy":
                return np.lib.format.open_memmap(self.path, mode="r")
            if self._suffix == ".npz":
                return np.asarray(self._opened()[name])
            if (dtype := self._opened().get_slice(name).get_dtype()) == "F8_E4M3":
                return self._mapped_fp8(name)
            if dtype == "BF16":
                import ml_dtypes  # noqa: F401 - teaches NumPy the format
            value: Array = self._opened().get_tensor(name)
        self._mapped_bytes += value.nbytes
        if self._mapped_bytes > _MOST_MAPPED_BYTES:
            self._handle, self._mapped_bytes = None, 0
        return value

    def _mapped_fp8(self, name: str) -> Array:
        """The library gives this format only to PyTorch."""
        from ml_dtypes import float8_e4m3fn

        with self.path.open("rb") as file:
            entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
            start = file.tell() + entry["data_offsets"][0]
        return np.memmap(self.path, float8_e4m3fn, "r", start, tuple(entry["shape"]))

    def _opened(self) -> Any:
        if self._handle is None and self._suffix == ".npz":
            self._handle = np.lib.npyio.NpzFile(self.path.open("rb"), own_fid=True)
        elif self._handle is None:
            from safetensors import safe_open

            self._handle = safe_open(self.path, "np")
        return self._handle

    @contextmanager
    def _explaining(self, name: str = "") -> Iterator[None]:
        from safetensors import SafetensorError

        # A format that NumPy lacks, such as fp4, gives a TypeError or an AttributeError.
        damage = (ValueError, TypeError, AttributeError, EOFError, MemoryError, SafetensorError)
        what = f"{name} in {self.path}" if name else self.path
        try:
            yield
        except OSError as error:
            reason = error.strerror or error
            raise ScenarioError(f"cannot read {what}: {reason}.", self._key) from None
        except (*damage, zipfile.BadZipFile, zlib.error, TokenError, OverflowError) as error:
            message = f"cannot read {what}: {error}. Is the file truncated, or of another format?"
            raise ScenarioError(message, self._key) from None
