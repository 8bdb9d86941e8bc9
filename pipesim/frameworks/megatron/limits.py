"""What Megatron asserts of a job's degrees and switches."""

from collections.abc import Iterator

from pipesim.formats import NARROW_FORMATS
from pipesim.frameworks.base import Rule
from pipesim.job import Job
from pipesim.model.graph import Graph


def rules(job: Job, graph: Graph | None) -> Iterator[Rule]:
    if not (training := job.training):
        return
    runtime = job.runtime
    modules = training.recompute_modules if training.recompute == "selective" else []
    yield (
        "training.master_weights",
        not training.master_weights and job.dtype in NARROW_FORMATS,
        "its optimizers always keep master weights. Remove `training.master_weights`",
    )
    yield (
        "parallel.zero",
        training.optimizer == "sgd" and job.parallel.zero and job.weight_replicas > 1,
        "its distributed optimizer takes Adam, not SGD. Use adamw, or `parallel.zero: 0`",
    )
    yield (
        "runtime.fp8_recipe",
        runtime.fp8_recipe == "rowwise",
        "it has no rowwise fp8_recipe. Use tensorwise, blockwise or mxfp8",
    )
    if not graph or not (sizes := graph.transformer):
        return
    yield (
        "training.recompute_modules",
        "mla_up_proj" in modules and not sizes.kv_lora_rank,
        "it recomputes mla_up_proj only in latent attention. Remove that",
    )
    yield (
        "training.recompute_modules",
        "moe_act" in modules and not (graph.expert_weights and runtime.grouped_gemm),
        "it recomputes moe_act only in grouped experts. Remove that",
    )
    attention_drops, hidden_drops = (
        rate if job.model.dropout is None else job.model.dropout
        for rate in (sizes.attention_dropout, sizes.residual_dropout)
    )
    redraws = (attention_drops and "core_attn" in modules) or (
        hidden_drops and {"mlp", "moe"} & {*modules}
    )
    yield (
        "runtime.cuda_graphs",
        runtime.cuda_graphs and redraws,
        "its cuda_graphs cannot recompute a module that has dropout. Turn one of them off",
    )
    if graph.expert_weights:
        yield from _expert_rules(job, sizes.ffn_bias)


def _expert_rules(job: Job, has_bias: bool) -> Iterator[Rule]:
    parallel, runtime = job.parallel, job.runtime
    yield (
        "parallel.sequence",
        parallel.tensor > 1 and not parallel.sequence,
        "it trains experts on tensor ranks only with `parallel.sequence`. Turn that on",
    )
    yield (
        "parallel.expert_tensor",
        has_bias and parallel.expert_tensor > 1,
        "it cannot split an expert that has biases. Set `parallel.expert_tensor` to 1",
    )
    yield (
        "runtime.expert_dispatch",
        runtime.expert_dispatch == "deepep"
        and (runtime.routing == "padded" or not job.spreads_experts),
        "its deepep needs experts on several ranks, and no padding. Use all-to-all",
    )
    yield (
        "runtime.cuda_graphs",
        runtime.cuda_graphs
        and runtime.routing != "padded"
        and job.training
        and job.training.recompute == "full",
        "its cuda_graphs can recompute whole blocks only if the experts are padded",
    )


def can_hide_dispatch(job: Job) -> bool:
    """Whether `overlap_moe_expert_parallel_comm` is allowed."""
    training = job.training
    if not training or not (job.interleaves or job.pipeline_ranks == 1):
        return False
    repeats_experts = training.recompute == "full" or (
        training.recompute == "selective" and "moe" in training.recompute_modules
    )
    return (
        not repeats_experts
        and job.parallel.expert > 1
        and training.mtp_layers <= 1
        and job.dtype in NARROW_FORMATS
        and job.runtime.expert_dispatch != "all-gather"
    )
