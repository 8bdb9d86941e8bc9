"""The models of torchtitan v0.2.2. A TOML names one, and only the code has its sizes.

They are under the names of the models' arguments, with a dot for those of a nested class.
"""

from typing import Any

Arguments = dict[str, Any]


def _sized(dim: int, n_layers: int, n_heads: int, **others: Any) -> Arguments:
    return {"dim": dim, "n_layers": n_layers, "n_heads": n_heads, **others}


def _moe(num_experts: int, top_k: int, shared: int, **others: Any) -> Arguments:
    own = {"num_experts": num_experts, "top_k": top_k, "num_shared_experts": shared, **others}
    return {f"moe_args.{name}": each for name, each in own.items()}


def _llama(dim: int, layers: int, heads: int, multiplier: float, multiple: int) -> Arguments:
    ffn = {"ffn_dim_multiplier": multiplier, "multiple_of": multiple}
    return _sized(dim, layers, heads, n_kv_heads=8, **ffn)


_DEBUG = _sized(256, 6, 16, vocab_size=2048)
_QWEN_DEBUG = _sized(256, 8, 16, hidden_dim=3072, vocab_size=2048)
_QWEN_MOE = {"moe_enabled": True, "n_kv_heads": 4, **_moe(128, 8, 0)}
_TIED = {"enable_weight_tying": True}
_SCALED = {"rope_scaling_args.scaling_factor": 16}
_LLAMA4 = {
    "debugmodel": _DEBUG | _SCALED,
    "17bx16e": _llama(5120, 48, 40, 1.2, 2048)
    | _SCALED
    | _moe(16, 1, 1)
    | {"interleave_moe_layer_step": 1},
    "17bx128e": _llama(5120, 48, 40, 1.2, 2048) | _moe(128, 1, 1),
}
_IROPE = {f"{name}_irope": each | {"every_n_layers_nope": 4} for name, each in _LLAMA4.items()}
_IROPE["debugmodel_irope"]["fixed_attn_block_size"] = 256

FLAVORS: dict[str, dict[str, Arguments]] = {
    "llama3": {
        "debugmodel": _DEBUG,
        "8B": _llama(4096, 32, 32, 1.3, 1024),
        "70B": _llama(8192, 80, 64, 1.3, 4096),
        "405B": _llama(16384, 126, 128, 1.2, 4096),
    },
    "qwen3": {
        "debugmodel": _QWEN_DEBUG | _TIED,
        "0.6B": _sized(1024, 28, 16, hidden_dim=3072) | _TIED,
        "1.7B": _sized(2048, 28, 16, hidden_dim=6144) | _TIED,
        "4B": _sized(2560, 36, 32, hidden_dim=9728) | _TIED,
        "8B": _sized(4096, 36, 32, hidden_dim=12288),
        "14B": _sized(5120, 40, 40, hidden_dim=17408),
        "32B": _sized(5120, 64, 64, hidden_dim=25600),
        "debugmodel_moe": _QWEN_DEBUG
        | _moe(64, 8, 0)
        | {"moe_enabled": True, "moe_inter_dim": 768},
        "30B-A3B": _sized(2048, 48, 32, hidden_dim=6144, moe_inter_dim=768) | _QWEN_MOE,
        "235B-A22B": _sized(4096, 94, 64, hidden_dim=12288, moe_inter_dim=1536, rope_theta=5e6)
        | _QWEN_MOE,
    },
    "deepseek_v3": {
        "debugmodel": _DEBUG
        | _moe(8, 3, 2)
        | {"inter_dim": 1024, "moe_inter_dim": 256, "mscale": 0.7},
        "16B": _sized(2048, 27, 16, inter_dim=10944, moe_inter_dim=1408, mscale=0.7)
        | _moe(64, 6, 2),
        "236B": _sized(5120, 60, 128, inter_dim=12288, moe_inter_dim=1536, q_lora_rank=1536)
        | _moe(160, 6, 2, num_expert_groups=8, num_limited_groups=3, route_scale=16),
        "671B": _sized(7168, 61, 128, inter_dim=18432, moe_inter_dim=2048, q_lora_rank=1536)
        | _moe(256, 8, 1, num_expert_groups=8, num_limited_groups=4, route_scale=2.5)
        | {"moe_args.score_func": "sigmoid", "moe_args.route_norm": True}
        | {"vocab_size": 129280, "n_dense_layers": 3},
    },
    "llama4": _LLAMA4 | _IROPE,
    "gpt_oss": {
        "debugmodel": _sized(256, 4, 64) | _moe(8, 4, 0),
        "20b": _sized(2880, 24, 64) | _moe(32, 4, 0),
        "120b": _sized(2880, 36, 64) | _moe(128, 4, 0),
    },
}
SHARED: dict[str, Arguments] = {
    "llama3": {"vocab_size": 128256, "rope_theta": 5e5, "rope_scaling_args.scaling_factor": 8},
    "qwen3": {"vocab_size": 151936, "n_kv_heads": 8, "head_dim": 128, "qk_norm": True}
    | {"rope_theta": 1e6, "norm_eps": 1e-6, "moe_args.route_norm": True},
    "deepseek_v3": {"vocab_size": 102400, "n_dense_layers": 1, "kv_lora_rank": 512}
    | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"original_seq_len": 4096, "rope_factor": 40},
    "llama4": {"vocab_size": 202048, "rope_theta": 5e5, "interleave_moe_layer_step": 2}
    | _moe(8, 1, 1),
    "gpt_oss": {"vocab_size": 201088, "n_kv_heads": 8, "head_dim": 64, "moe_inter_dim": 2880}
    | {"sliding_window_size": 128, "swiglu_limit": 7.0, "moe_args.route_norm": True}
    | {"rope_theta": 1.5e5, "original_seq_len": 4096, "rope_factor": 32},
}
"""What a model's flavors have, unless they say otherwise."""
