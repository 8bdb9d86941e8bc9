"""The arguments of torchtitan v0.2.2's models, and the flavor that a model is.

A model that is none of its flavors is named by its arguments: `dim=256,n_layers=8,...`.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from pipesim import limits
from pipesim.errors import ScenarioError, suggest
from pipesim.frameworks import flags
from pipesim.frameworks.architecture import Architecture, in_family
from pipesim.frameworks.flags import Flag, Keys, constant, count, only, switch, value
from pipesim.frameworks.settings import JobSettings
from pipesim.frameworks.torchtitan.flavors import FLAVORS, SHARED, Arguments
from pipesim.job import Job
from pipesim.ops.rotary import yarn_amplitude

_CONSTANTS = ("norm_epsilon", "rope_theta", "rope_scaling", "attention_scale", "routing_scale")
"""The keys of a model that change neither its weights nor its work."""
_LLAMA3_SCALING = {
    "scaling_factor": "factor",
    "low_freq_factor": "low_frequency_factor",
    "high_freq_factor": "high_frequency_factor",
    "original_max_position_embeddings": "original_positions",
}


def _rounded_up(width: int, arguments: JobSettings) -> int:
    return width + -width % arguments.count("multiple_of", 256)


def _llama_ffn(arguments: JobSettings) -> int:
    """Before it is rounded up."""
    return int(arguments.number("ffn_dim_multiplier", 1) * (8 * arguments.count("dim") // 3))


def _read_llama_scaling(found: Any, arguments: JobSettings) -> Keys:
    names = {f"rope_scaling_args.{name}": key for name, key in _LLAMA3_SCALING.items()}
    own = {key: arguments[name] for name, key in names.items() if name in arguments}
    return {"rope_scaling": {"kind": "llama3", **own}} if found not in (None, 1) else {}


def _scaling(arch: Architecture, kind: str, key: str) -> Any:
    return arch.get(f"rope_scaling.{key}") if arch.get("rope_scaling.kind") == kind else None


def _llama_scaling(name: str) -> Flag[Architecture]:
    return Flag(f"rope_scaling_args.{name}", lambda s: _scaling(s, "llama3", _LLAMA3_SCALING[name]))


def _yarn(arguments: JobSettings, **more: Any) -> dict[str, Any]:
    original = arguments.count("original_seq_len")
    return {
        "kind": "yarn",
        "factor": arguments.number("rope_factor"),
        "original_positions": original,
        **more,
    }


def _read_latent_yarn(found: Any, arguments: JobSettings) -> Keys:
    """It scales only a sequence that is longer than the original one."""
    width = arguments.count("qk_nope_head_dim") + arguments.count("qk_rope_head_dim")
    keys: dict[str, Any] = {"head_width": width, "rope_interleaved": True}
    if arguments.count("max_seq_len") > arguments.count("original_seq_len"):
        amplitude = yarn_amplitude(arguments.number("rope_factor"), arguments.number("mscale", 1))
        keys["rope_scaling"] = _yarn(arguments, attention_factor=1)
        keys["attention_scale"] = amplitude**2 * width**-0.5
    return keys


def _read_llama4(step: int, arguments: JobSettings) -> Keys:
    """The routed and the shared experts that a token meets make up one dense network."""
    blocks, every = range(arguments.count("n_layers")), arguments.get("every_n_layers_nope")
    sharing = arguments.count("moe_args.top_k") + arguments.count("moe_args.num_shared_experts")
    width = _rounded_up(_llama_ffn(arguments) // sharing, arguments)
    return {
        "expert_ffn": width,
        "shared_ffn": width,
        "rope_interleaved": True,
        "dense_layers": [index for index in blocks if (index + 1) % step],
        "no_rope_layers": [index for index in blocks if every and index % every == 0],
        "chunk": every and arguments.count("fixed_attn_block_size", 8192),
    }


def _read_shared(found: Any, arguments: JobSettings) -> Keys:
    return {"shared_ffn": found * arguments.count("moe_inter_dim", 1)} if found else {}


def _experts() -> list[Flag[Architecture]]:
    def moe(name: str, write: Any, read: Any = lambda *_: {}) -> Flag[Architecture]:
        return Flag(f"moe_args.{name}", lambda arch: write(arch.moe), read)

    return only(
        lambda s: s.moe,
        "moe_args.num_experts",
        count("moe_inter_dim", "expert_ffn", write=lambda s: s.moe.width),
        count("moe_args.num_experts", "experts"),
        count("moe_args.top_k", "experts_per_token"),
        moe("num_shared_experts", lambda own: own.shared_width // own.width, _read_shared),
        moe("score_func", lambda own: own.routing.score),
        moe("score_before_experts", lambda own: False),
        moe(
            "route_norm",
            lambda own: own.routing.renormalize,
            lambda on, _: {"renormalize_routing": bool(on)},
        ),
        constant("moe_args.route_scale", "routing_scale"),
        count("moe_args.num_expert_groups", "expert_groups"),
        count("moe_args.num_limited_groups", "groups_per_token"),
        # The bias that balances the experts is on by default.
        moe("load_balance_coeff", lambda own: None if own.correction_bias else "None"),
    )


_DECODER: list[Flag[Architecture]] = [
    count("dim", "hidden"),
    count("n_layers", "layers"),
    count("n_heads", "heads"),
    count("vocab_size", "vocab"),
    constant("norm_eps", "norm_epsilon", absent=1e-5),
    constant("rope_theta", "rope_theta"),
]
_GROUPED: list[Flag[Architecture]] = [
    count("n_kv_heads", "kv_heads"),
    count("head_dim", "head_width"),
]
_LLAMA: list[Flag[Architecture]] = [
    *_DECODER,
    count("n_kv_heads", "kv_heads"),
    # It rounds up to a multiple, so a small multiplier leaves that multiple as the width.
    Flag("ffn_dim_multiplier", lambda s: round(1 / s.sizes.hidden, 12)),
    Flag(
        "multiple_of",
        lambda s: s.sizes.ffn,
        lambda _, own: {"ffn": _rounded_up(_llama_ffn(own), own)},
    ),
    Flag(
        "rope_scaling_args.scaling_factor",
        lambda s: _scaling(s, "llama3", "factor") or 1,
        _read_llama_scaling,
    ),
    *map(_llama_scaling, [*_LLAMA3_SCALING][1:]),
]
_TABLES: dict[str, list[Flag[Architecture]]] = {
    "llama3": _LLAMA,
    "qwen3": [
        *_DECODER,
        *_GROUPED,
        count("hidden_dim", "ffn"),
        Flag("qk_norm", lambda s: s.attention.qk_norm == "head"),
        switch("enable_weight_tying", {"tied": True}),
        switch("moe_enabled", {}, when=lambda s: s.moe),
        *_experts(),
    ],
    "deepseek_v3": [
        *_DECODER,
        count("inter_dim", "ffn"),
        Flag(
            "n_dense_layers",
            lambda s: len(s.dense_layers),
            lambda _, own: {
                "dense_layers": [*range(min(own.count("n_dense_layers", least=0), limits.LAYERS))]
            },
        ),
        value("q_lora_rank", "q_lora_rank"),
        count("kv_lora_rank", "kv_lora_rank"),
        Flag("qk_nope_head_dim", lambda s: s.sizes.head_width - s.get("rope_width")),
        count("qk_rope_head_dim", "rope_width"),
        count("v_head_dim", "value_width"),
        Flag(
            "original_seq_len",
            lambda s: _scaling(s, "yarn", "original_positions") or s.seq,
            _read_latent_yarn,
        ),
        Flag("rope_factor", lambda s: _scaling(s, "yarn", "factor")),
        Flag("mscale", lambda s: s.mscale(s.score_amplitude)),
        *_experts(),
    ],
    "llama4": [*_LLAMA, *_experts(), Flag("interleave_moe_layer_step", read=_read_llama4)],
    "gpt_oss": [
        *_DECODER,
        *_GROUPED,
        *_experts(),
        count("moe_inter_dim", "ffn"),
        count("sliding_window_size", "window"),
        constant("swiglu_limit", "swiglu_limit"),
        Flag("rope_factor", read=lambda _, own: {"rope_scaling": _yarn(own, truncate=False)}),
    ],
}
CLASSES = {
    "llama3": ("llama3_args", "TransformerModelArgs"),
    "qwen3": ("qwen3_args", "Qwen3ModelArgs"),
    "deepseek_v3": ("deepseekv3_args", "DeepSeekV3ModelArgs"),
}
"""The models that take a new flavor: the table of their flavors, and the class of its entries."""


class Flavor(NamedTuple):
    model: str
    name: str
    arch: Architecture
    """The model that torchtitan builds for it."""
    arguments: Arguments | None = None
    """Only for a new flavor, which the user must add to torchtitan."""


def _family(model: str, arguments: JobSettings) -> str:
    has_experts = "moe_args.num_experts" in arguments
    if model == "qwen3" and arguments.get("qk_norm"):
        return "qwen3_moe" if has_experts else "qwen3"
    if model == "deepseek_v3":
        return "deepseek_v3" if arguments.get("moe_args.score_func") == "sigmoid" else "deepseek_v2"
    others = {"llama4": "llama4_text", "gpt_oss": "gpt_oss"}
    return others.get(model, "mixtral" if has_experts else "llama")


def sizes_of(model: str, flavor: str, seq: int) -> dict[str, Any]:
    """The keys of `model.transformer`."""
    model = model.removesuffix("_ft")
    if model not in FLAVORS:
        raise ScenarioError(f"{model[:80]!r} is not known. {suggest(model, FLAVORS)}", "model.name")
    # Some flavors differ only in their attention kernel.
    if (plain := re.sub(r"_(flex|varlen)(_attn)?$", "", flavor)) in FLAVORS[model]:
        given = SHARED[model] | FLAVORS[model][plain]
    elif "=" in flavor and model in CLASSES:
        given = dict(each.partition("=")[::2] for each in flavor.split(","))
    else:
        hint = suggest(flavor, FLAVORS[model])
        message = f"{flavor[:80]!r} is no flavor of {model} in v0.2.2, so its sizes are unknown."
        raise ScenarioError(f"{message} {hint}", "model.flavor")
    arguments = JobSettings(given | {"max_seq_len": seq}, "model.flavor: ")
    for name in ("dim", "n_layers", "n_heads"):
        arguments.count(name)
    return in_family(_family(model, arguments), flags.read(_TABLES[model], arguments))


def _model_for(arch: Architecture) -> str:
    sizes = arch.sizes
    if arch.attention.latent:
        return "deepseek_v3"
    if arch.moe and (arch.moe.clamp or arch.moe.scales_input):
        return "gpt_oss" if arch.moe.clamp else "llama4"
    is_plain = not (arch.moe or arch.attention.qk_norm or sizes.tied)
    return "llama3" if is_plain and sizes.heads * sizes.head_width == sizes.hidden else "qwen3"


def _flavors(model: str, arch: Architecture) -> Iterator[Flavor]:
    for name in FLAVORS[model]:
        if FLAVORS[model][name]["n_layers"] == arch.sizes.layers:
            yield Flavor(
                model, name, Architecture.from_keys(sizes_of(model, name, arch.seq), arch.seq)
            )


def flavor_for(job: Job, arch: Architecture) -> Flavor | None:
    """One of its own, if that differs at most in constants that the user did not state."""
    model, stated = _model_for(arch), job.model.transformer
    for flavor in _flavors(model, arch):
        unlike = {name.partition(".")[0] for name in arch.unlike(flavor.arch)}
        if all(name in _CONSTANTS and not (stated and stated.states(name)) for name in unlike):
            return flavor
    if model not in CLASSES:
        return None
    arguments = flags.written(_TABLES[model], arch)
    name = ",".join(f"{name}={each}" for name, each in arguments.items())
    return Flavor(
        model, name, Architecture.from_keys(sizes_of(model, name, arch.seq), arch.seq), arguments
    )
