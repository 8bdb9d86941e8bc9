"""Qwen2: a Llama with a bias on its queries, keys and values, whose later layers may slide."""

from dataclasses import replace

from pipesim.model.families.config import Config, ConfigClass, Key, local_layers, number
from pipesim.model.families.llama import DECODER_KEYS, LLAMA
from pipesim.model.families.rope import rope_sizes

QWEN_KEYS = DECODER_KEYS | {
    "kv_heads": Key("num_key_value_heads", 32, nullable=True),
    "ffn": Key("intermediate_size", 22016),
    "vocab": Key("vocab_size", 151936),
    "positions": Key("max_position_embeddings", 32768),
}


def qwen_window(config: Config) -> int:
    if not config.get("use_sliding_window"):
        return 0
    return config.get("sliding_window", 4096) or 0


def rope_and_windows(config: Config) -> Config:
    """Without `layer_types`, the layers from `max_window_layers` on slide."""
    window, first = qwen_window(config), number(config, "max_window_layers", 28)
    sliding = local_layers(config, lambda index: index >= first)
    return rope_sizes(config) | (
        {"window": window, "local_layers": sliding} if window and sliding else {}
    )


QWEN2 = replace(
    LLAMA,
    defaults={**LLAMA.defaults, "vocab": 151936, "qkv_bias": True}
    | {"window": None, "local_layers": None},
    config=ConfigClass("ForCausalLM", QWEN_KEYS, further_sizes=rope_and_windows),
)
