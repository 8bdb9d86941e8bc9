"""Qwen2: a Llama with a bias on its queries, keys and values."""

from dataclasses import replace

from pipesim.model.families.config import Config, ConfigClass, Key, rope_sizes, unsupported
from pipesim.model.families.llama import DECODER_KEYS, LLAMA


def _rope_without_windows(config: Config) -> Config:
    """Qwen2's `layer_types` decides. Without it, layers from `max_window_layers` on slide."""
    if (types := config.get("layer_types")) is not None:
        if not isinstance(types, list) or any(each != "full_attention" for each in types):
            raise unsupported("layer_types", types, "full_attention in every layer")
    elif config.get("use_sliding_window") and config.get("sliding_window", 4096) is not None:
        first, layers = config.get("max_window_layers", 28), config["num_hidden_layers"]
        if not (isinstance(first, int) and isinstance(layers, int) and first >= layers):
            raise unsupported("use_sliding_window", True, "false")
    return rope_sizes(config)


QWEN2 = replace(
    LLAMA,
    defaults={**LLAMA.defaults, "vocab": 151936, "qkv_bias": True},
    config=ConfigClass(
        head="ForCausalLM",
        keys=DECODER_KEYS
        | {
            "kv_heads": Key("num_key_value_heads", 32, nullable=True),
            "ffn": Key("intermediate_size", 22016),
            "vocab": Key("vocab_size", 151936),
            "positions": Key("max_position_embeddings", 32768),
        },
        only_values={"is_causal": True},
        further_sizes=_rope_without_windows,
    ),
)
