"""The arguments of pretrain_gpt.py. Names and rules are those of Megatron-LM d98e8a64dd."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from pipesim.frameworks.flags import Flag, Keys, Settings, SplitJob, choice, switch, value
from pipesim.job import Job
from pipesim.model.families import FAMILIES
from pipesim.model.families.base import Family
from pipesim.model.families.blocks import AttentionSpec, BlockSpec, FfnSpec, Sizes
from pipesim.model.families.special_parts import special_parts
from pipesim.ops.norms import LayerNorm
from pipesim.partition.stages import Partition

_SIZES = "model.transformer"
_LETTERS = {"embed": "E", "norm": "", "head": "L"}
# pretrain_gpt.py takes --rope-scaling-factor, but never passes it on to the model.
_LLAMA3_SCALING = {
    "factor": 8,
    "low_frequency_factor": 1,
    "high_frequency_factor": 4,
    "original_positions": 8192,
}


def layout(partition: Partition) -> str:
    """E is the embedding, t a block, and L the final norm with the head and the loss."""
    return "|".join(
        "".join(_LETTERS.get(layer.name, "t") for layer in stage.layers)
        for stage in partition.stages
    )


def _read_layout(text: str | None, settings: Settings) -> Keys:
    if text is None:
        return {}
    split = [stage.count("t") for stage in text.split("|")]
    interleaves = len(split) > int(settings["pipeline-model-parallel-size"])
    return {
        "pipeline.split": split,
        "pipeline.schedule": "interleaved-1f1b" if interleaves else "1f1b",
        "runtime.overlap.pipeline": interleaves,
    }


def _family(source: SplitJob) -> Family:
    return FAMILIES[source.sizes.family]


def _has_plain_blocks(sizes: Sizes) -> bool:
    """Whether they are all alike, and hold nothing that the sizes do not say."""
    first, *others = {FAMILIES[sizes.family].block(sizes, index) for index in range(sizes.layers)}
    attention = AttentionSpec.of(sizes, packs_qkv=first.attention.packs_qkv)
    return not others and first == BlockSpec(attention, FfnSpec.of(sizes, gated=_is_gated(sizes)))


def _is_gated(sizes: Sizes) -> bool:
    ffn = FAMILIES[sizes.family].block(sizes, 0).ffn
    return not isinstance(ffn, FfnSpec) or ffn.gated


def _is_grouped(source: SplitJob) -> bool:
    return source.sizes.kv_heads != source.sizes.heads


def _scales_rope(source: SplitJob) -> str | None:
    scaling = source.sizes.rope_scaling
    return scaling.kind if scaling else None


def _read_linear_rope(factor: Any, settings: Settings) -> Keys:
    return {f"{_SIZES}.rope_scaling": factor and {"kind": "linear", "factor": factor}}


def _read_gelu(is_unfused: bool | None, settings: Settings) -> Keys:
    """The kernel that fuses the bias with GELU is the tanh form."""
    is_exact = is_unfused or "disable-bias-linear" in settings
    return {f"{_SIZES}.activation": "gelu" if is_exact else "gelu_tanh"}


def _biases(present: bool) -> Keys:
    return {f"{_SIZES}.{name}": present for name in ("qkv_bias", "output_bias", "ffn_bias")}


def _dropout(name: str, *keys: str) -> Flag:
    def write(source: SplitJob) -> float:
        rate = source.job.model.dropout
        return getattr(source.sizes, keys[0]) if rate is None else rate

    def read(rate: Any, settings: Settings) -> Keys:
        return {f"{_SIZES}.{key}": 0.1 if rate is None else rate for key in keys}

    return Flag(name, write, read)


def _zero(source: SplitJob) -> int:
    return source.job.parallel.zero if source.job.replicas > 1 else 0


def _splits_sequence(source: SplitJob) -> bool:
    return source.job.parallel.sequence and source.job.parallel.tensor > 1


def _is_fp16(source: SplitJob) -> bool:
    return source.job.dtype == "fp16"


def _recomputes_blocks(source: SplitJob) -> bool:
    return bool(source.get("training.recompute") == "full")


_SHARDING_STRATEGIES = {2: "optim_grads", 3: "optim_grads_params"}
_SHARDING = choice("data-parallel-sharding-strategy", "parallel.zero", _SHARDING_STRATEGIES)

_MODEL = (
    value("num-layers", f"{_SIZES}.layers"),
    value("hidden-size", f"{_SIZES}.hidden"),
    value("ffn-hidden-size", f"{_SIZES}.ffn"),
    value("num-attention-heads", f"{_SIZES}.heads"),
    value("kv-channels", f"{_SIZES}.head_width"),
    switch("group-query-attention", {}, when=_is_grouped),
    value("num-query-groups", f"{_SIZES}.kv_heads", when=_is_grouped),
    value("vocab-size", f"{_SIZES}.vocab"),
    switch(
        "untie-embeddings-and-output-weights", {f"{_SIZES}.tied": False}, {f"{_SIZES}.tied": True}
    ),
    value("seq-length", "batch.seq"),
    value(
        "max-position-embeddings",
        f"{_SIZES}.positions",
        write=lambda s: max(s.sizes.positions or 0, s.job.batch.seq or 0),
    ),
    Flag("position-embedding-type", lambda s: "rope" if _family(s).rotary else "learned_absolute"),
    value(
        "rotary-base",
        f"{_SIZES}.rope_theta",
        write=lambda s: s.sizes.rope_theta and int(s.sizes.rope_theta),
    ),
    switch(
        "use-rope-scaling",
        {f"{_SIZES}.rope_scaling": {"kind": "llama3", **_LLAMA3_SCALING}},
        when=lambda s: _scales_rope(s) == "llama3",
    ),
    Flag(
        "rope-scaling-factor",
        lambda s: s.get(f"{_SIZES}.rope_scaling.factor") if _scales_rope(s) == "llama3" else None,
    ),
    Flag(
        "rotary-seq-len-interpolation-factor",
        lambda s: (
            int(s.get(f"{_SIZES}.rope_scaling.factor")) if _scales_rope(s) == "linear" else None
        ),
        _read_linear_rope,
    ),
    Flag("no-bias-gelu-fusion", lambda s: s.sizes.activation == "gelu" or None, _read_gelu),
    switch(
        "swiglu",
        {f"{_SIZES}.family": "llama", f"{_SIZES}.activation": "silu"},
        {f"{_SIZES}.family": "gpt2"},
        when=lambda s: _is_gated(s.sizes),
    ),
    Flag("normalization", lambda s: "LayerNorm" if _family(s).norm is LayerNorm else "RMSNorm"),
    value("norm-epsilon", f"{_SIZES}.norm_epsilon", absent=1e-5),
    switch("disable-bias-linear", _biases(False), _biases(True), lambda s: not s.sizes.ffn_bias),
    switch(
        "add-qkv-bias",
        {f"{_SIZES}.qkv_bias": True},
        when=lambda s: s.sizes.qkv_bias and not s.sizes.ffn_bias,
    ),
    _dropout("hidden-dropout", "residual_dropout", "embedding_dropout"),
    _dropout("attention-dropout", "attention_dropout"),
    switch("bf16", {"model.dtype": "bf16"}),
    switch("fp16", {"model.dtype": "fp16"}),
)
_PARALLELISM = (
    value("tensor-model-parallel-size", "parallel.tensor"),
    switch("sequence-parallel", {"parallel.sequence": True}, when=_splits_sequence),
    value("pipeline-model-parallel-size", "parallel.pipeline", absent=1),
    Flag(
        "pipeline-model-parallel-layout",
        lambda s: layout(s.partition) if s.job.pipeline_ranks > 1 else None,
        _read_layout,
    ),
    switch("use-distributed-optimizer", {"parallel.zero": 1}, when=_zero),
    switch("use-megatron-fsdp", {}, when=lambda s: _zero(s) > 1),
    _SHARDING._replace(write=lambda s: _SHARDING_STRATEGIES.get(_zero(s))),
    Flag("ckpt-format", lambda s: "fsdp_dtensor" if _zero(s) > 1 else None),
    switch("overlap-grad-reduce", {"runtime.overlap.data": True}),
    switch("overlap-param-gather", {}, when=lambda s: s.get("runtime.overlap.data") and _zero(s)),
    switch(
        "tp-comm-overlap",
        {"runtime.overlap.tensor": True},
        when=lambda s: s.get("runtime.overlap.tensor") and _splits_sequence(s),
    ),
    switch(
        "no-overlap-p2p-communication",
        {"runtime.overlap.pipeline": False},
        when=lambda s: s.job.interleaves and not s.job.runtime.overlaps("pipeline"),
    ),
    choice("attention-backend", "runtime.attention", {"unfused": "unfused"}),
)
# Most of these are written because Megatron's own default is another.
_TRAINING = (
    value("micro-batch-size", "batch.micro_batch_size"),
    value("global-batch-size", "batch.global_size", write=lambda s: s.job.global_batch_size),
    choice("optimizer", "training.optimizer", {"sgd": "sgd", "adamw": "adam"}, absent="adamw"),
    Flag("sgd-momentum", lambda s: 0.0 if s.get("training.optimizer") == "sgd" else None),
    value("lr", "training.lr", when=lambda s: s.states("training.lr")),
    Flag("lr-decay-style", lambda s: "constant" if s.states("training.lr") else None),
    value(
        "weight-decay",
        "training.weight_decay",
        write=lambda s: s.get("training.decay_rate"),
        absent=0.01,
    ),
    Flag(
        "clip-grad",
        lambda s: s.get("training.clip_grad_norm") or 0.0,
        lambda norm, _: {"training.clip_grad_norm": 1.0 if norm is None else float(norm) or None},
    ),
    value("initial-loss-scale", "training.loss_scale", when=_is_fp16),
    Flag("hysteresis", lambda s: 1 if _is_fp16(s) else None),
    switch("calculate-per-token-loss", {"runtime.loss_scaling": "per-token"}),
    choice(
        "recompute-granularity", "training.recompute", {"selective": "selective", "full": "full"}
    ),
    Flag("recompute-method", lambda s: "uniform" if _recomputes_blocks(s) else None),
    Flag("recompute-num-layers", lambda s: 1 if _recomputes_blocks(s) else None),
)
ARGUMENTS = (*_MODEL, *_PARALLELISM, *_TRAINING)


def spelled(settings: Settings) -> list[list[str]]:
    """The words of each argument."""
    return [
        [f"--{name}"] if found is True else [f"--{name}", str(found)]
        for name, found in settings.items()
    ]


def parsed(words: Sequence[str]) -> Settings:
    return {
        word.removeprefix("--"): after.startswith("--") or after
        for word, after in zip(words, [*words[1:], "--"], strict=True)
        if word.startswith("--")
    }


def without_argument(sizes: Sizes, job: Job) -> dict[str, Any]:
    """By dotted key, what no argument can say, or else something false."""
    assert job.training
    model, loss, scaling = job.model, job.training.loss, sizes.rope_scaling
    gelus = ("gelu", "gelu_tanh") if sizes.ffn_bias else ("gelu",)  # tanh is its fused bias + GELU
    activations = ("silu",) if _is_gated(sizes) else gelus
    dropouts_differ = model.dropout is None and sizes.embedding_dropout != sizes.residual_dropout
    parts = special_parts(sizes, job.batch.seq or 0)
    of_sizes: dict[str, object] = {
        "family": parts or not _has_plain_blocks(sizes),
        "activation": sizes.activation not in activations,
        "output_bias": sizes.output_bias != sizes.ffn_bias,
        "qkv_bias": sizes.ffn_bias and not sizes.qkv_bias,
        "embedding_dropout": dropouts_differ,
        "distinct_blocks": sizes.distinct_blocks not in (None, sizes.layers),
        "extra_heads": sizes.extra_heads,
        "padding_index": model.transformer and sizes.padding_index is not None,
        "rope_theta": (sizes.rope_theta or 0) % 1,
    }
    if scaling and scaling.kind == "linear":
        of_sizes["rope_scaling.factor"] = scaling.factor % 1
    elif scaling and scaling.kind != "llama3":
        of_sizes["rope_scaling.kind"] = True
    elif scaling:
        for name, only in _LLAMA3_SCALING.items():
            of_sizes[f"rope_scaling.{name}"] = getattr(scaling, name) != only
    beside = {
        "family": f", with its {' and '.join(parts)}" if parts else "",
        "activation": "" if sizes.ffn_bias or _is_gated(sizes) else " without ffn_bias",
        "output_bias": f" beside ffn_bias {sizes.ffn_bias}",
        "qkv_bias": f" beside ffn_bias {sizes.ffn_bias}",
        "embedding_dropout": f" beside residual_dropout {sizes.residual_dropout}",
    }
    faults = {
        f"model.transformer.{key}" if model.transformer else "model.huggingface": (
            f"{key} {attrgetter(key)(sizes)}{beside.get(key, '')}".lower()
        )
        for key, applies in of_sizes.items()
        if applies
    }
    return faults | {
        "model.lora": model.lora and "adapters",
        "training.mtp_layers": job.training.mtp_layers and "multi-token prediction",
        "model.frozen": model.frozen and "frozen weights",
        "model.dtype": model.dtype == "fp64" and "fp64",
        "training.loss.op": loss.op != "cross_entropy" and f"a {loss.op} loss",
        "training.loss.output": loss.output not in (None, "head") and "a loss before the head",
    }
