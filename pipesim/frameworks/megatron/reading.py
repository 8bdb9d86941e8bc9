"""From the arguments of Megatron-LM, or of Megatron-DeepSpeed with its JSON, to a job."""

from collections.abc import Mapping
from typing import Any

from pipesim.frameworks import flags
from pipesim.frameworks.megatron import deepspeed_fork
from pipesim.frameworks.megatron.arguments import ARGUMENTS
from pipesim.frameworks.megatron.left_out import BY_BLOCK, leave_out_the_rest
from pipesim.frameworks.megatron.model import read_model
from pipesim.frameworks.megatron.patterns import layer_count
from pipesim.frameworks.megatron.spellings import canonical
from pipesim.frameworks.megatron.stages import read_stages
from pipesim.frameworks.reading import Reading, replicas_on
from pipesim.frameworks.settings import JobSettings

_REQUIRED = ("num-layers", "hidden-size", "num-attention-heads", "seq-length")


def read_arguments(
    given: Mapping[str, Any],
    devices: int | None,
    vocab: int | None,
    deepspeed: Mapping[str, Any] | None,
) -> Reading:
    settings = canonical(given)
    for name in _REQUIRED:
        settings.count(name)
    on_deepspeed = deepspeed is not None or bool(settings.get("deepspeed"))
    if is_fork := on_deepspeed or deepspeed_fork.has_fork_arguments(settings):
        deepspeed_fork.add_defaults(settings)
    settings.given["vocab-size"] = vocab or _vocab(settings, is_fork)
    sizes = read_model(settings)
    keys = {"runtime.framework": "megatron", **flags.read(ARGUMENTS, settings)}
    if devices is None and "world-size" in settings:
        devices = settings.count("world-size")
    keys |= {"hardware.count": devices, "parallel.data": replicas_on(devices, keys)}
    keys |= read_stages(settings, on_deepspeed)
    keys["parallel.shard"] = _shard(settings, keys)
    keys["runtime.overlap"] = [x for x in keys["runtime.overlap"] if _has_traffic(keys, x)]
    if is_fork:
        keys |= deepspeed_fork.kernel_keys(settings)
    if on_deepspeed:
        keys |= deepspeed_fork.engine_keys(settings, deepspeed, keys["parallel.data"])
    keys |= _batch(settings, keys["parallel.data"])
    _leave_out_partial_recompute(settings, keys)
    leave_out_the_rest(settings)
    return Reading.of(sizes, keys, settings)


def _vocab(settings: JobSettings, is_fork: bool) -> int:
    if "vocab-size" in settings:
        adds_token = is_fork and settings.given.get("tokenizer-type") == "NullTokenizer"
        return settings.count("vocab-size") + adds_token
    if "padded-vocab-size" in settings:
        return settings.count("padded-vocab-size")
    message = "is missing, since the tokenizer decides it. Give the vocabulary's size with --vocab."
    raise settings.refusal("vocab-size", message)


def _has_traffic(keys: Mapping[str, Any], traffic: str) -> bool:
    """Megatron overlaps its pipeline's transfers only where it interleaves."""
    return bool(traffic != "pipeline" or keys["pipeline.chunks"] > 1)


def _shard(settings: JobSettings, keys: Mapping[str, Any]) -> int | None:
    groups = settings.count(name := "num-distributed-optimizer-instances", 1)
    if groups == 1 or not keys.get("parallel.zero"):
        return None
    if keys["parallel.data"] % groups:
        settings.leave_out(name, "A ZeRO group holds all the context ranks of its replicas here.")
        return None
    return int(keys["parallel.data"] // groups)


def _batch(settings: JobSettings, replicas: int) -> dict[str, int]:
    name, size = "global-batch-size", settings.count("micro-batch-size")
    # Beside a schedule, a log has a global size that is not in force.
    if steps := settings.listed("step-batch-size-schedule"):
        settings.given[name] = str(steps[-1]).rpartition(":")[2]
    count, rest = divmod(total := settings.count(name, size * replicas), size * replicas)
    if not count or (rest and not settings.get("decrease-batch-size-if-needed")):
        message = f"is {total}, which is no multiple of {replicas} replicas x {size} samples."
        raise settings.refusal(
            name, f"{message} Check the number of devices, or give it with --devices."
        )
    return {"batch.micro_batch_size": size, "batch.batches_per_step": count}


def _leave_out_partial_recompute(settings: JobSettings, keys: Mapping[str, Any]) -> None:
    if keys.get("training.recompute") != "full":
        return
    blocks = settings.count(name := "recompute-num-layers", 1)
    longest = max(keys.get("pipeline.split") or [layer_count(settings)])
    if settings.get("recompute-method") != "block" and blocks > 1:
        settings.leave_out(name, BY_BLOCK)
    elif settings.get("recompute-method") == "block" and blocks < longest:
        reason = f"All blocks are recomputed here, and not just {blocks} of each stage."
        settings.leave_out(name, reason)
