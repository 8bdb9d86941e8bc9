"""A Hugging Face config made narrow. Its depth stays, so every kind of layer and list does too."""

import re
from collections.abc import Mapping
from typing import Any

from pipesim.model.tracing.huggingface import config_of

SEQ = 8
_HEADS, _HEAD_WIDTH, _VOCAB = 2, 16, 128
_WIDTH = _HEADS * _HEAD_WIDTH

_SIZES = {
    r"(.*_)?(n_groups|n_group|topk_group|expert_group|num_groups|ngroups)": 1,
    r"(.*_)?(key_value_heads|kv_heads?|query_groups)": _HEADS,
    r"(.*_)?(experts_per_tok(en)?|top_k|topk|moe_k|top_k_experts|selected_experts)": 2,
    r"(.*_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"(?!(.*_)?(d|dim)_head$)(.*_)?heads?": _HEADS,
    r"qk_(rope|nope)_head_dim|rotary_dim": _HEAD_WIDTH // 2,
    r"(.*_)?(head_dim|head_size|d_head|d_kv|dim_head|kv_channels|headdim)": _HEAD_WIDTH,
    r"(.*_)?(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|d_ff|dff|dim_ff|n_inner|d_inner|ff_dim"
    r"|feed_forward_size|intermediate_dim|d_ssm)": 2 * _WIDTH,
    r"(.*_)?(hidden_sizes?(_.*)?|hidden_dim|d_model|n_embd|emb_dim|embed_dim|embedding_size|embedding_dim"
    r"|proj_dim|in_dim|out_dim|lru_width|d_embed)|dim": _WIDTH,
    r"(.*_)?(rank|state_size|d_state|state_dim|chunk_size)": _HEAD_WIDTH,
    r"max_source_positions": SEQ,
    r"(.*_)?vocab_size(_.*)?": _VOCAB,
}
"""By the pattern of a key, the most that its value may be. The first that matches counts."""


def shrunken(stated: Mapping[str, Any]) -> dict[str, Any]:
    """With every default written out, since a default may be large."""
    small = _narrow(config_of(stated).to_dict())
    return small | {"model_type": stated["model_type"]}


def _narrow(config: Mapping[str, Any]) -> dict[str, Any]:
    small = {key: _narrow_value(str(key), value) for key, value in config.items()}
    patch, image = config.get("patch_size"), config.get("image_size")
    has_pyramid = "window_size" in config or "hidden_sizes" in config
    if isinstance(patch, int) and isinstance(image, int) and not has_pyramid:
        small["image_size"] = min(image, 2 * patch)
    heads = config.get("num_attention_heads")
    for key in ("num_key_value_heads", "num_kv_heads"):
        if isinstance(heads, int) and isinstance(config.get(key), int) and config[key] < heads:
            small[key] = 1  # so that they are still grouped
    _update_derived_sizes(small, config)
    return small


def _update_derived_sizes(small: dict[str, Any], config: Mapping[str, Any]) -> None:
    """Some configs also state sizes that must follow from the others."""
    if "mamba_d_head" in small and "mamba_expand" in small:
        inner = small.get("mamba_d_ssm") or small["mamba_expand"] * small["hidden_size"]
        small["mamba_d_head"] = inner // small["mamba_n_heads"]
    if "attention_hidden_size" in small and "mamba_expand" in small:
        # Zamba's attention reads two streams side by side.
        width, inner = 2 * small["hidden_size"], small["mamba_expand"] * small["hidden_size"]
        derived = {
            "attention_hidden_size": width,
            "attention_head_dim": width // small["num_attention_heads"],
            "mamba_headdim": inner // small["n_mamba_heads"],
        }
        small |= {key: size for key, size in derived.items() if key in small}
    if {"expand", "num_heads", "head_dim"} <= small.keys():
        small["head_dim"] = small["expand"] * small["hidden_size"] // small["num_heads"]
    if "qk_rope_head_dim" in small:
        parts = {"qk_head_dim": small["qk_rope_head_dim"] + (small.get("qk_nope_head_dim") or 0)}
        if config.get("head_dim") == config["qk_rope_head_dim"]:
            parts["head_dim"] = small["qk_rope_head_dim"]
        small |= {key: size for key, size in parts.items() if key in small}


def _narrow_value(key: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return value if key in ("id2label", "label2id") else _narrow(value)
    if isinstance(value, list | tuple):
        return [_narrow_value(key, each) for each in value]
    if type(value) is not int:
        return value
    if re.fullmatch(r".*(token_id|token_index|_token_ids|pad_index)", key):
        return value if value < _VOCAB else _VOCAB - 1 - value % 8
    most = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), value)
    return min(value, most)
