"""Checkpoints whose weights are released in a block format, read as the values they stand for."""

from collections.abc import Sequence

import numpy as np

from pipesim.errors import ScenarioError
from pipesim.ops.tensor_files import TensorFile
from pipesim.ops.tensors import Array

METHODS = ("fp8", "mxfp4")
"""The values of a config's `quant_method` whose checkpoints can be read."""

_EXPONENT_BIAS = 127


class DequantizedTensors:
    """The tensors of several files, by name, each with its scales applied."""

    def __init__(self, files: Sequence[TensorFile]):
        self._files = {name: file for file in files for name in file.names}
        self.names = list(self._files)

    def read(self, name: str) -> Array | None:
        if f"{name}_blocks" in self._files and f"{name}_scales" in self._files:
            return _from_mxfp4(self._stored(f"{name}_blocks"), self._stored(f"{name}_scales"))
        if name not in self._files:
            return None
        value = self._stored(name)
        if f"{name}_scale_inv" in self._files:
            return _from_fp8(value, self._stored(f"{name}_scale_inv"))
        if value.dtype.name.startswith("float8"):
            message = f"{name} is in fp8, and has no `_scale_inv` beside it. Save it in bf16."
            raise ScenarioError(message, "model.weights")
        return value

    def _stored(self, name: str) -> Array:
        return self._files[name].read(name)


def _from_fp8(values: Array, scales: Array) -> Array:
    """DeepSeek's: a scale for each block, whose sides are powers of two. The last may be cut."""
    scales = scales.reshape(scales.shape or (1,) * values.ndim).astype(np.float32)
    for axis, (length, blocks) in enumerate(zip(values.shape, scales.shape, strict=True)):
        side = 1 << (-(-length // blocks) - 1).bit_length()
        scales = scales.take(np.arange(length) // side, axis)
    scaled: Array = values.astype(np.float32) * scales
    return scaled


def _from_mxfp4(blocks: Array, exponents: Array) -> Array:
    """gpt-oss's: two values in each byte, low bits first, and transposed when packed."""
    from ml_dtypes import float4_e2m1fn

    codes = np.stack([blocks & 15, blocks >> 4], axis=-1).view(float4_e2m1fn)
    powers = exponents.astype(np.int32)[..., None, None] - _EXPONENT_BIAS
    values: Array = np.ldexp(codes.astype(np.float32), powers)
    return values.reshape(*blocks.shape[:-2], -1).mT
