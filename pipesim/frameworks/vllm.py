"""vLLM 0.21, as `vllm serve` runs it."""

from typing import Any, ClassVar

from pipesim.frameworks.serving_engine import GIB, HostLoop, Rules, ServingEngine, with_extra_blocks
from pipesim.hardware.device import Device
from pipesim.job import Job


class Vllm(ServingEngine):
    title = "vLLM"
    graph_tokens = 512
    # No asynchronous scheduling, as in 0.10 and 0.12, the releases that its times are fitted to.
    host_loop = HostLoop(on_every_stage=False, overlap="never")
    fixes: ClassVar = {
        "tie-init-differs": "Build and load `embed_tokens` on the last rank too, where "
        "`config.tie_word_embeddings and get_pp_group().is_last_rank`, and tie `lm_head` to it.",
        "transfer-corrupted": "In `Worker.execute_model`, wait on the handles that "
        "`isend_tensor_dict` gave for the previous batch before the next forward pass.",
    }
    rules = Rules(
        block_tokens=16,
        reserved_output=0,
        mixes_phases=True,
        cuts_to_fit=True,
        chunks_follow=True,
        request_limit="shared",
    )

    def serving_defaults(self, job: Job, device: Device) -> dict[str, Any]:
        is_large = device.memory >= 70 * GIB and "a100" not in device.name.lower()
        tokens, requests = (8192, 1024) if is_large else (2048, 256)
        return {"max_batch_tokens": tokens, "max_batch_requests": requests, "memory_share": 0.92}

    def cache_bytes(self, share: float, device: Device, weights: int, activations: int) -> float:
        """`gpu_memory_utilization` covers everything, the runtime's own memory included."""
        return (share - device.reserved) * device.memory - weights - activations

    def own_split(self, blocks: int, stages: int) -> list[int] | None:
        return with_extra_blocks(blocks, stages, last_favoured=stages - 2)


FRAMEWORK = Vllm()
