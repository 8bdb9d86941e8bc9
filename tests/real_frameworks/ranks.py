"""Runs a function on gloo ranks over loopback. They fork after the slow imports."""

import multiprocessing
import os
import traceback
from datetime import timedelta
from pkgutil import resolve_name
from unittest.mock import patch

LIMIT_S = 240
_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
    "DS_ACCELERATOR": "cpu",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
}
_SLOW_IMPORTS = [
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama", "qwen2", "bert")),
    "deepspeed",
    "megatron.core.models.gpt",
    "pipesim.model.families",
]


def on_ranks(function, world_size, folder, *arguments):
    """What `module:function` gives on each rank. The first failure ends them all."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_SLOW_IMPORTS)
    answers = context.Queue()
    shared = (function, world_size, folder, arguments, answers)
    ranks = [context.Process(target=_run, args=(rank, *shared)) for rank in range(world_size)]
    try:
        with patch.dict(os.environ, _ENVIRONMENT):
            for each in ranks:
                each.start()
        results = []
        for _ in ranks:
            failure, result = answers.get(timeout=LIMIT_S)
            assert failure is None, failure
            results.append(result)
        return results
    finally:
        for each in filter(lambda each: each.pid, ranks):
            each.kill()
            each.join()


def _run(rank, function, world_size, folder, arguments, answers):
    import torch.distributed as dist

    os.environ.update(_ENVIRONMENT, RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ["WORLD_SIZE"] = str(world_size)
    try:
        store, timeout = (folder / "store").as_uri(), timedelta(seconds=LIMIT_S)
        dist.init_process_group("gloo", store, timeout, world_size, rank)
        result = resolve_name(function)(*arguments)
        dist.barrier()
        answers.put((None, result))
    except BaseException:
        answers.put((f"rank {rank}: {traceback.format_exc()}", None))
