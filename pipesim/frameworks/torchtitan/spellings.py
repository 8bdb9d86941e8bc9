"""The names that a TOML's keys had in earlier releases, and keys that are not torchtitan's."""

from collections.abc import Mapping
from typing import Any

from pipesim.frameworks.settings import JobSettings, flattened, typed

_PIPELINE = (
    *("degree", "schedule", "schedule_csv", "microbatch_size", "layers_per_stage"),
    *("first_stage_less_layers", "last_stage_less_layers", "expert_parallel_overlap"),
)
_KEYS = {
    "parallelism": (
        *("data_parallel_replicate_degree", "data_parallel_shard_degree", "tensor_parallel_degree"),
        *("fsdp_reshard_after_forward", "disable_loss_parallel", "enable_async_tensor_parallel"),
        *(f"pipeline_parallel_{name}" for name in _PIPELINE),
        *(f"context_parallel_{name}" for name in ("degree", "load_balancer", "rotate_method")),
        *("expert_parallel_degree", "expert_tensor_parallel_degree"),
        *("expert_parallel_comm_backend", "module_fqns_per_model_part"),
    ),
    "training": (
        *("dataset", "dataset_path", "dataloader", "steps", "gc_freq", "gc_debug", "max_norm"),
        *("local_batch_size", "global_batch_size", "seq_len", "enable_cpu_offload"),
        *("dtype", "mixed_precision_param", "mixed_precision_reduce"),
    ),
    "experimental": ("custom_import", "custom_args_module"),
}
"""Those of v0.2.2, in the tables that decide a job's layout."""
_IDLE_OLDER_KEYS = ("training.warmup_steps", "training.seed", "training.deterministic")
_OLDER_NAMES = {
    "training.batch_size": "training.local_batch_size",
    "training.compile": "compile.enable",
    "training.data_parallel_degree": "parallelism.data_parallel_shard_degree",
    "float8.recipe_name": "quantize.linear.float8.recipe_name",
    **{
        f"{table}.{name}": f"parallelism.{name}"
        for table in ("training", "experimental")
        for name in _KEYS["parallelism"]
    },
}


def canonical(given: Mapping[str, Any]) -> JobSettings:
    """Dotted, and under v0.2.2's names. A command line may have dashes."""
    config, spellings = {}, {}
    for spelling, found in flattened(given).items():
        name = spelling.removeprefix("--").replace("-", "_")
        if name in _OLDER_NAMES:
            name = _OLDER_NAMES[name]
            spellings[name] = spelling
        config[name] = found
    if typed(config.get("float8.enable_float8_linear")) is True:
        config["model.converters"] = ["float8"]
    return JobSettings(config, spellings=spellings)


def leave_out_unknown(config: JobSettings) -> None:
    """A key of another release, or a misspelt one, may have been meant to change the layout."""
    for name in config:
        table, key, *_ = (*name.split("."), "")
        if table in _KEYS and key not in _KEYS[table] and name not in _IDLE_OLDER_KEYS:
            config.leave_out(name, "torchtitan v0.2.2 has no such key, so it is not read.")
