"""The keys of torchtitan v0.2.2's TOML that say how a model trains. `models` has the model's."""

import re
from math import ceil
from typing import Any

from pipesim import limits
from pipesim.frameworks.flags import Flag, Keys, SplitJob, choice, constant, count, only, switch
from pipesim.frameworks.reading import split_keys
from pipesim.frameworks.settings import JobSettings
from pipesim.frameworks.torchtitan.split import blocks_by_stage
from pipesim.partition.split import counts_of
from pipesim.schedule.catalogue import SCHEDULES

RANKS = "parallelism.pipeline_parallel_degree"
SHARD = "parallelism.data_parallel_shard_degree"
REPLICATE = "parallelism.data_parallel_replicate_degree"
MODULES = "parallelism.module_fqns_per_model_part"
RESHARD = "parallelism.fsdp_reshard_after_forward"
_TENSOR = "parallelism.tensor_parallel_degree"
_SCHEDULE = "parallelism.pipeline_parallel_schedule"
_SCHEDULES = {
    "1F1B": "1f1b",
    "GPipe": "gpipe",
    "Interleaved1F1B": "interleaved-1f1b",
    "LoopedBFS": "looped-bfs",
    "InterleavedZeroBubble": "interleaved-zb",
    "ZBVZeroBubble": "zb-v",
    "DualPipeV": "dualpipe-v",
}
_FORMATS = {"bfloat16": "bf16", "float32": "fp32"}
_MODULE_NAMES = {"embed": "tok_embeddings", "norm": "norm", "head": "output"}
_LAYER_NAMES = {module: layer for layer, module in _MODULE_NAMES.items()} | {"lm_head": "head"}


def _pipelines(source: SplitJob) -> bool:
    return source.job.pipeline_ranks > 1


def _shards(source: SplitJob) -> int:
    """The replicas in one FSDP group."""
    job = source.job
    return job.zero_ranks // job.parallel.context if job.parallel.zero > 1 else 1


def _write_shard(source: SplitJob) -> int:
    """-1 is all that are left over, and says that it shards wherever there are more."""
    return -1 if source.job.parallel.zero > 1 and source.job.replicas == 1 else _shards(source)


def _write_modules(source: SplitJob) -> list[list[str]] | None:
    """Only where its default split would differ."""
    if not _pipelines(source):
        return None
    stages = [[layer.name for layer in stage.layers] for stage in source.partition.stages]
    usual = source.job.pipeline_ranks * SCHEDULES[str(source.job.pipeline.schedule)].chunks
    own = blocks_by_stage(source.arch.sizes.layers, usual)
    if "norm" in stages[-1] and own == [*counts_of(source.partition)]:
        return None
    return [[_MODULE_NAMES.get(x, x.replace("block.", "layers.")) for x in each] for each in stages]


def read_stages(config: JobSettings, blocks: int) -> dict[str, Any]:
    if (ranks := config.count(RANKS, 1)) == 1:
        return {"pipeline.schedule": "1f1b", "pipeline.chunks": 1}
    schedule = config.meaning(_SCHEDULE, _SCHEDULES, "1F1B")
    if config.get(name := MODULES):
        stages = _layers_of(config, blocks)
        count, split = len(stages), split_keys(stages)
    else:
        first, last = (
            config.count(f"parallelism.pipeline_parallel_{end}_stage_less_layers", 1, least=0)
            for end in ("first", "last")
        )
        count = ranks * SCHEDULES[schedule].chunks
        if config.get(name := "parallelism.pipeline_parallel_layers_per_stage") is not None:
            count = ceil((blocks + first + last) / config.count(name))
        if count > limits.STAGES or not (counts := blocks_by_stage(blocks, count, first, last)):
            raise config.refusal(RANKS, f"makes {count} stages, too many for {blocks} blocks.")
        split = {"pipeline.split": counts}
    if count % ranks or (count > ranks and SCHEDULES[schedule].chunks == 1):
        raise config.refusal(
            name, f"makes {count} stages, which {schedule} cannot run on {ranks} ranks."
        )
    return {"pipeline.schedule": schedule, "pipeline.chunks": count // ranks, **split}


def _layers_of(config: JobSettings, blocks: int) -> list[list[str]]:
    def layer(module: object) -> str:
        return _LAYER_NAMES.get(str(module)) or re.sub(r"^layers\.", "block.", str(module))

    stages = [[*map(layer, each)] for each in config.listed(MODULES) if isinstance(each, list)]
    whole = ["embed", *(f"block.{index}" for index in range(blocks)), "norm", "head"]
    if [name for stage in stages for name in stage] != whole:
        wanted = f"tok_embeddings, layers.0 to layers.{blocks - 1}, norm and output"
        raise config.refusal(MODULES, f"must have a list for each stage, with {wanted} in order.")
    return stages


def _write_converters(source: SplitJob) -> list[str] | None:
    if not source.job.model.quantized:
        return None
    kind = "mx" if source.job.runtime.fp8_recipe == "mxfp8" else "float8"
    return [f"quantize.linear.{kind}", *[f"quantize.grouped_mm.{kind}"] * bool(source.arch.moe)]


def _read_converters(found: Any, config: JobSettings) -> Keys:
    """A table under `quantize` does nothing by itself."""
    names = ",".join(map(str, config.listed("model.converters"))).split(",")
    kinds = {name.strip().rpartition(".")[2] for name in names if name}
    if kinds - {"mx", "float8"}:
        config.leave_out("model.converters", "Only the converters to fp8 are read.")
    recipes = {"tensorwise": "tensorwise", "rowwise": "rowwise", "rowwise_with_gw_hp": "rowwise"}
    if "float8" in kinds:
        recipe = config.meaning("quantize.linear.float8.recipe_name", recipes, "tensorwise")
        return {"model.matmul_dtype": "fp8", "runtime.fp8_recipe": recipe}
    return {"model.matmul_dtype": "fp8", "runtime.fp8_recipe": "mxfp8"} if "mx" in kinds else {}


def _uses_float8(source: SplitJob) -> bool:
    return bool(source.job.model.quantized) and source.job.runtime.fp8_recipe != "mxfp8"


def _gathers_float8(source: SplitJob) -> bool:
    return _uses_float8(source) and source.job.runtime.fp8_recipe != "rowwise"


def _expert_names(kind: str) -> Flag[SplitJob]:
    name = f"quantize.grouped_mm.{kind}"
    return Flag(
        f"{name}.fqns", lambda s: ["experts"] if name in (_write_converters(s) or ()) else None
    )


def _read_recompute(found: Any, config: JobSettings) -> Keys:
    modes = {"none": "none", "full": "full"} | dict.fromkeys(
        ("selective", "memory_budget"), "selective-op"
    )
    name, option = "activation_checkpoint.mode", "activation_checkpoint.selective_ac_option"
    # The word `none` reads as no value.
    policy = config.meaning(name, modes, "none" if name in config else "selective")
    if found == "memory_budget":
        config.leave_out(name, "Recompute by operator stands in for the compiler's choice.")
    elif policy == "selective-op" and config.get(option) != "op":
        if (period := config.count(option, 2)) == 1:
            return {"training.recompute": "full"}
        config.leave_out(
            option, f"Recompute by operator stands in for that of 1 block in {period}."
        )
    return {"training.recompute": None if policy == "none" else policy}


def _read_compile(is_on: Any, config: JobSettings) -> Keys:
    parts = str(config.get("compile.components", "model"))
    return {"runtime.compile": True} if is_on and "model" in parts else {}


def _read_tensor(found: Any, config: JobSettings) -> Keys:
    tensor = config.count(_TENSOR, 1)
    splits_sequence = config.get("parallelism.enable_sequence_parallel", True)
    return {"parallel.tensor": tensor, "parallel.sequence": tensor > 1 and bool(splits_sequence)}


def _read_expert_tensor(found: Any, config: JobSettings) -> Keys:
    """Without expert ranks, the tensor ranks split each expert."""
    spreads = config.count("parallelism.expert_parallel_degree", 1) > 1
    name = "parallelism.expert_tensor_parallel_degree" if spreads else _TENSOR
    return {"parallel.expert_tensor": config.count(name, 1)}


def _local_batch(source: SplitJob) -> int:
    """Without a pipeline, it is one micro-batch, and the others are accumulation."""
    job = source.job
    return job.batch.micro_batch_size * (job.micro_batches if _pipelines(source) else 1)


HAS_EXPERTS = "model.has_experts"
"""No key of the TOML: the reader sets it from the flavor."""
CONFIG: tuple[Flag[SplitJob], ...] = (
    Flag("model.converters", _write_converters, _read_converters),
    Flag("optimizer.name", lambda s: "AdamW", lambda *_: {"training.optimizer": "adamw"}),
    constant("optimizer.lr", "training.lr", when=lambda s: s.states("training.lr"), absent=8e-4),
    # These are written because its defaults differ from a scenario's.
    Flag("optimizer.beta2", lambda s: 0.999),
    constant(
        "optimizer.weight_decay",
        "training.weight_decay",
        write=lambda s: s.get("training.decay_rate"),
        absent=0.1,
    ),
    Flag("training.local_batch_size", _local_batch),
    Flag("training.global_batch_size", lambda s: s.job.global_batch_size),
    count("training.seq_len", "batch.seq", absent=2048),
    Flag(
        "training.max_norm",
        lambda s: s.get("training.clip_grad_norm") or float("inf"),
        lambda norm, config: {
            "training.clip_grad_norm": None
            if norm == float("inf")
            else config.number("training.max_norm", 1) or None
        },
        is_vital=False,
    ),
    choice("training.mixed_precision_param", "model.dtype", _FORMATS, absent="bf16"),
    Flag(
        "training.dtype",
        lambda s: (
            "bfloat16" if s.job.dtype == "bf16" and not s.get("training.master_weights") else None
        ),
        lambda found, _: {"training.master_weights": False} if found == "bfloat16" else {},
    ),
    Flag(REPLICATE, lambda s: s.job.replicas // _shards(s)),
    Flag(SHARD, _write_shard),
    Flag(RESHARD, lambda s: "never" if s.job.parallel.zero == 2 else None),
    Flag(_TENSOR, lambda s: s.job.parallel.tensor, _read_tensor),
    switch("parallelism.enable_async_tensor_parallel", {"runtime.overlap.tensor": True}),
    count("parallelism.context_parallel_degree", "parallel.context"),
    count(RANKS, "parallel.pipeline", absent=1),
    *only(
        _pipelines,
        RANKS,
        Flag(_SCHEDULE, choice(_SCHEDULE, "pipeline.schedule", _SCHEDULES).write),
        Flag(
            "parallelism.pipeline_parallel_microbatch_size", lambda s: s.job.batch.micro_batch_size
        ),
        Flag(MODULES, _write_modules),
    ),
    *only(
        lambda s: s.arch.moe,
        HAS_EXPERTS,
        count("parallelism.expert_parallel_degree", "parallel.expert"),
        Flag(
            "parallelism.expert_tensor_parallel_degree",
            lambda s: s.job.parallel.expert_tensor if s.job.parallel.expert > 1 else None,
            _read_expert_tensor,
        ),
        choice(
            "parallelism.expert_parallel_comm_backend",
            "runtime.expert_dispatch",
            {"standard": "all-to-all", "deepep": "deepep"},
        ),
        Flag(
            "parallelism.pipeline_parallel_expert_parallel_overlap",
            lambda s: s.job.hides_dispatch if s.job.pipeline.schedule == "dualpipe-v" else None,
        ),
        switch("debug.moe_force_load_balance", {"runtime.routing": "balanced"}),
    ),
    Flag(
        "activation_checkpoint.mode",
        lambda s: s.get("training.recompute").removesuffix("-op"),
        _read_recompute,
    ),
    Flag(
        "activation_checkpoint.selective_ac_option",
        lambda s: "op" if s.get("training.recompute") == "selective-op" else None,
    ),
    Flag("compile.enable", lambda s: s.job.runtime.compile, _read_compile),
    Flag(
        "quantize.linear.float8.recipe_name",
        lambda s: "rowwise" if _uses_float8(s) and not _gathers_float8(s) else None,
    ),
    switch("quantize.linear.float8.enable_fsdp_float8_all_gather", {}, when=_gathers_float8),
    switch(
        "quantize.linear.float8.precompute_float8_dynamic_scale_for_fsdp", {}, when=_gathers_float8
    ),
    Flag(
        "quantize.linear.float8.filter_fqns",
        lambda s: ["output", "router.gate"] if _uses_float8(s) else None,
    ),
    _expert_names("float8"),
    _expert_names("mx"),
)
