"""PyTorch's kernels, on a CUDA or ROCm GPU or on the CPU."""

from functools import partial
from typing import Any

import torch
from torch.nn import functional

from pipesim.calibration.measuring import Call
from pipesim.formats import FLOAT_FORMATS

_FORMATS = {name: getattr(torch, each.numpy_name) for name, each in FLOAT_FORMATS.items()}


class TorchBackend:
    def __init__(self) -> None:
        self.is_gpu: bool = torch.cuda.is_available()
        self._device = "cuda" if self.is_gpu else "cpu"
        self.dtypes = ("fp32", "fp64")
        if self.is_gpu:
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
            self.dtypes = ("bf16" if has_bf16 else "fp16", "fp32")
            self._ballast = self.random("fp32", 4096, 4096)

    def random(self, dtype: str, *shape: int) -> Any:
        return torch.randn(shape, dtype=_FORMATS[dtype], device=self._device)

    def calls(self, op: str, operands: list[Any]) -> dict[str, Call]:
        if op == "layer_norm":
            return {op: partial(functional.layer_norm, operands[0], operands[1].shape, operands[1])}
        if op == "adamw_fused":
            weight, weight.grad = operands
            return {op: torch.optim.AdamW([weight], fused=True).step}
        attend = partial(functional.scaled_dot_product_attention, is_causal=True)
        leaves = [each.clone().requires_grad_() for each in operands]
        output = attend(*leaves)
        backward = partial(torch.autograd.grad, output, leaves, operands[0], retain_graph=True)
        return {op: partial(attend, *operands), f"{op}_backward": backward}

    def finish(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize()

    def device_s(self, call: Call, times: int) -> float | None:
        if not self.is_gpu:
            return None
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(4):  # keeps the device busy while the host queues the calls
            self._ballast @ self._ballast
        start.record()
        for _ in range(times):
            call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / times

    def datasheet(self) -> dict[str, Any]:
        """What the driver knows of the GPU, in the keys of a device file."""
        found = torch.cuda.get_device_properties(self._device)
        return {"memory": found.total_memory, "multiprocessors": found.multi_processor_count}
