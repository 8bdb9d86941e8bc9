"""The arguments of pretrain_gpt.py that say how a model trains.

Names and rules are those of Megatron-LM d98e8a64dd. `model` has those of the model itself.
"""

from typing import Any

from pipesim.frameworks.base import has_own_recompute_modules
from pipesim.frameworks.flags import (
    Flag,
    Keys,
    SplitJob,
    choice,
    constant,
    count,
    only,
    switch,
)
from pipesim.frameworks.megatron.precision import KERNELS, PRECISION
from pipesim.frameworks.megatron.stages import LAYOUT, layout
from pipesim.frameworks.settings import JobSettings
from pipesim.job import Job

_STRATEGIES = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
_CONTEXT_EXCHANGES = {
    "p2p": "ring",
    "a2a": "all-to-all",
    "allgather": "all-gather",
    "all_gather": "all-gather",
}
"""The last word for an exchange is the one that is written."""
_MODULES = ("core_attn", "mlp", "moe", "moe_act", "layernorm", "mla_up_proj")


def zero_stage(job: Job) -> int:
    """0 where there is nothing to shard over."""
    return job.parallel.zero if job.weight_replicas > 1 else 0


def _prediction_layers(source: SplitJob) -> int:
    return int(source.get("training.mtp_layers") or source.arch.sizes.extra_heads)


def _zero(source: SplitJob) -> int:
    return zero_stage(source.job)


def _splits_sequence(source: SplitJob) -> bool:
    return source.job.parallel.sequence and source.job.parallel.tensor > 1


def _read_sequence(is_on: Any, settings: JobSettings) -> Keys:
    return {
        "parallel.sequence": bool(is_on) and settings.count("tensor-model-parallel-size", 1) > 1
    }


def _read_fsdp2(is_on: Any, settings: JobSettings) -> Keys:
    keeps_weights = settings.get("torch-fsdp2-no-reshard-after-forward")
    return (
        {"parallel.zero": 2 if keeps_weights else 3, "runtime.overlap.data": True} if is_on else {}
    )


def _read_strategy(found: Any, settings: JobSettings) -> Keys:
    zero = settings.meaning("data-parallel-sharding-strategy", _STRATEGIES, "optim_grads_params")
    return {"parallel.zero": zero, "runtime.overlap.data": zero > 1 or None}


def _read_context_exchange(found: Any, settings: JobSettings) -> Keys:
    if settings.count("context-parallel-size", 1) == 1:
        return {}
    first, *others = map(str, settings.listed("cp-comm-type") or ["p2p"])
    if first not in _CONTEXT_EXCHANGES or {*others} - {first}:
        settings.leave_out("cp-comm-type", "All blocks exchange their keys in one way.")
    return {"runtime.context_exchange": _CONTEXT_EXCHANGES.get(first, "ring")}


def _write_context_exchange(source: SplitJob) -> str | None:
    words = {exchange: word for word, exchange in _CONTEXT_EXCHANGES.items()}
    is_used = source.job.parallel.context > 1 or source.states("runtime.context_exchange")
    return words[source.job.runtime.context_exchange] if is_used else None


def _write_groups(source: SplitJob) -> int | None:
    groups = source.job.weight_replicas // source.job.zero_ranks
    return groups if groups > 1 else None


_PARALLELISM: list[Flag[SplitJob]] = [
    count("tensor-model-parallel-size", "parallel.tensor"),
    Flag("sequence-parallel", lambda s: _splits_sequence(s) or None, _read_sequence),
    count("context-parallel-size", "parallel.context", when=lambda s: s.job.parallel.context > 1),
    Flag("cp-comm-type", _write_context_exchange, _read_context_exchange),
    count("pipeline-model-parallel-size", "parallel.pipeline", absent=1),
    Flag(LAYOUT, lambda s: layout(s.partition) if s.job.pipeline_ranks > 1 else None),
    switch(
        "no-overlap-p2p-communication",
        {"runtime.overlap.pipeline": False},
        {"runtime.overlap.pipeline": True},
        when=lambda s: s.job.interleaves and not s.job.runtime.overlaps("pipeline"),
    ),
    switch(
        "tp-comm-overlap",
        {"runtime.overlap.tensor": True},
        when=lambda s: s.get("runtime.overlap.tensor") and _splits_sequence(s),
    ),
    switch("overlap-grad-reduce", {"runtime.overlap.data": True}),
    switch("overlap-param-gather", {}, when=lambda s: s.get("runtime.overlap.data") and _zero(s)),
    switch(
        "use-distributed-optimizer",
        {"parallel.zero": 1},
        when=lambda s: _zero(s) or (s.job.parallel.zero and s.get("training.optimizer") != "sgd"),
    ),
    Flag("num-distributed-optimizer-instances", _write_groups),
    Flag("use-torch-fsdp2", read=_read_fsdp2),
    *only(
        lambda s: _zero(s) > 1,
        "use-megatron-fsdp",
        Flag("use-megatron-fsdp", lambda s: True),
        Flag("data-parallel-sharding-strategy", lambda s: [*_STRATEGIES][_zero(s)], _read_strategy),
        Flag("ckpt-format", lambda s: "fsdp_dtensor"),
    ),
]


def _read_expert_tensor(found: Any, settings: JobSettings) -> Keys:
    tensor = settings.count("tensor-model-parallel-size", 1)
    return {"parallel.expert_tensor": settings.count("expert-tensor-parallel-size", tensor)}


def _read_capacity(pads: Any, settings: JobSettings) -> Keys:
    factor = settings.get(name := "moe-expert-capacity-factor")
    if factor and not (pads and factor == 1):
        reason = "Experts either take all their tokens, or are padded to a capacity of 1."
        settings.leave_out(name, reason)
    return {"runtime.routing": "padded"} if pads else {}


def _aux_loss(source: SplitJob) -> float:
    stated = source.get("training.aux_loss")
    return float((source.arch.sizes.aux_loss if stated is None else stated) or 0)


def _read_aux_loss(found: Any, settings: JobSettings) -> Keys:
    kinds = settings.listed("moe-router-load-balancing-type") or ["aux_loss"]
    weights = zip(kinds, settings.listed("moe-aux-loss-coeff"), strict=False)
    return {
        "training.aux_loss": next((x for kind, x in weights if x and "aux_loss" in str(kind)), None)
    }


_DISPATCHERS = {"alltoall": "all-to-all", "allgather": "all-gather", "flex": "deepep"}
_EXPERTS: list[Flag[SplitJob]] = only(
    lambda s: s.arch.moe,
    "num-experts",
    count("expert-model-parallel-size", "parallel.expert"),
    Flag(
        "expert-tensor-parallel-size", lambda s: s.job.parallel.expert_tensor, _read_expert_tensor
    ),
    choice(
        "moe-token-dispatcher-type",
        "runtime.expert_dispatch",
        _DISPATCHERS | {"alltoall_seq": "all-to-all"},
        absent="all-gather",
    ),
    # DeepEP sends the routing weights only in fp32.
    Flag(
        "moe-router-dtype", lambda s: "fp32" if s.job.runtime.expert_dispatch == "deepep" else None
    ),
    switch("moe-grouped-gemm", {"runtime.grouped_gemm": True}, {"runtime.grouped_gemm": False}),
    switch("moe-router-force-load-balancing", {"runtime.routing": "balanced"}),
    Flag(
        "moe-expert-capacity-factor", lambda s: 1.0 if s.job.runtime.routing == "padded" else None
    ),
    Flag(
        "moe-pad-expert-input-to-capacity",
        lambda s: s.job.runtime.routing == "padded" or None,
        _read_capacity,
    ),
    switch("overlap-moe-expert-parallel-comm", {"runtime.overlap.expert": True}),
    Flag("moe-router-load-balancing-type", lambda s: "aux_loss" if _aux_loss(s) else "none"),
    Flag("moe-aux-loss-coeff", lambda s: _aux_loss(s) or None, _read_aux_loss, is_vital=False),
)


def _recomputes(source: SplitJob, policy: str) -> bool:
    return bool(source.get("training.recompute") == policy)


def _write_modules(source: SplitJob) -> list[str] | None:
    modules: list[str] = source.get("training.recompute_modules")
    return modules if has_own_recompute_modules(source.job) else None


def _read_modules(found: Any, settings: JobSettings) -> Keys:
    if settings.get("recompute-granularity") != "selective":
        return {}
    modules = settings.listed("recompute-modules") or ["core_attn"]
    modules += ["moe"] * bool(settings.get("moe-layer-recompute") and "moe" not in modules)
    if others := [str(each) for each in modules if each not in _MODULES]:
        settings.leave_out("recompute-modules", f"There is no recompute of {', '.join(others)}.")
    known = [each for each in modules if each in _MODULES]
    if not known:
        return {"training.recompute": "none"}
    return {"training.recompute_modules": None if known == ["core_attn"] else known}


# Most of these are written because Megatron's default differs from a scenario's.
_TRAINING: list[Flag[SplitJob]] = [
    count("seq-length", "batch.seq"),
    count("micro-batch-size", "batch.micro_batch_size"),
    Flag("global-batch-size", lambda s: s.job.global_batch_size),
    Flag(
        "mtp-num-layers",
        lambda s: _prediction_layers(s) or None,
        lambda _, given: {"training.mtp_layers": given.count("mtp-num-layers", 0, least=0) or None},
    ),
    # It divides this among the layers, whose losses each count in full here.
    Flag("mtp-loss-scaling-factor", lambda s: float(_prediction_layers(s)) or None),
    Flag(
        "optimizer",
        lambda s: "sgd" if s.get("training.optimizer") == "sgd" else "adam",
        lambda name, _: {"training.optimizer": "sgd" if name == "sgd" else "adamw"},
    ),
    Flag("sgd-momentum", lambda s: 0.0 if s.get("training.optimizer") == "sgd" else None),
    constant("lr", "training.lr", when=lambda s: s.states("training.lr")),
    Flag("lr-decay-style", lambda s: "constant" if s.states("training.lr") else None),
    constant(
        "weight-decay",
        "training.weight_decay",
        write=lambda s: s.get("training.decay_rate"),
        absent=0.01,
    ),
    Flag(
        "clip-grad",
        lambda s: s.get("training.clip_grad_norm") or 0.0,
        lambda _, settings: {"training.clip_grad_norm": settings.number("clip-grad", 1.0) or None},
        is_vital=False,
    ),
    switch("calculate-per-token-loss", {"runtime.loss_scaling": "per-token"}),
    choice(
        "recompute-granularity", "training.recompute", {"selective": "selective", "full": "full"}
    ),
    Flag("recompute-modules", _write_modules, _read_modules),
    Flag("recompute-method", lambda s: "uniform" if _recomputes(s, "full") else None),
    Flag("recompute-num-layers", lambda s: 1 if _recomputes(s, "full") else None),
]


ARGUMENTS = (*PRECISION, *_PARALLELISM, *_EXPERTS, *_TRAINING, *KERNELS)
