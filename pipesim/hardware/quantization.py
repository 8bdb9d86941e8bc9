"""Matmuls in fp8 and fp4: which devices run them, and what such a kernel moves."""

from collections.abc import Iterable

from pipesim.errors import ScenarioError
from pipesim.formats import ITEM_BYTES, QUANTIZED_BYTES
from pipesim.hardware.device import PRESETS, Device, find_device
from pipesim.job import Job
from pipesim.ops.base import Kernel

_KEY = "model.matmul_dtype"


def quantized_matmul(kernel: Kernel, dtype: str) -> Kernel:
    """The same matmul with both operands in that format. The result stays as wide as it was."""
    batch, m, n, k = kernel.shape
    saved_bytes = batch * (m + n) * k * (ITEM_BYTES[kernel.dtype] - QUANTIZED_BYTES[dtype])
    return kernel._replace(moved_bytes=kernel.moved_bytes - saved_bytes, dtype=dtype)


def check_matmul_dtype(job: Job, devices: Iterable[Device]) -> None:
    dtype, recipe = job.model.quantized, job.runtime.fp8_recipe
    if dtype is None:
        if job.model.matmul_dtype not in (None, job.dtype):
            message = f"is {job.model.matmul_dtype}, but the model is in {job.dtype}."
            raise ScenarioError(f"{message} Use fp8, or change `model.dtype`.", _KEY)
        return
    if dtype == "fp4" and job.trains:
        raise ScenarioError("is fp4, which is for serving only. Train in fp8.", _KEY)
    for device in devices:
        if dtype not in device.flops:
            others = ", ".join(name for name in PRESETS if dtype in find_device(name, "").flops)
            message = f"is {dtype}, but {device.name} has no rate for it in `flops`."
            raise ScenarioError(f"{message} Remove it, or use one of {others}.", _KEY)
        if dtype == "fp8" and recipe and recipe not in device.fp8_recipes:
            message = f"is {recipe}, which {device.name} cannot run."
            advice = f"Use {' or '.join(device.fp8_recipes)}."
            raise ScenarioError(f"{message} {advice}", "runtime.fp8_recipe")
