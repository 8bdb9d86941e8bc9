"""Gemma 3 (Gemma Team, 2025): five local layers to each global one, and norms on all sides."""

from dataclasses import replace

from pipesim.model.families.blocks import BlockSpec, Sizes
from pipesim.model.families.config import (
    Config,
    ConfigClass,
    Key,
    local_layers,
    mapping,
    positive,
)
from pipesim.model.families.llama import (
    ATTENTION_BIAS_KEYS,
    DECODER_KEYS,
    LLAMA,
    llama_block,
    llama_modules,
)
from pipesim.model.families.qwen3 import QK_NORM_PATHS
from pipesim.model.families.rope import rope_sizes

_PERIOD = 6


def _block(sizes: Sizes, index: int) -> BlockSpec:
    block = llama_block(sizes, index, is_local=(index + 1) % _PERIOD > 0, qk_norm="head")
    return block._replace(norm_position="sandwich")


def _further_sizes(config: Config) -> Config:
    by_type, longest = mapping(config, "rope_parameters"), config["max_position_embeddings"]

    def rope(parameters: Config, theta: float) -> Config:
        own = {"rope_parameters": parameters, "max_position_embeddings": longest}
        return rope_sizes(own, theta)

    full = mapping(by_type, "full_attention") if by_type else {"rope_type": "default"}
    local = rope(mapping(by_type, "sliding_attention"), config.get("rope_local_base_freq", 1e4))
    period = positive(config, "sliding_window_pattern", _PERIOD)
    return {
        **rope(full | mapping(config, "rope_scaling"), config.get("rope_theta", 1e6)),
        **{f"local_{name}": value for name, value in local.items()},
        "local_layers": local_layers(config, lambda index: (index + 1) % period > 0),
        "attention_scale": positive(config, "query_pre_attn_scalar", 256) ** -0.5,
    }


GEMMA3 = replace(
    LLAMA,
    block=_block,
    zero_centered_norms=True,
    scales_embedding=True,
    defaults={**LLAMA.defaults, "vocab": 262208, "tied": True, "activation": "gelu_tanh"}
    | {"rope_theta": 1e6, "local_rope_theta": 1e4, "window": 4096}
    | dict.fromkeys(("local_layers", "local_rope_scaling", "attention_scale", "logit_cap")),
    config=ConfigClass(
        head="ForCausalLM",
        keys=DECODER_KEYS
        | ATTENTION_BIAS_KEYS
        | {
            "layers": Key("num_hidden_layers", 26),
            "hidden": Key("hidden_size", 2304),
            "heads": Key("num_attention_heads", 8),
            "kv_heads": Key("num_key_value_heads", 4),
            "head_width": Key("head_dim", 256),
            "ffn": Key("intermediate_size", 9216),
            "vocab": Key("vocab_size", 262208),
            "positions": Key("max_position_embeddings", 131072),
            "tied": Key("tie_word_embeddings", True),
            "padding_index": Key("pad_token_id", 0, nullable=True),
            "activation": Key("hidden_activation", "gelu_pytorch_tanh"),
            "window": Key("sliding_window", 4096),
            "logit_cap": Key("final_logit_softcapping", None, nullable=True),
        },
        only_values={"is_causal": True, "use_bidirectional_attention": False},
        further_sizes=_further_sizes,
    ),
    modules=llama_modules(
        QK_NORM_PATHS
        | {
            "attention.output_norm": "post_attention_layernorm",
            "ffn.norm": "pre_feedforward_layernorm",
            "ffn.output_norm": "post_feedforward_layernorm",
        }
    ),
)
