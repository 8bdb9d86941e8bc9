"""TensorRT-LLM 1.0, with the defaults of its LLM API."""

from typing import Any, ClassVar

from pipesim import limits
from pipesim.frameworks.serving_engine import HostLoop, Rules, ServingEngine
from pipesim.hardware.device import Device
from pipesim.job import Job


class TensorRtLlm(ServingEngine):
    title = "TensorRT-LLM"
    switches: ClassVar = {"overlap": False}  # a stage sends on the stream that it computes on
    # In `_executor_loop_pp`, every stage but the last waits for its GPU before it goes on.
    host_loop = HostLoop(on_every_stage=True, overlap="last stage", scans_all_requests=True)
    rules = Rules(
        block_tokens=32,
        reserved_output=limits.DIMENSION,  # GUARANTEED_NO_EVICT
        mixes_phases=True,
        cuts_to_fit=False,
        chunks_follow=False,
        request_limit="each",
    )

    def serving_defaults(self, job: Job, device: Device) -> dict[str, Any]:
        return {"max_batch_tokens": 8192, "max_batch_requests": 2048, "memory_share": 0.9}

    def cache_bytes(self, share: float, device: Device, weights: int, activations: int) -> float:
        """`free_gpu_memory_fraction` is a share of what all else has left."""
        return share * (device.capacity_bytes - weights - activations)


FRAMEWORK = TensorRtLlm()
