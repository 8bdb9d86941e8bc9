"""SGLang 1.0's server."""

from bisect import bisect
from typing import Any, ClassVar

from pipesim.frameworks.serving_engine import GIB, HostLoop, Rules, ServingEngine, with_extra_blocks
from pipesim.hardware.device import Device
from pipesim.job import Job

_MIB = 2**20
_MEMORY_CLASSES_GIB = (20, 60, 160)
_CHUNK_TOKENS = (2048, 4096, 8192, 16384)
_GRAPH_REQUESTS = ((8, 8), (128, 160), (256, 512), (512, 512))
"""The largest batch with a CUDA graph in each class: under four tensor ranks, and from four on."""


class Sglang(ServingEngine):
    title = "SGLang"
    host_loop = HostLoop(on_every_stage=True, overlap="single stage")
    fixes: ClassVar = {
        "tie-init-differs": "In `load_weights`, on `pp_group.is_last_rank`, load "
        "`model.embed_tokens.weight` into `lm_head.weight` before skipping other ranks' layers.",
        "transfer-corrupted": "Wait on `send_proxy_work`, with `_pp_commit_comm_work`, before "
        "launching the stage's next batch.",
    }
    rules = Rules(
        block_tokens=1,
        reserved_output=4096,  # in full, as when every request runs to its stated length
        mixes_phases=False,
        cuts_to_fit=True,
        chunks_follow=True,
        request_limit="divided",
        victim="least output",
    )

    def serving_defaults(self, job: Job, device: Device) -> dict[str, Any]:
        assert job.stated.serving
        size = bisect(_MEMORY_CLASSES_GIB, device.memory / GIB)
        tokens = job.stated.serving.max_batch_tokens or _CHUNK_TOKENS[size]
        graph_requests = _GRAPH_REQUESTS[size][job.parallel.tensor >= 4]
        allowance_mib = 512 + 1.5 * max(tokens, 2048) + 2 * graph_requests + 128 * job.world_size
        allowance = max(allowance_mib * _MIB, 10 * GIB * (device.memory > 60 * GIB))
        share = max(round(1 - allowance / device.memory, 3), 0.001)
        return {"max_batch_tokens": tokens, "max_batch_requests": 4096, "memory_share": share}

    def cache_bytes(self, share: float, device: Device, weights: int, activations: int) -> float:
        """`mem_fraction_static` covers the weights and the cache alone."""
        return share * device.memory - weights

    def own_split(self, blocks: int, stages: int) -> list[int] | None:
        return with_extra_blocks(blocks, stages, last_favoured=stages - 1)


FRAMEWORK = Sglang()
