"""From torchtitan's TOML or its printed config to a job."""

from collections.abc import Mapping
from math import prod
from typing import Any

from pipesim.frameworks import flags
from pipesim.frameworks.reading import Reading, replica_degrees, replicas_on
from pipesim.frameworks.settings import NOT_OFFLOADED, JobSettings
from pipesim.frameworks.torchtitan import printed
from pipesim.frameworks.torchtitan.config import (
    CONFIG,
    HAS_EXPERTS,
    REPLICATE,
    RESHARD,
    SHARD,
    read_stages,
)
from pipesim.frameworks.torchtitan.models import sizes_of
from pipesim.frameworks.torchtitan.spellings import canonical, leave_out_unknown

_LEFT_OUT = {
    "training.enable_cpu_offload": NOT_OFFLOADED,
    "optimizer.early_step_in_backward": "The update follows the last backward pass here.",
    "parallelism.disable_loss_parallel": "Tensor ranks share the loss here.",
    "parallelism.pipeline_parallel_schedule_csv": "Give that file as `pipeline.schedule`.",
    "fault_tolerance.enable": "All replicas reduce in every step here.",
}


def read_config(given: Mapping[str, Any], devices: int | None, vocab: int | None) -> Reading:
    config = canonical(given)
    newer: dict[str, Any] = {}
    if printed.is_printed(config):
        sizes = printed.read_sizes(config)
        newer = printed.translate(config)
    else:
        model = str(config.get("model.name", "llama3"))
        flavor = str(config.get("model.flavor", "debugmodel"))
        sizes = sizes_of(model, flavor, config.count("training.seq_len", 2048))
        leave_out_unknown(config)
    sizes["vocab"] = vocab or sizes.get("vocab")
    config.given[HAS_EXPERTS] = "experts" in sizes
    keys = {"runtime.framework": "torchtitan", **flags.read(CONFIG, config), **newer}
    keys |= read_stages(config, sizes["layers"])
    keys |= _replicas(config, keys, devices)
    keys |= _batch(config, keys)
    keys["runtime.overlap"] = _overlap(config, keys)
    config.leave_out_if_set(_LEFT_OUT)
    return Reading.of(sizes, keys, config)


def _replicas(config: JobSettings, keys: Mapping[str, Any], devices: int | None) -> dict[str, Any]:
    groups = config.count(REPLICATE, 1)
    shard = None if config.get(SHARD, -1) == -1 else config.count(SHARD)
    if shard:
        replica = prod(replica_degrees(keys).values())
        if devices not in (None, stated := shard * groups * replica):
            message = f"makes {stated} devices with the other degrees, and not {devices}."
            raise config.refusal(SHARD, f"{message} Leave out --devices.")
        devices = stated
    replicas = replicas_on(devices, keys)
    if replicas % groups:
        raise config.refusal(
            REPLICATE, f"does not divide the {replicas} replicas. Check --devices."
        )
    # Context and expert ranks bring FSDP with them.
    is_whole = shard == 1 or (groups > 1 and groups == replicas)
    is_whole &= keys.get("parallel.context", 1) == keys.get("parallel.expert", 1) == 1
    zero = config.meaning(RESHARD, {"default": 3, "always": 3, "never": 2}, "default")
    if config.get(RESHARD) == "always" and keys["parallel.pipeline"] > 1:
        config.leave_out(RESHARD, "A stage of a pipeline keeps its weights gathered here.")
    return {
        "hardware.count": devices,
        "parallel.data": replicas,
        "parallel.zero": 0 if is_whole else zero,
        "parallel.shard": replicas // groups if groups > 1 and not is_whole else None,
    }


def _batch(config: JobSettings, keys: Mapping[str, Any]) -> dict[str, int]:
    """A larger global batch repeats the local one, and with it the whole pipeline."""
    local, replicas = config.count("training.local_batch_size", 8), keys["parallel.data"]
    name, rounds = "training.global_batch_size", 1
    if config.get(name, -1) != -1:
        rounds, rest = divmod(config.count(name), local * replicas)
        if rest:
            message = f"is no multiple of {replicas} replicas x {local} samples. Check --devices."
            raise config.refusal(name, message)
    if keys["parallel.pipeline"] == 1:
        return {"batch.micro_batch_size": local, "batch.batches_per_step": rounds}
    size = config.count(name := "parallelism.pipeline_parallel_microbatch_size", 1)
    if local % size:
        raise config.refusal(name, f"does not divide the local batch of {local}.")
    return {
        "batch.micro_batch_size": size,
        "batch.batches_per_step": local // size,
        "batch.rounds": rounds,
    }


def _overlap(config: JobSettings, keys: Mapping[str, Any]) -> list[str] | None:
    """None where it is the framework's default."""
    can_pair = keys["pipeline.schedule"] == "dualpipe-v" and keys.get("parallel.expert", 1) > 1
    pairs = can_pair and config.get("parallelism.pipeline_parallel_expert_parallel_overlap", True)
    hides_tensor = "tensor" in keys.get("runtime.overlap", ()) and keys["parallel.tensor"] > 1
    if not hides_tensor and bool(pairs) == can_pair:
        return None
    return ["tensor"] * hides_tensor + ["data", "pipeline"] + ["expert"] * bool(pairs)
