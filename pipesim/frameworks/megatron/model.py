"""Megatron's arguments for the model, and the family that they describe."""

from collections.abc import Mapping
from typing import Any

from pipesim.frameworks import flags
from pipesim.frameworks.architecture import Architecture, in_family, takes
from pipesim.frameworks.flags import Flag, Keys, constant, count, only, switch
from pipesim.frameworks.megatron.patterns import layer_count, marked, pattern
from pipesim.frameworks.megatron.positions import POSITIONS, head_width, kind_of_positions
from pipesim.frameworks.settings import JobSettings
from pipesim.model.families.moe import MoeSpec
from pipesim.ops.norms import LayerNorm

_QUICK_GELU_ALPHA = 1.702


def _is_gated(settings: JobSettings) -> bool:
    return any(settings.get(name) for name in ("swiglu", "quick-geglu", "glu-activation"))


def _read_ffn(found: Any, settings: JobSettings) -> Keys:
    hidden = settings.count("hidden-size")
    usual = hidden * 8 // 3 // 64 * 64 if settings.get("swiglu") else 4 * hidden
    return {"ffn": settings.count("ffn-hidden-size", usual or None)}


def _read_gelu(is_unfused: bool | None, settings: JobSettings) -> Keys:
    """The kernel that fuses the bias with GELU is the tanh form."""
    is_exact = is_unfused or settings.get("disable-bias-linear")
    return {"activation": "gelu" if is_exact and not settings.get("openai-gelu") else "gelu_tanh"}


def _biases(present: bool) -> Keys:
    return dict.fromkeys(("qkv_bias", "output_bias", "ffn_bias"), present)


def _dropout(name: str, *keys: str) -> Flag[Architecture]:
    def read(rate: Any, settings: JobSettings) -> Keys:
        return dict.fromkeys(keys, settings.number(name, 0.1))

    return Flag(name, lambda arch: arch.get(keys[0]), read)


def _windows(arch: Architecture) -> list[int]:
    return [each.attention.window for each in arch.blocks]


def _read_window(found: Any, settings: JobSettings) -> Keys:
    """It counts the keys before the query's own."""
    if found is None:
        return {}
    if not isinstance(found, list) or len(found) != 2 or not isinstance(found[0], int):
        raise settings.refusal("window-size", "must be two numbers, as in 4095,0.")
    local = [*range(layer_count(settings))]
    if (name := "window-attn-skip-freq") in settings:
        local = marked(settings, name, lambda index, period: (index + 1) % period)
    return {"window": found[0] + 1, "local_layers": local} if found[0] >= 0 else {}


def _moe(arch: Architecture) -> MoeSpec:
    assert arch.moe
    return arch.moe


def _limits_groups(arch: Architecture) -> bool:
    return _moe(arch).routing.top_groups < _moe(arch).routing.groups


def _write_expert_layers(arch: Architecture) -> str | None:
    marks = [isinstance(each.ffn, MoeSpec) for each in arch.blocks]
    return None if all(marks) else pattern(marks)


def _read_expert_layers(found: Any, settings: JobSettings) -> Keys:
    if "expert-interval" in settings:  # Megatron-DeepSpeed counts from 1
        sparse = marked(settings, "expert-interval", lambda index, step: (index + 1) % step == 0)
    elif found is not None:
        sparse = marked(settings, "moe-layer-freq", lambda index, step: index % step == 0)
    else:
        return {}
    return {"dense_layers": sorted({*range(layer_count(settings))} - {*sparse}) or None}


def _read_renormalizing(is_softmax_first: Any, settings: JobSettings) -> Keys:
    """Sigmoids are divided by their sum, unless there is only one."""
    if settings.get("moe-router-score-function", "softmax") != "softmax":
        return {"renormalize_routing": settings.count("moe-router-topk", 2) > 1}
    # A softmax over one logit would be constant, so a lone expert's comes before the choice.
    return {"renormalize_routing": not is_softmax_first and settings.get("moe-router-topk") != 1}


_EXPERTS: list[Flag[Architecture]] = only(
    lambda s: s.moe,
    "num-experts",
    count("num-experts", "experts"),
    count("moe-router-topk", "experts_per_token", absent=2),
    count("moe-ffn-hidden-size", "expert_ffn", write=lambda s: _moe(s).width),
    Flag("moe-layer-freq", _write_expert_layers, _read_expert_layers),
    count("moe-shared-expert-intermediate-size", "shared_ffn", when=lambda s: s.sizes.shared_ffn),
    switch(
        "moe-shared-expert-gate", {}, when=lambda s: _moe(s).gates_shared and _moe(s).shared_width
    ),
    Flag("moe-router-score-function", lambda s: _moe(s).routing.score),
    Flag(
        "moe-router-pre-softmax",
        lambda s: (_moe(s).routing.score == "softmax" and not _moe(s).routing.renormalize) or None,
        _read_renormalizing,
    ),
    *only(
        _limits_groups,
        "moe-router-group-topk",
        count("moe-router-num-groups", "expert_groups"),
        count("moe-router-group-topk", "groups_per_token"),
    ),
    constant(
        "moe-router-topk-scaling-factor", "routing_scale", when=lambda s: _moe(s).routing.scale != 1
    ),
    switch("moe-router-enable-expert-bias", {}, when=lambda s: _moe(s).correction_bias),
    switch("moe-apply-probs-on-input", {}, when=lambda s: _moe(s).scales_input),
    *only(
        lambda s: _moe(s).clamp,
        "quick-geglu",
        switch("quick-geglu", {"swiglu_alpha": _QUICK_GELU_ALPHA}, when=lambda s: True),
        Flag("glu-linear-offset", lambda s: 1.0),
        constant("activation-func-clamp-value", "swiglu_limit"),
    ),
)
_LATENT_ATTENTION: list[Flag[Architecture]] = only(
    lambda s: s.attention.latent,
    "multi-latent-attention",
    switch("multi-latent-attention", {"rope_interleaved": True}, when=lambda s: True),
    count("q-lora-rank", "q_lora_rank", when=lambda s: s.sizes.q_lora_rank),
    count("kv-lora-rank", "kv_lora_rank", absent=32),
    Flag("qk-head-dim", lambda s: s.sizes.head_width - s.get("rope_width")),
    count("qk-pos-emb-head-dim", "rope_width", absent=64),
    count("v-head-dim", "value_width", absent=128),
)
MODEL: list[Flag[Architecture]] = [
    Flag("num-layers", lambda s: s.sizes.layers, lambda _, given: {"layers": layer_count(given)}),
    count("hidden-size", "hidden"),
    Flag("ffn-hidden-size", lambda s: s.sizes.ffn, _read_ffn),
    count("num-attention-heads", "heads"),
    Flag(
        "kv-channels",
        lambda s: s.sizes.value_width or s.sizes.head_width,
        lambda _, settings: {"head_width": head_width(settings)},
    ),
    *only(
        lambda s: s.sizes.kv_heads != s.sizes.heads,
        "group-query-attention",
        Flag("group-query-attention", lambda s: True),
        count("num-query-groups", "kv_heads", absent=1),
    ),
    count("vocab-size", "vocab"),
    switch("untie-embeddings-and-output-weights", {"tied": False}, {"tied": True}),
    *POSITIONS,
    *_LATENT_ATTENTION,
    switch("qk-layernorm", {}, when=lambda s: s.attention.qk_norm == "head" or s.attention.latent),
    switch("qk-l2-norm", {"qk_norm": True}),
    Flag("softmax-type", lambda s: "learnable" if s.attention.has_sinks else None),
    Flag(
        "window-size",
        lambda s: f"{max(_windows(s)) - 1},0" if any(_windows(s)) else None,
        _read_window,
    ),
    Flag(
        "window-attn-skip-freq",
        lambda s: pattern(_windows(s)) if any(_windows(s)) and not all(_windows(s)) else None,
    ),
    Flag(
        "no-bias-gelu-fusion",
        lambda s: s.sizes.activation in ("gelu", "squared_relu") or None,
        _read_gelu,
    ),
    switch("squared-relu", {"activation": "squared_relu"}),
    switch(
        "swiglu", {"activation": "silu"}, when=lambda s: s.is_gated and not (s.moe and s.moe.clamp)
    ),
    Flag("normalization", lambda s: "LayerNorm" if s.family.norm is LayerNorm else "RMSNorm"),
    switch("apply-layernorm-1p", {}, when=lambda s: s.family.zero_centered_norms),
    constant("norm-epsilon", "norm_epsilon", absent=1e-5),
    switch("disable-bias-linear", _biases(False), _biases(True), lambda s: not s.sizes.ffn_bias),
    switch(
        "add-qkv-bias", {"qkv_bias": True}, when=lambda s: s.sizes.qkv_bias and not s.sizes.ffn_bias
    ),
    _dropout("hidden-dropout", "residual_dropout", "embedding_dropout"),
    _dropout("attention-dropout", "attention_dropout"),
    *_EXPERTS,
]

_SET_BY_FAMILY = {
    "normalization": "LayerNorm",
    "softmax-type": "vanilla",
    **dict.fromkeys(("swiglu", "quick-geglu", "qk-layernorm", "qk-l2-norm", "apply-layernorm-1p")),
}
_SET_BY_ROUTER = {
    "moe-router-score-function": "softmax",
    **dict.fromkeys(("moe-shared-expert-gate", "moe-apply-probs-on-input")),
}
"""Arguments that no key holds, since the family decides them, with their defaults."""
_FLAG_OF = {
    "window": "window-size",
    "rope_width": "rotary-percent",
    "no_rope_layers": "no-rope-freq",
    "dense_layers": "moe-layer-freq",
}
"""For the keys that change the work, and that only some families take."""


def _family(settings: JobSettings, sizes: Mapping[str, Any]) -> str:
    """Megatron's parts combine freely. This is the family with the most of the job's weights."""
    has_qk_norm = settings.get("qk-layernorm")
    if "kv_lora_rank" in sizes:
        is_softmax = settings.get("moe-router-score-function", "softmax") == "softmax"
        return "deepseek_v2" if is_softmax else "deepseek_v3"
    if "experts" in sizes:
        if settings.get("softmax-type") == "learnable":
            return "gpt_oss"
        if any(map(settings.get, ("moe-apply-probs-on-input", "qk-l2-norm", "no-rope-freq"))):
            return "llama4_text"
        if has_qk_norm:
            return "qwen3_moe"
        has_unlike_blocks = "dense_layers" in sizes or "window-attn-skip-freq" in settings
        return (
            "qwen2_moe"
            if has_unlike_blocks or settings.get("moe-shared-expert-gate")
            else "mixtral"
        )
    if not _is_gated(settings):
        if kind_of_positions(settings) == "learned":
            return "gpt2"
        return "nemotron" if settings.get("apply-layernorm-1p") else "gpt_neox"
    if has_qk_norm:
        return "qwen3"
    if "rope_width" in sizes:
        return "phi3"
    if sizes["qkv_bias"] and not sizes["ffn_bias"]:
        return "qwen2"
    return "mistral" if "window" in sizes else "llama"


def read_model(settings: JobSettings) -> dict[str, Any]:
    """The keys of `model.transformer`. What the nearest family does otherwise is left out."""
    sizes = flags.read(MODEL, settings)
    family = _family(settings, sizes)
    if _is_gated(settings) or "experts" in sizes:
        sizes["activation"] = "silu"
    if "experts" in sizes:
        sizes.setdefault("expert_ffn", sizes["ffn"])
        if not _is_gated(settings):
            _gate_at_equal_size(sizes, settings)
    elif "kv_lora_rank" in sizes:
        sizes["dense_layers"] = [*range(sizes["layers"])]
    keys = in_family(family, {"rope_width": sizes["head_width"]} | sizes)
    _leave_out_the_rest(settings, sizes, keys)
    return keys


def _gate_at_equal_size(sizes: dict[str, Any], settings: JobSettings) -> None:
    for name in {"ffn", "expert_ffn", "shared_ffn"} & sizes.keys():
        step = 8 * settings.count("tensor-model-parallel-size", 1)
        sizes[name] = max(1, round(sizes[name] * 2 / 3 / step)) * step
    reason = "Experts always have a gate here, so they are 2/3 as wide, for about the same weights."
    settings.leave_out("swiglu", reason)


def _leave_out_the_rest(
    settings: JobSettings, sizes: Mapping[str, Any], keys: Mapping[str, Any]
) -> None:
    family = keys["family"]
    arch = Architecture.from_keys(keys, settings.count("seq-length"))
    nearest = f"The nearest family, {family},"
    ours = flags.written(MODEL, arch)
    for name, default in (_SET_BY_FAMILY | (_SET_BY_ROUTER if arch.moe else {})).items():
        given, own = settings.get(name) or default, ours.get(name, default)
        if str(given).lower() != str(own).lower():
            has = "has it" if own is True else f"has {own}" if own else "lacks it"
            settings.leave_out(name, f"{nearest} {has}.")
    for key, name in _FLAG_OF.items():
        if key in sizes and not takes(family, key):
            settings.leave_out(name, f"{nearest} lacks it.")
    if kind_of_positions(settings) == "learned" and arch.family.rotary:
        settings.leave_out("position-embedding-type", f"{nearest} has rotary positions.")
