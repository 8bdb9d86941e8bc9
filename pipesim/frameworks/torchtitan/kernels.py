"""The kernels of torchtitan's own models."""

from dataclasses import replace

from pipesim.cost.kernel_rules import eager
from pipesim.cost.profiles import Profile
from pipesim.frameworks import pytorch
from pipesim.hardware.device import HOPPER, Device
from pipesim.job import Job
from pipesim.model.graph import Graph
from pipesim.ops.losses import CrossEntropy
from pipesim.ops.rotary import Rotary

_EAGER = replace(
    pytorch.KERNELS,
    name="torchtitan",
    rules={
        **pytorch.KERNELS.rules,
        Rotary: eager.rotary,
        CrossEntropy: eager.widened_cross_entropy,
    },
    softmax="widened",
    fp32_gradients=True,
    buckets_gradients=False,
    gathers_inputs_again=False,
)


def kernels(job: Job, graph: Graph, device: Device) -> Profile:
    """PyTorch's `FLASH_ATTENTION` backend is FlashAttention 2. It was torchtitan's first choice on
    Hopper in all its published benchmarks; v0.2.2 tries cuDNN first, which is `fused`."""
    is_hopper = int(device.compute_capability) == HOPPER
    return replace(_EAGER, flash="flash-2") if is_hopper else _EAGER
