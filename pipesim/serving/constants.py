"""The constants that serving adds to the kernel model, and the file that holds them."""

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from pipesim.hardware.device import Device

FITTED_FILE = Path(__file__).with_name("fitted.json")


class ServingConstants(NamedTuple):
    """The defaults are what the fit starts from, and is drawn back to."""

    start_share: float = 0.7
    """A kernel's fixed time in a CUDA graph, to that of one which is launched alone."""
    weight_speed: float = 0.93
    """Of a thin matmul as it streams its weights, to that of a plain sweep of the memory."""
    cache_speed: float = 0.93
    """The same for paged attention and the KV cache."""
    matmul_speed: float = 1.0
    """Of an engine's large matmuls, to training's."""
    quantized_speed: float = 1.0
    quantized_streaming: float = 1.0
    """Further factors on `matmul_speed` and `weight_speed`, in fp8 and fp4."""
    reduce_start_share: float = 0.5
    """What is left of NCCL's start-up in the engines' own all-reduce, within a node."""
    step_s: float = 1e-3
    request_s: float = 15e-6
    """The host's time for a batch, and for each request in it."""
    exposed_share: float = 0.3
    """How much of that a stage waits for, where its engine overlaps the two."""
    scan_share: float = 0.3
    """The part of `request_s` that an engine which scans all requests spends on those of other
    batches too. The default is from counting the calls in TensorRT-LLM's loop."""
    launch_s: float = 30e-6
    """The host's time for each kernel of a batch that has no CUDA graph."""
    frontend_s: float = 0.02
    """A request's way from the client to the scheduler, and its first token's way back."""

    @classmethod
    def of(cls, engine: str, device: Device, table: dict[str, Any] | None = None) -> Self:
        """An engine and a chip each scale those that they have measurements for."""
        table = table or fitted()["constants"]
        values = cls()._asdict() | table["shared"]
        for owner in (engine, chip_of(device)):
            values |= {name: values[name] * by for name, by in table.get(owner, {}).items()}
        return cls(**values)


def chip_of(device: Device) -> str:
    """Devices of one architecture run the same kernels. Version 8 covers two: Ampere and Ada."""
    version = device.compute_capability
    return f"sm{round(10 * (version if version < 9 else int(version)))}"


@cache
def fitted() -> dict[str, Any]:
    """What `python -m tools.fitting.serving` wrote."""
    record: dict[str, Any] = json.loads(FITTED_FILE.read_bytes())
    return record
