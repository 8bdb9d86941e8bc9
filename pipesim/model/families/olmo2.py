"""OLMo 2 (Team OLMo, 2025): norms on each branch's output, and over all queries and all keys."""

from dataclasses import replace

from pipesim.model.families.config import ConfigClass, Key
from pipesim.model.families.llama import (
    ATTENTION_BIAS_KEYS,
    DECODER_KEYS,
    LLAMA,
    llama_block,
    llama_modules,
)
from pipesim.model.families.qwen3 import QK_NORM_PATHS
from pipesim.model.families.rope import rope_sizes

OLMO2 = replace(
    LLAMA,
    block=lambda sizes, index: llama_block(sizes, index, qk_norm="whole")._replace(
        norm_position="output"
    ),
    defaults={**LLAMA.defaults, "vocab": 50304, "norm_epsilon": 1e-5},
    config=ConfigClass(
        head="ForCausalLM",
        keys=DECODER_KEYS
        | ATTENTION_BIAS_KEYS
        | {
            "kv_heads": Key("num_key_value_heads", None, nullable=True),
            "ffn": Key("intermediate_size", 11008),
            "vocab": Key("vocab_size", 50304),
            "positions": Key("max_position_embeddings", 2048),
            "padding_index": Key("pad_token_id", 1, nullable=True),
            "norm_epsilon": Key("rms_norm_eps", 1e-5),
        },
        further_sizes=rope_sizes,
    ),
    modules=llama_modules(
        QK_NORM_PATHS
        | {
            "attention.output_norm": "post_attention_layernorm",
            "ffn.output_norm": "post_feedforward_layernorm",
        }
    ),
)
