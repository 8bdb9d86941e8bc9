"""A tiny config for each decoder family, in which every one of its parts shows on a few tokens."""

VOCAB, SEQ = 24, 12
_BASE = {
    "vocab_size": VOCAB,
    "num_hidden_layers": 2,
    "hidden_size": 16,
    "num_attention_heads": 4,
    "intermediate_size": 20,
    "initializer_range": 0.4,
}
_GROUPED = _BASE | {"num_key_value_heads": 2}
_WINDOW = {"sliding_window": 5}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8, "initializer_range": 0.25}
_LATENT = _BASE | _EXPERTS | {"num_key_value_heads": 4, "first_k_dense_replace": 1}
_LATENT |= {"kv_lora_rank": 6, "qk_nope_head_dim": 2, "qk_rope_head_dim": 4, "v_head_dim": 5}
_LATENT |= {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 1.5}
_YARN = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 64}

TINY = {
    "gpt2": {
        "vocab_size": VOCAB,
        "initializer_range": 0.4,
        "n_layer": 2,
        "n_embd": 16,
        "n_head": 4,
    },
    "llama": _BASE,
    "qwen2": _GROUPED,
    "bert": _BASE,
    "mistral": _GROUPED | _WINDOW,
    "qwen3": _GROUPED | {"head_dim": 6},
    "gemma3_text": _GROUPED
    | _WINDOW
    | {"head_dim": 6, "sliding_window_pattern": 2, "query_pre_attn_scalar": 3}
    | {"final_logit_softcapping": 4.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": _GROUPED
    | _WINDOW
    | {"pad_token_id": 3, "partial_rotary_factor": 0.5, "original_max_position_embeddings": 8}
    | {"rope_scaling": {"type": "longrope", "short_factor": [1.5], "long_factor": [4.0]}},
    "olmo2": _BASE | {"num_key_value_heads": 1},
    "gpt_neox": _BASE | {"rotary_pct": 0.5},
    "nemotron": _GROUPED | {"initializer_range": 0.2},
    "mixtral": _GROUPED | _WINDOW | {"num_local_experts": 4},
    "qwen2_moe": _GROUPED | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 10},
    "qwen3_moe": _GROUPED | _EXPERTS | {"num_experts": 4, "norm_topk_prob": True},
    "llama4_text": _GROUPED
    | {"head_dim": 6, "intermediate_size_mlp": 12, "num_local_experts": 4}
    | {"no_rope_layer_interval": 2, "interleave_moe_layer_step": 2}
    | {"attention_chunk_size": 5, "floor_scale": 4, "attn_scale": 0.5},
    "deepseek_v2": _LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _LATENT
    | {"q_lora_rank": 7, "rope_scaling": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}},
    "gpt_oss": _GROUPED
    | _WINDOW
    | _EXPERTS
    | {"head_dim": 8, "num_local_experts": 4, "swiglu_limit": 1.5},
}
DECODERS = [family for family in TINY if family != "bert"]


def tiny_config(family, **keys):
    return {"model_type": family} | TINY[family] | keys
