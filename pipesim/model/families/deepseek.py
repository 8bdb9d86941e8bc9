"""DeepSeek-V2 and V3 (DeepSeek-AI, 2024): latent attention, and many small experts in groups."""

from dataclasses import replace

from pipesim.model.families.blocks import BlockSpec, LatentSpec, Sizes
from pipesim.model.families.config import (
    Config,
    ConfigClass,
    Key,
    layers_where,
    number,
    positive,
    unsupported,
)
from pipesim.model.families.llama import (
    ATTENTION_BIAS_KEYS,
    DECODER_KEYS,
    LLAMA,
    llama_block,
    llama_modules,
)
from pipesim.model.families.mixtral import EXPERT_PATHS, shared_paths, with_experts
from pipesim.model.families.moe import MoeSpec
from pipesim.model.families.rope import rope_parameters, rope_sizes
from pipesim.ops.rotary import yarn_amplitude

_V3_DENSE_LAYERS = 3
_KEYS = {
    **{size: key for size, key in DECODER_KEYS.items() if size != "head_width"},
    **ATTENTION_BIAS_KEYS,
    "q_lora_rank": Key("q_lora_rank", 1536, nullable=True, if_null=0),
    "kv_lora_rank": Key("kv_lora_rank", 512),
    "rope_width": Key("qk_rope_head_dim", 64),
    "value_width": Key("v_head_dim", 128),
}
_PATHS = {
    **EXPERT_PATHS,
    **shared_paths("mlp.shared_experts"),
    "attention.q_down": "self_attn.q_a_proj",
    "attention.q_down.norm": "self_attn.q_a_layernorm",
    "attention.q_up": "self_attn.q_b_proj",
    **dict.fromkeys(("attention.kv_down", "attention.k_shared"), "self_attn.kv_a_proj_with_mqa"),
    "attention.kv_down.norm": "self_attn.kv_a_layernorm",
    **dict.fromkeys(("attention.k_up", "attention.v_up"), "self_attn.kv_b_proj"),
}
_PREDICTION_PATHS = {
    "embed.norm": "enorm",
    "input.norm": "hnorm",
    "projection": "eh_proj",
    "norm": "shared_head.norm",
}


def _latent_block(sizes: Sizes, index: int) -> BlockSpec:
    assert sizes.kv_lora_rank
    assert sizes.value_width
    latent = LatentSpec(sizes.q_lora_rank or 0, sizes.kv_lora_rank, sizes.value_width)
    return llama_block(sizes, index, latent=latent)


def _v3_block(sizes: Sizes, index: int) -> BlockSpec:
    routed = MoeSpec.of(sizes, score="sigmoid", group_score_terms=2)._replace(correction_bias=True)
    block = _latent_block(sizes, index)
    return with_experts(block, routed, sizes, index, is_dense=index < _V3_DENSE_LAYERS)


def _further_sizes(config: Config, shared_experts: int, dense_layers: int) -> Config:
    head_width = positive(config, "qk_nope_head_dim", 128) + config["qk_rope_head_dim"]
    first = number(config, "first_k_dense_replace", dense_layers)
    shared = number(config, "n_shared_experts", shared_experts)
    sizes = rope_sizes(config) | {
        "head_width": head_width,
        "shared_ffn": shared * config["moe_intermediate_size"],
        "dense_layers": layers_where(config, lambda index: index < first),
    }
    rope = rope_parameters(config)
    if "rope_scaling" in sizes and (mscale := number(rope, "mscale_all_dim", 0)):
        amplitude = yarn_amplitude(number(rope, "factor", 1), mscale)
        sizes["attention_scale"] = amplitude**2 * head_width**-0.5
    return sizes


def _v2_sizes(config: Config) -> Config:
    sizes = _further_sizes(config, shared_experts=2, dense_layers=0)
    if (method := config.get("topk_method", "greedy")) == "greedy":
        return sizes
    if method != "group_limited_greedy":
        raise unsupported("topk_method", method, "greedy, group_limited_greedy")
    return sizes | {
        "expert_groups": config.get("n_group"),
        "groups_per_token": config.get("topk_group"),
    }


DEEPSEEK_V2 = replace(
    LLAMA,
    block=lambda sizes, index: with_experts(
        _latent_block(sizes, index), MoeSpec.of(sizes), sizes, index
    ),
    defaults={**LLAMA.defaults, "vocab": 102400, "attention_scale": None, "dense_layers": None}
    | {"q_lora_rank": 1536, "kv_lora_rank": 512, "rope_interleaved": True}
    | {"head_width": 192, "rope_width": 64, "value_width": 128}
    | {"experts": 64, "experts_per_token": 6, "renormalize_routing": False}
    | {"expert_ffn": 1408, "shared_ffn": lambda sizes: 2 * sizes.expert_ffn},
    config=ConfigClass(
        head="ForCausalLM",
        keys=_KEYS
        | {
            "ffn": Key("intermediate_size", 11008),
            "vocab": Key("vocab_size", 102400),
            "positions": Key("max_position_embeddings", 2048),
            "experts": Key("n_routed_experts", 64),
            "experts_per_token": Key("num_experts_per_tok", None, nullable=True),
            "expert_ffn": Key("moe_intermediate_size", 1407),
            "routing_scale": Key("routed_scaling_factor", 1.0),
        },
        only_values={"is_causal": True, "mlp_bias": False},
        aliases={"num_experts": "n_routed_experts"},
        further_sizes=_v2_sizes,
    ),
    modules=llama_modules(_PATHS, fused_by_head=("self_attn.kv_b_proj",)),
)

DEEPSEEK_V3 = replace(
    DEEPSEEK_V2,
    block=_v3_block,
    defaults={**DEEPSEEK_V2.defaults, "vocab": 129280, "experts": 256, "experts_per_token": 8}
    | {"expert_groups": 8, "groups_per_token": 4, "renormalize_routing": True, "routing_scale": 2.5}
    | {"expert_ffn": 2048, "shared_ffn": lambda sizes: sizes.expert_ffn},
    config=ConfigClass(
        head="ForCausalLM",
        keys=_KEYS
        | {
            "layers": Key("num_hidden_layers", 61),
            "hidden": Key("hidden_size", 7168),
            "heads": Key("num_attention_heads", 128),
            "ffn": Key("intermediate_size", 18432),
            "vocab": Key("vocab_size", 129280),
            "positions": Key("max_position_embeddings", 4096),
            "rope_interleaved": Key("rope_interleave", True, nullable=True, if_null=False),
            "experts": Key("n_routed_experts", 256),
            "experts_per_token": Key("num_experts_per_tok", 8),
            "expert_ffn": Key("moe_intermediate_size", 2048),
            "expert_groups": Key("n_group", 8),
            "groups_per_token": Key("topk_group", 4),
            "renormalize_routing": Key("norm_topk_prob", True, nullable=True, if_null=False),
            "routing_scale": Key("routed_scaling_factor", 2.5),
        },
        aliases={
            "num_local_experts": "n_routed_experts",
            "num_nextn_predict_layers": "num_mtp_layers",
        },
        further_sizes=lambda config: _further_sizes(config, 1, _V3_DENSE_LAYERS),
    ),
    modules=llama_modules(_PATHS | _PREDICTION_PATHS, fused_by_head=("self_attn.kv_b_proj",)),
)
