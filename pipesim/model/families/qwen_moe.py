"""Qwen's mixtures of experts. Qwen2's has a gated shared expert, and Qwen3's has none."""

from dataclasses import replace

from pipesim.model.families.blocks import BlockSpec, Sizes
from pipesim.model.families.config import (
    Config,
    ConfigClass,
    Key,
    layers_where,
    listed,
    local_layers,
    number,
    positive,
)
from pipesim.model.families.llama import ATTENTION_BIAS_KEYS, llama_block, llama_modules
from pipesim.model.families.mixtral import EXPERT_PATHS, balancing_sizes, shared_paths, with_experts
from pipesim.model.families.moe import MoeSpec
from pipesim.model.families.qwen2 import QWEN2, QWEN_KEYS, qwen_window
from pipesim.model.families.qwen3 import QK_NORM_PATHS, QWEN3
from pipesim.model.families.rope import rope_sizes

_KEYS = QWEN_KEYS | {
    "layers": Key("num_hidden_layers", 24),
    "hidden": Key("hidden_size", 2048),
    "renormalize_routing": Key("norm_topk_prob", False),
}
_DEFAULTS = {"renormalize_routing": False, "dense_layers": None}


def _qwen3_sizes(config: Config) -> Config:
    dense = listed(config, "mlp_only_layers") or []
    step = positive(config, "decoder_sparse_step", 1)
    return {
        **rope_sizes(config),
        **balancing_sizes(config),
        "dense_layers": layers_where(config, lambda index: index in dense or (index + 1) % step),
        "window": qwen_window(config),
    }


def _qwen2_sizes(config: Config) -> Config:
    end = number(config, "max_window_layers", 28)
    sliding = local_layers(config, lambda index: index % 2 == 0 and index < end)
    return _qwen3_sizes(config) | {"local_layers": sliding}


def _qwen2_block(sizes: Sizes, index: int) -> BlockSpec:
    experts = MoeSpec.of(sizes)._replace(gates_shared=True)
    return with_experts(llama_block(sizes, index, is_local=index % 2 == 0), experts, sizes, index)


def _qwen3_block(sizes: Sizes, index: int) -> BlockSpec:
    return with_experts(QWEN3.block(sizes, index), MoeSpec.of(sizes), sizes, index)


QWEN2_MOE = replace(
    QWEN2,
    block=_qwen2_block,
    defaults={**QWEN2.defaults, **_DEFAULTS, "experts": 60, "experts_per_token": 4}
    | {"expert_ffn": lambda sizes: max(1, sizes.ffn // 4), "shared_ffn": lambda sizes: sizes.ffn},
    config=ConfigClass(
        head="ForCausalLM",
        keys=_KEYS
        | {
            "heads": Key("num_attention_heads", 16),
            "kv_heads": Key("num_key_value_heads", 16, nullable=True),
            "ffn": Key("intermediate_size", 5632),
            "qkv_bias": Key("qkv_bias", True),
            "experts": Key("num_experts", 60),
            "experts_per_token": Key("num_experts_per_tok", 4),
            "expert_ffn": Key("moe_intermediate_size", 1408),
            "shared_ffn": Key("shared_expert_intermediate_size", 5632),
        },
        further_sizes=_qwen2_sizes,
    ),
    modules=llama_modules(
        EXPERT_PATHS
        | shared_paths("mlp.shared_expert")
        | {"ffn.shared_gate": "mlp.shared_expert_gate"}
    ),
)

QWEN3_MOE = replace(
    QWEN3,
    block=_qwen3_block,
    defaults={**QWEN3.defaults, **_DEFAULTS, "experts": 128, "experts_per_token": 8}
    | {"expert_ffn": lambda sizes: max(1, sizes.ffn // 8)},
    config=ConfigClass(
        head="ForCausalLM",
        keys=_KEYS
        | ATTENTION_BIAS_KEYS
        | {
            "kv_heads": Key("num_key_value_heads", 4),
            "ffn": Key("intermediate_size", 6144),
            "experts": Key("num_experts", 128),
            "experts_per_token": Key("num_experts_per_tok", 8),
            "expert_ffn": Key("moe_intermediate_size", 768),
        },
        aliases={"num_local_experts": "num_experts"},
        further_sizes=_qwen3_sizes,
    ),
    modules=llama_modules(EXPERT_PATHS | QK_NORM_PATHS),
)
