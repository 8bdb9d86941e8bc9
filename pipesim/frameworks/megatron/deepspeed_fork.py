"""Where Megatron-DeepSpeed 4efb479d differs from Megatron-LM, beyond its spellings."""

from collections.abc import Mapping
from typing import Any

from pipesim.frameworks import FRAMEWORKS, flags
from pipesim.frameworks.megatron.left_out import BY_BLOCK
from pipesim.frameworks.settings import NOT_OFFLOADED, JobSettings, flattened

_ATTENTION = {
    "use-flash-attn-v2": "flash-2",
    "use-flash-attn-builder": "flash-2",
    **dict.fromkeys(("use-flash-attn", "use-flash-attn-v1", "use-flash-attn-triton"), "flash-1"),
}
_OWN_NAMES = (
    "num-key-value-heads",
    "no-pipeline-parallel",
    "ds-sequence-parallel-size",
    "use-flash-attn-v2",
)
_FROM_CONFIG = ("parallel.zero", "runtime.overlap", "training.loss_scale", "training.lr")
_LEFT_OUT = {
    "zero_optimization.offload_optimizer.device": NOT_OFFLOADED,
    "zero_optimization.offload_param.device": NOT_OFFLOADED,
    "zero_optimization.cpu_offload": NOT_OFFLOADED,
    "zero_optimization.zero_quantized_weights": "Weights are gathered in 16 bits here.",
    "zero_optimization.zero_quantized_gradients": "Gradients are reduced unquantized here.",
    "curriculum_learning.enabled": "Sequences have their full length here.",
}


def has_fork_arguments(settings: JobSettings) -> bool:
    """A job on Megatron-Core never counts, since some of its forks have borrowed these names."""
    is_core = (
        settings.get("use-mcore-models") or settings.get("transformer-impl") == "transformer_engine"
    )
    return not is_core and any(name in settings for name in _OWN_NAMES)


def add_defaults(settings: JobSettings) -> None:
    """The fork's own defaults, under Megatron-LM's names."""
    splits_experts = settings.get("enable-expert-tensor-parallelism")
    overlaps = settings.get("overlap-p2p-communication") or settings.get("overlap-p2p-comm")
    defaults = {
        "no-overlap-p2p-communication": not overlaps,
        "expert-interval": 2,
        "moe-router-topk": 1,
        "moe-token-dispatcher-type": "alltoall",
        "moe-pad-expert-input-to-capacity": not settings.get("disable-moe-token-dropping"),
        "cp-comm-type": "a2a",
        **({} if splits_experts else {"expert-tensor-parallel-size": 1}),
    }
    settings.given = defaults | settings.given


def kernel_keys(settings: JobSettings) -> dict[str, Any]:
    kernels = (kernel for name, kernel in _ATTENTION.items() if settings.get(name))
    return {"runtime.attention": next(kernels, "unfused")}


def engine_keys(
    settings: JobSettings, json: Mapping[str, Any] | None, replicas: int
) -> dict[str, Any]:
    """DeepSpeed's engine follows its JSON, whatever the arguments say. So that sets the batch."""
    keys: dict[str, Any] = {"runtime.framework": "deepspeed", "runtime.overlap": None}
    keys |= {"training.loss_scale": None, "runtime.gradient_dtype": None}
    if json is None:
        settings.notes.append("DeepSpeed's JSON was not given, so the arguments stand in for it.")
        return keys | {"parallel.zero": int(settings.number("zero-stage", 1))}
    config = JobSettings({name: each for name, each in flattened(json).items() if each != "auto"})
    config.left_out = settings.left_out
    if str(config.get("optimizer.type")).lower() in ("adam", "fusedadam"):
        config.given["optimizer.type"] = "AdamW"
    found = flags.read(FRAMEWORKS["deepspeed"].flags, config)
    keys |= {"parallel.zero": 0} | {key: found[key] for key in _FROM_CONFIG if key in found}
    if keys["parallel.zero"] < 2:
        keys["runtime.overlap"] = None
    elif "runtime.overlap" not in found and keys["parallel.zero"] == 3:
        keys["runtime.overlap"] = ["data"]
    if found["model.dtype"] != "fp32":
        keys["model.dtype"] = found["model.dtype"]
    if found["model.dtype"] != "fp16":
        keys["training.loss_scale"] = None
    interval = config.count(name := "pipeline.activation_checkpoint_interval", 0, least=0)
    if interval and not settings.get("no-pipeline-parallel"):
        keys["training.recompute"] = "full"
        if interval > 1:
            config.leave_out(name, BY_BLOCK)
    keys["training.clip_grad_norm"] = config.number("gradient_clipping", 1.0) or None
    keys["runtime.gradient_dtype"] = config.get("data_types.grad_accum_dtype")
    if isinstance(shard := config.get("zero_optimization.mics_shard_size"), int) and shard > 0:
        keys["parallel.shard"] = shard
    _set_batch(settings, found, replicas)
    config.leave_out_if_set(_LEFT_OUT)
    return keys


def _set_batch(settings: JobSettings, found: Mapping[str, Any], replicas: int) -> None:
    """Any two of the JSON's three sizes give the third."""
    total, count = found.get("batch.global_size"), found.get("batch.batches_per_step")
    size = found.get("batch.micro_batch_size") or (total and count and total // count // replicas)
    if size:
        settings.given["micro-batch-size"] = size
    if count and not total:
        total = count * replicas * settings.count("micro-batch-size")
    if total:
        settings.given["global-batch-size"] = total
